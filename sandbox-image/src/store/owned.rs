//! The second copy of an image, whose files have their real owners. It blocks.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use cofferdam_leftovers::OwnedDirectory;
use cofferdam_runtime::{Error, Result};
use cofferdam_wire::OsBytes;
use cofferdam_wire::root::{Handover, IdRange, Shared};

use super::root::{ROOT, publish};
use super::{Lock, UnpackedImage};
use crate::oci::layer::make_directory;
use crate::{Progress, ids};

fn owned_copy(entry: &Path, range: &IdRange) -> PathBuf {
    entry.join(format!("owned-{}-{}", range.first_uid, range.first_gid))
}

impl UnpackedImage {
    /// A second copy of its files, which have their real owners among these ids. It is made once.
    pub fn root_with_owners(&self, range: &IdRange) -> Result<PathBuf> {
        let copy = owned_copy(&self.entry, range);
        if copy.exists() {
            return Ok(copy.join(ROOT));
        }
        let failed = |error| Error::io("give owners to the files in", &copy, error);
        let _turn = Lock::exclusive(&self.root()).map_err(failed)?;
        if !copy.exists() {
            self.store.observer.report(Progress::Preparing);
            let draft = OwnedDirectory::new(&self.store.path, "owned")?;
            let made = self.fill(&draft.path().join(ROOT), range);
            let made = made.and_then(|()| publish(draft.path(), &copy));
            // Whatever was handed over must come back, or the draft could not be removed.
            made.inspect_err(|_| drop(ids::reclaim(draft.path()))).map_err(failed)?;
        }
        Ok(copy.join(ROOT))
    }

    fn fill(&self, tree: &Path, range: &IdRange) -> io::Result<()> {
        let beneath = self.nearest_with_owners(range);
        let plain_beneath = beneath.as_ref().map(|(entry, _)| entry.join(ROOT));
        let left = copy_tree(&self.root(), tree, plain_beneath.as_deref())?;

        let is_left: HashSet<&PathBuf> = left.iter().collect();
        let mut owners = self.owners()?;
        owners.retain(|it| !is_left.contains(&it.path.as_path().to_owned()));
        let shared = beneath.as_ref().map(|(entry, _)| Shared {
            tree: OsBytes::new(owned_copy(entry, range).join(ROOT)),
            paths: left.iter().map(OsBytes::new).collect(),
        });
        let tree = OsBytes::new(tree);
        ids::hand_over(&Handover { range: range.clone(), tree, owners: Some(owners), shared })
    }

    /// The entry of the image with most of this one's layers that has such a copy. The lock keeps it there.
    fn nearest_with_owners(&self, range: &IdRange) -> Option<(PathBuf, Lock)> {
        let mut record = self.record.clone();
        while record.layers.pop().is_some() {
            let entry = self.store.root_entry(&record);
            // A root that cannot be locked has been pruned, or has never been there.
            if let Ok(lock) = Lock::shared(&entry)
                && owned_copy(&entry, range).exists()
            {
                return Some((entry, lock));
            }
        }
        None
    }
}

/// Copies a root, but for the files that are the very same ones in `beneath`. Returns the paths of those.
fn copy_tree(from: &Path, to: &Path, beneath: Option<&Path>) -> io::Result<Vec<PathBuf>> {
    let mut left = Vec::new();
    let mut first_names: HashMap<u64, PathBuf> = HashMap::new();
    for entry in walkdir::WalkDir::new(from) {
        let entry = entry?;
        let metadata = entry.metadata()?;
        let path = entry.path().strip_prefix(from).map_err(io::Error::other)?;
        let copy = to.join(path);
        let is_shared = |beneath: &Path| {
            beneath.join(path).symlink_metadata().is_ok_and(|other| other.ino() == metadata.ino())
        };
        if metadata.is_dir() {
            make_directory(&copy, metadata.mode())?;
        } else if beneath.is_some_and(is_shared) {
            left.push(path.to_owned());
        } else if let Some(first) = first_names.get(&metadata.ino()) {
            fs::hard_link(first, copy)?;
        } else if metadata.is_symlink() {
            symlink(entry.path().read_link()?, copy)?;
        } else {
            fs::copy(entry.path(), &copy)?;
            File::open(&copy)?.set_modified(metadata.modified()?)?;
            first_names.insert(metadata.ino(), copy);
        }
    }
    Ok(left)
}
