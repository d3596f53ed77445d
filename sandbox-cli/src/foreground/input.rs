//! Passes our standard input to the command.

use std::io::PipeReader;
use std::time::Duration;

use cofferdam::{ChildHandle, Error, Result, TerminalApprover};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{fstat, stat};
use rustix::io::{Errno, read};
use rustix::stdio::stdin;
use rustix::termios::{QueueSelector, isatty, tcflush};
use tokio::runtime::Handle;

use super::{Link, Screen};
use crate::terminal;

/// Ctrl-Z.
const SUSPEND_KEY: u8 = 0x1a;
/// Ctrl-\.
const DETACH_KEY: u8 = 0x1c;
/// A terminal answers the queries in replayed output within this time. The program has had those answers.
pub(super) const REPLAY_TIME: Duration = Duration::from_millis(250);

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

/// Returns only when the user leaves a session. Once the future is dropped, no more input is taken,
/// because a prompt may follow.
pub(super) async fn forward_until_detached(
    command: ChildHandle,
    link: Link,
    screen: Screen,
) -> Result<()> {
    if matches!(link, Link::OutputOnly | Link::Watcher) {
        return std::future::pending().await;
    }
    if link == Link::Reattached {
        tokio::time::sleep(REPLAY_TIME).await;
        // If the terminal is closed, the reading finds that out.
        TerminalApprover::between_prompts(|| tcflush(stdin(), QueueSelector::IFlush).ok());
    }
    let (stopped, _stop) = std::io::pipe().map_err(Error::other)?;
    let forwarder =
        Forwarder { command: command.clone(), link, screen, runtime: Handle::current() };
    let reading = tokio::task::spawn_blocking(move || forwarder.run(&stopped));
    let has_left = reading.await.map_err(Error::other)?;
    if has_left && link.can_detach() {
        return Ok(());
    }
    command.close_stdin();
    std::future::pending().await
}

struct Forwarder {
    command: ChildHandle,
    link: Link,
    screen: Screen,
    runtime: Handle,
}

impl Forwarder {
    /// Returns true if the user has left, and false if the command takes no more input.
    fn run(&self, stopped: &PipeReader) -> bool {
        let mut buffer = vec![0; 128 << 10];
        loop {
            let mut waiting = [
                PollFd::new(stopped, PollFlags::IN),
                PollFd::from_borrowed_fd(stdin(), PollFlags::IN),
            ];
            let polled = poll(&mut waiting, None);
            if !waiting[0].revents().is_empty() {
                return false;
            }
            let read = polled
                .and_then(|_| TerminalApprover::between_prompts(|| read_if_ready(&mut buffer)));
            let input = match read {
                Err(Errno::INTR | Errno::AGAIN) => continue,
                Ok(0) | Err(_) => return true,
                Ok(count) => &buffer[..count],
            };
            if self.link.has_terminal() {
                self.screen.note_input(input);
            }
            // A key arrives alone. The same byte in a paste is the command's.
            if self.link.can_detach() && is_key(input, DETACH_KEY) {
                return true;
            }
            if self.link.has_terminal()
                && is_key(input, SUSPEND_KEY)
                && self.runtime.block_on(self.command.suspend())
            {
                self.screen.stop_with(&self.command);
            } else if self.runtime.block_on(self.command.write(input)).is_err() {
                return false;
            }
        }
    }
}

/// A program can have the terminal send a control key in kitty's encoding or in xterm's.
fn is_key(input: &[u8], control: u8) -> bool {
    if input.first() != Some(&0x1b) {
        return input == [control];
    }
    let letter = (control | 0x40).to_ascii_lowercase();
    [format!("\x1b[{letter};5u"), format!("\x1b[27;5;{letter}~")]
        .iter()
        .any(|key| key.as_bytes() == input)
}
