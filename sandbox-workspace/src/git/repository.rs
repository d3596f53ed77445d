//! The repositories that a workspace has at the start, and where their branches then stand.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use cofferdam_core::FileType;
use serde::{Deserialize, Serialize};

use super::control::within_git;
use super::{config, index, link};
use crate::entry::{is_safe_path, join, parent_of};
use crate::format::StoredPath;
use crate::{HostWorkspace, Status, Timestamp};

/// The most that is read of one file of refs.
const LARGEST_REF_FILE: u64 = 256 << 20;

/// The content of a repository's `HEAD` and refs, by path in its common directory.
pub(crate) type RefFiles = BTreeMap<StoredPath, Vec<u8>>;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Repository {
    /// The path, relative to the workspace.
    #[serde(with = "crate::format::path")]
    pub(crate) work_tree: PathBuf,
    /// Whether its git directory is in the linked tree, and not in the workspace.
    pub(crate) is_linked: bool,
    /// The directory of its objects and refs, relative to the tree that holds it.
    #[serde(with = "crate::format::path")]
    pub(crate) common: PathBuf,
    /// The directory of its `HEAD` and index, relative to `common`. Empty except for a worktree.
    #[serde(with = "crate::format::path")]
    pub(crate) own: PathBuf,
    pub(crate) is_sha256: bool,
    pub(crate) has_reftable: bool,
    pub(crate) ref_files: RefFiles,
    /// git replaces its index and never rewrites it, so this keeps showing the original.
    #[serde(skip)]
    pub(crate) held_index: Option<File>,
    #[serde(skip)]
    pub(crate) index_written: Option<Timestamp>,
}

/// Indexes are held open for this many repositories, so that descriptors do not run out.
const MOST_HELD_INDEXES: usize = 64;

pub(crate) fn find_all(
    workspace: &HostWorkspace,
    git_files: &[PathBuf],
    is_written: bool,
) -> Vec<Repository> {
    let mut named: Vec<&PathBuf> =
        workspace.survey.git_directories.iter().chain(git_files).collect();
    named.sort_by_key(|path| (path.iter().count(), *path));
    let mut repositories: Vec<Repository> = Vec::new();
    for dot_git in named {
        let Some(mut repository) = Repository::locate(workspace, dot_git) else { continue };
        let holder = workspace.holder_of(&repository);
        if is_written {
            repository.ref_files = repository.read_ref_files(holder);
        }
        if repositories.len() < MOST_HELD_INDEXES {
            // A repository in which nothing has been staged yet has none.
            repository.held_index = holder.directory.open_file(&repository.index_path()).ok();
            let status = repository.held_index.as_ref().and_then(|file| Status::of_file(file).ok());
            repository.index_written = status.map(|status| status.modified);
        }
        repositories.push(repository);
    }
    repositories
}

impl Repository {
    /// Returns `None` if this `.git` leads to no repository that the sandbox can see.
    fn locate(workspace: &HostWorkspace, dot_git: &Path) -> Option<Self> {
        let absolute = workspace.root().join(dot_git);
        let git_directory = link::git_directory_of(&absolute).unwrap_or(absolute);
        let common = link::common_directory_of(&git_directory);
        let own = git_directory.strip_prefix(&common).ok()?;
        let is_worktree = own.parent() == Some(Path::new("worktrees"));
        if !is_worktree && !own.as_os_str().is_empty() {
            return None;
        }
        let linked = workspace.linked_git().filter(|_| !common.starts_with(workspace.root()));
        let holder = linked.unwrap_or(workspace);
        let common = common.strip_prefix(holder.root()).ok()?;
        // Outside a `.git`, its configuration would be an ordinary file that a sandbox can change.
        if linked.is_none() && within_git(common).is_none() {
            return None;
        }
        holder.listing.get(&common.join(own).join("HEAD"))?;
        holder.listing.directory_mode(&common.join("objects"))?;
        let settings =
            holder.directory.read(&common.join("config"), config::LARGEST).unwrap_or_default();
        let extension = |key| config::value(&settings, "extensions", key).unwrap_or_default();
        Some(Self {
            work_tree: parent_of(dot_git).into(),
            is_linked: linked.is_some(),
            common: common.into(),
            own: own.into(),
            is_sha256: extension("objectformat") == b"sha256",
            has_reftable: extension("refstorage") == b"reftable",
            ref_files: RefFiles::new(),
            held_index: None,
            index_written: None,
        })
    }

    /// The git directory, relative to the tree that holds it.
    pub(crate) fn git_directory(&self) -> PathBuf {
        join(&self.common, &self.own)
    }

    pub(crate) fn index_path(&self) -> PathBuf {
        self.git_directory().join("index")
    }

    /// Whether a path in the common directory says where a branch, a tag or this `HEAD` stands.
    pub(crate) fn is_ref_file(&self, path: &Path) -> bool {
        let is_lock = path.extension().is_some_and(|extension| extension == "lock");
        !is_lock && self.ref_locations().iter().any(|location| path.starts_with(location))
    }

    /// `packed-refs` is last, so that a ref that is being packed meanwhile is read in one of its places.
    fn ref_locations(&self) -> [PathBuf; 8] {
        let shared =
            ["refs/heads", "refs/tags", "refs/stash", "reftable", "shallow", "packed-refs"];
        let [heads, tags, stash, reftable, shallow, packed] = shared.map(PathBuf::from);
        [
            self.own.join("HEAD"),
            self.own.join("reftable"),
            heads,
            tags,
            stash,
            reftable,
            shallow,
            packed,
        ]
    }

    fn read_ref_files(&self, holder: &HostWorkspace) -> RefFiles {
        let mut files = RefFiles::new();
        for location in self.ref_locations() {
            let location = self.common.join(location);
            let beneath = holder.listing.descendants(&location).into_iter();
            let beneath = beneath.filter(|(_, listed)| listed.file_type == FileType::File);
            for path in beneath.map(|(path, _)| path).chain([location]) {
                // Most of these locations are directories, or do not exist.
                let Ok(content) = holder.directory.read(&path, LARGEST_REF_FILE) else { continue };
                let relative = path.strip_prefix(&self.common).unwrap_or(&path);
                if self.is_ref_file(relative) {
                    files.insert(StoredPath(relative.into()), content);
                }
            }
        }
        files
    }

    /// A split index leans on files that never change, so the host's own serve for the start too.
    pub(crate) fn with_shared_indexes(&self, holder: &HostWorkspace, files: &RefFiles) -> RefFiles {
        let git_directory = self.git_directory();
        let mut files = files.clone();
        for (name, _) in holder.listing.children(&git_directory) {
            if name.as_encoded_bytes().starts_with(b"sharedindex.")
                && let Ok(content) =
                    holder.directory.read(&git_directory.join(name), index::LARGEST)
            {
                files.entry(StoredPath(self.own.join(name))).or_insert(content);
            }
        }
        files
    }

    /// The path that is noted as contested when both sides have moved a ref of this repository.
    pub(crate) fn contest_mark(&self) -> PathBuf {
        self.work_tree.join(".git/HEAD")
    }

    pub(crate) fn read_held_index(&self) -> Option<Vec<u8>> {
        let file = self.held_index.as_ref()?;
        let length = file.metadata().ok()?.len().min(index::LARGEST);
        let mut content = vec![0; length as usize];
        // Read at an offset, because several threads share the file.
        file.read_exact_at(&mut content, 0).ok()?;
        Some(content)
    }

    pub(crate) fn has_safe_paths(&self) -> bool {
        let own = [&self.work_tree, &self.common, &self.own];
        own.into_iter()
            .chain(self.ref_files.keys().map(|path| &path.0))
            .all(|path| is_safe_path(path))
    }
}
