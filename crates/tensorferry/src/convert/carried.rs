//! Which of the files beside a model's weights belong to the model.
//!
//! A trainer leaves its arguments there, and those may hold access tokens. So a file is carried into
//! an output folder only for a reason: a loader reads it, the model's own code needs it, or it is
//! the card or the licence.

use indexmap::IndexSet;
use serde_json::Value as Json;
use tensorferry_steps::join;
use tensorferry_store::{Folder, Limits, json};

use crate::open::folder::{is_finished, is_training_state, is_weights};
use crate::{Format, Model, Opener, Result, TensorMap, TensorStore};

/// What transformers, diffusers, sentence-transformers, open_clip, PaddleNLP, Mistral's loader and
/// the quantisers read from a model's folder.
const LOADED: &str = "config.json generation_config.json preprocessor_config.json processor_config.json \
    video_preprocessor_config.json audio_tokenizer_config.json chat_template.jinja chat_template.json \
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json tekken.json \
    vocab.json vocab.txt merges.txt bpe.codes dict.txt byte_maps.json emoji.json entity_vocab.json \
    normalizer.json prophetnet.tokenizer target_vocab.json vocab-src.json vocab-tgt.json \
    word_pronunciation.json word_shape.json speaker_embeddings_path.json \
    model_index.json scheduler_config.json modules.json config_sentence_transformers.json \
    sentence_bert_config.json router_config.json open_clip_config.json model_config.json params.json \
    quantize_config.json quant_config.json hf_quant_config.json quantization_config.json \
    hadamard_packing.json";
/// The endings of vocabularies, whatever they are called.
const VOCABULARIES: [&str; 3] = [".model", ".spm", ".tiktoken"];
/// How the names of the card and of the terms of use begin.
const DOCUMENTS: [&str; 6] = ["README", "LICENSE", "LICENCE", "NOTICE", "COPYING", "USE_POLICY"];
/// The files whose `auto_map` names the model's own code.
const NAME_CODE: [&str; 5] = [
    "config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
];
/// The folder of a tokenizer's named chat templates.
const TEMPLATES: &str = "additional_chat_templates";

/// Whether a loader that finds this file in a model's folder takes it for part of the model.
pub(super) fn is_loaded(name: &str) -> bool {
    LOADED.split_whitespace().any(|known| known == name)
        || VOCABULARIES.iter().any(|ending| name.ends_with(ending))
        // Mistral puts a version after the name.
        || name.starts_with("tokenizer.model.")
}

/// The files at the top of the model's folder that belong to it.
pub(super) fn at_top(model: &Model) -> Result<IndexSet<String>> {
    let (folder, names) = (&model.files, model.files.list("")?);
    let is_document =
        |name: &str| DOCUMENTS.iter().any(|start| name.to_uppercase().starts_with(start));
    let mut chosen: IndexSet<String> =
        names.iter().filter(|name| is_loaded(name) || is_document(name)).cloned().collect();
    // With this file, transformers would look for an adapter in a whole model's folder.
    if tensorferry_steps::is_adapter(model)? {
        chosen.insert("adapter_config.json".to_owned());
    }
    let own_code = own_code(folder, &names, &model.limits)?;
    chosen.extend(own_code.into_iter().filter(|name| !is_weights(name)));
    Ok(chosen)
}

/// The files of the sub-folder `under` that belong to the model. Weights do, as nothing converts them.
pub(super) fn in_sub_folder(folder: &dyn Folder, under: &str) -> Result<Vec<String>> {
    let mut names = folder.list(under)?;
    names.retain(|name| {
        is_loaded(name)
            || (is_weights(name) && !is_training_state(name))
            || (under == TEMPLATES && name.ends_with(".jinja"))
    });
    Ok(names.iter().map(|name| format!("{under}/{name}")).collect())
}

/// The sub-folders that belong to a model. A sentence-transformers model lists its further layers.
pub(super) fn sub_folders(model: &Model) -> Result<Vec<String>> {
    let modules = model.json("modules.json")?.unwrap_or_default();
    let mut paths = IndexSet::new();
    for module in modules.as_array().into_iter().flatten() {
        // A sub-folder may be spelled in many ways, and `.` is the folder itself.
        let parts = module["path"].as_str().unwrap_or_default().split('/');
        paths.insert(parts.filter(|part| *part != ".").collect::<Vec<_>>().join("/"));
    }
    paths.insert(TEMPLATES.to_owned());
    Ok(paths.into_iter().filter(|path| !path.is_empty()).collect())
}

/// Whether the file `name` has further weights, such as a small head that the model's own code loads,
/// and is not the model again in another form.
pub(super) fn is_further_weights(model: &Model, name: &str, opener: &Opener) -> Result<bool> {
    let whole = &model.checkpoint().tensors;
    let bytes = whole.iter().map(|(_, tensor)| tensor.byte_len()).fold(0, u64::saturating_add);
    let is_of_a_set = name.contains("-of-")
        || is_finished(name)
        || name.starts_with("adapter_")
        || join::is_shard(name);
    if !is_weights(name) || is_training_state(name) || is_of_a_set {
        return Ok(false);
    }
    // A file's own header is all there is to go by in a tiny model.
    let Some(file) = model.files.open(name)?.filter(|it| it.size() < (bytes / 4).max(1 << 20))
    else {
        return Ok(false);
    };
    let Ok(further) = opener.open_source(file) else { return Ok(false) };
    // A file for some runtime has other names for the same weights.
    let is_for_python =
        Format::of(&further).is_some_and(|it| matches!(it, Format::Torch | Format::Safetensors));
    let elements =
        |all: &TensorMap| all.iter().map(|(_, it)| it.element_count()).fold(0, u64::saturating_add);
    let is_other = ![0, elements(whole)].contains(&elements(&further.tensors))
        && further.names().all(|name| whole.get(name).is_none());
    // With a notice, it has more than tensors, and that may be a trainer's arguments.
    Ok(is_for_python && is_other && further.notices.is_empty())
}

/// The modules that `auto_map` names, those that they import, and the files that any of them names.
fn own_code(folder: &dyn Folder, names: &[String], limits: &Limits) -> Result<IndexSet<String>> {
    let mut found = IndexSet::new();
    for name in NAME_CODE {
        // A damaged file is carried as it is, and names nothing.
        if let Some(Ok(settings)) = folder.open(name)?.map(|file| json::read_tree(&*file, limits)) {
            add_modules(&settings["auto_map"], &mut found);
        }
    }
    if let Some(Ok(Json::Array(modules))) =
        folder.open("modules.json")?.map(|file| json::read_tree(&*file, limits))
    {
        modules.iter().for_each(|module| add_modules(&module["type"], &mut found));
    }
    found.retain(|name| names.contains(name));

    let mut next = 0;
    while let Some(module) = found.get_index(next).cloned() {
        next += 1;
        if !module.ends_with(".py") {
            continue;
        }
        let code = folder.require(&module)?.read_text(limits)?;
        let imports = code.lines().filter_map(|line| line.trim_start().strip_prefix("from ."));
        let imported: IndexSet<&str> =
            imports.flat_map(|line| line.split([' ', ',', '.'])).collect();
        let quoted: IndexSet<&str> = code.split(['"', '\'']).collect();
        for name in names {
            let is_imported = name.strip_suffix(".py").is_some_and(|stem| imported.contains(stem));
            if is_imported || quoted.contains(name.as_str()) {
                found.insert(name.clone());
            }
        }
    }
    Ok(found)
}

/// Adds the file of each `module.Class` in `classes`. One in another repository has `--` before it.
fn add_modules(classes: &Json, found: &mut IndexSet<String>) {
    match classes {
        Json::String(class) => {
            let class = class.rsplit("--").next().unwrap_or(class);
            found.extend(class.rsplit_once('.').map(|(module, _)| format!("{module}.py")));
        }
        Json::Array(classes) => classes.iter().for_each(|class| add_modules(class, found)),
        Json::Object(classes) => classes.values().for_each(|class| add_modules(class, found)),
        _ => {}
    }
}
