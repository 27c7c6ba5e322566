//! Pickled `torch.nn.Module` objects.

use std::collections::HashSet;

use tensorferry_pickle::{Node, Reading};

/// The entries of `node.state_dict()`, if it is a module. Its class may be anything, so its attributes tell.
pub(crate) fn read(node: Node<'_>) -> Option<Reading<'_>> {
    let attributes = match node.callable() {
        Some("torch.fx.graph_module.reduce_graph_module") => node.arg(0)?,
        // A class with slots has a pair of dicts.
        _ => node.state().map(|state| state.item(0).unwrap_or(state))?,
    };
    let [parameters, buffers, children] =
        ["_parameters", "_buffers", "_modules"].map(|key| attributes.get(key));
    let (parameters, buffers, children) = (parameters?, buffers?, children?);
    let transient: HashSet<&str> = attributes
        .get("_non_persistent_buffers_set")
        .into_iter()
        .flat_map(Node::items)
        .filter_map(Node::as_str)
        .collect();

    let (mut unlisted, kept): (Vec<_>, Vec<_>) = buffers
        .entries()
        .partition(|(name, _)| name.as_str().is_some_and(|name| transient.contains(name)));
    let slots = node.state().and_then(|state| state.item(1)).into_iter().flat_map(Node::entries);
    let others = attributes
        .entries()
        .chain(slots)
        .filter(|(_, value)| ![parameters, buffers, children].contains(value));
    let (packed, others): (Vec<_>, Vec<_>) =
        others.partition(|(_, value)| is_packed_weights(*value));
    unlisted.extend(others);
    let listed = parameters.entries().chain(kept).chain(packed).chain(children.entries()).collect();
    Some(Reading::Entries { listed, unlisted })
}

/// Whether `node` holds a quantised layer's weights, which are neither parameters nor buffers.
pub(crate) fn is_packed_weights(node: Node<'_>) -> bool {
    let class = match node.callable() {
        Some("torch.ScriptObject") => node.state().and_then(|state| state.item(1)?.as_str()),
        other => other,
    };
    let namespace =
        class.and_then(|class| class.strip_prefix("__torch__.torch.classes.")?.split('.').next());
    matches!(namespace, Some("quantized" | "rnn" | "sparse" | "xnnpack"))
}
