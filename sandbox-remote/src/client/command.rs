//! A command in a served sandbox.

use std::sync::Arc;

use bytes::Bytes;
use cofferdam_runtime::backend::{Control, Events};
use cofferdam_runtime::remote::with_capture_limit;
use cofferdam_runtime::{Child, Error, Event, Result, Signal, TerminalSize, async_trait};
use tokio::sync::{mpsc, oneshot};

use super::link::{Link, OpenCall};
use crate::protocol::{ControlRequest, ProcessRequest, Request};

const LARGEST_WRITE: usize = 1 << 20;

/// Starts or attaches to a command, and returns it with its id.
pub(super) async fn open(link: &Link, request: ProcessRequest) -> Result<(u64, Child)> {
    let capture_limit = match &request {
        ProcessRequest::Spawn { command, .. } => Some(command.get_capture_limit()),
        _ => None,
    };
    let (id, events) = link.open(Request::Process(request)).await?;
    let (queue, queued) = mpsc::unbounded_channel();
    let process = RemoteProcess { link: link.clone(), id };
    tokio::spawn(process.clone().send_in_order(queued));
    let child = Child::new(Box::new(events), Arc::new(RemoteControl { process, queue }));
    Ok((id, capture_limit.into_iter().fold(child, with_capture_limit)))
}

#[async_trait]
impl Events for OpenCall {
    async fn next(&mut self) -> Result<Event> {
        OpenCall::next(self).await
    }
}

#[derive(Clone)]
struct RemoteProcess {
    link: Link,
    id: u64,
}

enum Queued {
    Request(ControlRequest),
    /// This is dropped once all that was queued before it has been done.
    Marker(oneshot::Sender<()>),
}

impl RemoteProcess {
    async fn send(&self, request: ControlRequest) -> Result<bool> {
        self.link.call(Request::Process(ProcessRequest::Control(self.id, request))).await
    }

    async fn send_in_order(self, mut queued: mpsc::UnboundedReceiver<Queued>) {
        while let Some(next) = queued.recv().await {
            match next {
                // Signals and resizing do nothing to a command that has ended.
                Queued::Request(request) => drop(self.send(request).await),
                Queued::Marker(marker) => drop(marker),
            }
        }
    }
}

struct RemoteControl {
    process: RemoteProcess,
    /// The requests of the methods that cannot wait.
    queue: mpsc::UnboundedSender<Queued>,
}

impl RemoteControl {
    fn enqueue(&self, queued: Queued) {
        // The task ends early only with its runtime.
        self.queue.send(queued).ok();
    }

    /// A write may wait for long, so it does not go through the queue, and signals can pass it.
    async fn send_after_queue(&self, request: ControlRequest) -> Result<bool> {
        let (marker, reached) = oneshot::channel();
        self.enqueue(Queued::Marker(marker));
        // The marker is never sent, only dropped.
        reached.await.ok();
        self.process.send(request).await
    }
}

#[async_trait]
impl Control for RemoteControl {
    async fn write(&self, data: &[u8]) -> Result<()> {
        for piece in data.chunks(LARGEST_WRITE) {
            match self.send_after_queue(ControlRequest::Write(Bytes::copy_from_slice(piece))).await
            {
                Ok(_) => {}
                Err(Error::Invalid { what: "process", .. }) => {
                    let cause = std::io::Error::new(std::io::ErrorKind::BrokenPipe, "it has ended");
                    return Err(Error::io("write to", "the command", cause));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn close_stdin(&self) {
        self.enqueue(Queued::Request(ControlRequest::CloseInput));
    }

    fn signal(&self, signal: Signal) {
        self.enqueue(Queued::Request(ControlRequest::Signal(signal.number())));
    }

    fn resize(&self, size: TerminalSize) {
        self.enqueue(Queued::Request(ControlRequest::Resize(size)));
    }

    async fn suspend(&self) -> bool {
        self.send_after_queue(ControlRequest::Suspend).await.unwrap_or(false)
    }

    fn detach(&self) {
        self.enqueue(Queued::Request(ControlRequest::Detach));
    }
}
