//! Takes each program that a command starts to the gate.

use std::collections::HashMap;
use std::sync::Arc;

use cofferdam_core::backend::{Lineage, Process};
use cofferdam_core::{Error, Invocation};
use cofferdam_wire::{Exec, Request};
use tokio::task::AbortHandle;

use super::{Channel, Closed};

/// Each request has a thread waiting in the sandbox, so an honest guest stays far below this limit.
const MOST_WAITING: usize = 20_000;
/// Less than a pipe takes at once.
const LONGEST_LINE: usize = 3000;

#[derive(Default)]
pub(super) struct Execs {
    /// The lineage of each stream. It outlasts the stream, for the processes that a command leaves
    /// behind.
    pub(super) lineages: HashMap<u32, Lineage>,
    waiting: HashMap<u64, PendingDecision>,
}

/// Dropping this value withdraws the question from the approver.
struct PendingDecision(AbortHandle);

impl Drop for PendingDecision {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Execs {
    pub(super) fn withdraw(&mut self, id: u64) {
        self.waiting.remove(&id);
    }

    pub(super) fn decide(&mut self, channel: &Arc<Channel>, exec: Exec) -> Result<(), Closed> {
        let lineage =
            self.lineages.get(&exec.stream).filter(|_| self.waiting.len() < MOST_WAITING).cloned();
        let lineage = lineage.ok_or_else(|| {
            Closed::Protocol("it reported a program of no command, or too many".into())
        })?;
        let mut names = exec.names.iter().map(|name| name.as_path().to_owned());
        let mut invocation = Invocation::new(
            names.next().unwrap_or_default(),
            exec.args.iter().map(|argument| argument.as_path()),
        );
        invocation.aliases = names.collect();
        invocation.directory = Some(exec.directory.as_path().into());
        let channel = channel.clone();
        let id = exec.id;
        let process = Process::new(exec.pid, exec.parent, exec.is_first);
        let task = tokio::spawn(async move {
            let refusal = lineage.admit(process, invocation).await.err().map(line);
            // If the channel has closed, the waiting process is gone too.
            channel.send_control(&Request::Verdict { id, refusal }).ok();
            channel.state().execs.withdraw(id);
        });
        self.waiting.insert(id, PendingDecision(task.abort_handle()));
        Ok(())
    }
}

/// The middle goes if it is too long, since the rule and the reason are at the end.
fn line(error: Error) -> String {
    let text: Vec<_> = error.to_string().chars().collect();
    let keep = LONGEST_LINE / 8;
    let shown = if text.len() > 2 * keep {
        format!(
            "{} ... {}",
            text[..keep].iter().collect::<String>(),
            text[text.len() - keep..].iter().collect::<String>()
        )
    } else {
        text.into_iter().collect::<String>()
    };
    format!("cofferdam: {shown}\n")
}
