//! From Python's keyword arguments to a builder.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::ValueEnum;
use cofferdam::config::{BackendKind, Config, Machine, Mode, Plan, TierKind, Time, Variable};
use cofferdam::storage::Store;
use cofferdam::{Error, GitSource, Result, Rules, SandboxBuilder, Workspace};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::callbacks::Inbox;
use crate::errors::raise;
use crate::sandbox::Snapshot;

/// The rules that decide what a sandbox may do.
#[pyclass(frozen, module = "cofferdam")]
pub(crate) struct Policy(Rules);

#[pymethods]
impl Policy {
    /// One of the built-in policies, such as "coding".
    #[staticmethod]
    fn preset(name: &str) -> PyResult<Self> {
        Rules::preset(name).map(Self).map_err(raise)
    }

    /// Reads a policy file.
    #[staticmethod]
    fn from_file(path: PathBuf) -> PyResult<Self> {
        Rules::from_file(path).map(Self).map_err(raise)
    }

    /// Parses the text of a policy file.
    #[staticmethod]
    fn from_toml(text: &str) -> PyResult<Self> {
        Rules::from_toml(text).map(Self).map_err(raise)
    }

    fn __add__(&self, other: &Self) -> PyResult<Self> {
        Rules::builder().extend(&self.0).extend(&other.0).build().map(Self).map_err(raise)
    }
}

impl Policy {
    pub(crate) fn rules(&self) -> Rules {
        self.0.clone()
    }
}

/// `cofferdam._options` gives every key a value.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Options<'py> {
    workspace: Option<PathBuf>,
    snapshot: Option<Bound<'py, Snapshot>>,
    git: Option<String>,
    revision: Option<String>,
    mode: String,
    at: Option<PathBuf>,
    hide: Vec<String>,
    copy_limit: Option<String>,
    step_budget: Option<String>,
    policy: Option<Bound<'py, Policy>>,
    ceiling: Option<Bound<'py, Policy>>,
    allow: Vec<String>,
    root: bool,
    backend: Option<String>,
    image: Option<String>,
    set_up: Option<String>,
    namespace: Option<String>,
    guest_image: Option<String>,
    cpus: Option<f64>,
    memory: Option<String>,
    disk: Option<String>,
    processes: Option<u32>,
    lifetime: Option<f64>,
    command_timeout: Option<f64>,
    idle_timeout: Option<f64>,
    env: BTreeMap<String, OsString>,
    readable: Vec<PathBuf>,
    agent: Option<String>,
    task: Option<String>,
    approver: Option<Bound<'py, Inbox>>,
    approval_timeout: Option<f64>,
    audit_file: Option<PathBuf>,
    audit: Option<Bound<'py, Inbox>>,
    store: Option<PathBuf>,
    save_work: bool,
    git_settings: bool,
    waive: Vec<String>,
}

pub(crate) fn seconds(what: &'static str, value: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(value)
        .map_err(|_| Error::invalid(what, format!("{value} is no number of seconds")))
}

impl Options<'_> {
    pub(crate) fn builder(&self, machine: Machine) -> PyResult<SandboxBuilder> {
        let mut plan = Plan::new(self.config().map_err(raise)?);
        plan.machine = machine;
        plan.start = self.start()?;
        plan.rules.extend(self.policy.iter().map(|policy| policy.get().rules()));
        plan.ceiling = self.ceiling.as_ref().map(|ceiling| ceiling.get().rules());
        let callback =
            |inbox: &Option<Bound<'_, Inbox>>| inbox.as_ref()?.get().callback().map(Arc::new);
        plan.approver = callback(&self.approver).map(|approver| approver as _);
        plan.sink = callback(&self.audit).map(|sink| sink as _);
        plan.discards_work = !self.save_work;
        plan.store = match self.store.as_ref().map_or_else(Store::of_user, Store::open) {
            // If there can be no store, there is nothing in one to conceal.
            Err(_) if !self.save_work => None,
            store => Some(store.map_err(raise)?),
        };
        Ok(plan.builder().map_err(raise)?.git_settings(self.git_settings))
    }

    /// The workspace, if it is no directory.
    fn start(&self) -> PyResult<Option<Workspace>> {
        let Some(url) = &self.git else {
            let Some(snapshot) = &self.snapshot else { return Ok(None) };
            return Ok(Some(Workspace::from_snapshot(snapshot.get().0.get()?)));
        };
        if self.workspace.is_some() || self.snapshot.is_some() {
            return Err(PyValueError::new_err("give workspace or git, not both"));
        }
        Ok(Some(Workspace::git(match &self.revision {
            Some(revision) => GitSource::new(url).with_revision(revision),
            None => GitSource::new(url),
        })))
    }

    fn config(&self) -> Result<Config> {
        let size = |text: &Option<String>| text.as_deref().map(str::parse).transpose();
        let time = |what, value: Option<f64>| {
            value.map(|value| seconds(what, value).map(Some).map(Time)).transpose()
        };
        let variable = |(name, value): (&String, &OsString)| Variable {
            name: name.clone(),
            value: Some(value.clone()),
        };

        let mut config = Config::default();
        config.workspace = self.workspace.clone();
        config.mode = Some(
            Mode::from_str(&self.mode, false)
                .map_err(|_| Error::invalid("mode", "it must be cow, ro or rw"))?,
        );
        config.at = self.at.clone();
        config.hide = self.hide.clone();
        config.copy_limit = size(&self.copy_limit)?;
        config.step_budget = size(&self.step_budget)?;
        config.read = self.readable.clone();
        config.env = self.env.iter().map(variable).collect();
        config.agent = self.agent.clone();
        config.task = self.task.clone();
        config.audit = self.audit_file.clone();
        config.approval_timeout = time("approval_timeout", self.approval_timeout)?;
        config.waive = self.waive.iter().map(|name| name.parse()).collect::<Result<_>>()?;

        let unknown =
            |_| Error::invalid("backend", "it must be process, landlock, docker, kubernetes or vm");
        match self.backend.as_deref() {
            Some("landlock") => config.tier = Some(TierKind::Landlock),
            Some(name) => {
                config.backend = Some(BackendKind::from_str(name, false).map_err(unknown)?)
            }
            None => {}
        }
        config.allow = self.allow.clone();
        config.root = self.root;
        config.image = self.image.clone();
        config.set_up = self.set_up.clone();
        config.namespace = self.namespace.clone();
        config.guest_image = self.guest_image.clone();

        config.cpus = self.cpus;
        config.memory = size(&self.memory)?;
        config.disk = size(&self.disk)?;
        config.processes = self.processes;
        config.timeout = time("command_timeout", self.command_timeout)?;
        config.idle_timeout = time("idle_timeout", self.idle_timeout)?;
        config.lifetime = match self.lifetime {
            Some(f64::INFINITY) => Some(Time(None)),
            lifetime => time("lifetime", lifetime)?,
        };
        Ok(config)
    }
}
