//! Remembers the last freeze of each directory, for the next one to build on.
//!
//! Sandboxes share a base only if the directory, the rules and the scanner are the same, so no layer of
//! it has a file that one of them must not see.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cofferdam_layers::format::{Durability, Format, StoredPath};
use cofferdam_layers::{LayerStore, Snapshot};
use cofferdam_leftovers::{make_private, remove_tree};
use cofferdam_runtime::ByteSize;
use cofferdam_runtime::text::printable;
use parking_lot::MutexGuard;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::temporary::{self, InMemory, sweep_temporary_layers};

use crate::blocking::{Job, wait_for_lock};
use crate::private::temporary_layers;
use crate::saved::{collect_layers, layers_in};
use crate::scan::ScanRules;
use crate::scan::exposure::Examined;

/// Raise this when the scanner comes to hide more, so that no older base is built on.
const SCANNER_VERSION: u32 = 2;
const BASE: Format = Format { name: "base", version: 1 };
const EXAMINED: Format = Format { name: "examined", version: 1 };
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// The most that the bases of other directories may weigh when a new one is made.
const MOST_KEPT: ByteSize = ByteSize::gib(5);

#[derive(Serialize, Deserialize)]
struct StoredBase {
    directory: StoredPath,
    layers: Vec<String>,
    weight: u64,
}

pub(crate) struct Base {
    layers: LayerStore,
    root: PathBuf,
    home: Home,
}

enum Home {
    Store { store: PathBuf, directory: PathBuf },
    Memory(Arc<InMemory>),
}

/// The right to add to a base.
pub(super) struct Turn<'a> {
    base: &'a Base,
    in_memory: Option<MutexGuard<'a, Snapshot>>,
    _lock: Option<crate::blocking::Lock>,
}

fn key_of(root: &Path, rules: &ScanRules) -> io::Result<String> {
    let key = postcard::to_allocvec(&(SCANNER_VERSION, StoredPath(root.into()), rules));
    Ok(hex::encode(&Sha256::digest(key.map_err(io::Error::other)?)[..16]))
}

/// The last freeze of a directory under these rules. It is empty if there is none to be had.
pub(crate) fn last_base(store: Option<&Path>, root: &Path, rules: &ScanRules) -> Snapshot {
    if store.is_none() && !key_of(root, rules).is_ok_and(|key| temporary::has_base(&key)) {
        return Snapshot::default();
    }
    Base::open(store, root, rules).map(|base| base.last()).unwrap_or_default()
}

impl Base {
    pub(crate) fn open(store: Option<&Path>, root: &Path, rules: &ScanRules) -> io::Result<Self> {
        let root = root.to_owned();
        let key = key_of(&root, rules)?;
        if let Some(store) = store {
            let home = Home::Store { store: store.into(), directory: bases_in(store).join(key) };
            return Ok(Self { layers: layers_in(store)?, root, home });
        }
        let home = Home::Memory(temporary::base(key, &root));
        Ok(Self { layers: temporary_layers(), root, home })
    }

    pub(super) fn layers(&self) -> &LayerStore {
        &self.layers
    }

    /// A base that is missing or damaged counts as empty, and so is made anew.
    pub(super) fn last(&self) -> Snapshot {
        let directory = match &self.home {
            Home::Memory(kept) => return unless_swept(&kept.last.lock()),
            Home::Store { directory, .. } => directory,
        };
        let load = || -> io::Result<Snapshot> {
            let stored: StoredBase = BASE.read(directory)?.ok_or(io::ErrorKind::NotFound)?;
            File::open(directory)?.set_modified(SystemTime::now())?;
            self.layers.load(&stored.layers)
        };
        load().unwrap_or_default()
    }

    /// How far git's history has been searched for the hidden files.
    pub(crate) fn examined(&self) -> Examined {
        match &self.home {
            Home::Memory(kept) => kept.examined.lock().clone(),
            Home::Store { directory, .. } => {
                EXAMINED.read(directory).ok().flatten().unwrap_or_default()
            }
        }
    }

    pub(crate) fn keep_examined(&self, examined: Examined) {
        match &self.home {
            Home::Memory(kept) => *kept.examined.lock() = examined,
            Home::Store { directory, .. } => {
                let write = |()| EXAMINED.write(directory, &examined, Durability::Unsynced);
                // Without the record, the next start only searches again.
                make_private(directory).and_then(write).ok();
            }
        }
    }

    pub(super) fn take_turn(&self, job: &Job) -> io::Result<Turn<'_>> {
        match &self.home {
            Home::Memory(kept) => {
                sweep_temporary_layers();
                let in_memory = Some(kept.last.lock());
                Ok(Turn { base: self, in_memory, _lock: None })
            }
            Home::Store { directory, .. } => {
                make_private(directory)?;
                let lock = wait_for_lock(File::open(directory)?, job)?;
                Ok(Turn { base: self, in_memory: None, _lock: Some(lock) })
            }
        }
    }
}

impl Turn<'_> {
    pub(super) fn last(&self) -> Snapshot {
        self.in_memory.as_deref().map_or_else(|| self.base.last(), unless_swept)
    }

    /// Makes a snapshot the base, in place of the one that it was built on.
    pub(super) fn finish(mut self, frozen: Snapshot, last: Snapshot) -> io::Result<Snapshot> {
        let frozen = self.base.layers.compact(frozen, 0)?;
        if let Some(in_memory) = &mut self.in_memory {
            **in_memory = frozen.clone();
        }
        let Home::Store { store, directory } = &self.base.home else { return Ok(frozen) };
        let stored = StoredBase {
            directory: StoredPath(self.base.root.clone()),
            layers: frozen.names(),
            weight: frozen.tree().weight(),
        };
        // If a power cut takes this, the next freeze only copies more.
        BASE.write(directory, &stored, Durability::Unsynced)?;
        let is_new = last.depth() == 0;
        let was_merged = !stored.layers.starts_with(&last.names());
        drop(last);
        if is_new {
            prune(store, MOST_KEPT, Some(directory));
        }
        if is_new || was_merged {
            collect_layers(store);
        }
        Ok(frozen)
    }
}

/// Whoever tidies the temporary directory may have taken a layer.
fn unless_swept(base: &Snapshot) -> Snapshot {
    let is_whole = base.lower_directories().iter().flatten().all(|directory| directory.exists());
    if is_whole { base.clone() } else { Snapshot::default() }
}

fn bases_in(store: &Path) -> PathBuf {
    store.join("bases")
}

/// Each base's directory in the store, with its record if that can be read.
fn all_in(store: &Path) -> impl Iterator<Item = (PathBuf, Option<StoredBase>)> {
    let entries = fs::read_dir(bases_in(store)).into_iter().flatten().flatten();
    entries.map(|entry| (entry.path(), BASE.read(&entry.path()).ok().flatten()))
}

/// The layers that the store's bases have.
pub(crate) fn layer_names(store: &Path) -> impl Iterator<Item = String> {
    all_in(store).filter_map(|(_, stored)| stored).flat_map(|stored| stored.layers)
}

/// About how many bytes the store's bases take.
pub(crate) fn weight(store: &Path) -> u64 {
    all_in(store).filter_map(|(_, stored)| Some(stored?.weight)).fold(0, u64::saturating_add)
}

/// Forgets each base whose directory is gone or that is a week old, and the oldest of the rest until
/// they weigh at most `size`. Work names the layers that it needs itself, so those stay.
pub(crate) fn prune(store: &Path, size: ByteSize, spared: Option<&Path>) -> Vec<String> {
    let age_of = |directory: &Path| {
        let used = directory.metadata().and_then(|metadata| metadata.modified());
        used.ok().and_then(|used| used.elapsed().ok()).unwrap_or_default()
    };
    let others = all_in(store).filter(|(directory, _)| Some(&**directory) != spared);
    let mut bases: Vec<_> = others.map(|(place, stored)| (age_of(&place), place, stored)).collect();
    bases.sort_by_key(|(age, ..)| *age);
    let mut total = 0u64;
    let mut removed = Vec::new();
    for (age, directory, stored) in bases {
        let is_gone = stored.as_ref().is_some_and(|stored| !stored.directory.0.is_dir());
        let with_it = total.saturating_add(stored.as_ref().map_or(0, |stored| stored.weight));
        if !is_gone && age <= KEPT_FOR && (with_it <= size.as_u64() || stored.is_none()) {
            total = with_it;
            continue;
        }
        // A freeze is adding to one that is locked.
        let Some(_lock) = crate::blocking::Lock::if_unused(&directory) else { continue };
        if remove_tree(&directory).is_ok() {
            let describe =
                |stored: StoredBase| format!("the base of {}", printable(stored.directory.0));
            removed.extend(stored.map(describe));
        }
    }
    removed
}
