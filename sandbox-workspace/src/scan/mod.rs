//! Looks at the host directory behind a workspace: what is in it, and what is kept from view.

pub(crate) mod exposure;
mod patterns;
mod secrets;
mod suspects;
mod walk;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use cofferdam_layers::format::StoredPath;
use cofferdam_layers::{Directory, HostDir, Snapshot, Timestamp, sys};
use cofferdam_leftovers::runtime_directories;
use cofferdam_runtime::{Error, Result};
pub(crate) use patterns::Patterns;
pub use secrets::is_likely_secret;
use serde::{Deserialize, Serialize};

use crate::apply::recovery;
use crate::blocking::Job;
use crate::freeze::bases::last_base;
use crate::git::link::Pointer;
use crate::git::repository::{self, Repository};
use crate::git::{self, index};
use crate::state::{Origin, Part, UserDirectory};

/// What the sandbox sees in place of the host's file, or nothing if the path is hidden.
pub type Edits = BTreeMap<PathBuf, Option<Vec<u8>>>;

/// What the caller has said about what a sandbox sees of a directory.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ScanRules {
    /// The lines of a `.gitignore`, in which ignored means hidden.
    pub(crate) patterns: Vec<String>,
    /// The directories that are mounted from the host as they are, and so are not looked into.
    pub(crate) shown_live: Vec<StoredPath>,
}

/// How much a scan finds out about each file.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum Depth {
    /// Only its name, which takes a fraction of the time.
    Names,
    /// Its size, its times and its stamp too.
    #[default]
    Versions,
}

/// Facts that decide how a backend can mount a directory.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Survey {
    /// The user and group that own the directory.
    pub owner: (u32, u32),
    /// A directory on which another file system is mounted.
    pub mount_point: Option<PathBuf>,
    /// Sockets and pipes, through which a plain mount would reach the host's processes.
    pub endpoints: Vec<PathBuf>,
    /// Directories named `.git`.
    pub git_directories: Vec<PathBuf>,
    /// What the user should know.
    pub notes: Vec<String>,
}

/// A host directory, as one scan found it.
#[derive(Debug)]
pub struct HostWorkspace {
    root: PathBuf,
    inode: u64,
    pub(crate) directory: HostDir,
    /// No file that is written after the start of the scan gets an earlier time.
    pub(crate) started: Timestamp,
    /// All that is not hidden. No content has been read.
    pub(crate) tree: Directory,
    pub(crate) edits: Edits,
    secrets: Vec<PathBuf>,
    suspects: Vec<suspects::Suspect>,
    /// The id of each file that git has staged, among those that are hidden or were suspects.
    staged: BTreeMap<PathBuf, String>,
    /// Keeps the last base open for the freeze, which would otherwise read it again.
    pub(crate) last_base: Snapshot,
    /// What is in the tree only because the caller has revealed it.
    pub(crate) revealed: Vec<PathBuf>,
    /// Whether git has written meanwhile, so that the tree may have a ref without its objects.
    pub(crate) is_git_busy: bool,
    pub(crate) survey: Survey,
    pub(crate) linked_git: Option<Box<HostWorkspace>>,
    pub(crate) repositories: Vec<Repository>,
    pub(crate) pointers: Vec<Pointer>,
}

impl HostWorkspace {
    /// Checks and scans the directory behind a workspace. The store may hold the journal of an apply
    /// that was cut off in this directory, which is then undone first.
    pub(crate) fn open(
        directory: &Path,
        rules: &ScanRules,
        depth: Depth,
        store: Option<&Path>,
    ) -> Result<Self> {
        let refuse =
            |reason: String| Error::Workspace { location: directory.display().to_string(), reason };
        let root = directory.canonicalize().map_err(|error| refuse(error.to_string()))?;
        if let Some(reason) = objection(&root) {
            return Err(refuse(reason.into()));
        }
        let scanned = Self::scan_workspace(&root, rules, depth, store)?;
        if !scanned.tree.children().any(|(name, _)| recovery::is_staging(name)) {
            return Ok(scanned);
        }
        let failed = |error: io::Error| refuse(error.to_string());
        let _turn = recovery::open_settled(&root, store, &Job::default(), failed)?;
        Self::scan_workspace(&root, rules, depth, store)
    }

    /// Scans a directory in which nothing is hidden, and repositories are only files.
    pub(crate) fn open_whole(directory: &Path, depth: Depth) -> Result<Self> {
        let failed = |error| Error::io("read", directory, error);
        let options = walk::Options { depth, ..walk::Options::default() };
        Ok(Self::scan(directory.into(), &options).map_err(failed)?.0)
    }

    /// Scans what was unpacked from a snapshot, in which just these paths are hidden.
    pub(crate) fn open_unpacked(root: &Path, hidden: &[PathBuf]) -> Result<Self> {
        let rules = ScanRules { patterns: vec!["!*".into()], ..ScanRules::default() };
        let mut scanned = Self::scan_workspace(root, &rules, Depth::Versions, None)?;
        scanned.revealed.clear();
        hidden.iter().for_each(|path| scanned.hide(path));
        scanned.staged = scanned.staged_among(&[]);
        scanned.keep_hidden_files_out_of_git_status();
        Ok(scanned)
    }

    /// Scans a git directory that a workspace points to.
    pub(crate) fn open_git(root: PathBuf, last_base: Snapshot) -> io::Result<Self> {
        let patterns = Patterns::default();
        let options = walk::Options {
            patterns: Some(&patterns),
            is_git: true,
            judged: Some(last_base.tree()),
            ..walk::Options::default()
        };
        let (mut scanned, _) = Self::scan(root, &options)?;
        scanned.judge_suspects(&patterns);
        Ok(Self { last_base, ..scanned })
    }

    /// Scans a directory that has been checked, and in which no apply is unfinished.
    pub(crate) fn scan_workspace(
        root: &Path,
        rules: &ScanRules,
        depth: Depth,
        store: Option<&Path>,
    ) -> Result<Self> {
        let patterns = Patterns::new(&rules.patterns)?;
        let base_of = |root: &Path| last_base(store, root, rules);
        let base = if depth == Depth::Versions { base_of(root) } else { Snapshot::default() };
        let options = walk::Options {
            patterns: Some(&patterns),
            shown_live: &rules.shown_live,
            is_git: false,
            depth,
            judged: Some(base.tree()),
        };
        let scan = || -> io::Result<Self> {
            let (mut scanned, git_files) = Self::scan(root.into(), &options)?;
            git::link::follow_all(&mut scanned, &git_files, base_of)?;
            scanned.repositories = repository::find_all(&scanned, &git_files);
            scanned.judge_suspects(&patterns);
            scanned.keep_hidden_files_out_of_git_status();
            Ok(Self { last_base: base.clone(), ..scanned })
        };
        let location = || root.display().to_string();
        scan().map_err(|error| Error::Workspace { location: location(), reason: error.to_string() })
    }

    /// This also returns the files named `.git`.
    fn scan(root: PathBuf, options: &walk::Options<'_>) -> io::Result<(Self, Vec<PathBuf>)> {
        let started = sys::file_clock();
        let directory = HostDir::open(&root)?;
        let status = directory.status("".as_ref())?.ok_or(ErrorKind::NotFound)?;
        let walked = walk::Tree { root: &root, directory: &directory, status, started, options };
        let (tree, mut found) = walk::walk(&walked)?;
        found.survey.owner = status.owner;
        let scanned = Self {
            secrets: found.edits.keys().cloned().collect(),
            root,
            inode: status.inode,
            directory,
            started,
            tree,
            edits: found.edits,
            revealed: Vec::new(),
            suspects: found.suspects,
            staged: BTreeMap::new(),
            last_base: Snapshot::default(),
            is_git_busy: found.is_git_busy,
            survey: found.survey,
            linked_git: None,
            repositories: Vec::new(),
            pointers: Vec::new(),
        };
        Ok((scanned, found.git_files))
    }

    /// git would show a hidden file that it tracks as deleted, and `git commit -a` would delete it.
    fn keep_hidden_files_out_of_git_status(&mut self) {
        if !self.staged.keys().any(|path| self.edits.contains_key(path) || self.hides(path)) {
            return;
        }
        let mut marked_indexes = Vec::new();
        for repository in &self.repositories {
            let Some(content) = self.read_index(repository) else { continue };
            let is_hidden = |tracked: &Path| {
                let path = repository.work_tree.join(tracked);
                self.edits.contains_key(&path) || self.hides(&path)
            };
            if let Some(marked) = index::assume_unchanged(content, true, is_hidden) {
                marked_indexes.push((repository.part, repository.index_path(), marked));
            }
        }
        for (part, path, content) in marked_indexes {
            if let Some(holder) = self.part_mut(part) {
                holder.edits.entry(path).or_insert(Some(content));
            }
        }
    }

    /// A repository in which nothing has been staged yet has none.
    pub(crate) fn read_index(&self, repository: &Repository) -> Option<Vec<u8>> {
        self.part(repository.part)?.directory.read(&repository.index_path(), index::LARGEST).ok()
    }

    /// Whether git has packed objects or refs since the scan began. It moves them as it does, so the scan
    /// may have missed one in both places.
    pub(crate) fn has_git_packed(&self) -> bool {
        let has_changed = |repository: &Repository, name: &str| {
            let holder = self.part(repository.part);
            let status =
                holder.and_then(|it| it.directory.status(&repository.common.join(name)).ok()?);
            status.is_some_and(|status| status.changed >= self.started)
        };
        let places = ["objects/pack", "packed-refs", "reftable"];
        self.repositories.iter().any(|found| places.iter().any(|name| has_changed(found, name)))
    }

    fn hides(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.edits.get(above) == Some(&None))
    }

    /// What is kept of this scan.
    pub(crate) fn origin(&self, rules: &ScanRules) -> Origin {
        let stored = |path: &PathBuf| StoredPath(path.clone());
        let with_content = |has_content: bool| {
            let edits = self.edits.iter().filter(move |(_, shown)| shown.is_some() == has_content);
            edits.map(|(path, _)| stored(path))
        };
        let pointers = self.pointers.iter().filter(|pointer| pointer.part == Part::Workspace);
        Origin {
            directory: Some(UserDirectory { named: stored(&self.root), inode: self.inode }),
            linked_git: self.linked_git.as_ref().map(|linked| stored(&linked.root)),
            rules: rules.clone(),
            hidden: with_content(false).collect(),
            edited: with_content(true).chain(pointers.map(|found| found.path.clone())).collect(),
            secrets: self.secrets.iter().map(stored).collect(),
            repositories: self.repositories.clone(),
            pointers: self.pointers.clone(),
        }
    }

    /// Takes a path out of the tree, and lists it among the secrets.
    pub(crate) fn hide(&mut self, path: &Path) {
        self.tree.graft(path, None);
        self.edits.insert(path.into(), None);
        self.secrets.push(path.into());
    }

    /// The directory, with links resolved.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Each relative path that is hidden (`None`), or that has other content in the sandbox.
    pub fn edits(&self) -> &Edits {
        &self.edits
    }

    /// Facts that decide how it can be mounted.
    pub fn survey(&self) -> &Survey {
        &self.survey
    }

    /// The scan of the workspace itself, or of the git directory that it points to.
    pub(crate) fn part(&self, part: Part) -> Option<&Self> {
        match part {
            Part::Workspace => Some(self),
            Part::LinkedGit => self.linked_git.as_deref(),
        }
    }

    pub(crate) fn part_mut(&mut self, part: Part) -> Option<&mut Self> {
        match part {
            Part::Workspace => Some(self),
            Part::LinkedGit => self.linked_git.as_deref_mut(),
        }
    }
}

/// What a link leads to, if that is beneath the root.
fn target_within(root: &Path, link: &Path) -> Option<PathBuf> {
    let resolved = root.join(link).canonicalize().ok()?;
    let target = resolved.strip_prefix(root).ok()?;
    target.file_name().map(|_| target.into())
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
