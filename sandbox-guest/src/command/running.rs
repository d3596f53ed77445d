//! One command, from its start until its last pipe closes.

use std::time::{Duration, Instant};

use cofferdam_wire::{Exit, Limit, Status, Usage};

use super::launch::Launched;
use super::stdio::Stdio;
use crate::channel::Outbox;
use crate::monitor::{Hits, catches_signal, ignores_signal, is_draining_a_pipe, signal_tagged};
use crate::sys::exempt;

/// The time from SIGTERM to SIGKILL.
const KILL_DELAY: Duration = Duration::from_secs(1);
/// How often to look whether the processes of a stopping command are gone.
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long the output of any process may trail the command's end.
const TRAILING_OUTPUT_TIME: Duration = Duration::from_millis(50);
/// A filter that is working off its input, as `tee` in a process substitution does, is waited for. It could be
/// a server all the same, so the wait ends after this long a silence, or this long in all.
const FILTER_SILENCE: Duration = Duration::from_secs(10);
const FILTER_TIME: Duration = Duration::from_secs(300);
/// More than two pipes hold: past this, output comes from a background process.
const MOST_TRAILING_OUTPUT: usize = 4 << 20;

pub(crate) struct RunningCommand {
    pub(crate) stdio: Stdio,
    pub(super) tag: u64,
    pub(super) usage: Usage,
    /// No other command has run beside it, so whatever happened meanwhile was its doing.
    pub(super) alone: bool,
    pub(super) pid: i32,
    is_suspendable: bool,
    /// Up to when its waiting has been added to its time-out.
    excused: Instant,
    started: Instant,
    timeout: Option<Instant>,
    /// While the command's processes are being ended, this is the time from which they get SIGKILL.
    stopping: Option<Instant>,
    next_check: Instant,
    ended: Option<(Status, Instant)>,
    trailing_output: usize,
    /// Until when more output is waited for, once it has ended.
    linger: Instant,
    hits_at_start: Hits,
    limit: Option<Limit>,
    reported: bool,
}

impl RunningCommand {
    pub(super) fn new(
        launched: Launched,
        timeout: Option<Duration>,
        hits: Hits,
        alone: bool,
    ) -> Self {
        let started = launched.started;
        Self {
            stdio: launched.stdio,
            tag: launched.tag,
            usage: Usage::default(),
            alone,
            pid: launched.pid,
            is_suspendable: launched.is_suspendable,
            started,
            excused: started,
            timeout: timeout.and_then(|timeout| started.checked_add(timeout)),
            stopping: None,
            next_check: started,
            ended: None,
            trailing_output: 0,
            linger: started,
            hits_at_start: hits,
            limit: None,
            reported: false,
        }
    }

    /// SIGKILL ends the whole command; another signal goes to its process group, as from a terminal.
    pub(crate) fn signal(&mut self, signal: i32) {
        if signal == libc::SIGKILL {
            self.kill();
        } else if self.ended.is_none() {
            exempt::kill(-self.pid, signal);
        }
    }

    /// Stops the command as a job, unless it runs jobs of its own. Returns whether it did.
    ///
    /// The kernel would discard SIGTSTP, because no parent in the command's session could continue it.
    pub(crate) fn suspend(&self) -> bool {
        let is_job = self.ended.is_none()
            && self.stdio.foreground_group() == Some(self.pid)
            && !ignores_signal(self.pid, libc::SIGTSTP);
        if is_job {
            exempt::kill(-self.pid, libc::SIGSTOP);
        }
        is_job
    }

    /// Whether this signal would stop the command, were it a shell's job. `target` is as for `kill`.
    pub(super) fn is_stopped_by(&self, target: i32, signal: i32) -> bool {
        self.is_suspendable
            && self.ended.is_none()
            && target.unsigned_abs() == self.pid.unsigned_abs()
            && self.stdio.foreground_group() == Some(self.pid)
            && !ignores_signal(self.pid, signal)
            && !catches_signal(self.pid, signal)
    }

    /// Stops its clock from a moment in the past until shortly after now.
    pub(crate) fn pause_timeout_from(&mut self, from: Instant) {
        if from < Instant::now() {
            let until = Instant::now() + EXIT_POLL_INTERVAL;
            self.timeout = self
                .timeout
                .map(|timeout| timeout + until.saturating_duration_since(from.max(self.excused)));
            self.excused = until;
        }
    }

    /// The host has lost interest.
    pub(crate) fn cancel(&mut self) {
        self.kill();
        self.stdio.discard();
        self.reported = true;
    }

    fn kill(&mut self) {
        self.stopping = Some(Instant::now());
        self.next_check = Instant::now();
    }

    /// One of its processes has passed a limit.
    pub(super) fn note_limit(&mut self, limit: Limit) {
        self.limit.get_or_insert(limit);
    }

    /// Names the limit that is about to end it, unless it has ended by itself.
    pub(super) fn set_reached_limit(&mut self, limit: Option<Limit>) {
        self.limit = self.limit.or(limit.filter(|_| self.ended.is_none()));
    }

    /// Whether this is its first process. Once that has ended, another process may have its id.
    pub(super) fn waits_for(&self, pid: i32) -> bool {
        pid == self.pid && self.ended.is_none()
    }

    /// Returns whether this was the first process, whose status is the command's.
    pub(super) fn process_ended(&mut self, pid: i32, status: Status) -> bool {
        let is_first = self.waits_for(pid);
        self.next_check = Instant::now();
        if is_first {
            self.ended = Some((status, self.next_check));
            self.linger = self.next_check + TRAILING_OUTPUT_TIME;
            self.timeout = None;
        }
        is_first
    }

    /// Decides, as it ends, whether a limit that was hit meanwhile concerns this command.
    pub(super) fn name_limit(&mut self, hits: Hits, disk: Option<Limit>) {
        const FILE_TOO_LARGE: Status = Status::Signal(libc::SIGXFSZ as u8);
        let Some((status, _)) = self.ended else { return };
        let disk = disk.or((status == FILE_TOO_LARGE).then_some(Limit::Disk));
        let hit =
            hits.since(self.hits_at_start).filter(|_| self.alone || status != Status::Code(0));
        self.limit = self.limit.or(hit).or(disk);
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let linger = (self.ended.is_some() && !self.reported).then_some(self.linger);
        // Once that time has passed, only credit or room on the channel can help, and those wake
        // us.
        let linger = linger.filter(|&until| until > self.next_check);
        [self.timeout, self.stopping.map(|_| self.next_check), linger].into_iter().flatten().min()
    }

    /// Returns the exit once, when the command has ended and its output is sent.
    pub(super) fn advance(
        &mut self,
        stream: u32,
        outbox: &mut Outbox,
        buffer: &mut [u8],
    ) -> Option<Exit> {
        let now = Instant::now();
        if self.timeout.take_if(|timeout| now >= *timeout).is_some() {
            self.limit = self.limit.or(Some(Limit::Time));
            self.stopping.get_or_insert(now + KILL_DELAY);
            signal_tagged(self.tag, libc::SIGTERM);
            signal_tagged(self.tag, libc::SIGCONT);
        }
        if let Some(kill_from) = self.stopping {
            if now < self.next_check {
                return None;
            }
            self.next_check = now + EXIT_POLL_INTERVAL;
            if signal_tagged(self.tag, if now >= kill_from { libc::SIGKILL } else { 0 }) {
                return None;
            }
            self.stopping = None;
        }
        let (status, ended) = self.ended.filter(|_| !self.reported)?;
        self.next_check = now;
        // This is looked at before the pipes, so that the last words of a filter are not missed.
        if now >= self.linger && self.has_a_filter_at_work(ended) {
            self.linger = now + TRAILING_OUTPUT_TIME;
            self.trailing_output = 0;
        }
        loop {
            let count = self.stdio.pump(stream, outbox, buffer)?;
            self.trailing_output += count;
            if count == 0 || self.trailing_output > MOST_TRAILING_OUTPUT {
                break;
            }
        }
        if !self.stdio.is_closed() && now < self.linger {
            return None;
        }
        self.reported = true;
        self.stdio.discard();
        Some(Exit {
            status,
            limit: self.limit,
            usage: Usage { elapsed: ended - self.started, ..self.usage },
        })
    }

    fn has_a_filter_at_work(&self, ended: Instant) -> bool {
        let silent_since = self.stdio.last_output.map_or(ended, |last| last.max(ended));
        !self.stdio.is_closed()
            && silent_since.elapsed() < FILTER_SILENCE
            && ended.elapsed() < FILTER_TIME
            && is_draining_a_pipe(self.tag, self.stdio.input_inode)
    }

    /// Whether [`advance`](Self::advance) stopped only for want of room on the channel.
    pub(crate) fn can_finish(&self, outbox: &Outbox) -> bool {
        let overdue = self.ended.is_some() && Instant::now() >= self.linger;
        overdue && !self.reported && self.stopping.is_none() && self.stdio.can_send(outbox)
    }

    pub(crate) fn is_reported(&self) -> bool {
        self.reported
    }

    pub(super) fn is_over(&self) -> bool {
        self.reported && self.stopping.is_none() && self.stdio.is_closed()
    }
}
