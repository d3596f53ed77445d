//! The options of the Docker backend.

use std::io::{IsTerminal, Write};
use std::mem::discriminant;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use clap::{Args, ValueEnum};
use cofferdam::DockerBackend;
use cofferdam::docker::{Progress, Pull};

use crate::output::say;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum PullChoice {
    Missing,
    Always,
    Never,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Docker")]
pub(super) struct DockerOptions {
    /// When to pull the image [default: missing]
    #[arg(long, value_name = "WHEN", ignore_case = true, requires = "image")]
    pull: Option<PullChoice>,
    /// Add to the image with this script, run once, as root, with the policy's network
    #[arg(long, value_name = "SCRIPT", requires = "image")]
    set_up: Option<String>,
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
    pub(super) fn backend(&self, image: &str, is_quiet: bool) -> DockerBackend {
        let mut docker = DockerBackend::new(image).pull(match self.pull {
            None | Some(PullChoice::Missing) => Pull::Missing,
            Some(PullChoice::Always) => Pull::Always,
            Some(PullChoice::Never) => Pull::Never,
        });
        if let Some(set_up) = &self.set_up {
            docker = docker.set_up(set_up);
        }
        if let Some(runtime) = &self.runtime {
            docker = docker.runtime(runtime);
        }
        if let Some(seccomp_profile) = &self.seccomp_profile {
            docker = docker.seccomp_profile(seccomp_profile);
        }
        if let Some(apparmor_profile) = &self.apparmor_profile {
            docker = docker.apparmor_profile(apparmor_profile);
        }
        if is_quiet { docker } else { docker.on_progress(reporter()) }
    }
}

/// Shows progress. On a terminal, it rewrites one line. Elsewhere, it prints a line for each slow
/// step.
fn reporter() -> impl Fn(&Progress) {
    let last = Mutex::new(None);
    move |progress| {
        let is_new =
            last.lock().unwrap_or_else(PoisonError::into_inner).replace(discriminant(progress))
                != Some(discriminant(progress));
        if std::io::stderr().is_terminal() {
            write!(std::io::stderr(), "\r\x1b[Kcofferdam: {:.68}\r", progress.to_string()).ok();
        } else if is_new && !matches!(progress, Progress::Copying { .. }) {
            say(progress);
        }
    }
}

/// Clears what the reporter has left on a terminal.
pub(crate) fn clear_progress(backend: &str) {
    if backend == "docker" && std::io::stderr().is_terminal() {
        write!(std::io::stderr(), "\x1b[K").ok();
    }
}
