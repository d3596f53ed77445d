//! The programs that one command goes on to start.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use serde_json::json;

use super::push::Pushes;
use super::{Admission, Gate};
use crate::{Action, Denial, Error, Invocation, Result, RunAs};

/// A loop of denials must not fill the host's memory. The audit trail has them all.
const MOST_DENIALS: usize = 100;

/// A process that is about to run a program. This is for backends.
#[derive(Debug, Clone, Copy)]
pub struct Process {
    pub(super) pid: u32,
    pub(super) parent: u32,
    started: u64,
    is_first: bool,
}

impl Process {
    /// `is_first` says whether it is the process that the command began as.
    pub fn new(pid: u32, parent: u32, is_first: bool) -> Self {
        Self { pid, parent, started: 0, is_first }
    }

    /// Says when it started, by any clock. Without that, a later process with the same id inherits its
    /// approval.
    #[must_use]
    pub fn started(mut self, time: u64) -> Self {
        self.started = time;
        self
    }
}

/// The process that an approval was given to.
#[derive(PartialEq, Eq, Hash)]
enum Holder {
    /// The command is approved before its first process has an id.
    First,
    Later {
        pid: u32,
        started: u64,
    },
}

impl From<Process> for Holder {
    fn from(Process { pid, started, is_first, .. }: Process) -> Self {
        if is_first { Self::First } else { Self::Later { pid, started } }
    }
}

/// The gate, for the programs that one command starts at any depth. This is for backends.
#[derive(Clone)]
pub struct Lineage(Arc<LineageInner>);

struct LineageInner {
    gate: Gate,
    /// The command's record.
    step: u64,
    state: Mutex<LineageState>,
}

#[derive(Default)]
struct LineageState {
    /// What each process has approval for, and from whom.
    approved: HashMap<Holder, (Invocation, String)>,
    pushes: Pushes,
    denials: Vec<Denial>,
}

impl Lineage {
    pub(super) fn new(gate: Gate, step: u64, approved: Option<(Invocation, String)>) -> Self {
        let mut state = LineageState::default();
        if let Some((invocation, by)) = approved {
            state.pushes.note_approved(None, &invocation, &by);
            state.approved.insert(Holder::First, (invocation, by));
        }
        let lineage = Self(Arc::new(LineageInner { gate, step, state: Mutex::new(state) }));
        lineage.0.gate.0.running.list().push(Arc::downgrade(&lineage.0));
        lineage
    }

    fn state(&self) -> MutexGuard<'_, LineageState> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn denials(&self) -> Vec<Denial> {
        self.state().denials.clone()
    }

    fn note(&self, denial: &Denial) {
        let mut state = self.state();
        if state.denials.len() < MOST_DENIALS {
            state.denials.push(denial.clone());
        }
    }

    /// Decides on a process's wish to run a program as another user, and then on the program. On an
    /// error, the program must not run.
    #[doc(hidden)]
    pub async fn admit_as(
        &self,
        process: Process,
        (user, env): (String, Vec<String>),
        invocation: Invocation,
        has_root: bool,
    ) -> Result<()> {
        let run = RunAs { user, invocation: invocation.clone(), env };
        let admitted = self.0.gate.admit_user(run, has_root, Some(self.0.step)).await;
        if let Err(Error::Denied(denial)) = &admitted {
            self.note(denial);
        }
        admitted?;
        self.admit(process, invocation).await
    }

    /// Decides on the program and records it. On an error, the program must not run.
    pub async fn admit(&self, process: Process, invocation: Invocation) -> Result<()> {
        let holder = Holder::from(process);
        // A version manager's shim becomes the real program, which is no second action.
        let is_same = |earlier: &Invocation| {
            (earlier.program.file_name(), &earlier.args, &earlier.directory)
                == (invocation.program.file_name(), &invocation.args, &invocation.directory)
        };
        let approved_by = self
            .state()
            .approved
            .get(&holder)
            .filter(|(earlier, _)| is_same(earlier))
            .map(|(_, by)| by.clone());
        let for_push = self.state().pushes.approver_of(process, &invocation);
        let approved_by = approved_by.or(for_push);
        let details =
            json!({ "within": self.0.step, "pid": process.pid, "parent": process.parent });
        let action = Action::Run(invocation);
        match self
            .0
            .gate
            .pass(&action, Admission { details, event: Some("exec"), approved_by })
            .await
        {
            Ok((record, approver)) => {
                if let Some(record) = record {
                    self.0.gate.0.journal.write(record).await?;
                }
                if let Some(by) = approver
                    && let Action::Run(invocation) = action
                {
                    let mut state = self.state();
                    state.pushes.note_approved(Some(process.pid), &invocation, &by);
                    state.approved.insert(holder, (invocation, by));
                }
                Ok(())
            }
            Err(Error::Denied(denial)) => {
                self.note(&denial);
                Err(Error::Denied(denial))
            }
            Err(error) => Err(error),
        }
    }
}

/// The commands that may still have a result to list a denial in.
#[derive(Default)]
pub(super) struct RunningCommands(Mutex<Vec<Weak<LineageInner>>>);

impl RunningCommands {
    fn list(&self) -> MutexGuard<'_, Vec<Weak<LineageInner>>> {
        let mut list = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        list.retain(|command| command.strong_count() > 0);
        list
    }

    /// Clients retry, so a repeated denial is listed once.
    pub(super) fn tell(&self, denial: &Denial) {
        let commands: Vec<_> = self.list().iter().filter_map(Weak::upgrade).map(Lineage).collect();
        let is_news = |command: &&Lineage| !command.state().denials.contains(denial);
        for command in commands.iter().filter(is_news) {
            command.note(denial);
        }
    }
}

impl fmt::Debug for Lineage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Lineage").field("step", &self.0.step).finish_non_exhaustive()
    }
}
