//! Follows the shells that a long command starts, since the host makes a step where one ends.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cofferdam_wire::{CONTROL, Event, Exec, OsBytes, SHELLS, Status, takes_a_script};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::channel::Outbox;
use crate::command::Commands;
use crate::monitor::ProcessStat;
use crate::sys::process;

/// Each takes a descriptor. What further shells do goes into the steps of these.
const MOST_FOLLOWED: usize = 64;
const MOST_ANCESTORS: usize = 64;

struct Followed {
    pid: i32,
    pidfd: OwnedFd,
    /// Whether its caller takes its output, as an agent does with a tool's. It is then one piece of work, with all
    /// the shells beneath it. Any other shell may be a launcher, with a whole agent beneath it.
    is_one_piece: bool,
}

/// The shells that are running, by the id of their `Exec`.
#[derive(Default)]
pub(super) struct Shells(BTreeMap<u64, Followed>);

pub(super) fn is_shell(program: &OsBytes) -> bool {
    program.as_path().file_name().is_some_and(|name| SHELLS.iter().any(|shell| name == *shell))
}

impl Shells {
    pub(super) fn would_follow(&self, exec: &Exec) -> bool {
        let pid = exec.origin.pid as i32;
        !exec.is_first
            && exec.names.first().is_some_and(is_shell)
            && takes_a_script(exec.args.iter().map(|argument| &*argument.0))
            && self.0.len() < MOST_FOLLOWED
            && self.0.values().all(|shell| shell.pid != pid)
            && !self.is_within_one_piece(exec.origin.parent as i32)
    }

    fn is_within_one_piece(&self, parent: i32) -> bool {
        let pieces = || self.0.values().filter(|shell| shell.is_one_piece);
        if pieces().next().is_none() {
            return false;
        }
        let ancestors = std::iter::successors(Some(parent), |pid| ProcessStat::of(*pid)?.number(4));
        ancestors.take(MOST_ANCESTORS).any(|pid| pieces().any(|shell| shell.pid == pid))
    }

    /// Call this while the process still waits to become the shell.
    pub(super) fn follow(&mut self, exec: &Exec, commands: &Commands, outbox: &mut Outbox) {
        let pid = exec.origin.pid as i32;
        let opened = Pid::from_raw(pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        let Some(pidfd) = opened else {
            return outbox.event(CONTROL, &Event::ShellEnded(exec.id, None));
        };
        let output = rustix::fs::stat(format!("/proc/{pid}/fd/1")).map(|stat| stat.st_ino);
        let command = commands.running.get(&exec.stream);
        let is_one_piece = command.is_none_or(|command| output != Ok(command.stdio.output_inode));
        self.0.insert(exec.id, Followed { pid, pidfd, is_one_piece });
    }

    /// Each becomes readable when its shell ends.
    pub(super) fn waits_on(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.values().map(|shell| shell.pidfd.as_fd())
    }

    pub(super) fn report_ended(&mut self, outbox: &mut Outbox) {
        self.0.retain(|id, shell| {
            let has_ended = shell.has_ended();
            if has_ended {
                outbox.event(CONTROL, &Event::ShellEnded(*id, shell.status()));
            }
            !has_ended
        });
    }
}

impl Followed {
    fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&Default::default())) == Ok(1)
    }

    /// `/proc` has the status until the parent collects it, and from then on the descriptor has.
    fn status(&self) -> Option<Status> {
        const EXIT_CODE: usize = 52;
        let in_proc = ProcessStat::of(self.pid).and_then(|stat| stat.number(EXIT_CODE));
        process::status_once_reaped(self.pidfd.as_fd()).or(in_proc.map(process::status_of))
    }
}
