//! What a sandbox started from, for each path.
//!
//! The host's own file is the base for as long as it is unchanged. For when the user has changed it,
//! there is a copy if the file was dirty at the start, and git's object if it was clean. Where there is
//! neither, the base is unknown, and is never guessed.

mod copying;
mod enclosing;
mod ignored;
mod originals;

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cofferdam_core::FileType;
pub(crate) use copying::Copying;
#[cfg(test)]
pub(crate) use copying::copy_dirty_files;
pub(crate) use enclosing::EnclosingRepository;
pub(crate) use ignored::IgnoreRules;
pub(crate) use originals::Originals;

use crate::blocking::Job;
use crate::changes::node::Node;
use crate::changes::spool::Spool;
use crate::entry::{join, parent_of};
use crate::format::StoredPath;
use crate::git::Git;
use crate::git::index::{self, FileSummary};
use crate::git::repository::Repository;
use crate::scan::Listed;
use crate::{HostWorkspace, Status, Timestamp};

/// The paths of one index, each with the id of its object.
type Tracked = HashMap<PathBuf, (FileSummary, String)>;

pub(crate) struct Bases<'a> {
    pub(crate) workspace: &'a HostWorkspace,
    originals: &'a Originals,
    job: &'a Job,
    /// The tracked files of each work tree. Each index is read when it is first needed.
    tracked: HashMap<&'a Path, Tracked>,
}

impl<'a> Bases<'a> {
    pub(crate) fn new(
        workspace: &'a HostWorkspace,
        originals: &'a Originals,
        job: &'a Job,
    ) -> Self {
        Self { workspace, originals, job, tracked: HashMap::new() }
    }

    /// The base of a path, with a file's content copied into the spool.
    pub(crate) fn find(&mut self, path: &Path, listed: Listed, spool: &Spool) -> io::Result<Node> {
        if let Some(mode) = self.workspace.listing.directory_mode(path) {
            return Ok(Node::Directory { mode });
        }
        if !matches!(listed.file_type, FileType::File | FileType::Symlink) {
            return Ok(Node::Special);
        }
        // The host's own file has credentials in it, which must not be copied anywhere.
        if let Some(Some(shown)) = self.workspace.edits.get(path).filter(|_| !index::is_index(path))
        {
            let status = self.workspace.directory.status(path)?;
            let mode = status.map_or(0o644, |status| status.mode & 0o777);
            let content = spool.store(&shown[..], self.job)?;
            return Ok(Node::File { mode, modified: Timestamp::default(), content });
        }
        if let Some(node) = self.copy_from_host(path, listed, spool)? {
            return Ok(node);
        }
        if let Some(node) = self.originals.copy_into(path, spool, self.job)? {
            return Ok(node);
        }
        let from_git = if listed.file_type == FileType::File {
            self.copy_from_git(path, spool)?
        } else {
            None
        };
        Ok(from_git.unwrap_or(Node::Unknown { is_link: listed.file_type == FileType::Symlink }))
    }

    /// Returns `None` if the host has changed the file, or it cannot be read.
    fn copy_from_host(
        &self,
        path: &Path,
        listed: Listed,
        spool: &Spool,
    ) -> io::Result<Option<Node>> {
        let workspace = self.workspace;
        let is_unchanged = |status: &Status| workspace.is_as_listed(path, listed, status);
        if listed.file_type == FileType::Symlink {
            let Ok(target) = workspace.directory.read_link(path) else { return Ok(None) };
            let status = workspace.directory.status(path)?;
            return Ok(status.filter(is_unchanged).map(|_| Node::Symlink(StoredPath(target))));
        }
        let Ok(file) = workspace.directory.open_file(path) else { return Ok(None) };
        if !is_unchanged(&Status::of_file(&file)?) {
            return Ok(None);
        }
        let content = spool.store(&file, self.job)?;
        // Checked again, because the user may have written it while it was copied.
        let status = Status::of_file(&file)?;
        let node = Node::File { mode: status.mode & 0o777, modified: status.modified, content };
        Ok(is_unchanged(&status).then_some(node))
    }

    fn copy_from_git(&mut self, path: &Path, spool: &Spool) -> io::Result<Option<Node>> {
        let Some(repository) = self.repository_of(path).filter(|_| self.originals.was_clean(path))
        else {
            return Ok(None);
        };
        let Some((summary, id)) = self.tracked_entry(path).cloned() else { return Ok(None) };
        let holder = self.workspace.holder_of(repository);
        let git = Git::of_user(
            &join(holder.root(), &repository.git_directory()),
            &join(self.workspace.root(), &repository.work_tree),
            repository.is_sha256,
        );
        let read =
            git.stream(&["cat-file", "blob", &id], io::empty(), |blob| spool.store(blob, self.job));
        let content = match read {
            Ok(content) => content,
            // git has pruned the object, or is not there to ask.
            Err(error)
                if matches!(error.kind(), io::ErrorKind::Other | io::ErrorKind::NotFound) =>
            {
                return self.job.check().map(|()| None);
            }
            Err(error) => return Err(error),
        };
        // Converted line ends change the size. A filter might not, so a file with one is copied instead.
        if content.length != u64::from(summary.size) {
            return Ok(None);
        }
        // git keeps only the executable bit, so the rest of the mode is taken to be as it is now.
        let mode_now = self.workspace.directory.status(path)?.map(|status| status.mode & 0o777);
        let usual_mode = if summary.is_executable { 0o755 } else { 0o644 };
        let mode = mode_now.filter(|mode| (mode & 0o100 != 0) == summary.is_executable);
        Ok(Some(Node::File {
            mode: mode.unwrap_or(usual_mode),
            modified: Timestamp::default(),
            content,
        }))
    }

    /// The content at the start of a small file that may not exist, such as a `.gitignore`.
    pub(crate) fn read(&mut self, path: &Path) -> Option<Vec<u8>> {
        const LARGEST: u64 = 16 << 20;
        let listed =
            self.workspace.listing.get(path).filter(|listed| listed.file_type == FileType::File)?;
        if let Ok(content) = self.workspace.directory.read(path, LARGEST)
            && let Ok(Some(status)) = self.workspace.directory.status(path)
            && self.workspace.is_as_listed(path, listed, &status)
        {
            return Some(content);
        }
        let spool = Spool::nameless(&cofferdam_leftovers::temporary_directory());
        let blob = self.find(path, listed, &spool).ok()?.content()?;
        let mut content = Vec::new();
        spool.reader(blob).take(LARGEST).read_to_end(&mut content).ok()?;
        Some(content)
    }

    /// The innermost repository whose work tree holds the path.
    pub(crate) fn repository_of(&self, path: &Path) -> Option<&'a Repository> {
        // The repositories are sorted by depth.
        let mut repositories = self.workspace.repositories.iter().rev();
        repositories.find(|repository| parent_of(path).starts_with(&repository.work_tree))
    }

    /// A repository's index at the start. Nothing if it had none, or that is not known.
    pub(crate) fn start_index(&self, repository: &Repository) -> Option<Vec<u8>> {
        if let Some(content) = repository.read_held_index() {
            return Some(content);
        }
        if let Some(content) = self.originals.read(&repository.work_tree.join(".git/index")) {
            return Some(content);
        }
        let holder = self.workspace.holder_of(repository);
        let path = repository.index_path();
        // Failing both, the present index is the best base. It only decides which entries are staged.
        holder.listing.get(&path)?;
        holder.directory.read(&path, index::LARGEST).ok()
    }

    fn tracked_entry(&mut self, path: &Path) -> Option<&(FileSummary, String)> {
        let repository = self.repository_of(path)?;
        if !self.tracked.contains_key(&*repository.work_tree) {
            let mut tracked = Tracked::new();
            index::entries(&self.start_index(repository).unwrap_or_default(), |entry| {
                tracked.insert(entry.path.into(), (entry.summary(), entry.object_id()));
            });
            self.tracked.insert(&repository.work_tree, tracked);
        }
        self.tracked
            .get(&*repository.work_tree)?
            .get(path.strip_prefix(&repository.work_tree).ok()?)
    }

    pub(crate) fn is_tracked(&mut self, path: &Path) -> bool {
        self.tracked_entry(path).is_some()
    }
}
