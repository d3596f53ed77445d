//! Looks into a thread that waits in a system call.

use std::ffi::{CString, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_wire::{MAX_PATH, Origin, OsBytes};
use rustix::fs::{self, FileType, Mode, OFlags, open};
use rustix::io::{Errno, Result};
use rustix::net::SendFlags;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::files::kind;
use crate::sys::process;

/// No page is smaller, so a read that stops at a multiple of this cannot fail halfway.
const PAGE: u64 = 4096;
/// What fits in a message, beside the rest.
const LONGEST_ARGUMENTS: usize = 3 << 20;

/// Docker's filter may forbid the faster way.
pub(crate) fn read_memory(thread: i32, address: u64, bytes: &mut [u8]) -> Result<()> {
    if process::read_memory(thread, address, bytes).is_ok() {
        return Ok(());
    }
    let memory =
        open(format!("/proc/{thread}/mem"), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::pread(memory, &mut *bytes, address)
        .ok()
        .filter(|count| *count == bytes.len())
        .map(drop)
        .ok_or(Errno::FAULT)
}

/// Docker's filter may forbid the faster way here too.
pub(crate) fn write_memory(thread: i32, address: u64, bytes: &[u8]) -> Result<()> {
    let written = process::write_memory(thread, address, bytes).or_else(|_| {
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        rustix::io::pwrite(
            open(format!("/proc/{thread}/mem"), flags, Mode::empty())?,
            bytes,
            address,
        )
    });
    if written == Ok(bytes.len()) { Ok(()) } else { Err(Errno::FAULT) }
}

pub(crate) struct Caller {
    thread: i32,
    /// The page read last. Arguments tend to lie side by side.
    page: (u64, Vec<u8>),
}

impl Caller {
    pub(crate) fn new(thread: i32) -> Self {
        Self { thread, page: (0, Vec::new()) }
    }

    /// The bytes from an address to the end of its page.
    fn at(&mut self, address: u64) -> Result<&[u8]> {
        let start = address - address % PAGE;
        if self.page.0 != start || self.page.1.is_empty() {
            let mut bytes = vec![0; PAGE as usize];
            read_memory(self.thread, start, &mut bytes)?;
            self.page = (start, bytes);
        }
        Ok(&self.page.1[(address - start) as usize..])
    }

    fn string(&mut self, address: u64, longest: usize) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() <= longest {
            let bytes = self.at(address.wrapping_add(text.len() as u64))?;
            let end = bytes.iter().position(|&byte| byte == 0);
            text.extend(&bytes[..end.unwrap_or(bytes.len())]);
            if end.is_some() {
                return Ok(text);
            }
        }
        Err(Errno::TOOBIG)
    }

    pub(crate) fn path(&mut self, address: u64) -> Result<CString> {
        CString::new(self.string(address, MAX_PATH)?).map_err(|_| Errno::INVAL)
    }

    pub(super) fn arguments(&mut self, list: u64) -> Result<Vec<OsBytes>> {
        let mut pointers = Vec::new();
        let mut room = LONGEST_ARGUMENTS;
        if list == 0 {
            return Ok(Vec::new());
        }
        loop {
            let bytes = self.at(list.wrapping_add(8 * pointers.len() as u64))?;
            match u64::from_ne_bytes(*bytes.first_chunk().ok_or(Errno::FAULT)?) {
                0 => break,
                pointer => pointers.push(pointer),
            }
            room = room.checked_sub(8).ok_or(Errno::TOOBIG)?;
        }
        let read = |pointer| {
            let argument = self.string(pointer, room)?;
            room = room.checked_sub(argument.len()).ok_or(Errno::TOOBIG)?;
            Ok(OsBytes(argument))
        };
        pointers.into_iter().map(read).collect()
    }

    /// The link in `/proc` that a `dirfd` argument means.
    pub(super) fn link(&self, argument: i32) -> PathBuf {
        match argument {
            libc::AT_FDCWD => format!("/proc/{}/cwd", self.thread).into(),
            number => format!("/proc/{}/fd/{number}", self.thread).into(),
        }
    }

    /// The link in `/proc` to its root, whose mounts may be other ones than ours.
    pub(super) fn root(&self) -> PathBuf {
        format!("/proc/{}/root", self.thread).into()
    }

    /// One value from its status in `/proc`, where a field may have several.
    fn status(&self, field: &str, position: usize, radix: u32) -> Option<u64> {
        let status = crate::monitor::read_small(&format!("/proc/{}/status", self.thread))?;
        let (_, rest) = status.split_once(&format!("\n{field}:"))?;
        u64::from_str_radix(rest.split_whitespace().nth(position)?, radix).ok()
    }

    /// The user whose rights to files it has.
    pub(super) fn user(&self) -> Option<u32> {
        self.status("Uid", 3, 10).map(|user| user as u32)
    }

    pub(crate) fn umask(&self) -> Option<Mode> {
        self.status("Umask", 0, 8).map(|mask| Mode::from_raw_mode(mask as u32))
    }

    /// Whether a signal would have interrupted its call, if the kernel had been the one to block it.
    pub(crate) fn has_pending_signal(&self) -> bool {
        let set = |field| self.status(field, 0, 16).unwrap_or(0);
        let pending = set("SigPnd") | set("ShdPnd");
        pending != 0 && pending & !set("SigBlk") != 0
    }

    pub(super) fn directory(&self, argument: i32) -> Option<OwnedFd> {
        open(self.link(argument), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()
    }

    /// A path that leads us to where this one leads the caller.
    pub(crate) fn as_seen_by_us(&self, base: i32, path: &[u8]) -> PathBuf {
        let path = Path::new(OsStr::from_bytes(path));
        let own = |(prefix, part): (&str, &str)| {
            Some(
                Path::new(&format!("/proc/{}/{part}", self.thread))
                    .join(path.strip_prefix(prefix).ok()?),
            )
        };
        let joined = [("/proc/self", ""), ("/dev/fd", "fd")].into_iter().find_map(own);
        joined.unwrap_or_else(|| self.link(base).join(path)).components().collect()
    }

    /// A process that `/proc` does not describe counts as a child of ours.
    pub(crate) fn origin(&self) -> Origin {
        let stat = crate::monitor::ProcessStat::of(self.thread);
        let known = stat.and_then(|stat| stat.number(4).zip(stat.number(22)));
        let (parent, started) = known.unwrap_or((1, 0));
        Origin { pid: self.thread as u32, parent, started }
    }

    /// Another descriptor for a file that it has open.
    pub(crate) fn borrow(&self, descriptor: i32) -> Option<OwnedFd> {
        let process = self.status("Tgid", 0, 10)? as i32;
        let process = pidfd_open(Pid::from_raw(process)?, PidfdFlags::empty()).ok()?;
        pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty()).ok()
    }

    /// Writes to its standard error, unless that would block. If that is a file whose position we
    /// could not move, returns a descriptor that appends to it.
    pub(super) fn tell(&self, line: &str) -> Option<OwnedFd> {
        let shared =
            self.borrow(2).and_then(|shared| Some((kind(&fs::fstat(&shared).ok()?), shared)));
        let flags =
            OFlags::WRONLY | OFlags::APPEND | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let is_writable = |shared: &OwnedFd| {
            fs::fcntl_getfl(shared)
                .is_ok_and(|flags| flags.intersects(OFlags::WRONLY | OFlags::RDWR))
        };
        let written = match shared {
            Some((FileType::Socket, shared)) => {
                rustix::net::send(shared, line.as_bytes(), SendFlags::DONTWAIT)
            }
            Some((FileType::RegularFile, shared)) => rustix::io::write(shared, line.as_bytes()),
            Some((_, shared)) if !is_writable(&shared) => Ok(0),
            // Opened anew, because the caller's descriptor blocks, and we may be its reader.
            _ => {
                let own = open(self.link(2), flags, Mode::empty()).ok()?;
                rustix::io::write(&own, line.as_bytes()).ok()?;
                return kind(&fs::fstat(&own).ok()?).is_file().then_some(own);
            }
        };
        // The command's result lists the denial in any case.
        written.ok().and(None)
    }
}
