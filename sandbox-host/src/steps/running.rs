//! Ends a cause when its command, its shell or its file ends.

use std::sync::{Arc, Weak};

use cofferdam_runtime::backend::{Events, FileAnswer, FileSink};
use cofferdam_runtime::{Bytes, Event, Result, async_trait};
use cofferdam_wire::Status;

use super::{Steps, Writer};

/// A shell reports a signal as its number above this.
const SIGNALLED: i32 = 128;

/// Something that may write. Dropping this says that it has ended.
pub(crate) struct Running {
    steps: Weak<Steps>,
    writer: Writer,
    exit: Option<i32>,
}

impl Running {
    pub(super) fn new(steps: &Arc<Steps>, writer: Writer) -> Self {
        Self { steps: Arc::downgrade(steps), writer, exit: None }
    }

    pub(crate) fn end_with(mut self, status: Option<Status>) {
        self.exit = status.map(|status| match status {
            Status::Code(code) => code.into(),
            Status::Signal(signal) => SIGNALLED + i32::from(signal),
        });
    }

    /// Lasts until the command's exit is read, or the command is dropped.
    pub(crate) fn during_command(self, events: Box<dyn Events>) -> Box<dyn Events> {
        Box::new(During { inner: events, running: Some(self) })
    }

    /// Lasts until the file is whole, if the answer is one that is still to be written.
    pub(crate) fn during_write(self, answer: FileAnswer) -> FileAnswer {
        match answer {
            FileAnswer::Sink(sink) => {
                FileAnswer::Sink(Box::new(During { inner: sink, running: Some(self) }))
            }
            other => other,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(steps) = self.steps.upgrade() {
            steps.end(self.writer, self.exit);
        }
    }
}

struct During<T> {
    inner: T,
    running: Option<Running>,
}

#[async_trait]
impl Events for During<Box<dyn Events>> {
    async fn next(&mut self) -> Result<Event> {
        let event = self.inner.next().await?;
        if let Event::Exit(exit) = &event
            && let Some(mut running) = self.running.take()
        {
            running.exit = exit.code().or(exit.signal().map(|signal| SIGNALLED + signal));
        }
        Ok(event)
    }
}

#[async_trait]
impl FileSink for During<Box<dyn FileSink>> {
    async fn write(&mut self, piece: Bytes) -> Result<()> {
        self.inner.write(piece).await
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        let Self { inner, running: _running } = *self;
        inner.finish().await
    }
}
