//! The user's repository that commits are brought to.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};

use super::control::within_git;
use super::state::{Head, IndexUpdate, RepositoryChange};
use super::{Git, link};
use crate::entry::join;
use crate::{HostDir, Timestamp, sys};

const REFLOG_MESSAGE: &str = "cofferdam: apply";
/// The user's own git may hold the index for a moment.
const INDEX_RETRIES: usize = 30;
const INDEX_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct TargetRepository {
    pub(super) git: Git,
    common: PathBuf,
    id_length: usize,
    /// Keeps a `git gc` from removing the new pack before a ref leads to it.
    keep_file: Option<PathBuf>,
    opened: Timestamp,
}

impl TargetRepository {
    /// Returns `None` if the directory has no repository where the change expects one.
    /// `is_original` says whether it is the directory that the sandbox started on.
    pub(super) fn find(
        root: &Path,
        directory: &HostDir,
        change: &RepositoryChange,
        is_original: bool,
    ) -> io::Result<Option<Self>> {
        let Some(status) = directory.status(&change.dot_git())? else { return Ok(None) };
        let dot_git = root.join(change.dot_git());
        let git_directory = if status.is_directory() {
            Some(dot_git)
        } else {
            link::git_directory_of(&dot_git).filter(|found| may_follow(root, found))
        };
        let Some(git_directory) = git_directory else { return Ok(None) };
        // A read-write sandbox can replace a worktree's `.git` file with a repository of its own.
        let recorded = change.linked_git_directory.as_ref().filter(|_| is_original);
        if recorded.is_some_and(|recorded| recorded.0 != git_directory) {
            return Err(io::Error::other("its .git no longer points where it did"));
        }
        let work_tree = join(root, &change.work_tree);
        Ok(Some(Self {
            git: Git::of_user(&git_directory, &work_tree, change.is_sha256),
            common: link::common_directory_of(&git_directory),
            id_length: if change.is_sha256 { 64 } else { 40 },
            keep_file: None,
            opened: sys::file_clock(),
        }))
    }

    /// git checks each object's id and form as it takes the pack.
    pub(super) fn add_pack(&mut self, pack: impl Read) -> io::Result<()> {
        let arguments = ["index-pack", "--stdin", "--fsck-objects", "--keep=cofferdam"];
        let answer = self.git.bytes(&arguments, pack)?;
        if let Some(name) = String::from_utf8_lossy(&answer).trim_end().strip_prefix("keep\t") {
            self.keep_file = Some(self.common.join(format!("objects/pack/pack-{name}.keep")));
        }
        Ok(())
    }

    /// Fails unless these objects are there, with all that they lead to.
    pub(super) fn check_complete<'a>(&self, ids: impl Iterator<Item = &'a str>) -> io::Result<()> {
        let ids: String = ids.map(|id| format!("{id}\n")).collect();
        let arguments = ["rev-list", "--objects", "--quiet", "--stdin", "--not", "--all"];
        self.git.bytes(&arguments, ids.as_bytes()).map(drop)
    }

    /// The branches that other worktrees have checked out.
    pub(super) fn checked_out_elsewhere(&self, head: &Head) -> io::Result<BTreeSet<String>> {
        let listing = self.git.bytes(&["worktree", "list", "--porcelain"], io::empty())?;
        let listing = String::from_utf8_lossy(&listing);
        let mut branches: Vec<&str> =
            listing.lines().filter_map(|line| line.strip_prefix("branch ")).collect();
        if let Some(own) =
            branches.iter().position(|branch| Some(*branch) == head.branch.as_deref())
        {
            branches.remove(own);
        }
        Ok(branches.into_iter().map(str::to_owned).collect())
    }

    /// False as well if git cannot tell, as for a tag of a tree.
    pub(super) fn is_ancestor(&self, older: &str, newer: &str) -> bool {
        self.git.text(&["merge-base", "--is-ancestor", older, newer]).is_ok()
    }

    pub(super) fn resolve(&self, name: &str) -> io::Result<Option<String>> {
        self.git.optional_text(&["rev-parse", "--quiet", "--verify", name])
    }

    /// Creates, moves or deletes a ref, and fails unless it is at `expected`.
    pub(super) fn swap_ref(
        &self,
        name: &str,
        expected: Option<&str>,
        new: Option<&str>,
    ) -> io::Result<()> {
        let absent = "0".repeat(self.id_length);
        let expected = expected.unwrap_or(&absent);
        let mut arguments = vec!["update-ref", "--no-deref", "-m", REFLOG_MESSAGE];
        match new {
            Some(new) => arguments.extend([name, new, expected]),
            None => arguments.extend(["-d", name, expected]),
        }
        self.git.text(&arguments).map(drop)
    }

    pub(super) fn check_out(&self, branch: &str) -> io::Result<()> {
        self.git.text(&["symbolic-ref", "-m", REFLOG_MESSAGE, "HEAD", branch]).map(drop)
    }

    pub(super) fn update_index(&self, updates: &[&IndexUpdate]) -> io::Result<()> {
        if updates.is_empty() {
            return Ok(());
        }
        // Removals come first, so that a file can take the place of a directory.
        let mut updates = updates.to_vec();
        updates.sort_by_key(|update| update.after.is_some());
        let mut lines = Vec::new();
        for update in updates {
            let entry = match &update.after {
                Some(staged) => format!("{:o} {}\t", staged.mode, staged.id),
                None => format!("0 {}\t", "0".repeat(self.id_length)),
            };
            lines.extend_from_slice(entry.as_bytes());
            lines.extend_from_slice(update.path.as_os_str().as_bytes());
            lines.push(0);
        }
        (|| self.git.bytes(&["update-index", "-z", "--index-info"], &lines[..]))
            .retry(ConstantBuilder::new().with_delay(INDEX_PAUSE).with_max_times(INDEX_RETRIES))
            .when(|error| error.to_string().contains("index.lock"))
            .call()?;
        Ok(())
    }

    /// What root's git has written in a user's repository must stay that user's.
    fn return_to_owner(&self) -> io::Result<()> {
        let directory = HostDir::open(&self.common)?;
        let owner = directory.status("".as_ref())?.map(|status| status.owner);
        let Some(owner) = owner.filter(|(user, _)| *user != 0) else { return Ok(()) };
        let mut pending = vec![PathBuf::new()];
        while let Some(path) = pending.pop() {
            let Some(status) = directory.status(&path)? else { continue };
            // We write packs and no loose objects, and the rest of these are none of git's bookkeeping.
            let is_skipped = path.starts_with("lfs")
                || path.starts_with("hooks")
                || (path.parent() == Some("objects".as_ref()) && !path.ends_with("pack"));
            if is_skipped {
                continue;
            }
            if status.is_directory() {
                pending.extend(directory.names(&path)?.iter().map(|name| path.join(name)));
            }
            if status.owner.0 == 0 && status.changed >= self.opened {
                directory.set_owner(&path, owner)?;
            }
        }
        Ok(())
    }
}

/// A `.git` file may lead into a `.git` in the directory, or to a repository that points back.
fn may_follow(root: &Path, git_directory: &Path) -> bool {
    match git_directory.strip_prefix(root) {
        Ok(inside) => within_git(inside).is_some(),
        Err(_) => link::repository_of(root).is_some_and(|common| git_directory.starts_with(common)),
    }
}

impl Drop for TargetRepository {
    fn drop(&mut self) {
        if let Some(keep_file) = &self.keep_file {
            // If it stays, git only leaves that pack as it is.
            std::fs::remove_file(keep_file).ok();
        }
        if rustix::process::geteuid().is_root()
            && let Err(error) = self.return_to_owner()
        {
            tracing::warn!(%error, "cannot give git's new files to the repository's owner");
        }
    }
}
