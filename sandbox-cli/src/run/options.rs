//! The options of `run`, `agent` and `mcp`: a sandbox's settings, and what becomes of its work.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use cofferdam::config::{Config, Machine, Mode, Plan, Purpose};
use cofferdam::storage::Store;
use cofferdam::{Approver, Error, Result};
use rustix::fs::{Access, access};

use crate::progress::reporter;

#[derive(Args)]
pub(crate) struct RunOptions {
    /// Apply the changes to the directory
    #[arg(long)]
    pub(crate) apply: bool,
    /// Save the changes as a patch for `git apply`
    #[arg(long, value_name = "FILE")]
    pub(crate) patch: Option<PathBuf>,
    /// Do not save the work, and ask nothing
    #[arg(long, conflicts_with = "apply")]
    pub(crate) discard: bool,
    /// Include the files that git ignores in --apply, --patch and the prompt's apply
    #[arg(long, help_heading = "Files")]
    pub(crate) ignored: bool,
    /// Also apply git's hooks and configuration, which then run code on the host
    #[arg(long, help_heading = "Files")]
    pub(crate) apply_git_control_files: bool,
    #[command(flatten)]
    pub(crate) config: Config,
}

impl RunOptions {
    /// Adds the user's file and the machine's to the flags. `approver` is asked unless they name another.
    pub(crate) fn plan(
        &mut self,
        purpose: Purpose,
        approver: impl Approver + 'static,
    ) -> Result<Plan> {
        self.config.workspace.get_or_insert_with(|| ".".into());
        self.config = self.config.clone().over_users_file()?;
        self.check()?;

        let mut plan = Plan::new(self.config.clone());
        plan.purpose = purpose;
        plan.machine = Machine::read()?;
        plan.approver = Some(Arc::new(approver));
        plan.discards_work = self.discard;
        plan.store = match Store::of_user() {
            // If there can be no store, there is nothing in one to conceal.
            Err(_) if self.discard => None,
            store => Some(store?),
        };
        if !self.config.quiet {
            plan.observer = Arc::new(reporter());
        }
        Ok(plan)
    }

    pub(crate) fn mode(&self) -> Mode {
        self.config.mode.unwrap_or(Mode::Cow)
    }

    /// Refuses now what could otherwise fail only after the work is done.
    fn check(&self) -> Result<()> {
        let refuse = |reason: &str| Err(Error::invalid("usage", reason));
        let config = &self.config;
        if self.mode() != Mode::Cow && (self.apply || self.patch.is_some()) {
            return refuse("--apply and --patch need --mode cow");
        }
        if self.apply && config.directory().is_none() {
            return refuse("a git URL has no directory to apply to; use --patch FILE");
        }
        let Some(patch) = &self.patch else { return Ok(()) };

        // Writing the patch must not replace a file that the run depends on.
        let others = [("audit-key", &config.audit_key), ("ceiling", &config.ceiling)];
        let others = others.into_iter().filter_map(|(flag, file)| Some((flag, file.as_ref()?)));
        let others = others.chain(config.policy.iter().map(|file| ("policy", file)));
        let existing = others.filter(|(_, file)| file.exists());
        let log = config.audit.iter().map(|file| ("audit", file));
        if let Some((flag, _)) = existing.chain(log).find(|(_, file)| is_same_file(file, patch)) {
            return refuse(&format!("--patch and --{flag} name the same file"));
        }

        let writable = if patch.is_dir() {
            Err(rustix::io::Errno::ISDIR)
        } else if patch.exists() {
            access(patch, Access::WRITE_OK)
        } else {
            access(Path::new(".").join(patch.parent().unwrap_or(patch)), Access::WRITE_OK)
        };
        writable.map_err(|error| Error::io("write the patch to", patch, error))
    }
}

/// Neither needs to exist yet.
fn is_same_file(first: &Path, second: &Path) -> bool {
    let identity = |file: &Path| file.metadata().ok().map(|found| (found.dev(), found.ino()));
    let place = |file: &Path| {
        let mut file = std::path::absolute(file).ok()?;
        // A link that leads nowhere yet is created as its target.
        if let Ok(target) = file.read_link() {
            file = file.parent()?.join(target);
        }
        Some(file.parent()?.canonicalize().ok()?.join(file.file_name()?))
    };
    match identity(first) {
        Some(found) => Some(found) == identity(second),
        None => place(first).is_some_and(|found| Some(found) == place(second)),
    }
}
