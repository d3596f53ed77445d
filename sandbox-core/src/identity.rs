//! Who is at work, on what, and where.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The random name of one sandbox: 16 hexadecimal digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SandboxId(u64);

impl SandboxId {
    /// The same id as a number.
    pub fn as_u64(self) -> u64 {
        self.0
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

impl FromStr for SandboxId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_id = text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let number = u64::from_str_radix(text, 16).ok().filter(|_| is_id);
        number
            .map(Self)
            .ok_or_else(|| Error::invalid("sandbox id", "it is not 16 hexadecimal digits"))
    }
}

/// An id is its text, because many readers of JSON would round so large a number.
impl Serialize for SandboxId {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for SandboxId {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
    }
}

/// The sandbox, agent and task that an action belongs to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
    pub fn in_sandbox(self, id: u64) -> Self {
        Self { sandbox: SandboxId(id), ..self }
    }

    /// The same sandbox and agent, with another task.
    pub fn for_task(&self, task: &str) -> Self {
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
