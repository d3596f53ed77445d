//! Worktrees and submodules, whose `.git` is a file that points elsewhere.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_layers::Snapshot;
use cofferdam_layers::format::StoredPath;
use cofferdam_layers::paths::join;
use serde::{Deserialize, Serialize};

use super::config;
use crate::HostWorkspace;
use crate::state::{Part, Parts};

/// Where a sandbox sees the git directory that its workspace points to.
pub const LINKED_GIT: &str = "/run/git";

const PREFIX: &[u8] = b"gitdir: ";

/// Where a `.git` file points.
pub(crate) fn git_directory_of(file: &Path) -> Option<PathBuf> {
    follow(file, PREFIX)
}

/// The directory with the objects and refs, which a worktree shares with its repository.
pub(crate) fn common_directory_of(git_directory: &Path) -> PathBuf {
    follow(&git_directory.join("commondir"), b"").unwrap_or_else(|| git_directory.into())
}

/// Resolves the path that a small file holds, from the directory of that file.
fn follow(file: &Path, prefix: &[u8]) -> Option<PathBuf> {
    let metadata = file.symlink_metadata().ok()?;
    let content =
        (metadata.is_file() && metadata.len() < 8192).then(|| std::fs::read(file).ok())??;
    resolve(file.parent()?, content.strip_prefix(prefix)?)
}

fn resolve(base: &Path, path: &[u8]) -> Option<PathBuf> {
    base.join(OsStr::from_bytes(path.trim_ascii_end())).canonicalize().ok()
}

/// The directory that holds the repository, if that repository knows `root` as its work tree.
/// Without this check, a planted `.git` file could expose any repository on the host.
pub(crate) fn repository_of(root: &Path) -> Option<PathBuf> {
    let git = follow(&root.join(".git"), PREFIX)?;
    if let Some(common) = follow(&git.join("commondir"), b"") {
        let is_registered = git.parent()? == common.join("worktrees")
            && follow(&git.join("gitdir"), b"")? == root.join(".git");
        return is_registered.then_some(common);
    }
    let work_tree = config::value(&std::fs::read(git.join("config")).ok()?, "core", "worktree")?;
    (resolve(&git, &work_tree)? == root).then_some(git)
}

/// A file that names a path in the workspace or in its git directory. Those can be at other paths in
/// each sandbox, so each sandbox gets its own content for it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pointer {
    pub(crate) part: Part,
    pub(crate) path: StoredPath,
    target: (Part, StoredPath),
}

impl Pointer {
    fn new(part: Part, path: &Path, target: (Part, &Path)) -> Self {
        Self {
            part,
            path: StoredPath(path.into()),
            target: (target.0, StoredPath(target.1.into())),
        }
    }

    /// What it holds in a sandbox that has the parts at these paths.
    pub(crate) fn content(&self, inside: &Parts<PathBuf>) -> Vec<u8> {
        let prefix = if self.path.0.ends_with(".git") { PREFIX } else { b"" };
        let target = join(&inside[self.target.0], &self.target.1.0);
        [prefix, target.as_os_str().as_bytes(), b"\n"].concat()
    }
}

/// Scans the git directory that the workspace points to, and notes each file that has to be pointed anew.
pub(crate) fn follow_all(
    workspace: &mut HostWorkspace,
    git_files: &[PathBuf],
    base_of: impl Fn(&Path) -> Snapshot,
) -> io::Result<()> {
    let root = workspace.root().to_owned();
    let points_out =
        |file: &Path| follow(&root.join(file), PREFIX).is_some_and(|git| !git.starts_with(&root));
    if git_files.iter().any(|file| file == Path::new(".git") && points_out(file)) {
        match repository_of(&root) {
            Some(repository) => {
                let base = base_of(&repository);
                workspace.linked_git = Some(Box::new(HostWorkspace::open_git(repository, base)?));
            }
            None => workspace.survey.notes.push(
                "git will not work: .git points to a repository that does not point back".into(),
            ),
        }
    }
    for file in git_files {
        let Some(git) = follow(&root.join(file), PREFIX) else { continue };
        let to = |part, target| Pointer::new(Part::Workspace, file, (part, target));
        if let Ok(relative) = git.strip_prefix(&root) {
            let is_absolute =
                workspace.directory.read(file, PREFIX.len() as u64 + 1)?.ends_with(b"/");
            workspace.pointers.extend(is_absolute.then(|| to(Part::Workspace, relative)));
        } else if let Some(linked) = &mut workspace.linked_git
            && let Ok(relative) = git.strip_prefix(linked.root())
        {
            workspace.pointers.push(to(Part::LinkedGit, relative));
            if git.join("gitdir").is_file() {
                let back = (Part::Workspace, &**file);
                workspace.pointers.push(Pointer::new(
                    Part::LinkedGit,
                    &relative.join("gitdir"),
                    back,
                ));
            } else if let Ok(content) =
                linked.directory.read(&relative.join("config"), config::LARGEST)
            {
                let edit = linked.edits.entry(relative.join("config")).or_insert(Some(content));
                *edit = edit.as_deref().map(config::without_work_tree);
            }
        }
    }
    Ok(())
}
