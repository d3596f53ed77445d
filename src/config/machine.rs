//! The machine's file of what no user can loosen.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;

use super::ceiling::MachineCeiling;
use super::collectors::{self, Collectors};
use super::files::{Source, WHAT, is_preset, locate};
use crate::audit::{FanOut, read_key};
use crate::storage::SavedWork;
use crate::{AuditSink, Result, Rules};

const MACHINES_FILE: &str = "/etc/cofferdam/config.toml";

/// A team's ceiling and audit sinks, which hold beside whatever a sandbox is given. The default has neither.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Machine {
    /// Where it was read from, or would have been.
    #[serde(skip)]
    pub(super) file: Option<PathBuf>,
    #[serde(skip)]
    pub(super) rules: Option<MachineCeiling>,
    ceiling: Option<PathBuf>,
    audit: Option<PathBuf>,
    audit_key: Option<PathBuf>,
    collector: Option<String>,
    otlp: Option<String>,
    collector_token: Option<PathBuf>,
}

impl Machine {
    /// Reads `/etc/cofferdam/config.toml`, if there is one.
    pub fn read() -> Result<Self> {
        Self::from_file(MACHINES_FILE)
    }

    /// Reads another file of that kind, if it exists.
    pub fn from_file(file: impl AsRef<Path>) -> Result<Self> {
        let file = file.as_ref();
        let mut machine: Self = match Source::read(WHAT, file)? {
            Some(source) => source.decode(source.table()?)?,
            None => Self::default(),
        };
        machine.file = Some(file.into());
        let ceiling = machine.ceiling.iter_mut().filter(|name| !is_preset(name));
        let others = [&mut machine.audit, &mut machine.audit_key, &mut machine.collector_token];
        for path in ceiling.chain(others.into_iter().flatten()) {
            *path = locate(file.parent().unwrap_or(file), path);
        }
        machine.rules =
            machine.ceiling.as_ref().map(Rules::load).transpose()?.map(MachineCeiling::new);
        Ok(machine)
    }

    /// The file as it is now, if its ceiling is no longer this value's. A program that goes on making sandboxes
    /// asks before each.
    pub fn renewed(&self) -> Result<Option<Self>> {
        let Some(file) = &self.file else { return Ok(None) };
        let now = Self::from_file(file)?;
        let fingerprint =
            |machine: &Self| machine.rules.as_ref().map(MachineCeiling::first_fingerprint);
        Ok((fingerprint(&now) != fingerprint(self)).then_some(now))
    }

    /// Puts an apply of saved work beneath the ceiling as it is now, and into the machine's logs. The
    /// collectors that the work's sandbox had get it too.
    pub fn govern(&self, mut work: SavedWork) -> Result<SavedWork> {
        if let Some(ceiling) = &self.rules {
            work = work.ceiling(ceiling.clone());
        }
        let [plain, otlp] = collectors::LABELS.map(|label| work.label(label));
        let mut sinks = Collectors::of_user(plain, otlp).sinks()?;
        sinks.extend(self.sinks()?);
        if sinks.is_empty() {
            return Ok(work);
        }
        Ok(work.audit(sinks.into_iter().fold(FanOut::new(), FanOut::with)))
    }

    pub(super) fn sinks(&self) -> Result<Vec<Arc<dyn AuditSink>>> {
        let token = self.collector_token.as_deref().map(read_key).transpose()?;
        let mut sinks =
            Collectors { plain: self.collector.as_deref(), otlp: self.otlp.as_deref(), token }
                .sinks()?;
        if let Some(log) = &self.audit {
            sinks.push(Arc::new(cofferdam_workspace::open_log(log, self.audit_key.as_deref())?));
        }
        Ok(sinks)
    }

    /// The files that no sandbox may read.
    pub(super) fn secrets(&self) -> impl Iterator<Item = &PathBuf> {
        self.audit_key.iter().chain(&self.collector_token)
    }
}
