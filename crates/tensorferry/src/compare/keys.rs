//! Differences in metadata and in vocabularies.

use serde::Serialize;
use tensorferry_vocab::{Options, Vocab};

use crate::{Metadata, Model, Notice, TensorStore, Value};

const TOKENS: &str = "tokenizer.ggml.tokens";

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
    keys.filter(|key| *key != "format").filter_map(|key| compare(key, a.get(key), b.get(key))).collect()
}

/// Compares the tokens, merges, special tokens and chat template where one side has them in a folder's files.
pub(super) fn vocabularies(a: &Model, b: &Model, notices: &mut Vec<Notice>) -> Vec<KeyDiff> {
    let sized = [a, b].into_iter().find_map(|model| Some(model.metadata().get(TOKENS)?.as_array()?.len()));
    let has_files = |model: &Model| {
        let names = model
            .folder
            .as_ref()
            .filter(|_| model.is_folder)
            .and_then(|folder| folder.list("").ok())
            .unwrap_or_default();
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
            notices.push(Notice::note(format!("the vocabularies are not compared: {}", error.message())))
        };
        vocab.inspect_err(failed).ok().map(Vocab::into_metadata)
    };
    let (Some(a), Some(b)) = (read(a), read(b)) else { return Vec::new() };
    let compared = |key: &str| {
        key == TOKENS
            || key.ends_with("_token_id")
            || key.ends_with(".merges")
            || key.ends_with(".chat_template")
    };
    // Merges that only one side has are another way of storing the same tokenizer.
    let counts = |key: &KeyDiff| !key.key.ends_with(".merges") || key.a.is_some() && key.b.is_some();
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
    let (before, after) =
        (if start > 0 { "…" } else { "" }, if text.chars().count() > start + LONGEST { "…" } else { "" });
    format!("{before}{}{after}", text.chars().skip(start).take(LONGEST).collect::<String>())
}
