//! Many streams over one byte stream to the guest.

mod driver;
#[cfg_attr(not(feature = "egress"), path = "no_egress.rs")]
pub(crate) mod egress;
mod execs;
pub(crate) mod socket;
mod state;
mod stream;
pub(crate) mod sudo;

use std::sync::Arc;
use std::time::Duration;

use cofferdam_runtime::backend::EndSignal;
use cofferdam_runtime::{Error, Limit, PlatformProblem, Result};
use cofferdam_wire::{self as wire, CONTROL, Failure, Fault, Request};
use egress::Gateway;
use parking_lot::{Mutex, MutexGuard};
use state::{ChannelState, Stopped};
pub(crate) use state::{Closed, Phase, Totals};
pub(crate) use stream::{Incoming, Outgoing, Stream};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{OnceCell, watch};

use crate::steps::Steps;
use crate::{Isolation, Launch};

pub(crate) type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub(crate) type Writer = Box<dyn AsyncWrite + Send + Unpin>;

pub(crate) struct Channel {
    state: Mutex<ChannelState>,
    phase: watch::Receiver<Phase>,
    pub(crate) gateway: Option<Gateway>,
    /// Whether each program goes to the gate. Otherwise the guest asks only about shells.
    decides_on_programs: bool,
    /// How shutting the gateway down went, once that has been done.
    gateway_end: OnceCell<Result<(), String>>,
}

impl Channel {
    /// Starts the task that reads from the guest, and that tears the isolation down at the end.
    pub(crate) fn start(
        (reader, writer): (Reader, Writer),
        isolation: Box<dyn Isolation>,
        launch: &mut Launch,
        gateway: Option<Gateway>,
        lifetime: Option<Duration>,
        decides_on_programs: bool,
    ) -> Arc<Self> {
        let (announce, phase) = watch::channel(Phase::Starting);
        let mut state = ChannelState::new(writer, lifetime);
        state.last_moment = launch.last_moment.map(Into::into);
        let channel = Arc::new(Self {
            state: Mutex::new(state),
            phase,
            gateway,
            decides_on_programs,
            gateway_end: OnceCell::new(),
        });
        let driver = driver::Driver::new(channel.clone(), reader, announce);
        tokio::spawn(driver.run(isolation, std::mem::take(&mut launch.held)));
        channel
    }

    /// Keeps an idle channel open through proxies, and ends one that has silently broken.
    pub(crate) async fn keep_alive(self: Arc<Self>, silence_timeout: Duration) {
        tokio::select! {
            () = self.close_if_silent(silence_timeout / 6, silence_timeout) => {}
            _ = self.reaches(|phase| matches!(phase, Phase::Gone(_))) => {}
        }
    }

    /// Asks the guest something after each pause. Returns when the channel is closed, and closes it if
    /// an answer takes longer than `timeout`.
    pub(crate) async fn close_if_silent(self: &Arc<Self>, pause: Duration, timeout: Duration) {
        loop {
            tokio::time::sleep(pause).await;
            let Ok(mut stream) = self.open(&Request::Usage, Purpose("reach", "the guest".into()))
            else {
                return;
            };
            if tokio::time::timeout(timeout, stream.next()).await.is_err() {
                let reason = format!("it has not answered for {timeout:?}");
                return self.close(Closed::Platform(PlatformProblem::ConnectionLost, reason));
            }
        }
    }

    /// Cuts the network, and has every lease revoked. Later calls give the first one's result.
    pub(crate) async fn shut_gateway_down(&self) -> Result<()> {
        let Some(gateway) = &self.gateway else { return Ok(()) };
        let shut_down = || async { gateway.shut_down().await.map_err(|error| error.to_string()) };
        self.gateway_end.get_or_init(shut_down).await.clone().map_err(Error::other)
    }

    /// From now on, nothing is started or written.
    pub(crate) fn mark_stopped(&self) {
        self.state().stopped.get_or_insert(Stopped::OnRequest);
    }

    /// Fails with the reason if the sandbox has ended.
    pub(crate) fn check_running(&self) -> Result<()> {
        self.state().check_running()
    }

    pub(crate) fn end_signal(&self) -> EndSignal {
        self.state().end.clone()
    }

    pub(crate) fn time_remaining(&self) -> Option<Duration> {
        let state = self.state();
        let remaining = state.expires?.saturating_duration_since(tokio::time::Instant::now());
        Some(state.check_running().map_or(Duration::ZERO, |()| remaining))
    }

    fn state(&self) -> MutexGuard<'_, ChannelState> {
        self.state.lock()
    }

    pub(crate) fn send_control(&self, request: &Request) -> Result<()> {
        self.state().message(CONTROL, request)
    }

    /// Sends a request on a new stream.
    pub(crate) fn open(self: &Arc<Self>, request: &Request, purpose: Purpose) -> Result<Stream> {
        Stream::open(self, request, purpose, None)
    }

    /// Sends a request that carries no data, and waits until the guest has carried it out.
    pub(crate) async fn perform(
        self: &Arc<Self>,
        request: &Request,
        purpose: Purpose,
    ) -> Result<()> {
        self.open(request, purpose)?.done().await
    }

    /// Ends the sandbox. This needs no running task, so it works from `drop`.
    pub(crate) fn close(&self, reason: Closed) {
        self.state().close(reason);
    }

    /// From now on, the guest's exit is no surprise.
    pub(crate) fn expect_the_end(&self) {
        self.state().is_ending = true;
    }

    pub(crate) fn closed(&self) -> Option<Closed> {
        self.state().closed.clone()
    }

    /// Call this before the first command.
    pub(crate) fn answer_sudo_with(&self, settings: sudo::Settings) {
        self.state().execs.sudo = Arc::new(settings);
    }

    /// Call this before the caller's first command.
    pub(crate) fn report_to(&self, steps: &Arc<Steps>) {
        self.state().execs.steps = Arc::downgrade(steps);
    }

    pub(crate) fn steps(&self) -> Option<Arc<Steps>> {
        self.state().execs.steps.upgrade()
    }

    /// Whether no process of any command is left.
    pub(crate) fn is_idle(&self) -> bool {
        !self.state().is_busy
    }

    pub(crate) fn findings(&self) -> Option<wire::contained::Findings> {
        self.state().findings.take()
    }

    pub(crate) fn extend_lifetime(&self, by: Duration) -> Result<()> {
        let mut state = self.state();
        let Some(expires) = state.expires else { return Ok(()) };
        if state.last_moment.is_some_and(|last| expires + by > last) {
            let reason = "the backend has fixed an earlier end; give it more headroom before creating the sandbox";
            return Err(Error::invalid("extension", reason));
        }
        state.expires = Some(expires + by);
        Ok(())
    }

    /// What has been sent so far was not the caller's.
    pub(crate) fn forget_bytes_in(&self) {
        self.state().totals.bytes_in = 0;
    }

    pub(crate) fn totals(&self) -> Totals {
        self.state().totals
    }

    /// Ends a sandbox whose guest has misbehaved, and returns the error for that.
    pub(crate) fn breach(&self, what: impl ToString) -> Error {
        let reason = Closed::Protocol(what.to_string());
        self.close(reason.clone());
        reason.into()
    }

    pub(crate) async fn reaches(&self, is_awaited: impl FnMut(&Phase) -> bool) -> Phase {
        let mut phase = self.phase.clone();
        phase.wait_for(is_awaited).await.map_or(Phase::Gone(None), |phase| phase.clone())
    }
}

pub(crate) fn limit(limit: wire::Limit) -> Limit {
    match limit {
        wire::Limit::Time => Limit::Time,
        wire::Limit::Lifetime => Limit::Lifetime,
        wire::Limit::Memory => Limit::Memory,
        wire::Limit::Processes => Limit::Processes,
        wire::Limit::Disk => Limit::Disk,
    }
}

/// What a stream was opened for, to name in its errors.
#[derive(Clone)]
pub(crate) struct Purpose(pub(crate) &'static str, pub(crate) std::path::PathBuf);

impl Purpose {
    pub(crate) fn failed(&self, Failure { fault, message }: Failure) -> Error {
        let Self(action, path) = self.clone();
        let kind = match fault {
            Fault::ProgramNotFound => {
                return Error::ProgramNotFound { program: path, reason: message };
            }
            Fault::NotExecutable => return Error::NotExecutable { program: path, reason: message },
            Fault::Limit(wire::Limit::Lifetime) => return Error::Expired,
            Fault::Limit(reached) => return Error::LimitReached(limit(reached)),
            Fault::Errno(number) => std::io::Error::from_raw_os_error(number).kind(),
            Fault::Namespaces | Fault::Layering | Fault::Watching | Fault::Other => {
                std::io::ErrorKind::Other
            }
        };
        Error::io(action, path, std::io::Error::new(kind, message))
    }
}
