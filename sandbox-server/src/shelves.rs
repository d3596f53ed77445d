//! Paused sandboxes and snapshots on disk.
//!
//! ```text
//! paused/ID/ and snapshots/ID/
//!     record.json   the record, with its version
//!     files         a saved snapshot, with the home, the system layer and /tmp
//! ```

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cofferdam::storage::open_snapshot;
use cofferdam::{Error, Result, Snapshot};
use cofferdam_leftovers::{Lock, OwnedDirectory, Readers, make_private, remove_tree, write_whole};

use crate::record::{Record, VERSION};

const DRAFTS: &str = "drafts";
const RECORD: &str = "record.json";
const FILES: &str = "files";

#[derive(Clone, Copy)]
pub(crate) enum Shelf {
    Paused,
    Snapshots,
}

pub(crate) struct Shelves {
    path: PathBuf,
    _alone: Lock,
}

impl Shelves {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let failed = |error| Error::io("keep sandboxes in", path, error);
        make_private(path).map_err(failed)?;
        let taken = || Error::Unavailable {
            reason: format!("another server is using {}", path.display()),
            fix: "stop it, or name another directory with --state".into(),
        };
        let shelves = Self { _alone: Lock::if_unused(path).ok_or_else(taken)?, path: path.into() };
        let drafts = path.join(DRAFTS);
        if drafts.exists() {
            remove_tree(&drafts).map_err(failed)?;
        }
        for directory in [drafts, shelves.shelf(Shelf::Paused), shelves.shelf(Shelf::Snapshots)] {
            make_private(directory).map_err(failed)?;
        }
        Ok(shelves)
    }

    fn shelf(&self, shelf: Shelf) -> PathBuf {
        self.path.join(match shelf {
            Shelf::Paused => "paused",
            Shelf::Snapshots => "snapshots",
        })
    }

    fn place(&self, shelf: Shelf, id: &str) -> PathBuf {
        self.shelf(shelf).join(id)
    }

    /// One that cannot be read is an error of its own, and stays where it is.
    pub(crate) fn records(&self, shelf: Shelf) -> Result<Vec<Result<Record>>> {
        let directory = self.shelf(shelf);
        let failed = |error| Error::io("list", &directory, error);
        let mut records = Vec::new();
        for entry in directory.read_dir().map_err(failed)? {
            let file = entry.map_err(failed)?.path().join(RECORD);
            records.push(read_record(&file).map_err(|error| Error::io("read", file, error)));
        }
        Ok(records)
    }

    pub(crate) async fn open_files(&self, shelf: Shelf, id: &str) -> Result<Snapshot> {
        open_snapshot(self.place(shelf, id).join(FILES)).await
    }

    /// It has its place only when all of it is on the disk.
    pub(crate) async fn keep(&self, shelf: Shelf, record: &Record, files: &Snapshot) -> Result<()> {
        let draft = OwnedDirectory::new(&self.path.join(DRAFTS), "draft")?;
        files.save(draft.path().join(FILES)).await?;
        let place = self.place(shelf, &record.id);
        let text = serde_json::to_vec_pretty(record).map_err(Error::other)?;
        let publish = move || {
            let write = || {
                write_whole(&draft.path().join(RECORD), Readers::Owner, |mut file| {
                    file.write_all(&text)
                })?;
                fs::rename(draft.path(), &place)?;
                File::open(place.join(".."))?.sync_all()
            };
            write().map_err(|error| Error::io("write", &place, error))
        };
        tokio::task::spawn_blocking(publish).await.map_err(Error::other)?
    }

    /// Half of one must never stay on its shelf.
    pub(crate) async fn remove(&self, shelf: Shelf, id: &str) -> Result<()> {
        let trash = OwnedDirectory::new(&self.path.join(DRAFTS), "trash")?;
        let place = self.place(shelf, id);
        fs::rename(&place, trash.path().join(id))
            .map_err(|error| Error::io("remove", place, error))?;
        tokio::task::spawn_blocking(move || drop(trash)).await.map_err(Error::other)
    }
}

fn read_record(file: &Path) -> io::Result<Record> {
    let stored: serde_json::Value = serde_json::from_slice(&fs::read(file)?)?;
    if stored["version"].as_u64() != Some(VERSION) {
        return Err(io::Error::other(format!(
            "this release reads version {VERSION}; use a newer cofferdam"
        )));
    }
    let record: Record = serde_json::from_value(stored)?;
    if file.parent().and_then(Path::file_name) != Some(record.id.as_ref()) {
        return Err(io::Error::other("its directory is not named after its id"));
    }
    Ok(record)
}
