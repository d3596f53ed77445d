//! One command, from its start until its last pipe closes.

use std::time::{Duration, Instant};

use cofferdam_wire::{Exit, Limit, Status, Usage};

use super::launch::Launched;
use super::stdio::Stdio;
use crate::channel::Outbox;
use crate::monitor::{Hits, ignores_signal, signal_tagged};
use crate::sys::signals;

/// The time from SIGTERM to SIGKILL.
const KILL_DELAY: Duration = Duration::from_secs(1);
/// How often to look whether the processes of a stopping command are gone.
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long output may trail the command's end, as that of `tee` in a process substitution does.
const TRAILING_OUTPUT_TIME: Duration = Duration::from_millis(50);
/// More than two pipes hold: past this, output comes from a background process.
const MOST_TRAILING_OUTPUT: usize = 4 << 20;

pub(crate) struct RunningCommand {
    pub(crate) stdio: Stdio,
    pub(super) tag: u64,
    pub(super) usage: Usage,
    /// No other command has run beside it, so whatever happened meanwhile was its doing.
    pub(super) alone: bool,
    pub(super) pid: i32,
    /// Up to when its waiting has been added to its time-out.
    excused: Instant,
    started: Instant,
    timeout: Option<Instant>,
    /// While the command's processes are being ended, this is the time from which they get SIGKILL.
    stopping: Option<Instant>,
    next_check: Instant,
    ended: Option<(Status, Instant)>,
    trailing_output: usize,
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
            started,
            excused: started,
            timeout: timeout.and_then(|timeout| started.checked_add(timeout)),
            stopping: None,
            next_check: started,
            ended: None,
            trailing_output: 0,
            hits_at_start: hits,
            limit: None,
            reported: false,
        }
    }

    /// SIGKILL ends the whole command; another signal goes to its process group, as from a terminal.
    pub(crate) fn signal(&mut self, signal: i32) {
        if signal == libc::SIGKILL {
            self.kill(None);
        } else if self.ended.is_none() {
            signals::send(-self.pid, signal);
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
            signals::send(-self.pid, libc::SIGSTOP);
        }
        is_job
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
        self.kill(None);
        self.stdio.discard();
        self.reported = true;
    }

    pub(super) fn kill(&mut self, limit: Option<Limit>) {
        self.limit = self.limit.or(limit);
        self.stopping = Some(Instant::now());
        self.next_check = Instant::now();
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
        let linger = self.ended.filter(|_| !self.reported).map(|(_, at)| at + TRAILING_OUTPUT_TIME);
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
        loop {
            let count = self.stdio.pump(stream, outbox, buffer)?;
            self.trailing_output += count;
            if count == 0 || self.trailing_output > MOST_TRAILING_OUTPUT {
                break;
            }
        }
        if !self.stdio.is_closed() && now < ended + TRAILING_OUTPUT_TIME {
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

    /// Whether [`advance`](Self::advance) stopped only for want of room on the channel.
    pub(crate) fn can_finish(&self, outbox: &Outbox) -> bool {
        let overdue = self.ended.is_some_and(|(_, at)| Instant::now() >= at + TRAILING_OUTPUT_TIME);
        overdue && !self.reported && self.stopping.is_none() && self.stdio.can_send(outbox)
    }

    pub(crate) fn is_reported(&self) -> bool {
        self.reported
    }

    pub(super) fn is_over(&self) -> bool {
        self.reported && self.stopping.is_none() && self.stdio.is_closed()
    }
}
