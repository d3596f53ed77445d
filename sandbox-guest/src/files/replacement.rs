//! New content for a file, which takes the file's place only when it is whole.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cofferdam_wire::{Fault, PARTIAL_PREFIX};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::open_regular;
use crate::error::{Context, Result};
use crate::sys::exempt;

static LAST_NUMBER: AtomicU64 = AtomicU64::new(0);

/// A file that is being replaced. If this is dropped unfinished, the file stays as it was.
pub(super) enum Replacement {
    /// The content goes to a temporary file, which is then renamed.
    Renamed(Temporary),
    /// A rename would part the file from its other hard links, or its directory cannot be written.
    InPlace { file: File, content: Vec<u8> },
    /// The content is added to the file in one write, which no other writer can cut into.
    Appended { file: File, content: Vec<u8> },
}

pub(super) struct Temporary {
    pub(super) file: File,
    parent: OwnedFd,
    name: Option<CString>,
    final_name: CString,
}

impl Replacement {
    /// Fails where a command that opens the file for writing would. `name` must be no link.
    pub(super) fn begin(parent: OwnedFd, name: &OsStr) -> Result<Self> {
        let existing = match open_regular(&parent, name, OFlags::WRONLY) {
            Ok(existing) => existing,
            Err(error) if error.fault == Fault::Errno(libc::ENOENT) => {
                return Temporary::create(parent, name).map(Self::Renamed);
            }
            Err(error) => return Err(error),
        };
        refuse_proc(&existing)?;
        let stat = fs::fstat(&existing).bare()?;
        if stat.st_nlink == 1 {
            match Temporary::create(parent, name) {
                Ok(temporary) => {
                    let mode = Mode::from_raw_mode(stat.st_mode & 0o777);
                    exempt::fchmod(&temporary.file, mode).bare()?;
                    return Ok(Self::Renamed(temporary));
                }
                Err(error) if error.fault == Fault::Errno(libc::EACCES) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Self::InPlace { file: existing, content: Vec::new() })
    }

    pub(super) fn append(parent: OwnedFd, name: &OsStr) -> Result<Self> {
        let file = open_regular(parent, name, OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE)?;
        refuse_proc(&file)?;
        Ok(Self::Appended { file, content: Vec::new() })
    }

    pub(super) fn write(&mut self, data: &[u8]) -> Result<()> {
        match self {
            Self::Renamed(temporary) => temporary.file.write_all(data).bare(),
            Self::InPlace { content, .. } | Self::Appended { content, .. } => {
                content.extend_from_slice(data);
                Ok(())
            }
        }
    }

    /// The bytes that wait in memory, where no measurement of the disk sees them.
    pub(super) fn buffered(&self) -> usize {
        match self {
            Self::Renamed(_) => 0,
            Self::InPlace { content, .. } | Self::Appended { content, .. } => content.len(),
        }
    }

    pub(super) fn finish(self) -> Result<()> {
        match self {
            Self::Renamed(temporary) => temporary.rename(),
            Self::InPlace { file, content } => {
                reserve(&file, 0, content.len())?;
                file.write_all_at(&content, 0).bare()?;
                file.set_len(content.len() as u64).bare()
            }
            Self::Appended { mut file, content } => {
                let length = file.metadata().bare()?.len() as usize;
                reserve(&file, length, content.len())?;
                file.write_all(&content).bare()
            }
        }
    }
}

/// On the Landlock tier we may write to `/proc`, where the host's processes are too.
fn refuse_proc(file: &File) -> Result<()> {
    if fs::fstatfs(file).bare()?.f_type == fs::PROC_SUPER_MAGIC {
        return Err(Errno::ACCESS).bare();
    }
    Ok(())
}

/// With the room reserved first, a full disk cannot cut a write short. Not every file system can reserve.
fn reserve(file: &File, offset: usize, length: usize) -> Result<()> {
    match exempt::reserve(file, offset, length) {
        Err(full @ (Errno::NOSPC | Errno::DQUOT)) => Err(full).bare(),
        _ => Ok(()),
    }
}

impl Temporary {
    pub(super) fn create(parent: OwnedFd, final_name: &OsStr) -> Result<Self> {
        let final_name = CString::new(final_name.as_bytes()).bare()?;
        loop {
            let number = LAST_NUMBER.fetch_add(1, Relaxed);
            let name = CString::new(format!("{PARTIAL_PREFIX}{number}")).bare()?;
            match open_regular(&parent, &name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL) {
                Ok(file) => return Ok(Self { file, parent, name: Some(name), final_name }),
                // Another sandbox may be writing to the same host directory.
                Err(error) if error.fault == Fault::Errno(libc::EEXIST) => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn rename(mut self) -> Result<()> {
        if let Some(name) = &self.name {
            exempt::rename((&self.parent, name), (&self.parent, &self.final_name), 0).bare()?;
        }
        self.name = None;
        Ok(())
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            // A command may have removed it already.
            fs::unlinkat(&self.parent, name, AtFlags::empty()).ok();
        }
    }
}
