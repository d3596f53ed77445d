//! Hands the files of a host directory to the users of a range of ids, and takes them back.

use std::os::fd::{AsFd, OwnedFd};

use cofferdam_wire::namespaces::SANDBOX_ID;
use cofferdam_wire::root::{Handover, IdRange, Ownership, RANGE_LENGTH, Shared};
use cofferdam_wire::{Fault, OsBytes, Status, decode};
use rustix::fs::{self, AtFlags, CWD, Gid, Mode, Uid};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::error::{Context, Result, bad_frame, failure};
use crate::files::directory::{names, open_child};
use crate::namespaces::identity;
use crate::{channel, sys};

/// The whole of the helper. Returns its exit code.
pub(crate) fn run() -> i32 {
    let plan = channel::read_part().and_then(|bytes| decode(&bytes).map_err(bad_frame));
    report(plan.and_then(|plan| hand_over(&plan)))
}

fn report(result: Result<()>) -> i32 {
    result.map_err(|failure| eprintln!("{}", failure.message)).is_err().into()
}

pub(crate) fn hand_over(plan: &Handover) -> Result<()> {
    let range = &plan.range;
    if range.mappers.is_none() {
        return change_owners(plan, (range.first_uid, range.first_gid));
    }
    in_a_user_namespace(range, || change_owners(plan, (0, 0)))
}

/// Only there may an ordinary user use its subordinate ids.
fn in_a_user_namespace(range: &IdRange, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let (is_mapped, announce) = pipe_with(PipeFlags::CLOEXEC).bare()?;
    let Some(pid) = sys::process::fork_isolated(None).cannot("create a user namespace")? else {
        drop(announce);
        let may_begin = rustix::io::read(is_mapped, &mut [0]) == Ok(1);
        std::process::exit(if may_begin { report(work()) } else { 1 });
    };
    let mapped =
        identity::map_range(range, pid).and_then(|()| rustix::io::write(&announce, &[0]).bare());
    drop(announce);
    let (_, status, _) = sys::process::reap(pid).bare()?;
    mapped?;
    if status != Status::Code(0) {
        return Err(failure(Fault::Other, "cannot change the owners of files"));
    }
    Ok(())
}

/// `root` is what root inside is called from here.
fn change_owners(plan: &Handover, root: (u32, u32)) -> Result<()> {
    let path = plan.tree.as_path();
    if path.as_os_str().is_empty() {
        return Ok(());
    }
    let action = format_args!("change the owners in {}", path.display());
    let tree = open_child(CWD, path).cannot(action)?;
    let Some(owners) = &plan.owners else {
        return give_tree(&tree, (root.0 + SANDBOX_ID, root.1 + SANDBOX_ID)).cannot(action);
    };
    give_tree(&tree, root).cannot(action)?;
    if let Some(Shared { tree: other, paths }) = &plan.shared {
        let other = open_child(CWD, other.as_path()).cannot(action)?;
        for path in paths.iter().map(OsBytes::as_path) {
            fs::linkat(&other, path, &tree, path, AtFlags::empty()).cannot(action)?;
        }
    }
    for Ownership { path, owner: (uid, gid), mode } in owners {
        // A range has no room for a higher id, so such a file is root's.
        let shift = |first: u32, id: u32| first + if id < RANGE_LENGTH { id } else { 0 };
        let path = std::path::Path::new(".").join(path.as_path());
        give(&tree, &*path, (shift(root.0, *uid), shift(root.1, *gid))).cannot(action)?;
        if let Some(mode) = mode {
            fs::chmodat(&tree, path, Mode::from_raw_mode(*mode), AtFlags::empty())
                .cannot(action)?;
        }
    }
    Ok(())
}

fn give_tree(directory: &OwnedFd, owner: (u32, u32)) -> rustix::io::Result<()> {
    give(directory, c".", owner)?;
    for (name, kind) in names(directory)? {
        if kind.is_dir() {
            give_tree(&open_child(directory, &name)?, owner)?;
        } else {
            give(directory, &*name, owner)?;
        }
    }
    Ok(())
}

/// A file that has the owner already keeps its time of change, by which work is told from its base.
fn give(
    parent: impl AsFd,
    name: impl rustix::path::Arg + Copy,
    (uid, gid): (u32, u32),
) -> rustix::io::Result<()> {
    let stat = fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
    if (stat.st_uid, stat.st_gid) == (uid, gid) {
        return Ok(());
    }
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    fs::chownat(parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
}
