//! Plans the sandbox's file system, from what the host has.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_core::{Error, Result};
use cofferdam_host::wire::wall::{Item, Node, Plan};
use cofferdam_host::{HostWorkspace, Launch, Supply, homes};

use crate::layout::Layout;
use crate::plan::{Draft, Foundation};
use crate::scratch::Medium;
use crate::toolchains::{self, Finder};
use crate::{etc, kept, volumes, workspace};

pub(crate) struct Survey {
    pub(crate) layout: Layout,
    pub(crate) origin: Option<HostWorkspace>,
}

impl Survey {
    /// The slow part, which blocks.
    pub(crate) fn take(draft: &Draft) -> Result<Self> {
        let (workspace, homes) = (draft.spec.workspace(), homes());
        let open = |directory| {
            HostWorkspace::open_with_store(directory, workspace, draft.store.as_deref())
        };
        let origin = draft.directory()?.map(open).transpose()?;
        let (root, inside) = (origin.as_ref().map(HostWorkspace::root), workspace.path());

        let mut layout =
            Layout::new(rustix::process::geteuid().is_root() && draft.refusal.is_none());
        let network = draft.spec.traffic().map(|traffic| traffic.network());
        etc::add(&mut layout, network.is_some());
        if let Some(other) = layout.obstacle(inside) {
            return Err(Error::invalid(
                "workspace path",
                format!("{} would overlap {}", inside.display(), other.display()),
            ));
        }
        let path = match draft.backend.no_toolchains {
            true => toolchains::system_path(),
            false => Finder {
                layout: &mut layout,
                homes: &homes,
                workspace: (root, inside),
                network: network.as_deref(),
            }
            .follow_path(),
        };
        layout.set("PATH", path);
        // On some systems these are beneath /usr. A service's home can be /usr/sbin itself.
        homes.iter().filter(|home| home.iter().count() > 3).for_each(|home| layout.mask(home));
        draft
            .spec
            .readable()
            .iter()
            .try_for_each(|path| show_readable(&mut layout, path, &homes, inside))?;
        // The original has the secrets that the workspace hides.
        root.into_iter().for_each(|root| layout.mask(root));
        // A toolchain's directory may hold the store, as `~/.local` does.
        if let Some(store) = &draft.store {
            layout.mask(store);
        }
        Ok(Self { layout, origin })
    }

    pub(crate) fn complete(
        self,
        draft: &Draft,
        foundation: Foundation,
    ) -> Result<(Vec<Item>, Launch)> {
        let (Self { mut layout, origin }, Foundation { plan, enforcement, scratch }) =
            (self, foundation);
        // It has other sandboxes' files.
        layout.mask(&scratch.path);
        describe_machine(&mut layout, &plan);
        let obstacle = (draft.refusal.clone())
            .or_else(|| {
                (scratch.medium == Medium::Plain)
                    .then(|| format!("{} cannot hold an overlay", scratch.path.display()))
            })
            .or_else(|| origin.as_ref().and_then(workspace::overlay_obstacle));
        let must_copy =
            obstacle.as_deref().or(draft.backend.always_copy.then_some("the caller chose a copy"));

        let mut launch = Launch::default();
        let is_copied =
            workspace::add(&mut layout, draft.spec.workspace(), origin.as_ref(), must_copy)?;
        launch.shows_volumes = volumes::add(&mut layout, draft.spec.volumes())?;
        launch.notes.extend(origin.iter().flat_map(|origin| origin.survey().notes.clone()));
        launch.notes.extend(
            obstacle
                .filter(|_| is_copied)
                .map(|reason| format!("the workspace is copied, because {reason}")),
        );
        if scratch.medium == Medium::Memory {
            launch.notes.push(format!(
                "what the sandbox writes counts as memory, because {} is in memory",
                scratch.path.display()
            ));
        }
        launch.supply = if is_copied { Supply::Copied } else { Supply::Shown };
        let mut items = layout.items();
        if let Some(store) = draft.saves_in() {
            launch.layers = kept::keep_layers(
                &mut items,
                &draft.spec,
                store,
                plan.scratch.as_path(),
                is_copied,
            );
        }
        (launch.env, launch.origin) = (layout.env, origin.map(Arc::new));
        (launch.enforcement, launch.spool) = (enforcement, scratch.path);
        Ok((items, launch))
    }
}

fn show_readable(
    layout: &mut Layout,
    named: &Path,
    homes: &[PathBuf],
    workspace: &Path,
) -> Result<()> {
    let failed = |error| Error::io("show", named, error);
    let refuse =
        |cause: &str| Err(Error::invalid("readable path", format!("{} {cause}", named.display())));
    let path = named.canonicalize().map_err(failed)?;
    let metadata = path.metadata().map_err(failed)?;
    // More of the host's /etc may be added to ours.
    let is_ours = |other: &&Path| {
        !layout.shows(other) && (other.starts_with(&path) || *other != Path::new("/etc"))
    };
    let overlap =
        (path.starts_with(workspace) || workspace.starts_with(&path)).then_some(workspace);
    if homes.iter().any(|home| home.starts_with(&path)) {
        return refuse("is or holds your home directory");
    } else if !metadata.is_dir() && !metadata.is_file() {
        return refuse("is neither a file nor a directory");
    } else if let Some(other) = overlap.or(layout.obstacle(&path).filter(is_ours)) {
        return refuse(&format!("would overlap the sandbox's own {}", other.display()));
    }
    layout.show(&path, &metadata);
    layout.alias(&std::path::absolute(named).map_err(failed)?, &path);
    Ok(())
}

/// The little of `/sys` that runtimes read to size themselves.
fn describe_machine(layout: &mut Layout, plan: &Plan) {
    let mut online = plan.cpus.clone();
    online.sort_unstable();
    layout.file(
        "/sys/devices/system/cpu/online",
        online.iter().map(u32::to_string).collect::<Vec<_>>().join(",") + "\n",
    );
    let possible = "/sys/devices/system/cpu/possible";
    std::fs::read(possible).into_iter().for_each(|content| layout.file(possible, content));
    if let Some(unified) = plan.cgroups.iter().find(|group| group.unified) {
        layout.add("/sys/fs/cgroup", Node::SystemDirectory(unified.path.clone()));
    }
}
