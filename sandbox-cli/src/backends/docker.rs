//! The options of the Docker backend.

use std::path::PathBuf;

use clap::Args;
use cofferdam::DockerBackend;

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Docker")]
pub(super) struct DockerOptions {
    /// One of the engine's runtimes, such as runsc
    #[arg(long, value_name = "NAME", requires = "image")]
    runtime: Option<String>,
    /// A seccomp profile in place of the engine's
    #[arg(long, value_name = "FILE", requires = "image")]
    seccomp_profile: Option<PathBuf>,
    /// An AppArmor profile in place of the engine's
    #[arg(long, value_name = "NAME", requires = "image")]
    apparmor_profile: Option<String>,
}

impl DockerOptions {
    pub(super) fn backend(&self, image: &str) -> DockerBackend {
        let mut docker = DockerBackend::new(image).defer_removal(true);
        if let Some(runtime) = &self.runtime {
            docker = docker.runtime(runtime);
        }
        if let Some(seccomp_profile) = &self.seccomp_profile {
            docker = docker.seccomp_profile(seccomp_profile);
        }
        if let Some(apparmor_profile) = &self.apparmor_profile {
            docker = docker.apparmor_profile(apparmor_profile);
        }
        docker
    }
}
