//! Frees the room of images that are no longer used.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use cofferdam_leftovers::{OwnedDirectory, abandoned_in, remove_tree};
use cofferdam_runtime::text::printable;
use cofferdam_runtime::{Error, Result};

use super::record::{entries, records_in};
use super::{ImageStore, Lock, Origin};
use crate::cache::is_stale;
use crate::ids;

impl ImageStore {
    /// Removes the pulled and derived images that no sandbox has used for 14 days, the disks of virtual
    /// machines likewise, and what dead processes have left. Describes each. Imported and committed
    /// images stay, since nothing else may have them.
    pub async fn prune(&self) -> Result<Vec<String>> {
        self.blocking(|store| {
            let mut removed = store.cache.prune()?;
            for (path, image) in store.all_records()? {
                let image = image?;
                let can_be_had_again = matches!(image.origin(), Origin::Pulled | Origin::Derived);
                let is_in_use = || Lock::if_unused(&store.root_entry(&image.record)).is_none();
                let is_unpacked = store.root_entry(&image.record).exists();
                if can_be_had_again && is_stale(&path) && !(is_unpacked && is_in_use()) {
                    fs::remove_file(&path).map_err(|error| Error::io("remove", path, error))?;
                    removed.push(format!("image {}", printable(image.name())));
                }
            }
            removed.extend(store.free_unnamed()?);
            Ok(removed)
        })
        .await
    }

    /// Waits for running pulls, whose blobs have no name yet.
    pub(super) fn free_unnamed(&self) -> Result<Vec<String>> {
        let _alone =
            Lock::exclusive(&self.path).map_err(|error| Error::io("lock", &self.path, error))?;
        let mut removed = Vec::new();
        // A record that cannot be read may name anything, so then nothing is freed.
        let mut kept =
            self.all_records()?.into_iter().map(|(_, image)| image).collect::<Result<Vec<_>>>()?;
        let named_roots: BTreeSet<_> =
            kept.iter().map(|image| self.root_entry(&image.record)).collect();
        for root in entries(&self.path.join("roots"))? {
            match Lock::if_unused(&root) {
                None => kept.extend(records_in(&root)?.into_iter().flat_map(|(_, image)| image)),
                Some(_) if named_roots.contains(&root) => {}
                Some(_unused) => {
                    // Half of a root must never stand under its name.
                    let trash = OwnedDirectory::new(&self.path, "trash")?;
                    fs::rename(&root, trash.path().join("root"))
                        .map_err(|error| Error::io("remove", &root, error))?;
                    remove(trash.path())?;
                    removed.push(format!(
                        "unpacked image {:.12}",
                        printable(root.file_name().unwrap_or_default())
                    ));
                }
            }
        }
        let needed = kept.iter().flat_map(|image| image.record.blobs());
        let needed: BTreeSet<_> = needed.map(|digest| self.blob_path(digest)).collect();
        for blob in
            entries(&self.path.join("blobs"))?.into_iter().filter(|blob| !needed.contains(blob))
        {
            fs::remove_file(&blob).map_err(|error| Error::io("remove", blob, error))?;
        }
        let mut leftovers = entries(&self.path.join("partial"))?;
        leftovers.retain(|partial| is_stale(partial));
        for directory in leftovers.into_iter().chain(abandoned_in(&self.path)) {
            remove(&directory)?;
            removed.push(format!("directory {}", printable(directory)));
        }
        Ok(removed)
    }
}

fn remove(tree: &Path) -> Result<()> {
    ids::reclaim(tree)
        .and_then(|()| remove_tree(tree))
        .map_err(|error| Error::io("remove", tree, error))
}
