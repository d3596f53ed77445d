//! The host directory that holds all that the sandbox writes.

use std::fs::{self, DirBuilder, File, FileTimes, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use cofferdam_wire::OsBytes;
use cofferdam_wire::namespaces::{Edit, Item, NamespacePlan, Node, ShellPlan, Tree};
use cofferdam_wire::root::{Handover, IdRange, Ids};
use rustix::fs::{CWD, FileType, Mode, mknodat};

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

    pub(super) fn edits(self) -> String {
        format!("{}-edits", self.0)
    }
}

pub(super) struct Scratch {
    owner: Option<u32>,
    has_root_inside: bool,
    to_remove: Vec<PathBuf>,
    removed: Vec<OwnedFd>,
    root: PathBuf,
    kept: Vec<KeptDirectory>,
    /// The subordinate ids that may own files here, which are then not the caller's to read or remove.
    lent_to: Option<IdRange>,
}

impl Scratch {
    pub(super) fn new(shell: &ShellPlan, plan: &NamespacePlan) -> Self {
        let to_remove = plan.temporary.iter().map(|path| path.as_path().into()).collect();
        Self {
            owner: shell.host_id,
            has_root_inside: shell.root.is_some(),
            to_remove,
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
        self.to_remove.push(root.into());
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
            Node::Tree(tree) => self.layers(root, Slot(index), tree),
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
            })
            .ok();
        }
        if kept::secure_all(&self.root, &std::mem::take(&mut self.kept)) {
            self.to_remove.retain(|path| *path != self.root);
        }
    }

    /// Secures the work, and gives what is left another path, at which the host does not look for it. The
    /// two would otherwise remove it at once. Returns whether the host has nothing more to wait for.
    pub(super) fn set_aside(&mut self, new_path: &Path) -> bool {
        self.secure_the_work();
        let Some(position) = self.to_remove.iter().position(|path| *path == self.root) else {
            return false;
        };
        if fs::rename(&self.root, new_path).is_err() {
            return false;
        }
        self.to_remove.remove(position);
        let others_are_gone = self.remove();
        self.to_remove.push(new_path.into());
        others_are_gone
    }

    /// Returns whether all is gone. If not, the host looks for what is left, and reports it.
    pub(super) fn remove(&mut self) -> bool {
        self.secure_the_work();
        let stays = |path: &PathBuf| remove_and_hold(CWD, path, &mut self.removed).is_err();
        self.to_remove.drain(..).filter(stays).count() == 0
    }

    fn layers(&self, root: &Path, slot: Slot, tree: &Tree) -> io::Result<()> {
        let Some(edits) = &tree.layer else { return Ok(()) };
        let source = tree.source.as_path();
        if tree.writable {
            self.directory(&root.join(slot.work()), 0o700)?;
            self.directory(&root.join(slot.data()), 0o700)?;
            copy_attributes(source, &root.join(slot.data()))?;
        }
        if edits.is_empty() { Ok(()) } else { self.edits(source, &root.join(slot.edits()), edits) }
    }

    /// A layer between the host's tree and the sandbox's writes, which so hold only real changes.
    fn edits(&self, source: &Path, layer: &Path, edits: &[Edit]) -> io::Result<()> {
        let mut imitations = Vec::new();
        for edit in edits {
            let path = edit.path.as_path();
            for parent in path.ancestors().skip(1).collect::<Vec<_>>().into_iter().rev() {
                match self.directory(&layer.join(parent), 0o700) {
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                    created => imitations.push(created.map(|()| parent)?),
                }
            }
            let target = layer.join(path);
            if let Some(content) = &edit.content {
                File::create_new(&target)?.write_all(content)?;
                self.chown_to_sandbox(&target)?;
                imitations.push(path);
            } else {
                // Device 0:0 is the overlay's mark for "not here".
                mknodat(CWD, &target, FileType::CharacterDevice, Mode::empty(), 0)?;
            }
        }
        imitations
            .iter()
            .rev()
            .try_for_each(|path| copy_attributes(&source.join(path), &layer.join(path)))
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
