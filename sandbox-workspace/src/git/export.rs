//! Turns what a sandbox wrote in a git directory into commits, moved refs and staged entries.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_layers::format::StoredPath;
use cofferdam_layers::paths::join;
use cofferdam_layers::{Directory, RegularFile};
use cofferdam_runtime::text::command_line;

use super::change::{DETACHED, IndexUpdate, RefUpdate, RepositoryChange};
use super::control::is_object;
use super::quarantine::{Quarantine, revisions};
use super::repository::Repository;
use super::standing::{STASH, Standing};
use super::view::View;
use super::{catch_up, history, index};
use crate::state::{Origin, Part, Trees};

const MOST_NAMED: usize = 5;

/// A sandbox's work in one repository, with all that it takes to bring that home.
#[derive(Clone)]
pub(crate) struct Commits {
    pub(crate) change: RepositoryChange,
    /// Has the new objects, verified.
    pub(crate) quarantine: Arc<Quarantine>,
    /// The new objects of Git LFS, by path in the tree that holds the git directory.
    pub(crate) large_files: Vec<(PathBuf, RegularFile)>,
    /// What the sandbox's git is in the middle of, if anything.
    pub(crate) unfinished: Option<&'static str>,
    pub(crate) notes: Vec<String>,
}

impl Commits {
    /// Writes each new commit with its own patch.
    pub(crate) fn write_log(&self, out: &mut dyn Write) -> io::Result<()> {
        let commits = self.change.refs.iter().flat_map(|update| &update.commits);
        let ids: String = commits.map(|(id, _)| format!("{id}\n")).collect();
        if ids.is_empty() {
            return Ok(());
        }
        let git = View::without_refs(&self.quarantine)?.git;
        let arguments = ["log", "--stdin", "--no-walk=unsorted", "--patch", "--cc", "--no-renames"];
        git.stream(&arguments, ids.as_bytes(), |log| io::copy(log, out)).map(drop)
    }
}

/// Whether an error means that the sandbox has removed or damaged its repository, which costs it no
/// other work. What the operating system refuses, and a damaged layer, are no fault of the repository.
pub(crate) fn is_unsound(error: &io::Error) -> bool {
    error.raw_os_error().is_none() && error.kind() != ErrorKind::InvalidData
}

pub(crate) struct Export<'a> {
    pub(crate) origin: &'a Origin,
    pub(crate) repository: &'a Repository,
    pub(crate) current: &'a Trees,
    /// Whether the sandbox writes the host's directory, which then has the commits already, and may
    /// have a configuration that the sandbox wrote.
    pub(crate) is_direct: bool,
    /// The most bytes of objects to take.
    pub(crate) budget: u64,
}

impl Export<'_> {
    /// Returns `None` if the sandbox has done nothing to the repository. If it has taken in commits of
    /// the user's, the merge base is brought up to those.
    pub(crate) fn run(&self, merge_base: &mut Trees) -> io::Result<Option<Commits>> {
        let part = self.repository.part;
        if stands_alike(self.repository, &merge_base[part], &self.current[part])? {
            return Ok(None);
        }
        let commits = self.compare(merge_base)?;
        let is_news = !commits.change.is_empty() || commits.unfinished.is_some();
        Ok((is_news || !commits.notes.is_empty()).then_some(commits))
    }

    /// Works like [`run`](Self::run), and has a result even if nothing was done.
    pub(crate) fn compare(&self, merge_base: &mut Trees) -> io::Result<Commits> {
        let Self { origin, repository, .. } = *self;
        let holder = &self.current[repository.part];
        let trusted = merge_base[repository.part].clone();
        if holder.get(&repository.git_directory().join("HEAD")).is_none() {
            return Err(io::Error::other("the sandbox has removed the repository"));
        }
        let host_common = origin.host_common(repository);
        let quarantine = Quarantine::new(repository, &[&trusted], host_common.as_deref())?;
        let git = &View::new(&quarantine, holder)?.git;
        quarantine.admit(git, holder, &trusted, self.budget)?;
        let after = Standing::read(git)?;
        let of_merge_base = View::new(&quarantine, &trusted)?;
        let mut before = Standing::read_merge_base(&of_merge_base.git)?;
        let mut change = self.differences(&before, &after);
        if !self.is_direct && !change.is_empty() {
            let known = before.tips().map(String::as_str);
            quarantine.verify(git, &revisions(git, change.new_ids(), known)?)?;
            if catch_up::catch_up(self, &quarantine, &of_merge_base, &before, &after, merge_base)? {
                before = Standing::read_merge_base(&of_merge_base.git)?;
                change = self.differences(&before, &after);
            }
        }
        if !change.is_empty() {
            let tips = change.refs.iter().filter_map(|update| update.after.as_deref());
            let new = revisions(git, tips, before.tips().map(String::as_str))?;
            history::describe(git, &mut change, &new, &|path| self.is_concealed(path))?;
        }

        let is_new = |(path, _): &(PathBuf, _)| is_object(path) && trusted.get(path).is_none();
        let large_files = holder.files_beneath(&repository.common.join("lfs")).into_iter();
        let is_own_operation = repository.unfinished(&trusted).is_none() || !change.is_empty();
        Ok(Commits {
            large_files: large_files.filter(is_new).map(|(path, it)| (path, it.clone())).collect(),
            unfinished: repository.unfinished(holder).filter(|_| is_own_operation),
            notes: note_on_other_refs(&before, &after).into_iter().collect(),
            change,
            quarantine: Arc::new(quarantine),
        })
    }

    fn differences(&self, before: &Standing, after: &Standing) -> RepositoryChange {
        let mut refs = Vec::new();
        let names: BTreeSet<&String> = before.refs.keys().chain(after.refs.keys()).collect();
        for name in names.into_iter().filter(|name| before.refs.get(*name) != after.refs.get(*name))
        {
            refs.push(RefUpdate::new(name, before.refs.get(name), after.refs.get(name)));
        }
        let new_stashes = after.stashes.iter().filter(|id| !before.stashes.contains(id));
        refs.extend(new_stashes.map(|id| RefUpdate::new(STASH, None, Some(id))));
        // A switch of branch changes files too, so the rules must see it as they see a move.
        let is_listed = refs.iter().any(|update| Some(&update.name) == after.head.branch.as_ref());
        if !is_listed && after.head.commit != before.head.commit {
            refs.push(RefUpdate::new(
                DETACHED,
                before.head.commit.as_ref(),
                after.head.commit.as_ref(),
            ));
        }

        let mut index = Vec::new();
        for path in before.index.changed_in(&after.index) {
            if !self.is_concealed(path) {
                index.push(IndexUpdate {
                    path: path.into(),
                    before: before.index.get(path).cloned(),
                    after: after.index.get(path).cloned(),
                });
            }
        }

        let linked =
            self.origin.linked_git.as_ref().filter(|_| self.repository.part == Part::LinkedGit);
        let linked = linked.map(|root| StoredPath(join(&root.0, &self.repository.git_directory())));
        RepositoryChange {
            work_tree: self.repository.work_tree.clone(),
            is_sha256: self.repository.is_sha256,
            linked_git_directory: linked,
            head_before: before.head.clone(),
            head_after: after.head.clone(),
            head_paths: Vec::new(),
            is_head_withheld: false,
            refs,
            index,
        }
    }

    pub(super) fn is_concealed(&self, path: &Path) -> bool {
        self.origin.conceals(&self.repository.work_tree.join(path))
    }
}

/// Whether two trees have the same refs and stage the same files, as far as that shows without git.
pub(crate) fn stands_alike(
    repository: &Repository,
    first: &Directory,
    second: &Directory,
) -> io::Result<bool> {
    let [first_files, second_files] = [first, second].map(|tree| repository.state_files(tree));
    if first_files.len() != second_files.len()
        || repository.unfinished(first) != repository.unfinished(second)
    {
        return Ok(false);
    }
    for ((path, first), (other_path, second)) in first_files.iter().zip(&second_files) {
        if path != other_path {
            return Ok(false);
        }
        let stages_the_same = || -> io::Result<bool> {
            let is_index = *path == repository.index_path() && first.is_kept() && second.is_kept();
            let digest = |file: &RegularFile| file.read(path).map(|it| index::staged_digest(&it));
            Ok(is_index && second.size <= index::LARGEST && digest(first)? == digest(second)?)
        };
        if !first.has_same_bytes(second, path)? && !stages_the_same()? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// What a remote has, the user's own git can fetch. Any other ref that stays behind is named.
fn note_on_other_refs(before: &Standing, after: &Standing) -> Option<String> {
    let is_news = |(name, id): &(&String, &String)| {
        !name.starts_with("refs/remotes/") && before.other_refs.get(*name) != Some(id)
    };
    let names = after.other_refs.iter().filter(is_news).map(|(name, _)| name);
    let names = command_line(names.take(MOST_NAMED));
    (!names.is_empty()).then(|| {
        format!("only branches, tags, notes and stashes come home, and not refs such as {names}")
    })
}
