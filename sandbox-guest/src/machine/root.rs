//! A machine's file system.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;

use cofferdam_wire::machine::{Machine, STAGING};
use cofferdam_wire::namespaces::SANDBOX_ID;
use rustix::fs::CWD;
use rustix::mount::{
    MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount, mount_bind, mount_move,
    mount_remount, move_mount, open_tree, unmount,
};

use super::SAFE;
use super::boot::wait_for;
use crate::error::{Context, Result};
use crate::sys::mount::{Attributes, restrict};

/// The scratch disk is here until it is unmounted.
const SCRATCH: &str = "/dev/.scratch";

/// The devices that commands may use.
const HARMLESS_DEVICES: [&str; 7] = ["null", "zero", "full", "random", "urandom", "tty", "ptmx"];

/// Root could have the kernel run a program of its choosing, or stop, through these.
const KERNEL_SETTINGS: [&str; 6] =
    ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs", "/proc/acpi"];

/// Returns the system layer, if there is root inside.
pub(super) fn enter(machine: &Machine) -> Result<Option<OwnedFd>> {
    wait_for("the virtio disks", || Path::new("/dev/vdb").exists().then_some(()))?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let guest = open_tree(CWD, "/init", flags).cannot("open the guest")?;
    let upper = switch_root(machine.has_root)
        .cannot("mount the root, for which the kernel needs ext4 and overlayfs")?;
    add_kernel_files(machine).cannot("mount /dev, /proc and /sys")?;
    add_sudo(machine, guest).cannot("add sudo")?;
    furnish(machine).cannot("set up the sandbox's directories")?;
    if machine.has_root {
        remove_devices().cannot("remove the machine's devices")?;
        return Ok(Some(upper));
    }
    let flags = SAFE | MountFlags::BIND | MountFlags::RDONLY;
    mount_remount("/", flags, c"").cannot("make the root read-only")?;
    Ok(None)
}

/// Without root inside, the overlay is only there so that mount points and a user can be added.
/// Returns its upper layer.
fn switch_root(has_root: bool) -> io::Result<OwnedFd> {
    for directory in ["/lower", "/added", "/root"] {
        fs::create_dir_all(directory)?;
    }
    mount("/dev/vda", "/lower", "ext4", SAFE | MountFlags::RDONLY, None)?;
    if has_root {
        mount_scratch_disk("/added")?;
    } else {
        mount("added", "/added", "tmpfs", SAFE, None)?;
    }
    for directory in ["/added/upper", "/added/work"] {
        fs::create_dir(directory)?;
    }
    let upper = File::open("/added/upper")?;
    let options = c"userxattr,lowerdir=/lower,upperdir=/added/upper,workdir=/added/work";
    mount("root", "/root", "overlay", SAFE, options)?;
    std::env::set_current_dir("/root")?;
    mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    std::env::set_current_dir("/")?;
    Ok(upper.into())
}

fn mount_scratch_disk(target: &str) -> io::Result<()> {
    let options = c"nobarrier,noinit_itable,no_prefetch_block_bitmaps";
    Ok(mount("/dev/vdb", target, "ext4", SAFE | MountFlags::NOATIME, options)?)
}

/// The guest is mounted and not copied, so that it is no part of the system layer.
fn add_sudo(machine: &Machine, guest: OwnedFd) -> io::Result<()> {
    let [path, link] = machine.sudo.each_ref().map(|path| path.as_path());
    File::create(path)?;
    move_mount(guest, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    restrict(CWD, path, Attributes::READ_ONLY)?;
    fs::create_dir_all(link.parent().unwrap_or(link))?;
    // The image may not have this file.
    fs::remove_file(link).ok();
    symlink(path, link)
}

/// Root could open the disks and the console, whatever their modes. It cannot make a new device.
fn remove_devices() -> io::Result<()> {
    let mut pending = vec![std::path::PathBuf::from("/dev")];
    let devices = fs::metadata("/dev")?.dev();
    while let Some(directory) = pending.pop() {
        for entry in directory.read_dir()? {
            let entry = entry?;
            let metadata = entry.metadata()?;
            let kind = metadata.file_type();
            let is_harmless = HARMLESS_DEVICES.iter().any(|name| entry.file_name() == *name);
            if kind.is_dir() && metadata.dev() == devices {
                pending.push(entry.path());
            } else if (kind.is_char_device() || kind.is_block_device()) && !is_harmless {
                fs::remove_file(entry.path())?;
            }
        }
    }
    Ok(())
}

pub(super) fn lock_kernel_settings() -> io::Result<()> {
    for path in KERNEL_SETTINGS.into_iter().filter(|path| Path::new(path).exists()) {
        mount_bind(path, path)?;
        restrict(CWD, path, Attributes::READ_ONLY)?;
    }
    Ok(())
}

fn add_kernel_files(machine: &Machine) -> io::Result<()> {
    let add = |kind: &str, path: &str, flags, options: &str| -> io::Result<()> {
        fs::create_dir_all(path)?;
        Ok(mount(kind, path, kind, flags, CString::new(options)?.as_c_str())?)
    };
    add("devtmpfs", "/dev", MountFlags::NOSUID, "")?;
    add("devpts", "/dev/pts", MountFlags::NOSUID, "mode=620,ptmxmode=666")?;
    add("tmpfs", "/dev/shm", SAFE, &format!("mode=1777,size={}", machine.shared_memory))?;
    add("proc", "/proc", SAFE, "")?;
    add("sysfs", "/sys", SAFE | MountFlags::RDONLY, "")?;
    let links = [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")];
    links.iter().try_for_each(|(name, rest)| {
        symlink(format!("/proc/self/fd{rest}"), format!("/dev/{name}"))
    })
}

fn furnish(machine: &Machine) -> io::Result<()> {
    fs::create_dir_all("/etc")?;
    for (path, start, is_kept) in &machine.files {
        let own = if *is_kept { fs::read(path.as_path()).unwrap_or_default() } else { Vec::new() };
        // The image may not have this file.
        fs::remove_file(path.as_path()).ok();
        fs::write(path.as_path(), [start.as_bytes(), &own].concat())?;
    }
    if let Some([link, target]) = &machine.link {
        // The image may have a directory there.
        fs::remove_dir_all(link.as_path()).ok();
        symlink(target.as_path(), link.as_path())?;
    }
    fs::create_dir(SCRATCH)?;
    mount_scratch_disk(SCRATCH)?;
    let staging = (!machine.sealed.is_empty()).then_some(Path::new(STAGING));
    for (number, path) in
        machine.scratch.iter().map(|path| path.as_path()).chain(staging).enumerate()
    {
        let source = format!("{SCRATCH}/{number}");
        fs::create_dir(&source)?;
        let mode = if path == Path::new("/tmp") { 0o1777 } else { 0o755 };
        fs::set_permissions(&source, Permissions::from_mode(mode))?;
        chown(&source, Some(SANDBOX_ID), Some(SANDBOX_ID))?;
        fs::create_dir_all(path)?;
        mount_bind(&source, path)?;
    }
    for (path, is_directory) in machine.sealed.iter().filter(|(path, _)| !path.as_path().exists()) {
        let path = path.as_path();
        fs::create_dir_all(path.parent().filter(|_| !is_directory).unwrap_or(path))?;
        (!is_directory).then(|| File::create(path)).transpose()?;
    }
    withdraw(SCRATCH)
}

fn withdraw(path: &str) -> io::Result<()> {
    unmount(path, UnmountFlags::DETACH)?;
    fs::remove_dir(path)
}

pub(super) fn seal(machine: &Machine) -> Result<()> {
    for path in machine.sealed.iter().map(|(path, _)| path.as_path()) {
        let source = Path::new(STAGING).join(path.strip_prefix("/").unwrap_or(path));
        mount_bind(source, path)
            .and_then(|()| restrict(CWD, path, Attributes::READ_ONLY))
            .cannot(format_args!("show {}", path.display()))?;
    }
    withdraw(STAGING).cannot("seal what is read-only")
}
