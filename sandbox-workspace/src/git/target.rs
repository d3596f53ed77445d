//! The user's repository that commits are brought to.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use backon::{BlockingRetryable, ConstantBuilder};
use cofferdam_layers::paths::{join, parent_of};
use cofferdam_layers::{HostDir, Status, Timestamp, copy_content, sys};
use cofferdam_leftovers::{Readers, write_whole};

use super::change::RepositoryChange;
use super::control::within_git;
use super::export::Commits;
use super::quarantine::{pack_objects, revisions};
use super::repository::UNFINISHED;
use super::standing::{Staged, update_index};
use super::{Git, link};
use crate::blocking::Job;
use crate::changes::digest_of;

const REFLOG_MESSAGE: &str = "cofferdam: apply";
/// The user's own git may hold the index for a moment.
const INDEX_RETRIES: usize = 30;
const INDEX_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct TargetRepository {
    pub(super) git: Git,
    common: PathBuf,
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
            keep_file: None,
            opened: sys::file_clock(),
        }))
    }

    /// Adds what these ids lead to and the repository lacks, which may be history that the user has
    /// pruned since. This changes nothing that the user can see.
    pub(super) fn add_objects<'a>(
        &mut self,
        commits: &Commits,
        ids: impl IntoIterator<Item = &'a str>,
    ) -> io::Result<()> {
        let ids: Vec<&str> = ids.into_iter().collect();
        let own_tips = self.git.text(&["rev-parse", "--all"])?;
        // The quotes keep a colon in the path from being taken for a separator.
        let borrowed = format!("{:?}", commits.quarantine.path("objects"));
        let borrowing = self.git.clone().with("GIT_ALTERNATE_OBJECT_DIRECTORIES", borrowed);
        let wanted = revisions(&self.git, ids.iter().copied(), own_tips.lines())?;
        if let Some(pack) = pack_objects(&borrowing, &wanted)? {
            self.add_pack(pack)?;
        }
        self.git.bytes(&["rev-list", "--objects", "--quiet", "--stdin"], wanted.as_bytes())?;
        self.add_large_files(commits)
    }

    /// git checks each object's id and form as it takes the pack.
    fn add_pack(&mut self, pack: impl io::Read) -> io::Result<()> {
        let packs = self.common.join("objects/pack");
        let drafts = || -> BTreeSet<OsString> {
            let names =
                fs::read_dir(&packs).into_iter().flatten().flatten().map(|it| it.file_name());
            names.filter(|name| name.as_encoded_bytes().starts_with(b"tmp_")).collect()
        };
        let others = drafts();
        let arguments = ["index-pack", "--stdin", "--fsck-objects", "--keep=cofferdam"];
        let answer = self.git.bytes(&arguments, pack).inspect_err(|_| {
            // git leaves its unfinished pack, which would keep a full disk full.
            drafts().difference(&others).for_each(|name| drop(fs::remove_file(packs.join(name))));
        })?;
        if let Some(name) = String::from_utf8_lossy(&answer).trim_end().strip_prefix("keep\t") {
            self.keep_file = Some(packs.join(format!("pack-{name}.keep")));
        }
        Ok(())
    }

    /// An object of Git LFS is named after its SHA-256, so a forged one is none, and is passed over.
    fn add_large_files(&self, commits: &Commits) -> io::Result<()> {
        for (path, file) in commits.large_files.iter().filter(|(_, file)| file.is_kept()) {
            let id = hex::encode(digest_of(file.open(path)?, &Job::default())?);
            let place = self.common.join(format!("lfs/objects/{}/{}/{id}", &id[..2], &id[2..4]));
            if !path.ends_with(&id) || place.exists() {
                continue;
            }
            fs::create_dir_all(parent_of(&place))?;
            let source = file.open(path)?;
            let status = Status::of_file(&source)?;
            write_whole(&place, Readers::Any, |copy| {
                copy_content(&source, &status, copy).map(drop)
            })?;
        }
        Ok(())
    }

    /// The branch that each worktree has checked out, this one included.
    pub(super) fn checked_out(&self) -> io::Result<Vec<String>> {
        let listing = self.git.bytes(&["worktree", "list", "--porcelain"], io::empty())?;
        let listing = String::from_utf8_lossy(&listing);
        let branches = listing.lines().filter_map(|line| line.strip_prefix("branch "));
        // During a rebase, HEAD is detached, and git moves the branch when it is done.
        let others = fs::read_dir(self.common.join("worktrees")).into_iter().flatten().flatten();
        let git_directories = others.map(|entry| entry.path()).chain([self.common.clone()]);
        let rebased = git_directories.flat_map(|directory| {
            ["rebase-merge", "rebase-apply"].map(|name| directory.join(name).join("head-name"))
        });
        let rebased = rebased.filter_map(|file| Some(fs::read_to_string(file).ok()?.trim().into()));
        Ok(branches.map(str::to_owned).chain(rebased).collect())
    }

    /// What the user's git is in the middle of, if anything.
    pub(super) fn unfinished(&self) -> Option<&'static str> {
        let mut found =
            UNFINISHED.iter().filter(|(name, _)| self.git.directory().join(name).exists());
        found.next().map(|(_, operation)| *operation)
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
        let absent = self.git.null_id();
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

    pub(super) fn update_index(&self, entries: &[(PathBuf, Option<Staged>)]) -> io::Result<()> {
        (|| update_index(&self.git, entries))
            .retry(ConstantBuilder::new().with_delay(INDEX_PAUSE).with_max_times(INDEX_RETRIES))
            .when(|error| error.to_string().contains("index.lock"))
            .call()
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
            let is_skipped = path.starts_with("hooks")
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
