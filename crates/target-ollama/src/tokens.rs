//! A GGUF's special tokens, by their texts.

use std::collections::BTreeMap;

use tensorferry_store::{Array, Metadata, Model, Value};

/// The names that templates have for special tokens, and GGUF's.
const ROLES: [(&str, &str); 6] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("sep_token", "seperator"),
    ("pad_token", "padding"),
    ("mask_token", "mask"),
];

/// GGUF's type for a token that is left out of decoded text.
const CONTROL: i32 = 3;
/// Its type for any other token that was added to the vocabulary.
const USER_DEFINED: i32 = 4;

/// The vocabulary in a GGUF's metadata.
pub(crate) struct Tokens<'a> {
    metadata: &'a Metadata,
    texts: &'a [String],
}

/// A token that is matched whole, before a text is split.
#[derive(Clone, Copy)]
pub(crate) struct Special<'a> {
    pub(crate) id: usize,
    pub(crate) text: &'a str,
    /// Whether it is left out of decoded text.
    pub(crate) is_control: bool,
}

impl<'a> Tokens<'a> {
    /// The vocabulary, if there is one.
    pub(crate) fn of(metadata: &'a Metadata) -> Option<Self> {
        match metadata.get("tokenizer.ggml.tokens")?.as_array()? {
            Array::String(texts) => Some(Self { metadata, texts }),
            _ => None,
        }
    }

    /// The text of the token with a role, such as `bos`.
    pub(crate) fn with_role(&self, role: &str) -> Option<&'a str> {
        self.text(self.metadata.get(&format!("tokenizer.ggml.{role}_token_id"))?)
    }

    /// The texts of the tokens at which the metadata says that generation stops.
    pub(crate) fn stops(&self) -> Vec<&'a str> {
        let roles = ["eos", "eot", "eom"].into_iter();
        let mut stops: Vec<&str> = roles.filter_map(|role| self.with_role(role)).collect();
        if let Some(ids) =
            self.metadata.get("tokenizer.ggml.eos_token_ids").and_then(Value::as_array)
        {
            stops.extend(ids.iter().filter_map(|id| self.text(&id)));
        }
        stops
    }

    /// The first special token in `text`.
    pub(crate) fn first_special_in(&self, text: &str) -> Option<Special<'a>> {
        let types = self.metadata.get("tokenizer.ggml.token_type")?.as_array()?;
        let mut found = Vec::new();
        for (id, (token, kind)) in self.texts.iter().zip(types.iter()).enumerate() {
            // Gemma's vocabulary has runs of newlines as added tokens.
            if let Some(kind @ (CONTROL | USER_DEFINED)) = kind.as_integer()
                && !token.trim().is_empty()
                && let Some(place) = text.find(token.as_str())
            {
                found.push((place, Special { id, text: token, is_control: kind == CONTROL }));
            }
        }
        found.sort_by_key(|(place, token)| (*place, std::cmp::Reverse(token.text.len())));
        found.first().map(|(_, token)| *token)
    }

    /// The special tokens as transformers hands them to a template. `None` is one that is not set.
    ///
    /// The tokenizer in `source` has the last word: a GGUF also takes tokens from `config.json`, and
    /// has no keys for a model's own roles.
    pub(crate) fn variables(&self, source: Option<&Model>) -> BTreeMap<String, Option<String>> {
        let mut variables = BTreeMap::new();
        for (name, role) in ROLES {
            variables.insert(name.to_owned(), self.with_role(role).map(str::to_owned));
        }
        let Some(source) = source.filter(|source| source.files.is_own_folder()) else {
            return variables;
        };
        for file in ["tokenizer_config.json", "special_tokens_map.json"] {
            // A damaged file was refused when the vocabulary was read, if it mattered.
            let Ok(Some(settings)) = source.json(file) else { continue };
            let sections = [&settings, &settings["extra_special_tokens"]];
            for (name, value) in sections.into_iter().filter_map(|it| it.as_object()).flatten() {
                let text = value.as_str().or(value["content"].as_str());
                if name.ends_with("_token") && (text.is_some() || value.is_null()) {
                    variables.insert(name.clone(), text.map(str::to_owned));
                }
            }
        }
        variables
    }

    fn text(&self, id: &Value) -> Option<&'a str> {
        self.texts.get(id.as_integer::<usize>()?).map(String::as_str)
    }
}
