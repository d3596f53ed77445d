//! Builds the sandbox's file system and makes it the root.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use cofferdam_wire::Fault;
use cofferdam_wire::namespaces::{Item, NamespacePlan, Node, ShellPlan, Tree};
use rustix::fs::{
    CWD, FileType, Mode, OFlags, ResolveFlags, fchmod, fstat, mkdir, mknodat, openat2,
};
use rustix::io::Errno;
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount,
    mount_bind, mount_bind_recursive, mount_change, move_mount, open_tree, unmount,
};
use rustix::process::{chdir, pivot_root};

use super::scratch::Slot;
use super::{home, image};
use crate::error::{Context, Result, with_fault};
use crate::files::kind;
use crate::sys::mount::{Attributes, restrict};

/// Parts are assembled on a private mount, so that none appears on the host. It covers a directory
/// that every system has, and that holds nothing we will need.
pub(super) const STAGE: &str = "/dev/pts";
pub(super) const ROOT: &str = "/dev/pts/root";
pub(super) const SCRATCH: &str = "/dev/pts/scratch";
pub(super) const SAFE: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const READ_ONLY: Attributes<'_> = Attributes { read_only: true, recursive: true, id_map: None };

pub(super) const CLONE_TREE: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE
    .union(OpenTreeFlags::OPEN_TREE_CLOEXEC)
    .union(OpenTreeFlags::AT_RECURSIVE);

/// Mounts what every sandbox has.
pub(super) fn begin(shell: &ShellPlan) -> Result<()> {
    stage().cannot("mount the new root").map_err(with_fault(Fault::Namespaces))?;
    devices().cannot("set up /dev")?;
    processes().cannot("mount /proc").map_err(with_fault(Fault::Namespaces))?;
    place_all(placed_ahead(shell).iter().enumerate().collect(), &mut std::iter::empty())
}

fn placed_ahead(shell: &ShellPlan) -> &[Item] {
    shell.spare.as_ref().map_or(&[], |spare| &spare.items)
}

/// `open` supplies the scratch directory and the trees; it is called as late as can be, because the
/// supervisor is still at work on them. Returns the scratch directory, which no path then leads to.
pub(super) fn finish(
    shell: &ShellPlan,
    plan: &NamespacePlan,
    items: &[Item],
    open: impl FnOnce() -> Result<Vec<OwnedFd>>,
) -> Result<OwnedFd> {
    let placed = || items.iter().enumerate().filter(|(_, item)| !image::is_image(item));
    let from_supervisor =
        placed().filter(|(_, item)| matches!(item.node, Node::Tree(_) | Node::Scratch));
    let from_supervisor: Vec<_> = from_supervisor.map(|(_, item)| item.path.as_path()).collect();
    let must_wait = |(_, item): &(usize, &Item)| {
        from_supervisor.iter().any(|path| item.path.as_path().starts_with(path))
    };
    // Until the root is switched, a link leads to the host. Links are made last, so that none is
    // ever on our way.
    let is_link = |(_, item): &(usize, &Item)| matches!(item.node, Node::Symlink(_));
    let (links, others): (Vec<_>, Vec<_>) = placed().partition(is_link);
    let (late, mut early): (Vec<_>, Vec<_>) = others.into_iter().partition(must_wait);
    early.retain(|(_, item)| !placed_ahead(shell).contains(item));

    shared_memory(plan.shared_memory).cannot("set up /dev")?;
    place_all(early, &mut std::iter::empty())?;
    let mut opened = open()?.into_iter();
    let scratch = opened.next().ok_or(Errno::BADF).bare()?;
    attach(&scratch, SCRATCH.as_ref()).cannot("mount the scratch directory")?;
    // The image's path is the shortest, so it is the first of the trees.
    let image = image::find(items).and_then(|found| Some((found, opened.next()?)));
    place_all(late, &mut opened)?;
    place_all(links.into_iter().rev().collect(), &mut opened)?;
    let root = match image {
        Some((found, opened)) => image::combine(shell, items, found, &opened)?,
        None => ROOT.into(),
    };
    enter(&root, shell.root.is_some()).cannot("switch to the new root")?;
    for item in items {
        if let Node::Home(own) = &item.node {
            home::show_at(own.as_path(), item.path.as_path(), items)
                .cannot("set up the home directory")?;
        }
    }
    Ok(scratch)
}

fn place_all(items: Vec<(usize, &Item)>, trees: &mut dyn Iterator<Item = OwnedFd>) -> Result<()> {
    for (index, item) in items {
        let action = format_args!("set up {} in the sandbox", item.path.as_path().display());
        let target = in_root(item.path.as_path());
        let Node::Tree(tree) = &item.node else {
            place(item, Slot(index), &target).cannot(action)?;
            continue;
        };
        let opened = trees.next().ok_or(Errno::BADF).cannot(action)?;
        let is_directory = kind(&fstat(&opened).cannot(action)?).is_dir();
        if is_directory { fs::create_dir_all(&target) } else { make_file(&target) }
            .cannot(action)?;
        let beneath = trees.take(tree.directories().count() - 1);
        let layers: Vec<OwnedFd> = std::iter::once(opened).chain(beneath).collect();
        place_tree(tree, &layers, Slot(index), &target)?;
    }
    Ok(())
}

fn in_root(path: &Path) -> PathBuf {
    Path::new(ROOT).join(path.strip_prefix("/").unwrap_or(path))
}

fn stage() -> io::Result<()> {
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount("stage", STAGE, "tmpfs", SAFE, c"mode=755")?;
    fs::create_dir(SCRATCH)?;
    fs::create_dir(ROOT)?;
    Ok(mount("root", ROOT, "tmpfs", SAFE, c"mode=755")?)
}

fn enter(root: &str, is_writable: bool) -> io::Result<()> {
    restrict(CWD, root, Attributes { read_only: !is_writable, ..Attributes::default() })?;
    chdir(root)?;
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    Ok(chdir("/")?)
}

fn devices() -> io::Result<()> {
    let dev = in_root(Path::new("dev"));
    for directory in ["", "pts", "shm"] {
        fs::create_dir(dev.join(directory))?;
    }
    for name in ["null", "zero", "full", "random", "urandom", "tty"] {
        make_file(&dev.join(name))?;
        mount_bind(Path::new("/dev").join(name), dev.join(name))?;
    }
    for (name, target) in [
        ("fd", "/proc/self/fd"),
        ("stdin", "/proc/self/fd/0"),
        ("stdout", "/proc/self/fd/1"),
        ("stderr", "/proc/self/fd/2"),
        ("ptmx", "pts/ptmx"),
    ] {
        symlink(target, dev.join(name))?;
    }
    // Terminals come from a pool that the host shares.
    let options = c"newinstance,ptmxmode=0666,mode=620,max=256";
    let flags = MountFlags::NOSUID | MountFlags::NOEXEC;
    Ok(mount("devpts", dev.join("pts"), "devpts", flags, options)?)
}

fn shared_memory(size: u64) -> io::Result<()> {
    let options = CString::new(format!("mode=1777,size={size},nr_inodes=65536"))?;
    Ok(mount("shm", in_root(Path::new("dev/shm")), "tmpfs", SAFE, options.as_c_str())?)
}

fn processes() -> io::Result<()> {
    let proc = in_root(Path::new("proc"));
    fs::create_dir(&proc)?;
    mount("proc", &proc, "proc", SAFE | MountFlags::NOEXEC, None)?;
    // This file lists the names of the host user's kernel keys.
    match mount_bind("/dev/null", proc.join("keys")) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn place(item: &Item, slot: Slot, target: &Path) -> io::Result<()> {
    let show = |source: &Path| -> io::Result<()> {
        mount_bind_recursive(source, target)?;
        Ok(restrict(CWD, target, READ_ONLY)?)
    };
    let spare = || Path::new(STAGE).join(slot.data());
    match &item.node {
        Node::Directory | Node::Home(_) | Node::Tree(_) => fs::create_dir_all(target),
        Node::File(content) => with_parents(target, || File::create(target))?.write_all(content),
        Node::Symlink(link) => with_parents(target, || symlink(link.as_path(), target)),
        Node::SystemDirectory(source) => {
            fs::create_dir_all(target).and_then(|()| show(source.as_path()))
        }
        Node::SystemFile(source) => make_file(target).and_then(|()| show(source.as_path())),
        Node::Scratch => {
            fs::create_dir_all(target)?;
            Ok(mount_bind(Path::new(SCRATCH).join(slot.data()), target)?)
        }
        Node::Mask => {
            let covered = open_exactly(target)?;
            if kind(&fstat(&covered)?).is_dir() {
                mkdir(spare(), Mode::empty())?;
            } else {
                mknodat(CWD, spare(), FileType::RegularFile, Mode::empty(), 0)?;
            }
            cover(&covered, &open_exactly(&spare())?, true)
        }
        Node::Lookalike { size, modified, is_executable } => {
            let file = File::create(spare())?;
            file.set_len(*size)?;
            file.set_modified(UNIX_EPOCH + Duration::from_secs(*modified))?;
            fchmod(&file, if *is_executable { Mode::XUSR } else { Mode::empty() })?;
            cover(&open_exactly(target)?, &open_exactly(&spare())?, true)
        }
        Node::Cover(content) | Node::WritableCover(content) => {
            fs::write(spare(), content)?;
            cover(
                &open_exactly(target)?,
                &open_exactly(&spare())?,
                matches!(item.node, Node::Cover(_)),
            )
        }
        Node::Keep(_) => Ok(()),
        Node::Pin { read_only } => {
            let pinned = open_exactly(target)?;
            cover(&pinned, &pinned, *read_only)
        }
    }
}

/// Paths inside a workspace are not ours, so a link that has appeared in one is an error.
fn open_exactly(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    Ok(openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

fn cover(covered: &OwnedFd, with: &OwnedFd, read_only: bool) -> io::Result<()> {
    let mount = open_tree(with, "", CLONE_TREE | OpenTreeFlags::AT_EMPTY_PATH)?;
    restrict(&mount, "", Attributes { read_only, ..READ_ONLY })?;
    Ok(attach_on(&mount, covered)?)
}

pub(super) fn attach_on(mount: &OwnedFd, point: &OwnedFd) -> rustix::io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    move_mount(mount, "", point, "", flags)
}

fn place_tree(tree: &Tree, layers: &[OwnedFd], slot: Slot, target: &Path) -> Result<()> {
    let action = format_args!("mount {}", tree.source.as_path().display());
    // An overlay that takes no writes needs two layers, and one alone shows the same without it.
    if let ([only], false) = (layers, tree.writable && tree.overlay.is_some()) {
        return attach(only, target).cannot(action);
    }

    // Under names of ours, commas and colons in the host's paths cannot confuse the options.
    let mut lower = Vec::new();
    for (number, layer) in layers.iter().enumerate() {
        let path = format!("{STAGE}/{}.{number}", slot.data());
        fs::create_dir_all(&path).and_then(|()| attach(layer, path.as_ref())).cannot(action)?;
        lower.push(path);
    }
    let mut options = format!("userxattr,xino=on,lowerdir={}", lower.join(":"));
    if tree.writable {
        // `volatile` spares a sync of the host's disk. The host syncs a layer that it keeps.
        let upper = slot.data();
        let work = slot.work();
        options += &format!(",upperdir={SCRATCH}/{upper},workdir={SCRATCH}/{work},volatile");
    }
    mount("overlay", target, "overlay", SAFE, CString::new(options).bare()?.as_c_str())
        .cannot(format_args!("lay an overlay over {}", tree.source.as_path().display()))
        .map_err(with_fault(Fault::Layering))
}

pub(super) fn attach(mount: &OwnedFd, target: &Path) -> io::Result<()> {
    Ok(move_mount(mount, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn make_file(path: &Path) -> io::Result<()> {
    with_parents(path, || Ok(mknodat(CWD, path, FileType::RegularFile, Mode::RUSR, 0)?))
}

fn with_parents<T>(path: &Path, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match (create(), path.parent()) {
        (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
            fs::create_dir_all(parent).and_then(|()| create())
        }
        (result, _) => result,
    }
}
