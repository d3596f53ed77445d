//! Sandboxes that have a name, and outlive the program that made them.
//!
//! Each is held by one process, its *supervisor*, and other processes are its clients. A program can be the
//! supervisor itself, with [`NamedSandbox::serve`], or have the `cofferdam` command be one.
//!
//! ```no_run
//! use cofferdam::config::Config;
//! use cofferdam::named::NamedSandbox;
//! use cofferdam::storage::Store;
//! use cofferdam::{Command, Sandbox};
//!
//! # async fn example() -> cofferdam::Result<()> {
//! let named = NamedSandbox::create(&Store::of_user()?, "dev", Config::default(), None)?;
//! named.start("cofferdam".as_ref(), std::io::stderr()).await?;
//! named.connect().await?.exec(Command::shell("make")).await?;
//! named.stop().await
//! # }
//! ```

mod agent;
mod amend;
mod first_format;
mod fork;
mod lifecycle;
mod questions;
mod record;
mod supervisor;
mod system;

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

pub use crate::remote::Amendment;
pub use agent::AgentName;
pub use record::Record;
pub use supervisor::Report;

use crate::config::Config;
use crate::remote::{Registry, RemoteSandbox};
use crate::storage::{SavedWork, Store};
use crate::{ByteSize, Error, Result};

const RECORD: &str = "sandbox.json";
/// An [`AgentName`] leaves this behind for the agent's next run. It makes a sandbox only while the agent runs.
const AGENTS_RECORD: &str = "agent.json";

const KEPT_FOR: Duration = Duration::from_secs(14 * 24 * 60 * 60);
/// The most that the copies of directories may take which no work needs.
const SPARE_BASES: ByteSize = ByteSize::gib(5);

/// A sandbox in a [`Store`], whether it runs or not.
#[derive(Debug, Clone)]
pub struct NamedSandbox {
    name: String,
    store: Store,
    registry: Registry,
    directory: PathBuf,
}

fn current_directory() -> Result<PathBuf> {
    std::env::current_dir().map_err(|error| Error::io("find", "the current directory", error))
}

fn registry_of(store: &Store) -> Result<Registry> {
    Registry::open(store.path().join("sandboxes"))
}

/// Removes what has expired in a store, and never a named sandbox's work. Describes each.
pub async fn prune(store: &Store) -> Result<Vec<String>> {
    let mut spared = Vec::new();
    for named in NamedSandbox::all(store)? {
        spared.extend(named.record()?.work);
    }
    store.work().clone().sparing(spared).prune(KEPT_FOR, SPARE_BASES).await
}

impl NamedSandbox {
    fn at(store: &Store, name: &str) -> Result<Self> {
        let registry = registry_of(store)?;
        Ok(Self {
            name: name.into(),
            store: store.clone(),
            directory: registry.directory_of(name)?,
            registry,
        })
    }

    /// Stores a new sandbox for a day's work, which does not run yet. Relative paths start from the current
    /// directory, and with no workspace it works on the repository around that. `profile` names an agent's.
    pub fn create(
        store: &Store,
        name: &str,
        config: Config,
        profile: Option<&str>,
    ) -> Result<Self> {
        Self::at(store, name)?.insert(&Self::first_record(config, profile)?)
    }

    fn first_record(config: Config, profile: Option<&str>) -> Result<Record> {
        config.check_can_be_stored()?;
        let mut config = config.for_project_around(&current_directory()?);
        // A directory that is missing is reported when the sandbox starts.
        if let Some(real) = config.directory().and_then(|directory| directory.canonicalize().ok()) {
            config.workspace = Some(real);
        }
        Record::new(config, profile)
    }

    fn check_is_free(&self) -> Result<()> {
        if !self.exists() {
            return Ok(());
        }
        let name = &self.name;
        let reason = format!(
            "a sandbox is named \"{name}\" already; use another name, or \"cofferdam rm {name}\" first"
        );
        Err(Error::invalid("name", reason))
    }

    fn insert(self, record: &Record) -> Result<Self> {
        let failed = |error| Error::io("write to", &self.directory, error);
        std::fs::create_dir_all(&self.directory).map_err(failed)?;
        // Of two processes that want one name, only the first finds it free.
        let _turn = cofferdam_leftovers::Lock::exclusive(&self.directory).map_err(failed)?;
        self.check_is_free()?;
        record.write(&self.directory.join(RECORD)).map_err(failed)?;
        Ok(self)
    }

    /// The sandbox of this name.
    pub fn open(store: &Store, name: &str) -> Result<Self> {
        let named = Self::at(store, name)?;
        if !named.exists() {
            let reason = format!(
                "no sandbox is named \"{name}\"; \"cofferdam ls\" lists them, and \"cofferdam create {name}\" makes it"
            );
            return Err(Error::invalid("name", reason));
        }
        Ok(named)
    }

    /// The sandbox of this name, if there is one. Any word may be tried, such as an id of saved work.
    pub fn find(store: &Store, word: &str) -> Result<Option<Self>> {
        Ok(Self::all(store)?.into_iter().find(|named| named.name == word))
    }

    /// The sandbox that this work belongs to, if it belongs to one.
    pub fn owning(store: &Store, work: &SavedWork) -> Result<Option<Self>> {
        let is_owner = |named: &Self| {
            named.record().is_ok_and(|record| record.work.iter().any(|id| id == work.id()))
        };
        Ok(Self::all(store)?.into_iter().find(is_owner))
    }

    /// Every sandbox in the store, sorted by name.
    pub fn all(store: &Store) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for name in registry_of(store)?.names()? {
            all.push(Self::at(store, &name)?);
        }
        all.retain(Self::exists);
        Ok(all)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether a supervisor holds it.
    pub fn is_running(&self) -> bool {
        self.registry.is_served(&self.name)
    }

    /// What is stored of it.
    pub fn record(&self) -> Result<Record> {
        Record::read(&self.record_file())
            .map_err(|error| Error::io("read", self.record_file(), error))
    }

    /// The file that holds what its supervisor has said since the last [`start`](Self::start).
    pub fn log_file(&self) -> PathBuf {
        self.directory.join("supervisor.log")
    }

    /// Connects to it. If it does not run, the error's `io_kind` is `NotFound`.
    pub async fn connect(&self) -> Result<RemoteSandbox> {
        self.registry.connect(&self.name).await.map_err(|error| {
            if error.io_kind() != Some(ErrorKind::NotFound) {
                return error;
            }
            let cause = format!(
                "it is stopped; \"cofferdam start {}\" starts it again, with its work",
                self.name
            );
            Error::io(
                "reach the sandbox",
                &self.name,
                std::io::Error::new(ErrorKind::NotFound, cause),
            )
        })
    }

    /// Its work, unless it has none.
    pub async fn work(&self) -> Result<Option<SavedWork>> {
        for id in self.record()?.work {
            if let Some(work) = self.store.work().find(id).await? {
                return Ok(Some(work));
            }
        }
        Ok(None)
    }

    /// Changes its settings, from its next start on.
    pub fn configure(&self, change: impl FnOnce(&mut Config)) -> Result<()> {
        let mut record = self.record()?;
        change(&mut record.config);
        record.config.check_can_be_stored()?;
        self.write(&record)
    }

    fn record_file(&self) -> PathBuf {
        let own = self.directory.join(RECORD);
        if own.exists() { own } else { self.directory.join(AGENTS_RECORD) }
    }

    fn exists(&self) -> bool {
        let has = |file| self.directory.join(file).exists();
        has(RECORD) || (has(AGENTS_RECORD) && self.is_running())
    }

    fn write(&self, record: &Record) -> Result<()> {
        record
            .write(&self.record_file())
            .map_err(|error| Error::io("write to", &self.directory, error))
    }
}
