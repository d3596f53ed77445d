//! Shows how a slow step is getting on, and stops it at a signal.

use std::future::Future;
use std::io::IsTerminal;
use std::pin::pin;
use std::time::{Duration, Instant};

use cofferdam::{Error, Result, Signal, WorkProgress, WorkStage};

use super::summary::count;
use crate::output::say;
use crate::progress::{clear_progress, show};
use crate::signals::Signals;
use crate::status;

/// On a terminal, a step that is over sooner shows nothing.
const QUIET_TIME: Duration = Duration::from_secs(1);
const TERMINAL_INTERVAL: Duration = Duration::from_millis(200);
/// A line in a log stays, so a busy moment must not be enough for one.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// How long a cancelled step that changes nothing gets to clear up after itself.
const CANCEL_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) struct Watcher {
    pub(crate) progress: WorkProgress,
    pub(crate) signals: Signals,
    is_quiet: bool,
    interruption: Option<Signal>,
}

/// What a signal does to a step.
#[derive(Clone, Copy, PartialEq)]
enum OnSignal {
    Cancel,
    /// The step goes on, unless a second signal comes.
    Finish,
}

impl Watcher {
    pub(crate) fn new(progress: WorkProgress, is_quiet: bool) -> Result<Self> {
        Ok(Self { progress, signals: Signals::catch()?, is_quiet, interruption: None })
    }

    /// The signal that has cut a step short, if one has.
    pub(crate) fn interruption(&self) -> Option<Signal> {
        self.interruption
    }

    /// After a signal, the status is that signal's, whatever the error.
    pub(crate) fn status_of(&self, error: &Error) -> u8 {
        self.interruption
            .map_or_else(|| status::of_error(error), |signal| status::of_signal(signal.number()))
    }

    /// Says what has failed, and returns the exit status for that.
    pub(crate) fn fail(&self, error: &Error) -> u8 {
        say(error);
        self.status_of(error)
    }

    /// Runs a step that a signal cancels.
    pub(crate) async fn run<T>(&mut self, step: impl Future<Output = Result<T>>) -> Result<T> {
        if self.interruption.is_some() {
            return Err(interrupted());
        }
        self.watch(step, OnSignal::Cancel).await
    }

    /// Runs the step that secures the work.
    pub(crate) async fn finish<T>(&mut self, step: impl Future<Output = Result<T>>) -> Result<T> {
        self.watch(step, OnSignal::Finish).await
    }

    async fn watch<T>(
        &mut self,
        step: impl Future<Output = Result<T>>,
        on_signal: OnSignal,
    ) -> Result<T> {
        let mut step = pin!(step);
        let mut line = ProgressLine::new(&self.progress, self.is_quiet);
        let mut was_warned = false;
        loop {
            let signal = tokio::select! {
                biased;
                result = &mut step => return result.map_err(|error| self.explain(error)),
                signal = self.signals.interruption() => signal,
                () = tokio::time::sleep(line.pause()) => {
                    line.show();
                    continue;
                }
            };
            clear_progress();
            self.interruption = Some(signal);
            self.progress.cancel();
            if let Ok(result) = tokio::time::timeout(CANCEL_TIMEOUT, &mut step).await {
                return result.map_err(|error| self.explain(error));
            }
            let is_applying = self.progress.stage() == Some(WorkStage::Applying);
            if was_warned || (on_signal == OnSignal::Cancel && !is_applying) {
                return Err(interrupted());
            }
            was_warned = true;
            let doing =
                if is_applying { "undoing the unfinished apply" } else { "saving the work first" };
            say(format_args!("{doing}; another signal stops that too"));
        }
    }

    fn explain(&self, error: Error) -> Error {
        let is_cancellation =
            self.interruption.is_some() && error.to_string().ends_with("it was cancelled");
        if is_cancellation { interrupted() } else { error }
    }
}

/// Shows how a step is getting on, and leaves signals alone.
pub(crate) async fn showing_progress<T>(
    progress: &WorkProgress,
    is_quiet: bool,
    step: impl Future<Output = T>,
) -> T {
    let mut step = pin!(step);
    let mut line = ProgressLine::new(progress, is_quiet);
    loop {
        match tokio::time::timeout(line.pause(), &mut step).await {
            Ok(result) => return result,
            Err(_) => line.show(),
        }
    }
}

fn interrupted() -> Error {
    Error::Other("interrupted".into())
}

/// Shows progress. On a terminal, it rewrites one line. Elsewhere, it prints a line now and then.
struct ProgressLine {
    progress: WorkProgress,
    is_quiet: bool,
    is_terminal: bool,
    /// What the handle said before this step, which is no news.
    at_start: (Option<WorkStage>, u64),
    began: Instant,
}

impl ProgressLine {
    fn new(progress: &WorkProgress, is_quiet: bool) -> Self {
        Self {
            progress: progress.clone(),
            is_quiet,
            is_terminal: std::io::stderr().is_terminal(),
            at_start: (progress.stage(), progress.files()),
            began: Instant::now(),
        }
    }

    fn pause(&self) -> Duration {
        let interval = if self.is_terminal { TERMINAL_INTERVAL } else { LOG_INTERVAL };
        QUIET_TIME.saturating_sub(self.began.elapsed()).max(interval)
    }

    fn show(&mut self) {
        let files = self.progress.files();
        let is_news = !self.is_quiet && (self.progress.stage(), files) != self.at_start;
        if !is_news {
            return;
        }
        let Some(stage) = self.progress.stage() else { return };
        let text = if files == 0 {
            stage.to_string()
        } else {
            format!("{stage}: {}", count(files as usize, "file"))
        };
        if self.is_terminal { show(&format!("cofferdam: {text}")) } else { say(text) }
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        clear_progress();
    }
}
