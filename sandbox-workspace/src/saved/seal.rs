//! Secures a sandbox's layers in the store, and turns them into stored changes.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cofferdam_core::{Error, Result, WorkProgress, WorkStage};
use cofferdam_leftovers::{has_label, remove_tree, temporary_directory};

use super::WorkDirectory;
use super::directory::BASE_FILE;
use super::layer::{Layer, LayerFiles};
use super::record::{LayerKind, LayerPlan, Record, Summary};
use crate::apply::recovery::find_directory;
use crate::base::Originals;
use crate::blocking::Job;
use crate::changes::spool::Place;
use crate::changes::state::CollectorState;
use crate::changes::{Collector, CollectorOptions, Detail, WriteMode};
use crate::entry::parent_of;
use crate::format::{self, damaged};
use crate::scan::StoredWorkspace;
use crate::sweep::KEEP_SUFFIX;
use crate::{HostDir, HostWorkspace, sys};

/// When an application dies, the process outside its sandbox needs a moment to end the commands.
const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(3);
const SUPERVISOR_PAUSE: Duration = Duration::from_millis(5);
/// Sealing fewer entries than this takes no noticeable time.
const SMALL_LAYER: usize = 2000;

pub(super) struct Sealer<'a> {
    pub(super) work: &'a WorkDirectory,
    pub(super) record: &'a Record,
    pub(super) progress: &'a WorkProgress,
}

impl Sealer<'_> {
    fn in_store(&self, layer: &LayerPlan) -> PathBuf {
        self.work.path().join(layer.name())
    }

    /// A stored record could name any path, so only one in this sandbox's own scratch directory counts.
    fn is_outside(&self, layer: &LayerPlan) -> bool {
        let scratch = parent_of(&layer.source).file_name().unwrap_or_default();
        let is_scratch = scratch
            .as_encoded_bytes()
            .starts_with(format!("cofferdam-{}-", self.work.id()).as_bytes());
        is_scratch && layer.source.symlink_metadata().is_ok_and(|source| source.is_dir())
    }

    fn location(&self, layer: &LayerPlan) -> Option<PathBuf> {
        if self.is_outside(layer) {
            return Some(layer.source.clone());
        }
        Some(self.in_store(layer)).filter(|path| path.exists())
    }

    /// Where the work is that has not reached the store, if there is any.
    pub(super) fn left_outside(&self) -> Option<&Path> {
        self.record.layers.iter().find(|layer| self.is_outside(layer)).map(|layer| &*layer.source)
    }

    pub(super) fn has_no_layer(&self) -> bool {
        self.record.layers.iter().all(|layer| self.location(layer).is_none())
    }

    pub(super) fn is_small(&self) -> bool {
        let mut locations = self.record.layers.iter().filter_map(|layer| self.location(layer));
        locations.all(|location| Layer::is_smaller_than(&location, SMALL_LAYER))
    }

    /// The supervisor is done when the scratch directory is gone, or holds only what is kept.
    pub(super) fn wait_for_supervisor(&self) {
        let Some(layer) = self.record.layers.first() else { return };
        let is_kept = |path: &Path| {
            self.record.layers.iter().any(|layer| path == layer.source || path == link_of(layer))
        };
        let began = Instant::now();
        while began.elapsed() < SUPERVISOR_TIMEOUT {
            let mut entries =
                fs::read_dir(parent_of(&layer.source)).into_iter().flatten().flatten();
            if entries.all(|entry| is_kept(&entry.path())) {
                return;
            }
            std::thread::sleep(SUPERVISOR_PAUSE);
        }
    }

    /// Moves the upper layers into the store where a rename can do that, and makes them durable.
    pub(super) fn secure(&self) -> io::Result<()> {
        self.progress.begin(WorkStage::Saving);
        for layer in self.record.layers.iter().filter(|layer| layer.kind == LayerKind::Upper) {
            if self.is_outside(layer) {
                // On another file system or a full one, the layer stays where it is, and sealing
                // copies it.
                fs::rename(&layer.source, self.in_store(layer)).ok();
            }
        }
        if self.record.layers.iter().any(|layer| self.in_store(layer).exists()) {
            // The overlay was mounted `volatile`, so none of its writes may be on the disk yet.
            sys::sync_file_system(File::open(self.work.path())?)?;
        }
        Ok(())
    }

    /// Stores the changes, and removes all that they no longer need. If there are none, removes the work
    /// and returns false. `live` is the sandbox's own collector, if this process still has it.
    pub(super) fn seal(&self, live: Option<&Collector>, job: &Job) -> Result<bool> {
        let failed = |error| Error::io("save the work in", self.work.path(), error);
        let collector = self.collector(live, job).map_err(failed)?;
        let mut changeset = collector.collect(Detail::Content, job)?;
        let is_kept = !changeset.is_empty() || self.work.has_displaced_files();
        if is_kept {
            let summary = Summary::of(&changeset, false);
            self.work.write_changes(&changeset, &summary).map_err(failed)?;
        }
        let needs_layer = changeset.manifest.blobs().any(|blob| blob.place == Place::Layer);
        let has_withheld =
            changeset.manifest.differences.iter().any(|found| found.withheld.is_some());
        self.clear_away(needs_layer || has_withheld).map_err(failed)?;
        if !is_kept {
            self.work.remove().map_err(failed)?;
        }
        Ok(is_kept)
    }

    fn collector(&self, live: Option<&Collector>, job: &Job) -> io::Result<Collector> {
        let mut files = LayerFiles::default();
        let mut in_place = None;
        for plan in &self.record.layers {
            let Some(location) = self.location(plan) else { continue };
            let copy = match plan.kind {
                LayerKind::Upper => None,
                LayerKind::Copy => match format::read(self.work.path(), plan.copy_file())? {
                    Some(copy) => Some(copy),
                    // The copy was never finished, so no command ran.
                    None => continue,
                },
            };
            let layer = Layer::open(&location, copy)?;
            if plan.is_linked_git {
                files.linked_git = Some(layer);
            } else {
                in_place = (location == self.in_store(plan)).then(|| layer.directory.clone());
                files.workspace = Some(layer);
            }
        }
        let mut state = CollectorState::saved_in(self.work)?;
        let (workspace, originals) = match live {
            Some(live) => {
                state.inherit_bases(&live.state(), job)?;
                (live.options.workspace.clone(), live.originals.clone())
            }
            None => (
                self.read_base()?.map(Arc::new),
                Arc::new(Originals::open_in(&HostDir::open(self.work.path())?)?),
            ),
        };
        let options = CollectorOptions {
            files: Arc::new(files),
            id: self.work.id().into(),
            path: PathBuf::new(),
            workspace,
            write_mode: WriteMode::Isolated,
            disk_limit: self.record.disk_limit,
            temporary_directory: temporary_directory(),
            progress: self.progress.clone(),
        };
        let mut collector = Collector::with_parts(options, originals, state, None);
        collector.layer = in_place;
        Ok(collector)
    }

    /// Returns `None` if the workspace started empty.
    fn read_base(&self) -> io::Result<Option<HostWorkspace>> {
        let stored: Option<StoredWorkspace> = format::read(self.work.path(), BASE_FILE)?
            .ok_or_else(|| damaged("its base is missing"))?;
        let renamed = self
            .record
            .directory
            .as_ref()
            .and_then(|(named, inode)| find_directory(&named.0, *inode));
        let empty = self.work.path().join("empty");
        fs::create_dir_all(&empty)?;
        stored.map(|stored| stored.reopen(renamed.as_deref(), &empty)).transpose()
    }

    /// Removes the base, and the layers and the clone that are outside the store.
    pub(super) fn clear_away(&self, keeps_layer: bool) -> io::Result<()> {
        // If the supervisor was killed, the rest of the scratch directory stays, since the collecting of
        // garbage finds the sandbox's last processes by it.
        for layer in self.record.layers.iter().filter(|layer| self.is_outside(layer)) {
            gone_is_fine(remove_tree(&layer.source))?;
            gone_is_fine(fs::remove_file(link_of(layer)))?;
            // This fails while the directory still holds anything, which must then stay.
            fs::remove_dir(parent_of(&layer.source)).ok();
        }
        if let Some(clone) =
            self.record.clone.as_ref().filter(|clone| has_label(&clone.0, self.work.id()))
        {
            gone_is_fine(remove_tree(&clone.0))?;
        }
        let parts = [BASE_FILE, "empty", "copy", "git-copy", "git-layer"]
            .into_iter()
            .chain(Originals::FILES);
        parts
            .chain((!keeps_layer).then_some("layer"))
            .try_for_each(|part| self.work.remove_part(part))
    }

    /// Only the sandbox's own application may call this, because it has seen every process end.
    pub(super) fn remove_scratch(&self) -> io::Result<()> {
        match self.record.layers.first().filter(|_| self.left_outside().is_none()) {
            Some(layer) => gone_is_fine(remove_tree(parent_of(&layer.source))),
            None => Ok(()),
        }
    }

    /// Says where the work still is.
    pub(super) fn explain(&self, error: Error) -> Error {
        let Some(outside) = self.left_outside() else { return error };
        let kind = error.io_kind().unwrap_or(ErrorKind::Other);
        let cause = match error {
            Error::Io { source, .. } => source.to_string(),
            other => other.to_string(),
        };
        let cause = format!(
            "{cause}; the work is still in {}, and the next use of the store tries again",
            outside.display()
        );
        Error::io("save the work in", self.work.store(), io::Error::new(kind, cause))
    }
}

fn link_of(layer: &LayerPlan) -> PathBuf {
    let mut link = layer.source.clone();
    link.as_mut_os_string().push(KEEP_SUFFIX);
    link
}

fn gone_is_fine(removed: io::Result<()>) -> io::Result<()> {
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
