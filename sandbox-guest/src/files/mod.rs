//! File requests. They run with the rights of a command, inside the same isolation.

pub(crate) mod changes;
pub(crate) mod directory;
pub(crate) mod edit;
pub(crate) mod layer;
pub(crate) mod moving;
pub(crate) mod receive;
pub(crate) mod remove;
mod replacement;
pub(crate) mod rights;
pub(crate) mod send;
mod unlock;
pub(crate) mod walk;

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use cofferdam_wire::Fault;
use rustix::fs::{FileType, OFlags, ResolveFlags, Stat, Timespec, Timestamps, UTIME_OMIT, fstat};
use rustix::io::Errno;
use rustix::path::Arg;

use crate::error::{Context, Result, failure};
use crate::sys::exempt;

/// Opens a regular file. A pipe or a terminal would block the guest's only thread.
pub(crate) fn open_regular(dir: impl AsFd, path: impl Arg, flags: OFlags) -> Result<File> {
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY;
    let opened = exempt::open(dir, path, flags, ResolveFlags::empty()).bare()?;
    match kind(&fstat(&opened).bare()?) {
        FileType::RegularFile => Ok(opened.into()),
        FileType::Directory => Err(Errno::ISDIR).bare(),
        _ => Err(failure(Fault::Errno(libc::EINVAL), "not a regular file")),
    }
}

pub(crate) fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// When the content, name or attributes last changed. Unlike `mtime`, no command can set it.
pub(crate) fn changed_at(stat: &Stat) -> Duration {
    Duration::new(stat.st_ctime.max(0) as u64, stat.st_ctime_nsec as u32)
}

pub(crate) fn times((seconds, nanos): (i64, u32)) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: seconds, tv_nsec: nanos.into() },
    }
}
