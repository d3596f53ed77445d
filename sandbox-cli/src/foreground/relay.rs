//! Passes the command's output out, and our signals in.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cofferdam::{Child, ChildHandle, Error, Event, Exit, Limit, Result, Signal, TerminalApprover};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, write};
use rustix::stdio::{stderr, stdout};

use super::{Link, Screen};
use crate::output::say;
use crate::signals::{self, Caught, Signals};
use crate::terminal;

const BROKEN_PIPE: i32 = 13;
/// A program can ignore a signal, but the user must be able to stop it.
const SIGNALS_BEFORE_KILL: usize = 3;

/// Once the command should have ended, a reader that takes nothing for this long is given up.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

/// When the write that is now waiting for its reader began.
#[derive(Clone, Default)]
struct PendingWrite(Arc<Mutex<Option<Instant>>>);

impl PendingWrite {
    fn set(&self, began: Option<Instant>) {
        *self.0.lock() = began;
    }

    fn is_stalled(&self) -> bool {
        let began = *self.0.lock();
        began.is_some_and(|began| began.elapsed() >= STALL_TIMEOUT)
    }
}

/// `timeout` is how long the command may run. Returns `None` if a signal has detached us from a session.
pub(super) async fn relay(
    mut child: Child,
    link: Link,
    screen: &Screen,
    signals: &mut Signals,
    timeout: Duration,
) -> Result<Option<Exit>> {
    let handle = child.handle();
    let pending = PendingWrite::default();
    let output = async {
        let first = child.next_event().await?;
        if let Event::Exit(exit) = first {
            return Ok(exit);
        }
        // Writing may block for as long as our reader likes, and signals must still get through.
        let runtime = tokio::runtime::Handle::current();
        let pending = pending.clone();
        let screen = screen.clone();
        let copying = tokio::task::spawn_blocking(move || {
            runtime.block_on(copy_output(first, child, link, pending, screen))
        });
        copying.await.map_err(Error::other)?
    };
    tokio::select! {
        exit = output => exit.map(Some),
        exit = forward(signals, &handle, link, &pending, timeout) => {
            if exit.is_some() {
                crate::output::stop_waiting_for_readers();
                say("the rest of the output is dropped, because its reader has stopped reading");
            }
            Ok(exit)
        }
    }
}

/// Returns an exit only if the real one cannot arrive, because the output before it is not being read.
async fn forward(
    signals: &mut Signals,
    command: &ChildHandle,
    link: Link,
    pending: &PendingWrite,
    timeout: Duration,
) -> Option<Exit> {
    let began = Instant::now();
    let mut interrupts = 0;
    let mut ending: Option<Signal> = None;
    loop {
        let pause =
            if ending.is_some() { Duration::ZERO } else { timeout.saturating_sub(began.elapsed()) };
        match tokio::time::timeout(pause.max(STALL_TIMEOUT / 4), signals.next()).await {
            Ok(Caught::Resize) => command.resize(terminal::size()),
            Ok(Caught::Signal(Signal::HANG_UP | Signal::TERMINATE | Signal::QUIT))
                if link.can_detach() =>
            {
                return None;
            }
            Ok(Caught::Signal(signal)) => {
                interrupts +=
                    usize::from(signal == Signal::INTERRUPT || signal == Signal::TERMINATE);
                let has_insisted = interrupts >= SIGNALS_BEFORE_KILL;
                command.signal(if has_insisted { Signal::KILL } else { signal });
                if signals::is_ending(signal) {
                    ending = Some(signal);
                }
            }
            Err(_) if pending.is_stalled() => {
                let exit =
                    Exit::killed(ending.unwrap_or(Signal::KILL).number(), Default::default());
                return Some(exit.with_limit(ending.is_none().then_some(Limit::Time)));
            }
            Err(_) => {}
        }
    }
}

async fn copy_output(
    mut event: Event,
    mut child: Child,
    link: Link,
    pending: PendingWrite,
    screen: Screen,
) -> Result<Exit> {
    let mut failed_writes = 0;
    let began = Instant::now();
    let show = |out: BorrowedFd<'_>, data: &[u8]| {
        write_all(out, &screen.admit(data, rustix::termios::isatty(out)), &pending)
    };
    loop {
        let written = match event {
            Event::Exit(exit) => return Ok(exit),
            Event::Stdout(data) => show(stdout(), &data),
            Event::Stderr(data) => show(stderr(), &data),
            Event::Suspended => {
                let is_replayed =
                    link == Link::Reattached && began.elapsed() < super::input::REPLAY_TIME;
                if link.has_terminal() && !is_replayed {
                    screen.stop_with(&child.handle());
                } else {
                    child.handle().signal(Signal::CONTINUE);
                }
                Ok(())
            }
            _ => Ok(()),
        };
        match written {
            Ok(()) => {}
            // The reader has gone, as `head` does. A program that ignores SIGPIPE would get an
            // error from its write, which we cannot give it, so it is killed if it keeps writing.
            Err(Errno::PIPE) if !link.can_detach() => {
                failed_writes += 1;
                let signal =
                    if failed_writes < 1000 { Signal::from_number(BROKEN_PIPE) } else { None };
                child.handle().signal(signal.unwrap_or(Signal::KILL));
            }
            Err(error) => return Err(Error::io("write", "the command's output", error)),
        }
        event = child.next_event().await?;
    }
}

/// Output that does not reach the terminal may wait for its reader, and must not hold up a prompt.
fn write_between_prompts(
    out: BorrowedFd<'_>,
    data: &[u8],
    pending: &PendingWrite,
) -> rustix::io::Result<usize> {
    if rustix::termios::isatty(out) {
        return TerminalApprover::between_prompts(|| write(out, data));
    }
    TerminalApprover::between_prompts(|| ());
    pending.set(Some(Instant::now()));
    let written = write(out, data);
    if written == Err(Errno::AGAIN) {
        // The next write meets any error of this wait's.
        poll(&mut [PollFd::from_borrowed_fd(out, PollFlags::OUT)], None).ok();
    }
    pending.set(None);
    written
}

fn write_all(
    out: BorrowedFd<'_>,
    mut data: &[u8],
    pending: &PendingWrite,
) -> rustix::io::Result<()> {
    while !data.is_empty() {
        match write_between_prompts(out, data, pending) {
            Err(Errno::AGAIN | Errno::INTR) => {
                _ = poll(&mut [PollFd::from_borrowed_fd(out, PollFlags::OUT)], None)
            }
            other => data = &data[other?..],
        }
    }
    Ok(())
}
