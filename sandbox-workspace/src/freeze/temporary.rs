//! The bases of a program that names no store. They last as long as it runs.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use cofferdam_layers::{Snapshot, TEMPORARY_LABEL};
use cofferdam_leftovers::{Janitor, abandoned_in, has_label, remove_tree, temporary_directory};
use parking_lot::Mutex;

use crate::scan::exposure::Examined;

/// Each takes room on the disk, and two descriptors for each of its layers.
const MOST_KEPT: usize = 8;

static KEPT: Mutex<Option<Kept>> = Mutex::new(None);

struct Kept {
    process: u32,
    /// The one that was used last comes last.
    bases: Vec<KeptBase>,
    /// If it could not be started, the next program sweeps the bases away.
    _janitor: Option<Janitor>,
}

struct KeptBase {
    key: String,
    root: PathBuf,
    last: Arc<InMemory>,
}

/// What a store would have of a base.
#[derive(Default)]
pub(super) struct InMemory {
    pub(super) last: Mutex<Snapshot>,
    pub(super) examined: Mutex<Examined>,
}

pub(super) fn has_base(key: &str) -> bool {
    KEPT.lock().iter().flat_map(|kept| &kept.bases).any(|base| base.key == key)
}

/// The last freeze under this key, which is empty if there was none. `root` is its directory.
pub(super) fn base(key: String, root: &Path) -> Arc<InMemory> {
    let mut guard = KEPT.lock();
    let process = std::process::id();
    // A child of a fork must neither build on its parent's layers nor remove them.
    std::mem::forget(guard.take_if(|kept| kept.process != process));
    let kept = guard.get_or_insert_with(|| Kept {
        process,
        bases: Vec::new(),
        _janitor: Janitor::start(&temporary_directory(), TEMPORARY_LABEL).ok(),
    });
    let own = kept.bases.iter().position(|base| base.key == key).map(|at| kept.bases.remove(at));
    let own = own.unwrap_or_else(|| KeptBase { key, root: root.into(), last: Arc::default() });
    let last = own.last.clone();
    let mut unwanted: Vec<_> = kept.bases.extract_if(.., |base| !base.root.is_dir()).collect();
    kept.bases.push(own);
    unwanted.extend(kept.bases.drain(..kept.bases.len().saturating_sub(MOST_KEPT)));
    // Removing them takes time, in which other sandboxes must be able to start.
    drop(guard);
    last
}

/// A process that was killed may have left its layers, and any secret that it had revealed.
pub(crate) fn sweep_temporary_layers() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        for abandoned in abandoned_in(&temporary_directory()) {
            if has_label(&abandoned, TEMPORARY_LABEL) {
                // Another process may be removing it too.
                remove_tree(&abandoned).ok();
            }
        }
    });
}
