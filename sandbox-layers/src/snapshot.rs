//! A stack of layers.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::layer::Layer;
use crate::{Directory, Node};

/// A stack of layers, and the tree that it shows. It never changes, and keeps its layers from being
/// removed. The default is an empty one.
#[derive(Clone, Default)]
pub struct Snapshot {
    /// The lowest layer comes first.
    pub(crate) layers: Vec<Arc<Layer>>,
    pub(crate) tree: Directory,
    /// Whether it is only a tree, whose content is wherever that was written.
    pub(crate) is_unstacked: bool,
}

impl Snapshot {
    /// A tree that is never mounted or stored, and so needs no layers. Nor does what is published on it.
    pub fn unstacked(tree: Directory) -> Self {
        Self { layers: Vec::new(), tree, is_unstacked: true }
    }

    pub(crate) fn of_layers(layers: impl IntoIterator<Item = Arc<Layer>>) -> Self {
        layers.into_iter().fold(Self::default(), Self::with_layer)
    }

    pub(crate) fn with_layer(mut self, layer: Arc<Layer>) -> Self {
        self.tree = layer.delta.lay_over(&self.tree);
        self.layers.push(layer);
        self
    }

    /// The snapshot of its lowest layers.
    pub(crate) fn lowest(&self, count: usize) -> Self {
        Self::of_layers(self.layers.iter().take(count).cloned())
    }

    /// What it shows.
    pub fn tree(&self) -> &Directory {
        &self.tree
    }

    /// How many layers it has.
    pub fn depth(&self) -> usize {
        self.layers.len()
    }

    /// Whether its topmost layer takes this path away, even if nothing beneath has it.
    pub fn has_just_removed(&self, path: &Path) -> bool {
        let removed = self.layers.last().into_iter().flat_map(|layer| &layer.delta.removed);
        removed.into_iter().any(|removed| path.starts_with(removed))
    }

    /// The names under which its store has its layers, the lowest first.
    pub fn names(&self) -> Vec<String> {
        self.layers.iter().map(|layer| layer.place.name()).collect()
    }

    /// The lower directories of an overlay that shows it, the topmost first. There are none if it is
    /// empty, or if its store's file system cannot hold such directories.
    pub fn lower_directories(&self) -> Option<Vec<PathBuf>> {
        let is_mountable = self.layers.iter().all(|layer| layer.is_mountable);
        let directories = self.layers.iter().rev().map(|layer| layer.place.files_path.clone());
        (is_mountable && !self.layers.is_empty()).then(|| directories.collect())
    }

    /// The paths whose modes keep their owner out, with children first. A layer has them open, so that
    /// it can be read, and whoever mounts it must close them again.
    pub fn closed_paths(&self) -> Vec<(PathBuf, u32)> {
        let mut closed = Vec::new();
        self.tree.walk(Path::new(""), &mut |path, node| match node {
            Node::File(file) if file.is_kept() && file.mode & READ_FILE == 0 => {
                closed.push((path.into(), file.mode));
            }
            Node::Directory(directory) if directory.mode & READ_DIRECTORY != READ_DIRECTORY => {
                closed.push((path.into(), directory.mode));
            }
            _ => {}
        });
        closed.reverse();
        closed
    }
}

/// The bits that every file and every directory has in a layer's own directory.
pub(crate) const READ_FILE: u32 = 0o400;
pub(crate) const READ_DIRECTORY: u32 = 0o500;

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Snapshot").field(&self.names()).finish()
    }
}
