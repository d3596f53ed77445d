//! Commands, on their way through the gate.

use std::future::Future;
use std::pin::Pin;

use async_trait::async_trait;
use serde_json::{Value, json};

use super::{Admission, Lineage, Permit, journal, paths};
use crate::backend::{Events, FileOperation};
use crate::{Action, Child, Command, Event, Invocation, Outcome, Result, RunAs, Sandbox};

pub(super) async fn spawn(sandbox: &dyn Sandbox, mut command: Command) -> Result<Child> {
    command.validate()?;
    let directory =
        paths::resolve(sandbox, command.get_current_dir().unwrap_or(".".as_ref())).await?;
    if command.get_timeout().is_none()
        && let Some(timeout) = sandbox.limits().command_timeout()
    {
        command = command.timeout(timeout);
    }
    let gate = sandbox.gate();
    let mut command = command.current_dir(&directory);
    let (program, args) = command.get_argv().split_at(1);
    let mut invocation = Invocation::new(&program[0], args);
    if gate.has_policy() && gate.is_watching() {
        let find = FileOperation::FindProgram(command.clone().into());
        invocation.aliases = sandbox.file(&directory, find).await?.into_paths()?;
    }
    invocation.directory = Some(directory);
    if let Some(user) = command.get_user() {
        gate.admit_user(RunAs::new(user, invocation.clone()), sandbox.has_root(), None).await?;
    }
    let admitted = gate.pass(&Action::Run(invocation.clone()), Admission::default()).await?;
    let permit = Permit::open(&gate.0.journal, admitted.record).await?;

    let approved = admitted.approver.map(|by| (invocation, by));
    // It also collects the denials of the gateway, for the command's result.
    let is_followed = gate.is_watching() || gate.has_network();
    let lineage = is_followed.then(|| Lineage::new(gate.clone(), permit.step(), approved));
    command.lineage = lineage.clone();

    let input = command.input.take();
    let capture_limit = command.capture_limit;
    let mut child = match sandbox.spawn(command).await {
        Ok(child) => child,
        failed => return permit.conclude(failed, |_| Value::Null).await,
    };
    if let Some(input) = input {
        let handle = child.handle();
        // A command that does not read all of its input is no error.
        tokio::spawn(async move { handle.write(input).await.map(|()| handle.close_stdin()) });
    }
    child.capture_limit = capture_limit;
    child.events =
        Box::new(Recorded { events: child.events, lineage, permit: Some(permit), ending: None });
    Ok(child)
}

/// Records the command's end before the caller learns of it.
struct Recorded {
    events: Box<dyn Events>,
    lineage: Option<Lineage>,
    permit: Option<Permit>,
    /// The future is kept here, so that the exit is not lost if the caller stops waiting.
    ending: Option<Pin<Box<dyn Future<Output = Result<Event>> + Send>>>,
}

#[async_trait]
impl Events for Recorded {
    async fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(ending) = &mut self.ending {
                let event = ending.await;
                self.ending = None;
                return event;
            }
            let event = self.events.next().await.map(|event| self.with_denials(event));
            let is_last = matches!(event, Ok(Event::Exit(_)) | Err(_));
            match self.permit.take_if(|_| is_last) {
                Some(permit) => self.ending = Some(Box::pin(record_end(permit, event))),
                None => return event,
            }
        }
    }
}

impl Recorded {
    fn with_denials(&self, event: Event) -> Event {
        let (Event::Exit(exit), Some(lineage)) = (&event, &self.lineage) else { return event };
        Event::Exit(exit.clone().with_denials([exit.denials(), &lineage.denials()].concat()))
    }
}

async fn record_end(permit: Permit, event: Result<Event>) -> Result<Event> {
    let Ok(Event::Exit(exit)) = &event else {
        return permit.conclude(event, |_| Value::Null).await;
    };
    tracing::debug!(%exit, "command ended");
    let outcome = if exit.success() {
        Outcome::Success
    } else if exit.timed_out() {
        Outcome::Timeout
    } else {
        Outcome::Failure
    };
    let limit = exit.limit().map(|limit| limit.to_string());
    let usage = journal::usage(exit.usage());
    let details = json!({ "exit_code": exit.code(), "signal": exit.signal(), "limit": limit, "usage": usage });
    permit.finish_with(outcome, details).await.and(event)
}
