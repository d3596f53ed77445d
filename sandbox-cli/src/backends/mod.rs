//! The options that say what a sandbox is made of.

mod docker;
mod kubernetes;
mod vm;

use std::sync::Arc;

use clap::{Args, ValueEnum};
use cofferdam::{
    AutoBackend, Backend, DockerBackend, Error, KubernetesBackend, ProcessBackend, Result, Tier,
};
use docker::DockerOptions;
pub(crate) use docker::clear_progress;
pub(crate) use kubernetes::KubernetesCommand;
use kubernetes::KubernetesOptions;
use vm::VmOptions;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Kind {
    /// Linux namespaces
    Process,
    /// A container of --image, on Docker or Podman
    Docker,
    /// A pod of --image
    Kubernetes,
    /// A microVM whose root is --image: a directory, or an image's archive
    Vm,
    /// process if it works here, or else docker
    Auto,
}

#[derive(Clone, Copy, ValueEnum)]
enum TierChoice {
    Namespaces,
    Landlock,
}

#[derive(Args)]
#[command(next_help_heading = "Backend")]
pub(crate) struct Backends {
    /// What the sandbox is made of [default: process, or docker with --image]
    #[arg(long, ignore_case = true)]
    backend: Option<Kind>,
    /// The image of the container, pod or machine
    #[arg(long, value_name = "REF")]
    pub(crate) image: Option<String>,
    /// What the process backend builds its isolation of [default: namespaces, or else landlock]
    #[arg(long, ignore_case = true)]
    tier: Option<TierChoice>,
    #[command(flatten)]
    docker: DockerOptions,
    #[command(flatten)]
    kubernetes: KubernetesOptions,
    #[command(flatten)]
    vm: VmOptions,
}

impl Backends {
    /// An option of another backend must not be passed over in silence.
    pub(crate) fn kind(&self) -> Result<Kind> {
        let kind =
            self.backend.unwrap_or(if self.image.is_some() { Kind::Docker } else { Kind::Process });
        let problem = match kind {
            Kind::Process if self.image.is_some() => "the process backend has no image",
            _ if self.docker != Default::default()
                && !matches!(kind, Kind::Docker | Kind::Auto) =>
            {
                "an option for Docker needs --backend docker"
            }
            _ if self.kubernetes != Default::default() && kind != Kind::Kubernetes => {
                "an option for Kubernetes needs --backend kubernetes"
            }
            _ if self.tier.is_some() && kind != Kind::Process => "--tier needs --backend process",
            _ if self.vm != Default::default() && kind != Kind::Vm => {
                "an option for a virtual machine needs --backend vm"
            }
            _ => return Ok(kind),
        };
        Err(Error::invalid("usage", problem))
    }

    pub(crate) fn choose(&self, is_quiet: bool) -> Result<Arc<dyn Backend>> {
        let image = |name| {
            self.image
                .as_deref()
                .ok_or_else(|| Error::invalid("usage", format!("--backend {name} needs --image")))
        };
        Ok(match self.kind()? {
            Kind::Process => Arc::new(self.process()),
            Kind::Docker => Arc::new(self.docker.backend(image("docker")?, is_quiet)),
            Kind::Kubernetes => Arc::new(self.kubernetes.backend(image("kubernetes")?)?),
            Kind::Vm => Arc::new(self.vm.backend(image("vm")?)),
            Kind::Auto => {
                let docker = self.image.iter().map(|image| self.docker.backend(image, is_quiet));
                let strong = docker.fold(AutoBackend::new(ProcessBackend::new()), AutoBackend::or);
                Arc::new(strong.or(self.process()))
            }
        })
    }

    pub(crate) fn process(&self) -> ProcessBackend {
        ProcessBackend::new().tier(match self.tier {
            None => Tier::BestAvailable,
            Some(TierChoice::Namespaces) => Tier::Namespaces,
            Some(TierChoice::Landlock) => Tier::Landlock,
        })
    }

    pub(crate) fn cluster(&self) -> Result<KubernetesBackend> {
        self.kubernetes.backend("")
    }

    /// The backends to clear up after. A cluster is reached only if it is asked for, and an engine that
    /// cannot be reached has nothing of ours.
    pub(crate) fn for_garbage(&self) -> Result<Box<dyn Backend>> {
        if self.kind()? == Kind::Kubernetes {
            return Ok(Box::new(self.cluster()?));
        }
        let local = AutoBackend::new(ProcessBackend::new()).or(DockerBackend::new(""));
        Ok(Box::new(local.or(self.vm.backend(""))))
    }
}
