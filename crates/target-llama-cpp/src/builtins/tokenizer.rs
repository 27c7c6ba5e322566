//! The built-ins that read and write tokenizers. `docs/tokenizers.md` has their arguments.

use serde_json::{Value as Json, json};
use tensorferry_remap::{Built, Builtins, Call};
use tensorferry_store::{Folder, Metadata, Notice, text};
use tensorferry_vocab::{ConfigIds, Options, Vocab};

use tensorferry_store::{Error, Result, Value};

/// The sampling defaults that both sides have: GGUF's name after `general.sampling.`, and
/// transformers'.
const SAMPLING: [(&str, &str); 5] = [
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
];

pub(super) fn with_tokenizers(builtins: Builtins) -> Builtins {
    builtins
        .with_function("tokenizer", tokenizer)
        .with_function("token-ids", token_ids)
        .with_function("tokenizer-files", tokenizer_files)
        .with_function("clip-merges", clip_merges)
        .with_function("add-special-tokens", add_special_tokens)
}

fn tokenizer(call: &Call<'_>) -> Result<Built> {
    let vocab = Vocab::read(folder(call)?, &options(call)?)?;
    let ids = numbers(vocab.found());
    let mut built = from_vocab(vocab);
    let lowercases = built.metadata.get("tokenizer.ggml.normalizer.lowercase");
    built.values.insert("lowercases", lowercases.and_then(Value::as_bool) == Some(true));
    built.values.insert("ids", ids);
    Ok(built)
}

fn token_ids(call: &Call<'_>) -> Result<Built> {
    let ids = tensorferry_vocab::find_tokens(folder(call)?, &options(call)?)?;
    let mut built = Built::default();
    built.values.insert("ids", numbers(&ids));
    Ok(built)
}

fn tokenizer_files(call: &Call<'_>) -> Result<Built> {
    let store = call.input.store.ok_or_else(|| Error::invalid("the input has no metadata"))?;
    let mut metadata = store.metadata().clone();
    for (argument, key) in
        [("pre", "tokenizer.ggml.pre"), ("max_length", "tokenizer.model_max_length")]
    {
        if let Some(value) = call.args.get(argument) {
            metadata.insert(key, value.clone());
        }
    }
    let with_ways_out = |error: Error| {
        error.in_file(&call.input.name).with_help(
            "leave the tokenizer out with `options.set = writes_tokenizer=false`; a pre-tokenizer that \
             the file does not name can be given with `options.set = pre=NAME`",
        )
    };
    let vocab = Vocab::from_metadata(&metadata).map_err(with_ways_out)?;

    let ids = vocab.config_ids();
    let mut built = Built::default();
    if call.args.get("write").and_then(Value::as_bool) != Some(false) {
        let exported = vocab.export().map_err(with_ways_out)?;
        built.files = exported.files;
        built.notices = exported.notices;
        if generates(&metadata) {
            let config = generation_config(&metadata, &ids, &mut built.notices);
            built.files.push(("generation_config.json".into(), format!("{config:#}\n").into()));
        }
    }
    for (key, id) in [("bos_token_id", ids.bos), ("pad_token_id", ids.pad)] {
        if let Some(id) = id {
            built.values.insert(key, id as u64);
        }
    }
    if let [id] = ids.eos[..] {
        built.values.insert("eos_token_id", id as u64);
    } else if !ids.eos.is_empty() {
        built.values.insert("eos_token_id", numbers(&ids.eos));
    }
    Ok(built)
}

/// The value of a key that begins with the architecture's name.
fn of_architecture<'a>(metadata: &'a Metadata, key: &str) -> Option<&'a Value> {
    let architecture = metadata.get("general.architecture")?.as_str()?;
    metadata.get(&format!("{architecture}.{key}"))
}

/// Whether the model writes text, as an encoder does not.
fn generates(metadata: &Metadata) -> bool {
    let is = |key, text| metadata.get(key).and_then(Value::as_str) == Some(text);
    let is_encoder = is("tokenizer.ggml.model", "bert") || is("general.architecture", "t5encoder");
    !is_encoder && of_architecture(metadata, "attention.causal") != Some(&Value::from(false))
}

fn generation_config(metadata: &Metadata, ids: &ConfigIds, notices: &mut Vec<Notice>) -> Json {
    let mut config = json!({});
    // Once this file is there, transformers no longer looks in config.json for T5's first token.
    let start = of_architecture(metadata, "decoder_start_token_id").and_then(Value::as_integer);
    for (key, id) in
        [("bos_token_id", ids.bos), ("pad_token_id", ids.pad), ("decoder_start_token_id", start)]
    {
        if let Some(id) = id {
            config[key] = id.into();
        }
    }
    match ids.eos[..] {
        [] => {}
        [id] => config["eos_token_id"] = id.into(),
        _ => config["eos_token_id"] = json!(ids.eos),
    }

    if let Some(ids) = metadata.get("tokenizer.ggml.suppress_tokens").and_then(Value::as_array) {
        config["suppress_tokens"] = ids.iter().filter_map(|id| id.as_integer::<u32>()).collect();
    }

    // llama.cpp is greedy at a temperature of zero, which transformers refuses.
    let temperature = metadata.get("general.sampling.temp").and_then(Value::as_f64);
    let is_greedy = temperature.is_some_and(|temperature| temperature <= 0.0);
    let mut lost = Vec::new();
    for (key, value) in metadata {
        let Some(name) = key.strip_prefix("general.sampling.") else { continue };
        let setting = SAMPLING.iter().find(|(known, _)| *known == name);
        match (setting, json_number(value)) {
            (Some(&(_, "repetition_penalty")), Some(number)) => {
                config["repetition_penalty"] = number
            }
            (Some(_), Some(_)) if is_greedy => {}
            (Some(&(_, setting)), Some(number)) => {
                config[setting] = number;
                config["do_sample"] = true.into();
            }
            _ => lost.push(name),
        }
    }
    if !lost.is_empty() {
        let names = text::list(lost);
        let cause = format!("generation_config.json cannot hold these sampling defaults: {names}");
        notices.push(Notice::note(cause).with_code("sampling-left-out"));
    }
    config
}

/// A setting as it was typed: 0.6, and not the 0.6000000238 that is nearest in f32.
fn json_number(value: &Value) -> Option<Json> {
    if let Some(integer) = value.as_integer::<i64>() {
        // Only `top_k` is whole. Below zero it is off, which transformers spells 0.
        return Some(integer.max(0).into());
    }
    let shortest: f64 = (value.as_f64()? as f32).to_string().parse().ok()?;
    serde_json::Number::from_f64(shortest).map(Json::Number)
}

fn clip_merges(call: &Call<'_>) -> Result<Built> {
    let Some(file) = call.input.file.as_deref() else {
        return Err(Error::invalid("the merges should be a file"));
    };
    Ok(from_vocab(Vocab::read_clip_merges(file, call.limits)?))
}

fn add_special_tokens(call: &Call<'_>) -> Result<Built> {
    let tokens = texts(call, "tokens");
    let tokens: Vec<&str> = tokens.iter().map(String::as_str).collect();
    let pad = call.args.get("pad").and_then(Value::as_str);
    let extended = tensorferry_vocab::add_special_tokens(folder(call)?, &tokens, pad, call.limits)?;
    let mut built = Built::default();
    built.values.insert("size", extended.size as u64);
    built.values.insert("ids", numbers(&extended.ids));
    built.files = extended.files;
    Ok(built)
}

fn folder<'a>(call: &'a Call<'_>) -> Result<&'a dyn Folder> {
    call.input.folder.as_deref().ok_or_else(|| {
        Error::invalid("the tokenizer is read from the model's folder, and there is none")
    })
}

fn options(call: &Call<'_>) -> Result<Options> {
    let mut options = Options::default();
    if let Some(kind) = call.args.get("kind").and_then(Value::as_str) {
        options.kind = Some(kind.parse()?);
    }
    options.size = call.args.get("size").and_then(Value::as_integer);
    options.pre = call.args.get("pre").and_then(Value::as_str).map(str::to_owned);
    options.find = texts(call, "find");
    options.limits = call.limits.clone();
    Ok(options)
}

/// An argument that is a list of texts, or one text.
fn texts(call: &Call<'_>, key: &str) -> Vec<String> {
    match call.args.get(key) {
        Some(Value::Array(items)) => items.iter().map(|item| item.to_string()).collect(),
        Some(one) => vec![one.to_string()],
        None => Vec::new(),
    }
}

fn numbers(ids: &[usize]) -> Vec<u64> {
    ids.iter().map(|&id| id as u64).collect()
}

fn from_vocab(vocab: Vocab) -> Built {
    let mut built = Built::default();
    built.values.insert("size", vocab.len() as u64);
    built.notices = vocab.notices().to_vec();
    built.metadata = vocab.into_metadata();
    built
}
