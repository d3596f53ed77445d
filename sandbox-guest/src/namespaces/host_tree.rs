//! Opens host directories as detached mounts, while the caller's rights still apply.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use cofferdam_wire::Fault;
use cofferdam_wire::namespaces::{Item, NamespacePlan, Node, ShellPlan, Tree};
use rustix::fs::CWD;
use rustix::mount::open_tree;
use rustix::thread::{CapabilitySet, capabilities};

use super::identity;
use crate::error::{Context, Result, failure, with_fault};
use crate::sys::mount::{Attributes, restrict};

/// Supervisor: whether it has root's right to mount. If not, the child opens the trees.
pub(super) fn is_privileged() -> Result<bool> {
    Ok(capabilities(None).bare()?.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// Child: as [`open_all`], but it cannot map owners.
pub(super) fn open_unprivileged(
    shell: &ShellPlan,
    plan: &NamespacePlan,
    items: &[Item],
) -> Result<Vec<OwnedFd>> {
    if trees(items).any(|tree| tree.owner.is_some()) {
        return Err(failure(
            Fault::Layering,
            "cannot map file owners: root lacks CAP_SYS_ADMIN here",
        ));
    }
    open_all(shell, plan, items, None).map_err(with_fault(Fault::Namespaces))
}

/// A user namespace through which one owner's files are the sandbox's.
pub(super) struct OwnerMap {
    owner: (u32, u32),
    namespace: OwnedFd,
}

impl OwnerMap {
    pub(super) fn new(owner: (u32, u32), host_id: u32) -> Result<Self> {
        let namespace = identity::owner_map(owner, host_id).map_err(with_fault(Fault::Layering))?;
        Ok(Self { owner, namespace })
    }
}

/// The scratch directory, then each directory of each tree in order. `owner_map` is one that was made ahead.
pub(super) fn open_all(
    shell: &ShellPlan,
    plan: &NamespacePlan,
    items: &[Item],
    mut owner_map: Option<OwnerMap>,
) -> Result<Vec<OwnedFd>> {
    let mut opened = vec![open(plan.scratch.as_path(), Attributes::default())?];
    let directories =
        trees(items).flat_map(|tree| tree.directories().map(move |path| (tree, path)));
    for (tree, path) in directories {
        let read_only = !tree.writable || tree.overlay.is_some();
        let mount = open(path.as_path(), Attributes { read_only, ..Attributes::default() })?;
        if let Some((owner, host_id)) = tree.owner.zip(shell.host_id) {
            if owner_map.as_ref().is_none_or(|map| map.owner != owner) {
                owner_map = Some(OwnerMap::new(owner, host_id)?);
            }
            let id_map = owner_map.as_ref().map(|map| map.namespace.as_fd());
            restrict(&mount, "", Attributes { id_map, recursive: true, read_only })
                .cannot(format_args!("map file owners on {path:?}"))
                .map_err(with_fault(Fault::Layering))?;
        }
        opened.push(mount);
    }
    Ok(opened)
}

fn trees(items: &[Item]) -> impl Iterator<Item = &Tree> {
    items.iter().filter_map(|item| match &item.node {
        Node::Tree(tree) => Some(tree),
        _ => None,
    })
}

fn open(path: &Path, attributes: Attributes<'_>) -> Result<OwnedFd> {
    open_tree(CWD, path, super::mounts::CLONE_TREE)
        .and_then(|mount| {
            restrict(&mount, "", Attributes { recursive: true, ..attributes }).map(|()| mount)
        })
        .cannot(format_args!("mount {}", path.display()))
}
