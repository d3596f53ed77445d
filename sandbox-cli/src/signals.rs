//! The signals that we catch: to pass them on to the command, or to stop what we are doing.

use std::future::poll_fn;
use std::task::Poll;

use cofferdam::{Error, Result, Signal};
use tokio::signal::unix::{self, SignalKind};

const ENDING: [Signal; 4] = [Signal::INTERRUPT, Signal::TERMINATE, Signal::HANG_UP, Signal::QUIT];

pub(crate) enum Caught {
    Signal(Signal),
    Resize,
}

pub(crate) struct Signals(Vec<(Option<Signal>, unix::Signal)>);

impl Signals {
    pub(crate) fn catch() -> Result<Self> {
        let wanted =
            ENDING.into_iter().chain([Signal::USER_1, Signal::USER_2]).map(Some).chain([None]);
        let listen = |signal: Option<Signal>| {
            let kind = signal.map_or(SignalKind::window_change(), |signal| {
                SignalKind::from_raw(signal.number())
            });
            unix::signal(kind).map(|listener| (signal, listener)).map_err(Error::other)
        };
        wanted.map(listen).collect::<Result<_>>().map(Self)
    }

    pub(crate) async fn next(&mut self) -> Caught {
        poll_fn(|context| {
            let ready = self.0.iter_mut().find_map(|(signal, listener)| {
                listener.poll_recv(context).is_ready().then_some(*signal)
            });
            ready.map_or(Poll::Pending, |signal| {
                Poll::Ready(signal.map_or(Caught::Resize, Caught::Signal))
            })
        })
        .await
    }

    /// Waits for a signal that would have ended us, had we not caught it.
    pub(crate) async fn interruption(&mut self) -> Signal {
        loop {
            if let Caught::Signal(signal) = self.next().await
                && is_ending(signal)
            {
                return signal;
            }
        }
    }
}

pub(crate) fn is_ending(signal: Signal) -> bool {
    ENDING.contains(&signal)
}
