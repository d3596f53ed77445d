//! One `git push` is one action, though git starts further programs to carry it out.

use std::collections::HashMap;

use super::Process;
use crate::Invocation;

/// A push starts few programs, apart from its hooks. Past this many, they are asked about again.
const MOST_PROCESSES: usize = 10_000;

/// The processes of one command that descend from an approved push, and who approved it.
#[derive(Default)]
pub(super) struct Pushes {
    /// This is set if the command itself is the push, so that all of its processes descend from it.
    whole_command: Option<String>,
    processes: HashMap<u32, String>,
}

impl Pushes {
    /// Notes an approved program. `process` is `None` for the one that the command began as.
    pub(super) fn note_approved(
        &mut self,
        process: Option<u32>,
        invocation: &Invocation,
        by: &str,
    ) {
        if !is_named(invocation, "git") || !invocation.args.iter().any(|word| word == "push") {
            return;
        }
        match process {
            Some(pid) => drop(self.processes.insert(pid, by.into())),
            None => self.whole_command = Some(by.into()),
        }
    }

    /// Who has approved this program already, as the step of a push that sends its commits.
    pub(super) fn approver_of(
        &mut self,
        process: Process,
        invocation: &Invocation,
    ) -> Option<String> {
        // A process id can be used again, so each program is judged anew by its parent.
        self.processes.remove(&process.pid);
        let by = self.processes.get(&process.parent).or(self.whole_command.as_ref())?.clone();
        if self.processes.len() < MOST_PROCESSES {
            self.processes.insert(process.pid, by.clone());
        }
        sends_commits(invocation).then_some(by)
    }
}

fn is_named(invocation: &Invocation, name: &str) -> bool {
    invocation.program.file_name().is_some_and(|own| own == name)
}

fn sends_commits(invocation: &Invocation) -> bool {
    let args = &invocation.args;
    if is_named(invocation, "ssh") {
        return args
            .last()
            .is_some_and(|last| last.as_encoded_bytes().starts_with(b"git-receive-pack "));
    }
    is_named(invocation, "git") && args.first().is_some_and(|first| first == "send-pack")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_approved_push_covers_its_own_sending_and_nothing_else() {
        let mut pushes = Pushes::default();
        pushes.note_approved(Some(5), &Invocation::new("/usr/bin/git", ["push"]), "a person");
        let mut starts = |pid, parent, program, args: &[&str]| {
            pushes.approver_of(Process::new(pid, parent, 0, false), &Invocation::new(program, args))
        };
        assert_eq!(starts(6, 5, "git-remote-http", &["origin"]), None);
        assert_eq!(starts(7, 6, "git", &["send-pack"]).unwrap(), "a person");
        assert_eq!(starts(8, 5, "ssh", &["host", "git-receive-pack 'a'"]).unwrap(), "a person");
        assert_eq!(starts(9, 5, "ssh", &["host", "reboot"]), None);
        assert_eq!(starts(10, 2, "git", &["send-pack"]), None);
    }
}
