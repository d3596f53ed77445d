//! Watches the limits that the kernel does not enforce, and learns when it has enforced one.
//!
//! It runs only while a command's process exists, so an idle sandbox uses no processor time.

mod allocations;
mod counter;
mod disk;
mod disks;
mod processes;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cofferdam_wire::{Config, Event, Limit};
pub(crate) use counter::Counter;
pub(crate) use disk::Area;
use disks::Disks;
use processes::Process;
pub(crate) use processes::{
    holder_of, ids as own_processes, ignores_signal, is_ours, kill_everything, live_tags,
    open_sockets, own_only_tags_below, read as read_small, signal_tagged, socket_at,
};
use rustix::thread::CpuSet;

use crate::error::Result;

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const QUIET_PAUSE: Duration = Duration::from_millis(100);

/// What the isolation gives the monitor to work with.
pub(crate) struct Sources {
    pub(crate) counters: Vec<Counter>,
    pub(crate) areas: Vec<Area>,
    /// The kernel's cap on threads.
    pub(crate) threads: u64,
    /// The processors to hold commands to, if no cgroup limits their time.
    pub(crate) cpus: Option<CpuSet>,
    /// Whether the kernel's limit on memory ends the whole sandbox, so that we must act before it.
    pub(crate) kills_all_at_once: bool,
}

/// A limit is exceeded, and the command with this tag has the largest share in it.
pub(crate) struct Breach {
    pub(crate) limit: Limit,
    /// The tag of the command to blame, unless none stands out.
    pub(crate) tag: Option<u64>,
}

/// How often each limit that the kernel enforces has been hit.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hits {
    memory: u64,
    threads: u64,
}

impl Hits {
    pub(crate) fn since(self, earlier: Self) -> Option<Limit> {
        let memory = (self.memory > earlier.memory).then_some(Limit::Memory);
        memory.or((self.threads > earlier.threads).then_some(Limit::Processes))
    }
}

pub(crate) struct Monitor {
    pub(crate) disks: Disks,
    counters: Vec<Counter>,
    cpus: Option<CpuSet>,
    max_memory: Option<u64>,
    max_processes: usize,
    max_threads: u64,
    times_at_max_threads: u64,
    sample: Vec<Process>,
    next_sample: Instant,
}

impl Monitor {
    pub(crate) fn new(sources: Sources, config: &Config) -> Self {
        let in_kernel = sources.counters.iter().any(|counter| counter.limit == Limit::Memory);
        Self {
            disks: Disks::new(sources.areas, config.disk),
            counters: sources.counters,
            cpus: sources.cpus,
            max_memory: if sources.kills_all_at_once {
                Some(config.memory / 8 * 7)
            } else {
                (!in_kernel).then_some(config.memory)
            },
            max_processes: config.processes as usize,
            max_threads: sources.threads,
            times_at_max_threads: 0,
            sample: Vec::new(),
            next_sample: Instant::now(),
        }
    }

    pub(crate) fn next_sample(&self) -> Instant {
        self.next_sample
    }

    /// Call when the first process starts in an idle sandbox.
    pub(crate) fn wake(&mut self) {
        self.next_sample = Instant::now() + SHORTEST_PAUSE;
    }

    pub(crate) fn hits(&self) -> Hits {
        let count = |limit| -> u64 {
            self.counters.iter().filter(|counter| counter.limit == limit).map(Counter::read).sum()
        };
        let threads = count(Limit::Processes) + self.times_at_max_threads;
        Hits { memory: count(Limit::Memory), threads }
    }

    pub(crate) fn current_usage(&self) -> Result<Event> {
        let sample = processes::sample();
        Ok(Event::CurrentUsage {
            memory: sample.iter().map(Process::anonymous_share).sum(),
            disk: self.disks.own_use()?,
            processes: sample.len() as u32,
        })
    }

    /// Whether one more process would be within the limit.
    pub(crate) fn has_room_for_a_process(&self) -> bool {
        processes::ids().len() < self.max_processes
            || processes::sample().len() < self.max_processes
    }

    /// A quick look between samples, for a command that leaves processes behind.
    pub(crate) fn may_have_too_many_processes(&self) -> bool {
        processes::ids().len() > self.max_processes
    }

    /// Resident memory at the last sample, by tag.
    pub(crate) fn memory_by_tag(&self) -> BTreeMap<u64, u64> {
        self.by_tag(|process| process.resident)
    }

    /// Processor time of the processes that are still running.
    pub(crate) fn running_cpu() -> Duration {
        processes::sample().iter().map(|process| process.cpu).sum()
    }

    pub(crate) fn sample(&mut self) -> Option<Breach> {
        let began = Instant::now();
        let cpu = |sample: &[Process]| sample.iter().map(|process| process.cpu).sum::<Duration>();
        let earlier = std::mem::replace(&mut self.sample, processes::sample());
        let quiet = cpu(&earlier) == cpu(&self.sample) && earlier.len() == self.sample.len();
        if let Some(cpus) = &self.cpus {
            for process in &self.sample {
                process.confine(cpus);
            }
        }
        if self.sample.iter().map(|process| process.threads).sum::<u64>() + 1 >= self.max_threads {
            self.times_at_max_threads += 1;
        }
        let breach = self.check_processes().or_else(|| self.check_memory());
        // Sampling takes a few percent of one processor at most.
        let pause = if quiet { QUIET_PAUSE } else { SHORTEST_PAUSE };
        self.next_sample = began + pause.max(began.elapsed() * 30).min(Duration::from_secs(1));
        breach.or_else(|| self.disks.check(&self.sample))
    }

    fn check_processes(&self) -> Option<Breach> {
        let threads = self.by_tag(|process| process.threads);
        let counts = match () {
            () if self.sample.len() > self.max_processes => self.by_tag(|_| 1),
            // This case arises only where the kernel does not cap threads.
            () if threads.values().sum::<u64>() > self.max_threads => threads,
            () => return None,
        };
        Some(Breach { limit: Limit::Processes, tag: largest(counts) })
    }

    fn check_memory(&self) -> Option<Breach> {
        let room = self.max_memory?.saturating_sub(processes::shared_memory(&self.sample));
        // Resident sizes count shared pages many times, but they are a cheap upper bound.
        if self.memory_by_tag().values().sum::<u64>() <= room {
            return None;
        }
        let exact = self.by_tag(Process::anonymous_share);
        (exact.values().sum::<u64>() > room)
            .then(|| Breach { limit: Limit::Memory, tag: largest(exact) })
    }

    fn by_tag(&self, measure: impl Fn(&Process) -> u64) -> BTreeMap<u64, u64> {
        by_tag(&self.sample, measure)
    }
}

fn by_tag(sample: &[Process], measure: impl Fn(&Process) -> u64) -> BTreeMap<u64, u64> {
    let mut totals = BTreeMap::new();
    for process in sample {
        *totals.entry(process.tag).or_default() += measure(process);
    }
    totals
}

fn largest(totals: BTreeMap<u64, u64>) -> Option<u64> {
    totals.into_iter().max_by_key(|(_, total)| *total).map(|(tag, _)| tag)
}

/// The number after `key` in a file of "key value" lines.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_ascii_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}
