//! Compares each chosen change with what the host has now, and decides what to do about it.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use cofferdam_layers::paths::parent_of;
use cofferdam_layers::{Draft, HostDir, Node, RegularFile, Status, Timestamp};
use cofferdam_runtime::{Error, Result};

use super::Request;
use super::fingerprint::Fingerprint;
use super::merge::{LARGEST_MERGED, merge, merge_modes};
use super::spelling::{Spellings, collision};
use crate::changes::{Difference, digest_of, is_directory};
use crate::private::temporary_layers;
use crate::state::Part;

pub(super) struct ApplyPlan<'a> {
    /// Parents come first.
    pub(super) changes: Vec<Planned<'a>>,
    pub(super) conflicts: Vec<PathBuf>,
    pub(super) merged: Vec<PathBuf>,
    /// Ignored files of which the host's version stays.
    pub(super) kept: Vec<PathBuf>,
}

pub(super) struct Planned<'a> {
    pub(super) difference: &'a Difference,
    /// What the host has at the path.
    pub(super) current: Option<(Fingerprint, Status)>,
    /// What to write in place of the sandbox's own.
    pub(super) merged: Option<RegularFile>,
}

enum Verdict {
    Take,
    TakeMerged(RegularFile),
    AlreadyThere,
    Conflict,
}

pub(super) fn make<'a>(
    request: &Request<'a>,
    chosen: &[&'a Difference],
    directory: &HostDir,
) -> Result<ApplyPlan<'a>> {
    let removed = chosen.iter().filter(|difference| difference.new.is_none());
    let mut planner = Planner {
        request,
        directory,
        removed: removed.map(|difference| &*difference.path).collect(),
        directories: HashSet::from([Path::new("")]),
        spellings: Spellings::new(directory),
        frozen_files: OnceCell::new(),
        merges: temporary_layers().draft(),
        plan: ApplyPlan {
            changes: Vec::new(),
            conflicts: Vec::new(),
            merged: Vec::new(),
            kept: Vec::new(),
        },
    };
    for difference in chosen {
        let failed =
            |error| Error::io("apply the change to", request.target.join(&difference.path), error);
        planner.add(difference).map_err(failed)?;
    }
    Ok(planner.plan)
}

struct Planner<'a, 'r> {
    request: &'r Request<'a>,
    directory: &'r HostDir,
    removed: HashSet<&'a Path>,
    /// The directories that exist, or will.
    directories: HashSet<&'a Path>,
    spellings: Spellings<'r>,
    /// The inode, size and time of each file that came from the directory.
    frozen_files: OnceCell<HashSet<(u64, u64, Timestamp)>>,
    /// Takes the results of merges.
    merges: Draft,
    plan: ApplyPlan<'a>,
}

impl<'a> Planner<'a, '_> {
    fn add(&mut self, difference: &'a Difference) -> io::Result<()> {
        let path = &difference.path;
        self.request.job.check()?;
        let mut current = Fingerprint::read_with_status(self.directory, path, self.request.job)?;
        if current.is_some()
            && let Some(other) = self.spellings.other(path)?
        {
            // What was found is another file. If the sandbox has renamed that, it is removed first.
            current = None;
            if difference.new.is_some() && !self.removed.contains(&*other) {
                if !difference.is_ignored {
                    return Err(collision(&other));
                }
                self.plan.kept.push(path.clone());
                return Ok(());
            }
        }
        let merged = match self.judge(difference, current.as_ref())? {
            Verdict::AlreadyThere => return Ok(()),
            Verdict::Conflict if difference.is_ignored => {
                self.plan.kept.push(path.clone());
                return Ok(());
            }
            Verdict::Conflict => {
                self.plan.conflicts.push(path.clone());
                return Ok(());
            }
            Verdict::Take => None,
            Verdict::TakeMerged(merged) => {
                self.plan.merged.push(path.clone());
                Some(merged)
            }
        };
        if is_directory(&difference.new) {
            self.directories.insert(path);
        }
        self.plan.changes.push(Planned { difference, current, merged });
        Ok(())
    }

    fn judge(
        &mut self,
        difference: &'a Difference,
        found: Option<&(Fingerprint, Status)>,
    ) -> io::Result<Verdict> {
        let Difference { path, old, new, .. } = difference;
        if let (Some((Fingerprint::Directory, status)), Some(Node::Directory(new))) = (found, new) {
            // A mode that the user has set on a directory stays.
            let mode_now = status.mode & 0o777;
            let is_as_at_start = matches!(old, Some(Node::Directory(old)) if old.mode == mode_now);
            let is_wanted = mode_now != new.mode && (is_as_at_start || self.request.is_mirror);
            return Ok(if is_wanted { Verdict::Take } else { Verdict::AlreadyThere });
        }
        let current = found.map(|(fingerprint, _)| fingerprint);
        let has_other_time = match (found, new) {
            (Some((_, status)), Some(Node::File(new))) => status.modified != new.modified,
            _ => false,
        };
        if self.is(path, found, new)? && !(self.request.is_mirror && has_other_time) {
            return Ok(Verdict::AlreadyThere);
        }
        if current.is_none() && !self.has_directory(parent_of(path))? {
            return Ok(Verdict::Conflict);
        }
        let overwrites = self.request.is_mirror && !self.request.options.merges();
        // A mirror lets go of the content that it has written, and knows its own files by their times.
        let is_as_mirrored = match (found, old) {
            (Some((_, status)), Some(Node::File(old))) if self.request.is_mirror => {
                let is_coarse =
                    status.modified.nanos == 0 && status.modified.seconds == old.modified.seconds;
                let is_as_copied =
                    self.request.copied_at.is_some_and(|time| status.changed <= time);
                is_as_copied
                    || (status.size == old.size && (status.modified == old.modified || is_coarse))
            }
            _ => false,
        };
        if overwrites
            || is_as_mirrored
            || self.is(path, found, old)?
            || self.is(path, found, new)?
        {
            let replaces_directory = current == Some(&Fingerprint::Directory) && new.is_some();
            let is_blocked = replaces_directory && !self.will_be_empty(path)?;
            return Ok(if is_blocked { Verdict::Conflict } else { Verdict::Take });
        }
        match found {
            Some((current, status)) if self.request.options.merges() && !difference.is_ignored => {
                self.try_merging(difference, current, status)
            }
            _ => Ok(Verdict::Conflict),
        }
    }

    /// Whether what the host has is this node.
    fn is(
        &self,
        path: &Path,
        found: Option<&(Fingerprint, Status)>,
        node: &Option<Node>,
    ) -> io::Result<bool> {
        let Some(((current, status), node)) = found.zip(node.as_ref()) else {
            return Ok(found.is_none() && node.is_none());
        };
        Ok(match (current, node) {
            (Fingerprint::Directory, Node::Directory(_))
            | (Fingerprint::Special, Node::Special) => true,
            (Fingerprint::Symlink(target), Node::Symlink(other)) => target.0 == *other,
            (Fingerprint::File { mode, digest }, Node::File(file)) => {
                file.is_kept()
                    && (*mode, status.size) == (file.mode, file.size)
                    && *digest == digest_of(file.open(path)?, self.request.job)?
            }
            _ => false,
        })
    }

    fn has_directory(&mut self, path: &'a Path) -> io::Result<bool> {
        if !self.directories.contains(path) && self.directory.has_directory(path)? {
            self.directories.insert(path);
        }
        Ok(self.directories.contains(path))
    }

    fn will_be_empty(&self, path: &Path) -> io::Result<bool> {
        for name in self.directory.names(path)? {
            let child = path.join(name);
            if !self.removed.contains(&*child) {
                return Ok(false);
            }
            if self.directory.has_directory(&child)? && !self.will_be_empty(&child)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the user has put another file of the project in this one's place. The sandbox's edit was
    /// not meant for that, however well it would merge.
    fn is_moved_here(&self, path: &Path, old: &RegularFile, found: &Status) -> bool {
        let identify = |file: &RegularFile| Some((file.stamp?.inode, file.size, file.modified));
        let Some(basis) = &self.request.changeset.basis else { return false };
        let base = basis.state.base[Part::Workspace].tree();
        let found = (found.inode, found.size, found.modified);
        // Work that was resumed has a base which is newer than its merge base.
        let was_frozen_here = base.file(path).and_then(identify) == Some(found);
        if was_frozen_here || identify(old).is_none_or(|old| old.0 == found.0) {
            return false;
        }
        let frozen_files = self.frozen_files.get_or_init(|| {
            let files = base.files_beneath("".as_ref()).into_iter();
            files.filter_map(|(_, file)| identify(file)).collect()
        });
        frozen_files.contains(&found)
    }

    fn try_merging(
        &self,
        difference: &Difference,
        current: &Fingerprint,
        status: &Status,
    ) -> io::Result<Verdict> {
        let Difference { path, old: Some(Node::File(old)), new: Some(Node::File(new)), .. } =
            difference
        else {
            return Ok(Verdict::Conflict);
        };
        let Fingerprint::File { mode: host_mode, digest: host_digest } = current else {
            return Ok(Verdict::Conflict);
        };
        let Some(mode) = merge_modes(old.mode, *host_mode, new.mode) else {
            return Ok(Verdict::Conflict);
        };
        if !old.is_kept() || old.size.max(new.size).max(status.size) > LARGEST_MERGED {
            return Ok(Verdict::Conflict);
        }
        if self.is_moved_here(path, old, status) {
            return Ok(Verdict::Conflict);
        }
        let host = self.directory.read(path, LARGEST_MERGED)?;
        // The swap checks against the fingerprint, so that must be of the very text that is merged.
        if digest_of(&host[..], self.request.job)? != *host_digest {
            return Ok(Verdict::Conflict);
        }
        let Some(merged) = merge(&old.read(path)?, &host, &new.read(path)?) else {
            return Ok(Verdict::Conflict);
        };
        if merged == host && mode == *host_mode {
            return Ok(Verdict::AlreadyThere);
        }
        Ok(Verdict::TakeMerged(self.merges.add(path, mode, &merged[..])?))
    }
}
