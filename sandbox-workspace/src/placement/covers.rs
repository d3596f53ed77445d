//! What to mount over parts of a directory that is itself mounted, with no overlay to edit.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use cofferdam_core::{Error, Result};

use super::Placed;
use crate::HostWorkspace;
use crate::git::index::{self, FileSummary};

/// What to mount over one path.
#[derive(Debug)]
pub enum Cover {
    /// An unreadable file or directory.
    Mask,
    /// An unreadable file that git takes for the one that it has staged, so that it never opens it.
    Lookalike {
        /// The staged size.
        size: u64,
        /// The staged time of modification, in seconds since 1970.
        modified: u64,
        /// Whether the staged file is executable.
        is_executable: bool,
    },
    /// A read-only file with this content.
    Content(Vec<u8>),
    /// The path itself, so that it cannot be renamed or removed.
    Pin {
        /// Whether the path also becomes read-only.
        read_only: bool,
    },
}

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
    pub mounts: Vec<(PathBuf, Cover)>,
    /// A masked file still exists, so git must be told to ignore it with these lines.
    pub git_ignore: Vec<u8>,
}

impl Covers {
    /// The covers for a mount of this directory.
    pub fn of(workspace: &HostWorkspace, is_writable: bool) -> Self {
        let mut covers = Self::default();
        let tracked = tracked_secrets(workspace);
        for (path, content) in workspace.edits() {
            match content {
                _ if !can_be_covered(workspace, path) => {}
                // git must be able to replace its index.
                Some(_) if is_writable && path.ends_with("index") => {}
                Some(content) => {
                    covers.mounts.push((path.clone(), Cover::Content(content.clone())))
                }
                None => match tracked.get(path) {
                    Some(staged) => covers.mounts.push((path.clone(), lookalike(staged))),
                    None => covers.mask(path),
                },
            }
        }
        for endpoint in &workspace.survey().endpoints {
            covers.mask(endpoint);
        }
        if is_writable {
            for git_directory in &workspace.survey().git_directories {
                covers.protect(workspace, git_directory);
            }
        }
        covers
    }

    /// Turns the covers into bind mounts, for a backend that has no other kind. The files that are
    /// mounted are created in the empty directory `stand_ins`.
    pub fn to_binds(&self, placed: &Placed, stand_ins: &Path) -> Result<Vec<Bind>> {
        let mut binds = Vec::new();
        for (number, (path, cover)) in self.mounts.iter().enumerate() {
            let original = placed.source.join(path);
            let target = placed.target.join(path);
            if let Cover::Pin { read_only } = cover {
                binds.push(Bind { source: original, target, is_writable: !read_only });
                continue;
            }
            let source = stand_ins.join(number.to_string());
            create_stand_in(&source, cover, &original)
                .map_err(|error| Error::io("prepare the workspace in", stand_ins, error))?;
            binds.push(Bind { source, target, is_writable: false });
        }
        Ok(binds)
    }

    fn mask(&mut self, path: &Path) {
        self.mounts.push((path.into(), Cover::Mask));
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

    fn protect(&mut self, workspace: &HostWorkspace, git_directory: &Path) {
        self.mounts.push((git_directory.into(), Cover::Pin { read_only: false }));
        for name in ["config", "hooks"] {
            let path = git_directory.join(name);
            if can_be_covered(workspace, &path) && !workspace.edits().contains_key(&path) {
                self.mounts.push((path, Cover::Pin { read_only: true }));
            }
        }
    }
}

/// What git has staged for each hidden file that it tracks.
fn tracked_secrets(workspace: &HostWorkspace) -> HashMap<PathBuf, FileSummary> {
    let mut tracked = HashMap::new();
    for repository in workspace.repositories.iter().filter(|_| !workspace.secrets().is_empty()) {
        index::entries(&repository.read_held_index().unwrap_or_default(), |entry| {
            let path = repository.work_tree.join(entry.path);
            if workspace.edits().get(&path) == Some(&None) && workspace.root().join(&path).is_file()
            {
                tracked.insert(path, entry.summary());
            }
        });
    }
    tracked
}

fn lookalike(staged: &FileSummary) -> Cover {
    Cover::Lookalike {
        size: staged.size.into(),
        modified: staged.modified.seconds.unsigned_abs(),
        is_executable: staged.is_executable,
    }
}

/// A mount would follow a link, and cannot create a path that is missing.
fn can_be_covered(workspace: &HostWorkspace, path: &Path) -> bool {
    workspace.root().join(path).symlink_metadata().is_ok_and(|metadata| !metadata.is_symlink())
}

fn create_stand_in(path: &Path, cover: &Cover, original: &Path) -> io::Result<()> {
    let mut mode = 0;
    if let Cover::Content(content) = cover {
        fs::write(path, content)?;
        mode = 0o444;
    } else if let Cover::Lookalike { size, modified, is_executable } = cover {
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
