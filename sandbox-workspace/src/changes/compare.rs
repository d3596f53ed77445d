//! Finds the paths at which a sandbox really differs from its merge base, and judges each.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use cofferdam_layers::paths::{join, parent_of};
use cofferdam_layers::{Content, Directory, Node, Unequal};
use cofferdam_runtime::text::first_few;
use cofferdam_runtime::{Error, Result, Withheld, WorkStage};

use super::ignored::IgnoreRules;
use super::repositories::Repositories;
use super::{Basis, Changeset, Difference, are_alike, is_directory};
use crate::WriteMode;
use crate::blocking::Job;
use crate::git::control::{is_control_file, is_within_jj, within_git};
use crate::git::enclosing::EnclosingRepository;
use crate::git::hooks::RunByGit;
use crate::git::index;
use crate::private::temporary_layers;
use crate::state::{Part, State, Trees};

/// Holes cost no room on the host, only time. This many of their bytes count as one.
pub(crate) const HOLE_DISCOUNT: u64 = 16;

pub(crate) struct Comparison<'a> {
    pub(crate) state: &'a State,
    pub(crate) write_mode: WriteMode,
    pub(crate) disk_limit: u64,
    pub(crate) job: &'a Job,
}

/// The most that is taken from a sandbox. Sparse files cost it nothing, so its disk limit alone would
/// not protect the host.
pub(crate) fn budget(disk_limit: u64) -> u64 {
    disk_limit.saturating_mul(2)
}

impl Comparison<'_> {
    pub(crate) fn run(&self) -> Result<Changeset> {
        self.job.begin(WorkStage::Collecting);
        let current = self.state.current.trees();
        let mut merge_base = self.state.merge_base.trees();
        let repositories = Repositories::export(self, &current, &mut merge_base)?;
        let mut differences = Vec::new();
        if self.write_mode != WriteMode::CommitsOnly {
            for found in merge_base[Part::Workspace].compare(&current[Part::Workspace]) {
                let path = found.path.clone();
                let judged = self.judge(found, &repositories);
                differences.extend(judged.map_err(|error| Error::io("compare", path, error))?);
            }
        }
        if !differences.is_empty() {
            self.withhold_what_git_runs(&mut differences, &merge_base, &current)?;
        }
        if self.write_mode != WriteMode::Mirrored && !differences.is_empty() {
            self.mark_ignored(&mut differences, &repositories, &merge_base);
        }
        differences.extend(repositories.left_out);
        differences.sort_by(|first, second| first.path.cmp(&second.path));

        let mut changeset = Changeset {
            differences,
            repositories: repositories.exported,
            notes: repositories.notes,
            basis: Some(Basis { state: self.state.clone(), merge_base }),
            ..Changeset::default()
        };
        if changeset.differences.iter().any(|found| is_within_jj(&found.path)) {
            changeset
                .notes
                .push(".jj is withheld, because jj takes the sandbox's commits from git".into());
        }
        if self.write_mode == WriteMode::Isolated {
            changeset.notes.extend(note_on_staged_files(&changeset));
        }
        if !changeset.differences.is_empty() {
            changeset.describe_repository(&self.state.origin);
        }
        Ok(changeset)
    }

    /// Returns `None` if the path is no change, or must not be reported.
    fn judge(
        &self,
        found: Unequal<'_>,
        repositories: &Repositories,
    ) -> io::Result<Option<Difference>> {
        self.job.count_file()?;
        let origin = &self.state.origin;
        let Unequal { path, old, new } = found;
        let is_direct = self.write_mode == WriteMode::Direct;
        let is_edited = origin.edited.contains(&*path) && !index::is_index(&path);
        let stays = || origin.holds_concealed(&path) || matches!(old, Some(Node::Special));
        // What covers a secret in a mounted directory is new, but the sandbox cannot have written it.
        let is_cover = is_direct && (is_edited || origin.hidden.contains(&*path));
        if is_cover || (new.is_none() && stays()) || repositories.covers(origin, &path, new) {
            return Ok(None);
        }
        let withheld = match new {
            _ if is_edited || origin.hides(&path) => Some(Withheld::HiddenOnHost),
            Some(Node::Directory(directory)) if directory.is_cut_off => Some(Withheld::TooDeep),
            Some(Node::File(file)) if matches!(file.content, Content::TooLarge) => {
                Some(Withheld::TooLarge)
            }
            Some(Node::File(file)) if file.size / HOLE_DISCOUNT > budget(self.disk_limit) => {
                Some(Withheld::TooLarge)
            }
            Some(Node::File(_)) if repositories.is_unsound(&path) => Some(Withheld::Repository),
            _ => None,
        };
        let is_same_directory = is_direct
            && old.zip(new).is_some_and(|(old, new)| {
                old.as_directory().is_some() && new.as_directory().is_some()
            });
        if is_same_directory || are_alike(&path, old, new)? {
            return Ok(None);
        }
        let mut difference = Difference::new(path, old.cloned(), new.cloned());
        if withheld.is_none()
            && index::is_index(&difference.path)
            && !self.settle_index(&mut difference)?
        {
            return Ok(None);
        }
        difference.withheld = withheld.or_else(|| danger_of(&difference));
        Ok(Some(difference))
    }

    /// Outside `.git`, the host's git runs what its settings name, and what looks like a bare repository.
    fn withhold_what_git_runs(
        &self,
        differences: &mut [Difference],
        merge_base: &Trees,
        current: &Trees,
    ) -> Result<()> {
        let origin = &self.state.origin;
        let mut run_by_git = RunByGit::default();
        if let Some(root) = origin.directory.as_ref().map(|directory| directory.path()) {
            let own = origin.repositories.iter().map(|found| join(&root, &found.work_tree));
            let enclosing = EnclosingRepository::find(&root).map(|found| found.work_tree);
            let found = RunByGit::find(&root, own.chain(enclosing));
            run_by_git =
                found.map_err(|error| Error::io("ask git for its hooks in", &root, error))?;
        }
        let [old_tree, new_tree] = [merge_base, current].map(|trees| &trees[Part::Workspace]);
        let mut bare: Option<(PathBuf, Vec<PathBuf>)> = None;
        for Difference { path, old, new, withheld, .. } in differences {
            let has_file =
                [&*old, &*new].into_iter().any(|node| node.is_some() && !is_directory(node));
            if withheld.is_some() || !has_file || within_git(path).is_some() {
                continue;
            }
            // Neighbours have the same directories above them, so those are looked at once.
            bare.take_if(|(directory, _)| directory != parent_of(path));
            let (_, repositories) = bare.get_or_insert_with(|| {
                let above =
                    path.ancestors().skip(1).filter(|above| is_bare_repository(new_tree, above));
                (parent_of(path).into(), above.map(Path::to_owned).collect())
            });
            // Mere data can complete a repository whose configuration an earlier apply has brought.
            let is_control = |repository: &PathBuf| {
                let within = Path::new(".git").join(path.strip_prefix(repository).unwrap_or(path));
                !is_bare_repository(old_tree, repository) || is_control_file(&within)
            };
            let is_link_on_the_way =
                matches!(new, Some(Node::Symlink(_))) && run_by_git.is_reached_through(path);
            if run_by_git.contains(path)
                || is_link_on_the_way
                || repositories.iter().any(is_control)
            {
                *withheld = Some(Withheld::GitControlFile);
            }
        }
        Ok(())
    }

    /// Settles an index that is applied as a plain file. Returns whether it stages anything else.
    fn settle_index(&self, Difference { path, old, new, .. }: &mut Difference) -> io::Result<bool> {
        let Some(Node::File(new)) = new else { return Ok(true) };
        if !new.is_kept() || new.size > index::LARGEST {
            return Ok(true);
        }
        let content = new.read(path)?;
        if let Some(old) = old.as_ref().and_then(Node::as_file).filter(|old| old.is_kept())
            && index::staged_digest(&old.read(path)?) == index::staged_digest(&content)
        {
            return Ok(false);
        }
        // The marks that we set for the sandbox must not reach the host's index.
        let work_tree = parent_of(parent_of(path));
        let is_hidden = |tracked: &Path| self.state.origin.hides(&work_tree.join(tracked));
        if let Some(unmarked) = index::assume_unchanged(content, false, is_hidden) {
            *new = temporary_layers().draft().add(path, new.mode, &unmarked[..])?;
        }
        Ok(true)
    }

    fn mark_ignored(
        &self,
        differences: &mut [Difference],
        repositories: &Repositories,
        merge_base: &Trees,
    ) {
        let mut rules = IgnoreRules::new(&self.state.origin, merge_base);
        let staged = repositories.exported.iter().flat_map(|exported| exported.change.paths());
        let mut needed: HashSet<PathBuf> = staged.collect();
        // Children come first here, so that a directory is not ignored if anything in it is not.
        for difference in differences.iter_mut().rev() {
            let Difference { path, old, new, .. } = &*difference;
            let is_directory = is_directory(if new.is_some() { new } else { old });
            if !needed.contains(path) && rules.is_ignored(path, is_directory) {
                difference.is_ignored = true;
            } else if !needed.contains(parent_of(path)) {
                needed.extend(path.ancestors().skip(1).map(Path::to_owned));
            }
        }
        // A file cannot take the place of a directory unless all in that goes, ignored or not.
        let mut replaced: Option<PathBuf> = None;
        for difference in differences {
            if replaced.as_ref().is_some_and(|directory| difference.path.starts_with(directory)) {
                difference.is_ignored = false;
            } else if !difference.is_ignored
                && is_directory(&difference.old)
                && difference.new.is_some()
            {
                replaced = (!is_directory(&difference.new)).then(|| difference.path.clone());
            }
        }
    }
}

/// git takes such a directory for a repository, whatever its name.
fn is_bare_repository(tree: &Directory, path: &Path) -> bool {
    let Some(directory) = tree.directory(path) else { return false };
    let has = |name: &str| directory.child(name.as_ref()).is_some();
    has("HEAD") && (has("commondir") || (has("objects") && has("refs")))
}

/// The next commit would take in what is only staged, and no other list names that.
fn note_on_staged_files(changeset: &Changeset) -> Option<String> {
    let mut staged = Vec::new();
    for change in changeset.repositories.iter().map(|commits| &commits.change) {
        let committed =
            change.refs.iter().flat_map(|update| &update.paths).chain(&change.head_paths);
        let mut named: HashSet<&PathBuf> = committed.map(|path| &path.0).collect();
        named.extend(changeset.differences.iter().map(|found| &found.path));
        for update in &change.index {
            let [before, after] =
                [&update.before, &update.after].map(|it| it.as_ref().map(|it| &it.id));
            let path = change.work_tree.join(&update.path);
            if before != after && !named.contains(&path) {
                staged.push(path);
            }
        }
    }
    (!staged.is_empty())
        .then(|| format!("staged, with no change to the file itself: {}", first_few(&staged)))
}

/// Why a change must be withheld, as far as the change itself shows.
pub(crate) fn danger_of(Difference { path, old, new, .. }: &Difference) -> Option<Withheld> {
    let is_link_in_git = matches!(new, Some(Node::Symlink(_))) && within_git(path).is_some();
    let has_no_file = [old, new].into_iter().all(|node| node.is_none() || is_directory(node));
    if matches!(new, Some(Node::Special)) {
        Some(Withheld::SpecialFile)
    } else if is_link_in_git || is_within_jj(path) || (!has_no_file && is_control_file(path)) {
        Some(Withheld::GitControlFile)
    } else {
        None
    }
}
