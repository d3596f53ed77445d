//! What is stored of a named sandbox: how it was asked for, and where its work is.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cofferdam_leftovers::{Readers, write_whole};
use serde::{Deserialize, Serialize};

use super::first_format;
use crate::Limits;
use crate::config::{Agent, Amendments, Config, PublishedPort, Purpose};

pub(super) const VERSION: u64 = 2;

/// What is stored of a named sandbox. Its settings name the sources of secrets, never the values.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    pub(super) version: u64,
    /// When it was created.
    pub created: SystemTime,
    /// Where the relative paths of the settings start from.
    pub(super) directory: PathBuf,
    /// The settings, with the absolute path of the workspace as it was at the last start.
    pub config: Config,
    pub(super) profile: Option<String>,
    /// The limits that hold where neither the settings nor the policy state one.
    pub(super) default_limits: Limits,
    /// The ids under which its work may be saved, the newest first.
    pub work: Vec<String>,
    /// Why the work could not be saved when the sandbox last stopped.
    pub problem: Option<String>,
    /// How to start the agent of its profile, as of the last start.
    pub agent: Option<Agent>,
    /// What its owner has allowed, denied and revoked since it was created.
    #[serde(default)]
    pub amendments: Amendments,
    /// The ports that it has on the host while it runs, with the real number of each.
    #[serde(default)]
    pub ports: Vec<PublishedPort>,
}

impl Record {
    pub(super) fn new(config: Config, profile: Option<&str>) -> crate::Result<Self> {
        Ok(Self {
            version: VERSION,
            created: SystemTime::now(),
            directory: super::current_directory()?,
            config,
            profile: profile.map(Into::into),
            default_limits: Purpose::Day.limits(),
            work: Vec::new(),
            problem: None,
            agent: None,
            amendments: Amendments::default(),
            ports: Vec::new(),
        })
    }

    pub(super) fn read(file: &Path) -> io::Result<Self> {
        let stored: serde_json::Value = serde_json::from_slice(&std::fs::read(file)?)?;
        match stored["version"].as_u64() {
            Some(1) => first_format::migrate(serde_json::from_value(stored)?),
            Some(VERSION) => Ok(serde_json::from_value(stored)?),
            _ => Err(io::Error::other(format!(
                "this release reads up to version {VERSION}; use a newer cofferdam"
            ))),
        }
    }

    /// The record is the only way from the name to the work, so it is durable before this returns.
    pub(super) fn write(&self, file: &Path) -> io::Result<()> {
        let text = serde_json::to_vec_pretty(self)?;
        write_whole(file, Readers::Owner, |mut file| file.write_all(&text))
    }

    /// Follows the project to where it is now, if it has been renamed since the last start.
    pub(super) fn follow(&mut self, project: &Path) {
        if let Some(old) = &self.config.workspace
            && let Ok(within) = self.directory.strip_prefix(old)
        {
            self.directory = project.join(within).components().collect();
        }
        self.config.workspace = Some(project.into());
    }
}
