//! How much a sandbox may use.

use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{ByteSize, Error, Result};

const THREADS_PER_PROCESS: u64 = 10;
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
const USUAL_LIFETIME: Duration = Duration::from_secs(15 * 60);

/// In this order, so that any time is lower than no limit.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
enum Lifetime {
    For(Duration),
    Unlimited,
}

/// Limits on a whole sandbox.
///
/// The defaults are 2 CPUs, 4 GiB of memory, 10 GiB of disk, 1,024 processes and 15 minutes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    cpus: Option<f64>,
    memory: Option<ByteSize>,
    disk: Option<ByteSize>,
    processes: Option<u32>,
    lifetime: Option<Lifetime>,
    command_timeout: Option<Duration>,
    idle_timeout: Option<Duration>,
}

impl Limits {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Processor time, from 0.01 to 4096 CPUs. Programs see this many processors, rounded up.
    #[must_use]
    pub fn with_cpus(self, cpus: f64) -> Self {
        Self { cpus: Some(cpus), ..self }
    }

    /// Memory, from 8 MiB to 64 TiB, with no swap. `/dev/shm` may take half of it.
    #[must_use]
    pub fn with_memory(self, memory: ByteSize) -> Self {
        Self { memory: Some(memory), ..self }
    }

    /// What may be written to the workspace, `/tmp` and `HOME` together, from 1 MiB to 1 PiB.
    #[must_use]
    pub fn with_disk(self, disk: ByteSize) -> Self {
        Self { disk: Some(disk), ..self }
    }

    /// Live processes, from 1 to 100,000. Threads do not count here; see [`threads`](Self::threads).
    #[must_use]
    pub fn with_processes(self, processes: u32) -> Self {
        Self { processes: Some(processes), ..self }
    }

    /// How long the sandbox lives, from a millisecond to a year.
    #[must_use]
    pub fn with_lifetime(self, lifetime: Duration) -> Self {
        Self { lifetime: Some(Lifetime::For(lifetime)), ..self }
    }

    /// Lets the sandbox live until it is destroyed or dropped, unless the policy limits that.
    #[must_use]
    pub fn without_lifetime(self) -> Self {
        Self { lifetime: Some(Lifetime::Unlimited), ..self }
    }

    /// Ends the sandbox once it has been unused for this long. It is in use during any call, while a
    /// command that was not detached runs, and while a forwarded port has a connection.
    #[must_use]
    pub fn with_idle_timeout(self, timeout: Duration) -> Self {
        Self { idle_timeout: Some(timeout), ..self }
    }

    /// The time-out of a command that sets none.
    #[must_use]
    pub fn with_command_timeout(self, timeout: Duration) -> Self {
        Self { command_timeout: Some(timeout), ..self }
    }

    /// Takes away the time-out of a command that sets none.
    #[must_use]
    pub fn without_command_timeout(self) -> Self {
        Self { command_timeout: None, ..self }
    }

    /// Processor time, in CPUs.
    pub fn cpus(&self) -> f64 {
        self.cpus.unwrap_or(2.0)
    }

    /// Memory.
    pub fn memory(&self) -> ByteSize {
        self.memory.unwrap_or(ByteSize::gib(4))
    }

    /// Disk space.
    pub fn disk(&self) -> ByteSize {
        self.disk.unwrap_or(ByteSize::gib(10))
    }

    /// Live processes.
    pub fn processes(&self) -> u32 {
        self.processes.unwrap_or(1024)
    }

    /// Threads of all processes together: ten for each process allowed, and at least 64.
    pub fn threads(&self) -> u64 {
        (u64::from(self.processes()) * THREADS_PER_PROCESS).max(64)
    }

    /// How long the sandbox lives, unless that has no limit.
    pub fn lifetime(&self) -> Option<Duration> {
        match self.lifetime {
            None => Some(USUAL_LIFETIME),
            Some(Lifetime::For(lifetime)) => Some(lifetime),
            Some(Lifetime::Unlimited) => None,
        }
    }

    /// The time-out of a command that sets none.
    pub fn command_timeout(&self) -> Option<Duration> {
        self.command_timeout
    }

    /// How long the sandbox may be unused.
    pub fn idle_timeout(&self) -> Option<Duration> {
        self.idle_timeout
    }

    /// Takes each limit from this value if it was set, and otherwise from the other.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        self.combine(other, false)
    }

    /// Takes for each limit the lower of the values that were set.
    #[must_use]
    pub fn min(self, other: Self) -> Self {
        self.combine(other, true)
    }

    fn combine(self, other: Self, lower_wins: bool) -> Self {
        fn pick<T: PartialOrd>(own: Option<T>, other: Option<T>, lower_wins: bool) -> Option<T> {
            if own.is_none() || (lower_wins && other.is_some() && other < own) {
                other
            } else {
                own
            }
        }
        Self {
            cpus: pick(self.cpus, other.cpus, lower_wins),
            memory: pick(self.memory, other.memory, lower_wins),
            disk: pick(self.disk, other.disk, lower_wins),
            processes: pick(self.processes, other.processes, lower_wins),
            lifetime: pick(self.lifetime, other.lifetime, lower_wins),
            command_timeout: pick(self.command_timeout, other.command_timeout, lower_wins),
            idle_timeout: pick(self.idle_timeout, other.idle_timeout, lower_wins),
        }
    }

    /// Checks that each limit is within its range.
    pub fn validate(&self) -> Result<()> {
        within("CPU limit", self.cpus(), 0.01, 4096.0)?;
        within("memory limit", self.memory(), ByteSize::mib(8), ByteSize::gib(64 << 10))?;
        within("disk limit", self.disk(), ByteSize::mib(1), ByteSize::gib(1 << 20))?;
        within("process limit", self.processes(), 1, 100_000)?;
        self.command_timeout.map_or(Ok(()), |timeout| check_duration("time-out", timeout))?;
        self.idle_timeout.map_or(Ok(()), |timeout| check_duration("idle time-out", timeout))?;
        self.lifetime().map_or(Ok(()), |lifetime| check_duration("lifetime", lifetime))
    }
}

/// Checks that a time is between a millisecond and a year.
pub fn check_duration(what: &'static str, duration: Duration) -> Result<()> {
    if (Duration::from_millis(1)..=YEAR).contains(&duration) {
        return Ok(());
    }
    Err(Error::invalid(what, format!("{duration:?} is not between a millisecond and a year")))
}

fn within<T: PartialOrd + Display>(what: &'static str, value: T, least: T, most: T) -> Result<()> {
    if least <= value && value <= most {
        return Ok(());
    }
    Err(Error::invalid(what, format!("{value} is not between {least} and {most}")))
}
