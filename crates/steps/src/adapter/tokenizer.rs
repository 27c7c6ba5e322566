//! The tokenizer, chat templates and processor that were saved with an adapter.
//!
//! They are what it was trained with, so they replace the base's. Each can lie in several files, and a
//! loader takes the first that it finds, so the base's must go wherever they would hide the adapter's.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value as Json, json};
use tensorferry_store::text::list;
use tensorferry_store::{Folder, Model, Notice, Result, json};

use super::settings;

const TOKENIZER: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const SPECIAL: &str = "special_tokens_map.json";
const ADDED: &str = "added_tokens.json";
const GENERATION: &str = "generation_config.json";
/// The default template. It hides the one in [`CONFIG`].
const TEMPLATE: &str = "chat_template.jinja";
const NAMED_TEMPLATES: &str = "additional_chat_templates";
/// A processor's template before there was [`TEMPLATE`]. A tokenizer does not read it.
const PROCESSOR_TEMPLATE: &str = "chat_template.json";

/// The files that hold a vocabulary. A tokenizer may have it in several.
const VOCABULARIES: [&str; 9] = [
    TOKENIZER,
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
];
const SETTINGS: [&str; 6] = [CONFIG, SPECIAL, ADDED, GENERATION, TEMPLATE, PROCESSOR_TEMPLATE];
const PROCESSORS: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];

/// The paths of the files that `adapter` has for the merged model.
pub(super) fn files_of(adapter: &Model) -> Result<Vec<String>> {
    let mut paths = adapter.files.list("")?;
    let known = [&VOCABULARIES[..], &SETTINGS, &PROCESSORS].concat();
    paths.retain(|name| known.contains(&name.as_str()));
    paths.extend(named_templates(adapter)?);
    Ok(paths)
}

/// Gives the model those files. It has `rows` for that many tokens, if that is known.
pub(super) fn take(model: &mut Model, adapter: &Model, rows: Option<usize>) -> Result<()> {
    let taken = files_of(adapter)?;
    if taken.is_empty() {
        return Ok(());
    }
    let has = |name: &str| taken.iter().any(|other| other == name);
    let base = model.clone();
    let own_config = adapter.json(CONFIG)?.unwrap_or_default();
    if VOCABULARIES.iter().any(|name| has(name)) {
        // The base's has added tokens too, and would be read first.
        model.files.remove(TOKENIZER);
        if has(CONFIG) {
            model.files.remove(ADDED);
        }
    }
    if own_config.get("eos_token").is_some() {
        model.files.remove(SPECIAL);
    }
    make_way_for_templates(model, &taken, &own_config["chat_template"])?;
    let folder: &dyn Folder = &adapter.files;
    for path in &taken {
        model.files.replace(path, folder.require(path)?);
    }
    // A tokenizer that was saved with no template says nothing against the base's.
    if has(CONFIG) && !has(TEMPLATE) && own_config["chat_template"].is_null() {
        let template = base.json(CONFIG)?.unwrap_or_default()["chat_template"].clone();
        model.edit_json(CONFIG, |config| {
            if config.is_object() && !template.is_null() {
                config["chat_template"] = template;
            }
        })?;
    }

    if has(CONFIG) || has(SPECIAL) {
        align_tokens(model, &base, rows.unwrap_or(usize::MAX))?;
    }
    let text = format!("these files are the adapter's: {}", list(&taken));
    model.notify(Notice::note(text).with_code("adapter-tokenizer"));
    Ok(())
}

/// What a prompt and the end of a reply depend on: the chat template, and the end token.
pub(super) fn prompting(model: &Model) -> Result<[Json; 2]> {
    let config = model.json(CONFIG)?.unwrap_or_default();
    let template = match model.files.open(TEMPLATE)? {
        Some(file) => file.read_text(&model.limits)?.into(),
        None => config["chat_template"].clone(),
    };
    let end = &config["eos_token"];
    Ok([template, end.get("content").unwrap_or(end).clone()])
}

fn named_templates(model: &Model) -> Result<Vec<String>> {
    let names = model.files.list(NAMED_TEMPLATES)?;
    let templates = names.iter().filter(|name| name.ends_with(".jinja"));
    Ok(templates.map(|name| format!("{NAMED_TEMPLATES}/{name}")).collect())
}

/// Removes the base's templates, where the adapter has its own in `taken` files or `inline`.
fn make_way_for_templates(model: &mut Model, taken: &[String], inline: &Json) -> Result<()> {
    let has = |name: &str| taken.iter().any(|other| other == name);
    let has_named = taken.iter().any(|path| path.starts_with(NAMED_TEMPLATES));
    let has_files = has(TEMPLATE) || has(PROCESSOR_TEMPLATE) || has_named;
    let old_file = model.files.open(TEMPLATE)?;
    let [old, _] = prompting(model)?;
    if !has_files && (inline.is_null() || *inline == old) {
        return Ok(());
    }

    for path in named_templates(model)? {
        model.files.remove(path);
    }
    model.files.remove(TEMPLATE);
    // A tokenizer alone says nothing of the processor's, but that cannot lie beside named ones.
    if has_named || (has_files && PROCESSORS.iter().any(|name| has(name))) {
        model.files.remove(PROCESSOR_TEMPLATE);
    }
    // A processor reads no template in a tokenizer's config, and converters prefer a file to that.
    if let Some(template) = inline.as_str()
        && !has_files
        && (old_file.is_some() || model.files.open(PROCESSOR_TEMPLATE)?.is_some())
    {
        model.files.write(TEMPLATE, template);
    }
    Ok(())
}

/// Gives the configs the ids of the tokenizer's special tokens, as transformers' `Trainer` does
/// before it trains. A new end token is added to those at which generation stops.
fn align_tokens(model: &mut Model, base: &Model, rows: usize) -> Result<()> {
    let ids = added_tokens(model)?;
    let mut files = [CONFIG, SPECIAL].map(|name| model.json(name));
    // Like transformers, trust the older file first unless the config is in the newer style.
    if !matches!(&files[0], Ok(Some(config)) if config.get("added_tokens_decoder").is_some()) {
        files.reverse();
    }
    let files: Vec<_> = files.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
    let named = |role: &str| {
        files.iter().find_map(|file| file[role].as_str().or(file[role]["content"].as_str()))
    };
    for role in ["eos_token", "bos_token", "pad_token"] {
        if let Some(&id) = named(role).and_then(|token| ids.get(token)).filter(|id| **id < rows) {
            align(model, &format!("{role}_id"), id)?;
        }
    }

    // Padding is masked, so it does without a row. Some bases have such tokens themselves.
    let is_padding =
        |token: &str| named("pad_token") == Some(token) && named("eos_token") != Some(token);
    let mut rowless: Vec<_> =
        ids.iter().filter(|(token, id)| **id >= rows && !is_padding(token)).collect();
    if !rowless.is_empty() {
        let known = added_tokens(base)?;
        rowless.retain(|(token, _)| !known.contains_key(*token));
    }
    if !rowless.is_empty() {
        rowless.sort_by_key(|(_, id)| **id);
        let message = format!(
            "the adapter's tokenizer has tokens for which neither it nor the base has rows: {}; save \
             it again with peft's `save_embedding_layers`",
            list(rowless.into_iter().map(|(token, _)| token))
        );
        model.notify(Notice::incomplete(message).with_code("adapter-tokens-without-rows"));
    }
    Ok(())
}

fn align(model: &mut Model, key: &str, id: usize) -> Result<()> {
    let (id, adds) = (json!(id), key == "eos_token_id");
    let listed = |value: &Json| match value {
        Json::Array(ids) => ids.clone(),
        Json::Null => Vec::new(),
        one => vec![one.clone()],
    };
    let with_id = |old: &[Json]| Json::Array([std::slice::from_ref(&id), old].concat());

    let has_generation = model.files.open(GENERATION)?.is_some();
    model.edit_json(GENERATION, |generation| {
        let old = listed(&generation[key]);
        if generation.is_object() && !old.contains(&id) {
            generation[key] = if adds { with_id(&old) } else { id.clone() };
        }
    })?;

    let Some(config) = model.config()? else { return Ok(()) };
    let stated = if config[key].is_null() { settings::get(config, key) } else { &config[key] };
    let old = listed(stated);
    if old.contains(&id) {
        return Ok(());
    }
    // Without the other file, generation stops where this one says.
    let keeps = adds && (stated.is_array() || (!has_generation && !old.is_empty()));
    settings::set(model, key, if keeps { with_id(&old) } else { id.clone() })
}

/// The id of each added token, among which are all the special ones.
fn added_tokens(model: &Model) -> Result<HashMap<String, usize>> {
    #[derive(Deserialize)]
    struct Tokenizer {
        #[serde(default)]
        added_tokens: Vec<Added>,
    }
    #[derive(Deserialize)]
    struct Added {
        id: usize,
        content: String,
    }

    let mut ids = HashMap::new();
    if let Some(file) = model.files.open(ADDED)? {
        ids = json::read(&*file, &model.limits)?;
    }
    let config = model.json(CONFIG)?.unwrap_or_default();
    for (id, token) in config["added_tokens_decoder"].as_object().into_iter().flatten() {
        if let (Ok(id), Some(content)) = (id.parse(), token["content"].as_str()) {
            ids.insert(content.to_owned(), id);
        }
    }
    if let Some(file) = model.files.open(TOKENIZER)? {
        let tokenizer: Tokenizer = json::read(&*file, &model.limits)?;
        ids.extend(tokenizer.added_tokens.into_iter().map(|token| (token.content, token.id)));
    }
    Ok(ids)
}
