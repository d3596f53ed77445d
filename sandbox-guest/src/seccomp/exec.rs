//! Holds each `execve` until the host has decided on it, or else only that of a shell until the host is ready.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cofferdam_wire::{CONTROL, Event, Exec, OsBytes};
use rustix::fs::stat;
use rustix::io::Errno;

use super::caller::Caller;
use super::shells::{Shells, is_shell};
use crate::channel::Outbox;
use crate::command::Commands;
use crate::files::kind;
use crate::sys::seccomp::{Answer, Call, Listener};

pub(crate) const CALLS: [i64; 2] = [libc::SYS_execve, libc::SYS_execveat];

/// A longer wait is one for a person, and does not count towards the command's time-out.
pub(crate) const PROMPT: Duration = Duration::from_millis(50);
/// A search of `PATH` goes on after a refusal, and may find the same program again this soon,
/// even on a busy host with a cold disk.
const SAME_SEARCH: Duration = Duration::from_secs(1);
const MOST_LINKS: usize = 16;

struct Waiting {
    call: Call,
    exec: Exec,
    since: Instant,
}

#[derive(Default)]
pub(crate) struct Execs {
    waiting: BTreeMap<u64, Waiting>,
    refused: VecDeque<(Instant, Exec)>,
    last_id: u64,
    /// Whether the host decides on every program.
    is_deciding: bool,
    shells: Option<Shells>,
}

impl Execs {
    pub(crate) fn new(is_deciding: bool, follows_shells: bool) -> Self {
        Self { is_deciding, shells: follows_shells.then(Shells::default), ..Self::default() }
    }

    /// Each becomes readable when there is something to [report](Self::report_ended_shells).
    pub(crate) fn waits_on(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.shells.iter().flat_map(Shells::waits_on)
    }

    /// A shell's end is reported before anything that its parent does next.
    pub(crate) fn report_ended_shells(&mut self, outbox: &mut Outbox) {
        if let Some(shells) = &mut self.shells {
            shells.report_ended(outbox);
        }
    }

    pub(crate) fn hold(
        &mut self,
        call: Call,
        listener: &Listener,
        commands: &Commands,
        outbox: &mut Outbox,
    ) {
        if !self.is_deciding && !is_of_a_shell(&call) {
            return listener.answer(call, Answer::Continue);
        }
        self.last_id += 1;
        self.refused.retain(|(at, _)| at.elapsed() < SAME_SEARCH);
        let is_repeat = |exec: &Exec| {
            let name = |exec: &Exec| {
                exec.names
                    .first()
                    .and_then(|name| name.as_path().file_name().map(ToOwned::to_owned))
            };
            self.refused.iter().any(|(_, old)| {
                old.origin.pid == exec.origin.pid
                    && old.args == exec.args
                    && name(old) == name(exec)
            })
        };
        let follows = |exec: &Exec| self.shells.as_ref().is_some_and(|it| it.would_follow(exec));
        let inspected = inspect(self.last_id, &call, commands);
        match inspected.map(|exec| Exec { is_shell: follows(&exec), ..exec }) {
            Ok(Exec { is_shell: false, .. }) | Err(_) if !self.is_deciding => {
                listener.answer(call, Answer::Continue)
            }
            Ok(exec) if is_repeat(&exec) => listener.answer(call, Answer::Return(Err(Errno::PERM))),
            Ok(exec) => {
                outbox.event(CONTROL, &Event::Exec(exec.clone()));
                self.waiting.insert(exec.id, Waiting { call, exec, since: Instant::now() });
            }
            // If it were left to the kernel, the call might succeed after all, with no decision.
            Err(error) => listener.answer(call, Answer::Return(Err(error))),
        }
    }

    pub(crate) fn release(
        &mut self,
        id: u64,
        refusal: Option<String>,
        listener: &Listener,
        commands: &mut Commands,
        outbox: &mut Outbox,
    ) {
        let Some(Waiting { call, exec, since }) = self.waiting.remove(&id) else { return };
        if let Some(command) = commands.running.get_mut(&exec.stream) {
            command.pause_timeout_from(since + PROMPT);
        }
        let Some(line) = refusal else {
            if exec.is_shell
                && let Some(shells) = &mut self.shells
            {
                shells.follow(&exec, commands, outbox);
            }
            return listener.answer(call, Answer::Continue);
        };
        if listener.is_waiting(&call)
            && let Some(appending) = Caller::new(call.thread).tell(&line)
        {
            // Or else its own complaint would land on top of ours.
            listener.replace(&call, 2, appending, false).ok();
        }
        listener.answer(call, Answer::Return(Err(Errno::PERM)));
        self.refused.push_back((Instant::now(), exec));
    }

    /// Stops the clocks of commands that wait for a person, and withdraws what nobody waits for.
    pub(crate) fn review(
        &mut self,
        listener: &Listener,
        commands: &mut Commands,
        outbox: &mut Outbox,
    ) {
        self.waiting.retain(|&id, Waiting { call, exec, since }| {
            // With no process left, nothing will wake us to look again.
            if since.elapsed() < PROMPT && commands.has_children {
                return true;
            }
            if let Some(command) = commands.running.get_mut(&exec.stream) {
                command.pause_timeout_from(*since + PROMPT);
            }
            let is_waiting = listener.is_waiting(call);
            if !is_waiting {
                outbox.event(CONTROL, &Event::Withdrawn(id));
            }
            is_waiting
        });
    }
}

/// The directory that the program's path starts from, and the addresses of that path and of the arguments.
fn operands(call: &Call) -> (i32, u64, u64) {
    let [first, second, third, ..] = call.arguments;
    if call.number == libc::SYS_execve {
        (libc::AT_FDCWD, first, second)
    } else {
        (first as i32, second, third)
    }
}

fn is_of_a_shell(call: &Call) -> bool {
    let (_, path, _) = operands(call);
    Caller::new(call.thread).path(path).is_ok_and(|path| is_shell(&OsBytes(path.into_bytes())))
}

fn inspect(id: u64, call: &Call, commands: &Commands) -> Result<Exec, Errno> {
    let (base, path, argv) = operands(call);
    let mut caller = Caller::new(call.thread);
    let named = OsBytes(caller.path(path)?.into_bytes());
    let file = caller.as_seen_by_us(base, &named.0);
    // Most attempts of a search of PATH end here, and are nobody's business.
    // Whether this caller may run the file is for the kernel to say.
    let found = stat(&file)?;
    if !kind(&found).is_file() || found.st_mode & 0o111 == 0 {
        return Err(Errno::ACCESS);
    }
    let (stream, is_first) = commands.owner(call.thread).ok_or(Errno::SRCH)?;
    let given = (!named.0.is_empty()).then_some(named);
    let names = given.into_iter().chain(link_targets(&file)).collect();
    let args = caller.arguments(argv)?.into_iter().skip(1).collect();
    let directory =
        OsBytes::new(std::fs::read_link(caller.link(libc::AT_FDCWD)).unwrap_or_default());
    Ok(Exec {
        id,
        stream,
        origin: caller.origin(),
        is_first,
        is_shell: false,
        names,
        args,
        directory,
    })
}

/// What each link on the way to a file says. Any of them may be the name that a rule knows.
pub(crate) fn link_targets(file: &Path) -> Vec<OsBytes> {
    let mut current = PathBuf::from(file);
    let mut targets = Vec::new();
    while targets.len() < MOST_LINKS
        && let Ok(target) = std::fs::read_link(&current)
    {
        current.set_file_name(&target);
        targets.push(OsBytes::new(target));
    }
    targets
}
