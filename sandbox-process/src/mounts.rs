//! Carries out a placement with mounts, and says what the kernel lets this backend do.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cofferdam_host::wire::OsBytes;
use cofferdam_host::wire::namespaces::{Node, Tree};
use cofferdam_image::etc::HOME;
use cofferdam_runtime::{Error, Restriction, Result};
use cofferdam_workspace::placement::{
    Abilities, Ability, Covers, Method, Placed, Placement, Purpose, overlaps, refuse_readable,
};
use rustix::process::geteuid;

use crate::etc::GIT_IGNORE;
use crate::layout::Layout;

/// What namespaces can do on this host. `refusal` is why the kernel refused to map owners, if it did.
pub(crate) fn abilities(overlay: Ability, refusal: Option<&str>) -> Abilities {
    // Root's sandbox has another id, so it can write root's files only if the kernel maps their owner.
    let bind_workspace = match refusal {
        Some(reason) if geteuid().is_root() => Ability::Blocked(reason.into()),
        _ => Ability::Yes,
    };
    Abilities {
        overlay,
        bind_volumes: bind_workspace == Ability::Yes,
        bind_workspace,
        bind_read_only: true,
        bind_readable: true,
        mask_within_readable: true,
    }
}

/// The error for a read-write workspace that root cannot mount.
pub(crate) fn cannot_bind(reason: &str) -> Error {
    Error::Unenforceable {
        restriction: Restriction::Privileges,
        reason: format!("a read-write workspace would need the sandbox to be root ({reason})"),
        fix: "use copy-on-write, or run as an ordinary user".into(),
    }
}

/// Adds the readable paths. Each appears under its real path, and the caller's name leads to it.
pub(crate) fn add_readable(layout: &mut Layout, placement: &Placement) -> Result<()> {
    for placed in placement.iter().filter(|placed| placed.purpose == Purpose::Readable) {
        let Placed { source, target, .. } = placed;
        let metadata = source.metadata().map_err(|error| Error::io("show", target, error))?;
        if placement.is_within_workspace(placed) {
            layout.add(target, Node::Tree(layout.readable_tree(source, &metadata)));
            continue;
        }
        layout.check_fits_the_image("readable path", source)?;
        let others = placement.iter().filter(|other| other.purpose != Purpose::Readable);
        let mut overlap =
            others.map(|other| other.target.as_path()).find(|other| overlaps(other, source));
        if let Some(other) = layout.obstacle(source) {
            let extends_etc = other.as_os_str() == "/etc" && !other.starts_with(source);
            if !layout.shows(other) && !extends_etc {
                overlap = Some(other);
            }
        }
        if let Some(other) = overlap {
            let cause = format!("would overlap the sandbox's own {}", other.display());
            return Err(refuse_readable(target, &cause));
        }
        layout.show(source, &metadata);
        layout.alias(target, source);
    }
    Ok(())
}

/// Adds the workspace, its git directory and the volumes.
pub(crate) fn add_directories(layout: &mut Layout, placement: &Placement) -> Result<()> {
    for placed in placement.iter().filter(|placed| placed.purpose != Purpose::Readable) {
        let target = &placed.target;
        if placed.purpose == Purpose::Volume && target != Path::new(HOME) {
            layout.check_fits_the_image("volume path", target)?;
        }
        let is_home = target == Path::new(HOME) && placed.method != Method::ReadOnlyBind;
        if placed.purpose == Purpose::Volume && is_home {
            layout.vacate_home()?;
        } else if placed.purpose == Purpose::Volume
            && let Some(other) = layout.obstacle(target)
        {
            let reason = format!("{} would overlap {}", target.display(), other.display());
            return Err(Error::invalid("volume path", reason));
        }
        if placed.method.starts_empty() {
            layout.add(target, Node::Scratch);
            continue;
        }
        layout.add(target, Node::Tree(describe_tree(layout, placement, placed)?));
        if placed.purpose == Purpose::Workspace
            && let Some(live) = placement.workspace().live()
        {
            let covers = Covers::of(live);
            for (path, node) in covers.mounts {
                layout.add(target.join(path), node);
            }
            layout.file(GIT_IGNORE, covers.git_ignore);
        }
    }
    Ok(())
}

fn describe_tree(layout: &Layout, placement: &Placement, placed: &Placed) -> Result<Tree> {
    let is_overlay = matches!(placed.method, Method::Overlay | Method::ReadOnlyOverlay);
    let layered = placed.frozen_part().filter(|_| is_overlay);
    let layers =
        layered.map(|part| placement.workspace().lower_directories(part)).unwrap_or_default();
    let source = layers.first().unwrap_or(&placed.source);
    let metadata = source.metadata().map_err(|error| Error::io("show", source, error))?;
    Ok(Tree {
        source: OsBytes::new(source),
        owner: layout.maps_owners.then_some((metadata.uid(), metadata.gid())),
        writable: matches!(placed.method, Method::Overlay | Method::Bind),
        workspace: placed.purpose == Purpose::Workspace,
        overlay: is_overlay.then(|| layers.iter().skip(1).map(OsBytes::new).collect()),
    })
}
