//! The modules that sentence-transformers runs after a model: pooling, dense layers and a norm.
//!
//! A folder lists them in `modules.json`, and has a sub-folder with the config of each. [`read`]
//! gives a recipe what llama.cpp can do of that, and says what it cannot. [`write`] makes the files
//! again in a reverse conversion.

use serde_json::{Value as Json, json};
use tensorferry_remap::{Built, Call};
use tensorferry_store::{Limit, Notice, Result, Value};

use super::settings::is_true;

/// The modes that llama.cpp has, in the order of its numbers for them, from 1. Each has its name,
/// and the flag that older versions of sentence-transformers write instead.
const MODES: [(&str, &str); 3] = [
    ("mean", "pooling_mode_mean_tokens"),
    ("cls", "pooling_mode_cls_token"),
    ("lasttoken", "pooling_mode_lasttoken"),
];
const OTHER_MODES: [&str; 3] = [
    "pooling_mode_max_tokens",
    "pooling_mode_mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens",
];
const KNOWN_CLASSES: [&str; 5] = ["", "Transformer", "Pooling", "Dense", "Normalize"];

struct Module<'a> {
    /// Without its package.
    class: &'a str,
    folder: &'a str,
}

impl<'a> Module<'a> {
    fn new(entry: &'a Json) -> Self {
        let class = entry["type"].as_str().unwrap_or_default();
        let class = class.rsplit('.').next().unwrap_or(class);
        Self { class, folder: entry["path"].as_str().unwrap_or_default() }
    }
}

/// The built-in `sentence-transformers`.
pub(super) fn read(call: &Call<'_>) -> Result<Built> {
    let listed = file(call, "modules.json")?;
    let modules: Vec<Module<'_>> =
        listed.as_array().into_iter().flatten().map(Module::new).collect();
    let folders_of = |class: &str| -> Vec<&str> {
        let modules = modules.iter().filter(|module| module.class.contains(class));
        modules.map(|module| module.folder).collect()
    };

    // Without a list, the folders have their usual names.
    let mut dense_folders = folders_of("Dense");
    if dense_folders.is_empty() && is_true(&file(call, "2_Dense/config.json")?) {
        dense_folders.push("2_Dense");
    }
    let pooling = match folders_of("Pooling").first() {
        Some(&"") | None => file(call, "1_Pooling/config.json")?,
        Some(folder) => file(call, &format!("{folder}/config.json"))?,
    };
    let settings = file(call, "sentence_bert_config.json")?;

    let mut built = Built::default();
    built.json.insert("dense_folders".into(), json!(dense_folders));
    built.json.insert("lowercases".into(), json!(is_true(&settings["do_lower_case"])));
    if is_true(&pooling) {
        let normalises = modules.iter().any(|module| module.class == "Normalize");
        built.json.insert("pooling_type".into(), json!(pooling_type(&pooling)));
        built.json.insert("normalises".into(), json!(normalises));
        built.json.insert("max_length".into(), settings["max_seq_length"].clone());
        // Newer versions of sentence-transformers keep the length with the tokenizer.
        if settings["max_seq_length"].is_null() && !modules.is_empty() {
            let length = file(call, "tokenizer_config.json")?["model_max_length"].clone();
            built.json.insert("tokenizer_length".into(), length);
        }
    }
    let prompts = file(call, "config_sentence_transformers.json")?["prompts"].clone();
    built.notices = losses(&modules, &pooling, &prompts);
    Ok(built)
}

/// llama.cpp's number for the mode, if there is just one, and it has that.
fn pooling_type(pooling: &Json) -> Option<usize> {
    if OTHER_MODES.iter().any(|flag| is_true(&pooling[flag])) {
        return None;
    }
    let modes: Vec<&str> = match &pooling["pooling_mode"] {
        Json::String(name) if !name.is_empty() => vec![name],
        Json::Array(names) if !names.is_empty() => names.iter().filter_map(Json::as_str).collect(),
        _ => MODES.iter().filter(|(_, flag)| is_true(&pooling[flag])).map(|mode| mode.0).collect(),
    };
    MODES.iter().position(|(name, _)| modes == [*name]).map(|index| index + 1)
}

/// What the model does and llama.cpp will not. The codes are those of a recipe's checks.
fn losses(modules: &[Module<'_>], pooling: &Json, prompts: &Json) -> Vec<Notice> {
    let mut notices = Vec::new();
    if is_true(pooling) && pooling_type(pooling).is_none() {
        let message = "llama.cpp does not have this model's kind of pooling";
        notices.push(Notice::inexact(message).with_code("check:pooling"));
    }
    let mut others: Vec<&str> = modules.iter().map(|module| module.class).collect();
    others.retain(|class| !KNOWN_CLASSES.contains(class));
    if !others.is_empty() {
        let message = format!(
            "llama.cpp has no place for {} of modules.json, so the embeddings will differ",
            others.join(" and ")
        );
        notices.push(Notice::inexact(message).with_code("check:other-modules"));
    }
    if !pooling["include_prompt"].is_null() && !is_true(&pooling["include_prompt"]) {
        let message =
            "this model leaves a prompt's tokens out of the pooling, and llama.cpp pools them too";
        notices.push(Notice::inexact(message).with_code("check:pooled-prompt"));
    }
    if ["query", "document", "passage"].iter().any(|kind| is_true(&prompts[kind])) {
        let message = "GGUF has no place for the prompts in config_sentence_transformers.json, so \
                       put them before your texts";
        notices.push(Notice::note(message).with_code("check:prompts"));
    }
    notices
}

/// A JSON file of the input's folder, or null if there is none.
fn file(call: &Call<'_>, path: &str) -> Result<Json> {
    let Some(folder) = &call.input.folder else { return Ok(Json::Null) };
    match folder.open(path)? {
        Some(file) => tensorferry_store::json::read_tree(&*file, call.limits),
        None => Ok(Json::Null),
    }
}

/// The built-in `sentence-transformers-files`. The dense layers' own configs are left to the recipe.
pub(super) fn write(call: &Call<'_>) -> Result<Built> {
    let number = |key| call.args.get(key).and_then(Value::as_integer::<usize>);
    let mut built = Built::default();
    let Some(pooling_type @ 1..=3) = number("pooling_type") else { return Ok(built) };
    let mut add = |name: &str, json: Json| {
        built.files.push((name.to_owned(), format!("{json:#}\n").into_bytes()));
    };

    let dense_layers = number("dense_layers").unwrap_or(0);
    call.limits.check(Limit::Expression, dense_layers as u64)?;
    let mut classes = vec!["Transformer", "Pooling"];
    classes.extend(std::iter::repeat_n("Dense", dense_layers));
    if call.args.get("normalises").and_then(Value::as_bool) == Some(true) {
        classes.push("Normalize");
    }
    let mut modules = Vec::new();
    for (index, class) in classes.into_iter().enumerate() {
        let path = if index == 0 { String::new() } else { format!("{index}_{class}") };
        let class = format!("sentence_transformers.models.{class}");
        modules.push(json!({"idx": index, "name": index.to_string(), "path": path, "type": class}));
    }
    add("modules.json", modules.into());

    let mut pooling = json!({ "word_embedding_dimension": number("width") });
    for (mode, (_, flag)) in (1..).zip(MODES) {
        pooling[flag] = json!(mode == pooling_type);
    }
    add("1_Pooling/config.json", pooling);

    if let Some(length @ 1..) = number("max_length") {
        add("sentence_bert_config.json", json!({"max_seq_length": length, "do_lower_case": false}));
    }
    Ok(built)
}
