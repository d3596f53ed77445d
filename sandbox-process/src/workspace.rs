//! How the workspace gets inside: an overlay, a plain mount or a copy.

use std::path::{Path, PathBuf};

use cofferdam_core::{Error, Restriction, Result, Workspace, WorkspaceSource};
use cofferdam_host::wire::OsBytes;
use cofferdam_host::wire::wall::{Edit, Node, Tree};
use cofferdam_host::{Covers, HostWorkspace, LINKED_GIT};
use rustix::process::{getegid, geteuid};

use crate::etc::GIT_IGNORE;
use crate::layout::Layout;

/// Returns whether the origin must be copied in. `obstacle` is why no overlay can be used.
pub(crate) fn add(
    layout: &mut Layout,
    workspace: &Workspace,
    origin: Option<&HostWorkspace>,
    obstacle: Option<&str>,
) -> Result<bool> {
    let path = workspace.path();
    let Some(origin) = origin else {
        layout.add(path, Node::Scratch);
        return Ok(false);
    };
    let writable = match workspace.source() {
        WorkspaceSource::ReadOnly(_) => false,
        WorkspaceSource::ReadWrite(_) => {
            if let Some(reason) = obstacle.filter(|_| geteuid().is_root() && !layout.maps_owners) {
                return Err(Error::Unenforceable {
                    restriction: Restriction::Privileges,
                    reason: format!(
                        "a read-write workspace would need the sandbox to be root ({reason})"
                    ),
                    fix: "use copy-on-write, or run as an ordinary user".into(),
                });
            }
            add_plain(layout, path, origin, true, true);
            add_linked_git(layout, origin, obstacle);
            return Ok(false);
        }
        _ => true,
    };
    if writable && obstacle.is_some() {
        layout.add(path, Node::Scratch);
        origin.linked_git().into_iter().for_each(|_| layout.add(LINKED_GIT, Node::Scratch));
        return Ok(true);
    }
    if writable || (obstacle.is_none() && !origin.edits().is_empty()) {
        layout.add(path, Node::Tree(Tree { workspace: true, ..layered(layout, origin, writable) }));
    } else {
        add_plain(layout, path, origin, false, true);
    }
    add_linked_git(layout, origin, obstacle);
    Ok(false)
}

fn add_linked_git(layout: &mut Layout, origin: &HostWorkspace, obstacle: Option<&str>) {
    match (origin.linked_git(), obstacle) {
        (Some(linked), None) => layout.add(LINKED_GIT, Node::Tree(layered(layout, linked, true))),
        (Some(linked), Some(_)) => add_plain(layout, LINKED_GIT.as_ref(), linked, false, false),
        (None, _) => {}
    }
}

fn tree(layout: &Layout, origin: &HostWorkspace, writable: bool) -> Tree {
    let owner = layout.maps_owners.then_some(origin.survey().owner);
    Tree { source: OsBytes::new(origin.root()), owner, writable, workspace: false, layer: None }
}

fn layered(layout: &Layout, origin: &HostWorkspace, writable: bool) -> Tree {
    let edits = origin
        .edits()
        .iter()
        .map(|(path, content)| Edit { path: OsBytes::new(path), content: content.clone() });
    Tree { layer: Some(edits.collect()), ..tree(layout, origin, writable) }
}

/// With no layer to edit, files are covered one by one. A hidden file then exists, unreadable.
fn add_plain(
    layout: &mut Layout,
    path: &Path,
    origin: &HostWorkspace,
    writable: bool,
    workspace: bool,
) {
    layout.add(path, Node::Tree(Tree { workspace, ..tree(layout, origin, writable) }));
    let covers = Covers::of(origin, writable);
    covers.nodes.into_iter().for_each(|(relative, node)| layout.add(path.join(relative), node));
    if workspace {
        layout.file(GIT_IGNORE, covers.git_ignore);
    }
}

/// Why an overlay would keep the sandbox from files that the caller can use.
pub(crate) fn overlay_obstacle(origin: &HostWorkspace) -> Option<String> {
    let (survey, own) = (origin.survey(), (geteuid().as_raw(), getegid().as_raw()));
    let name = |path: &PathBuf| format!("./{}", cofferdam_core::text::printable(path));
    if let Some(mount_point) = &survey.mount_point {
        return Some(format!("{} is on another file system", name(mount_point)));
    }
    // A sandbox has one user and one group, and an overlay cannot copy up a file of any other.
    if own.0 != 0 && survey.owner != own {
        return Some("it belongs to another user or group".into());
    }
    let stranger = survey.other_owners.iter().find(|((user, _), _)| own.0 == 0 || *user == own.0);
    let own_obstacle =
        stranger.map(|(_, path)| format!("{} belongs to another user or group", name(path)));
    own_obstacle.or_else(|| origin.linked_git().and_then(overlay_obstacle))
}
