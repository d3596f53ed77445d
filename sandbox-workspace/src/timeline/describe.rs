//! What one step has changed, as a list and as changes to show.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_runtime::{Change, ChangeKind, Changes, Error, FileType, Result, WorkProgress};

use super::{Timeline, differ};
use crate::WriteMode;
use crate::changes::{ChangesHandle, Changeset, Difference};
use crate::state::{Origin, Part, Trees};

/// The `.git` that a path is or is in.
pub(super) fn git_around(path: &Path) -> Option<&Path> {
    path.ancestors().filter(|above| above.ends_with(".git")).last()
}

/// The changes to the work tree, and each git directory that has any.
fn compare(before: &Trees, after: &Trees) -> (Changeset, BTreeSet<PathBuf>) {
    let mut changeset = Changeset { is_of_a_step: true, ..Changeset::default() };
    let mut repositories = BTreeSet::new();
    for found in before[Part::Workspace].compare(&after[Part::Workspace]) {
        if let Some(git) = git_around(&found.path) {
            repositories.insert(git.to_owned());
        } else if differ(&found.path, found.old, found.new) {
            changeset.differences.push(Difference::new(
                found.path,
                found.old.cloned(),
                found.new.cloned(),
            ));
        }
    }
    if !before[Part::LinkedGit].compare(&after[Part::LinkedGit]).is_empty() {
        repositories.insert(".git".into());
    }
    (changeset, repositories)
}

pub(super) fn list(before: &Trees, after: &Trees) -> Vec<Change> {
    let (changeset, repositories) = compare(before, after);
    let mut changes = changeset.list();
    for git in repositories {
        let kind = match [before, after].map(|trees| trees[Part::Workspace].get(&git).is_some()) {
            [false, true] => ChangeKind::Added,
            [true, false] => ChangeKind::Deleted,
            _ => ChangeKind::Modified,
        };
        changes.push(Change::new(git, kind, FileType::Directory));
    }
    changes
}

impl Timeline {
    /// The files before a step and after it.
    pub(super) fn around(&self, step: u64) -> Result<[Trees; 2]> {
        if step == 0 {
            return Err(Error::invalid("step", "step 0 is the base, which changes nothing"));
        }
        let after = self.at(step)?.files;
        Ok([self.before(step).files, after])
    }

    pub(super) fn changes_in(
        &self,
        step: u64,
        origin: &Origin,
        progress: &WorkProgress,
    ) -> Result<Changes> {
        let [before, after] = self.around(step)?;
        let (mut changeset, repositories) = compare(&before, &after);
        // A later sandbox may hide more than the one that made the step.
        changeset.differences.retain(|found| !origin.hides(&found.path));
        changeset.describe_repository(origin);
        if !repositories.is_empty() {
            changeset.notes.push(
                "the step has also changed git's own files, which a patch does not show".into(),
            );
        }
        let handle = ChangesHandle {
            changeset: Arc::new(changeset),
            id: String::new(),
            original: None,
            write_mode: WriteMode::Isolated,
            work: None,
            ledger: None,
            disk_limit: 0,
            progress: progress.clone(),
            start: None,
        };
        Ok(handle.into_changes())
    }
}
