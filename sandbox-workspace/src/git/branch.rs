//! Puts all of a sandbox's work on one branch of the user's repository, and touches nothing else.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use cofferdam_layers::HostDir;
use cofferdam_runtime::text::printable;

use super::change::DETACHED;
use super::commit::commit_files;
use super::export::Commits;
use super::target::TargetRepository;
use crate::state::Trees;

pub(crate) struct BranchWork<'a> {
    pub(crate) commits: &'a Commits,
    pub(crate) current: &'a Trees,
    /// The changed paths of the workspace that belong to this repository.
    pub(crate) paths: BTreeSet<PathBuf>,
    pub(crate) branch: &'a str,
    pub(crate) work_id: &'a str,
}

/// A branch that is ready to be moved.
pub(crate) struct PreparedBranch {
    repository: TargetRepository,
    name: String,
    /// Remembers where this work last put the branch.
    mark: String,
    before: Option<String>,
    tip: String,
    notes: Vec<String>,
}

impl BranchWork<'_> {
    /// Checks all that can be refused, and adds the objects. Nothing that the user can see changes yet.
    pub(crate) fn prepare(
        self,
        root: &Path,
        directory: &HostDir,
        is_original: bool,
    ) -> io::Result<PreparedBranch> {
        let Self { commits, branch, work_id, .. } = self;
        let change = &commits.change;
        let refuse = |reason: String| Err(io::Error::other(reason));
        let Some(mut repository) = TargetRepository::find(root, directory, change, is_original)?
        else {
            return refuse("there is no repository to take it".into());
        };
        let name = format!("refs/heads/{branch}");
        if branch.starts_with('-') || repository.git.text(&["check-ref-format", &name]).is_err() {
            return refuse(format!("\"{branch}\" is not a name that a branch can have"));
        }
        if repository.checked_out()?.contains(&name) {
            return refuse(format!("{branch} is checked out; name another branch"));
        }
        let own_name = change.head_after.branch.as_deref().unwrap_or(DETACHED);
        let is_own = |name: &str| name == own_name || name == DETACHED;
        if change.is_head_withheld
            || change.refs.iter().any(|it| is_own(&it.name) && it.touches_hidden)
        {
            return refuse("its commits touch a hidden file".into());
        }
        let Some(tip) = commit_files(commits, self.current, &self.paths)? else {
            return refuse("the work has no file and no commit".into());
        };
        repository.add_objects(commits, [&*tip])?;

        let mark = format!("refs/cofferdam/{work_id}/branch/{branch}");
        let before = repository.resolve(&name)?;
        if let Some(before) = &before
            && !repository.git.is_ancestor(before, &tip)
            && repository.resolve(&mark)?.as_ref() != Some(before)
        {
            return refuse(format!(
                "{branch} has commits that the work lacks; name another branch"
            ));
        }

        let mut notes = Vec::new();
        if let Some(operation) = commits.unfinished {
            notes.push(format!("the sandbox was in the middle of a {operation}, and {branch} has its files as they were then"));
        }
        let others = change.refs.iter().filter(|it| !is_own(&it.name) && !it.commits.is_empty());
        let others: BTreeSet<&str> = others.map(|update| &*update.name).collect();
        if !others.is_empty() {
            let names = printable(Vec::from_iter(others).join(", "));
            notes.push(format!("only a plain apply brings {names}"));
        }
        Ok(PreparedBranch { repository, name, mark, before, tip, notes })
    }
}

impl PreparedBranch {
    /// Returns what the user should know. The branch's reflog keeps what it had before.
    pub(crate) fn finish(self) -> io::Result<Vec<String>> {
        let repository = &self.repository;
        repository.swap_ref(&self.name, self.before.as_deref(), Some(&self.tip))?;
        repository.swap_ref(
            &self.mark,
            repository.resolve(&self.mark)?.as_deref(),
            Some(&self.tip),
        )?;
        Ok(self.notes)
    }
}
