//! Turns what a sandbox wrote in a git directory into commits, moved refs and staged entries.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_core::{Error, Result};
use sha2::{Digest, Sha256};

use super::quarantine::{Quarantine, place_of_object};
use super::repository::{RefFiles, Repository};
use super::state::{DETACHED, IndexUpdate, RefUpdate, RepositoryChange, State};
use super::{Git, index};
use crate::blocking::Job;
use crate::changes::candidates::Candidates;
use crate::changes::spool::{Blob, Spool};
use crate::entry::join;
use crate::format::StoredPath;
use crate::{Entry, EntryKind, EntrySink, HostWorkspace, SandboxFiles};

const LONGEST_SUBJECT: usize = 200;
/// The most that is held in memory of a repository's refs and index.
const LARGEST_STATE: usize = 512 << 20;

/// What is remembered of one repository from one collection to the next.
#[derive(Default, Clone)]
pub(crate) struct ExportCache {
    /// What the sandbox had at the last apply, which then counts as its start.
    applied: Option<Arc<State>>,
    /// A digest of the sandbox's refs and index, and what came of them.
    last: Option<([u8; 32], Option<Exported>)>,
}

impl ExportCache {
    pub(crate) fn note_applied(&mut self, state: Arc<State>) {
        self.applied = Some(state);
        self.last = None;
    }

    /// Call this when the spool that holds the pack is replaced.
    pub(crate) fn forget_pack(&mut self) {
        self.last = None;
    }
}

#[derive(Clone)]
pub(crate) struct Exported {
    pub(crate) change: RepositoryChange,
    pub(crate) after: Arc<State>,
}

/// Why there are no commits to show.
pub(crate) enum ExportError {
    /// The sandbox has removed or damaged its repository. The rest of its work is not affected.
    Unsound(io::Error),
    Other(Error),
}

impl From<Error> for ExportError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<io::Error> for ExportError {
    fn from(error: io::Error) -> Self {
        // What the operating system refuses, such as room on the disk, is no fault of the repository.
        match error.raw_os_error() {
            Some(_) => Self::Other(Error::io("read the commits of", "the sandbox", error)),
            None => Self::Unsound(error),
        }
    }
}

pub(crate) struct Export<'a> {
    pub(crate) workspace: &'a HostWorkspace,
    pub(crate) repository: &'a Repository,
    pub(crate) files: &'a dyn SandboxFiles,
    /// Where the sandbox has the tree that holds the git directory.
    pub(crate) root: &'a Path,
    /// The repository's bookkeeping files that may have changed, by path in that tree.
    pub(crate) candidates: &'a Candidates,
    pub(crate) start_index: Option<Vec<u8>>,
    pub(crate) is_contested: bool,
    /// Whether the host has the commits already, so that they are only described.
    pub(crate) is_direct: bool,
    /// The most bytes of objects to take.
    pub(crate) budget: u64,
    pub(crate) temporary_directory: &'a Path,
    pub(crate) spool: &'a Spool,
    pub(crate) job: &'a Job,
}

impl Export<'_> {
    pub(crate) fn run(&self, cache: &mut ExportCache) -> Result<Option<Exported>, ExportError> {
        let before = self.files_at_start();
        let after = self.files_now(&before)?;
        let digest = self.digest(&after);
        if cache.applied.is_none() && digest == self.digest(&before) {
            return Ok(None);
        }
        if let Some((last_digest, exported)) = &cache.last
            && *last_digest == digest
        {
            return Ok(exported.clone());
        }
        let exported = self.compare(&before, &after, cache.applied.clone())?;
        cache.last = Some((digest, exported.clone()));
        Ok(exported)
    }

    fn index_key(&self) -> StoredPath {
        StoredPath(self.repository.own.join("index"))
    }

    fn files_at_start(&self) -> RefFiles {
        let mut files = self.repository.ref_files.clone();
        files.extend(self.start_index.clone().map(|content| (self.index_key(), content)));
        files
    }

    /// The files of the start, with those laid over them that the sandbox has written or removed.
    fn files_now(&self, at_start: &RefFiles) -> Result<RefFiles> {
        let common = &self.repository.common;
        let mut files = at_start.clone();
        let mut wanted = Vec::new();
        for (path, candidate) in self.candidates {
            let Ok(relative) = path.strip_prefix(common) else { continue };
            if self.repository.is_ref_file(relative) || self.is_part_of_index(relative) {
                files.remove(&StoredPath(relative.into()));
                wanted.extend(candidate.is_file().then(|| path.clone()));
            }
        }
        let mut sink =
            MemorySink { awaited: wanted.iter().cloned().collect(), ..MemorySink::default() };
        self.files.fetch(self.root, &wanted, &mut sink, self.job)?;
        for (path, content) in sink.files {
            files.insert(StoredPath(path.strip_prefix(common).unwrap_or(&path).into()), content);
        }
        Ok(files)
    }

    fn is_part_of_index(&self, relative: &Path) -> bool {
        let name = relative.file_name().unwrap_or_default().as_bytes();
        relative.parent() == Some(&self.repository.own)
            && (name == b"index" || name.starts_with(b"sharedindex."))
    }

    fn digest(&self, files: &RefFiles) -> [u8; 32] {
        let mut hasher = Sha256::new();
        for (path, content) in files {
            hasher.update(Sha256::digest(path.0.as_os_str().as_bytes()));
            if *path == self.index_key() {
                hasher.update(index::staged_digest(content))
            } else {
                hasher.update(Sha256::digest(content))
            }
        }
        hasher.finalize().into()
    }

    fn compare(
        &self,
        before_files: &RefFiles,
        after_files: &RefFiles,
        applied: Option<Arc<State>>,
    ) -> Result<Option<Exported>, ExportError> {
        if !after_files.contains_key(&StoredPath(self.repository.own.join("HEAD"))) {
            return Err(io::Error::other("the sandbox has removed the repository").into());
        }
        let holder = self.workspace.holder_of(self.repository);
        let host_common = join(holder.root(), &self.repository.common);
        let quarantine = Quarantine::new(self.temporary_directory, self.repository, &host_common)?;
        let git =
            quarantine.view("after", &self.repository.with_shared_indexes(holder, after_files))?;
        let objects = self.candidates.iter();
        let objects =
            objects.filter(|(path, found)| found.is_file() && place_of_object(path).is_some());
        let sizes = objects.clone().filter_map(|(_, found)| Some(found.now.as_ref()?.size));
        if sizes.fold(0, u64::saturating_add) > self.budget {
            return Err(io::Error::other("its objects are far larger than the disk limit").into());
        }
        let objects: Vec<PathBuf> = objects.map(|(path, _)| path.clone()).collect();
        self.files.fetch(self.root, &objects, &mut quarantine.object_sink(), self.job)?;
        quarantine.index_packs(&git)?;

        let after = Arc::new(State::read(&git)?);
        let before = match applied {
            Some(applied) => applied,
            None => {
                let view = quarantine
                    .view("before", &self.repository.with_shared_indexes(holder, before_files))?;
                Arc::new(State::read(&view)?)
            }
        };
        let host = self.host_state();
        let mut change = self.differences(&before, &after, host.as_ref());
        if change.refs.is_empty()
            && change.index.is_empty()
            && before.head.branch == after.head.branch
        {
            return Ok(None);
        }

        // What the host has already is neither packed nor listed as new.
        let known = [Some(&*before), host.as_ref()].into_iter().flatten();
        let known = known.flat_map(|state| state.refs.values().chain(&state.head.commit));
        let exclusions = self.exclusions(&git, known.cloned().collect())?;
        if !self.is_direct {
            change.pack = self.verified_pack(&quarantine, &git, &change, &exclusions)?;
        }
        self.describe(&git, &mut change, &exclusions)?;
        Ok(Some(Exported { change, after }))
    }

    fn host_git_directory(&self) -> PathBuf {
        join(self.workspace.holder_of(self.repository).root(), &self.repository.git_directory())
    }

    fn host_git(&self) -> Option<Git> {
        // A sandbox that writes the host's directory could have written its configuration too.
        let work_tree = join(self.workspace.root(), &self.repository.work_tree);
        (!self.is_direct).then(|| {
            Git::of_user(&self.host_git_directory(), &work_tree, self.repository.is_sha256)
        })
    }

    /// Returns `None` if the host's repository cannot be read now, which only makes the result
    /// larger.
    fn host_state(&self) -> Option<State> {
        State::read(&self.host_git()?).ok()
    }

    /// Through an overlay, a sandbox sees what the user does meanwhile, and git may copy that into the
    /// sandbox's own files. So what equals the host's present state is no change.
    fn differences(&self, before: &State, after: &State, host: Option<&State>) -> RepositoryChange {
        let mut refs = Vec::new();
        let update = |name: &str, before: Option<&String>, after: Option<&String>| RefUpdate {
            name: name.into(),
            before: before.cloned(),
            after: after.cloned(),
            commits: Vec::new(),
            paths: Vec::new(),
            touches_hidden: false,
        };
        let names: BTreeSet<&String> = before.refs.keys().chain(after.refs.keys()).collect();
        for name in names {
            let now = after.refs.get(name);
            if now != before.refs.get(name) && host.is_none_or(|host| host.refs.get(name) != now) {
                refs.push(update(name, before.refs.get(name), now));
            }
        }
        // A switch of branch changes files too, so the rules must see it as they see a move.
        let is_switched = after.head.branch.is_none() || after.head.branch != before.head.branch;
        let is_listed = refs.iter().any(|update| Some(&update.name) == after.head.branch.as_ref());
        if is_switched && !is_listed && after.head.commit != before.head.commit {
            refs.push(update(DETACHED, before.head.commit.as_ref(), after.head.commit.as_ref()));
        }

        let mut index = Vec::new();
        let paths: BTreeSet<&PathBuf> = before.index.keys().chain(after.index.keys()).collect();
        for path in paths {
            let now = after.staged(path);
            let is_news =
                now != before.staged(path) && host.is_none_or(|host| host.staged(path) != now);
            if is_news && !after.is_unmerged(path) && !self.is_concealed(path) {
                let before = before.staged(path).cloned();
                index.push(IndexUpdate { path: path.clone(), before, after: now.cloned() });
            }
        }
        let linked = self.repository.is_linked.then(|| StoredPath(self.host_git_directory()));
        RepositoryChange {
            work_tree: self.repository.work_tree.clone(),
            is_sha256: self.repository.is_sha256,
            linked_git_directory: linked,
            head_before: before.head.clone(),
            head_after: after.head.clone(),
            is_head_withheld: false,
            is_contested: self.is_contested,
            refs,
            index,
            pack: None,
        }
    }

    /// Whether a path of the work tree is hidden, or a file there would take a hidden one's place.
    fn is_concealed(&self, path: &Path) -> bool {
        let path = self.repository.work_tree.join(path);
        let is_submodule =
            || self.workspace.repositories.iter().any(|other| other.work_tree == path);
        self.workspace.hides(&path) || (self.workspace.holds_concealed(&path) && !is_submodule())
    }

    /// The lines that tell git to stop at what the host has. An id that git has pruned is left out.
    fn exclusions(&self, git: &Git, mut known: BTreeSet<String>) -> io::Result<String> {
        if let Some(host) = self.host_git() {
            let remotes = host.text(&["for-each-ref", "--format=%(objectname)", "refs/remotes"]);
            known.extend(remotes.unwrap_or_default().lines().map(str::to_owned));
        }
        let asked: String = known.iter().map(|id| format!("{id}\n")).collect();
        let answer = git.bytes(&["cat-file", "--batch-check=%(objectname)"], asked.as_bytes())?;
        let answer = String::from_utf8_lossy(&answer);
        Ok(answer.lines().filter(|line| !line.contains(' ')).map(|id| format!("^{id}\n")).collect())
    }

    /// Packs the new objects, and leaves only their verified copies in the quarantine. Otherwise a
    /// forged object could make the commits look other than they will on the host.
    fn verified_pack(
        &self,
        quarantine: &Quarantine<'_>,
        git: &Git,
        change: &RepositoryChange,
        exclusions: &str,
    ) -> io::Result<Option<Blob>> {
        // A pack with no object has only its heading and its checksum.
        let empty_length = 12 + if self.repository.is_sha256 { 32 } else { 20 };
        let wanted: String = change.new_ids().map(|id| format!("{id}\n")).collect();
        let revisions = wanted + exclusions;
        let arguments = ["pack-objects", "--revs", "--stdout", "--quiet"];
        let pack =
            git.stream(&arguments, revisions.as_bytes(), |pack| self.spool.store(pack, self.job))?;
        quarantine.forget_objects()?;
        let pack = (pack.length > empty_length).then_some(pack);
        if let Some(pack) = pack {
            git.bytes(&["index-pack", "--stdin", "--fsck-objects"], self.spool.reader(pack))?;
        }
        git.bytes(&["rev-list", "--objects", "--quiet", "--stdin"], revisions.as_bytes())?;
        Ok(pack)
    }

    /// Adds each ref's new commits, and the paths that it touches.
    fn describe(
        &self,
        git: &Git,
        change: &mut RepositoryChange,
        exclusions: &str,
    ) -> io::Result<()> {
        let head_paths = match (&change.head_before.commit, &change.head_after.commit) {
            (Some(before), Some(after)) if before != after => paths_between(git, before, after)?,
            _ => BTreeSet::new(),
        };
        change.is_head_withheld = head_paths.iter().any(|path| self.is_concealed(path));
        for update in &mut change.refs {
            self.job.check()?;
            let Some(after) = &update.after else { continue };
            let revisions = format!("{after}\n{exclusions}");
            update.commits = subjects(git, &revisions)?;
            let mut paths = BTreeSet::new();
            if !update.commits.is_empty() {
                let arguments = [
                    "log",
                    "--stdin",
                    "-z",
                    "--format=",
                    "--name-only",
                    "--no-renames",
                    "-c",
                    "--root",
                ];
                paths = split_paths(&git.bytes(&arguments, revisions.as_bytes())?);
            }
            if let Some(before) =
                update.before.as_ref().filter(|_| update.name.starts_with("refs/heads/"))
            {
                paths.extend(paths_between(git, before, after)?);
            }
            update.touches_hidden = paths.iter().any(|path| self.is_concealed(path));
            if update.name == DETACHED || Some(&update.name) == change.head_after.branch.as_ref() {
                paths.extend(head_paths.iter().cloned());
            }
            let work_tree = &self.repository.work_tree;
            update.paths = paths.iter().map(|path| StoredPath(work_tree.join(path))).collect();
        }
        Ok(())
    }
}

fn subjects(git: &Git, revisions: &str) -> io::Result<Vec<(String, String)>> {
    let log = git.bytes(&["log", "--stdin", "-z", "--format=%H %s"], revisions.as_bytes())?;
    let log = String::from_utf8_lossy(&log);
    let commits = log.split('\0').filter_map(|line| line.split_once(' '));
    Ok(commits
        .map(|(id, subject)| (id.into(), subject.chars().take(LONGEST_SUBJECT).collect()))
        .collect())
}

fn paths_between(git: &Git, before: &str, after: &str) -> io::Result<BTreeSet<PathBuf>> {
    let arguments = ["diff-tree", "-r", "-z", "--name-only", "--no-renames", before, after];
    Ok(split_paths(&git.bytes(&arguments, io::empty())?))
}

fn split_paths(listing: &[u8]) -> BTreeSet<PathBuf> {
    let names = listing.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    names.map(|name| OsStr::from_bytes(name).into()).collect()
}

#[derive(Default)]
struct MemorySink {
    awaited: BTreeSet<PathBuf>,
    files: BTreeMap<PathBuf, Vec<u8>>,
    current: Option<PathBuf>,
    size: usize,
}

impl EntrySink for MemorySink {
    fn entry(&mut self, entry: Entry) -> Result<()> {
        if !self.awaited.remove(&entry.path) {
            return Err(Error::Protocol("an entry that was not asked for".into()));
        }
        self.current = (entry.kind == EntryKind::File).then_some(entry.path);
        self.files.extend(self.current.clone().map(|path| (path, Vec::new())));
        Ok(())
    }

    fn content(&mut self, data: &[u8]) -> Result<()> {
        let file = self.current.as_ref().and_then(|path| self.files.get_mut(path));
        let file = file.ok_or_else(|| Error::Protocol("content with no file".into()))?;
        // What is cut off here makes git refuse the repository, which costs no other work.
        let fitting = &data[..data.len().min(LARGEST_STATE - self.size)];
        file.extend_from_slice(fitting);
        self.size += fitting.len();
        Ok(())
    }
}
