//! The options that `run` and `mcp` share.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, ValueEnum};
use cofferdam::{
    ByteSize, Error, GitSource, Limits, Restriction, Result, SandboxBuilder, Workspace,
    parse_duration,
};

use crate::backends::Backends;
use crate::governance::Governance;

/// Variables with these in their names are kept out of the audit log.
const SECRET_NAMES: [&str; 5] = ["TOKEN", "SECRET", "PASS", "KEY", "CREDENTIAL"];

/// How long the sandbox outlives the command's time-out, which does not run while a person is asked.
const TIME_FOR_APPROVALS: Duration = Duration::from_secs(30 * 60);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Mode {
    /// Copy-on-write: the directory changes only on apply
    Cow,
    /// Read-only
    Ro,
    /// Read-write: changes land directly
    Rw,
}

#[derive(Args)]
pub(crate) struct RunOptions {
    /// The directory to work on, or a repository to clone, with an optional #REVISION
    #[arg(long, value_name = "DIR|GIT-URL", default_value = ".")]
    pub(crate) workspace: PathBuf,
    /// How the directory is shown
    #[arg(long, default_value = "cow", ignore_case = true)]
    pub(crate) mode: Mode,
    /// Also hide this in the workspace (.gitignore syntax)
    #[arg(long, value_name = "PATTERN")]
    hide: Vec<String>,
    /// Show this, though it looks like a secret
    #[arg(long, value_name = "PATTERN")]
    reveal: Vec<String>,
    /// Also show this host path, read-only
    #[arg(long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Set a variable
    #[arg(short, long, value_name = "KEY=VALUE")]
    env: Vec<OsString>,

    #[command(flatten)]
    pub(crate) governance: Governance,

    /// Processor time [default: 2]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    cpus: Option<f64>,
    /// Memory, such as 512MiB [default: 4GiB]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// How much may be written [default: 10GiB]
    #[arg(long, value_name = "SIZE")]
    disk: Option<ByteSize>,
    /// Live processes [default: 100]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    processes: Option<u32>,
    /// When to stop the program, such as 90s [default: 15m, but none for mcp]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(crate) timeout: Option<Duration>,
    /// Run even if this restriction cannot be enforced
    #[arg(long, value_name = "RESTRICTION")]
    waive: Vec<Restriction>,
    /// Do not run if this restriction is only monitored
    #[arg(long, value_name = "RESTRICTION")]
    require_kernel: Vec<Restriction>,

    /// Save the changes as a patch for `git apply`
    #[arg(long, value_name = "FILE")]
    pub(crate) patch: Option<PathBuf>,
    /// Apply the changes to the directory
    #[arg(long)]
    pub(crate) apply: bool,
    /// Leave the files that git ignores out of --apply, --patch and the prompt's apply
    #[arg(long)]
    pub(crate) exclude_ignored: bool,
    /// Do not save the work, and ask nothing
    #[arg(long, conflicts_with = "apply")]
    pub(crate) discard: bool,
    /// Also apply git's hooks and configuration, which then run code on the host
    #[arg(long)]
    pub(crate) apply_git_control_files: bool,
    /// Print only errors and warnings of our own, and ask nothing
    #[arg(short, long)]
    pub(crate) quiet: bool,

    #[command(flatten)]
    backends: Backends,
}

impl RunOptions {
    /// The repository, if the workspace is a URL and not a directory.
    pub(crate) fn repository(&self) -> Option<GitSource> {
        let text = self.workspace.to_str().filter(|_| !self.workspace.exists())?;
        let is_scp_like =
            text.split_once(':').is_some_and(|(host, _)| host.contains('@') && !host.contains('/'));
        (text.contains("://") || is_scp_like).then(|| match text.rsplit_once('#') {
            Some((url, revision)) => GitSource::new(url).with_revision(revision),
            None => GitSource::new(text),
        })
    }

    /// Whether `-e` sets this variable.
    pub(crate) fn sets(&self, name: &str) -> bool {
        self.env.iter().any(|pair| pair.as_bytes().starts_with(format!("{name}=").as_bytes()))
    }

    /// Sets up a builder with all but the approver and the limits, and returns it with the policy's
    /// limits.
    pub(crate) fn builder(&self) -> Result<(SandboxBuilder, Limits)> {
        self.check()?;
        let mut builder = SandboxBuilder::new(self.backends.choose(self.quiet)?);
        for pair in &self.env {
            let mut halves = pair.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let Some((name, value)) = halves.next().zip(halves.next()) else {
                return Err(Error::invalid(
                    "variable",
                    format!("{pair:?} has no value; write -e KEY=VALUE"),
                ));
            };
            builder = builder.env(name, value);
            if SECRET_NAMES.iter().any(|part| name.to_string_lossy().to_uppercase().contains(part))
            {
                builder = builder.redact(value.to_string_lossy().as_ref());
            }
        }
        for readable in &self.read {
            builder = builder.readable(readable);
        }
        for waive in self.waive.iter().copied() {
            builder = builder.waive(waive);
        }
        for require_kernel in self.require_kernel.iter().copied() {
            builder = builder.require_kernel(require_kernel);
        }
        let (builder, of_policy) =
            self.governance.apply(builder, &self.workspace, self.mode == Mode::Rw)?;
        Ok((builder.workspace(self.workspace()), of_policy))
    }

    /// Refuses now what could otherwise fail only after the work is done.
    fn check(&self) -> Result<()> {
        let refuse = |reason: &str| Err(Error::invalid("usage", reason));
        let is_repository = self.repository().is_some();
        if self.mode != Mode::Cow && is_repository {
            return refuse("a git URL is always cloned afresh, so --mode does not apply");
        } else if self.mode != Mode::Cow && (self.apply || self.patch.is_some()) {
            return refuse("--apply and --patch need --mode cow");
        } else if self.apply && is_repository {
            return refuse("a git URL has no directory to apply to; use --patch FILE");
        }
        let Some(patch) = &self.patch else { return Ok(()) };
        self.governance.check_apart_from(patch)?;
        let directory = patch
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty())
            .unwrap_or(Path::new("."));
        let writable = rustix::fs::access(
            if patch.exists() { patch } else { directory },
            rustix::fs::Access::WRITE_OK,
        );
        let writable = if patch.is_dir() { Err(rustix::io::Errno::ISDIR) } else { writable };
        writable.map_err(|error| Error::io("write the patch to", patch, error))
    }

    fn workspace(&self) -> Workspace {
        let workspace = match (self.repository(), self.mode) {
            (Some(repository), _) => Workspace::git(repository),
            (None, Mode::Cow) => Workspace::copy_on_write(&self.workspace),
            (None, Mode::Ro) => Workspace::read_only(&self.workspace),
            (None, Mode::Rw) => Workspace::read_write(&self.workspace),
        };
        self.reveal
            .iter()
            .fold(self.hide.iter().fold(workspace, Workspace::hide), Workspace::reveal)
    }

    /// The limits for one program.
    pub(crate) fn limits(&self, of_policy: Limits) -> Limits {
        let timeout = self.timeout.or(of_policy.command_timeout()).unwrap_or(of_policy.lifetime());
        let limits = self.resources(of_policy).with_command_timeout(timeout);
        limits.with_lifetime(timeout.saturating_add(TIME_FOR_APPROVALS))
    }

    /// Overrules the limits that are not on time.
    pub(crate) fn resources(&self, mut limits: Limits) -> Limits {
        if let Some(cpus) = self.cpus {
            limits = limits.with_cpus(cpus);
        }
        if let Some(memory) = self.memory {
            limits = limits.with_memory(memory);
        }
        if let Some(disk) = self.disk {
            limits = limits.with_disk(disk);
        }
        self.processes.into_iter().fold(limits, Limits::with_processes)
    }
}
