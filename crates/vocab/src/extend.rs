//! Adding special tokens to a tokenizer's own files.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::export::{added_token, json_error, to_json};
use crate::read::base::{Base, TOKENIZER_JSON};
use crate::read::config::{
    self, ADDED_TOKENS, Configs, FURTHER_SPECIAL, SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG,
};
use crate::read::{added, chat, ranks, sentencepiece};
use crate::store::{Folder, Limits, Source, json};
use crate::{Error, Options, Result, tokens};

/// A tokenizer after [`add_special_tokens`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Extended {
    /// The name and content of each of its files, changed or not.
    pub files: Vec<(String, Vec<u8>)>,
    /// The new number of tokens.
    pub size: usize,
    /// The ids of the tokens that were asked for, and then the pad token's if that was added.
    pub ids: Vec<usize>,
}

/// Adds special tokens to the tokenizer in `folder`, as transformers' method of the same name does.
///
/// `tokens` get the next ids, in order, and then `pad` does, unless there is a pad token already. A
/// token that is there keeps its id.
pub fn add_special_tokens(
    folder: &dyn Folder,
    tokens: &[&str],
    pad: Option<&str>,
    limits: &Limits,
) -> Result<Extended> {
    let options = Options { limits: limits.clone(), ..Options::default() };
    let mut configs = Configs::read(folder, limits)?;
    let mut base = Base::read(folder, &configs, &options)?;
    let own = base.tokens.len();
    added::apply(&mut base, &configs, &options).map_err(|error| error.in_file(&base.file))?;

    let pad = pad.filter(|_| configs.named("pad_token").is_none());
    let wanted: Vec<&str> = tokens.iter().copied().chain(pad).collect();
    if wanted.contains(&"") {
        return Err(Error::invalid("a special token cannot be empty"));
    }
    let mut ids = tokens::find_all(&base.tokens, &wanted);
    let mut len = base.tokens.len();
    // transformers numbers added tokens in turn, so earlier ones that only a config names are
    // listed too.
    let named = tokens::find_all(&base.tokens, &configs.all_special())
        .into_values()
        .filter(|&id| id >= own);
    let mut entries: BTreeMap<usize, &str> =
        named.map(|id| (id, base.tokens[id].text.as_str())).collect();
    for &text in &wanted {
        let id = *ids.entry(text).or_insert(len);
        len = len.max(id + 1);
        entries.insert(id, text);
    }

    let mut files = unchanged_files(folder, limits)?;
    if let Some(source) = folder.open(TOKENIZER_JSON)? {
        files.push((TOKENIZER_JSON.to_owned(), extend_tokenizer_json(&*source, &entries, limits)?));
    }
    name_tokens(&mut configs, tokens, pad);
    if let Some(decoder) =
        configs.tokenizer.get_mut("added_tokens_decoder").and_then(Value::as_object_mut)
    {
        for (id, text) in &entries {
            mark_special(decoder.entry(id.to_string()).or_insert(Value::Null), text);
        }
    }
    configs.added_tokens.extend(entries.range(own..).map(|(&id, &text)| (text.to_owned(), id)));
    files.extend([
        file(TOKENIZER_CONFIG, &configs.tokenizer)?,
        file(SPECIAL_TOKENS_MAP, &configs.special_tokens)?,
        file(ADDED_TOKENS, &configs.added_tokens)?,
    ]);
    Ok(Extended { files, size: len, ids: wanted.iter().map(|text| ids[text]).collect() })
}

fn file(name: &str, content: &impl Serialize) -> Result<(String, Vec<u8>)> {
    Ok((name.to_owned(), to_json(content)?))
}

fn unchanged_files(folder: &dyn Folder, limits: &Limits) -> Result<Vec<(String, Vec<u8>)>> {
    let others = [
        sentencepiece::FAIRSEQ_MODEL,
        ranks::TEKKEN_JSON,
        "vocab.json",
        "merges.txt",
        "vocab.txt",
        chat::JINJA,
        chat::JSON,
    ];
    let mut names: Vec<String> =
        sentencepiece::MODELS.into_iter().chain(others).map(String::from).collect();
    names.extend(folder.list("")?.into_iter().filter(|name| ranks::is_tiktoken_name(name)));
    for name in folder.list(chat::NAMED_FOLDER)? {
        names.push(format!("{}/{name}", chat::NAMED_FOLDER));
    }
    let mut files = Vec::new();
    for name in names {
        if let Some(source) = folder.open(&name)? {
            files.push((name, source.read_vec(0, source.size(), limits)?));
        }
    }
    Ok(files)
}

/// Names the tokens in both configs, since which one transformers believes depends on their style.
fn name_tokens(configs: &mut Configs, tokens: &[&str], pad: Option<&str>) {
    let mut seen = HashSet::new();
    let further: Value = configs
        .further_special()
        .chain(tokens.iter().copied())
        .filter(|&t| seen.insert(t))
        .collect();
    let [old_key, new_key] = FURTHER_SPECIAL;
    let key = if configs.tokenizer[new_key].is_array() { new_key } else { old_key };
    for file in [&mut configs.tokenizer, &mut configs.special_tokens] {
        file[key] = further.clone();
        if let Some(pad) = pad {
            file["pad_token"] = pad.into();
        }
    }
}

/// Makes `entry` the special token `text`, keeping its other settings if it is that token already.
fn mark_special(entry: &mut Value, text: &str) {
    if entry.is_object() && config::content(entry) == Some(text) {
        entry["special"] = true.into();
    } else {
        *entry = added_token(text, true);
    }
}

/// Changes `added_tokens`; the rest of the file, which is large, stays text.
fn extend_tokenizer_json(
    source: &dyn Source,
    entries: &BTreeMap<usize, &str>,
    limits: &Limits,
) -> Result<Vec<u8>> {
    let mut parts: BTreeMap<String, Box<RawValue>> = json::read(source, limits)?;
    let listed: Vec<Value> = match parts.get("added_tokens") {
        Some(list) => json::parse(list.get())?,
        None => Vec::new(),
    };
    let mut by_id: BTreeMap<_, _> =
        listed.into_iter().map(|token| (token["id"].as_u64(), token)).collect();
    for (&id, text) in entries {
        let entry = by_id.entry(Some(id as u64)).or_default();
        mark_special(entry, text);
        entry["id"] = json!(id);
    }
    let list = to_raw_value(&Vec::from_iter(by_id.values())).map_err(json_error)?;
    parts.insert("added_tokens".to_owned(), list);
    to_json(&parts)
}
