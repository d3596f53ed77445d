//! Where a sandbox has its directories. Rules know each by its usual path too, so that they mean the
//! same on every backend and every host.

use std::path::{Path, PathBuf};

use super::Gate;
use crate::{Access, Action, HOME, WORKSPACE, Workspace};

#[derive(Default)]
pub(super) struct Places {
    workspace: PathBuf,
    /// Each usual path that is not a directory's own, with the one that is.
    moved: Vec<(PathBuf, PathBuf)>,
    /// A second path at which the home is shown.
    home: Option<PathBuf>,
    /// What is mounted beneath that path, and so is no part of the home.
    over_home: Vec<PathBuf>,
}

impl Places {
    pub(super) fn new(workspace: PathBuf) -> Self {
        Self { workspace, ..Self::default() }
    }

    fn usual_path(&self, path: &Path) -> Option<PathBuf> {
        if let Some(usual) = self.moved.iter().find_map(|(usual, real)| rebase(path, real, usual)) {
            return Some(usual);
        }
        if self.over_home.iter().chain([&self.workspace]).any(|mount| path.starts_with(mount)) {
            return None;
        }
        rebase(path, self.home.as_ref()?, HOME.as_ref())
    }

    fn real_path(&self, path: &Path) -> Option<PathBuf> {
        // The real directories may lie beneath a usual path, as /var/tmp does beneath a volume at /var.
        let mut real_ones = self.moved.iter().map(|(_, real)| real).chain([&self.workspace]);
        if real_ones.any(|real| path.starts_with(real)) {
            return None;
        }
        self.moved.iter().find_map(|(usual, real)| rebase(path, usual, real))
    }
}

/// The path, with its start replaced if that is `from`.
fn rebase(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    let rest = path.strip_prefix(from).ok()?;
    Some(to.components().chain(rest.components()).collect())
}

impl Gate {
    /// `asked` is the workspace as the caller gave it, and `path` is where it is.
    pub(crate) fn move_directories(
        &self,
        asked: &Workspace,
        path: &Path,
        mut moved: Vec<(PathBuf, PathBuf)>,
    ) {
        if !asked.has_chosen_path() && path != Path::new(WORKSPACE) {
            moved.insert(0, (WORKSPACE.into(), path.into()));
        }
        *self.0.places.write() = Places { moved, ..Places::new(path.into()) };
    }

    pub(crate) fn name_home(&self, path: &Path, over_home: Vec<PathBuf>) {
        let mut places = self.0.places.write();
        places.home = Some(path.into());
        places.over_home = over_home;
    }

    /// Where the sandbox really has a path such as its home or a volume. This is for backends.
    pub fn real_path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.0.places.read().real_path(path).unwrap_or_else(|| path.into())
    }

    pub(super) fn file_action(&self, access: Access, path: &Path) -> Action {
        let places = self.0.places.read();
        let mut action = Action::file(access, path, &places.workspace);
        let Action::File(file) = &mut action else { return action };
        if let Some(usual) = places.usual_path(path) {
            file.real_path = Some(std::mem::replace(&mut file.path, usual));
        } else if let Some(home) = &places.home {
            file.real_path = rebase(path, HOME.as_ref(), home);
        }
        action
    }
}
