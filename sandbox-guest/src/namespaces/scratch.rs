//! The host directory that holds all that the sandbox writes.

use std::fs::{self, DirBuilder, File, FileTimes, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use cofferdam_wire::OsBytes;
use cofferdam_wire::namespaces::{Item, NamespacePlan, Node, ShellPlan, Tree};
use cofferdam_wire::root::{Handover, IdRange, Ids};
use rustix::fs::CWD;

use crate::error::{Context, Result};
use crate::files::remove::remove_and_hold;
use crate::kept::{self, KeptDirectory};

/// The directories that belong to the plan's item with this index.
#[derive(Clone, Copy)]
pub(super) struct Slot(pub(super) usize);

impl Slot {
    /// What the sandbox writes: a scratch directory, or an overlay's upper layer.
    pub(super) fn data(self) -> String {
        self.0.to_string()
    }

    pub(super) fn work(self) -> String {
        format!("{}-work", self.0)
    }
}

pub(super) struct Scratch {
    owner: Option<u32>,
    has_root_inside: bool,
    to_remove: Option<PathBuf>,
    removed: Vec<OwnedFd>,
    root: PathBuf,
    kept: Vec<KeptDirectory>,
    /// The subordinate ids that may own files here, which are then not the caller's to read or remove.
    lent_to: Option<IdRange>,
}

impl Scratch {
    pub(super) fn new(shell: &ShellPlan, plan: &NamespacePlan) -> Self {
        Self {
            owner: shell.host_id,
            has_root_inside: shell.root.is_some(),
            to_remove: None,
            removed: Vec::new(),
            root: plan.scratch.as_path().into(),
            kept: Vec::new(),
            lent_to: match &shell.root {
                Some(Ids::Range(range)) if range.mappers.is_some() => Some(range.clone()),
                _ => None,
            },
        }
    }

    pub(super) fn create_root(&mut self) -> Result<()> {
        let root = &self.root;
        self.directory(root, 0o700).cannot(format_args!("create {}", root.display()))?;
        self.to_remove = Some(root.into());
        Ok(())
    }

    pub(super) fn fill(&mut self, items: &[Item]) -> Result<()> {
        let root = &self.root.clone();
        let filled = items.iter().enumerate().try_for_each(|(index, item)| match &item.node {
            Node::Scratch if self.has_root_inside && item.path.as_path().ends_with("tmp") => {
                let path = root.join(Slot(index).data());
                self.directory(&path, 0o755)?;
                fs::set_permissions(path, Permissions::from_mode(0o1777))
            }
            Node::Scratch => self.directory(&root.join(Slot(index).data()), 0o755),
            Node::Tree(tree) if tree.writable && tree.overlay.is_some() => {
                self.upper_layer(root, Slot(index), tree)
            }
            Node::Keep(keep) => {
                let slot = items.iter().position(|earlier| earlier.path == item.path);
                let path = root.join(Slot(slot.unwrap_or(index)).data());
                self.kept.push(KeptDirectory::mark(path, keep.clone())?);
                Ok(())
            }
            _ => Ok(()),
        });
        filled.cannot(format_args!("prepare the scratch directory {}", root.display()))
    }

    /// Moves the sandbox's work to safety, or else spares it from the removal.
    fn secure_the_work(&mut self) {
        if let Some(range) = self.lent_to.take() {
            // If this fails, so does the removal.
            crate::owners::hand_over(&Handover {
                range,
                tree: OsBytes::new(&self.root),
                owners: None,
                shared: None,
            })
            .ok();
        }
        if kept::secure_all(&self.root, &std::mem::take(&mut self.kept)) {
            self.to_remove = None;
        }
    }

    /// Secures the work, and gives what is left another path, at which the host does not look for it. The
    /// two would otherwise remove it at once. Returns whether the host has nothing more to wait for.
    pub(super) fn set_aside(&mut self, new_path: &Path) -> bool {
        self.secure_the_work();
        let is_set_aside = self.to_remove.is_some() && fs::rename(&self.root, new_path).is_ok();
        if is_set_aside {
            self.to_remove = Some(new_path.into());
        }
        is_set_aside
    }

    /// Returns whether all is gone. If not, the host looks for what is left, and reports it.
    pub(super) fn remove(&mut self) -> bool {
        self.secure_the_work();
        self.to_remove
            .take()
            .is_none_or(|path| remove_and_hold(CWD, path, &mut self.removed).is_ok())
    }

    fn upper_layer(&self, root: &Path, slot: Slot, tree: &Tree) -> io::Result<()> {
        self.directory(&root.join(slot.work()), 0o700)?;
        self.directory(&root.join(slot.data()), 0o700)?;
        copy_attributes(tree.source.as_path(), &root.join(slot.data()))
    }

    fn directory(&self, path: &Path, mode: u32) -> io::Result<()> {
        DirBuilder::new().mode(mode).create(path)?;
        self.chown_to_sandbox(path)
    }

    fn chown_to_sandbox(&self, path: &Path) -> io::Result<()> {
        self.owner.map_or(Ok(()), |id| lchown(path, Some(id), Some(id)))
    }
}

/// The topmost layer supplies a path's mode and time, so it must have the original's.
fn copy_attributes(original: &Path, copy: &Path) -> io::Result<()> {
    let original = fs::metadata(original)?;
    let copy = File::open(copy)?;
    copy.set_times(FileTimes::new().set_modified(original.modified()?))?;
    copy.set_permissions(Permissions::from_mode(original.mode() & 0o777))
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.remove();
    }
}
