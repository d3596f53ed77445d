//! The options that say what a sandbox is made of.

mod docker;
mod kubernetes;
#[cfg_attr(not(target_os = "linux"), path = "no_local.rs")]
mod local;
mod progress;
mod vm;

use std::sync::Arc;

use clap::{Args, ValueEnum};
use cofferdam::images::{Progress, Pull};
use cofferdam::{
    AutoBackend, Backend, DockerBackend, Error, KubernetesBackend, ProcessBackend, Result,
};
use docker::DockerOptions;
pub(crate) use kubernetes::KubernetesCommand;
use kubernetes::KubernetesOptions;
pub(crate) use progress::{clear_progress, reporter};
use vm::VmOptions;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Kind {
    /// Linux namespaces, on this machine's programs or on --image
    Process,
    /// A container of --image, on Docker or Podman
    Docker,
    /// A pod of --image
    Kubernetes,
    /// A microVM whose root is --image
    Vm,
    /// process if it works here, or else docker
    Auto,
}

#[derive(Clone, Copy, ValueEnum)]
enum TierChoice {
    Namespaces,
    Landlock,
}

#[derive(Clone, Copy, ValueEnum)]
enum PullChoice {
    Missing,
    Always,
    Never,
}

#[derive(Args)]
#[command(next_help_heading = "Backend")]
pub(crate) struct Backends {
    /// What the sandbox is made of [default: process, or docker with --image]
    #[arg(long, ignore_case = true)]
    backend: Option<Kind>,
    /// The image: a name or, for process and vm, an archive or a ./directory too
    #[arg(long, value_name = "REF|ARCHIVE|DIRECTORY")]
    pub(crate) image: Option<String>,
    /// When to pull the image [default: missing]
    #[arg(long, value_name = "WHEN", ignore_case = true, requires = "image")]
    pull: Option<PullChoice>,
    /// Add to the image with this script, run once, as root, with the policy's network
    #[arg(long, value_name = "SCRIPT", requires = "image")]
    set_up: Option<String>,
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
            _ if self.image.as_ref().is_some_and(String::is_empty) => "--image is empty",
            Kind::Kubernetes if self.pull.is_some() || self.set_up.is_some() => {
                "a cluster pulls its own images, so --pull and --set-up do not apply; push an image that has it all"
            }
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
        let pull = match self.pull {
            None | Some(PullChoice::Missing) => Pull::Missing,
            Some(PullChoice::Always) => Pull::Always,
            Some(PullChoice::Never) => Pull::Never,
        };
        let report = reporter();
        let observer = move |progress: &Progress| {
            if !is_quiet {
                report(progress);
            }
        };
        Ok(match (self.kind()?, &self.image) {
            (Kind::Process, None) => Arc::new(self.process()),
            (Kind::Process, Some(image)) => {
                Arc::new(local::process_on_image(self, image, pull, observer))
            }
            (Kind::Kubernetes, _) => Arc::new(self.kubernetes.backend(image("kubernetes")?)?),
            (Kind::Vm, _) => Arc::new(local::vm(self, image("vm")?, pull, observer)),
            (Kind::Auto, None) => {
                Arc::new(AutoBackend::new(local::namespaces()).or(self.process()))
            }
            (kind @ (Kind::Docker | Kind::Auto), _) => {
                let docker = self.docker.backend(image("docker")?).pull(pull).on_progress(observer);
                let docker = self.set_up.iter().fold(docker, DockerBackend::set_up);
                if kind == Kind::Docker {
                    Arc::new(docker)
                } else {
                    Arc::new(AutoBackend::new(local::namespaces()).or(docker).or(self.process()))
                }
            }
        })
    }

    pub(crate) fn process(&self) -> ProcessBackend {
        local::process(self)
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
        Ok(Box::new(local.or(local::vm(self, "", Pull::Never, |_| {}))))
    }
}
