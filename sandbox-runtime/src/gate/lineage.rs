//! The programs that one command goes on to start.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};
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
    /// `started` is when it started, by any clock, so that a later process with the same id inherits no
    /// approval. `is_first` says whether it is the process that the command began as.
    pub fn new(pid: u32, parent: u32, started: u64, is_first: bool) -> Self {
        Self { pid, parent, started, is_first }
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
    /// Whether the command is a question of ours to an image, on which no rule has a say.
    is_ours: bool,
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
        let lineage =
            Self(Arc::new(LineageInner { gate, step, state: Mutex::new(state), is_ours: false }));
        lineage.0.gate.0.running.list().push(Arc::downgrade(&lineage.0));
        lineage
    }

    /// Has a command pass unjudged and unrecorded. That is only for one that a backend itself runs, before the
    /// sandbox has run any other.
    pub fn exempt(mut command: crate::Command, gate: &Gate) -> crate::Command {
        let inner =
            LineageInner { gate: gate.clone(), step: 0, state: Mutex::default(), is_ours: true };
        command.lineage = Some(Self(Arc::new(inner)));
        command
    }

    fn state(&self) -> MutexGuard<'_, LineageState> {
        self.0.state.lock()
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
    pub async fn admit_as(
        &self,
        process: Process,
        (user, env): (String, Vec<String>),
        invocation: Invocation,
        has_root: bool,
    ) -> Result<()> {
        let mut run = RunAs::new(user, invocation.clone());
        run.env = env;
        let admitted = self.0.gate.admit_user(run, has_root, Some(self.0.step)).await;
        admitted.inspect_err(|error| self.note_error(error))?;
        self.admit(process, invocation).await
    }

    /// Decides on the program and records it. On an error, the program must not run.
    pub async fn admit(&self, process: Process, invocation: Invocation) -> Result<()> {
        if self.0.is_ours {
            return Ok(());
        }
        let admission = Admission {
            details: json!({ "within": self.0.step, "pid": process.pid, "parent": process.parent }),
            event: Some("exec"),
            approved_by: self.earlier_approver(process, &invocation),
        };
        let action = Action::Run(invocation);
        let passed = self.0.gate.pass_and_record(&action, admission).await;
        let approver = passed.inspect_err(|error| self.note_error(error))?;
        if let (Some(by), Action::Run(invocation)) = (approver, action) {
            let mut state = self.state();
            state.pushes.note_approved(Some(process.pid), &invocation, &by);
            state.approved.insert(process.into(), (invocation, by));
        }
        Ok(())
    }

    /// Who has approved this program already, as a part of another.
    fn earlier_approver(&self, process: Process, invocation: &Invocation) -> Option<String> {
        let mut state = self.state();
        let of_push = state.pushes.approver_of(process, invocation);
        match state.approved.get(&process.into()) {
            Some((earlier, by)) if is_same_program(earlier, invocation) => Some(by.clone()),
            _ => of_push,
        }
    }

    fn note_error(&self, error: &Error) {
        if let Error::Denied(denial) = error {
            self.note(denial);
        }
    }
}

/// A version manager's shim becomes the real program, which is no second action.
fn is_same_program(first: &Invocation, second: &Invocation) -> bool {
    first.program.file_name() == second.program.file_name()
        && first.args == second.args
        && first.directory == second.directory
}

/// The commands that may still have a result to list a denial in.
#[derive(Default)]
pub(super) struct RunningCommands(Mutex<Vec<Weak<LineageInner>>>);

impl RunningCommands {
    fn list(&self) -> MutexGuard<'_, Vec<Weak<LineageInner>>> {
        let mut list = self.0.lock();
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
