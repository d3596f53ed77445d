//! The steps of saved work, and forks of it.

use std::io;

use cofferdam_runtime::{Changes, Error, History, Identity, Result, Rewound, Step};

use super::{Scope, Timeline, Travel, cannot_read};
use crate::blocking::{Job, run_blocking, run_cancellable};
use crate::legacy;
use crate::private::Private;
use crate::saved::work::{self, SavedWork, check_ended};
use crate::saved::{Record, WorkDirectory, layers_in};
use crate::state::State;

/// The steps of some work, with its saved state.
struct Opened {
    timeline: Timeline,
    state: State,
    scope: Scope,
    /// Why the newest step is not the saved state, if it is not.
    lag: Option<String>,
}

impl Opened {
    fn of(work: &WorkDirectory, job: &Job) -> Result<Self> {
        let failed = |error| work::cannot_read(work, error);
        work::settle(work, job)?;
        if legacy::holds(work) {
            return Err(Error::invalid("work", "it was saved by a release that made no steps"));
        }
        let check =
            || if work.is_live() { Err(io::ErrorKind::WouldBlock.into()) } else { job.check() };
        let base = work.read_state().map_err(failed)?.base;
        let writing = check().and_then(|()| Timeline::write(work, &base, check));
        // Whoever was writing the steps may have changed the state too.
        let state = work.read_state().map_err(failed)?;
        let mut scope = Scope::new(&state, &Private::default());
        let caught_up = writing.and_then(|mut timeline| {
            timeline.catch_up(&state, &mut scope, "what the sandbox did last").map(|()| timeline)
        });
        let (timeline, lag) = match caught_up {
            Ok(timeline) => (timeline, None),
            // The steps so far can be read while a sandbox runs, and on a full disk.
            Err(error) => (Timeline::read(work, &base).map_err(failed)?, Some(error.to_string())),
        };
        Ok(Self { timeline, state, scope, lag })
    }

    fn check_caught_up(&self) -> Result<()> {
        let cannot = |cause: &String| {
            Error::io("make a step of", "the last changes", io::Error::other(cause.clone()))
        };
        self.lag.as_ref().map(cannot).map_or(Ok(()), Err)
    }
}

impl SavedWork {
    async fn with_steps<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Self, Opened) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let saved = self.clone();
        run_cancellable(&self.progress, move |job| read(&saved, Opened::of(&saved.work, job)?))
            .await
    }

    /// Its steps. Of a sandbox that is running, these are the ones that it has made so far.
    pub async fn history(&self) -> Result<History> {
        self.with_steps(|saved, opened| {
            let mut history = opened.timeline.history()?;
            if !saved.work.is_live() {
                history.notes.extend(opened.check_caught_up().err().map(|error| error.to_string()));
            }
            Ok(history)
        })
        .await
    }

    /// What one step has changed, to show. These changes cannot be applied.
    pub async fn changes_in(&self, step: u64) -> Result<Changes> {
        self.with_steps(move |saved, it| {
            it.timeline.changes_in(step, &it.state.origin, &saved.progress)
        })
        .await
    }

    /// Each step with its changes, and the notes on the history.
    pub(crate) async fn steps_with_changes(&self) -> Result<(Vec<(Step, Changes)>, Vec<String>)> {
        self.with_steps(|saved, Opened { timeline, state, .. }| {
            let History { steps, notes, .. } = timeline.history()?;
            let with_changes = |step: Step| {
                timeline
                    .changes_in(step.step, &state.origin, &saved.progress)
                    .map(|changes| (step, changes))
            };
            Ok((steps.into_iter().map(with_changes).collect::<Result<_>>()?, notes))
        })
        .await
    }

    /// Works like `Sandbox::rewind`, for work whose sandbox has ended.
    pub async fn rewind(&self, step: u64) -> Result<Rewound> {
        self.travel(Travel::Rewind(step)).await
    }

    /// Works like `Sandbox::revert`, for work whose sandbox has ended.
    pub async fn revert(&self, step: u64) -> Result<Rewound> {
        self.travel(Travel::Revert(step)).await
    }

    async fn travel(&self, travel: Travel) -> Result<Rewound> {
        let saved = self.clone();
        run_blocking(move || {
            let work = &saved.work;
            check_ended(work)?;
            let mut opened = Opened::of(work, &Job::new(&saved.progress))?;
            opened.check_caught_up()?;
            let Opened { timeline, state, scope, .. } = &mut opened;
            let destination = timeline.plan(travel, state, scope)?;
            let change = |stored: &mut State| {
                if work.is_live() || stored.merge_base.names() != state.merge_base.names() {
                    return Err(io::Error::other("it has just been started or applied; try again"));
                }
                timeline.note_rewound()?;
                work.forget_summary()?;
                *stored = destination.stacked_on(stored, &layers_in(work.store())?)?;
                Ok(())
            };
            let failed = |error| Error::io("change the saved work", work.path(), error);
            let state = work.update_state(change).map_err(failed)?;
            work.forget_summary().map_err(failed)?;
            let mut rewound = Rewound::default();
            rewound.step = timeline
                .record_state(&state, scope, Step::caused_by(vec![travel.cause()]))
                .map_err(failed)?;
            rewound.notes = destination.notes;
            Ok(rewound)
        })
        .await
    }

    /// Makes new work in the same store, and returns its id. It has the files of this step, or else of the
    /// newest, beside the ignored files as they were last saved.
    pub async fn fork(&self, step: Option<u64>) -> Result<String> {
        self.with_steps(move |saved, Opened { timeline, state, mut scope, .. }| {
            let store = saved.work.store();
            let step = step.unwrap_or(timeline.series.last_number());
            let destination = timeline.plan_fork(step, &state, &mut scope)?;
            let forked =
                layers_in(store).and_then(|layers| destination.stacked_on(&state, &layers));
            let missing = || work::cannot_read(&saved.work, io::ErrorKind::NotFound.into());
            save_fork(
                store,
                saved.record.as_ref().ok_or_else(missing)?,
                &forked.map_err(cannot_read)?,
            )
        })
        .await
    }
}

/// Saves a state as new work under the same rules, and returns its id. This call blocks.
pub(crate) fn save_fork(store: &std::path::Path, parent: &Record, state: &State) -> Result<String> {
    let id = Identity::new(&parent.agent, &parent.task)?.sandbox().to_string();
    let started = cofferdam_layers::Timestamp::now();
    let record = Record { started, is_kept_unchanged: true, ..parent.clone() };
    let created = WorkDirectory::new(store, &id).create_with(&record, state);
    created.map(|()| id).map_err(|error| Error::io("save the fork in", store, error))
}
