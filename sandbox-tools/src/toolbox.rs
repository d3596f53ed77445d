//! The set of tools, and the way of a call through the gate.

use std::sync::{Arc, LazyLock, OnceLock};

use cofferdam_runtime::text::printable;
use cofferdam_runtime::{
    Action, ByteSize, Decision, Gate, Outcome, Permit, Result, Sandbox, Verdict,
};
use serde_json::Value;

use crate::background::{PollProcess, Processes, StartProcess, StopProcess, WriteProcess};
use crate::changes::ShowChanges;
use crate::excerpt::Excerpt;
use crate::files::{EditFile, ListFiles, ReadFile, SearchFiles, WriteFile};
use crate::history::{self, RevertStep, Rewind, ShowHistory};
use crate::interpreter::{PythonSession, RunPython};
use crate::reply::{Answer, Failure, fail};
use crate::run::RunCommand;
use crate::session::Session;
use crate::tool::Tool;
use crate::{Definition, Image, Reply};

/// Room beyond the budget for a status and advice.
const NOTES: usize = 6 << 10;

static ALL: LazyLock<[Definition; 15]> = LazyLock::new(|| {
    [
        Definition::of::<RunCommand>(),
        Definition::of::<StartProcess>(),
        Definition::of::<PollProcess>(),
        Definition::of::<WriteProcess>(),
        Definition::of::<StopProcess>(),
        Definition::of::<ReadFile>(),
        Definition::of::<WriteFile>(),
        Definition::of::<EditFile>(),
        Definition::of::<ListFiles>(),
        Definition::of::<SearchFiles>(),
        Definition::of::<ShowChanges>(),
        Definition::of::<ShowHistory>(),
        Definition::of::<Rewind>(),
        Definition::of::<RevertStep>(),
        Definition::of::<RunPython>(),
    ]
});

/// The tools of one agent in one sandbox. Clones share its sessions and background processes,
/// which are killed when the last is dropped.
#[derive(Clone)]
pub struct Toolbox {
    shared: Arc<ToolboxState>,
    budget: usize,
}

struct ToolboxState {
    sandbox: Arc<dyn Sandbox>,
    session: Session,
    python: PythonSession,
    processes: Processes,
    editing: tokio::sync::Mutex<()>,
}

/// What a tool works with.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) sandbox: &'a dyn Sandbox,
    pub(crate) session: &'a Session,
    pub(crate) python: &'a PythonSession,
    /// The pictures for this call's reply.
    pub(crate) images: &'a OnceLock<Vec<Image>>,
    pub(crate) processes: &'a Processes,
    /// This lock is held while a file is written, so that edits made at once do not undo each
    /// other.
    pub(crate) editing: &'a tokio::sync::Mutex<()>,
    pub(crate) budget: usize,
}

impl Toolbox {
    /// Tools on this sandbox, which may be boxed or shared.
    pub fn new(sandbox: impl Into<Arc<dyn Sandbox>>) -> Self {
        let session = Session::new();
        let processes = Default::default();
        let editing = Default::default();
        let python = Default::default();
        let shared = ToolboxState { sandbox: sandbox.into(), session, python, processes, editing };
        Self { shared: Arc::new(shared), budget: 32 << 10 }
    }

    /// How much output one reply may hold: 32 KiB by default, and kept between 1 KiB and 16 MiB.
    #[must_use]
    pub fn with_budget(self, budget: ByteSize) -> Self {
        Self { budget: budget.as_u64().clamp(1 << 10, 16 << 20) as usize, ..self }
    }

    /// The sandbox, to collect its changes and destroy it.
    pub fn sandbox(&self) -> &dyn Sandbox {
        &*self.shared.sandbox
    }

    /// What a model should know about this sandbox before it starts: where its edits go, which hosts
    /// it can reach, and which files are hidden.
    pub fn instructions(&self) -> String {
        crate::instructions::describe(self.sandbox())
    }

    /// The tools to offer: all that the sandbox can serve and the policy does not deny.
    pub fn definitions(&self) -> Vec<Definition> {
        let gate = self.sandbox().gate();
        let decide = |name: &str| gate.decide(&Action::tool(name));
        let is_offered = |name: &str| {
            let is_tied = name == RunPython::NAME && !names_python(&decide(name), &decide(UNNAMED));
            let is_denied = |name| decide(name).verdict() == Verdict::Deny;
            let is_useless = history::NAMES.contains(&name) && !self.sandbox().info().has_steps;
            !(is_useless || is_denied(name) || (is_tied && is_denied(RunCommand::NAME)))
        };
        ALL.iter().filter(|tool| is_offered(tool.name())).cloned().collect()
    }

    /// Calls a tool with a JSON object, or with a string that holds one.
    ///
    /// Whatever goes wrong is a reply that the model can act on. Dropping the future ends the
    /// call, and any command that it waits for.
    pub async fn call(&self, name: &str, arguments: Value) -> Reply {
        let mut images = OnceLock::new();
        let answer = self.answer(name, arguments, &images).await;
        let mut is_error = answer.is_err();
        let (Ok(text) | Err(Failure(text))) = answer;
        let text = self.sandbox().gate().redact(text).await.unwrap_or_else(|error| {
            is_error = true;
            error.to_string()
        });
        let images = images.take().unwrap_or_default();
        Reply { text: Excerpt::of(&text, self.budget + NOTES), is_error, images }
    }

    async fn answer(&self, name: &str, arguments: Value, images: &OnceLock<Vec<Image>>) -> Answer {
        let Some(tool) = ALL.iter().find(|tool| tool.name() == name) else {
            let offered = self.definitions();
            let names = offered.iter().map(Definition::name).collect::<Vec<_>>().join(", ");
            return fail(format!("There is no tool \"{}\". There are: {names}", printable(name)));
        };
        let ToolboxState { sandbox, session, python, processes, editing } = &*self.shared;
        let budget = self.budget;
        let context =
            Context { sandbox: &**sandbox, session, python, images, processes, editing, budget };
        let call = (tool.prepare)(arguments, tool.schema(), context)?;
        let permit = admit(sandbox.gate(), call.action).await?;
        let answer = call.work.await;
        permit.finish(if answer.is_ok() { Outcome::Success } else { Outcome::Failure }).await?;
        answer
    }
}

/// A tool that no rule names, though every pattern that matches `run_python` by its start matches it.
const UNNAMED: &str = "run_python_unnamed";

fn names_python(for_python: &Decision, for_unnamed: &Decision) -> bool {
    for_python != for_unnamed
}

/// Python can do all that a command can. So a policy that restricts `run_command`, and does not name
/// `run_python`, restricts that too.
pub(crate) async fn admit(gate: &Gate, action: Action) -> Result<Permit> {
    if let Action::Tool(tool) = &action
        && tool.name == RunPython::NAME
    {
        let for_python = gate.consult(&action).await?;
        let as_command =
            Action::tool(RunCommand::NAME).with_input(tool.input.clone().unwrap_or_default());
        if gate.consult(&as_command).await?.verdict() > for_python.verdict()
            && !names_python(&for_python, &gate.consult(&Action::tool(UNNAMED)).await?)
        {
            return gate.admit(as_command).await;
        }
    }
    gate.admit(action).await
}

cofferdam_runtime::debug_shows!(Toolbox, sandbox());
