//! Opening an adapter that its trainer has saved in two files.
//!
//! peft saves only what it manages. A trainer that also unfreezes a projector or the norms puts those
//! in a file of its own, and loads that over the base before the adapter.

use tensorferry_store::{Folder, ReadOptions};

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

/// The tensors of both files, if the folder is such an adapter's.
pub(super) fn read(folder: &dyn Folder, options: &ReadOptions) -> Result<Option<Checkpoint>> {
    let names = folder.list("")?;
    let has = |wanted: &&str| names.iter().any(|name| name == wanted);
    let has_model =
        names.iter().any(|it| it.starts_with("model.") || it.starts_with("pytorch_model."));
    let (Some(main), true, false) =
        (ADAPTERS.into_iter().find(has), TRAINED_WHOLE.iter().any(has), has_model)
    else {
        return Ok(None);
    };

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
    Ok(Some(adapter))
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
