//! Writes the command's own messages and results.

use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::{PollFd, PollFlags, poll};

use crate::status;

static WAITS_FOR_READERS: AtomicBool = AtomicBool::new(true);

/// Our own messages go to standard error. If that is closed, there is nobody to tell.
pub(crate) fn say(message: impl std::fmt::Display) {
    let mut stderr = [PollFd::from_borrowed_fd(rustix::stdio::stderr(), PollFlags::OUT)];
    if !WAITS_FOR_READERS.load(Relaxed) && poll(&mut stderr, Some(&Default::default())) != Ok(1) {
        return;
    }
    std::io::stderr().write_all(format!("cofferdam: {message}\n").as_bytes()).ok();
}

/// Our messages may go to the same reader that has stalled the command's output, and must not hang on it.
pub(crate) fn stop_waiting_for_readers() {
    WAITS_FOR_READERS.store(false, Relaxed);
}

/// A reader that has seen enough, as `head` has, ends us quietly.
pub(crate) fn print(text: impl std::fmt::Display) -> cofferdam::Result<()> {
    match std::io::stdout().write_all(text.to_string().as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {
            std::process::exit(status::of_signal(13).into())
        }
        other => other.map_err(|error| cofferdam::Error::io("write to", "standard output", error)),
    }
}
