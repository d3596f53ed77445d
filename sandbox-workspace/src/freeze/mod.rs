//! Turns the user's directory into a snapshot, so that nothing that the user does afterwards changes
//! what a sandbox sees. Each freeze of a directory builds on the last, and copies only what has changed.

pub(crate) mod bases;
mod copying;
mod indexes;
mod size;
pub(crate) mod temporary;

use std::io;
use std::path::Path;

use bases::Base;
use cofferdam_layers::{LayerStore, Node, RegularFile, Snapshot, Stamp};
use cofferdam_runtime::{ByteSize, Error, Result};
use copying::{Copier, new_files};
pub(crate) use copying::{Sharing, copy_file};
use sha2::{Digest, Sha256};

use crate::blocking::Job;
use crate::git::control::{is_object, within_git};
use crate::private::{Private, temporary_layers};
use crate::saved::layers_in;
use crate::scan::{Depth, ScanRules};
use crate::state::{Origin, Part, Stacks};
use crate::{HostWorkspace, git, private};

/// How often a directory is frozen, in the hope of a moment at which git leaves it alone.
const USUAL_ROUNDS: usize = 3;
/// How often that is tried, if git is packing each time.
const MOST_ROUNDS: usize = 100;

pub(crate) struct Freezer<'a> {
    pub(crate) rules: &'a ScanRules,
    /// The store of saved work. With none, the base lasts only as long as this process.
    pub(crate) store: Option<&'a Path>,
    /// The most that is copied without the caller's word.
    pub(crate) copy_limit: ByteSize,
    pub(crate) job: &'a Job,
}

#[derive(Default)]
pub(crate) struct Frozen {
    pub(crate) origin: Origin,
    pub(crate) stacks: Stacks,
    /// The secrets that the caller has revealed, which no store may get.
    pub(crate) revealed: Private,
    pub(crate) notes: Vec<String>,
}

impl Freezer<'_> {
    /// Freezes the directory that was scanned, and the git directory that it points to.
    pub(crate) fn freeze(&self, mut scanned: HostWorkspace) -> Result<Frozen> {
        let mut rounds = 1;
        loop {
            let (mut frozen, is_settled) = self.freeze_parts(&mut scanned, &Part::ALL)?;
            let has_packed = scanned.has_git_packed();
            if is_settled && !has_packed {
                return Ok(frozen);
            }
            scanned = HostWorkspace::scan_workspace(
                scanned.root(),
                self.rules,
                Depth::Versions,
                self.store,
            )?;
            if rounds >= USUAL_ROUNDS && !has_packed {
                self.add_late_objects(&mut frozen, &mut scanned)?;
                if !scanned.has_git_packed() {
                    return Ok(frozen);
                }
            }
            if rounds == MOST_ROUNDS {
                let cause =
                    io::Error::other("git keeps packing its repository; try again when it is done");
                return Err(Error::io("freeze", scanned.root(), cause));
            }
            rounds += 1;
        }
    }

    /// git writes an object before anything names it. So whatever the frozen refs and indexes name is in
    /// a scan that began after they were copied, however busy git is.
    fn add_late_objects(&self, frozen: &mut Frozen, scanned: &mut HostWorkspace) -> Result<()> {
        let layers = self.store.map_or_else(|| Ok(temporary_layers()), layers_in);
        let layers = layers.map_err(|error| Error::io("freeze", scanned.root(), error))?;
        for part in Part::ALL {
            let Some(scanned) = scanned.part_mut(part) else { continue };
            prepare(scanned, part);
            let mut wanted = frozen.stacks[part].tree().clone();
            for repository in frozen.origin.repositories.iter().filter(|found| found.part == part) {
                repository.copy_objects(&scanned.tree, &mut wanted);
            }
            let copier = Copier::new(&layers, Sharing::Objects(part), self.job);
            let last = &frozen.stacks[part];
            let changed = new_files(last.tree().compare(&wanted));
            let copied = copier.copy_changes(scanned, wanted, last, &changed);
            frozen.stacks[part] =
                copied.map_err(|error| Error::io("freeze", scanned.root(), error))?;
        }
        Ok(())
    }

    /// Also returns whether git has left its files alone meanwhile. If not, the snapshot could have a
    /// ref or an index whose objects came too late for the scan.
    pub(crate) fn freeze_parts(
        &self,
        scanned: &mut HostWorkspace,
        parts: &[Part],
    ) -> Result<(Frozen, bool)> {
        let mut frozen = Frozen { notes: scanned.survey.notes.clone(), ..Frozen::default() };
        let mut is_settled = true;
        let repositories = scanned.repositories.clone();
        for &part in parts {
            let Some(scanned) = scanned.part_mut(part) else { continue };
            let root = scanned.root().to_owned();
            let failed = |error| Error::io("freeze", &root, error);
            let revealed = private::take_revealed(scanned).map_err(failed)?;
            let base = Base::open(self.store, &root, self.rules).map_err(failed)?;
            // With no git on the host, an index is applied as a plain file, and must stay the same bytes.
            let own = repositories.iter().filter(|found| found.part == part && git::is_installed());
            let copier = Copier {
                repositories: &own.cloned().collect::<Vec<_>>(),
                workspace: (part == Part::LinkedGit).then(|| frozen.stacks[Part::Workspace].tree()),
                ..Copier::new(base.layers(), Sharing::Objects(part), self.job)
            };
            prepare(scanned, part);
            frozen.stacks[part] = self.update(&base, scanned, &copier, &mut frozen.notes)?;
            frozen.revealed.add(part, revealed);
            is_settled &= !scanned.is_git_busy;
        }
        frozen.origin = scanned.origin(self.rules);
        Ok((frozen, is_settled))
    }

    /// Brings a base up to date.
    fn update(
        &self,
        base: &Base,
        scanned: &mut HostWorkspace,
        copier: &Copier<'_>,
        notes: &mut Vec<String>,
    ) -> Result<Snapshot> {
        let root = scanned.root().to_owned();
        let failed = |error| Error::io("freeze", &root, error);
        stamp_edits(scanned);
        let mut last = base.last();
        scanned.last_base = Snapshot::default();
        let mut wanted = scanned.tree.clone();
        let differences = last.tree().compare(&wanted);
        let mut is_current = differences.is_empty();
        let changed = new_files(differences);
        let left_out = size::leave_out_large_caches(scanned, &mut wanted, &changed, base.layers());
        if !left_out.is_empty() {
            is_current = last.tree().compare(&wanted).is_empty();
        }
        notes.extend(left_out);
        if last.depth() > 0 && is_current {
            return Ok(last);
        }

        // Whoever had the turn before us may have copied most of it.
        let turn = base.take_turn(self.job).map_err(failed)?;
        last = turn.last();
        let changed = new_files(last.tree().compare(&wanted));
        size::check(scanned, &changed, base.layers(), self.copy_limit)?;
        let frozen = copier.copy_changes(scanned, wanted, &last, &changed).map_err(failed)?;
        turn.finish(frozen, last).map_err(failed)
    }
}

/// Freezes a directory of our own, which nothing will write again, and so needs no copy.
pub(crate) fn freeze_own(
    mut scanned: HostWorkspace,
    rules: &ScanRules,
    layers: &LayerStore,
    job: &Job,
) -> Result<Frozen> {
    let root = scanned.root().to_owned();
    let failed = |error| Error::io("freeze", &root, error);
    let mut frozen = Frozen::default();
    frozen.revealed.add(Part::Workspace, private::take_revealed(&mut scanned).map_err(failed)?);
    let wanted = scanned.tree.clone();
    let copier = Copier::new(layers, Sharing::Everything, job);
    let empty = Snapshot::default();
    let files = new_files(empty.tree().compare(&wanted));
    frozen.stacks[Part::Workspace] =
        copier.copy_changes(&mut scanned, wanted, &empty, &files).map_err(failed)?;
    frozen.origin = Origin { directory: None, linked_git: None, ..scanned.origin(rules) };
    Ok(frozen)
}

/// Takes out of a scan what no snapshot has, and what must not count as a change.
pub(crate) fn prepare(scanned: &mut HostWorkspace, part: Part) {
    for endpoint in &scanned.survey.endpoints {
        scanned.tree.graft(endpoint, None);
    }
    let git_directories = match part {
        Part::Workspace => scanned.survey.git_directories.clone(),
        Part::LinkedGit => vec!["".into()],
    };
    for directory in git_directories {
        let files = scanned.tree.files_beneath(&directory).into_iter();
        let objects = files.filter(|(path, _)| is_object(path));
        let objects: Vec<_> = objects.map(|(path, file)| (path, file.clone())).collect();
        for (path, mut object) in objects {
            // Linking an object changes its time, and its name says all about its content. git renews
            // the time of one that is read-only whenever it would have written it again.
            let is_writable = object.mode & 0o222 != 0;
            let changed = if is_writable { object.modified } else { Default::default() };
            object.stamp = Some(Stamp { inode: 0, changed });
            scanned.tree.put(&path, Some(Node::File(object)));
        }
    }
}

/// An edited file is known by its content, since that depends on more than the original.
fn stamp_edits(scanned: &mut HostWorkspace) {
    for (path, shown) in &scanned.edits {
        let Some((shown, found)) = shown.as_ref().zip(scanned.tree.file(path)) else { continue };
        let inode =
            Sha256::digest(shown).first_chunk().map_or(0, |start| u64::from_be_bytes(*start));
        let stamp = Some(Stamp { inode, changed: Default::default() });
        let file = RegularFile { stamp, size: shown.len() as u64, ..found.clone() };
        scanned.tree.put(path, Some(Node::File(file)));
    }
}

/// Whether a path of this part is one of git's objects.
fn is_git_object(part: Part, path: &Path) -> bool {
    is_object(path) && (part == Part::LinkedGit || within_git(path).is_some())
}
