//! What to mount over parts of a read-write workspace, which is the user's directory itself.

use cofferdam_wire::namespaces::Node;
use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use cofferdam_runtime::{Error, Result};

use super::Placed;
use crate::HostWorkspace;
use crate::git::control::within_git;
use crate::git::hooks::RunByGit;
use crate::git::index::{self, FileSummary};

/// A host path to mount inside.
#[derive(Debug)]
pub struct Bind {
    /// The path on the host.
    pub source: PathBuf,
    /// The path inside.
    pub target: PathBuf,
    /// Whether the sandbox may write to it.
    pub is_writable: bool,
}

/// The mounts that keep secrets out of sight, and git's hooks and configuration from being written.
#[derive(Debug, Default)]
pub struct Covers {
    /// The mounts, by relative path, in the order to make them.
    pub mounts: Vec<(PathBuf, Node)>,
    /// A masked file still exists, so git must be told to ignore it with these lines.
    pub git_ignore: Vec<u8>,
}

impl Covers {
    /// The covers for a writable mount of this directory.
    pub fn of(workspace: &HostWorkspace) -> Self {
        let mut covers = Self::default();
        let tracked = tracked_secrets(workspace);
        for (path, content) in workspace.edits() {
            match content {
                _ if !can_be_covered(workspace, path) => {}
                // git must be able to replace its index.
                Some(_) if path.ends_with("index") => {}
                Some(content) if is_git_log(path) => {
                    covers.mounts.push((path.clone(), Node::WritableCover(content.clone())));
                }
                Some(content) => covers.mounts.push((path.clone(), Node::Cover(content.clone()))),
                None => match tracked.get(path) {
                    Some(staged) => covers.mounts.push((path.clone(), lookalike(staged))),
                    None => covers.mask(path),
                },
            }
        }
        for endpoint in &workspace.survey().endpoints {
            covers.mask(endpoint);
        }
        for git_directory in &workspace.survey().git_directories {
            covers.protect(workspace, git_directory);
        }
        covers.protect_what_git_runs(workspace);
        covers
    }

    /// Turns the covers into bind mounts, for a backend that has no other kind. The files that are
    /// mounted are created in the empty directory `stand_ins`.
    pub fn to_binds(&self, placed: &Placed, stand_ins: &Path) -> Result<Vec<Bind>> {
        let mut binds = Vec::new();
        for (number, (path, cover)) in self.mounts.iter().enumerate() {
            let original = placed.source.join(path);
            let target = placed.target.join(path);
            if let Node::Pin { read_only } = cover {
                binds.push(Bind { source: original, target, is_writable: !read_only });
                continue;
            }
            let source = stand_ins.join(number.to_string());
            create_stand_in(&source, cover, &original)
                .map_err(|error| Error::io("prepare the workspace in", stand_ins, error))?;
            binds.push(Bind {
                source,
                target,
                is_writable: matches!(cover, Node::WritableCover(_)),
            });
        }
        Ok(binds)
    }

    fn mask(&mut self, path: &Path) {
        self.mounts.push((path.into(), Node::Mask));
        self.git_ignore.push(b'/');
        for &byte in path.as_os_str().as_bytes() {
            match byte {
                b'\n' | b'\r' => self.git_ignore.push(b'?'),
                b'*' | b'?' | b'[' | b'\\' | b' ' => self.git_ignore.extend([b'\\', byte]),
                _ => self.git_ignore.push(byte),
            }
        }
        self.git_ignore.push(b'\n');
    }

    fn protect_what_git_runs(&mut self, workspace: &HostWorkspace) {
        let root = workspace.root();
        let work_trees = workspace.repositories.iter().map(|found| root.join(&found.work_tree));
        // A git that cannot be started runs nothing.
        let run_by_git = RunByGit::find(root, work_trees).unwrap_or_default();
        for path in run_by_git.paths().filter(|path| within_git(path).is_none()) {
            let is_covered = self.mounts.iter().any(|(covered, node)| {
                path.starts_with(covered) && *node != Node::Pin { read_only: false }
            });
            if !is_covered
                && root.join(path).canonicalize().is_ok_and(|real| real == root.join(path))
            {
                self.mounts.push((path.clone(), Node::Pin { read_only: true }));
            }
        }
    }

    fn protect(&mut self, workspace: &HostWorkspace, git_directory: &Path) {
        self.mounts.push((git_directory.into(), Node::Pin { read_only: false }));
        for name in ["config", "hooks"] {
            let path = git_directory.join(name);
            if can_be_covered(workspace, &path) && !workspace.edits().contains_key(&path) {
                self.mounts.push((path, Node::Pin { read_only: true }));
            }
        }
    }
}

/// What git has staged for each hidden file that it tracks.
fn tracked_secrets(workspace: &HostWorkspace) -> HashMap<PathBuf, FileSummary> {
    let mut tracked = HashMap::new();
    for repository in workspace.repositories.iter().filter(|_| !workspace.edits().is_empty()) {
        index::entries(&workspace.read_index(repository).unwrap_or_default(), |entry| {
            let path = repository.work_tree.join(entry.path);
            if workspace.edits().get(&path) == Some(&None) && workspace.root().join(&path).is_file()
            {
                tracked.insert(path, entry.summary());
            }
        });
    }
    tracked
}

/// git fails if it cannot write to one of these.
fn is_git_log(path: &Path) -> bool {
    within_git(path)
        .is_some_and(|names| names.iter().any(|name| *name == "logs" || *name == "FETCH_HEAD"))
}

fn lookalike(staged: &FileSummary) -> Node {
    Node::Lookalike {
        size: staged.size.into(),
        modified: staged.modified.seconds.unsigned_abs(),
        is_executable: staged.is_executable,
    }
}

/// A mount would follow a link, and cannot create a path that is missing.
fn can_be_covered(workspace: &HostWorkspace, path: &Path) -> bool {
    workspace.root().join(path).symlink_metadata().is_ok_and(|metadata| !metadata.is_symlink())
}

fn create_stand_in(path: &Path, cover: &Node, original: &Path) -> io::Result<()> {
    let mut mode = 0;
    if let Node::Cover(content) = cover {
        fs::write(path, content)?;
        mode = 0o444;
    } else if let Node::WritableCover(content) = cover {
        fs::write(path, content)?;
        mode = 0o666;
    } else if let Node::Lookalike { size, modified, is_executable } = cover {
        let file = fs::File::create(path)?;
        file.set_len(*size)?;
        file.set_modified(UNIX_EPOCH + Duration::from_secs(*modified))?;
        mode = if *is_executable { 0o100 } else { 0 };
    } else if original.is_dir() {
        fs::create_dir(path)?;
    } else {
        fs::write(path, "")?;
    }
    fs::set_permissions(path, Permissions::from_mode(mode))
}
