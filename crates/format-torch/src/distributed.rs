//! `DTensor` and `ShardedTensor`, of which one rank's file has only that rank's part.

use tensorferry_pickle::{Node, Reading};
use tensorferry_store::Result;

use crate::storages::Storages;

/// The part that the file has, if `node` is a distributed tensor and that part is one tensor.
pub(crate) fn read<'a>(storages: &mut Storages<'a>, node: Node<'a>) -> Result<Option<Reading<'a>>> {
    if node.callable() != Some("torch._tensor._rebuild_from_type_v2") {
        return Ok(None);
    }
    let class = node.arg(1).and_then(Node::as_global).unwrap_or_default();
    let (Some(class), Some(state)) = (class.strip_prefix("torch.distributed."), node.arg(3)) else {
        return Ok(None);
    };
    let local = if class.ends_with(".DTensor") {
        local_tensor(state)
    } else if class.ends_with(".ShardedTensor") {
        only_shard(state)
    } else {
        None
    };
    let Some((whole, _)) = storages.tensor(node, 0)? else { return Ok(None) };
    let tensor = match local {
        Some(local) => storages.inner(Some(local), 0)?.0,
        // It stays unreadable, but its description is still needed to join it.
        None => return Ok(Some(Reading::Part { tensor: whole, is_whole: false })),
    };
    let is_whole = tensor.shape() == whole.shape();
    Ok(Some(Reading::Part { tensor, is_whole }))
}

/// A `DTensor`'s own values, unless they are terms of a sum that is yet to be taken.
fn local_tensor(state: Node<'_>) -> Option<Node<'_>> {
    // The class has slots, so its state is a pair of dicts.
    let attributes = state.item(1).unwrap_or(state);
    let placements = attributes.get("_spec")?.state()?.get("placements")?;
    let is_partial =
        |placement: Node<'_>| placement.callable().is_some_and(|it| it.ends_with("Partial"));
    if placements.items().any(is_partial) {
        return None;
    }
    attributes.get("_local_tensor")
}

/// A `ShardedTensor`'s state begins with the list of this rank's shards.
fn only_shard(state: Node<'_>) -> Option<Node<'_>> {
    let shards = state.item(0)?;
    if shards.item(1).is_some() {
        return None;
    }
    shards.item(0)?.state()?.get("tensor")
}
