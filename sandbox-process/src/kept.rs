//! Which of a sandbox's directories hold its work, and so outlive it when that is saved.

use std::path::Path;

use cofferdam_core::backend::Spec;
use cofferdam_host::wire::OsBytes;
use cofferdam_host::wire::namespaces::{Item, Keep, NamespacePlan, Node};
use cofferdam_workspace::placement::{Method, Placement, Purpose};
use cofferdam_workspace::{LayerKind, LayerPlan, Recorder};

/// Tells the guest to keep the directories behind the workspace and its linked git directory, and
/// returns where those are. The guest names each after the position of its item.
pub(crate) fn keep_layers(
    items: &mut Vec<Item>,
    spec: &Spec,
    placement: &Placement,
    store: &Path,
    plan: &NamespacePlan,
) -> Vec<LayerPlan> {
    let mut layers = Vec::new();
    for purpose in [Purpose::Workspace, Purpose::LinkedGit] {
        let Some(placed) = placement.iter().find(|placed| placed.purpose == purpose) else {
            continue;
        };
        let kind = match placed.method {
            Method::Copy => LayerKind::Copy,
            // A workspace that starts empty is an upper layer over nothing.
            Method::Empty | Method::Overlay => LayerKind::Upper,
            _ => continue,
        };
        let Some(position) = items.iter().position(|item| item.path.as_path() == placed.target)
        else {
            continue;
        };
        let layer = LayerPlan {
            source: plan.scratch.as_path().join(position.to_string()),
            kind,
            is_linked_git: purpose == Purpose::LinkedGit,
        };
        let node = Node::Keep(keep(spec, store, &layer));
        items.push(Item { path: OsBytes::new(&placed.target), node });
        layers.push(layer);
    }
    layers
}

pub(crate) fn keep(spec: &Spec, store: &Path, layer: &LayerPlan) -> Keep {
    let directory = Recorder::directory_for(spec, store);
    let destination = Recorder::destination_for(&directory, layer).map(OsBytes::new);
    Keep { record: OsBytes::new(Recorder::record_file_in(&directory)), destination }
}
