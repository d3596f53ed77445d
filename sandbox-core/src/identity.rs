//! Who is at work, on what, and where.

use std::fmt;

use crate::{Error, Result};

/// The random name of one sandbox: 16 hexadecimal digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SandboxId(u64);

impl SandboxId {
    /// The same id as a number.
    #[doc(hidden)]
    pub fn as_u64(self) -> u64 {
        self.0
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

/// The sandbox, agent and task that an action belongs to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    sandbox: SandboxId,
    agent: String,
    task: String,
}

impl Identity {
    /// An identity with a fresh sandbox id. Each name has from 1 to 256 bytes.
    pub fn new(agent: impl Into<String>, task: impl Into<String>) -> Result<Self> {
        let agent = agent.into();
        let task = task.into();
        for (what, name) in [("agent name", &agent), ("task name", &task)] {
            if !(1..=256).contains(&name.len()) {
                return Err(Error::invalid(what, "it must have from 1 to 256 bytes"));
            }
        }
        let random = getrandom::u64().map_err(|error| Error::Other(error.to_string().into()))?;
        Ok(Self { sandbox: SandboxId(random), agent, task })
    }

    /// The same agent and task, in a sandbox that existed before.
    #[doc(hidden)]
    pub fn in_sandbox(self, id: u64) -> Self {
        Self { sandbox: SandboxId(id), ..self }
    }

    pub(crate) fn for_task(&self, task: &str) -> Self {
        Self { task: task.into(), ..self.clone() }
    }

    /// The sandbox.
    pub fn sandbox(&self) -> SandboxId {
        self.sandbox
    }

    /// The agent's name.
    pub fn agent(&self) -> &str {
        &self.agent
    }

    /// The task's name.
    pub fn task(&self) -> &str {
        &self.task
    }
}
