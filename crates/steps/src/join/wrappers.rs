//! The parts that a trainer's wrappers add to the names in its shards.
//!
//! A trainer takes them out again when it saves a finished model, and no loader knows them.

use tensorferry_store::{Checkpoint, Notice, Result, TensorMap, TensorStore};

/// Of `torch.compile`, FSDP and activation checkpointing.
const OF_TORCH: [&str; 3] = ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
/// peft keeps an adapter's tensors under its name, which is this one for the adapter that it saves
/// at the top of a folder.
const ADAPTER_NAME: &str = "default";

/// Gives the tensors the names that they have without torch's wrappers.
pub(super) fn unwrap_names(checkpoint: &mut Checkpoint) -> Result<()> {
    let is_wrapper = |part: &str| OF_TORCH.contains(&part);
    let Some(found) = checkpoint.names().flat_map(|name| name.split('.')).find(|it| is_wrapper(it))
    else {
        return Ok(());
    };
    let notice =
        Notice::note(format!("took torch's wrappers, such as `{found}`, out of the names"));
    checkpoint.notices.push(notice.with_code("wrappers-removed"));
    rename(checkpoint, |name| {
        Some(Vec::from_iter(name.split('.').filter(|part| !is_wrapper(part))).join("."))
    })
}

/// Makes of a wrapped model the adapter that peft would save. `saved` is the file that the trainer
/// saved without values, which shows what else belongs to the adapter, such as biases.
pub fn keep_adapter(checkpoint: &mut Checkpoint, saved: &TensorMap) -> Result<()> {
    rename(checkpoint, |name| {
        let mut parts: Vec<&str> = name.split('.').collect();
        let Some(at) = parts.iter().position(|part| *part == ADAPTER_NAME) else {
            return saved.get(name).map(|_| name.to_owned());
        };
        parts.remove(at);
        parts.retain(|part| *part != "modules_to_save");
        let name = parts.join(".");
        Some(name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector"))
    })
}

/// A tensor that gets no name is left out.
fn rename(checkpoint: &mut Checkpoint, new_name: impl Fn(&str) -> Option<String>) -> Result<()> {
    let mut renamed = TensorMap::new();
    *renamed.metadata_mut() = checkpoint.metadata().clone();
    for (name, tensor) in &checkpoint.tensors {
        if let Some(name) = new_name(name) {
            renamed.insert(name, tensor.clone())?;
        }
    }
    checkpoint.tensors = renamed;
    Ok(())
}
