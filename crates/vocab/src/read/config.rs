//! The small JSON files around a tokenizer, and which of them wins.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::tokenizer_json::Added;
use crate::store::{Folder, Limits, json};
use crate::{Error, Result, keys};

pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
pub(crate) const ADDED_TOKENS: &str = "added_tokens.json";

/// The list of further special tokens, as transformers 4 and 5 call it.
pub(crate) const FURTHER_SPECIAL: [&str; 2] = ["additional_special_tokens", "extra_special_tokens"];

/// Each `Value` is an object, which is empty if the file is absent.
#[derive(Debug)]
pub(crate) struct Configs {
    pub(crate) tokenizer: Value,
    pub(crate) special_tokens: Value,
    pub(crate) added_tokens: BTreeMap<String, usize>,
    /// The tokenizer config's `added_tokens_decoder`.
    pub(crate) decoder: Vec<Added>,
    model: Value,
    generation: Value,
}

/// The object in a JSON file, which is empty if there is no such file.
pub(crate) fn read_object(folder: &dyn Folder, name: &str, limits: &Limits) -> Result<Value> {
    let Some(source) = folder.open(name)? else { return Ok(Map::new().into()) };
    let tree = json::read_tree(&*source, limits)?;
    if !tree.is_object() {
        return Err(Error::malformed("it is not a JSON object").in_file(source.name()));
    }
    Ok(tree)
}

impl Configs {
    pub(crate) fn read(folder: &dyn Folder, limits: &Limits) -> Result<Self> {
        let tokenizer = read_object(folder, TOKENIZER_CONFIG, limits)?;
        let mut decoder = Vec::new();
        for (id, entry) in tokenizer["added_tokens_decoder"].as_object().into_iter().flatten() {
            let Some(token) = decoder_entry(id, entry) else {
                let cause = format!("`{id}` in `added_tokens_decoder` is not an id with a token");
                let file = format!("{}/{TOKENIZER_CONFIG}", folder.name());
                return Err(Error::malformed(cause).in_file(file));
            };
            decoder.push(token);
        }
        let added_tokens = match folder.open(ADDED_TOKENS)? {
            Some(source) => json::read(&*source, limits)?,
            None => BTreeMap::new(),
        };
        Ok(Self {
            tokenizer,
            special_tokens: read_object(folder, SPECIAL_TOKENS_MAP, limits)?,
            added_tokens,
            decoder,
            model: read_object(folder, "config.json", limits)?,
            generation: read_object(folder, "generation_config.json", limits)?,
        })
    }

    pub(crate) fn flag(&self, name: &str) -> Option<bool> {
        self.tokenizer[name].as_bool()
    }

    pub(crate) fn tokenizer_class(&self) -> Option<&str> {
        self.tokenizer["tokenizer_class"].as_str().or(self.model["tokenizer_class"].as_str())
    }

    pub(crate) fn model_type(&self) -> &str {
        self.model["model_type"].as_str().unwrap_or_default()
    }

    /// The tokenizer's class, else the model's type, as lower-case letters and digits. It decides
    /// what the files leave unsaid.
    pub(crate) fn class(&self) -> String {
        simplify(self.tokenizer_class().unwrap_or(self.model_type()))
    }

    /// Whether the [`class`](Self::class) begins with one of `prefixes`.
    pub(crate) fn class_is(&self, prefixes: &[&str]) -> bool {
        let class = self.class();
        prefixes.iter().any(|prefix| class.starts_with(prefix))
    }

    /// The same for the model's type alone.
    pub(crate) fn type_is(&self, prefixes: &[&str]) -> bool {
        let model_type = simplify(self.model_type());
        prefixes.iter().any(|prefix| model_type.starts_with(prefix))
    }

    /// Whether no class is named but the one that takes any `tokenizer.json` as it is.
    pub(crate) fn is_generic(&self) -> bool {
        self.tokenizer_class().is_none() || self.class_is(&["pretrained", "tokenizersbackend"])
    }

    /// The token that has a role, such as `bos_token`.
    pub(crate) fn named(&self, role: &str) -> Option<&str> {
        let mut files = [&self.tokenizer, &self.special_tokens];
        // Like transformers, trust the older file first unless the config is in the newer style.
        if self.tokenizer.get("added_tokens_decoder").is_none() {
            files.reverse();
        }
        files.into_iter().find_map(|file| content(&file[role]))
    }

    /// The special tokens that have no role.
    pub(crate) fn further_special(&self) -> impl Iterator<Item = &str> {
        let lists = [&self.tokenizer, &self.special_tokens]
            .map(|file| FURTHER_SPECIAL.map(|key| &file[key]));
        lists.into_iter().flatten().filter_map(Value::as_array).flatten().filter_map(content)
    }

    /// Every token that the configs call special.
    pub(crate) fn all_special(&self) -> Vec<&str> {
        let roles = keys::ROLES.iter().map(|role| role.0).chain(["cls_token"]);
        roles.filter_map(|role| self.named(role)).chain(self.further_special()).collect()
    }

    /// The ids that the model's own configs give a role. `eos_token` can have several.
    pub(crate) fn ids(&self, role: &str) -> Vec<usize> {
        ids_in([&self.model, &self.model["text_config"], &self.generation], &format!("{role}_id"))
    }

    /// The ids of the EOS tokens, in the order in which generation has them.
    pub(crate) fn stop_ids(&self) -> Vec<usize> {
        ids_in([&self.generation, &self.model, &self.model["text_config"]], "eos_token_id")
    }
}

fn simplify(name: &str) -> String {
    name.to_lowercase().replace(['-', '_'], "")
}

fn ids_in(files: [&Value; 3], key: &str) -> Vec<usize> {
    let mut ids = Vec::new();
    for file in files {
        match &file[key] {
            Value::Array(list) => ids.extend(list.iter().filter_map(token_id)),
            one => ids.extend(token_id(one)),
        }
    }
    ids
}

pub(crate) fn token_id(id: &Value) -> Option<usize> {
    usize::try_from(id.as_u64()?).ok()
}

/// The text of a token that is written as a string or as an object.
pub(crate) fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str()).filter(|text| !text.is_empty())
}

fn decoder_entry(id: &str, entry: &Value) -> Option<Added> {
    Some(Added {
        id: id.parse().ok()?,
        content: entry["content"].as_str().or(entry.as_str())?.to_owned(),
        special: entry["special"] == true,
        lstrip: entry["lstrip"] == true,
        rstrip: entry["rstrip"] == true,
    })
}
