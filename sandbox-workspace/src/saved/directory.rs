//! The directory of one piece of saved work, and the files in it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_layers::format::{Durability, damaged};
use cofferdam_layers::{LayerStore, Timestamp};
use cofferdam_leftovers::{make_private, remove_tree};

use super::record::{MERGE_BASE, RECORD, Record, STATE, SUMMARY, StoredState, Summary};
use super::run::Run;
use crate::blocking::{Job, Lock, wait_for_lock};
use crate::changes::{Changeset, edit};
use crate::freeze::bases;
use crate::git::change::RepositoryChange;
use crate::state::{Part, StackNames, Stacks, State};
use crate::{legacy, timeline};

/// The sandbox's application holds a lock on this file for as long as the sandbox lives.
pub(super) const LIVE_FILE: &str = "live";
const APPLY_PREFIX: &str = "applied-";
const UNDO_PREFIX: &str = "undone-";

#[derive(Debug, Clone)]
pub(crate) struct WorkDirectory {
    store: PathBuf,
    id: String,
    path: PathBuf,
}

pub(super) fn all_work_in(store: &Path) -> PathBuf {
    store.join("work")
}

pub(crate) fn layers_in(store: &Path) -> io::Result<LayerStore> {
    LayerStore::open(&store.join("layers"))
}

/// Removes the layers that no work and no base has.
pub(crate) fn collect_layers(store: &Path) {
    let needed = || -> io::Result<HashSet<String>> {
        let mut names: HashSet<String> = bases::layer_names(store).collect();
        for work in WorkDirectory::all_in(store)? {
            names.extend(work.layer_names()?);
        }
        Ok(names)
    };
    // Work that cannot be read may need any layer. What stays only takes room until the next time.
    if let Err(error) = layers_in(store).and_then(|layers| layers.collect(needed)) {
        tracing::debug!(%error, "unneeded layers stay in the store");
    }
}

impl WorkDirectory {
    pub(crate) fn new(store: &Path, id: &str) -> Self {
        Self { store: store.into(), id: id.into(), path: all_work_in(store).join(id) }
    }

    pub(super) fn all_in(store: &Path) -> io::Result<Vec<Self>> {
        let is_id = |id: &String| id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let mut all = Vec::new();
        for entry in fs::read_dir(all_work_in(store))? {
            let id = entry?.file_name().into_string().ok().filter(is_id);
            all.extend(id.map(|id| Self::new(store, &id)));
        }
        Ok(all)
    }

    pub(crate) fn store(&self) -> &Path {
        &self.store
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Makes it, with a copy of all of this state, and durably.
    pub(crate) fn create_with(&self, record: &Record, state: &State) -> io::Result<()> {
        self.create()?;
        self.write_state(&state.taken_into(&layers_in(self.store())?)?, Durability::Synced)?;
        RECORD.write(self.path(), record, Durability::Synced)
    }

    pub(crate) fn create(&self) -> io::Result<()> {
        make_private(&self.path)
    }

    pub(crate) fn exists(&self) -> bool {
        self.path.join(RECORD.name).exists()
    }

    /// This lock is held while the state is changed.
    pub(crate) fn lock(&self) -> io::Result<Lock> {
        wait_for_lock(File::open(&self.path)?, &Job::default())
    }

    pub(crate) fn is_live(&self) -> bool {
        let would_block =
            |live: File| matches!(live.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
        File::open(self.path.join(LIVE_FILE)).is_ok_and(would_block)
    }

    pub(crate) fn record(&self) -> io::Result<Option<Record>> {
        if legacy::holds(self) { legacy::read_record(self) } else { RECORD.read(&self.path) }
    }

    pub(super) fn stored_state(&self) -> io::Result<StoredState> {
        let stored: StoredState =
            STATE.read(&self.path)?.ok_or_else(|| damaged("its state is missing"))?;
        if !stored.origin.has_safe_paths() {
            return Err(damaged("its state has an unsafe path"));
        }
        Ok(stored)
    }

    pub(crate) fn read_state(&self) -> io::Result<State> {
        let _lock = self.lock()?;
        self.load(&self.stored_state()?)
    }

    pub(super) fn load(&self, stored: &StoredState) -> io::Result<State> {
        let layers = layers_in(&self.store)?;
        Ok(State {
            origin: Arc::new(stored.origin.clone()),
            base: Stacks::load(&layers, &stored.base)?,
            merge_base: Stacks::load(&layers, &stored.merge_base)?,
            current: Stacks::load(&layers, &stored.current)?,
        })
    }

    /// Writes the first state of the work, whose layers must be in its store.
    pub(crate) fn write_state(&self, state: &State, durability: Durability) -> io::Result<()> {
        STATE.write(&self.path, &StoredState::of(state), durability)
    }

    /// Changes the state, and returns when that is on the disk.
    pub(crate) fn update_state(
        &self,
        change: impl FnOnce(&mut State) -> io::Result<()>,
    ) -> io::Result<State> {
        let _lock = self.lock()?;
        let before = self.stored_state()?;
        let mut state = self.load(&before)?;
        change(&mut state)?;
        let after = before.with(&state);
        if after.merge_base != before.merge_base {
            // After a power cut, the merge base must not have what the sandbox has lost.
            Run::all_of(self)?.iter().try_for_each(Run::flush)?;
        }
        if after != before {
            self.store_durably(&after)?;
        }
        Ok(state)
    }

    /// Call this with the lock. The record may have been written in haste, before there was any work.
    pub(super) fn store_durably(&self, stored: &StoredState) -> io::Result<()> {
        File::open(self.path.join(RECORD.name))?.sync_data()?;
        STATE.write(&self.path, stored, Durability::Synced)?;
        cofferdam_layers::format::sync_directory(&all_work_in(&self.store))
    }

    fn layer_names(&self) -> io::Result<Vec<String>> {
        // A run is settled by naming its layer in the state and then removing it, so it is read first.
        let mut names: Vec<String> = Run::all_of(self)?.iter().flat_map(Run::layer_names).collect();
        let mut stacks = Vec::new();
        if let Some(stored) = STATE.read::<StoredState>(&self.path)? {
            stacks.extend([stored.base, stored.merge_base, stored.current]);
        }
        stacks.extend(timeline::layers_of(self)?);
        for record in self.apply_directories() {
            stacks.extend(MERGE_BASE.read::<StackNames>(&record)?);
        }
        names.extend(stacks.iter().flat_map(StackNames::iter).flatten().cloned());
        Ok(names)
    }

    pub(crate) fn summary(&self) -> io::Result<Option<Summary>> {
        SUMMARY.read(&self.path)
    }

    /// Lets a listing count the changes of a sandbox that is running.
    pub(crate) fn note_progress(&self, changeset: &Changeset) {
        // On a full disk, the listing is only out of date.
        SUMMARY.write(&self.path, &Summary::of(changeset), Durability::Unsynced).ok();
    }

    /// Notes in the summary that an apply has taken all of the work, or has it made again.
    pub(crate) fn note_applied(&self, is_whole: bool) -> io::Result<()> {
        match self.summary()? {
            Some(summary) if is_whole && !self.is_live() => SUMMARY.write(
                &self.path,
                &Summary { is_applied: true, ..summary },
                Durability::Synced,
            ),
            _ => self.forget_summary(),
        }
    }

    pub(crate) fn forget_summary(&self) -> io::Result<()> {
        self.remove_part(SUMMARY.name)
    }

    /// The numbers of the entries that have this prefix, from the lowest.
    fn numbers(&self, prefix: &str) -> Vec<u64> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let number =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok();
        let mut numbers: Vec<u64> = entries.filter_map(number).collect();
        numbers.sort_unstable();
        numbers
    }

    fn numbered(&self, prefix: &str) -> Vec<PathBuf> {
        self.numbers(prefix)
            .iter()
            .map(|number| self.path.join(format!("{prefix}{number}")))
            .collect()
    }

    fn next_numbered(&self, prefix: &str) -> PathBuf {
        let number = self.numbers(prefix).last().map_or(1, |last| last.saturating_add(1));
        self.path.join(format!("{prefix}{number}"))
    }

    /// The records of the applies that can be undone, from the oldest.
    pub(crate) fn apply_directories(&self) -> Vec<PathBuf> {
        self.numbered(APPLY_PREFIX)
    }

    pub(crate) fn next_apply_directory(&self) -> PathBuf {
        self.next_numbered(APPLY_PREFIX)
    }

    pub(crate) fn next_undo_directory(&self) -> PathBuf {
        self.next_numbered(UNDO_PREFIX)
    }

    /// The directories with the files that an apply or an undo has displaced.
    pub(crate) fn displaced(&self) -> Vec<PathBuf> {
        [self.apply_directories(), self.numbered(UNDO_PREFIX)].concat()
    }

    /// Whether nothing else would be lost with it, if it has no change.
    pub(super) fn can_go_unchanged(&self, record: &Record) -> bool {
        !record.is_kept_unchanged && self.displaced().is_empty() && !timeline::was_rewound(self)
    }

    pub(crate) fn keep_merge_base_for_undo(record: &Path, merge_base: &Stacks) -> io::Result<()> {
        MERGE_BASE.write(record, &merge_base.names(), Durability::Synced)
    }

    /// Makes these sorted paths and these repositories count as changes again, as before an apply.
    pub(crate) fn move_merge_base_back(
        &self,
        record: &Path,
        paths: &[&Path],
        repositories: &[RepositoryChange],
    ) -> io::Result<()> {
        let Some(names) = MERGE_BASE.read::<StackNames>(record)? else { return Ok(()) };
        let layers = layers_in(&self.store)?;
        let before = Stacks::load(&layers, &names)?.trees();
        let move_back = |state: &mut State| {
            let mut trees = state.merge_base.trees();
            let files = paths.iter().map(|path| (*path, before[Part::Workspace].get(path)));
            edit(&mut trees[Part::Workspace], files);
            for repository in &state.origin.repositories {
                if repositories.iter().any(|change| change.work_tree == repository.work_tree) {
                    repository.copy_state(&before[repository.part], &mut trees[repository.part]);
                }
            }
            state.merge_base = state.merge_base.showing(&trees, &layers)?;
            Ok(())
        };
        self.update_state(move_back).map(drop)
    }

    /// Removes a file or a tree in it, if that exists.
    pub(crate) fn remove_part(&self, name: impl AsRef<Path>) -> io::Result<()> {
        let path = self.path.join(name);
        let removed = match path.symlink_metadata() {
            Ok(metadata) if metadata.is_dir() => remove_tree(&path),
            Ok(_) => fs::remove_file(path),
            Err(error) => Err(error),
        };
        gone_is_fine(removed)
    }

    /// Its layers stay until they are [collected](collect_layers).
    pub(crate) fn remove(&self) -> io::Result<()> {
        // Once the record is gone, what is left of the work is never read.
        self.remove_part(RECORD.name)?;
        gone_is_fine(remove_tree(&self.path))
    }
}

impl StoredState {
    pub(super) fn of(state: &State) -> Self {
        Self {
            origin: (*state.origin).clone(),
            base: state.base.names(),
            merge_base: state.merge_base.names(),
            current: state.current.names(),
            saved: Timestamp::now(),
            is_checkpoint: false,
            settled_run: String::new(),
        }
    }

    /// What is stored once the work has this state.
    pub(super) fn with(&self, state: &State) -> Self {
        let new = Self::of(state);
        Self {
            saved: if new.current == self.current { self.saved } else { new.saved },
            is_checkpoint: self.is_checkpoint,
            settled_run: self.settled_run.clone(),
            ..new
        }
    }
}

pub(crate) fn gone_is_fine(removed: io::Result<()>) -> io::Result<()> {
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
