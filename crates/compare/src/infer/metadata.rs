//! What an inferred recipe says besides its rules: B's metadata, its dtype and its tokenizer.

use tensorferry_quant::Mix;
use tensorferry_remap::{RecipeBuilder, Setting};

use crate::entry::Entry;
use crate::keys::{self, TOKENS};
use tensorferry_store::{DType, Metadata, Model, TensorStore, Value};

/// What `--dtype` would call the precision of a model that is mostly of `main`.
pub(super) fn dtype_name(main: DType, metadata: &Metadata) -> Option<&'static str> {
    if !main.is_quantised() {
        return if main.block_bytes() > 1 { Some(main.name()) } else { None };
    }
    let file_type = metadata.get("general.file_type").and_then(Value::as_integer);
    let stated = Mix::ALL.iter().copied().find(|mix| Some(mix.file_type()) == file_type);
    stated.or_else(|| main.name().parse().ok()).map(Mix::name)
}

/// Has the recipe write B's hyperparameters.
pub(super) fn add_hyperparameters(
    mut builder: RecipeBuilder,
    a: &Model,
    b: &Model,
) -> RecipeBuilder {
    for (key, value) in hyperparameters(a, b) {
        if let Some(setting) = setting(value) {
            builder = builder.metadata(key, value.type_name(), setting);
        }
    }
    builder
}

fn setting(value: &Value) -> Option<Setting> {
    match value {
        Value::Bool(flag) => Some((*flag).into()),
        // An expression's text has no escapes.
        Value::String(text) if text.contains('\'') => None,
        Value::String(text) => Some(format!("'{text}'").into()),
        // By way of its text, an f32 keeps its shortest spelling.
        Value::F32(_) | Value::F64(_) => value.to_string().parse::<f64>().ok().map(Setting::from),
        _ => value.as_integer::<i64>().map(Setting::from),
    }
}

/// The keys of B that A lacks and a fine-tune shares.
fn hyperparameters<'a>(a: &'a Model, b: &'a Model) -> impl Iterator<Item = (&'a str, &'a Value)> {
    b.metadata().iter().filter(move |(key, value)| {
        is_hyperparameter(key) && !key.contains("${") && a.metadata().get(key) != Some(value)
    })
}

/// A model's name, licence and tokenizer are its own.
fn is_hyperparameter(key: &str) -> bool {
    match key {
        "general.architecture" | "tokenizer.ggml.token_type_count" => true,
        "format" => false,
        _ if key.ends_with(".vocab_size") => false,
        _ => !["general.", "tokenizer.", "quantize."].iter().any(|start| key.starts_with(start)),
    }
}

/// The `builtins` that write a tokenizer, if B's metadata has one and A's has none. `embedding` is
/// the tensor of A that B's token embedding comes from.
pub(super) fn tokenizer(a: &Model, b: &Model, embedding: Option<&Entry<'_>>) -> Option<Setting> {
    let tokens = b.metadata().get(TOKENS)?.as_array()?.len();
    if a.metadata().get(TOKENS).is_some() {
        return None;
    }
    let size = match embedding {
        // A fine-tune may have grown its vocabulary, so the size is its own embedding's.
        Some(Entry { name, tensor })
            if tensor.shape().first() == Some(&tokens) && !name.text.contains('\'') =>
        {
            format!("shape('{}')[0]", name.text).into()
        }
        _ => tokens.into(),
    };
    let args = Setting::table([("size", size)]);
    let call = Setting::table([("call", "tokenizer".into()), ("args", args)]);
    Some(Setting::table([("tokenizer", call)]))
}

/// A check that warns of a config that the hyperparameters may not fit. Which setting a key came
/// from would be a guess, so it only notices when one with a key's value has changed.
pub(super) fn same_config(a: &Model, b: &Model) -> Option<Setting> {
    let written: Vec<f32> =
        hyperparameters(a, b).filter_map(|(_, value)| Some(value.as_f64()? as f32)).collect();
    let is_word = |word: &str| {
        word.starts_with(char::is_alphabetic)
            && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let (mut paths, mut values) = (Vec::new(), Vec::new());
    for (path, value) in keys::settings(a) {
        let Some(number) = value.as_f64() else { continue };
        let is_written = number > 0.0 && written.contains(&(number as f32));
        if is_written && path.split('.').all(is_word) && !path.ends_with("_token_id") {
            paths.push(format!("config.{path}"));
            values.push(value.to_string());
        }
    }
    if paths.is_empty() {
        return None;
    }
    let condition = format!("not config or [{}] == [{}]", paths.join(", "), values.join(", "));
    let warning = "the config differs from the one that this recipe was inferred with, so check \
                   its [metadata]";
    Some(Setting::table([("that", condition.into()), ("warning", warning.into())]))
}
