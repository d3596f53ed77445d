//! The repository that a workspace is only a subdirectory of.

use std::fs;
use std::path::{Path, PathBuf};

use super::{config, link};

pub(crate) struct EnclosingRepository {
    pub(crate) work_tree: PathBuf,
    /// The workspace, relative to the work tree.
    pub(crate) prefix: PathBuf,
    pub(crate) git_directory: PathBuf,
}

impl EnclosingRepository {
    /// Returns `None` if the directory is in no repository, or is the top of one.
    pub(crate) fn find(root: &Path) -> Option<Self> {
        let git_directory_in = |directory: &Path| {
            let dot_git = directory.join(".git");
            let git_directory = link::git_directory_of(&dot_git).unwrap_or(dot_git);
            git_directory.join("HEAD").exists().then_some(git_directory)
        };
        let (work_tree, git_directory) =
            root.ancestors().find_map(|above| Some((above, git_directory_in(above)?)))?;
        let prefix = root.strip_prefix(work_tree).ok().filter(|_| work_tree != root)?;
        Some(Self { work_tree: work_tree.into(), prefix: prefix.into(), git_directory })
    }

    pub(crate) fn common_directory(&self) -> PathBuf {
        link::common_directory_of(&self.git_directory)
    }

    pub(crate) fn is_sha256(&self) -> bool {
        let settings = fs::read(self.common_directory().join("config")).unwrap_or_default();
        config::value(&settings, "extensions", "objectformat").is_some_and(|name| name == b"sha256")
    }
}
