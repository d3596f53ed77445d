//! Tells a filter that is working off the last of its input from a server that a command has left behind.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, open, stat};
use rustix::io::Result;

use super::processes::ids;
use crate::files::kind;
use crate::sys::exempt;

/// Whether a process of this command has a pipe as its input that nobody writes to any more. `own_input` is
/// the inode of the command's own.
pub(crate) fn is_draining_a_pipe(tag: u64, own_input: u64) -> bool {
    let has_lost_its_writers = |pid: i32| -> Result<bool> {
        let path = format!("/proc/{pid}/fd/0");
        let input = stat(&path)?;
        // Every process that the command leaves behind may have inherited its own input.
        if !kind(&input).is_fifo() || input.st_ino == own_input {
            return Ok(false);
        }
        let pipe = open(
            path,
            OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY,
            Mode::empty(),
        )?;
        let mut polled = [PollFd::new(&pipe, PollFlags::IN)];
        poll(&mut polled, Some(&Timespec::default()))?;
        Ok(polled[0].revents().contains(PollFlags::HUP))
    };
    let mut own_processes = ids().into_iter().filter(|pid| exempt::tag_of(*pid) == Some(tag));
    own_processes.any(|pid| has_lost_its_writers(pid) == Ok(true))
}
