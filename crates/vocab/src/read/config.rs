//! The small JSON files around a tokenizer, and which of them wins.

use std::collections::BTreeMap;

use serde::Deserialize;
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

/// The content of a JSON file, or the default if there is no such file.
pub(crate) fn read_or_default<T>(folder: &dyn Folder, name: &str, limits: &Limits) -> Result<T>
where
    T: Default + for<'de> Deserialize<'de>,
{
    folder.open(name)?.map_or_else(|| Ok(T::default()), |source| json::read(&*source, limits))
}

impl Configs {
    pub(crate) fn read(folder: &dyn Folder, limits: &Limits) -> Result<Self> {
        let object = |name| read_or_default::<Map<_, _>>(folder, name, limits).map(Value::Object);
        let tokenizer = object(TOKENIZER_CONFIG)?;
        let entries = tokenizer["added_tokens_decoder"].as_object().into_iter().flatten();
        let decoder = entries.map(|(id, entry)| {
            decoder_entry(id, entry).ok_or_else(|| {
                Error::malformed(format!(
                    "`{id}` in `added_tokens_decoder` is not an id with a token"
                ))
                .in_file(format_args!("{}/{TOKENIZER_CONFIG}", folder.name()))
            })
        });
        Ok(Self {
            decoder: decoder.collect::<Result<_>>()?,
            tokenizer,
            special_tokens: object(SPECIAL_TOKENS_MAP)?,
            added_tokens: read_or_default(folder, ADDED_TOKENS, limits)?,
            model: object("config.json")?,
            generation: object("generation_config.json")?,
        })
    }

    pub(crate) fn flag(&self, name: &str) -> Option<bool> {
        self.tokenizer[name].as_bool()
    }

    /// The tokenizer's class in lower case, else the model's type. It decides what the files leave unsaid.
    pub(crate) fn class(&self) -> String {
        let class =
            self.tokenizer["tokenizer_class"].as_str().or(self.model["model_type"].as_str());
        class.unwrap_or_default().to_lowercase()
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
    pub(crate) fn ids(&self, role: &str) -> impl Iterator<Item = usize> {
        let key = format!("{role}_id");
        let values =
            [&self.model, &self.model["text_config"], &self.generation].map(|file| &file[&key]);
        let ids = values
            .into_iter()
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), |ids| ids));
        ids.filter_map(token_id)
    }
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
