//! How firmly each restriction holds.

use std::fmt;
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

const NAMES: [(Restriction, &str); 13] = [
    (Restriction::Filesystem, "filesystem"),
    (Restriction::Network, "network"),
    (Restriction::Isolation, "isolation"),
    (Restriction::Privileges, "privileges"),
    (Restriction::Syscalls, "syscalls"),
    (Restriction::Landlock, "landlock"),
    (Restriction::Cpu, "cpu"),
    (Restriction::Memory, "memory"),
    (Restriction::Processes, "processes"),
    (Restriction::Threads, "threads"),
    (Restriction::Disk, "disk"),
    (Restriction::Time, "time"),
    (Restriction::Programs, "programs"),
];

impl Restriction {
    /// Every restriction that this version knows.
    pub fn all() -> impl Iterator<Item = Self> {
        NAMES.into_iter().map(|(restriction, _)| restriction)
    }
}

impl fmt::Display for Restriction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(NAMES.iter().find(|(known, _)| known == self).map_or("", |(_, name)| name))
    }
}

impl FromStr for Restriction {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
        found.map(|(restriction, _)| *restriction).ok_or_else(|| {
            let names = NAMES.map(|(_, name)| name).join(", ");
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

impl fmt::Display for Level {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Absent => "absent",
            Self::Monitored => "monitored",
            Self::Kernel => "kernel",
        })
    }
}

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

/// The caller's waivers and demands.
#[derive(Debug, Clone, Default)]
pub(crate) struct Demands {
    pub(crate) waived: Vec<Restriction>,
    pub(crate) in_kernel: Vec<Restriction>,
}

impl Demands {
    /// `is_watching` says that the sandbox has a policy or an audit trail.
    pub(crate) fn check(&self, enforcement: &Enforcement, is_watching: bool) -> Result<()> {
        for restriction in Restriction::all() {
            let safeguard = enforcement.get(restriction);
            let does_not_apply = match restriction {
                Restriction::Landlock => safeguard.is_none(),
                // Backends that were written before this restriction existed do not report it.
                Restriction::Programs => safeguard.is_none() || !is_watching,
                _ => false,
            };
            let (needed, way_out) = if self.in_kernel.contains(&restriction) {
                (Level::Kernel, "stop requiring kernel enforcement of it")
            } else if self.waived.contains(&restriction) || does_not_apply {
                continue;
            } else {
                (Level::Monitored, "waive it by name")
            };
            let level = enforcement.level(restriction);
            if level < needed {
                let mechanism =
                    safeguard.map_or("the backend does not report it", |found| &found.mechanism);
                let fix = safeguard.and_then(|found| found.fix.as_deref());
                return Err(Error::Unenforceable {
                    restriction,
                    reason: format!("it is {level} ({mechanism})"),
                    fix: fix.map_or_else(|| way_out.into(), |fix| format!("{fix}, or {way_out}")),
                });
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_memory(level: Option<Level>) -> Enforcement {
        let level_of = |restriction| {
            if restriction == Restriction::Memory { level } else { Some(Level::Kernel) }
        };
        Restriction::all()
            .filter_map(|each| Some(Safeguard::new(each, level_of(each)?, "test")))
            .collect()
    }

    #[test]
    fn an_absent_or_unreported_restriction_fails_unless_waived_by_its_own_name() {
        for enforcement in [with_memory(Some(Level::Absent)), with_memory(None)] {
            let waiving = |restriction| Demands { waived: vec![restriction], ..Demands::default() };
            assert!(waiving(Restriction::Memory).check(&enforcement, true).is_ok());
            let error = waiving(Restriction::Disk).check(&enforcement, true).unwrap_err();
            assert!(matches!(error, Error::Unenforceable { restriction: Restriction::Memory, .. }));
        }
    }

    #[test]
    fn monitoring_is_enough_unless_the_kernel_is_demanded() {
        let strict = Demands { in_kernel: vec![Restriction::Memory], ..Demands::default() };
        assert!(Demands::default().check(&with_memory(Some(Level::Monitored)), true).is_ok());
        assert!(strict.check(&with_memory(Some(Level::Monitored)), true).is_err());
        assert!(strict.check(&with_memory(Some(Level::Kernel)), true).is_ok());
    }
}
