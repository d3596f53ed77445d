//! What the sandbox gets to work on.

use std::path::{Path, PathBuf};

use secrecy::SecretString;
use url::Url;

use crate::Snapshot;

/// The one directory that a sandbox works in.
///
/// Likely secrets in it, such as `.env` files, private keys and Terraform state, are hidden.
#[derive(Debug, Clone)]
#[must_use]
pub struct Workspace {
    source: WorkspaceSource,
    path: PathBuf,
    patterns: Vec<String>,
    pub(crate) snapshot: Option<Snapshot>,
}

/// Where a [`Workspace`] comes from.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum WorkspaceSource {
    /// Nowhere: it starts empty.
    Empty,
    /// A host directory that changes only on apply.
    CopyOnWrite(PathBuf),
    /// A host directory that cannot be written.
    ReadOnly(PathBuf),
    /// A host directory that is written directly.
    ReadWrite(PathBuf),
    /// A repository that the host fetches.
    Git(GitSource),
}

impl Workspace {
    fn new(source: WorkspaceSource) -> Self {
        Self { source, path: "/workspace".into(), patterns: Vec::new(), snapshot: None }
    }

    /// An empty directory.
    pub fn empty() -> Self {
        Self::new(WorkspaceSource::Empty)
    }

    /// A host directory that the sandbox may write freely. The original changes only on apply.
    pub fn copy_on_write(directory: impl AsRef<Path>) -> Self {
        Self::new(WorkspaceSource::CopyOnWrite(directory.as_ref().into()))
    }

    /// A host directory that the sandbox can only read.
    pub fn read_only(directory: impl AsRef<Path>) -> Self {
        Self::new(WorkspaceSource::ReadOnly(directory.as_ref().into()))
    }

    /// A host directory that the sandbox writes directly, with no way back.
    pub fn read_write(directory: impl AsRef<Path>) -> Self {
        Self::new(WorkspaceSource::ReadWrite(directory.as_ref().into()))
    }

    /// A fresh clone, given as a URL or a [`GitSource`]. The host's `git` fetches it, with the
    /// user's own configuration, and no credential enters the sandbox.
    pub fn git(source: impl Into<GitSource>) -> Self {
        Self::new(WorkspaceSource::Git(source.into()))
    }

    /// The workspace as it was at a snapshot. Changes are counted from where that sandbox started,
    /// so they include the snapshot's.
    pub fn from_snapshot(snapshot: &Snapshot) -> Self {
        Self { snapshot: Some(snapshot.clone()), ..(*snapshot.base).clone() }
    }

    /// Shows it at this absolute path instead of `/workspace`.
    pub fn at(self, path: impl AsRef<Path>) -> Self {
        Self { path: path.as_ref().into(), ..self }
    }

    /// Also hides what matches this pattern, in the syntax of `.gitignore`.
    pub fn hide(mut self, pattern: impl Into<String>) -> Self {
        self.patterns.push(pattern.into());
        self
    }

    /// Shows what matches this pattern, though it looks like a secret or an earlier pattern hid it.
    pub fn reveal(self, pattern: impl AsRef<str>) -> Self {
        self.hide(format!("!{}", pattern.as_ref()))
    }

    /// Where it comes from.
    pub fn source(&self) -> &WorkspaceSource {
        &self.source
    }

    /// Where it appears in the sandbox.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The patterns, as the lines of a `.gitignore` in which ignored means hidden.
    pub fn patterns(&self) -> &[String] {
        &self.patterns
    }
}

impl Default for Workspace {
    fn default() -> Self {
        Self::empty()
    }
}

/// A repository and a revision of it.
#[derive(Debug, Clone)]
pub struct GitSource {
    url: String,
    revision: Option<String>,
    login: Option<(SecretString, SecretString)>,
}

impl GitSource {
    /// The default branch of a repository. A login in an HTTP URL is taken out and kept secret.
    pub fn new(url: impl Into<String>) -> Self {
        let mut source = Self { url: url.into(), revision: None, login: None };
        if let Ok(mut url) = Url::parse(&source.url)
            && url.scheme().starts_with("http")
            && (url.password().is_some() || !url.username().is_empty())
        {
            let decode = |text| {
                percent_encoding::percent_decode_str(text).decode_utf8_lossy().as_ref().into()
            };
            source.login = Some((decode(url.username()), decode(url.password().unwrap_or(""))));
            // Neither can fail on an HTTP URL, which always has a host.
            url.set_password(None).and_then(|()| url.set_username("")).ok();
            source.url = url.into();
        }
        source
    }

    /// A branch, tag, commit or other ref to check out.
    #[must_use]
    pub fn with_revision(self, revision: impl Into<String>) -> Self {
        Self { revision: Some(revision.into()), ..self }
    }

    /// A user name and a password or token, for HTTP.
    #[must_use]
    pub fn with_login(
        self,
        user: impl Into<SecretString>,
        password: impl Into<SecretString>,
    ) -> Self {
        Self { login: Some((user.into(), password.into())), ..self }
    }

    /// The URL, without any login.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The revision, if one was named.
    pub fn revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    /// The user name, which some hosts use for a token, and the password.
    pub fn login(&self) -> Option<(&SecretString, &SecretString)> {
        self.login.as_ref().map(|(user, password)| (user, password))
    }
}

impl From<&str> for GitSource {
    fn from(url: &str) -> Self {
        Self::new(url)
    }
}

impl From<String> for GitSource {
    fn from(url: String) -> Self {
        Self::new(url)
    }
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    #[test]
    fn a_login_in_the_url_is_kept_out_of_the_url_and_of_debug_output() {
        let source = GitSource::new("https://me:p%40ss@git.example.test/a.git");
        assert_eq!(source.url(), "https://git.example.test/a.git");
        assert_eq!(source.login().unwrap().1.expose_secret(), "p@ss");
        assert!(!format!("{source:?}").contains("ss"));
    }
}
