//! From Python's keyword arguments to a builder.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cofferdam::{
    Backend, ByteSize, DockerBackend, Error, GitSource, JsonlSink, KubernetesBackend, Limits,
    ProcessBackend, Result, Rules, SandboxBuilder, Tier, VmBackend, Workspace,
};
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
    policy: Option<Bound<'py, Policy>>,
    ceiling: Option<Bound<'py, Policy>>,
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
    env: BTreeMap<OsString, OsString>,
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
    pub(crate) fn builder(&self) -> PyResult<SandboxBuilder> {
        let builder = SandboxBuilder::new(self.backend().map_err(raise)?);
        let mut builder = builder.workspace(self.workspace()?).git_settings(self.git_settings);
        for (name, value) in &self.env {
            builder = builder.env(name, value);
        }
        builder = self.readable.iter().fold(builder, SandboxBuilder::readable);
        builder = self.agent.iter().fold(builder, SandboxBuilder::agent);
        builder = self.task.iter().fold(builder, SandboxBuilder::task);
        builder = match &self.store {
            Some(store) if self.save_work => builder.save_work_in(store),
            Some(store) => builder.conceal_work_in(store),
            None => builder,
        };
        self.govern(builder).map_err(raise)
    }

    fn govern(&self, builder: SandboxBuilder) -> Result<SandboxBuilder> {
        let mut builder = builder.limits(self.limits()?);
        if let Some(policy) = &self.policy {
            builder = builder.policy(policy.get().rules());
        }
        if let Some(ceiling) = &self.ceiling {
            builder = builder.ceiling(ceiling.get().rules());
        }
        if let Some(approver) = self.approver.as_ref().and_then(|inbox| inbox.get().callback()) {
            builder = builder.approver(approver);
        }
        if let Some(timeout) = self.approval_timeout {
            builder = builder.approval_timeout(seconds("approval_timeout", timeout)?);
        }
        if let Some(sink) = self.audit.as_ref().and_then(|inbox| inbox.get().callback()) {
            builder = builder.audit(sink);
        }
        if let Some(file) = &self.audit_file {
            builder = builder.audit(JsonlSink::open(file)?);
        }
        for name in &self.waive {
            builder = builder.waive(name.parse()?);
        }
        Ok(builder)
    }

    fn workspace(&self) -> PyResult<Workspace> {
        let workspace = match (&self.workspace, &self.snapshot, &self.git, self.mode.as_str()) {
            (None, None, None, "cow") => Workspace::empty(),
            (Some(directory), None, None, "cow") => Workspace::copy_on_write(directory),
            (Some(directory), None, None, "ro") => Workspace::read_only(directory),
            (Some(directory), None, None, "rw") => Workspace::read_write(directory),
            (None, Some(snapshot), None, "cow") => {
                Workspace::from_snapshot(snapshot.get().0.get()?)
            }
            (None, None, Some(url), "cow") => {
                let source = GitSource::new(url);
                Workspace::git(self.revision.iter().fold(source, GitSource::with_revision))
            }
            (_, _, _, "cow") => {
                return Err(PyValueError::new_err("give workspace or git, not both"));
            }
            _ => {
                let rule =
                    r#"mode must be "cow" or, with a directory as the workspace, "ro" or "rw""#;
                return Err(PyValueError::new_err(rule));
            }
        };
        let workspace = self.at.iter().fold(workspace, Workspace::at);
        Ok(self.hide.iter().fold(workspace, Workspace::hide))
    }

    fn backend(&self) -> Result<Arc<dyn Backend>> {
        let invalid = |reason: &str| Error::invalid("backend", reason);
        let image = || self.image.as_deref().ok_or_else(|| invalid("it needs an image"));
        let name = self.backend.as_deref().unwrap_or("process");
        if self.set_up.is_some() && (self.image.is_none() || name == "kubernetes") {
            return Err(invalid("set_up needs an image, and does not work on Kubernetes"));
        }
        if (self.namespace.is_some() || self.guest_image.is_some()) && name != "kubernetes" {
            return Err(invalid("namespace and guest_image are for Kubernetes"));
        }
        let set_up = self.set_up.iter();
        Ok(match name {
            "process" | "landlock" => {
                let tier = if name == "landlock" { Tier::Landlock } else { Tier::BestAvailable };
                let backend = ProcessBackend::new().tier(tier);
                let backend = self.image.iter().fold(backend, ProcessBackend::image);
                Arc::new(set_up.fold(backend, ProcessBackend::set_up))
            }
            "docker" => Arc::new(set_up.fold(DockerBackend::new(image()?), DockerBackend::set_up)),
            "vm" => Arc::new(set_up.fold(VmBackend::new(image()?), VmBackend::set_up)),
            "kubernetes" => {
                let backend = KubernetesBackend::new(image()?);
                let backend = self.namespace.iter().fold(backend, KubernetesBackend::namespace);
                Arc::new(self.guest_image.iter().fold(backend, KubernetesBackend::guest_image))
            }
            _ => return Err(invalid("it must be process, landlock, docker, kubernetes or vm")),
        })
    }

    fn limits(&self) -> Result<Limits> {
        let mut limits = self.cpus.into_iter().fold(Limits::new(), Limits::with_cpus);
        limits = self.processes.into_iter().fold(limits, Limits::with_processes);
        if let Some(size) = &self.memory {
            limits = limits.with_memory(size.parse::<ByteSize>()?);
        }
        if let Some(size) = &self.disk {
            limits = limits.with_disk(size.parse::<ByteSize>()?);
        }
        if let Some(timeout) = self.command_timeout {
            limits = limits.with_command_timeout(seconds("command_timeout", timeout)?);
        }
        if let Some(timeout) = self.idle_timeout {
            limits = limits.with_idle_timeout(seconds("idle_timeout", timeout)?);
        }
        Ok(match self.lifetime {
            Some(f64::INFINITY) => limits.without_lifetime(),
            Some(lifetime) => limits.with_lifetime(seconds("lifetime", lifetime)?),
            None => limits,
        })
    }
}
