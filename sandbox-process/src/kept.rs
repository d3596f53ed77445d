//! Which of a sandbox's directories hold its work, and so outlive it when that is saved.

use cofferdam_host::wire::OsBytes;
use cofferdam_host::wire::namespaces::{Item, Keep, NamespacePlan, Node};
use cofferdam_runtime::backend::Spec;
use cofferdam_workspace::placement::{Method, Placement};
use cofferdam_workspace::{LayerKind, LayerPlan, Recorder};

/// Tells the guest to keep the directories behind the workspace and its linked git directory, and
/// returns where those are. The guest names each after the position of its item.
pub(crate) fn keep_layers(
    items: &mut Vec<Item>,
    spec: &Spec,
    placement: &Placement,
    plan: &NamespacePlan,
) -> Vec<LayerPlan> {
    let mut layers = Vec::new();
    for placed in placement.iter() {
        let Some(part) = placed.purpose.part() else { continue };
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
        let layer =
            LayerPlan { source: plan.scratch.as_path().join(position.to_string()), kind, part };
        let Some(keep) = keep(spec, placement, &layer) else { continue };
        items.push(Item { path: OsBytes::new(&placed.target), node: Node::Keep(keep) });
        layers.push(layer);
    }
    layers
}

/// Returns `None` if the work is not saved.
pub(crate) fn keep(spec: &Spec, placement: &Placement, layer: &LayerPlan) -> Option<Keep> {
    let (record, destination) = Recorder::places_for(spec, placement.workspace(), layer)?;
    Some(Keep { record: OsBytes::new(record), destination: destination.map(OsBytes::new) })
}
