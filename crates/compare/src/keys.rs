//! Differences in metadata, configs and vocabularies.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::Value as Json;
use tensorferry_store::text::list;
use tensorferry_vocab::{Options, Vocab};

use tensorferry_store::{Array, Folder, Metadata, Model, Notice, Result, TensorStore, Value};

pub(super) const TOKENS: &str = "tokenizer.ggml.tokens";
/// Every value repeats its path, so a long one could fill the memory.
const LONGEST_PATH: usize = 200;

/// A key whose value is not the same on both sides. The values are for people: long ones are cut
/// short.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KeyDiff {
    /// The key.
    pub key: String,
    /// Its value in A, if A has it.
    pub a: Option<String>,
    /// Its value in B, if B has it.
    pub b: Option<String>,
}

pub(super) fn metadata(a: &Metadata, b: &Metadata) -> Vec<KeyDiff> {
    let keys = a.iter().chain(b.iter().filter(|(key, _)| a.get(key).is_none())).map(|(key, _)| key);
    // `format` only tells transformers that a safetensors file is for torch.
    keys.filter(|key| *key != "format")
        .filter_map(|key| compare(key, a.get(key), b.get(key)))
        .collect()
}

/// A warning of the settings that both folders' configs have, with other values. One config has
/// many spellings, so these are shown and do not count as a difference.
pub(super) fn configs(a: &Model, b: &Model) -> Option<Notice> {
    const INCIDENTAL: [&str; 4] = ["transformers_version", "_name_or_path", "torch_dtype", "dtype"];
    let (in_b, mut differing) = (settings(b), Vec::new());
    for (path, x) in settings(a) {
        let Some(y) = in_b.get(&path) else { continue };
        let is_incidental = path.rsplit('.').next().is_some_and(|key| INCIDENTAL.contains(&key));
        let same = match (x.as_f64(), y.as_f64()) {
            // GGUF holds a config's numbers as f32.
            (Some(x), Some(y)) => x as f32 == y as f32,
            _ => x == *y,
        };
        if !same && !is_incidental {
            let [x, y] = [&x, y].map(|json| excerpt(&json.to_string().into(), 0));
            differing.push(format!("{path} ({x} against {y})"));
        }
    }
    if differing.is_empty() {
        return None;
    }
    let message = format!("the configs differ in {}", list(differing));
    Some(Notice::warning(message).with_code("configs-differ"))
}

/// The values that two configs have at `path`.
pub(super) fn of_json(path: &str, a: Option<&Json>, b: Option<&Json>) -> KeyDiff {
    let [a, b] = [a, b].map(|json| Some(excerpt(&json?.to_string().into(), 0)));
    KeyDiff { key: path.to_owned(), a, b }
}

/// The values in a folder's config, by their dotted paths.
pub(super) fn settings(model: &Model) -> IndexMap<String, Json> {
    let mut flat = IndexMap::new();
    if let Ok(Some(config)) = model.own_config() {
        flatten(String::new(), config.clone(), &mut flat);
    }
    flat
}

fn flatten(path: String, json: Json, flat: &mut IndexMap<String, Json>) {
    if path.len() > LONGEST_PATH {
        return;
    }
    let Json::Object(entries) = json else {
        flat.insert(path, json);
        return;
    };
    for (key, value) in entries {
        flatten(if path.is_empty() { key } else { format!("{path}.{key}") }, value, flat);
    }
}

/// Compares the tokens, merges, special tokens and chat template, where a side has them in a
/// folder's files. If both have them in their metadata, they have been compared with the rest.
pub(super) fn vocabularies(a: &Model, b: &Model, notices: &mut Vec<Notice>) -> Vec<KeyDiff> {
    let has_vocabulary = |model| token_count(model).is_some() || has_tokenizer_files(model);
    let both_in_metadata = token_count(a).is_some() && token_count(b).is_some();
    if both_in_metadata || !has_vocabulary(a) || !has_vocabulary(b) {
        return Vec::new();
    }
    let size = token_count(a).or(token_count(b));
    let (a, b) = match (vocabulary(a, size), vocabulary(b, size)) {
        (Ok(a), Ok(b)) => (a, b),
        (Err(error), _) | (_, Err(error)) => {
            let message = format!("the vocabularies are not compared: {}", error.message());
            notices.push(Notice::note(message).with_code("vocabularies-not-compared"));
            return Vec::new();
        }
    };
    let counts = |KeyDiff { key, a, b }: &KeyDiff| {
        // Merges that only one side has are another way of storing the same tokenizer.
        (key.ends_with(".merges") && a.is_some() && b.is_some())
            || key == TOKENS
            || (key.starts_with("tokenizer.") && key.ends_with("_token_id"))
            || key.ends_with(".chat_template")
    };
    metadata(&a, &b).into_iter().filter(counts).collect()
}

fn token_count(model: &Model) -> Option<usize> {
    Some(model.metadata().get(TOKENS)?.as_array()?.len())
}

pub(super) fn has_tokenizer_files(model: &Model) -> bool {
    const FILES: [&str; 5] =
        ["tokenizer.json", "tokenizer.model", "spiece.model", "vocab.txt", "vocab.json"];
    model.files.own().list("").unwrap_or_default().iter().any(|name| FILES.contains(&name.as_str()))
}

/// The vocabulary as GGUF metadata, padded to `size` if it fits.
fn vocabulary(model: &Model, size: Option<usize>) -> Result<Metadata> {
    if !model.files.is_own_folder() || token_count(model).is_some() {
        return Ok(model.metadata().clone());
    }
    let folder = &model.files;
    let mut options = Options::default();
    options.size = size;
    options.limits = model.limits.clone();
    // The pre-tokenizer is not compared, so any name will do.
    options.pre = Some("default".to_owned());
    if let Ok(padded) = Vocab::read(folder, &options) {
        return Ok(padded.into_metadata());
    }
    options.size = None;
    Ok(Vocab::read(folder, &options)?.into_metadata())
}

fn compare(key: &str, a: Option<&Value>, b: Option<&Value>) -> Option<KeyDiff> {
    let (a, b) = match (a, b) {
        (Some(a), Some(b)) => {
            let (a, b) = describe_both(a, b)?;
            (Some(a), Some(b))
        }
        _ => (a.map(|value| excerpt(value, 0)), b.map(|value| excerpt(value, 0))),
    };
    Some(KeyDiff { key: key.to_owned(), a, b })
}

/// Each value around the place where they first differ; `None` if they do not.
fn describe_both(a: &Value, b: &Value) -> Option<(String, String)> {
    if let (Some(a), Some(b)) = (a.as_array(), b.as_array()) {
        return describe_arrays(a, b);
    }
    let (x, y) = (a.to_string(), b.to_string());
    // A format without types holds a number as text.
    if x == y && (a.type_name() == b.type_name() || a.as_str().or(b.as_str()).is_some()) {
        return None;
    }
    if x == y {
        return Some((format!("{x} ({})", a.type_name()), format!("{y} ({})", b.type_name())));
    }
    let start = x.chars().zip(y.chars()).take_while(|(x, y)| x == y).count().saturating_sub(20);
    Some((excerpt(a, start), excerpt(b, start)))
}

fn describe_arrays(a: &Array, b: &Array) -> Option<(String, String)> {
    let differs = |&index: &usize| match (a.get(index), b.get(index)) {
        (Some(a), Some(b)) => describe_both(&a, &b).is_some(),
        _ => true,
    };
    let mut differing = (0..a.len().max(b.len())).filter(differs);
    let (first, count) = (differing.next()?, differing.count() + 1);
    let describe = |items: &Array| {
        let item = match items.get(first) {
            Some(item) => excerpt(&item, 0),
            None => "nothing".to_owned(),
        };
        format!("{} items, {count} differing; at {first}: {item}", items.len())
    };
    Some((describe(a), describe(b)))
}

fn excerpt(value: &Value, start: usize) -> String {
    const LONGEST: usize = 60;
    let text = value.to_string();
    let before = if start > 0 { "…" } else { "" };
    let after = if text.chars().count() > start + LONGEST { "…" } else { "" };
    format!("{before}{}{after}", text.chars().skip(start).take(LONGEST).collect::<String>())
}
