//! Decides when to look for changes, so that each step has just what its causes have written.
//!
//! A result never waits for its step. Whatever could write next does, and so does whatever reads the steps.

mod causes;
mod running;

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub(crate) use causes::Writer;
use causes::{Causes, Past};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::text::printable;
use cofferdam_runtime::{Cause, CauseKind, Error, History, Outcome, Result, Rewound, Step};
use cofferdam_workspace::{StepKeeper, Travel};
use parking_lot::Mutex;
pub(crate) use running::Running;
use tokio::runtime::Handle;

use crate::files::GuestFiles;

/// A sandbox often ends right after its command, and then its saved work serves as the step.
const PAUSE_AFTER_A_COMMAND: Duration = Duration::from_millis(20);
/// A build may start thousands of shells. Once their steps have taken this long, they get only a share of the
/// time, and a step then stands for several shells.
const TIME_FOR_SHELLS: Duration = Duration::from_secs(3);
const SHARE_FOR_SHELLS: u32 = 10;

pub(crate) struct Steps {
    pub(crate) keeper: StepKeeper,
    spec: Spec,
    files: GuestFiles,
    runtime: Handle,
    causes: Mutex<Causes>,
    /// How many looks have begun.
    looks: AtomicU64,
    turn: Arc<tokio::sync::Mutex<LastLook>>,
}

struct LastLook {
    number: u64,
    hasher: RandomState,
    /// The hash of its listings. As long as that stays the same, nothing has been written.
    hash: Option<u64>,
    /// Why it has failed, if it has.
    problem: Option<String>,
    /// Until when the time for the steps of shells has been spent.
    spent_until: Instant,
}

impl Steps {
    pub(crate) fn new(spec: &Spec, files: GuestFiles, keeper: StepKeeper) -> Arc<Self> {
        let last = LastLook {
            number: 0,
            hasher: RandomState::new(),
            hash: None,
            problem: None,
            spent_until: Instant::now(),
        };
        Arc::new(Self {
            keeper,
            spec: spec.clone(),
            files,
            runtime: Handle::current(),
            causes: Mutex::default(),
            looks: AtomicU64::new(0),
            turn: Arc::new(last.into()),
        })
    }

    /// Makes the step of all that has been written so far. A step that cannot be made stops nothing.
    pub(crate) async fn settle(&self) {
        let asked = self.looks.load(Relaxed);
        let mut last = self.turn.lock().await;
        // A look that has begun while we waited has seen all that we would.
        if last.number <= asked {
            self.look_if_due(&mut last).await.ok();
        }
    }

    /// Works like [`settle`](Self::settle), unless shells have had their share of the time.
    pub(crate) async fn settle_for_a_shell(&self) {
        let asked = self.looks.load(Relaxed);
        let mut last = self.turn.lock().await;
        if last.number <= asked {
            self.look_for_a_shell(&mut last).await;
        }
    }

    async fn look_for_a_shell(&self, last: &mut LastLook) {
        let began = Instant::now();
        if last.spent_until <= began + TIME_FOR_SHELLS * SHARE_FOR_SHELLS {
            self.look_if_due(last).await.ok();
            last.spent_until = last.spent_until.max(began) + began.elapsed() * SHARE_FOR_SHELLS;
        }
    }

    async fn look_if_due(&self, last: &mut LastLook) -> Result<Option<Step>> {
        let is_due = {
            let causes = self.causes.lock();
            causes.may_have_changed || !causes.past.is_empty()
        };
        if !is_due {
            return Ok(None);
        }
        let looked = self.look(last).await;
        let problem = looked.as_ref().err().map(Error::to_string);
        let is_news = problem != last.problem && self.files.channel.closed().is_none();
        last.problem = problem;
        if let (Some(problem), true) = (&last.problem, is_news) {
            tracing::warn!(problem, "a step could not be made");
            let details = serde_json::json!({ "error": problem });
            // If the log fails too, the next action is refused for that.
            self.spec.note("step", "", Outcome::Failure, details).await.ok();
        }
        looked
    }

    async fn look(&self, last: &mut LastLook) -> Result<Option<Step>> {
        let number = self.looks.fetch_add(1, Relaxed) + 1;
        let is_idle = self.files.channel.is_idle();
        let (past, running) = {
            let mut causes = self.causes.lock();
            causes.may_have_changed = !is_idle || !causes.running.is_empty();
            if causes.past.is_empty() {
                causes.past.witnessed.extend(self.spec.gate().take_witnessed());
            }
            (std::mem::take(&mut causes.past), causes.running.clone())
        };
        // What no step has taken goes back, even if this future is dropped.
        let mut past = scopeguard::guard(past, |mut past| {
            let mut causes = self.causes.lock();
            past.extend(std::mem::take(&mut causes.past));
            causes.past = past;
        });
        let unfinished = scopeguard::guard((), |()| self.causes.lock().may_have_changed = true);

        let listings = self.files.list_all(self.keeper.places()).await?;
        let hash =
            Some(last.hasher.hash_one(listings.iter().map(|it| &it.entries).collect::<Vec<_>>()));
        let mut step = None;
        if hash != last.hash.take() {
            let described = self
                .spec
                .gate()
                .describe_step(past.causes_beside(&running), past.witnessed.clone());
            step = self.keeper.look(listings, described).await?;
        }
        match step {
            Some(_) => *past = Past::default(),
            None => past.forget_causes(),
        }
        scopeguard::ScopeGuard::into_inner(unfinished);
        last.hash = hash;
        last.number = number;
        Ok(step)
    }

    fn begin(&self, writer: Writer, mut cause: Cause) {
        cause.is_running = true;
        let mut causes = self.causes.lock();
        causes.running.insert(writer, cause);
        causes.may_have_changed = true;
        causes.version += 1;
    }

    /// Call this after [`settle`](Self::settle). The command counts as running for as long as the result is held.
    pub(crate) fn begin_command(self: &Arc<Self>, stream: u32, argv: &[OsString]) -> Running {
        self.begin(Writer::Command(stream), causes::describe(CauseKind::Command, argv));
        Running::new(self, Writer::Command(stream))
    }

    /// Works like [`begin_command`](Self::begin_command), for a shell beneath the command on this stream.
    pub(crate) fn begin_shell(
        self: &Arc<Self>,
        (id, stream): (u64, u32),
        argv: &[OsString],
    ) -> Running {
        self.begin(Writer::Shell(id, stream), causes::describe(CauseKind::Shell, argv));
        Running::new(self, Writer::Shell(id, stream))
    }

    /// Works like [`begin_command`](Self::begin_command), for a call that writes to these paths. Returns `None` if
    /// they are all outside the workspace.
    pub(crate) async fn begin_write(
        self: &Arc<Self>,
        name: &str,
        paths: &[&Path],
    ) -> Option<Running> {
        let workspace = self.spec.workspace().path();
        let path = paths.iter().find_map(|path| path.strip_prefix(workspace).ok())?;
        if !self.causes.lock().past.has_only_files() || self.turn.try_lock().is_err() {
            self.settle().await;
        }
        let writer = Writer::File(self.causes.lock().version);
        self.begin(writer, Cause::new(CauseKind::File, format!("{name} {}", printable(path))));
        Some(Running::new(self, writer))
    }

    fn end(self: &Arc<Self>, writer: Writer, exit: Option<i32>) {
        let mut causes = self.causes.lock();
        let Some(mut cause) = causes.running.remove(&writer) else { return };
        cause.is_running = false;
        cause.exit = exit;
        causes.past.add(Some(writer), cause);
        causes.past.witnessed.extend(self.spec.gate().take_witnessed());
        causes.version += 1;
        let version = causes.version;
        drop(causes);

        let steps = Arc::downgrade(self);
        self.runtime.spawn(async move {
            let is_a_shell = matches!(writer, Writer::Shell(..));
            if !is_a_shell {
                tokio::time::sleep(PAUSE_AFTER_A_COMMAND).await;
            }
            let Some(steps) = steps.upgrade().filter(|it| it.files.channel.check_running().is_ok())
            else {
                return;
            };
            let mut last = steps.turn.lock().await;
            // Whatever has begun since has looked first, and another look would cut its step in two.
            if steps.causes.lock().version != version {
                return;
            }
            if is_a_shell {
                steps.look_for_a_shell(&mut last).await;
            } else {
                steps.look_if_due(&mut last).await.ok();
            }
        });
    }

    /// Gives what `work` writes a step of its own. It finishes even if the future is dropped.
    pub(crate) async fn apart<T: Send + 'static>(
        self: &Arc<Self>,
        cause: Cause,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<(T, Option<Step>)> {
        let steps = self.clone();
        let mut last = self.turn.clone().lock_owned().await;
        let run = async move {
            // Going back replaces files, so it must not begin unless a step has them.
            let before = steps.look_if_due(&mut last).await;
            if matches!(cause.kind, CauseKind::Rewind | CauseKind::Revert) {
                before?;
            }
            let result = work.await;
            steps.causes.lock().past.add(None, cause);
            let step = steps.look_if_due(&mut last).await;
            Ok((result?, step.unwrap_or_default()))
        };
        tokio::spawn(run).await.map_err(Error::other)?
    }

    pub(crate) async fn travel(self: &Arc<Self>, travel: Travel) -> Result<Rewound> {
        self.files.channel.check_running()?;
        let keeper = self.keeper.clone();
        let mut rewound = Rewound::default();
        (rewound.notes, rewound.step) =
            self.apart(travel.cause(), async move { keeper.travel(travel).await }).await?;
        rewound.notes.extend(self.problem().await);
        Ok(rewound)
    }

    async fn problem(&self) -> Option<String> {
        let problem = self.turn.lock().await.problem.clone()?;
        Some(format!("the newest changes are in no step yet: {problem}"))
    }

    pub(crate) async fn history(&self) -> Result<History> {
        self.settle().await;
        let mut history = self.keeper.history().await?;
        history.notes.extend(self.problem().await);
        Ok(history)
    }

    /// Call this when the sandbox is gone.
    pub(crate) async fn close(&self) -> Result<()> {
        let _last = self.turn.lock().await;
        let (mut past, running) = {
            let mut causes = self.causes.lock();
            causes.may_have_changed = false;
            (std::mem::take(&mut causes.past), std::mem::take(&mut causes.running))
        };
        let is_wanted =
            self.spec.work().store.is_some() && !(past.is_empty() && running.is_empty());
        let gate = self.spec.gate();
        past.witnessed.extend(gate.take_witnessed());
        self.keeper
            .close(
                is_wanted.then(|| gate.describe_step(past.causes_beside(&running), past.witnessed)),
            )
            .await
    }
}
