//! The directory that holds layers.

use std::collections::HashSet;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use cofferdam_leftovers::{Lock, OwnedDirectory, make_private};

use crate::format::damaged;
use crate::layer::{FILES, Layer, Place};
use crate::{Directory, Draft, Snapshot, Status};

/// The word in the name of a layer that belongs to one process.
pub const TEMPORARY_LABEL: &str = "layer";
/// A lookup passes every layer, and the options of a mount must fit one page.
const MOST_LAYERS: usize = 12;
/// A stack is merged when it weighs this much more than twice what it shows.
const TOLERATED_GARBAGE: u64 = 64 << 20;
/// How many directories are made for a new layer, if a collection takes each just then.
const MOST_ATTEMPTS: u32 = 3;

/// Where layers are kept.
#[derive(Debug, Clone, PartialEq)]
pub struct LayerStore {
    pub(crate) directory: PathBuf,
    pub(crate) is_durable: bool,
}

impl LayerStore {
    /// A store whose layers survive a power cut, and stay until they are [collected](Self::collect).
    pub fn open(directory: &Path) -> io::Result<Self> {
        make_private(directory)?;
        Ok(Self { directory: directory.into(), is_durable: true })
    }

    /// A store whose layers go with the last snapshot that has them.
    pub fn temporary(parent: &Path) -> Self {
        Self { directory: parent.into(), is_durable: false }
    }

    /// Begins a layer.
    pub fn draft(&self) -> Draft {
        Draft::new(self.clone())
    }

    /// Lays over a snapshot what it takes to show this tree, whose content is all in other layers.
    pub fn publish(&self, beneath: &Snapshot, wanted: &Directory) -> io::Result<Snapshot> {
        self.draft().publish(beneath, wanted)
    }

    /// Opens the snapshot that has these [names](Snapshot::names).
    pub fn load(&self, names: &[String]) -> io::Result<Snapshot> {
        let layers = names.iter().map(|name| Layer::open(&self.directory_of(name)?));
        Ok(Snapshot::of_layers(layers.collect::<io::Result<Vec<_>>>()?))
    }

    pub(crate) fn directory_of(&self, name: &str) -> io::Result<PathBuf> {
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(damaged(format_args!("{name:?} is not the name of a layer")));
        }
        Ok(self.directory.join(name))
    }

    /// The same tree in a stack that this store can [load](Self::load) again. Layers from elsewhere
    /// are merged into one of its own.
    pub fn take_in(&self, snapshot: &Snapshot) -> io::Result<Snapshot> {
        let is_own = |layer: &Layer| {
            layer.is_stored
                && layer.place.directory().and_then(Path::parent) == Some(&self.directory)
        };
        let own = snapshot.layers.iter().take_while(|layer| is_own(layer)).count();
        if !self.is_durable || (own == snapshot.depth() && !snapshot.is_unstacked) {
            return Ok(snapshot.clone());
        }
        self.publish(&snapshot.lowest(own), snapshot.tree())
    }

    /// The same tree in fewer layers, if the stack has become deep or is mostly old versions. The
    /// lowest `floor` layers stay as they are. Merging makes hard links, and copies nothing.
    pub fn compact(&self, snapshot: Snapshot, floor: usize) -> io::Result<Snapshot> {
        let above = snapshot.layers.get(floor..).unwrap_or_default();
        if above.len() < 2 {
            return Ok(snapshot);
        }
        let weights: Vec<u64> = above.iter().map(|layer| layer.delta.added.weight()).collect();
        let total = weights.iter().copied().fold(0, u64::saturating_add);
        let is_mostly_garbage = total > TOLERATED_GARBAGE
            && total - TOLERATED_GARBAGE > snapshot.tree().weight().saturating_mul(2);
        if is_mostly_garbage {
            return self.publish(&snapshot.lowest(floor), snapshot.tree());
        }
        if above.len() <= MOST_LAYERS {
            return Ok(snapshot);
        }
        // A layer stays if it outweighs all above it, so that each file is linked only a few times.
        let mut rest = total;
        let outweighs_the_rest = |weight: &&u64| {
            rest = rest.saturating_sub(**weight);
            **weight > rest
        };
        let staying = weights.iter().take(MOST_LAYERS / 2).take_while(outweighs_the_rest).count();
        self.publish(&snapshot.lowest(floor + staying), snapshot.tree())
    }

    /// Removes each layer that no process has open and that `needed` does not name, and each draft
    /// whose process has died. Returns how many that were.
    pub fn collect(&self, needed: impl Fn() -> io::Result<HashSet<String>>) -> io::Result<usize> {
        /// This bounds the descriptors that are open at once.
        const BATCH: usize = 64;
        let named = needed()?;
        let mut unneeded = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            unneeded.extend(entry?.file_name().into_string().ok().filter(|it| !named.contains(it)));
        }
        let mut removed = 0;
        for batch in unneeded.chunks(BATCH) {
            let lock = |name| Some((name, Lock::if_unused(&self.directory.join(name))?));
            let locked: Vec<(&String, Lock)> = batch.iter().filter_map(lock).collect();
            // Whoever published one of these may have named it and ended since we asked.
            let named = needed()?;
            for (name, _lock) in locked.iter().filter(|(name, _)| !named.contains(*name)) {
                match Layer::remove(&self.directory.join(name)) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    other => removed += other.map(|()| 1)?,
                }
            }
        }
        Ok(removed)
    }

    /// Makes the directory of a new layer, which goes when it is dropped unless it is stored.
    pub(crate) fn new_place(&self) -> io::Result<Place> {
        let mut attempts = 1;
        loop {
            match self.try_new_place() {
                Err(error) if error.kind() == ErrorKind::NotFound && attempts < MOST_ATTEMPTS => {}
                other => return other,
            }
            attempts += 1;
        }
    }

    fn try_new_place(&self) -> io::Result<Place> {
        let directory = if self.is_durable {
            let mut builder = tempfile::Builder::new();
            builder.prefix("").rand_bytes(16).permissions(fs::Permissions::from_mode(0o700));
            builder.tempdir_in(&self.directory)?.keep()
        } else {
            OwnedDirectory::new(&self.directory, TEMPORARY_LABEL).map_err(io::Error::other)?.keep()
        };
        let lock = Place::lock(&directory)?;
        if !Status::of_file(&lock)?.is_ours() {
            // The store hands its group down, and an overlay could not copy up a file of that group.
            // Where that cannot be changed, as on a file system with no owners, no overlay is laid.
            std::os::unix::fs::fchown(&lock, None, Some(crate::sys::own_ids().1)).ok();
        }
        DirBuilder::new().mode(0o700).create(directory.join(FILES))?;
        let place = Place::within(directory, lock)?;
        place.remove_when_unused(true);
        Ok(place)
    }
}
