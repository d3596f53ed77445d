//! Watches the limits that the kernel does not enforce, and learns when it has enforced one.
//!
//! It runs only while a command's process exists, so an idle sandbox uses no processor time.

mod allocations;
mod counter;
mod disk;
mod disks;
mod filters;
mod offenders;
mod processes;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cofferdam_wire::{Config, Event, Limit};
pub(crate) use counter::Counter;
pub(crate) use disk::Area;
use disks::Disks;
pub(crate) use filters::is_draining_a_pipe;
pub(crate) use offenders::{Breach, Target};
use processes::Process;
pub(crate) use processes::{
    ProcessStat, catches_signal, holder_of, ids as own_processes, ignores_signal, is_ours,
    live_tags, open_sockets, own_only_tags_below, read as read_small, signal_everything,
    signal_tagged, socket_at,
};
use rustix::thread::CpuSet;
use rustix::time::{ClockId, clock_gettime};

use crate::error::Result;

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const QUIET_PAUSE: Duration = Duration::from_millis(100);
/// A process that grows in bursts stays the suspect through a pause this long, unless another grows.
const BURST_PAUSE: Duration = Duration::from_millis(500);

/// What the isolation gives the monitor to work with.
#[derive(Default)]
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
    /// The limit on memory, if the kernel enforces it by killing one process.
    kernel_memory: Option<u64>,
    /// Since when every sample has been past a limit.
    breached_since: Option<Instant>,
    /// When a sample last showed a process growing.
    last_growth: Instant,
    last_to_grow: Option<i32>,
    /// How many processes the kernel had killed for want of memory, at the last sample.
    kills: u64,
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
            kernel_memory: (in_kernel && !sources.kills_all_at_once).then_some(config.memory),
            breached_since: None,
            last_growth: Instant::now(),
            last_to_grow: None,
            kills: 0,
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
        let mut totals = BTreeMap::new();
        for process in &self.sample {
            *totals.entry(process.tag).or_default() += process.resident;
        }
        totals
    }

    /// Processor time of the processes that are still running.
    pub(crate) fn running_cpu() -> Duration {
        processes::sample().iter().map(|process| process.cpu).sum()
    }

    pub(crate) fn sample(&mut self) -> Option<Breach> {
        let began = Instant::now();
        let own_cpu = own_processor_time();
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
        for process in &mut self.sample {
            process.compare_with(&earlier);
        }
        let is_memory_short = self.guide_the_kernel();
        let breach = self.check_processes().or_else(|| self.check_memory());
        self.breached_since = breach.is_some().then(|| self.breached_since.unwrap_or(began));
        // Sampling takes a few percent of one processor at most, unless a limit is passed.
        let pause = if quiet && !is_memory_short { QUIET_PAUSE } else { SHORTEST_PAUSE };
        let cost = own_processor_time().saturating_sub(own_cpu);
        let thrift = if breach.is_some() { Duration::ZERO } else { cost * 30 };
        self.next_sample = began + pause.max(thrift).min(Duration::from_secs(1));
        breach
            .or_else(|| self.find_the_kernels_victim(&earlier))
            .or_else(|| self.disks.check(&self.sample))
    }

    fn check_processes(&self) -> Option<Breach> {
        let threads: u64 = self.sample.iter().map(|process| process.threads).sum();
        let (excess, amount): (u64, fn(&Process) -> u64) = if self.sample.len() > self.max_processes
        {
            ((self.sample.len() - self.max_processes) as u64, |_| 1)
        } else if threads > self.max_threads {
            // Threads pass their limit only where the kernel does not cap them.
            (threads - self.max_threads, |process| process.threads)
        } else {
            return None;
        };
        let share = |process: &Process| process.share(amount(process), amount(process));
        Some(offenders::choose(
            Limit::Processes,
            self.sample.iter().map(share).collect(),
            excess,
            self.length_of_breach(),
        ))
    }

    fn check_memory(&self) -> Option<Breach> {
        let room = self.max_memory?.saturating_sub(processes::shared_memory(&self.sample));
        // Resident sizes count shared pages many times, but they are a cheap upper bound.
        if self.resident() <= room {
            return None;
        }
        let share = |process: &Process| process.share(process.anonymous_share(), process.growth);
        let shares: Vec<_> = self.sample.iter().map(share).collect();
        let used: u64 = shares.iter().map(|share| share.amount).sum();
        (used > room)
            .then(|| offenders::choose(Limit::Memory, shares, used - room, self.length_of_breach()))
    }

    /// The kernel kills the largest process, which may be the agent or another job. So once memory is short,
    /// those that are growing are put first. Returns whether it is.
    fn guide_the_kernel(&mut self) -> bool {
        let grown = self.sample.iter().filter(|process| process.has_grown);
        let fastest = grown.max_by_key(|process| process.growth);
        if let Some(fastest) = fastest {
            self.last_growth = Instant::now();
            self.last_to_grow = Some(fastest.pid);
        }
        let may_lower = fastest.is_some() || self.last_growth.elapsed() > BURST_PAUSE;
        let is_short = self.kernel_memory.is_some_and(|limit| self.resident() > limit / 2);
        if is_short {
            for process in &self.sample {
                process.rank_by_growth(may_lower, self.last_to_grow == Some(process.pid));
            }
        }
        is_short
    }

    /// Whether the kernel has killed a process since the last sample.
    pub(crate) fn has_unseen_kills(&self, hits: Hits) -> bool {
        hits.memory > self.kills
    }

    /// The kernel does not say which process it has killed. It is the one that has lost the most.
    fn find_the_kernels_victim(&mut self, earlier: &[Process]) -> Option<Breach> {
        let kills = self.hits().memory;
        if std::mem::replace(&mut self.kills, kills) == kills {
            return None;
        }
        // The kill may have come after the last sample, and its victim may still be on its way out.
        let now = processes::sample();
        let loss = |process: &&Process| {
            let left = now.iter().find(|it| it.pid == process.pid).map_or(0, |it| it.resident);
            process.resident.saturating_sub(left)
        };
        let victim = earlier.iter().max_by_key(loss).filter(|process| loss(process) > 0)?;
        Some(Breach { limit: Limit::Memory, tags: [victim.tag].into(), targets: Vec::new() })
    }

    fn length_of_breach(&self) -> Duration {
        self.breached_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn resident(&self) -> u64 {
        self.sample.iter().map(|process| process.resident).sum()
    }
}

/// On a busy machine, the time on the clock says little about what a sample costs.
fn own_processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// The number after `key` in a file of "key value" lines.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_ascii_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}
