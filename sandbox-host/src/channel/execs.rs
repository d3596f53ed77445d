//! Takes each program that a command starts to the gate, and each shell to the steps.

use std::collections::HashMap;
use std::ffi::OsString;
use std::sync::{Arc, Weak};

use cofferdam_runtime::backend::{Lineage, Process};
use cofferdam_runtime::{Error, Invocation};
use cofferdam_wire::sudo::Sudo;
use cofferdam_wire::{Exec, Origin, Request, Status};
use tokio_util::task::AbortOnDropHandle;

use super::{Channel, Closed, sudo};
use crate::steps::{Running, Steps};

/// Each request has a thread waiting in the sandbox, so an honest guest stays far below this limit.
const MOST_WAITING: usize = 20_000;
/// Less than a pipe takes at once.
const LONGEST_LINE: usize = 3000;
/// An honest guest follows far fewer.
const MOST_SHELLS: usize = 1000;

#[derive(Default)]
pub(super) struct Execs {
    /// The lineage of each stream. It outlasts the stream, for the processes that a command leaves
    /// behind.
    pub(super) lineages: HashMap<u32, Lineage>,
    /// Dropping a task withdraws its question from the approver.
    waiting: HashMap<u64, AbortOnDropHandle<()>>,
    pub(super) sudo: Arc<sudo::Settings>,
    pub(super) steps: Weak<Steps>,
    /// The shells that are running, by the id of their `Exec`.
    shells: HashMap<u64, Running>,
}

impl Execs {
    pub(super) fn withdraw(&mut self, id: u64) {
        self.waiting.remove(&id);
        self.shells.remove(&id);
    }

    pub(super) fn end_shell(&mut self, id: u64, status: Option<Status>) {
        if let Some(shell) = self.shells.remove(&id) {
            shell.end_with(status);
        }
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
            channel.state().execs.waiting.remove(&id);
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
        let lineage =
            if channel.decides_on_programs { Some(self.lineage_of(exec.stream)?) } else { None };
        if self.waiting.len() >= MOST_WAITING || self.shells.len() >= MOST_SHELLS {
            return Err(Closed::Protocol("it reported too many programs".into()));
        }
        let steps = if exec.is_shell { self.steps.upgrade() } else { None };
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
        let shell = steps.map(|steps| {
            let words = exec.names.iter().take(1).chain(&exec.args);
            (steps, words.map(|word| word.as_path().into()).collect::<Vec<OsString>>())
        });
        let own_channel = channel.clone();
        self.answer(channel, id, async move {
            if let Some((steps, _)) = &shell {
                steps.settle_for_a_shell().await;
            }
            if let Some(lineage) = lineage
                && let Err(error) = lineage.admit(process, invocation).await
            {
                return Request::Verdict { id, refusal: Some(line(error)) };
            }
            if let Some((steps, argv)) = shell {
                let running = steps.begin_shell((id, exec.stream), &argv);
                let execs = &mut own_channel.state().execs;
                if execs.waiting.contains_key(&id) {
                    execs.shells.insert(id, running);
                }
            }
            Request::Verdict { id, refusal: None }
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
