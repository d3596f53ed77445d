//! All commands of the sandbox: starting, reaping, stopping and accounting.

mod launch;
mod running;
mod stdio;
mod watched;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::time::Instant;

use cofferdam_wire::{CONTROL, Event, Fault, Limit, Spawn, Status, Usage};
pub(crate) use launch::{Launcher, Watch, aliases};
pub(crate) use running::RunningCommand;
use rustix::process::{Pid, getpgid};
use watched::WatchedCommands;

use crate::channel::Outbox;
use crate::error::{Result, failure};
use crate::monitor::{Breach, Monitor, Target, live_tags, signal_everything, signal_tagged};
use crate::sys::exempt;
use crate::sys::process::{self, Children};
use crate::sys::seccomp::Call;

pub(crate) struct Commands {
    pub(crate) running: BTreeMap<u32, RunningCommand>,
    pub(crate) monitor: Monitor,
    launcher: Launcher,
    pub(crate) watched: WatchedCommands,
    pub(crate) has_children: bool,
    /// The processes that were started for `sudo`, each with how it ended once it has.
    pub(crate) elevated: BTreeMap<i32, Option<Status>>,
    started: Instant,
    total: Usage,
}

impl Commands {
    pub(crate) fn new(monitor: Monitor, launcher: Launcher) -> Self {
        Self {
            running: BTreeMap::new(),
            monitor,
            launcher,
            watched: WatchedCommands::default(),
            has_children: false,
            elevated: BTreeMap::new(),
            started: Instant::now(),
            total: Usage::default(),
        }
    }

    fn check_room(&self) -> Result<()> {
        if self.has_children && !self.monitor.has_room_for_a_process() {
            return Err(failure(Fault::Limit(Limit::Processes), "the process limit is reached"));
        }
        Ok(())
    }

    /// Starts a process for `sudo`. It belongs to the command on this stream, and ends with that.
    pub(crate) fn elevate(
        &mut self,
        stream: u32,
        request: Spawn,
        stdio: &[OwnedFd; 3],
        watch: Watch<'_>,
    ) -> Result<i32> {
        self.check_room()?;
        let largest_file = self.monitor.disks.largest_file();
        let (pid, _) = self.launcher.start((stream, false), request, stdio, largest_file, watch)?;
        self.has_children = true;
        self.elevated.insert(pid, None);
        Ok(pid)
    }

    pub(crate) fn spawn(&mut self, stream: u32, request: Spawn, watch: Watch<'_>) -> Result<()> {
        self.check_room()?;
        let hits = self.monitor.hits();
        let timeout = request.timeout;
        let launched =
            self.launcher.launch(stream, request, self.monitor.disks.largest_file(), watch)?;
        if !std::mem::replace(&mut self.has_children, true) {
            self.monitor.wake();
        }
        let alone = self.running.is_empty();
        for other in self.running.values_mut() {
            other.alone = false;
        }
        self.running.insert(stream, RunningCommand::new(launched, timeout, hits, alone));
        Ok(())
    }

    /// Notes a command whose programs the host decides on, and now and then tells it which have finished.
    pub(crate) fn watch(&mut self, stream: u32, outbox: &mut Outbox) {
        if !self.watched.add(stream) {
            return;
        }
        let tagged = live_tags().into_iter().filter_map(|tag| self.launcher.stream_of(tag));
        let mut alive: BTreeSet<u32> = tagged.collect();
        alive.extend(self.running.keys());
        alive.insert(stream);
        outbox.event(CONTROL, &Event::Finished(self.watched.sweep(&alive)));
    }

    /// The stream of the command that a process descends from, and whether it is its first.
    pub(crate) fn owner(&self, pid: i32) -> Option<(u32, bool)> {
        let stream = self.launcher.stream_of(exempt::tag_of(pid)?)?;
        if !self.watched.contains(stream) {
            return None;
        }
        Some((stream, self.running.get(&stream).is_some_and(|command| command.waits_for(pid))))
    }

    /// The stream and the process group of the command that this call stops, if the caller is in that group.
    pub(crate) fn job_stopped_by(&self, call: &Call, signal: i32) -> Option<(u32, i32)> {
        let group = getpgid(Pid::from_raw(call.thread)).ok()?.as_raw_pid();
        let target = match call.arguments[0] as i32 {
            0 => group,
            named => named,
        };
        let (stream, command) = self.running.iter().find(|(_, command)| command.pid == group)?;
        command.is_stopped_by(target, signal).then_some((*stream, group))
    }

    pub(crate) fn is_idle(&self) -> bool {
        !self.has_children && self.running.is_empty()
    }

    /// Collects every process that has ended.
    pub(crate) fn reap(&mut self) {
        let mut ended = Vec::new();
        loop {
            match process::peek_children() {
                Children::Ended(pid) => ended.extend(self.reap_one(pid)),
                state => {
                    self.has_children = matches!(state, Children::Running);
                    break;
                }
            }
        }
        if ended.is_empty() {
            return;
        }
        // A command can pass a limit and end between two samples.
        let hits = self.monitor.hits();
        if self.monitor.has_unseen_kills(hits)
            || (self.has_children && self.monitor.may_have_too_many_processes())
        {
            self.sample();
        }
        let disk = self.monitor.disks.have_overflowed().then_some(Limit::Disk);
        for stream in ended {
            if let Some(command) = self.running.get_mut(&stream) {
                command.name_limit(hits, disk);
            }
        }
    }

    /// Returns the command's stream, if this was its first process.
    fn reap_one(&mut self, pid: i32) -> Option<u32> {
        let tag = exempt::tag_of(pid);
        let (_, status, usage) = process::reap(pid).ok()?;
        add(&mut self.total, usage);
        if let Some(ending) = self.elevated.get_mut(&pid) {
            ending.get_or_insert(status);
        }
        self.monitor.disks.note_written(usage.written);
        // A first process can be killed before it has taken its tag, so its id counts too.
        let (stream, command) = self
            .running
            .iter_mut()
            .find(|(_, command)| command.waits_for(pid) || tag == Some(command.tag))?;
        add(&mut command.usage, usage);
        command.process_ended(pid, status).then_some(*stream)
    }

    /// When [`advance`](Self::advance) next has work that no descriptor will announce.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let sample = self.has_children.then(|| self.monitor.next_sample());
        self.running.values().filter_map(RunningCommand::next_deadline).chain(sample).min()
    }

    /// Acts on deadlines, and reports the commands that are finished.
    pub(crate) fn advance(&mut self, outbox: &mut Outbox, buffer: &mut [u8]) {
        if self.has_children && Instant::now() >= self.monitor.next_sample() {
            self.sample();
        }
        self.running.retain(|&stream, command| {
            let exit = command.advance(stream, outbox, buffer);
            exit.inspect(|exit| outbox.event(stream, &Event::Exited(*exit)));
            !command.is_over()
        });
    }

    fn sample(&mut self) {
        let breach = self.monitor.sample();
        let memory = self.monitor.memory_by_tag();
        self.total.peak_memory = self.total.peak_memory.max(memory.values().sum());
        for command in self.running.values_mut() {
            let resident = memory.get(&command.tag).copied().unwrap_or(0);
            command.usage.peak_memory = command.usage.peak_memory.max(resident);
        }
        let Some(Breach { limit, tags, targets }) = breach else { return };
        for command in self.running.values_mut() {
            if tags.is_empty() || tags.contains(&command.tag) {
                command.note_limit(limit);
            }
        }
        for target in targets {
            match target {
                Target::Process(pid) => exempt::kill(pid, libc::SIGKILL),
                Target::Group(group) => exempt::kill(-group, libc::SIGKILL),
                Target::Command(tag) => drop(signal_tagged(tag, libc::SIGKILL)),
                Target::Everything => signal_everything(libc::SIGKILL),
            }
        }
    }

    /// Sends every process SIGTERM.
    pub(crate) fn ask_all_to_end(&mut self) {
        if !self.has_children {
            return;
        }
        // An interactive shell ignores SIGTERM, and ends when its terminal is hung up.
        let on_terminals =
            self.running.values_mut().filter(|it| it.stdio.foreground_group().is_some());
        on_terminals.for_each(|command| command.signal(libc::SIGHUP));
        signal_everything(libc::SIGTERM);
        signal_everything(libc::SIGCONT);
    }

    /// Ends every process, and waits until all are gone.
    pub(crate) fn kill_all(&mut self, limit: Option<Limit>) {
        for command in self.running.values_mut() {
            command.set_reached_limit(limit);
        }
        while self.has_children {
            signal_everything(libc::SIGKILL);
            self.reap();
            if self.has_children {
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
        }
    }

    pub(crate) fn usage(&self) -> Usage {
        let running = if self.has_children { Monitor::running_cpu() } else { Default::default() };
        Usage { elapsed: self.started.elapsed(), cpu: self.total.cpu + running, ..self.total }
    }
}

fn add(total: &mut Usage, part: Usage) {
    total.cpu += part.cpu;
    total.written += part.written;
    total.peak_memory = total.peak_memory.max(part.peak_memory);
}
