//! Where a repository's `HEAD`, branches, tags and index stand, and how a sandbox has changed that.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_core::{Commit, RefChange, Withheld};
use serde::{Deserialize, Serialize};

use super::Git;
use crate::changes::spool::Blob;
use crate::entry::is_safe_path;
use crate::format::StoredPath;

pub(crate) const STASH: &str = "refs/stash";
/// The name under which commits on no branch are listed.
pub(crate) const DETACHED: &str = "HEAD";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Head {
    /// The branch is `None` if HEAD is detached.
    pub(crate) branch: Option<String>,
    /// The commit is `None` if the branch has none yet.
    pub(crate) commit: Option<String>,
}

impl Head {
    pub(crate) fn read(git: &Git) -> io::Result<Self> {
        Ok(Self {
            branch: git.optional_text(&["symbolic-ref", "--quiet", "HEAD"])?,
            commit: git.optional_text(&["rev-parse", "--quiet", "--verify", "HEAD"])?,
        })
    }
}

/// The mode and the object of a staged path.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Staged {
    pub(crate) mode: u32,
    pub(crate) id: String,
}

/// A path with an unresolved merge has no entry of its own.
pub(crate) type Index = BTreeMap<PathBuf, Option<Staged>>;

#[derive(Debug, Clone)]
pub(crate) struct State {
    pub(crate) head: Head,
    /// Branches, tags and the stash, by full name.
    pub(crate) refs: BTreeMap<String, String>,
    pub(crate) index: Index,
}

impl State {
    pub(crate) fn read(git: &Git) -> io::Result<Self> {
        let format = "--format=%(objectname) %(refname) %(symref)";
        let listing =
            git.whole_listing(&["for-each-ref", format, "refs/heads", "refs/tags", STASH])?;
        let mut refs = BTreeMap::new();
        for line in listing.lines() {
            if let [id, name, ""] = line.split(' ').collect::<Vec<_>>()[..] {
                refs.insert(name.to_owned(), id.to_owned());
            }
        }
        Ok(Self { head: Head::read(git)?, refs, index: read_index(git)? })
    }

    pub(crate) fn staged(&self, path: &Path) -> Option<&Staged> {
        self.index.get(path)?.as_ref()
    }

    pub(crate) fn is_unmerged(&self, path: &Path) -> bool {
        self.index.get(path) == Some(&None)
    }
}

fn read_index(git: &Git) -> io::Result<Index> {
    let listing = git.bytes(&["ls-files", "--stage", "-z"], io::empty())?;
    let mut index = Index::new();
    for line in listing.split(|&byte| byte == 0).filter(|line| !line.is_empty()) {
        let (path, staged) = parse_staged(line)
            .ok_or_else(|| io::Error::other("git lists its index in an unknown form"))?;
        index.insert(path.into(), staged);
    }
    Ok(index)
}

/// A line is `MODE ID STAGE`, a tab and the path.
fn parse_staged(line: &[u8]) -> Option<(&Path, Option<Staged>)> {
    let tab = line.iter().position(|&byte| byte == b'\t')?;
    let path = Path::new(OsStr::from_bytes(&line[tab + 1..]));
    let fields: Vec<&str> = str::from_utf8(&line[..tab]).ok()?.split(' ').collect();
    let [mode, id, stage] = fields[..] else { return None };
    let staged = Staged { mode: u32::from_str_radix(mode, 8).ok()?, id: id.into() };
    Some((path, (stage == "0").then_some(staged)))
}

/// All that a sandbox has done to one repository.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RepositoryChange {
    /// The path, relative to the workspace.
    #[serde(with = "crate::format::path")]
    pub(crate) work_tree: PathBuf,
    pub(crate) is_sha256: bool,
    /// Where the git directory was, if that is outside the workspace.
    pub(crate) linked_git_directory: Option<StoredPath>,
    pub(crate) head_before: Head,
    pub(crate) head_after: Head,
    /// Whether moving `HEAD` would change what git has for a hidden file.
    pub(crate) is_head_withheld: bool,
    /// Whether the sandbox came from a snapshot of refs that the user had moved too, so that what
    /// it started from is not known.
    pub(crate) is_contested: bool,
    pub(crate) refs: Vec<RefUpdate>,
    pub(crate) index: Vec<IndexUpdate>,
    /// A verified pack of the new objects.
    pub(crate) pack: Option<Blob>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RefUpdate {
    pub(crate) name: String,
    pub(crate) before: Option<String>,
    pub(crate) after: Option<String>,
    /// The id and the subject of each new commit.
    pub(crate) commits: Vec<(String, String)>,
    /// The paths are relative to the workspace.
    pub(crate) paths: Vec<StoredPath>,
    pub(crate) touches_hidden: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct IndexUpdate {
    /// The path, relative to the work tree.
    #[serde(with = "crate::format::path")]
    pub(crate) path: PathBuf,
    pub(crate) before: Option<Staged>,
    pub(crate) after: Option<Staged>,
}

impl RepositoryChange {
    pub(crate) fn dot_git(&self) -> PathBuf {
        self.work_tree.join(".git")
    }

    pub(crate) fn describe(&self) -> impl Iterator<Item = RefChange> {
        self.refs.iter().map(|update| {
            let mut described = RefChange::new(&self.work_tree, &update.name);
            described.before = update.before.clone();
            described.after = update.after.clone();
            let commits = update.commits.iter().map(|(id, subject)| Commit::new(id, subject));
            described.commits = commits.collect();
            described.paths = update.paths.iter().map(|path| path.0.clone()).collect();
            described.withheld = update.touches_hidden.then_some(Withheld::HiddenOnHost);
            described
        })
    }

    /// Every path of the workspace that is committed or staged anew.
    pub(crate) fn paths(&self) -> impl Iterator<Item = PathBuf> {
        let committed =
            self.refs.iter().flat_map(|update| &update.paths).map(|path| path.0.clone());
        committed.chain(self.index.iter().map(|update| self.work_tree.join(&update.path)))
    }

    /// The ids that must be in a repository before its refs or its index can name them.
    pub(crate) fn new_ids(&self) -> impl Iterator<Item = &str> {
        const GITLINK: u32 = 0o160_000;
        let tips = self.refs.iter().filter_map(|update| update.after.as_deref());
        let staged = self.index.iter().filter_map(|update| update.after.as_ref());
        // A submodule's commit is in the submodule's own repository.
        tips.chain(staged.filter(|staged| staged.mode != GITLINK).map(|staged| &*staged.id))
    }

    /// The change that leads back.
    pub(crate) fn reversed(&self) -> Self {
        let mut reversed = self.clone();
        std::mem::swap(&mut reversed.head_before, &mut reversed.head_after);
        for update in &mut reversed.refs {
            std::mem::swap(&mut update.before, &mut update.after);
        }
        for update in &mut reversed.index {
            std::mem::swap(&mut update.before, &mut update.after);
        }
        reversed.pack = None;
        reversed
    }

    /// Whether each name, id and path is one that git would take as that, and as nothing else.
    pub(crate) fn is_well_formed(&self) -> bool {
        let heads = [&self.head_before, &self.head_after];
        let is_sound_head = |head: &&Head| {
            head.branch.iter().all(|name| name.starts_with("refs/heads/") && is_ref_name(name))
                && head.commit.iter().all(|id| is_id(id))
        };
        let is_sound_ref = |update: &RefUpdate| {
            is_ref_name(&update.name)
                && update.before.iter().chain(&update.after).all(|id| is_id(id))
        };
        let is_sound_entry = |update: &IndexUpdate| {
            is_safe_path(&update.path)
                && update.before.iter().chain(&update.after).all(|staged| is_id(&staged.id))
        };
        is_safe_path(&self.work_tree)
            && heads.iter().all(is_sound_head)
            && self.refs.iter().all(is_sound_ref)
            && self.index.iter().all(is_sound_entry)
    }
}

fn is_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// git checks the rest of a name when it is used.
fn is_ref_name(name: &str) -> bool {
    let is_taken = name.starts_with("refs/heads/") || name.starts_with("refs/tags/");
    (is_taken || name == STASH || name == DETACHED) && !name.contains(['\0', '\n', ' '])
}
