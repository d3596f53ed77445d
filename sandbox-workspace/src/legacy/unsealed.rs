//! Reads work that was never sealed. That is the sandbox's own layer, the names that its directory had at
//! the start, and copies of the files that git could not have given back.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_layers::format::{StoredPath, damaged};
use cofferdam_layers::paths::{is_safe_path, join, parent_of};
use cofferdam_layers::{Directory, Draft, Node, RegularFile, Timestamp, read_in_place};
use cofferdam_runtime::{ByteSize, Result};
use serde::Deserialize;

use super::first;
use super::stored::{OldNode, OldRecord};
use crate::HostWorkspace;
use crate::blocking::Job;
use crate::freeze::Freezer;
use crate::git::repository::Repository;
use crate::git::{Git, index};
use crate::private::temporary_layers;
use crate::saved::run::wait_for_supervisor;
use crate::saved::work::cannot_read;
use crate::saved::{LayerKind, LayerPlan, WorkDirectory};
use crate::scan::{Depth, ScanRules};
use crate::state::{Origin, Part, Stacks, State, Trees};

/// For each directory: its path, its mode, its inode and its packed children.
type Listing = Vec<(StoredPath, u32, u64, Vec<u8>)>;
/// The small files of a git directory, with their content at the start.
type GitFiles = Vec<(StoredPath, Vec<u8>)>;

#[derive(Deserialize)]
struct OldWorkspace {
    own: OldTree,
    linked_git: Option<OldTree>,
    repositories: Vec<(Repository, GitFiles)>,
}

#[derive(Deserialize)]
struct OldTree {
    _root: StoredPath,
    started: Timestamp,
    listing: Listing,
    edits: Vec<(StoredPath, Option<Vec<u8>>)>,
}

#[derive(Deserialize)]
enum Note {
    Copied(StoredPath, OldNode),
    /// The file is neither copied nor clean.
    Skipped(StoredPath),
    /// Every file of this directory that has no note of its own is clean.
    Checked(StoredPath),
    Contested(StoredPath),
    Inherited(StoredPath, Option<OldNode>),
}

pub(super) fn read(work: &WorkDirectory, record: &OldRecord, job: &Job) -> Result<State> {
    let failed = |error| cannot_read(work, error);
    wait_for_supervisor(&record.layers);
    let old: Option<OldWorkspace> = first("base")
        .read(work.path())
        .and_then(|base| base.ok_or_else(|| damaged("its base is missing")))
        .map_err(failed)?;
    let directory = record.directory.as_ref().map(|directory| directory.path());
    let mut fresh = State::default();
    if let Some(root) =
        directory.or(record.clone.clone().map(|clone| clone.0)).filter(|it| it.is_dir())
    {
        let rules = &ScanRules::default();
        let freezer = Freezer {
            rules,
            store: Some(work.store()),
            copy_limit: ByteSize::bytes(u64::MAX),
            job,
        };
        let frozen =
            freezer.freeze(HostWorkspace::open(&root, rules, Depth::Versions, freezer.store)?)?;
        fresh = State::fresh(frozen.origin, frozen.stacks);
    }
    let mut origin = Origin { directory: record.directory.clone(), ..Origin::clone(&fresh.origin) };
    let mut merge_base = fresh.base.trees();
    let mut originals = Originals::open(work).map_err(failed)?;
    if let Some(old) = &old {
        go_back_to_the_start(old, &mut origin, &mut merge_base, &mut originals).map_err(failed)?;
    }
    let mut current = merge_base.clone();
    for layer in &record.layers {
        let tree = old.as_ref().and_then(|old| match layer.part {
            Part::Workspace => Some(&old.own),
            Part::LinkedGit => old.linked_git.as_ref(),
        });
        let sides = (&mut merge_base[layer.part], &mut current[layer.part]);
        lay(work, layer, tree, sides, &originals).map_err(failed)?;
    }
    Ok(State {
        origin: origin.into(),
        merge_base: Stacks::unstacked(merge_base),
        current: Stacks::unstacked(current),
        ..fresh
    })
}

/// Hides what was hidden, and gives each repository the refs and the index that the sandbox started with.
fn go_back_to_the_start(
    old: &OldWorkspace,
    origin: &mut Origin,
    trees: &mut Trees,
    originals: &mut Originals,
) -> io::Result<()> {
    for (path, _) in old.own.edits.iter().filter(|(_, shown)| shown.is_none()) {
        trees[Part::Workspace].graft(&path.0, None);
        origin.hidden.insert(path.clone());
    }
    for (repository, ref_files) in &old.repositories {
        if !repository.has_safe_paths() || !ref_files.iter().all(|(path, _)| is_safe_path(&path.0))
        {
            return Err(damaged("a repository has an unsafe path"));
        }
        if !origin.repositories.contains(repository) {
            origin.repositories.push(repository.clone());
        }
        let holder = &mut trees[repository.part];
        let was_stored = |path: &Path| {
            let others =
                ["refs/remotes", "refs/notes", "logs"].map(|name| repository.common.join(name));
            !others.iter().any(|other| path.starts_with(other))
                && !path.to_string_lossy().contains("index")
        };
        for (path, _) in
            repository.state_files(&holder.clone()).iter().filter(|(path, _)| was_stored(path))
        {
            holder.graft(path, None);
        }
        let draft = temporary_layers().draft();
        for (path, content) in ref_files {
            let path = repository.common.join(&path.0);
            holder.put(&path, Some(Node::File(draft.add(&path, 0o644, &content[..])?)));
        }
        let index_path = repository.index_path();
        if let Some(copy) = originals.copied.get(&repository.work_tree.join(".git/index")) {
            holder.put(&index_path, Some(originals.to_node(copy, &index_path, &draft)?));
        }
        let Some(common) = origin.host_common(repository) else { continue };
        let git = Git::of_user(&join(&common, &repository.own), &common, repository.is_sha256);
        index::entries(&holder.read(&index_path)?.unwrap_or_default(), |entry| {
            let summary = entry.summary();
            let mode = if summary.is_executable { 0o755 } else { 0o644 };
            let tracked = Tracked {
                git: git.clone(),
                id: entry.object_id(),
                size: summary.size.into(),
                mode,
            };
            originals.tracked.insert(repository.work_tree.join(entry.path), tracked);
        });
    }
    Ok(())
}

/// Gives one side what the sandbox wrote, and the other what it had started from at those paths.
fn lay(
    work: &WorkDirectory,
    layer: &LayerPlan,
    old: Option<&OldTree>,
    (merge_base, current): (&mut Directory, &mut Directory),
    originals: &Originals,
) -> io::Result<()> {
    let [in_store, copy_name] = match layer.part {
        Part::Workspace => ["layer", "copy"],
        Part::LinkedGit => ["git-layer", "git-copy"],
    };
    let location =
        if layer.is_outside(work.id()) { layer.source.clone() } else { work.path().join(in_store) };
    if !location.exists() {
        return Ok(());
    }
    let start = old.map(|old| names_of(&old.listing)).transpose()?.unwrap_or_default();
    let (written, copied) = match layer.kind {
        LayerKind::Upper => (read_in_place(&location, &start)?, None),
        LayerKind::Copy => match first(copy_name).read::<(Timestamp, Listing)>(work.path())? {
            Some((copied, _)) => (read_in_place(&location, &Directory::default())?, Some(copied)),
            // The copy was never finished, so no command ran.
            None => return Ok(()),
        },
    };
    let frozen = merge_base.clone();
    let draft = temporary_layers().draft();
    for found in start.compare(&written) {
        let path = &found.path;
        let stamp = found.new.and_then(Node::as_file).and_then(|file| file.stamp);
        if found.old.is_some()
            && stamp.zip(copied).is_some_and(|(stamp, copied)| stamp.changed <= copied)
        {
            continue;
        }
        let base = match (found.old, old) {
            (Some(Node::File(_)), Some(old)) if layer.part == Part::Workspace => {
                Some(originals.base_of(path, old, frozen.get(path), &draft)?)
            }
            (Some(Node::File(_)), _) => frozen.get(path).cloned(),
            (other, _) => other.cloned(),
        };
        merge_base.put(path, originals.overruling(path, &draft)?.unwrap_or(base));
        if found.new.is_some() || current.directory(parent_of(path)).is_some() {
            current.put(path, found.new.cloned());
        }
    }
    Ok(())
}

/// The tree of a listing. Files and links have only their names.
fn names_of(listing: &Listing) -> io::Result<Directory> {
    const SPECIAL: u8 = 0;
    const DIRECTORY: u8 = 2;
    let mut tree = Directory::default();
    for (StoredPath(directory), mode, _, packed) in listing {
        tree.put(directory, Some(Node::Directory(Directory::new(*mode, Timestamp::default()))));
        // Each child has its type in one byte, its inode in eight, the length of its name in two, and the name.
        let mut rest = &packed[..];
        while let Some((&[kind, .., low, high], after)) = rest.split_first_chunk::<11>() {
            let split = after.split_at_checked(u16::from_le_bytes([low, high]).into());
            let (name, after) = split.ok_or_else(|| damaged("its base is cut short"))?;
            let path = directory.join(OsStr::from_bytes(name));
            if !is_safe_path(&path) {
                return Err(damaged("its base has an unsafe path"));
            }
            if kind != DIRECTORY && kind != SPECIAL {
                tree.put(&path, Some(Node::File(RegularFile::unknown())));
            }
            rest = after;
        }
    }
    Ok(tree)
}

struct Tracked {
    git: Git,
    id: String,
    size: u64,
    mode: u32,
}

/// What is known of the files of the start.
#[derive(Default)]
struct Originals {
    spool: Option<File>,
    copied: HashMap<PathBuf, OldNode>,
    skipped: HashSet<PathBuf>,
    checked: HashSet<PathBuf>,
    /// The bases that came with resumed work or with a snapshot.
    inherited: HashMap<PathBuf, Option<OldNode>>,
    tracked: HashMap<PathBuf, Tracked>,
}

impl Originals {
    fn open(work: &WorkDirectory) -> io::Result<Self> {
        let mut originals =
            Self { spool: Some(File::open(work.path().join("originals"))?), ..Self::default() };
        let notes = fs::read(work.path().join("originals-notes"))?;
        let mut rest = &notes[..];
        // A crash may have cut the last note short.
        while let Ok((note, after)) = postcard::take_from_bytes(rest) {
            match note {
                Note::Copied(path, node) => drop(originals.copied.insert(path.0, node)),
                Note::Skipped(path) => drop(originals.skipped.insert(path.0)),
                Note::Checked(path) => drop(originals.checked.insert(path.0)),
                Note::Contested(path) if path.0.ends_with(".git/HEAD") => {}
                Note::Contested(path) => {
                    originals.inherited.insert(path.0, Some(OldNode::Unknown { _is_link: false }));
                }
                Note::Inherited(path, node) => drop(originals.inherited.insert(path.0, node)),
            }
            rest = after;
        }
        Ok(originals)
    }

    /// A copy that a power cut has damaged is not known.
    fn to_node(&self, node: &OldNode, path: &Path, draft: &Draft) -> io::Result<Node> {
        match self.spool.as_ref().map(|spool| node.to_node(path, spool, draft)) {
            Some(Err(error)) if error.kind() != io::ErrorKind::InvalidData => Err(error),
            Some(Ok(node)) => Ok(node),
            _ => Ok(Node::File(RegularFile::unknown())),
        }
    }

    fn overruling(&self, path: &Path, draft: &Draft) -> io::Result<Option<Option<Node>>> {
        let to_node = |node: &Option<OldNode>| {
            node.as_ref().map(|it| self.to_node(it, path, draft)).transpose()
        };
        self.inherited.get(path).map(to_node).transpose()
    }

    /// What a file or a link was at the start. Where that is not known, it is never guessed.
    fn base_of(
        &self,
        path: &Path,
        old: &OldTree,
        frozen: Option<&Node>,
        draft: &Draft,
    ) -> io::Result<Node> {
        let is_unchanged = |node: &&Node| match node {
            _ if crate::git::control::within_git(path).is_some() => true,
            Node::File(file) => file.stamp.is_some_and(|stamp| stamp.changed <= old.started),
            _ => false,
        };
        if let Some(node) = frozen.filter(is_unchanged) {
            return Ok(node.clone());
        }
        if let Some(copy) = self.copied.get(path) {
            return self.to_node(copy, path, draft);
        }
        let was_clean = self.checked.contains(parent_of(path)) && !self.skipped.contains(path);
        let from_git = self.tracked.get(path).filter(|_| was_clean).and_then(|tracked| {
            let mode = frozen.and_then(Node::as_file).map(|file| file.mode);
            let mode =
                mode.filter(|mode| mode & 0o100 == tracked.mode & 0o100).unwrap_or(tracked.mode);
            // git may have pruned the object. Converted line ends change the size.
            let read =
                tracked.git.stream(&["cat-file", "blob", &tracked.id], io::empty(), |blob| {
                    draft.add(path, mode, blob)
                });
            read.ok().filter(|file| file.size == tracked.size)
        });
        Ok(Node::File(from_git.unwrap_or_else(RegularFile::unknown)))
    }
}
