//! Holds one named sandbox, with its gate, gateway and audit log.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use super::amend::Live;
use super::{NamedSandbox, Record, system};
use crate::config::{Machine, Mode, Plan, Purpose};
use crate::remote::ApprovalQueue;
use crate::storage::{SavedWork, WorkState};
use crate::{Ending, Error, ForwardedPort, Result, Sandbox, WorkProgress, Workspace};

/// Clients get this long to learn how their commands have ended.
const FAREWELL: Duration = Duration::from_millis(50);

/// Hears how a supervisor is getting on. By default, each method does nothing.
pub trait Report: Send + Sync {
    /// May add to the plan, such as an observer of its pulls, and returns the handle for the slow steps.
    fn begin(&self, _plan: &mut Plan) -> WorkProgress {
        WorkProgress::new()
    }

    /// Gets a sentence that the user should know.
    fn note(&self, _sentence: String) {}

    /// Is called when clients can connect.
    fn ready(&self, _plan: &Plan, _sandbox: &dyn Sandbox, _ports: &[ForwardedPort]) {}
}

impl Report for () {}

impl NamedSandbox {
    /// Holds the sandbox in this process, beneath the machine's file, until it is stopped or `shutdown` is
    /// ready. The policy, the ceiling and the secrets are read anew. Its work is saved when this returns.
    pub async fn serve(
        &self,
        report: &dyn Report,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        // That file tells clients that the supervisor is a process of its own.
        std::fs::remove_file(self.log_file()).ok();
        self.hold(report, shutdown, &mut None).await
    }

    /// Works like [`serve`](Self::serve), in the process that [`start`](Self::start) has made for it.
    pub async fn serve_as_started(
        &self,
        report: &dyn Report,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        // Closing the terminal must not reach us. This fails only if we lead a group, when run by hand.
        rustix::process::setsid().ok();
        let mut starter = Some(std::io::stdout());
        let error = match self.hold(report, shutdown, &mut starter).await {
            Err(error) if starter.is_some() => error,
            ended => return ended,
        };
        tell(&mut starter, Err(error));
        Ok(())
    }

    async fn hold(
        &self,
        report: &dyn Report,
        shutdown: impl Future<Output = ()>,
        starter: &mut Option<std::io::Stdout>,
    ) -> Result<()> {
        let listener = self.registry.listen(&self.name).await?;
        let mut record = self.record()?;
        let earlier = self.work().await?;
        if let Some(project) = earlier.as_ref().and_then(SavedWork::directory) {
            record.follow(project);
        }
        if starter.is_some() {
            // The sources of credentials may name files and programs from there.
            std::env::set_current_dir(&record.directory)
                .map_err(|error| Error::io("start the sandbox in", &record.directory, error))?;
        }
        let approvals = ApprovalQueue::new();
        let mut plan = self.plan(&record)?;
        record.agent = record.profile.as_deref().map(|name| plan.add_profile(name)).transpose()?;
        plan.approver = Some(Arc::new(approvals.clone()));
        if let Some(earlier) = earlier {
            plan.start = workspace_to_go_on_with(&earlier, plan.config.mode, report)?;
        }
        let progress = report.begin(&mut plan);
        let queue = approvals.clone();
        let live =
            Live::prepare(self, &mut plan, record.amendments.clone(), move || queue.is_attended())?;
        let builder = plan.builder()?.keep_unchanged_work(true).work_progress(progress);
        let sandbox: Arc<dyn Sandbox> =
            builder.work_label("command", format!("create {}", self.name)).create().await?.into();

        record.work = sandbox.work_id().into_iter().map(Into::into).collect();
        record.problem = None;
        let begin = async {
            self.write(&record)?;
            system::load(self, &*sandbox, |note| report.note(note)).await
        };
        if let Err(error) = begin.await {
            return sandbox.destroy().await.and(Err(error));
        }
        let ports = plan.prepare(&*sandbox, |note| report.note(note)).await?;
        let mut server = live.begin(&sandbox, &plan, &ports)?;
        if !plan.config.names_an_approver() {
            server = server.allow_approvals(approvals);
        }
        report.ready(&plan, &*sandbox, &ports);
        tell(starter, Ok(()));

        let (objection, mut objected) = tokio::sync::oneshot::channel();
        plan.machine.follow(&sandbox, |note| drop(objection.send(note)));
        let run_to_the_end = async {
            tokio::select! {
                () = shutdown => {}
                ending = sandbox.ended() => report.note(objected.try_recv().unwrap_or_else(|_| explain(ending).into())),
            }
            self.finish(&*sandbox, record, report).await
        };
        tokio::select! {
            finished = run_to_the_end => finished,
            served = server.serve_all(&listener) => served,
        }
    }

    pub(super) fn plan(&self, record: &Record) -> Result<Plan> {
        let mut plan = Plan::new(record.config.clone().starting_from(&record.directory));
        plan.purpose = Purpose::Day;
        plan.machine = Machine::read()?;
        plan.store = Some(self.store.clone());
        plan.named = Some((self.name.clone(), record.default_limits));
        plan.config.task.get_or_insert_with(|| self.name.clone());
        Ok(plan)
    }

    async fn finish(
        &self,
        sandbox: &dyn Sandbox,
        as_started: Record,
        report: &dyn Report,
    ) -> Result<()> {
        // Destroying reports whatever kept the sandbox from stopping.
        let is_stopped = sandbox.stop().await.is_ok() && sandbox.ending() != Some(Ending::Lost);
        // Amendments have changed the record since the start.
        let mut record = self.record().unwrap_or(as_started);
        if is_stopped && let Err(error) = system::save(self, sandbox).await {
            record.problem =
                Some(format!("what root has installed since the start is lost: {error}"));
        }
        let destroyed = sandbox.destroy().await;
        if let Err(error) = &destroyed {
            record.problem = Some(error.to_string());
        }
        // On a full disk this fails too, and then the log has the reason.
        if record.problem.is_some()
            && let Err(error) = self.write(&record)
        {
            report.note(error.to_string());
        }
        tokio::time::sleep(FAREWELL).await;
        destroyed.map(drop)
    }
}

/// Tells whoever has started this process how the start has gone, once.
fn tell(starter: &mut Option<std::io::Stdout>, outcome: Result<()>) {
    if let Some(mut starter) = starter.take() {
        // If that process has gone, the sandbox is wanted all the same.
        writeln!(starter, "{}", serde_json::json!(outcome)).ok();
    }
}

/// Of a read-write workspace, earlier work is what has not reached the directory, and stays saved.
fn workspace_to_go_on_with(
    earlier: &SavedWork,
    mode: Option<Mode>,
    report: &dyn Report,
) -> Result<Option<Workspace>> {
    if let Some(problem) = earlier.problem() {
        return Err(Error::Other(problem.into()));
    }
    if mode.is_some_and(|mode| mode != Mode::Cow) {
        let id = earlier.id();
        report.note(format!(
            "some earlier work did not reach the directory; \"cofferdam apply {id:.8}\" applies it"
        ));
        return Ok(None);
    }
    if earlier.state() == WorkState::Checkpoint {
        let time = humantime::format_rfc3339_seconds(earlier.saved_at());
        report.note(format!("the sandbox was lost, and goes on from its checkpoint of {time}"));
    }
    Ok(Some(earlier.workspace()))
}

fn explain(ending: Ending) -> &'static str {
    match ending {
        Ending::Lifetime => "the sandbox has reached the time limit of its policy or ceiling",
        Ending::Idle => "the sandbox was unused for its idle time-out",
        Ending::Lost => "the sandbox was killed from outside",
        _ => "a client has stopped the sandbox",
    }
}
