//! A running command.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::gate::InUse;
use crate::output::Capture;
use crate::{ByteSize, Error, Exit, Output, Result, Signal, TerminalSize};

/// How much of a detached command's latest output is kept.
const RECENT_OUTPUT: usize = 256 << 10;

/// What a running command produces.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// Part of its standard output.
    Stdout(Bytes),
    /// Part of its standard error.
    Stderr(Bytes),
    /// A [suspendable](crate::Command::suspendable) command has stopped itself, until [`Signal::CONTINUE`].
    Suspended,
    /// The command has ended, and all of its output has been delivered.
    Exit(Exit),
}

/// A running command. Dropping it before its end kills all of its processes.
///
/// A command whose output is not read is slowed down, and no other command is.
#[must_use = "dropping a child kills it; call `detach` to let it run"]
pub struct Child {
    pub(crate) events: Box<dyn Events>,
    pub(crate) handle: ChildHandle,
    pub(crate) capture_limit: ByteSize,
    pub(crate) in_use: Option<InUse>,
    status: watch::Sender<Status>,
}

/// What a command's handles can learn of it.
#[derive(Default)]
struct Status {
    exit: Option<Exit>,
    /// Why a detached command's exit will never be known.
    failure: Option<String>,
    recent_output: VecDeque<u8>,
}

impl Status {
    fn keep(&mut self, output: &[u8]) {
        self.recent_output.extend(output);
        let excess = self.recent_output.len().saturating_sub(RECENT_OUTPUT);
        self.recent_output.drain(..excess);
    }
}

impl Child {
    /// Joins the two halves of a command. This is for backends.
    pub fn new(events: Box<dyn Events>, control: Arc<dyn Control>) -> Self {
        let (status, watched) = watch::channel(Status::default());
        Self {
            events,
            handle: ChildHandle(control, watched),
            capture_limit: ByteSize::mib(8),
            in_use: None,
            status,
        }
    }

    /// A handle for writing to the command and signalling it, while this one reads.
    pub fn handle(&self) -> ChildHandle {
        self.handle.clone()
    }

    /// The next piece of output, or the exit. After the exit, it returns the exit again.
    ///
    /// No output is lost if the future is dropped.
    pub async fn next_event(&mut self) -> Result<Event> {
        if let Some(exit) = self.handle.exit() {
            return Ok(Event::Exit(exit));
        }
        let event = self.events.next().await?;
        if let Event::Exit(exit) = &event {
            self.status.send_modify(|status| status.exit = Some(exit.clone()));
            self.in_use = None;
        }
        Ok(event)
    }

    /// Waits for the end, discarding output.
    pub async fn wait(&mut self) -> Result<Exit> {
        loop {
            if let Event::Exit(exit) = self.next_event().await? {
                return Ok(exit);
            }
        }
    }

    /// Waits for the end, capturing the output that has not been read yet.
    pub async fn wait_with_output(mut self) -> Result<Output> {
        let mut stdout = Capture::new(self.capture_limit);
        let mut stderr = Capture::new(self.capture_limit);
        loop {
            match self.next_event().await? {
                Event::Stdout(data) => stdout.push(&data),
                Event::Stderr(data) => stderr.push(&data),
                Event::Suspended => {}
                Event::Exit(exit) => {
                    return Ok(Output { exit, stdout: stdout.finish(), stderr: stderr.finish() });
                }
            }
        }
    }

    /// Lets it run in the background until it or the sandbox ends. The handle has its
    /// [recent output](ChildHandle::recent_output), and the rest is discarded.
    pub fn detach(mut self) -> ChildHandle {
        let handle = self.handle();
        self.in_use = None;
        handle.0.detach();
        tokio::spawn(self.keep_recent_output());
        handle
    }

    async fn keep_recent_output(mut self) {
        loop {
            match self.next_event().await {
                Ok(Event::Stdout(data) | Event::Stderr(data)) => {
                    self.status.send_modify(|status| status.keep(&data));
                }
                Ok(Event::Suspended) => {}
                Ok(Event::Exit(_)) => return,
                Err(error) => {
                    self.status.send_modify(|status| status.failure = Some(error.to_string()));
                    return;
                }
            }
        }
    }
}

impl fmt::Debug for Child {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Child").field("exit", &self.handle.exit()).finish_non_exhaustive()
    }
}

/// Controls a running command. Once the command has ended, signals and resizing do nothing.
#[derive(Clone)]
pub struct ChildHandle(Arc<dyn Control>, watch::Receiver<Status>);

impl ChildHandle {
    /// How the command ended, once it has. Unless it is detached, its [`Child`] must have read that.
    pub fn exit(&self) -> Option<Exit> {
        self.1.borrow().exit.clone()
    }

    /// Waits for that exit. It fails if the child was dropped first, or the sandbox was lost.
    pub async fn wait(&self) -> Result<Exit> {
        // Waiting fails when the child is gone, which the missing exit then shows.
        self.1.clone().wait_for(|status| status.exit.is_some()).await.ok();
        self.exit().ok_or_else(|| {
            let failure = self.1.borrow().failure.clone();
            let cause = failure.unwrap_or_else(|| "it was dropped".into());
            Error::Other(format!("the command's exit is not known: {cause}").into())
        })
    }

    /// The last 256 KiB that it has written since it was detached, with both outputs together.
    pub fn recent_output(&self) -> Vec<u8> {
        self.1.borrow().recent_output.clone().into()
    }

    /// Writes to its input, waiting while it is slow to read. Fails once it has ended.
    pub async fn write(&self, data: impl AsRef<[u8]>) -> Result<()> {
        self.0.write(data.as_ref()).await
    }

    /// Ends its input. On a terminal, this types the end-of-file key.
    pub fn close_stdin(&self) {
        self.0.close_stdin();
    }

    /// Sends a signal to its process group.
    pub fn signal(&self, signal: Signal) {
        self.0.signal(signal);
    }

    /// Kills all of its processes.
    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    /// Stops a command on a terminal, as Ctrl-Z stops a job, until it gets [`Signal::CONTINUE`].
    ///
    /// Returns false, and does nothing, if the command manages jobs itself, as an interactive shell
    /// does. Write the key to it then.
    pub async fn suspend(&self) -> bool {
        self.0.suspend().await
    }

    /// Resizes its terminal, if it has one.
    pub fn resize(&self, size: TerminalSize) {
        self.0.resize(size);
    }
}

cofferdam_core::debug_shows!(ChildHandle);

/// The reading half of a command. Dropping it before the exit must kill the command.
#[async_trait]
pub trait Events: Send {
    /// The next event. It must lose nothing if the future is dropped. Not called after the exit.
    async fn next(&mut self) -> Result<Event>;
}

/// The writing half of a command. See [`ChildHandle`].
#[async_trait]
pub trait Control: Send + Sync {
    /// Writes to the command's input.
    async fn write(&self, data: &[u8]) -> Result<()>;
    /// Ends its input.
    fn close_stdin(&self);
    /// Signals its process group.
    fn signal(&self, signal: Signal);
    /// Resizes its terminal.
    fn resize(&self, size: TerminalSize);
    /// Stops it as Ctrl-Z would, and says whether it did. By default it does not.
    async fn suspend(&self) -> bool {
        false
    }
    /// Is told that the command is to run on in the background.
    fn detach(&self) {}
}
