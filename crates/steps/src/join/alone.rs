//! Knowing a part of a model for what it is, when it was read as if it were the whole.

use tensorferry_store::{Checkpoint, Folder, Notice, ReadOptions, TensorStore, text};

use super::{Readers, are_copies, dcp, dcp_safetensors, meta, per_rank, torchtune, zero};

/// A notice, if the file `name` in `folder`, which was read alone, is only one rank's.
pub fn rank_alone(
    folder: &dyn Folder,
    name: &str,
    checkpoint: &Checkpoint,
    options: &ReadOptions,
    readers: Readers,
) -> Option<Notice> {
    const CODE: &str = "rank-alone";
    if checkpoint.notices.iter().any(|notice| notice.code() == CODE) {
        return None;
    }
    // The user named one file, so neighbours that cannot be read are no reason to fail.
    let siblings = || folder.list("").unwrap_or_default();
    // Under plain data parallelism, each rank saves the whole model.
    let differs_from = |fellow: String| {
        let other = folder.require(&fellow).and_then(|file| (readers.checkpoint)(file, options));
        !other.and_then(|other| are_copies(&checkpoint.tensors, &other.tensors)).unwrap_or(false)
    };
    let is_alone = zero::is_one_rank(name, siblings)
        || dcp::is_part(name)
        || dcp_safetensors::is_one_rank(name, checkpoint, siblings)
        || meta::is_one_rank(folder, name, checkpoint, &options.limits)
        || torchtune::part_and_epoch(name).is_some()
        || per_rank::fellow_of(name, siblings).is_some_and(differs_from);
    if !is_alone {
        return None;
    }
    let message = format!(
        "{name} holds only one rank's part of the model; give the folder with every rank's files"
    );
    Some(Notice::incomplete(message).with_code(CODE))
}

/// A notice, if the parameters were saved as a trainer holds them while they are spread over ranks.
pub fn not_gathered(checkpoint: &Checkpoint) -> Option<Notice> {
    if let Some(name) = checkpoint.names().find(|name| is_flat_parameter(name)) {
        let message = format!(
            "`{name}` is many parameters end to end, and the files do not say which; save with \
             FSDP's `SHARDED_STATE_DICT` to get their names"
        );
        return Some(Notice::incomplete(message).with_code("flat-parameters"));
    }
    let tensors = checkpoint.tensors.iter();
    let empty = tensors.filter(|(name, tensor)| tensor.shape() == [0] && name.ends_with(".weight"));
    let names = text::folded_list(empty.map(|(name, _)| name));
    if names.is_empty() {
        return None;
    }
    let message = format!(
        "it was saved without gathering the ranks' parts, so these are empty: {names}; give the \
         folder that has the trainer's shards"
    );
    Some(Notice::incomplete(message).with_code("empty-parameters"))
}

/// FSDP's name for one, or fairscale's.
fn is_flat_parameter(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or_default();
    last == "_flat_param" || last.starts_with("flat_param_")
}
