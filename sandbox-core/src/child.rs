//! A running command.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::backend::{Control, Events, InUse};
use crate::output::Capture;
use crate::{ByteSize, Exit, Output, Result, Signal, TerminalSize};

/// What a running command produces.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// Part of its standard output.
    Stdout(Bytes),
    /// Part of its standard error.
    Stderr(Bytes),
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
    exit: Option<Exit>,
}

impl Child {
    /// Joins the two halves of a command. This is for backends.
    pub fn new(events: Box<dyn Events>, control: Arc<dyn Control>) -> Self {
        Self {
            events,
            handle: ChildHandle(control),
            capture_limit: ByteSize::mib(8),
            in_use: None,
            exit: None,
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
        if let Some(exit) = &self.exit {
            return Ok(Event::Exit(exit.clone()));
        }
        let event = self.events.next().await?;
        if let Event::Exit(exit) = &event {
            self.exit = Some(exit.clone());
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
                Event::Exit(exit) => {
                    return Ok(Output { exit, stdout: stdout.finish(), stderr: stderr.finish() });
                }
            }
        }
    }

    /// Lets it run in the background until it or the sandbox ends, discarding its output.
    pub fn detach(mut self) -> ChildHandle {
        let handle = self.handle();
        self.in_use = None;
        handle.0.detach();
        tokio::spawn(async move { self.wait().await });
        handle
    }
}

impl fmt::Debug for Child {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Child").field("exit", &self.exit).finish_non_exhaustive()
    }
}

/// Controls a running command. Once the command has ended, signals and resizing do nothing.
#[derive(Clone)]
pub struct ChildHandle(pub(crate) Arc<dyn Control>);

impl ChildHandle {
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

impl fmt::Debug for ChildHandle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ChildHandle").finish_non_exhaustive()
    }
}
