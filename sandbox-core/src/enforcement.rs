//! How firmly each restriction holds.

use serde::de::value::{self, U32Deserializer};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Something that a sandbox is kept from doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Restriction {
    /// Seeing or writing the host's files.
    Filesystem,
    /// Reaching the network.
    Network,
    /// Seeing or signalling the host's processes.
    Isolation,
    /// Being or becoming a privileged user.
    Privileges,
    /// Making dangerous system calls.
    Syscalls,
    /// Reaching files, should the mounts fail. Only backends that rely on it report it.
    Landlock,
    /// Using more processor time than its limit.
    Cpu,
    /// Using more memory than its limit.
    Memory,
    /// Running more processes than its limit.
    Processes,
    /// Running more threads than its limit.
    Threads,
    /// Writing more than its limit.
    Disk,
    /// Outliving a time-out or its lifetime.
    Time,
    /// Starting a program from within a command, unseen by the policy and the audit trail. It matters
    /// only to a sandbox that has one of the two, and others may not report it.
    Programs,
}

impl Restriction {
    /// Every restriction that this version knows.
    pub fn all() -> impl Iterator<Item = Self> {
        // Serde numbers the variants, so there is no second list to forget one in.
        (0u32..).map_while(|number| {
            Self::deserialize(U32Deserializer::<value::Error>::new(number)).ok()
        })
    }
}

crate::display_as_stored!(Restriction);

impl FromStr for Restriction {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::all().find(|known| known.to_string().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| {
            let names = Self::all().map(|known| known.to_string()).collect::<Vec<_>>().join(", ");
            Error::invalid("restriction", format!("\"{text}\" is none of {names}"))
        })
    }
}

/// How firmly a restriction holds, from weakest to strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Level {
    /// Nothing enforces the restriction.
    Absent,
    /// The sandbox is watched, and a breach is ended shortly after it begins.
    Monitored,
    /// The kernel refuses a breach.
    Kernel,
}

crate::display_as_stored!(Level);

/// How one restriction is enforced.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Safeguard {
    /// The restriction.
    pub restriction: Restriction,
    /// How firmly it holds.
    pub level: Level,
    /// What enforces it or, if it is absent, why nothing does.
    pub mechanism: String,
    /// What would make it firmer.
    pub fix: Option<String>,
}

impl Safeguard {
    /// Describes how one restriction is enforced. This is for backends.
    pub fn new(restriction: Restriction, level: Level, mechanism: impl Into<String>) -> Self {
        Self { restriction, level, mechanism: mechanism.into(), fix: None }
    }

    /// Says what would make it firmer. This is for backends.
    #[must_use]
    pub fn with_fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }
}

/// How each restriction of one sandbox is enforced.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Enforcement(Vec<Safeguard>);

impl Enforcement {
    /// The safeguards.
    pub fn iter(&self) -> impl Iterator<Item = &Safeguard> {
        self.0.iter()
    }

    /// The safeguard of one restriction.
    pub fn get(&self, restriction: Restriction) -> Option<&Safeguard> {
        self.iter().find(|safeguard| safeguard.restriction == restriction)
    }

    /// How firmly one restriction holds. One that the backend does not mention is absent.
    pub fn level(&self, restriction: Restriction) -> Level {
        self.get(restriction).map_or(Level::Absent, |safeguard| safeguard.level)
    }
}

impl FromIterator<Safeguard> for Enforcement {
    fn from_iter<I: IntoIterator<Item = Safeguard>>(safeguards: I) -> Self {
        Self(safeguards.into_iter().collect())
    }
}
