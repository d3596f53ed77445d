//! How a command ended, and what was used.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{ByteSize, Denial};

/// How a command ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    code: Option<i32>,
    signal: Option<i32>,
    limit: Option<Limit>,
    usage: Usage,
    denials: Vec<Denial>,
}

impl Exit {
    /// The command exited with this code. This is for backends.
    pub fn exited(code: i32, usage: Usage) -> Self {
        Self { code: Some(code), signal: None, limit: None, usage, denials: Vec::new() }
    }

    /// This signal killed the command. This is for backends.
    pub fn killed(signal: i32, usage: Usage) -> Self {
        Self { code: None, signal: Some(signal), ..Self::exited(0, usage) }
    }

    /// Names the limit that the command ran into. This is for backends.
    #[must_use]
    pub fn with_limit(self, limit: Option<Limit>) -> Self {
        Self { limit, ..self }
    }

    /// Lists what the command was refused. This is for backends.
    #[must_use]
    pub fn with_denials(self, denials: Vec<Denial>) -> Self {
        Self { denials, ..self }
    }

    /// Whether it exited with code 0 and ran into no limit.
    pub fn success(&self) -> bool {
        self.code == Some(0) && self.limit.is_none()
    }

    /// The command's exit code, unless a signal killed it.
    pub fn code(&self) -> Option<i32> {
        self.code
    }

    /// The signal that killed it.
    pub fn signal(&self) -> Option<i32> {
        self.signal
    }

    /// The limit that it ran into.
    pub fn limit(&self) -> Option<Limit> {
        self.limit
    }

    /// Whether its time-out or the sandbox's lifetime ended it.
    pub fn timed_out(&self) -> bool {
        matches!(self.limit, Some(Limit::Time | Limit::Lifetime))
    }

    /// Whether it ran into the memory limit.
    pub fn out_of_memory(&self) -> bool {
        self.limit == Some(Limit::Memory)
    }

    /// What it and its finished descendants used.
    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    /// What it was refused while it ran, and why.
    pub fn denials(&self) -> &[Denial] {
        &self.denials
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.signal {
            Some(signal) => write!(formatter, "killed by signal {signal}")?,
            None => write!(formatter, "exit code {}", self.code.unwrap_or_default())?,
        }
        self.limit.map_or(Ok(()), |limit| write!(formatter, " ({limit} limit reached)"))
    }
}

/// A limit that a command can run into.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Limit {
    /// The command's time-out.
    Time,
    /// The sandbox's lifetime.
    Lifetime,
    /// Memory.
    Memory,
    /// Processes or threads.
    Processes,
    /// Disk space.
    Disk,
}

impl fmt::Display for Limit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Time => "time",
            Self::Lifetime => "lifetime",
            Self::Memory => "memory",
            Self::Processes => "process",
            Self::Disk => "disk",
        })
    }
}

/// Resources used by a command or a sandbox.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// Time on the clock.
    pub duration: Duration,
    /// User and system time.
    pub cpu: Duration,
    /// The most resident memory: of the largest process, or of all together when last sampled.
    pub peak_memory: ByteSize,
    /// Bytes written to storage, including those deleted since.
    pub written: ByteSize,
}

/// The account of a sandbox.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// What all commands used. Its duration is the sandbox's age.
    pub usage: Usage,
    /// How many commands were started.
    pub commands: u64,
    /// Input and files moved into the sandbox.
    pub bytes_in: ByteSize,
    /// Output and files moved out of it.
    pub bytes_out: ByteSize,
}

/// What a sandbox is using at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CurrentUsage {
    /// The memory of its processes, with shared pages counted once.
    pub memory: ByteSize,
    /// What counts towards its disk limit.
    pub disk: ByteSize,
    /// Its live processes.
    pub processes: u32,
}
