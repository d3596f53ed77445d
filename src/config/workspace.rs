//! What the settings say about the workspace.

use std::path::Path;

use super::{Config, Mode, repository_around, usage};
use crate::{Error, GitSource, Result, Workspace};

/// The value of `at` that stands for the workspace's path on the host.
const HOST_PATH: &str = "host";

impl Config {
    /// The host directory to work on. A git URL and an empty workspace have none.
    pub fn directory(&self) -> Option<&Path> {
        if self.repository().is_some() {
            return None;
        }
        self.workspace.as_deref()
    }

    /// The repository, if the workspace is a URL and not a directory.
    pub(super) fn repository(&self) -> Option<GitSource> {
        let named = self.workspace.as_deref()?;
        let text = named.to_str()?;
        let is_scp_like =
            text.split_once(':').is_some_and(|(host, _)| host.contains('@') && !host.contains('/'));
        if !(text.contains("://") || is_scp_like) || named.exists() {
            return None;
        }
        Some(match text.rsplit_once('#') {
            Some((url, revision)) => GitSource::new(url).with_revision(revision),
            None => GitSource::new(text),
        })
    }

    /// Unless a workspace is named, works on the whole repository around this absolute path, and starts
    /// commands there.
    #[must_use]
    pub fn for_project_around(mut self, directory: &Path) -> Self {
        if self.workspace.is_none() {
            let top = repository_around(directory).unwrap_or(directory);
            if self.workdir.is_none() && top != directory {
                self.workdir = directory.strip_prefix(top).ok().map(Into::into);
            }
            self.workspace = Some(top.into());
        }
        self
    }

    /// `start` takes the place of the directory.
    pub(super) fn build_workspace(&self, start: Option<Workspace>) -> Result<Workspace> {
        let mode = self.mode.unwrap_or(Mode::Cow);
        let mut workspace = match (start, self.repository(), self.directory(), mode) {
            (Some(start), _, _, Mode::Cow) => start,
            (None, Some(repository), _, Mode::Cow) => Workspace::git(repository),
            (None, _, Some(directory), Mode::Cow) => Workspace::copy_on_write(directory),
            (None, _, Some(directory), Mode::Ro) => Workspace::read_only(directory),
            (None, _, Some(directory), Mode::Rw) => Workspace::read_write(directory),
            (None, None, None, Mode::Cow) => Workspace::empty(),
            (_, Some(_), ..) => {
                return Err(usage("a git URL is always cloned afresh, so --mode does not apply"));
            }
            _ => return Err(usage("the modes ro and rw need a directory as the workspace")),
        };
        if let Some(at) = &self.at {
            workspace = if at == Path::new(HOST_PATH) {
                workspace.at(self.host_path()?)
            } else {
                workspace.at(at)
            };
        }
        if let Some(limit) = self.copy_limit {
            workspace = workspace.copy_limit(limit);
        }
        for pattern in &self.hide {
            workspace = workspace.hide(pattern);
        }
        for pattern in &self.reveal {
            workspace = workspace.reveal(pattern);
        }
        Ok(workspace)
    }

    fn host_path(&self) -> Result<std::path::PathBuf> {
        let none = || usage("the workspace has no path on the host; write --at PATH");
        let directory = self.directory().ok_or_else(none)?;
        directory.canonicalize().map_err(|error| Error::io("find", directory, error))
    }

    /// Refuses a setting that holds a secret itself, and not just where to find it.
    pub(crate) fn check_can_be_stored(&self) -> Result<()> {
        let refuse = |problem: &str| {
            Err(usage(format!("a named sandbox stores its options, and {problem}")))
        };
        if self.repository().is_some_and(|repository| repository.login().is_some()) {
            return refuse("--workspace holds a login; leave that to git's credential helper");
        }
        match self.env.iter().find(|variable| variable.value.is_some() && variable.looks_secret()) {
            Some(super::Variable { name, .. }) => refuse(&format!(
                "-e {name}=... looks like a secret; export it and write -e {name}, or use --credential"
            )),
            None => Ok(()),
        }
    }
}
