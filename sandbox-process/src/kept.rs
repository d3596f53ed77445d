//! Which of a sandbox's directories hold its work, and so outlive it when that is saved.

use std::path::Path;

use cofferdam_core::backend::Spec;
use cofferdam_host::wire::OsBytes;
use cofferdam_host::wire::wall::{Item, Keep, Node};
use cofferdam_host::{LINKED_GIT, LayerKind, LayerPlan, Recorder};

/// Tells the guest to keep the directories behind the workspace and its linked git directory, and
/// returns where those are. The guest names each after the position of its item.
pub(crate) fn keep_layers(
    items: &mut Vec<Item>,
    spec: &Spec,
    store: &Path,
    scratch: &Path,
    is_copied: bool,
) -> Vec<LayerPlan> {
    let mut layers = Vec::new();
    for (inside, is_linked_git) in [(spec.workspace().path(), false), (Path::new(LINKED_GIT), true)]
    {
        let Some(position) = items.iter().position(|item| item.path.as_path() == inside) else {
            continue;
        };
        let kind = match &items[position].node {
            Node::Scratch if is_copied => LayerKind::Copy,
            // A workspace that starts empty is an upper layer over nothing.
            Node::Scratch => LayerKind::Upper,
            Node::Tree(tree) if tree.writable && tree.layer.is_some() => LayerKind::Upper,
            _ => continue,
        };
        let layer = LayerPlan { source: scratch.join(position.to_string()), kind, is_linked_git };
        items
            .push(Item { path: OsBytes::new(inside), node: Node::Keep(keep(spec, store, &layer)) });
        layers.push(layer);
    }
    layers
}

pub(crate) fn keep(spec: &Spec, store: &Path, layer: &LayerPlan) -> Keep {
    let record = Recorder::directory_for(spec, store);
    let destination = Recorder::destination_for(&record, layer).map(OsBytes::new);
    Keep { record: OsBytes::new(record), destination }
}
