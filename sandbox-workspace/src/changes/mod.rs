//! The changes of a workspace: the difference between its merge base and what the sandbox has.

mod compare;
mod handle;
pub(crate) mod ignored;
pub(crate) mod merge;
mod repositories;

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cofferdam_layers::paths::parent_of;
use cofferdam_layers::{Content, HostDir, Node};
use cofferdam_runtime::{ApplyOptions, Change, ChangeKind, FileType, Withheld};
pub(crate) use compare::{Comparison, HOLE_DISCOUNT, budget, danger_of};
pub(crate) use handle::ChangesHandle;
use sha2::{Digest as _, Sha256};

use crate::blocking::Job;
use crate::git::enclosing::EnclosingRepository;
use crate::git::export::Commits;
use crate::state::{Origin, Part, State, Trees};

pub(crate) const BUFFER_SIZE: usize = 32 << 10;

/// A SHA-256.
pub(crate) type Digest = [u8; 32];

/// One path whose two sides differ.
#[derive(Debug, Clone)]
pub(crate) struct Difference {
    pub(crate) path: PathBuf,
    /// What the merge base has. A file whose content is not kept equals nothing, so it can only conflict.
    pub(crate) old: Option<Node>,
    pub(crate) new: Option<Node>,
    pub(crate) withheld: Option<Withheld>,
    pub(crate) is_ignored: bool,
}

impl Difference {
    pub(crate) fn new(path: PathBuf, old: Option<Node>, new: Option<Node>) -> Self {
        Self { path, old, new, withheld: None, is_ignored: false }
    }
}

/// The changes at one moment. They keep the layers that have their content.
#[derive(Default)]
pub(crate) struct Changeset {
    /// The differences are sorted by path, so parents come first.
    pub(crate) differences: Vec<Difference>,
    pub(crate) repositories: Vec<Commits>,
    pub(crate) notes: Vec<String>,
    /// The workspace, relative to the top of the repository that it is in.
    pub(crate) patch_prefix: PathBuf,
    pub(crate) is_sha256: bool,
    /// What they were worked out from, unless they were stored as a list.
    pub(crate) basis: Option<Basis>,
    /// Whether they are those of one step. Nothing is withheld from those, so they can only be shown.
    pub(crate) is_of_a_step: bool,
}

pub(crate) struct Basis {
    pub(crate) state: State,
    /// The state's merge base, with the user's commits that the sandbox has taken in since.
    pub(crate) merge_base: Trees,
}

pub(crate) fn is_directory(node: &Option<Node>) -> bool {
    matches!(node, Some(Node::Directory(_)))
}

fn is_unread(node: Option<&Node>) -> bool {
    node.and_then(Node::as_file).is_some_and(|file| matches!(file.content, Content::Unread))
}

/// Whether there is no change from the one to the other. Times do not count.
pub(crate) fn are_alike(path: &Path, old: Option<&Node>, new: Option<&Node>) -> io::Result<bool> {
    Ok(match (old, new) {
        (Some(Node::File(old)), Some(Node::File(new))) => {
            old.mode == new.mode && old.has_same_bytes(new, path)?
        }
        (Some(Node::Directory(old)), Some(Node::Directory(new))) => {
            old.mode == new.mode && old.is_cut_off == new.is_cut_off
        }
        (Some(old), Some(new)) => old.is_same_version(new),
        (old, new) => old.is_none() && new.is_none(),
    })
}

/// Gives a tree these nodes, which are sorted by path. A directory is removed only once it is empty,
/// since what else is in it is not part of the edit.
pub(crate) fn edit<'a>(
    tree: &mut cofferdam_layers::Directory,
    edits: impl DoubleEndedIterator<Item = (&'a Path, Option<&'a Node>)> + Clone,
) {
    for (path, _) in edits.clone().rev().filter(|(_, node)| node.is_none()) {
        if tree.directory(path).is_none_or(|directory| directory.is_empty()) {
            tree.graft(path, None);
        }
    }
    for (path, node) in edits.filter(|(_, node)| node.is_some()) {
        tree.put(path, node.cloned());
    }
}

pub(crate) fn digest_of(content: impl Read, job: &Job) -> io::Result<Digest> {
    Ok(job.hash(Sha256::new(), content)?.into())
}

impl Changeset {
    pub(crate) fn check_is_work(&self) -> cofferdam_runtime::Result<()> {
        if !self.is_of_a_step {
            return Ok(());
        }
        let reason =
            "the changes of one step can only be shown; fork at that step, and take the fork's";
        Err(cofferdam_runtime::Error::invalid("request", reason))
    }

    /// git may have added an ignored file by force, which shows only once the commits have been read.
    pub(crate) fn lacks_only_ignored_content(&self) -> bool {
        let has_all = |Basis { state, merge_base }: &Basis| {
            let before = state.merge_base[Part::Workspace].tree();
            !before.compare(&merge_base[Part::Workspace]).iter().any(|found| is_unread(found.new))
        };
        self.differences.iter().all(|found| found.is_ignored || !is_unread(found.new.as_ref()))
            && self.basis.as_ref().is_none_or(has_all)
    }

    /// Refuses options that select an ignored file whose content was not collected.
    pub(crate) fn check_has(&self, options: &ApplyOptions) -> cofferdam_runtime::Result<()> {
        let is_lacking = |found: &Difference| {
            found.is_ignored
                && is_unread(found.new.as_ref())
                && options.selects_path(&found.path, true)
        };
        if !self.differences.iter().any(is_lacking) {
            return Ok(());
        }
        let reason =
            "these changes were collected without the files that git ignores; use changes()";
        Err(cofferdam_runtime::Error::invalid("request", reason))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.differences.is_empty() && self.repositories.is_empty()
    }

    /// `git apply` reads a patch's paths from the top of the repository, and its ids in that one's hash.
    pub(crate) fn describe_repository(&mut self, origin: &Origin) {
        if let Some(own) = origin.repositories.iter().find(|found| found.work_tree == Path::new(""))
        {
            self.is_sha256 = own.is_sha256;
        } else if let Some(directory) = &origin.directory
            && let Some(enclosing) = EnclosingRepository::find(&directory.path())
        {
            self.is_sha256 = enclosing.is_sha256();
            self.patch_prefix = enclosing.prefix;
        }
    }

    /// Each difference, and whether others lie beneath it.
    fn with_children(&self) -> impl DoubleEndedIterator<Item = (&Difference, bool)> {
        let differences = &self.differences;
        differences.iter().enumerate().map(|(index, difference)| {
            let next = differences.get(index + 1);
            (difference, next.is_some_and(|next| next.path.starts_with(&difference.path)))
        })
    }

    pub(crate) fn list(&self) -> Vec<Change> {
        let mut changes = Vec::new();
        for (difference, has_children) in self.with_children() {
            let Difference { path, old, new, .. } = difference;
            let sides = if old.is_some() && new.is_some() && is_directory(old) == is_directory(new)
            {
                [(ChangeKind::Modified, new), (ChangeKind::Modified, &None)]
            } else {
                [(ChangeKind::Deleted, old), (ChangeKind::Added, new)]
            };
            for (kind, node) in sides {
                let is_implied = kind != ChangeKind::Modified && is_directory(node) && has_children;
                let Some(node) = node.as_ref().filter(|_| !is_implied) else { continue };
                let mut change = Change::new(path, kind, node.file_type());
                change.withheld = difference.withheld;
                change.is_ignored = difference.is_ignored;
                if let Node::Symlink(target) = node
                    && kind != ChangeKind::Deleted
                {
                    change.link_target = Some(target.into());
                }
                changes.push(change);
            }
        }
        for repository in &self.repositories {
            changes.push(Change::new(
                repository.change.dot_git(),
                ChangeKind::Modified,
                FileType::Directory,
            ));
        }
        changes.sort_by(|first, second| first.path.cmp(&second.path));
        changes
    }

    /// The differences that the options take, with the new directories that those need.
    pub(crate) fn choose(&self, options: &ApplyOptions) -> Vec<&Difference> {
        let mut chosen = Vec::new();
        let mut needed: HashSet<&Path> = HashSet::new();
        for (difference, has_children) in self.with_children().rev() {
            let is_only_a_parent =
                has_children && difference.old.is_none() && is_directory(&difference.new);
            let is_wanted = if is_only_a_parent {
                needed.contains(&*difference.path)
            } else {
                options.selects_path(&difference.path, difference.is_ignored)
            };
            if is_wanted && options.applies(difference.withheld) {
                needed.insert(parent_of(&difference.path));
                chosen.push(difference);
            }
        }
        chosen.reverse();
        chosen
    }

    /// `direct` is the host's directory, if the sandbox has written the files there.
    pub(crate) fn digests(&self, direct: Option<&HostDir>, job: &Job) -> BTreeMap<PathBuf, String> {
        let mut digests = BTreeMap::new();
        let fitting = self.differences.iter().filter(|it| it.withheld != Some(Withheld::TooLarge));
        for Difference { path, new, .. } in fitting {
            let Some(Node::File(file)) = new else { continue };
            let opened =
                direct.map_or_else(|| file.open(path), |directory| directory.open_file(path));
            // A file that cannot be read is recorded without a digest.
            let digest = opened.and_then(|file| digest_of(file, job)).ok();
            digests.extend(digest.map(|digest| (path.clone(), hex::encode(digest))));
        }
        digests
    }
}
