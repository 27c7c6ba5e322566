//! Differences in metadata, configs and vocabularies.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::Value as Json;
use tensorferry_store::text::list;
use tensorferry_vocab::{Options, Vocab};

use crate::{Metadata, Model, Notice, TensorStore, Value};

const TOKENS: &str = "tokenizer.ggml.tokens";
/// Every value repeats its path, so a long one could fill the memory.
const LONGEST_PATH: usize = 200;

/// A key whose value is not the same on both sides. The values are for people: long ones are cut short.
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

/// A warning of the settings that both folders' configs have, with other values. One config has many
/// spellings, so these are shown and do not count as a difference.
pub(super) fn configs(a: &Model, b: &Model) -> Option<Notice> {
    const INCIDENTAL: [&str; 4] = ["transformers_version", "_name_or_path", "torch_dtype", "dtype"];
    let (a, b) = (settings(a), settings(b));
    let differing = a.iter().filter_map(|(path, x)| {
        let y = b
            .get(path)
            .filter(|_| !INCIDENTAL.iter().any(|key| path.rsplit('.').next() == Some(key)))?;
        // GGUF holds a config's numbers as f32.
        let same = x == y || x.as_f64().zip(y.as_f64()).is_some_and(|(x, y)| x as f32 == y as f32);
        let shown = |json: &Json| excerpt(&json.to_string().into(), 0);
        (!same).then(|| format!("{path} ({} against {})", shown(x), shown(y)))
    });
    let differing = list(differing);
    (!differing.is_empty()).then(|| Notice::warning(format!("the configs differ in {differing}")))
}

/// The values in a folder's config, by their dotted paths.
pub(super) fn settings(model: &Model) -> IndexMap<String, Json> {
    fn flatten(path: String, json: Json, flat: &mut IndexMap<String, Json>) {
        match json {
            _ if path.len() > LONGEST_PATH => {}
            Json::Object(entries) => entries.into_iter().for_each(|(key, value)| {
                flatten(if path.is_empty() { key } else { format!("{path}.{key}") }, value, flat)
            }),
            _ => drop(flat.insert(path, json)),
        }
    }
    let mut flat = IndexMap::new();
    model
        .config()
        .ok()
        .flatten()
        .into_iter()
        .for_each(|config| flatten(String::new(), config, &mut flat));
    flat
}

/// Compares the tokens, merges, special tokens and chat template where one side has them in a folder's files.
pub(super) fn vocabularies(a: &Model, b: &Model, notices: &mut Vec<Notice>) -> Vec<KeyDiff> {
    let sized =
        [a, b].into_iter().find_map(|model| Some(model.metadata().get(TOKENS)?.as_array()?.len()));
    let has_files = |model: &Model| {
        let names = model.own_folder().and_then(|folder| folder.list("").ok()).unwrap_or_default();
        names.iter().any(|name| {
            ["tokenizer.json", "tokenizer.model", "spiece.model", "vocab.txt", "vocab.json"]
                .contains(&name.as_str())
        })
    };
    let in_metadata = |model: &Model| model.metadata().get(TOKENS).is_some();
    if in_metadata(a) && in_metadata(b)
        || ![a, b].into_iter().all(|model| in_metadata(model) || has_files(model))
    {
        return Vec::new();
    }
    let mut read = |model: &Model| {
        let Some(folder) = model.folder.as_deref().filter(|_| !in_metadata(model)) else {
            return Some(model.metadata().clone());
        };
        let mut options = Options::default();
        // The pre-tokenizer is not compared, so any name will do.
        (options.size, options.pre, options.limits) =
            (sized, Some("default".to_owned()), model.limits().clone());
        let vocab = Vocab::read(folder, &options).or_else(|_| {
            options.size = None;
            Vocab::read(folder, &options)
        });
        let failed = |error: &crate::Error| {
            notices.push(Notice::note(format!(
                "the vocabularies are not compared: {}",
                error.message()
            )))
        };
        vocab.inspect_err(failed).ok().map(Vocab::into_metadata)
    };
    let (Some(a), Some(b)) = (read(a), read(b)) else { return Vec::new() };
    let compared = |key: &str| {
        key == TOKENS
            || key.starts_with("tokenizer.") && key.ends_with("_token_id")
            || key.ends_with(".merges")
            || key.ends_with(".chat_template")
    };
    // Merges that only one side has are another way of storing the same tokenizer.
    let counts =
        |key: &KeyDiff| !key.key.ends_with(".merges") || key.a.is_some() && key.b.is_some();
    metadata(&a, &b).into_iter().filter(|key| compared(&key.key) && counts(key)).collect()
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
        let differs = |&index: &usize| {
            a.get(index).zip(b.get(index)).is_none_or(|(a, b)| describe_both(&a, &b).is_some())
        };
        let mut differing = (0..a.len().max(b.len())).filter(differs);
        let (first, count) = (differing.next()?, differing.count() + 1);
        let item = |items: &tensorferry_store::Array| {
            let at = items.get(first).map_or("nothing".to_owned(), |item| excerpt(&item, 0));
            format!("{} items, {count} differing; at {first}: {at}", items.len())
        };
        return Some((item(a), item(b)));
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

fn excerpt(value: &Value, start: usize) -> String {
    const LONGEST: usize = 60;
    let text = value.to_string();
    let (before, after) = (
        if start > 0 { "…" } else { "" },
        if text.chars().count() > start + LONGEST { "…" } else { "" },
    );
    format!("{before}{}{after}", text.chars().skip(start).take(LONGEST).collect::<String>())
}
