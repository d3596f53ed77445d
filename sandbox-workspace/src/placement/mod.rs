//! Plans how each host directory gets inside a sandbox. A backend says what it can do, and then
//! carries out the [`Placement`].

mod covers;
mod method;
mod readable;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Access, Error, Result, WorkspaceSource};
pub use covers::{Bind, Covers};
use method::Writes;
pub use method::{Abilities, Ability, Method, Purpose};
pub use readable::{overlaps, refuse_readable};

use crate::{LINKED_GIT, Part, WorkspaceFiles};

/// One directory of a sandbox, or one readable file.
#[derive(Debug, Clone)]
pub struct Placed {
    /// What it is to the sandbox.
    pub purpose: Purpose,
    /// How it gets inside.
    pub method: Method,
    /// The path on the host. It is empty if what gets inside is a stack of layers, or nothing.
    pub source: PathBuf,
    /// The path inside.
    pub target: PathBuf,
}

impl Placed {
    /// The frozen tree that it shows, unless it is a directory of the host's own.
    pub fn frozen_part(&self) -> Option<Part> {
        let is_frozen = !matches!(self.method, Method::Empty | Method::Bind | Method::Mirror);
        self.purpose.part().filter(|_| is_frozen)
    }

    /// The target, moved beneath a directory in which it is filled before it becomes read-only.
    pub fn target_beneath(&self, staging: impl AsRef<Path>) -> PathBuf {
        staging.as_ref().join(self.target.strip_prefix("/").unwrap_or(&self.target))
    }
}

/// How all of a sandbox's directories get inside. The default has none.
#[derive(Debug, Clone, Default)]
pub struct Placement {
    workspace: Arc<WorkspaceFiles>,
    directories: Vec<Placed>,
    notes: Vec<String>,
}

impl Placement {
    /// Checks the request, and plans it for a backend.
    pub fn plan(
        spec: &Spec,
        workspace: Arc<WorkspaceFiles>,
        abilities: &Abilities,
    ) -> Result<Self> {
        let mut plan = Self { workspace, ..Self::default() };
        plan.add_workspace(spec, abilities)?;
        plan.add_volumes(spec, abilities)?;
        for named in spec.readable() {
            plan.add_readable(named, spec, abilities)?;
        }
        Ok(plan)
    }

    fn add_workspace(&mut self, spec: &Spec, abilities: &Abilities) -> Result<()> {
        let files = &self.workspace;
        let writes = match spec.workspace().source() {
            WorkspaceSource::ReadOnly(_) => Writes::Refused,
            WorkspaceSource::ReadWrite(_) => Writes::ReachTheHost,
            _ => Writes::KeptApart,
        };
        let place = |purpose, part, target| -> Result<Placed> {
            let method = if files.has(part) {
                method::choose(purpose, writes, abilities)
            } else {
                Method::Empty
            };
            let source = match (method, files.live()) {
                (Method::Bind | Method::Mirror, Some(live)) => live.root().into(),
                (Method::ReadOnlyBind, _) => files
                    .flatten(part)
                    .map_err(|error| Error::io("prepare", "the workspace", error))?,
                _ => PathBuf::new(),
            };
            Ok(Placed { purpose, method, source, target })
        };
        if files.has(Part::LinkedGit) {
            let target = spec.gate().real_path(LINKED_GIT);
            self.directories.push(place(Purpose::LinkedGit, Part::LinkedGit, target)?);
        }
        let placed = place(Purpose::Workspace, Part::Workspace, spec.workspace().path().into())?;
        self.notes.extend_from_slice(files.notes());
        self.notes.extend(method::explain(placed.method, abilities));
        self.directories.push(placed);
        Ok(())
    }

    fn add_volumes(&mut self, spec: &Spec, abilities: &Abilities) -> Result<()> {
        for volume in spec.volumes() {
            let root = self.workspace.root();
            if root.is_some_and(|root| volume.directory.starts_with(root)) {
                let reason = format!(
                    "{} is kept inside the workspace; keep its store elsewhere",
                    volume.name
                );
                return Err(Error::invalid("volume", reason));
            }
            let is_writable = volume.access == Access::Write;
            let writes = if is_writable { Writes::ReachTheHost } else { Writes::Refused };
            self.directories.push(Placed {
                purpose: Purpose::Volume,
                method: method::choose(Purpose::Volume, writes, abilities),
                source: volume.directory.clone(),
                target: spec.gate().real_path(&volume.path),
            });
        }
        Ok(())
    }

    fn add_readable(&mut self, named: &Path, spec: &Spec, abilities: &Abilities) -> Result<()> {
        let (source, target) = readable::check(named, spec, self.workspace.root(), abilities)?;
        let method = method::choose(Purpose::Readable, Writes::Refused, abilities);
        if method == Method::ReadOnlyCopy {
            // Of two copies that lie within each other, only the outer one is needed.
            let holds_it = |other: &Placed| {
                other.purpose != Purpose::Workspace && target.starts_with(&other.target)
            };
            if self.with_method(method).any(holds_it) {
                return Ok(());
            }
            self.directories
                .retain(|other| other.method != method || !other.target.starts_with(&target));
        }
        self.directories.push(Placed { purpose: Purpose::Readable, method, source, target });
        Ok(())
    }

    /// What the workspace starts with.
    pub fn workspace(&self) -> &Arc<WorkspaceFiles> {
        &self.workspace
    }

    /// Every directory.
    pub fn iter(&self) -> impl Iterator<Item = &Placed> {
        self.directories.iter()
    }

    /// The directories that get inside by this method.
    pub fn with_method(&self, method: Method) -> impl Iterator<Item = &Placed> {
        self.iter().filter(move |placed| placed.method == method)
    }

    /// Whether it is a directory of the user's that is shown live within the frozen workspace.
    pub fn is_within_workspace(&self, placed: &Placed) -> bool {
        let holds_it = |other: &Placed| {
            other.purpose == Purpose::Workspace && placed.target.starts_with(&other.target)
        };
        placed.purpose == Purpose::Readable && self.iter().any(holds_it)
    }

    /// How the workspace gets inside.
    pub fn workspace_method(&self) -> Method {
        let workspace = self.iter().find(|placed| placed.purpose == Purpose::Workspace);
        workspace.map_or(Method::Empty, |placed| placed.method)
    }

    /// What the user should know about the workspace and the way that it gets inside.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The disk space that a backend needs if it copies everything. This call blocks.
    pub fn space_needed(&self, spec: &Spec) -> u64 {
        let mut total = spec.limits().disk().as_u64();
        for volume in spec.volumes().iter().filter(|volume| volume.access == Access::Write) {
            // A volume that has overshot its limit must still fit.
            total += volume.size_limit.as_u64().max(size_of_tree(&volume.directory));
        }
        for placed in self.with_method(Method::ReadOnlyCopy) {
            // Each entry may end in a block of its own, and needs an inode.
            let frozen = placed.frozen_part().map(|part| self.workspace.weight(part) * 2);
            total += frozen.unwrap_or_else(|| size_of_tree(&placed.source));
        }
        total
    }
}

/// The size of a tree, with each entry counted in whole blocks and as at least two. This call blocks.
pub fn size_of_tree(root: &Path) -> u64 {
    let found =
        walkdir::WalkDir::new(root).into_iter().flatten().flat_map(|entry| entry.metadata());
    found.map(|metadata| metadata.len().next_multiple_of(4096).max(8192)).sum()
}
