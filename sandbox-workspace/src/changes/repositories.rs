//! Has git's own files turned into commits, so that they are never applied as files.

use std::path::{Path, PathBuf};

use cofferdam_layers::{Directory, Node, RegularFile};
use cofferdam_runtime::text::printable;
use cofferdam_runtime::{Error, Result, Withheld};

use super::{Comparison, Difference, are_alike, budget};
use crate::git::export::{Commits, Export, is_unsound};
use crate::git::repository::Repository;
use crate::state::{Origin, Part, Trees};
use crate::{WriteMode, git};

#[derive(Default)]
pub(super) struct Repositories {
    pub(super) exported: Vec<Commits>,
    /// Changes that are only named.
    pub(super) left_out: Vec<Difference>,
    pub(super) notes: Vec<String>,
    /// The git directories in the workspace that git cannot read. Their files are kept, and withheld.
    unsound: Vec<PathBuf>,
}

impl Repositories {
    /// Where the host has no git, a repository in the workspace stays a directory of plain files.
    pub(super) fn export(
        comparison: &Comparison<'_>,
        current: &Trees,
        merge_base: &mut Trees,
    ) -> Result<Self> {
        let origin = &*comparison.state.origin;
        let mut found = Self::default();
        let is_direct = comparison.write_mode == WriteMode::Direct;
        for repository in origin.repositories.iter().filter(|_| git::is_installed()) {
            let failed =
                |error| Error::io("read the commits in", repository.work_tree.join(".git"), error);
            comparison.job.check().map_err(failed)?;
            let export = Export {
                origin,
                repository,
                current,
                is_direct,
                budget: budget(comparison.disk_limit),
            };
            match export.run(merge_base) {
                Ok(Some(commits)) => {
                    found.notes.extend_from_slice(&commits.notes);
                    let has_work = !commits.change.is_empty() || commits.unfinished.is_some();
                    found.exported.extend(has_work.then_some(commits));
                }
                Ok(None) => {}
                Err(error) if is_unsound(&error) => found.set_aside(repository, current, &error),
                Err(error) => return Err(failed(error)),
            }
        }
        // No file is ever written outside the workspace.
        for written in merge_base[Part::LinkedGit].compare(&current[Part::LinkedGit]) {
            let is_data = is_bookkeeping(origin, Part::LinkedGit, &written.path);
            let is_same = || are_alike(&written.path, written.old, written.new).unwrap_or(false);
            if matches!(written.new, Some(Node::File(_))) && !is_data && !is_same() {
                let path = Path::new(".git").join(&written.path);
                found.leave_out(path, None, Some(Node::File(RegularFile::unknown())));
            }
        }
        Ok(found)
    }

    /// Whether what the sandbox has at a path of the workspace is dealt with here.
    pub(super) fn covers(&self, origin: &Origin, path: &Path, new: Option<&Node>) -> bool {
        if self.is_unsound(path) {
            return !matches!(new, Some(Node::File(_)));
        }
        is_bookkeeping(origin, Part::Workspace, path)
    }

    pub(super) fn is_unsound(&self, path: &Path) -> bool {
        self.unsound.iter().any(|common| path.starts_with(common))
    }

    fn leave_out(&mut self, path: PathBuf, old: Option<Node>, new: Option<Node>) {
        let withheld = Some(Withheld::Repository);
        self.left_out.push(Difference { withheld, ..Difference::new(path, old, new) });
    }

    /// Nothing in the user's repository is removed or replaced for one that the sandbox has broken.
    fn set_aside(&mut self, repository: &Repository, current: &Trees, cause: &std::io::Error) {
        let dot_git = repository.work_tree.join(".git");
        self.notes
            .push(printable(format!("no commits are taken from {}: {cause}", dot_git.display())));
        let is_inside = repository.part == Part::Workspace;
        self.unsound.extend(is_inside.then(|| repository.common.clone()));
        let is_removed = is_inside && current[Part::Workspace].get(&repository.common).is_none();
        let directory = Some(Node::Directory(Directory::default()));
        self.leave_out(dot_git, directory.clone(), directory.filter(|_| !is_removed));
    }
}

fn is_bookkeeping(origin: &Origin, part: Part, path: &Path) -> bool {
    git::is_installed() && origin.is_bookkeeping(part, path)
}
