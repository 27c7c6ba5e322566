//! Opening an adapter that its trainer has saved in several files.
//!
//! peft saves only what it manages. A trainer that also unfreezes a projector or the norms puts those
//! in a file of its own, and loads that over the base before the adapter.

use tensorferry_steps::adapter::mlx;
use tensorferry_store::text::list;
use tensorferry_store::{Folder, ReadOptions};

use super::folder::is_training_state;
use super::read_file;
use crate::{Checkpoint, Notice, Result, TensorStore};

const ADAPTERS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// What Qwen-VL's fine-tuning scripts, LLaVA, LongLoRA and ms-swift call that file.
const TRAINED_WHOLE: [&str; 4] = [
    "non_lora_state_dict.bin",
    "non_lora_trainables.bin",
    "trainable_params.bin",
    "vit.safetensors",
];

/// The tensors of both files, if the folder is such an adapter's. Further weights under an unknown
/// name are a flaw, since they may be that second file.
pub(super) fn read(folder: &dyn Folder, options: &ReadOptions) -> Result<Option<Checkpoint>> {
    let names = folder.list("")?;
    let has = |wanted: &&str| names.iter().any(|name| name == wanted);
    let is_model = |name: &String| name.starts_with("model.") || name.starts_with("pytorch_model.");
    // mlx-lm leaves its numbered checkpoints beside the last.
    if has(&mlx::WEIGHTS) && has(&"adapter_config.json") && !names.iter().any(is_model) {
        return Ok(Some(
            read_file(folder.require(mlx::WEIGHTS)?, folder, mlx::WEIGHTS, options)?.0,
        ));
    }
    let Some(main) = ADAPTERS.into_iter().find(has).filter(|_| !names.iter().any(is_model)) else {
        return Ok(None);
    };
    let unknown: Vec<_> =
        names.iter().filter(|name| may_be_trained(folder, name, options)).collect();
    if unknown.is_empty() && !TRAINED_WHOLE.iter().any(has) {
        return Ok(None);
    }

    let (mut adapter, _) = read_file(folder.require(main)?, folder, main, options)?;
    for name in TRAINED_WHOLE.into_iter().filter(has) {
        let (further, _) = read_file(folder.require(name)?, folder, name, options)?;
        for (name, tensor) in &further.tensors {
            // What peft has saved as well is loaded last.
            if adapter.tensors.get(name).is_none() {
                adapter.tensors.insert(name, tensor.clone())?;
            }
        }
        adapter.notices.extend(further.notices);
        adapter.checksums.extend(further.checksums);
        adapter.callables.extend(further.callables);
    }
    if !unknown.is_empty() {
        let message = format!(
            "beside the adapter are weights that may have been trained with it: {}; if they replace \
             the base's, call their file {}, and to do without them, name {main} itself",
            list(unknown),
            TRAINED_WHOLE[0]
        );
        adapter.notices.push(Notice::incomplete(message).with_code("adapter-part-left-out"));
    }
    Ok(Some(adapter))
}

/// Whether the file `name` has whole weights, and is neither a trainer's state nor an adapter again.
fn may_be_trained(folder: &dyn Folder, name: &str, options: &ReadOptions) -> bool {
    let is_known = name.starts_with("adapter_model") || TRAINED_WHOLE.contains(&name);
    let is_state = is_training_state(name) || name.contains("_states") || name.contains("_rank_");
    let is_saved = [".bin", ".pt", ".pth", ".safetensors"].iter().any(|it| name.ends_with(it));
    if is_known || is_state || !is_saved || name.starts_with('.') {
        return false;
    }
    let read = folder.require(name).and_then(|file| read_file(file, folder, name, options));
    read.is_ok_and(|(Checkpoint { tensors, .. }, _)| {
        tensors.iter().any(|(_, tensor)| tensor.dtype().is_float() && tensor.element_count() > 1)
            && !tensors.names().any(|name| name.contains("lora"))
    })
}

/// The flaw of such an adapter's main file, if that is `name` and is opened alone.
pub(super) fn alone(folder: &dyn Folder, name: &str) -> Result<Option<Notice>> {
    if !ADAPTERS.contains(&name) {
        return Ok(None);
    }
    for other in TRAINED_WHOLE {
        if folder.open(other)?.is_some() {
            let message = format!("the rest of the adapter is in {other}; give their folder");
            return Ok(Some(Notice::incomplete(message).with_code("adapter-part-left-out")));
        }
    }
    Ok(None)
}
