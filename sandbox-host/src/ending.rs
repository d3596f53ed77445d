//! Stops a sandbox and takes it down, in the order that keeps its work.

use std::sync::Arc;
use std::time::Duration;

use cofferdam_runtime::{Error, Result};
use cofferdam_wire::{Event, Request};
use tokio::sync::Mutex;

use crate::channel::{Channel, Closed, Incoming, Phase, Purpose};
use crate::work::Work;
use crate::write_back::WriteBack;

/// How long the guest gets to send its last figures before the isolation is removed regardless.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
/// Saving may take long, but a guest that answers nothing for this long is given up.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long processes get to end in good order when the sandbox is stopped.
pub(crate) const GRACE: Duration = Duration::from_secs(5);

/// All that the end of a sandbox needs. Dropping it ends the sandbox at once.
pub(crate) struct Lifecycle {
    pub(crate) channel: Arc<Channel>,
    pub(crate) work: Work,
    pub(crate) write_back: Option<WriteBack>,
    /// Once the sandbox has been stopped, this says whether all of its writes reached the host.
    is_written_back: Mutex<Option<bool>>,
}

impl Lifecycle {
    pub(crate) fn new(channel: Arc<Channel>, work: Work, write_back: Option<WriteBack>) -> Self {
        Self { channel, work, write_back, is_written_back: Mutex::new(None) }
    }

    /// The answer lands in the channel's totals.
    pub(crate) async fn fetch_usage(&self, request: &Request) -> Result<()> {
        let mut stream =
            self.channel.open(request, Purpose("measure", self.work.options.path.clone()))?;
        match stream.next().await? {
            Incoming::Event(Event::Usage(_)) => Ok(()),
            _ => Err(stream.unexpected()),
        }
    }

    /// Ends the leases and, after this much grace, the processes. Then writes back what they left.
    pub(crate) async fn stop(&self, grace: Duration) -> Result<()> {
        let mut is_written_back = self.is_written_back.lock().await;
        if is_written_back.is_some() || self.channel.closed().is_some() {
            return Ok(());
        }
        self.channel.mark_stopped();
        let write_back = async {
            if !grace.is_zero() {
                let purpose = Purpose("end the processes in", self.work.options.path.clone());
                self.channel.perform(&Request::Terminate(grace), purpose).await?;
            }
            self.fetch_usage(&Request::Stop).await?;
            let saved = self.work.last_checkpoint().await;
            match &self.write_back {
                Some(write_back) => write_back.mirror().await.and(saved),
                None => saved,
            }
        };
        let watch_the_guest = async {
            self.channel.close_if_silent(SHUTDOWN_TIMEOUT, SILENCE_TIMEOUT).await;
            // With the channel closed, writing back fails by itself.
            std::future::pending().await
        };
        let guarded = async {
            tokio::select! {
                written = write_back => written,
                never = watch_the_guest => never,
            }
        };
        let (written, leases) = tokio::join!(guarded, self.channel.shut_gateway_down());
        *is_written_back = Some(written.is_ok());
        written.and(leases)
    }

    pub(crate) async fn destroy(&self) -> Result<()> {
        let stopped =
            if self.write_back.is_some() { self.stop(Duration::ZERO).await } else { Ok(()) };
        self.channel.expect_the_end();
        // If the guest is gone or stuck, its last figures stand.
        tokio::time::timeout(SHUTDOWN_TIMEOUT, self.fetch_usage(&Request::Shutdown)).await.ok();
        self.channel.close(Closed::Destroyed);
        let gone = match self.channel.reaches(|phase| matches!(phase, Phase::Gone(_))).await {
            Phase::Gone(Some(error)) => Err(Error::Other(error.into())),
            _ => Ok(()),
        };
        let is_written_back = *self.is_written_back.lock().await == Some(true);
        let closed = match &self.write_back {
            Some(write_back) => write_back.close().await,
            None => Ok(()),
        };
        self.work.finish(is_written_back).await.and(stopped).and(gone).and(closed)
    }
}

impl Drop for Lifecycle {
    fn drop(&mut self) {
        self.channel.close(Closed::Destroyed);
    }
}
