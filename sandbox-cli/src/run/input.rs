//! Passes our standard input to the command.

use std::io::PipeWriter;

use cofferdam::{ChildHandle, Error, Result, TerminalApprover};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{fstat, stat};
use rustix::io::{Errno, read};
use rustix::stdio::stdin;
use rustix::termios::isatty;

use crate::terminal;

pub(super) fn is_worth_reading() -> bool {
    let is_null = fstat(stdin())
        .is_ok_and(|input| stat("/dev/null").is_ok_and(|null| null.st_rdev == input.st_rdev));
    !is_null && (!isatty(stdin()) || terminal::is_foreground())
}

/// A prompt may have taken the input that woke us.
fn read_if_ready(buffer: &mut [u8]) -> rustix::io::Result<usize> {
    match poll(&mut [PollFd::from_borrowed_fd(stdin(), PollFlags::IN)], Some(&Default::default()))?
    {
        0 => Err(Errno::AGAIN),
        _ => read(stdin(), buffer),
    }
}

/// Reads until the result is dropped, and takes no input after that: a prompt may follow.
pub(super) fn forward(command: ChildHandle) -> Result<PipeWriter> {
    let (stopped, stop) = std::io::pipe().map_err(|error| Error::Other(error.into()))?;
    let runtime = tokio::runtime::Handle::current();
    tokio::task::spawn_blocking(move || {
        let mut buffer = vec![0; 128 << 10];
        loop {
            let mut waiting = [
                PollFd::new(&stopped, PollFlags::IN),
                PollFd::from_borrowed_fd(stdin(), PollFlags::IN),
            ];
            let polled = poll(&mut waiting, None);
            if !waiting[0].revents().is_empty() {
                return;
            }
            match polled
                .and_then(|_| TerminalApprover::between_prompts(|| read_if_ready(&mut buffer)))
            {
                Err(Errno::INTR | Errno::AGAIN) => {}
                Ok(count @ 1..) if runtime.block_on(command.write(&buffer[..count])).is_ok() => {}
                _ => return command.close_stdin(),
            }
        }
    });
    Ok(stop)
}
