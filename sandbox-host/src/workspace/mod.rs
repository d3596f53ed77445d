//! The host directory behind a workspace: what was in it at the start, and what is kept from view.

mod cover;
mod listing;
mod scan;
mod secrets;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use cofferdam_core::{Error, Result, Workspace};
pub use cover::Covers;
pub(crate) use listing::Listing;
use secrets::Patterns;
pub use secrets::is_likely_secret;

use crate::changes::journal;
use crate::git::{self, index};
use crate::host_dir::HostDir;
use crate::leftovers::runtime_directories;

/// What the sandbox sees in place of the host's file, or nothing if the path is hidden.
pub(crate) type Edits = BTreeMap<PathBuf, Option<Vec<u8>>>;

/// Facts that decide how a backend can show a directory.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Survey {
    /// The user and group that own the directory.
    pub owner: (u32, u32),
    /// One path for each other owner seen, among all directories and the first few files.
    pub other_owners: BTreeMap<(u32, u32), PathBuf>,
    /// A directory on which another file system is mounted.
    pub mount_point: Option<PathBuf>,
    /// Sockets and pipes, through which a plain mount would reach the host's processes.
    pub endpoints: Vec<PathBuf>,
    /// Directories named `.git`.
    pub git_directories: Vec<PathBuf>,
    /// What the user should know.
    pub notes: Vec<String>,
}

/// A host directory, as it was when a sandbox started on it.
#[derive(Debug)]
pub struct Origin {
    root: PathBuf,
    pub(crate) directory: HostDir,
    pub(crate) started: Duration,
    pub(crate) listing: Listing,
    pub(crate) edits: Edits,
    /// The edits to tell the user about.
    pub(crate) secrets: Vec<PathBuf>,
    pub(crate) survey: Survey,
    pub(crate) linked_git: Option<Box<Origin>>,
    /// git replaces its index and never rewrites it, so this keeps showing the original.
    pub(crate) git_index: Option<File>,
    /// The change time of each path that we have applied, or nothing if we removed it.
    pub(crate) applied: Mutex<BTreeMap<PathBuf, Option<Duration>>>,
    /// What the user had changed beneath a snapshot's own change, so that applying it is a conflict.
    pub(crate) contested: Mutex<BTreeSet<PathBuf>>,
}

impl Origin {
    /// Checks and scans the directory behind a workspace. It blocks.
    pub fn open(directory: &Path, workspace: &Workspace) -> Result<Self> {
        let refuse =
            |reason: String| Error::Workspace { location: directory.display().to_string(), reason };
        let root = directory.canonicalize().map_err(|error| refuse(error.to_string()))?;
        if let Some(reason) = objection(&root) {
            return Err(refuse(reason.into()));
        }
        let patterns = Patterns::new(workspace.patterns())?;
        let prepare = || -> io::Result<Self> {
            let (mut origin, git_files) = Self::scan(root.clone(), &patterns, false)?;
            git::link::rewrite(&mut origin, &git_files, workspace.path())?;
            origin.git_index = origin.directory.open_file(index::PATH.as_ref()).ok();
            origin.keep_hidden_files_out_of_git_status();
            Ok(origin)
        };
        let origin = prepare().map_err(|error| refuse(error.to_string()))?;
        let is_staging = |(name, _): (&std::ffi::OsStr, _)| {
            name.as_encoded_bytes().starts_with(journal::STAGING_PREFIX.as_bytes())
        };
        if !origin.listing.children("".as_ref()).any(is_staging) {
            return Ok(origin);
        }
        journal::recover_all()?;
        prepare().map_err(|error| refuse(error.to_string()))
    }

    /// Scans a directory in which nothing is hidden. It blocks.
    pub(crate) fn open_whole(directory: &Path) -> Result<Self> {
        let scanned = Self::scan(directory.into(), &Patterns::new(&["!*".into()])?, false);
        Ok(scanned.map_err(|error| Error::io("read", directory, error))?.0)
    }

    /// Scans a git directory that a workspace points to.
    pub(crate) fn open_git(root: PathBuf) -> io::Result<Self> {
        Ok(Self::scan(root, &Patterns::default(), true)?.0)
    }

    /// Also returns the files named `.git`.
    fn scan(root: PathBuf, patterns: &Patterns, is_git: bool) -> io::Result<(Self, Vec<PathBuf>)> {
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (directory, metadata) = (HostDir::open(&root)?, root.metadata()?);
        let mut found = scan::scan(&scan::Job {
            root: &root,
            directory: &directory,
            metadata: &metadata,
            patterns,
            is_git,
        })?;
        found.survey.owner = (metadata.uid(), metadata.gid());
        let origin = Self {
            secrets: found.edits.keys().cloned().collect(),
            root,
            directory,
            started,
            listing: found.listing,
            edits: found.edits,
            survey: found.survey,
            linked_git: None,
            git_index: None,
            applied: Mutex::default(),
            contested: Mutex::default(),
        };
        Ok((origin, found.git_files))
    }

    /// git would show a hidden file that it tracks as deleted, and `git commit -a` would delete it.
    fn keep_hidden_files_out_of_git_status(&mut self) {
        if !self.edits.values().any(Option::is_none) {
            return;
        }
        let mut edited = Vec::new();
        for (work_tree, holder, path) in git::link::indexes(self) {
            let content = holder.directory.read(&path, index::LARGEST).unwrap_or_default();
            let marked = index::assume_unchanged(content, true, |tracked| {
                self.hides(&work_tree.join(tracked))
            });
            edited.extend(marked.map(|marked| (std::ptr::eq(holder, self), path, marked)));
        }
        for (is_own, path, content) in edited {
            let edits = if is_own {
                Some(&mut self.edits)
            } else {
                self.linked_git.as_mut().map(|linked| &mut linked.edits)
            };
            edits.map(|edits| edits.entry(path).or_insert(Some(content)));
        }
    }

    /// Whether the path, or a directory above it, is hidden.
    pub(crate) fn hides(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.edits.get(above) == Some(&None))
    }

    pub(crate) fn is_contested(&self, path: &Path) -> bool {
        self.contested.lock().unwrap_or_else(std::sync::PoisonError::into_inner).contains(path)
    }

    /// The directory, with links resolved.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Each relative path that is hidden (`None`), or that has other content in the sandbox.
    pub fn edits(&self) -> &BTreeMap<PathBuf, Option<Vec<u8>>> {
        &self.edits
    }

    /// Facts that decide how it can be shown.
    pub fn survey(&self) -> &Survey {
        &self.survey
    }

    /// The git directory of a worktree or submodule, to be shown at [`LINKED_GIT`](crate::LINKED_GIT).
    pub fn linked_git(&self) -> Option<&Self> {
        self.linked_git.as_deref()
    }
}

fn objection(root: &Path) -> Option<&'static str> {
    let is_kernel =
        ["/proc", "/sys"].iter().any(|top| root.starts_with(top)) || root == Path::new("/dev");
    if root.parent().is_none() {
        Some("it is the whole file system; name a project's directory")
    } else if homes().iter().any(|home| home.starts_with(root)) {
        Some(
            "it is or holds your home directory, with your keys and tokens; name a project's directory",
        )
    } else if runtime_directories().iter().any(|runtime| runtime.starts_with(root)) {
        Some(
            "it is or holds your runtime directory, with sockets and tokens; name a project's directory",
        )
    } else if is_kernel {
        Some("it belongs to the kernel; name a project's directory")
    } else if !root.is_dir() {
        Some("it is not a directory")
    } else {
        None
    }
}

/// The user's home directory, by `HOME` and by the password file, with links resolved.
pub fn homes() -> Vec<PathBuf> {
    let uid = rustix::process::geteuid().as_raw().to_string();
    let accounts = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let listed = accounts
        .lines()
        .find(|line| line.split(':').nth(2) == Some(&uid))
        .and_then(|line| line.split(':').nth(5));
    let named =
        std::env::var_os("HOME").map(PathBuf::from).into_iter().chain(listed.map(PathBuf::from));
    named.filter_map(|home| home.canonicalize().ok()).collect()
}
