//! Lays the sandbox's own files and mounts over an image.
//!
//! The root is first built as if there were no image. That skeleton then becomes the upper of an
//! overlay's two lower layers. So no link of the image's is ever on the way to a mount point, and the
//! system layer above both holds nothing but what root has written.

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;
use std::{fs, io};

use cofferdam_wire::Fault;
use cofferdam_wire::namespaces::{Item, Node, ShellPlan, Tree};
use cofferdam_wire::root::Ids;
use rustix::fs::CWD;
use rustix::mount::{mount, mount_bind, mount_bind_recursive};

use super::mounts::{ROOT, SAFE, SCRATCH, STAGE, attach};
use super::scratch::Slot;
use crate::error::{Context, Result, with_fault};
use crate::files::directory::open_child;
use crate::files::layer::System;
use crate::sys::mount::{Attributes, restrict};
use crate::sys::process;
use crate::users::Users;

pub(super) fn is_image(item: &Item) -> bool {
    item.path.as_path() == Path::new("/")
}

pub(super) fn find(items: &[Item]) -> Option<(Slot, &Tree)> {
    items.iter().enumerate().find_map(|(index, item)| match &item.node {
        Node::Tree(tree) if is_image(item) => Some((Slot(index), tree)),
        _ => None,
    })
}

/// Returns the path of the finished root.
pub(super) fn combine(
    shell: &ShellPlan,
    items: &[Item],
    (slot, tree): (Slot, &Tree),
    image: &OwnedFd,
) -> Result<String> {
    let lower = format!("{STAGE}/image");
    let combined = format!("{STAGE}/combined");
    let upper = format!("{SCRATCH}/{}", slot.data());
    let prepare = || {
        fs::create_dir(&lower)?;
        fs::create_dir(&combined)?;
        attach(image, lower.as_ref())?;
        if let Some(Ids::Range(_)) = shell.root {
            give_to_root(ROOT.as_ref(), fs::metadata(ROOT)?.dev())?;
            lchown(&upper, Some(0), Some(0))?;
        }
        io::Result::Ok(())
    };
    prepare().cannot("mount the image")?;

    let mut options = format!("userxattr,xino=on,lowerdir={ROOT}:{lower}");
    if tree.writable {
        options += &format!(",upperdir={upper},workdir={SCRATCH}/{},volatile", slot.work());
    }
    mount("overlay", &combined, "overlay", SAFE, CString::new(options).bare()?.as_c_str())
        .cannot("lay an overlay over the image")
        .map_err(with_fault(Fault::Layering))?;
    carry_mounts_over(items, &combined, tree.writable).cannot("mount over the image")?;
    Ok(combined)
}

/// With real ids, the ordinary user must not own the system's files.
fn give_to_root(path: &Path, skeleton: u64) -> io::Result<()> {
    let metadata = path.symlink_metadata()?;
    if metadata.dev() != skeleton {
        return Ok(());
    }
    lchown(path, Some(0), Some(0))?;
    if metadata.is_dir() {
        for entry in path.read_dir()? {
            give_to_root(&entry?.path(), skeleton)?;
        }
    }
    Ok(())
}

fn carry_mounts_over(items: &[Item], combined: &str, has_root: bool) -> io::Result<()> {
    let is_mount = |item: &&Item| {
        let is_plain = matches!(item.node, Node::Directory | Node::File(_) | Node::Symlink(_));
        !is_plain && !is_image(item)
    };
    // A mount comes before all that is beneath it, and takes that along.
    let mut outermost: Vec<&Path> = vec!["/dev".as_ref(), "/proc".as_ref()];
    for path in items.iter().filter(is_mount).map(|item| item.path.as_path()) {
        if !outermost.iter().any(|outer| path.starts_with(outer)) {
            outermost.push(path);
        }
    }
    for path in outermost {
        let path = path.strip_prefix("/").unwrap_or(path);
        mount_bind_recursive(Path::new(ROOT).join(path), Path::new(combined).join(path))?;
    }
    restrict(CWD, format!("{combined}/dev"), Attributes::READ_ONLY)?;
    if has_root {
        // Some of the settings of a namespace can be written by its root, with no capability.
        let settings = format!("{combined}/proc/sys");
        mount_bind(&settings, &settings)?;
        restrict(CWD, settings, Attributes::READ_ONLY)?;
    }
    Ok(())
}

/// Call this in the new root. With a single id, it leaves the caller with mounts in which the root is
/// read-only, and those are the ones that ordinary commands get.
pub(super) fn open_for_root(
    shell: &ShellPlan,
    items: &[Item],
    scratch: &OwnedFd,
) -> io::Result<Option<(Users, System)>> {
    let Some((ids, (slot, _))) = shell.root.as_ref().zip(find(items)) else { return Ok(None) };
    let system = System {
        root: open_child(CWD, "/")?,
        upper: Some(open_child(scratch, slot.data())?),
        has_real_ids: *ids != Ids::Single,
    };
    if system.has_real_ids {
        return Ok(Some((Users::RealIds, system)));
    }
    let writable_mounts = process::own_namespace(c"/proc/self/ns/mnt")?;
    process::unshare(libc::CLONE_NEWNS)?;
    restrict(CWD, "/", Attributes::READ_ONLY)?;
    Ok(Some((Users::with_single_id(writable_mounts), system)))
}
