//! Takes each program that a command starts to the gate.

use std::collections::HashMap;
use std::sync::Arc;

use cofferdam_runtime::backend::{Lineage, Process};
use cofferdam_runtime::{Error, Invocation};
use cofferdam_wire::sudo::Sudo;
use cofferdam_wire::{Exec, Origin, Request};
use tokio_util::task::AbortOnDropHandle;

use super::{Channel, Closed, sudo};

/// Each request has a thread waiting in the sandbox, so an honest guest stays far below this limit.
const MOST_WAITING: usize = 20_000;
/// Less than a pipe takes at once.
const LONGEST_LINE: usize = 3000;

#[derive(Default)]
pub(super) struct Execs {
    /// The lineage of each stream. It outlasts the stream, for the processes that a command leaves
    /// behind.
    pub(super) lineages: HashMap<u32, Lineage>,
    /// Dropping a task withdraws its question from the approver.
    waiting: HashMap<u64, AbortOnDropHandle<()>>,
    pub(super) sudo: Arc<sudo::Settings>,
}

impl Execs {
    pub(super) fn withdraw(&mut self, id: u64) {
        self.waiting.remove(&id);
    }

    fn lineage_of(&self, stream: u32) -> Result<Lineage, Closed> {
        let lineage =
            self.lineages.get(&stream).filter(|_| self.waiting.len() < MOST_WAITING).cloned();
        lineage.ok_or_else(|| {
            Closed::Protocol("it reported a program of no command, or too many".into())
        })
    }

    /// Sends the guest the answer to its question with this id, unless it withdraws that first.
    fn answer(
        &mut self,
        channel: &Arc<Channel>,
        id: u64,
        answer: impl Future<Output = Request> + Send + 'static,
    ) {
        let channel = channel.clone();
        let task = tokio::spawn(async move {
            // If the channel has closed, the waiting process is gone too.
            channel.send_control(&answer.await).ok();
            channel.state().execs.withdraw(id);
        });
        self.waiting.insert(id, AbortOnDropHandle::new(task));
    }

    pub(super) fn decide_on_sudo(
        &mut self,
        channel: &Arc<Channel>,
        sudo: Sudo,
    ) -> Result<(), Closed> {
        let id = sudo.id;
        let admitted =
            sudo::admit(channel.clone(), self.sudo.clone(), self.lineage_of(sudo.stream)?, sudo);
        self.answer(channel, id, async move {
            match admitted.await {
                Ok(spawn) => Request::Elevate(id, spawn),
                Err(error) => Request::Verdict { id, refusal: Some(line(error)) },
            }
        });
        Ok(())
    }

    pub(super) fn decide(&mut self, channel: &Arc<Channel>, exec: Exec) -> Result<(), Closed> {
        let lineage = self.lineage_of(exec.stream)?;
        let mut names = exec.names.iter().map(|name| name.as_path().to_owned());
        let mut invocation = Invocation::new(
            names.next().unwrap_or_default(),
            exec.args.iter().map(|argument| argument.as_path()),
        );
        invocation.aliases = names.collect();
        invocation.directory = Some(exec.directory.as_path().into());
        let id = exec.id;
        let Origin { pid, parent, started } = exec.origin;
        let process = Process::new(pid, parent, started, exec.is_first);
        self.answer(channel, id, async move {
            Request::Verdict {
                id,
                refusal: lineage.admit(process, invocation).await.err().map(line),
            }
        });
        Ok(())
    }
}

/// The middle goes if it is too long, since the rule and the reason are at the end.
fn line(error: Error) -> String {
    let mut text: Vec<char> = error.to_string().chars().collect();
    let keep = LONGEST_LINE / 8;
    if text.len() > 2 * keep {
        text.splice(keep..text.len() - keep, " ... ".chars());
    }
    format!("cofferdam: {}\n", String::from_iter(text))
}
