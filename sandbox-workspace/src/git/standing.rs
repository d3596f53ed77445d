//! Where a repository's `HEAD`, refs, stashes and index stand, and moving them.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Git;
use super::staged::Index;

pub(crate) const STASH: &str = "refs/stash";
/// The refs that come home under their own names.
pub(crate) const CARRIED: [&str; 3] = ["refs/heads/", "refs/tags/", "refs/notes/"];
/// In a merge base, the commit that its files belong to. Its branch may have moved on without them.
const BASE_HEAD: &str = "refs/cofferdam-base/head";
/// In a merge base, the stashes that have come home.
const BASE_STASHES: &str = "refs/cofferdam-base/stashes/";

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

/// One entry of an index.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Staged {
    pub(crate) mode: u32,
    pub(crate) id: String,
    pub(crate) flags: Flags,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Flags {
    pub(crate) assume_unchanged: bool,
    pub(crate) skip_worktree: bool,
    pub(crate) intent_to_add: bool,
}

impl Staged {
    pub(crate) fn new(mode: u32, id: impl Into<String>) -> Self {
        Self { mode, id: id.into(), flags: Flags::default() }
    }

    /// A submodule's commit is in the submodule's own repository.
    pub(crate) fn is_submodule(&self) -> bool {
        self.mode == 0o160_000
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Standing {
    pub(crate) head: Head,
    /// Branches, tags and notes, by full name.
    pub(crate) refs: BTreeMap<String, String>,
    /// All other refs, such as those that track a remote.
    pub(crate) other_refs: BTreeMap<String, String>,
    /// The newest comes first.
    pub(crate) stashes: Vec<String>,
    pub(crate) index: Index,
}

impl Standing {
    pub(crate) fn read(git: &Git) -> io::Result<Self> {
        let list = ["for-each-ref", "--format=%(objectname) %(refname) %(symref)"];
        let refs = parse_refs(&git.whole_listing(&[&list[..], &CARRIED].concat())?);
        // A broken ref among the others costs no commit, so git may pass over it.
        let mut other_refs = parse_refs(&git.text(&list).unwrap_or_default());
        other_refs.retain(|name, _| !refs.contains_key(name));
        let mut stashes = Vec::new();
        if let Some(top) = other_refs.remove(STASH) {
            let log = git.text(&["rev-list", "--walk-reflogs", STASH, "--"])?;
            stashes.extend(log.lines().filter(|id| *id != top).map(str::to_owned));
            stashes.insert(0, top);
        }
        Ok(Self { head: Head::read(git)?, refs, other_refs, stashes, index: Index::read(git)? })
    }

    /// Reads a merge base, which has notes of ours among its refs.
    pub(crate) fn read_merge_base(git: &Git) -> io::Result<Self> {
        let mut standing = Self::read(git)?;
        if let Some(commit) = standing.other_refs.remove(BASE_HEAD) {
            standing.head.commit = Some(commit);
        }
        let noted = standing.other_refs.iter().filter(|(name, _)| name.starts_with(BASE_STASHES));
        standing.stashes.extend(noted.map(|(_, id)| id.clone()));
        Ok(standing)
    }

    /// The ids from which all of its history can be reached.
    pub(crate) fn tips(&self) -> impl Iterator<Item = &String> {
        let refs = self.refs.values().chain(self.other_refs.values());
        refs.chain(&self.stashes).chain(&self.head.commit)
    }
}

fn parse_refs(listing: &str) -> BTreeMap<String, String> {
    let mut refs = BTreeMap::new();
    for line in listing.lines() {
        if let [id, name, ""] = line.split(' ').collect::<Vec<_>>()[..] {
            refs.insert(name.to_owned(), id.to_owned());
        }
    }
    refs
}

/// New places for parts of a repository.
#[derive(Debug, Clone, Default)]
pub(crate) struct Moves {
    /// A ref with no id is deleted.
    pub(crate) refs: BTreeMap<String, Option<String>>,
    pub(crate) head: Option<Head>,
    /// A path with no entry is taken out.
    pub(crate) index: Vec<(PathBuf, Option<Staged>)>,
}

impl Moves {
    pub(crate) fn is_empty(&self) -> bool {
        self.refs.is_empty() && self.head.is_none() && self.index.is_empty()
    }

    /// Notes in a merge base that a stash has come home.
    pub(crate) fn note_stash(&mut self, id: &str) {
        self.refs.insert(format!("{BASE_STASHES}{id}"), Some(id.into()));
    }

    /// These moves for a merge base, whose `HEAD` has stood at `head`.
    pub(crate) fn for_merge_base(mut self, head: &Head) -> Self {
        let commit = self.head.as_ref().unwrap_or(head).commit.clone();
        self.refs.insert(BASE_HEAD.into(), commit);
        self
    }
}

/// Sets entries of an index, with their flags.
pub(super) fn update_index(git: &Git, entries: &[(PathBuf, Option<Staged>)]) -> io::Result<()> {
    let flags = |entry: &Option<Staged>| entry.as_ref().map(|it| it.flags).unwrap_or_default();
    let staged = |entry: &Option<Staged>| entry.clone().filter(|it| !it.flags.intent_to_add);
    let mut lines: Vec<_> = entries.iter().map(|(path, entry)| (staged(entry), path)).collect();
    // Removals come first, so that a file can take the place of a directory.
    lines.sort_by_key(|(entry, _)| entry.is_some());
    let mut input = Vec::new();
    for (entry, path) in lines {
        let Staged { mode, id, .. } = entry.unwrap_or_else(|| Staged::new(0, git.null_id()));
        input.extend(format!("{mode:o} {id}\t").as_bytes());
        input.extend(path.as_os_str().as_bytes());
        input.push(0);
    }
    if !input.is_empty() {
        git.bytes(&["update-index", "-z", "--index-info"], &input[..])?;
    }

    let run_on = |is_meant: &dyn Fn(Flags, &Path) -> bool, arguments: &[&str]| {
        let meant = entries.iter().filter(|(path, entry)| is_meant(flags(entry), path));
        let paths: Vec<_> =
            meant.map(|(path, _)| [path.as_os_str().as_bytes(), b"\0"].concat()).collect();
        if paths.is_empty() { Ok(()) } else { git.bytes(arguments, &paths.concat()[..]).map(drop) }
    };
    // git takes this flag only for a file that is there.
    let is_there = |path: &Path| git.work_tree().join(path).symlink_metadata().is_ok();
    let add =
        ["add", "--intent-to-add", "--force", "--pathspec-from-file=-", "--pathspec-file-nul"];
    run_on(&|flags, path| flags.intent_to_add && is_there(path), &add)?;
    let set = |flag| ["update-index", flag, "-z", "--stdin"];
    run_on(&|flags, _| flags.skip_worktree && !flags.intent_to_add, &set("--skip-worktree"))?;
    run_on(&|flags, _| flags.assume_unchanged && !flags.intent_to_add, &set("--assume-unchanged"))
}
