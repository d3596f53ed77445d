//! What the sandbox gets to work on.

use std::path::{Component, Path, PathBuf};

use secrecy::SecretString;
use url::Url;

use crate::{ByteSize, Error, Result, Snapshot};

/// The path that always leads to the workspace, unless the caller has chosen another.
pub const WORKSPACE: &str = "/workspace";
/// The path that always leads to the home.
pub const HOME: &str = "/home/sandbox";

const USUAL_COPY_LIMIT: ByteSize = ByteSize::gib(5);

/// The one directory that a sandbox works in.
///
/// Likely secrets in it, such as `.env` files, private keys and Terraform state, are hidden.
#[derive(Debug, Clone)]
#[must_use]
pub struct Workspace {
    source: WorkspaceSource,
    chosen_path: Option<PathBuf>,
    /// Where the backend has put it.
    placed_at: Option<PathBuf>,
    patterns: Vec<String>,
    copy_limit: ByteSize,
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

impl WorkspaceSource {
    /// The host directory, if it is one.
    pub fn directory(&self) -> Option<&Path> {
        match self {
            Self::CopyOnWrite(path) | Self::ReadOnly(path) | Self::ReadWrite(path) => Some(path),
            Self::Empty | Self::Git(_) => None,
        }
    }
}

impl Workspace {
    fn new(source: WorkspaceSource) -> Self {
        Self {
            source,
            chosen_path: None,
            placed_at: None,
            patterns: Vec::new(),
            copy_limit: USUAL_COPY_LIMIT,
            snapshot: None,
        }
    }

    /// An empty directory.
    pub fn empty() -> Self {
        Self::new(WorkspaceSource::Empty)
    }

    /// A host directory as it is when the sandbox starts, which the sandbox may write freely. The
    /// original changes only on apply, and what the user does there comes in only with a sync.
    pub fn copy_on_write(directory: impl AsRef<Path>) -> Self {
        Self::new(WorkspaceSource::CopyOnWrite(directory.as_ref().into()))
    }

    /// A host directory as it is when the sandbox starts, which the sandbox can only read.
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

    /// Shows it only at this absolute path. By default it has the path that it has on the host, where the
    /// backend can give it that, and `/workspace` leads to it.
    pub fn at(self, path: impl AsRef<Path>) -> Self {
        Self { chosen_path: Some(path.as_ref().into()), placed_at: None, ..self }
    }

    /// Shows it where the caller has asked for another workspace to be. This is for backends.
    pub fn in_place_of(self, other: &Self) -> Self {
        Self { chosen_path: other.chosen_path.clone(), placed_at: None, ..self }
    }

    pub(crate) fn has_chosen_path(&self) -> bool {
        self.chosen_path.is_some()
    }

    pub(crate) fn place_at(&mut self, path: &Path) {
        self.placed_at = Some(path.into());
    }

    /// The same workspace, if its path is one that it can have.
    pub(crate) fn checked(mut self) -> Result<Self> {
        let Some(chosen) = &mut self.chosen_path else { return Ok(self) };
        let normal = normalize(Path::new(""), chosen)?;
        if !normal.has_root() || normal.parent().is_none() {
            let reason = format!("\"{}\" is not an absolute path beneath /", chosen.display());
            return Err(Error::invalid("workspace path", reason));
        }
        *chosen = normal;
        Ok(self)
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

    /// Sets the most that is copied to freeze the directory, in place of 5 GiB. Past it, creation fails
    /// with [`Error::TooLargeToCopy`](crate::Error::TooLargeToCopy). What an earlier sandbox has copied
    /// already does not count.
    pub fn copy_limit(self, copy_limit: ByteSize) -> Self {
        Self { copy_limit, ..self }
    }

    /// The [`copy_limit`](Self::copy_limit). This is for backends.
    pub fn most_copied(&self) -> ByteSize {
        self.copy_limit
    }

    /// The snapshot that it starts from. This is for backends.
    pub fn snapshot(&self) -> Option<&Snapshot> {
        self.snapshot.as_ref()
    }

    /// Where it comes from.
    pub fn source(&self) -> &WorkspaceSource {
        &self.source
    }

    /// Where it appears in the sandbox. Before a backend has placed it, that is `/workspace` by default.
    pub fn path(&self) -> &Path {
        self.placed_at.as_deref().or(self.chosen_path.as_deref()).unwrap_or(WORKSPACE.as_ref())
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

pub(crate) fn check_path(path: &Path) -> Result<()> {
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.is_empty() || bytes.contains(&0) || bytes.len() > 4095 {
        return Err(Error::invalid("path", "it is empty, holds a NUL byte or exceeds 4095 bytes"));
    }
    Ok(())
}

/// Joins the paths and takes out `.` and `..` as text.
pub fn normalize(base: &Path, path: &Path) -> Result<PathBuf> {
    check_path(path)?;
    let mut normal = PathBuf::new();
    for component in base.join(path).components() {
        match component {
            Component::ParentDir => drop(normal.pop()),
            other => normal.push(other),
        }
    }
    Ok(normal)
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
