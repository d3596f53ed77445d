//! One sandbox's turn at a piece of work: where it writes, and making a layer of that when it is gone.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cofferdam_layers::format::{self, Durability, Format, StoredPath};
use cofferdam_layers::paths::parent_of;
use cofferdam_layers::{Directory, LayerStore, Node, Snapshot, Timestamp, read_in_place, sys};
use cofferdam_leftovers::remove_tree;
use serde::{Deserialize, Serialize};

use super::directory::{WorkDirectory, gone_is_fine, layers_in};
use crate::private::Private;
use crate::state::Part;
use crate::sweep::KEEP_SUFFIX;

const RUN: Format = Format { name: "run", version: 1 };
const PREFIX: &str = "run-";
/// When an application dies, the process outside its sandbox needs a moment to end the commands.
const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(3);
const SUPERVISOR_PAUSE: Duration = Duration::from_millis(5);

/// A host directory that receives a sandbox's writes, and so can be read after any crash.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LayerPlan {
    /// Where it is while the sandbox runs.
    #[serde(with = "format::path")]
    pub source: PathBuf,
    /// What it holds.
    pub kind: LayerKind,
    /// Which tree it is of.
    pub part: Part,
}

/// What a [`LayerPlan`] holds.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum LayerKind {
    /// An overlay's upper layer, which holds all changes and nothing else.
    Upper,
    /// A whole copy, of which most is unchanged. Only the changes go into the store.
    Copy,
}

impl LayerPlan {
    fn name(&self) -> &'static str {
        match self.part {
            Part::Workspace => "files",
            Part::LinkedGit => "git",
        }
    }

    /// The link that tells whoever clears away leftovers to spare the directory.
    fn link(&self) -> PathBuf {
        let mut link = self.source.clone();
        link.as_mut_os_string().push(KEEP_SUFFIX);
        link
    }

    /// A stored plan could name any path, so only one in this sandbox's own scratch directory counts.
    pub(crate) fn is_outside(&self, sandbox: &str) -> bool {
        let scratch = parent_of(&self.source).file_name().unwrap_or_default();
        let is_scratch =
            scratch.as_encoded_bytes().starts_with(format!("cofferdam-{sandbox}-").as_bytes());
        is_scratch && self.source.symlink_metadata().is_ok_and(|source| source.is_dir())
    }

    /// Removes it from the scratch directory. If the supervisor was killed, the rest of that stays, since
    /// the collecting of garbage finds the sandbox's last processes by it.
    pub(crate) fn clear_away(&self, sandbox: &str) -> io::Result<()> {
        if self.is_outside(sandbox) {
            gone_is_fine(remove_tree(&self.source))?;
        }
        if parent_of(&self.source).to_string_lossy().contains(&format!("/cofferdam-{sandbox}-")) {
            gone_is_fine(fs::remove_file(self.link()))?;
            // This fails while the directory still holds anything, which must then stay.
            fs::remove_dir(parent_of(&self.source)).ok();
        }
        Ok(())
    }
}

/// The supervisor is done when the scratch directory is gone, or holds only what is kept.
pub(crate) fn wait_for_supervisor(layers: &[LayerPlan]) {
    let Some(first) = layers.first() else { return };
    let is_kept =
        |path: &Path| layers.iter().any(|layer| path == layer.source || path == layer.link());
    let began = Instant::now();
    while began.elapsed() < SUPERVISOR_TIMEOUT {
        let mut entries = fs::read_dir(parent_of(&first.source)).into_iter().flatten().flatten();
        if entries.all(|entry| is_kept(&entry.path())) {
            return;
        }
        std::thread::sleep(SUPERVISOR_PAUSE);
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct RunPlan {
    /// The list is empty if the work is saved by checkpoints.
    pub(super) layers: Vec<LayerPlan>,
    /// The files that the sandbox sees on top of its state.
    pub(super) private: Vec<(Part, StoredPath)>,
    /// When the copies were whole. No command runs before that.
    pub(super) copied: Option<Timestamp>,
}

#[derive(Debug, Clone)]
pub(super) struct Run {
    work: WorkDirectory,
    sandbox: String,
    pub(super) plan: RunPlan,
}

impl Run {
    pub(super) fn new(work: &WorkDirectory, sandbox: &str, plan: RunPlan) -> Self {
        Self { work: work.clone(), sandbox: sandbox.into(), plan }
    }

    /// There is one while a sandbox lives, and until its writes are settled.
    pub(super) fn all_of(work: &WorkDirectory) -> io::Result<Vec<Self>> {
        let mut runs = Vec::new();
        for entry in fs::read_dir(work.path()).into_iter().flatten() {
            let entry = entry?;
            let name = entry.file_name();
            let Some(sandbox) = name.to_str().and_then(|name| name.strip_prefix(PREFIX)) else {
                continue;
            };
            // With no plan, the sandbox never ran a command.
            runs.push(Self::new(work, sandbox, RUN.read(&entry.path())?.unwrap_or_default()));
        }
        Ok(runs)
    }

    fn directory(&self) -> PathBuf {
        self.work.path().join(format!("{PREFIX}{}", self.sandbox))
    }

    pub(super) fn file(&self) -> PathBuf {
        self.directory().join(RUN.name)
    }

    /// Where the process outside the sandbox moves an upper layer.
    pub(super) fn destination(&self, layer: &LayerPlan) -> PathBuf {
        self.directory().join(layer.name())
    }

    pub(super) fn write(&self, durability: Durability) -> io::Result<()> {
        fs::create_dir_all(self.directory())?;
        RUN.write(&self.directory(), &self.plan, durability)
    }

    fn layer_name(&self, layer: &LayerPlan) -> String {
        format!("{}{}", self.sandbox, layer.name())
    }

    pub(super) fn layer_names(&self) -> Vec<String> {
        self.plan.layers.iter().map(|layer| self.layer_name(layer)).collect()
    }

    fn location(&self, layer: &LayerPlan) -> PathBuf {
        if layer.is_outside(&self.sandbox) { layer.source.clone() } else { self.destination(layer) }
    }

    /// Where writes are that are not part of the state yet, if there are any.
    pub(super) fn unsettled(&self) -> Option<PathBuf> {
        let in_store = |layer| self.work.store().join("layers").join(self.layer_name(layer));
        let places =
            self.plan.layers.iter().flat_map(|layer| [self.location(layer), in_store(layer)]);
        places.into_iter().find(|place| place.exists())
    }

    /// Puts on the disk all that the sandbox has written so far.
    pub(super) fn flush(&self) -> io::Result<()> {
        let Some(layer) = self.plan.layers.iter().find(|layer| layer.is_outside(&self.sandbox))
        else {
            return Ok(());
        };
        File::open(self.file())?.sync_data()?;
        sys::sync_file_system(File::open(parent_of(&layer.source))?)
    }

    /// Makes the sandbox's writes part of the state, once no process is left to add to them. After a
    /// crash at any point, the same call finishes the job. Call this with the work's lock.
    pub(super) fn settle(&self, private: &Private) -> io::Result<()> {
        let work = &self.work;
        let stored = work.stored_state()?;
        if stored.settled_run != self.sandbox {
            let layers = layers_in(work.store())?;
            let mut state = work.load(&stored)?;
            let beneath = state.current.clone();
            let mut removed = Vec::new();
            for layer in &self.plan.layers {
                state.current[layer.part] =
                    self.lay(layer, &beneath[layer.part], &layers, &mut removed)?;
            }
            let is_removed = |part, path: &Path| removed.contains(&(part, StoredPath(path.into())));
            private.keep_bases_of_changed(&mut state, is_removed, &layers)?;
            state.current = state.current.showing(&state.current.trees(), &layers)?;
            let mut settled = stored.with(&state);
            settled.settled_run.clone_from(&self.sandbox);
            if !self.plan.layers.is_empty() {
                settled.saved = Timestamp::now();
                settled.is_checkpoint = false;
            }
            work.store_durably(&settled)?;
        }
        work.forget_summary()?;
        self.remove()
    }

    /// Also adds the private files that the sandbox has removed to a list.
    fn lay(
        &self,
        layer: &LayerPlan,
        beneath: &Snapshot,
        layers: &LayerStore,
        removed: &mut Vec<(Part, StoredPath)>,
    ) -> io::Result<Snapshot> {
        let location = self.location(layer);
        let private = self.plan.private.iter().filter(|(part, _)| *part == layer.part);
        if layer.kind == LayerKind::Upper {
            let laid = layers.adopt(&location, &self.layer_name(layer), beneath)?;
            let is_removed =
                |path: &Path| laid.depth() > beneath.depth() && laid.has_just_removed(path);
            removed.extend(private.filter(|(_, path)| is_removed(&path.0)).cloned());
            return Ok(laid);
        }
        let Some(copied) = self.plan.copied.filter(|_| location.exists()) else {
            return Ok(beneath.clone());
        };
        let mut tree = read_in_place(&location, &Directory::new(beneath.tree().mode, copied))?;
        for (part, path) in private {
            match tree.get(&path.0) {
                None => removed.push((*part, path.clone())),
                Some(Node::File(file)) if file.stamp.is_some_and(|it| it.changed > copied) => {}
                Some(_) => tree.graft(&path.0, beneath.tree().get(&path.0).cloned()),
            }
        }
        keep_unchanged(&mut tree, beneath.tree(), &location, copied)?;
        layers.publish(beneath, &tree)
    }

    pub(super) fn remove(&self) -> io::Result<()> {
        self.plan.layers.iter().try_for_each(|layer| layer.clear_away(&self.sandbox))?;
        gone_is_fine(fs::remove_file(self.file()))?;
        gone_is_fine(remove_tree(&self.directory()))
    }

    /// Only the sandbox's own application may call this, because it has seen every process end.
    pub(super) fn remove_scratch(&self) -> io::Result<()> {
        let scratch = self.plan.layers.first().map(|layer| parent_of(&layer.source));
        scratch.map_or(Ok(()), |scratch| gone_is_fine(remove_tree(scratch)))
    }

    /// Says where the work still is.
    pub(super) fn explain(&self, error: io::Error) -> io::Error {
        let Some(place) = self.unsettled().filter(|_| error.kind() != ErrorKind::InvalidData)
        else {
            return error;
        };
        let place = place.display();
        let cause = format!(
            "{error}; the work is still in {place}, and the next use of the store tries again"
        );
        io::Error::new(error.kind(), cause)
    }
}

/// Gives a whole copy the original's own nodes for the files that are as they were copied.
fn keep_unchanged(
    copy: &mut Directory,
    original: &Directory,
    root: &Path,
    copied: Timestamp,
) -> io::Result<()> {
    let host = cofferdam_layers::HostDir::open(root)?;
    let mut unchanged = Vec::new();
    let mut last_directory = (PathBuf::new(), true);
    for found in original.compare(copy) {
        let (Some(Node::File(old)), Some(Node::File(new))) = (found.old, found.new) else {
            continue;
        };
        if (old.size, old.mode, old.modified) != (new.size, new.mode, new.modified) {
            continue;
        }
        // Moving a directory changes no time beneath it.
        let directory = parent_of(&found.path);
        if last_directory.0 != directory {
            let mut above = directory.ancestors().filter(|above| above.file_name().is_some());
            let is_old = |above| {
                host.status(above).is_ok_and(|it| it.is_some_and(|it| it.changed <= copied))
            };
            last_directory = (directory.into(), above.all(is_old));
        }
        let is_old = last_directory.1 && new.stamp.is_some_and(|stamp| stamp.changed <= copied);
        if is_old || old.has_same_bytes(new, &found.path)? {
            unchanged.push((found.path, old.clone()));
        }
    }
    for (path, file) in unchanged {
        copy.put(&path, Some(Node::File(file)));
    }
    Ok(())
}
