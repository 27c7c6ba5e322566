//! Editing the output's metadata.

use std::str::FromStr;

use serde_json::Value as Json;
use tensorferry_store::{
    Error, FileSource, Limits, Metadata, Model, Notice, Result, Source, Value,
};

use crate::Request;

/// What a runtime makes of the type of a metadata key that is new.
#[derive(Clone, Copy, Debug)]
pub enum KeyTypes {
    /// All its metadata is text.
    Text,
    /// The function gives the type that it wants for a key, if it knows the key.
    Typed(fn(&str) -> Option<&'static str>),
}

impl Request {
    /// Makes the user's changes to the model's metadata.
    pub fn edit_metadata(&self, model: &mut Model, types: KeyTypes) -> Result<()> {
        for edit in &self.metadata {
            edit.apply(model.tensors.metadata_mut(), types, &mut model.notices)?;
        }
        Ok(())
    }
}

/// A change to the output's metadata.
///
/// It parses from `KEY[:TYPE]=VALUE`. The types are `u8` to `i64`, `f32`, `f64`, `bool`, `string`, and arrays
/// such as `[u32]`, whose value is JSON. Without one, a key keeps its type, and a new key of llama.cpp's
/// gets the type that llama.cpp wants. `@FILE` as the value reads a file,
/// and `@@` is a literal `@`.
#[derive(Clone, Debug)]
pub struct MetadataEdit {
    key: String,
    change: Change,
}

#[derive(Clone, Debug)]
enum Change {
    Set(Value),
    /// Its type depends on what is there.
    SetFromText(String),
    Remove,
}

impl MetadataEdit {
    /// Sets a key.
    pub fn set(key: impl Into<String>, value: impl Into<Value>) -> Self {
        Self { key: key.into(), change: Change::Set(value.into()) }
    }

    /// Removes a key, or with a `*` at the end, all that begin so.
    pub fn remove(key: impl Into<String>) -> Self {
        Self { key: key.into(), change: Change::Remove }
    }

    /// Whether it removes keys.
    pub fn removes(&self) -> bool {
        matches!(self.change, Change::Remove)
    }

    fn apply(
        &self,
        metadata: &mut Metadata,
        types: KeyTypes,
        notices: &mut Vec<Notice>,
    ) -> Result<()> {
        let key = &self.key;
        let value = match &self.change {
            Change::Set(value) => value.clone(),
            Change::SetFromText(text) => match metadata.get(key) {
                Some(old) => parse(key, old.type_name(), text)?,
                None if let KeyTypes::Typed(type_of) = types => {
                    parse_new(key, type_of(key), text, notices)?
                }
                None => text.as_str().into(),
            },
            Change::Remove => {
                remove(key, metadata, notices);
                return Ok(());
            }
        };
        metadata.insert(key, value);
        Ok(())
    }
}

fn remove(pattern: &str, metadata: &mut Metadata, notices: &mut Vec<Notice>) {
    let matches = |key: &str| match pattern.strip_suffix('*') {
        Some(start) => key.starts_with(start),
        None => key == pattern,
    };
    let kept = metadata.iter().filter(|(key, _)| !matches(key));
    let kept: Metadata = kept.map(|(key, value)| (key, value.clone())).collect();
    if kept.len() == metadata.len() {
        let message = format!("there is no metadata key `{pattern}` to drop");
        notices.push(Notice::warning(message).with_code("no-such-key"));
    }
    *metadata = kept;
}

impl FromStr for MetadataEdit {
    type Err = Error;

    fn from_str(edit: &str) -> Result<Self> {
        let (left, text) = edit
            .split_once('=')
            .filter(|(left, _)| !left.is_empty())
            .ok_or_else(|| Error::invalid("expected KEY[:TYPE]=VALUE"))?;
        let text = match text.strip_prefix('@') {
            Some(path) if !path.starts_with('@') => {
                <dyn Source>::read_text(&FileSource::open(path)?, &Limits::default())?
            }
            unescaped => unescaped.unwrap_or(text).to_owned(),
        };
        Ok(match left.rsplit_once(':') {
            Some((key, kind)) => Self::set(key, parse(key, kind, &text)?),
            None => Self { key: left.to_owned(), change: Change::SetFromText(text) },
        })
    }
}

fn parse(key: &str, kind: &str, text: &str) -> Result<Value> {
    fn typed<T: FromStr>(items: &[String], array: bool) -> Option<Value>
    where
        Value: From<T> + From<Vec<T>>,
    {
        let mut parsed = items.iter().map(|item| item.parse().ok()).collect::<Option<Vec<T>>>()?;
        if array { Some(parsed.into()) } else { parsed.pop().map(Value::from) }
    }

    let wrong = || {
        let shown: String = text.chars().take(60).collect();
        Error::invalid(format!("`{shown}` is not a {kind}, for the metadata key `{key}`"))
            .with_help(format!("choose the type with `{key}:TYPE=VALUE`"))
    };
    let (item, array) = kind
        .strip_prefix('[')
        .and_then(|kind| kind.strip_suffix(']'))
        .map_or((kind, false), |item| (item, true));
    let items: Vec<String> = match (array, item) {
        (true, _) => {
            let listed: Vec<Json> = serde_json::from_str(text).map_err(|_| wrong())?;
            listed
                .iter()
                .map(|json| json.as_str().map_or_else(|| json.to_string(), str::to_owned))
                .collect()
        }
        (false, "string" | "str") => vec![text.to_owned()],
        _ => vec![text.trim().to_ascii_lowercase()],
    };
    let value = match item {
        "u8" => typed::<u8>(&items, array),
        "i8" => typed::<i8>(&items, array),
        "u16" => typed::<u16>(&items, array),
        "i16" => typed::<i16>(&items, array),
        "u32" => typed::<u32>(&items, array),
        "i32" => typed::<i32>(&items, array),
        "u64" => typed::<u64>(&items, array),
        "i64" => typed::<i64>(&items, array),
        "f32" => typed::<f32>(&items, array),
        "f64" => typed::<f64>(&items, array),
        "bool" => typed::<bool>(&items, array),
        "string" | "str" => typed::<String>(&items, array),
        _ => {
            return Err(Error::invalid(format!("`{kind}` is not a metadata type"))
                .with_help("choose from u8, i8, u16, i16, u32, i32, u64, i64, f32, f64, bool, string, or an array such as [u32]"));
        }
    };
    let infinite = |value: &Value| value.as_f64().is_some_and(f64::is_infinite);
    let overflows = |value: &Value| {
        !text.to_lowercase().contains("inf")
            && (infinite(value)
                || value.as_array().is_some_and(|items| items.iter().any(|item| infinite(&item))))
    };
    value.filter(|value| !overflows(value)).ok_or_else(wrong)
}

/// The value of a key that is new to a format with types.
fn parse_new(
    key: &str,
    wanted: Option<&str>,
    text: &str,
    notices: &mut Vec<Notice>,
) -> Result<Value> {
    match wanted {
        Some("[string]") if !text.trim_start().starts_with('[') => {
            return Ok(text
                .split(',')
                .map(|word| word.trim().to_owned())
                .collect::<Vec<_>>()
                .into());
        }
        Some(kind) => match parse(key, kind, text) {
            // The patterns are wide, and may catch a key of the user's own.
            Err(_) if !key.starts_with("general.sampling.") => {}
            parsed => return parsed,
        },
        None => {}
    }
    // As numbers, `nan` and `inf` are less likely than as words.
    if !text.contains(|c: char| c.is_ascii_digit()) && text != "true" && text != "false" {
        return Ok(text.into());
    }
    for kind in ["bool", "u32", "i32", "u64", "f32"] {
        if let Ok(value) = parse(key, kind, text) {
            let message =
                format!("the new key `{key}` is a {kind}; `{key}:TYPE=…` chooses another type");
            notices.push(Notice::note(message).with_code("metadata-type-guessed"));
            return Ok(value);
        }
    }
    Ok(text.into())
}
