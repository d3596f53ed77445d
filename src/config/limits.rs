//! From the settings, the policy and the defaults to a sandbox's limits.

use std::time::Duration;

use super::{Config, Time, usage};
use crate::{ByteSize, Limits, Result};

/// How long the sandbox outlives its program's time-out, which does not run while a person is asked.
const TIME_FOR_APPROVALS: Duration = Duration::from_secs(30 * 60);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// What a sandbox is for, which decides the limits that nothing else states.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub enum Purpose {
    /// Some commands, with the default [`Limits`].
    #[default]
    Task,
    /// One program. Its time-out is the task's lifetime, and the sandbox waits longer for approvals.
    Program,
    /// A task that lasts as long as its client stays, and at most a day.
    Session,
    /// A day's work: all processors, half of the memory, 4,096 processes, and no limit on time.
    Day,
    /// One program that does a day's work.
    Agent,
}

impl Purpose {
    pub(crate) fn limits(self) -> Limits {
        match self {
            Self::Task | Self::Program => Limits::new(),
            Self::Session => Limits::new().with_lifetime(DAY),
            Self::Day | Self::Agent => {
                let processors = std::thread::available_parallelism().map_or(1, usize::from);
                let limits =
                    Limits::new().with_cpus(processors as f64).with_memory(half_of_the_memory());
                limits.with_processes(4096).without_lifetime()
            }
        }
    }
}

#[cfg(target_os = "linux")]
fn half_of_the_memory() -> ByteSize {
    let machine = rustix::system::sysinfo();
    ByteSize::mib((machine.totalram * u64::from(machine.mem_unit) / 2) >> 20)
}

/// The sandbox is then in an engine's virtual machine, whose size is not this machine's.
#[cfg(not(target_os = "linux"))]
fn half_of_the_memory() -> ByteSize {
    Limits::new().memory()
}

impl Config {
    /// The settings overrule the policy's limits, and those overrule the defaults.
    pub(super) fn limits(
        &self,
        of_policy: Limits,
        defaults: Limits,
        purpose: Purpose,
    ) -> Result<Limits> {
        let mut limits = of_policy;
        if let Some(cpus) = self.cpus {
            limits = limits.with_cpus(cpus);
        }
        if let Some(memory) = self.memory {
            limits = limits.with_memory(memory);
        }
        if let Some(disk) = self.disk {
            limits = limits.with_disk(disk);
        }
        if let Some(processes) = self.processes {
            limits = limits.with_processes(processes);
        }
        if let Some(time) = self.idle_timeout {
            limits = limits
                .with_idle_timeout(time.0.ok_or_else(|| usage("--idle-timeout needs a time"))?);
        }
        limits = match self.timeout {
            Some(Time(Some(timeout))) => limits.with_command_timeout(timeout),
            Some(Time(None)) if purpose == Purpose::Session => limits.without_command_timeout(),
            Some(Time(None)) => limits.without_command_timeout().without_lifetime(),
            None => limits,
        };
        limits = limits.or(defaults);
        let is_one_program = matches!(purpose, Purpose::Program | Purpose::Agent);
        if is_one_program && let Some(timeout) = limits.command_timeout().or(limits.lifetime()) {
            limits = limits
                .with_command_timeout(timeout)
                .with_lifetime(timeout.saturating_add(TIME_FOR_APPROVALS));
        }
        Ok(match self.lifetime {
            Some(Time(Some(lifetime))) => limits.with_lifetime(lifetime),
            Some(Time(None)) => limits.without_lifetime(),
            None => limits,
        })
    }
}

/// The same limits with the defaults written out, so that a higher ceiling does not raise them.
pub(super) fn written_out(limits: Limits) -> Limits {
    let sizes =
        limits.with_cpus(limits.cpus()).with_memory(limits.memory()).with_disk(limits.disk());
    let sizes = sizes.with_processes(limits.processes());
    limits.lifetime().map_or(sizes, |lifetime| sizes.with_lifetime(lifetime))
}
