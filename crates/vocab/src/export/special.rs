//! The special tokens of a GGUF, as llama.cpp finds them.
//!
//! It ignores an id that has no token, gives some roles a default by the algorithm, and stops at
//! tokens that no key names. None of this can fail, so a config gets its ids even from a file
//! whose tokenizer cannot be written.

use std::collections::HashSet;

use super::table;
use crate::store::{Array, Metadata, Value};
use crate::tokens::Type;
use crate::{Kind, keys, stops};

pub(super) const BERT_TOKENS: [(&str, &str); 5] = [
    (keys::BOS, "[CLS]"),
    (keys::SEPARATOR, "[SEP]"),
    (keys::UNKNOWN, "[UNK]"),
    (keys::PADDING, "[PAD]"),
    (keys::MASK, "[MASK]"),
];

/// The ids that a model's `config.json` and `generation_config.json` need. Each has a token.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConfigIds {
    /// `bos_token_id`.
    pub bos: Option<usize>,
    /// `eos_token_id`: every token at which generation stops.
    pub eos: Vec<usize>,
    /// `pad_token_id`.
    pub pad: Option<usize>,
}

pub(crate) struct Special {
    /// The keys of the roles that have a token, and its id.
    roles: Vec<(&'static str, usize)>,
    stops: Vec<usize>,
}

/// What there is to go by.
struct Evidence<'a> {
    metadata: &'a Metadata,
    len: usize,
    /// Empty if the tokens are not text.
    texts: &'a [String],
    /// Empty if the list is unsound.
    types: Vec<Type>,
}

impl Special {
    pub(crate) fn new(metadata: &Metadata) -> Self {
        let len = metadata.get(keys::TOKENS).and_then(Value::as_array).map_or(0, Array::len);
        let evidence = Evidence {
            metadata,
            len,
            texts: table::strings(metadata, keys::TOKENS).unwrap_or_default(),
            types: table::types(metadata, len).unwrap_or_default(),
        };
        let mut roles = Vec::new();
        for (_, key) in keys::ROLES {
            if let Some(id) = evidence.id(key) {
                roles.push((key, id));
            }
        }
        Self { roles, stops: evidence.stops() }
    }

    pub(super) fn id(&self, key: &str) -> Option<usize> {
        self.roles.iter().find(|(known, _)| *known == key).map(|&(_, id)| id)
    }

    pub(crate) fn into_config_ids(self) -> ConfigIds {
        ConfigIds { bos: self.id(keys::BOS), pad: self.id(keys::PADDING), eos: self.stops }
    }
}

impl Evidence<'_> {
    fn id(&self, key: &str) -> Option<usize> {
        let stated = self.metadata.get(key).and_then(Value::as_integer);
        stated.into_iter().chain(self.customary_id(key)).find(|&id| id < self.len)
    }

    fn customary_id(&self, key: &str) -> Option<usize> {
        let kind = Kind::of_model(self.metadata.get(keys::MODEL)?.as_str()?)?;
        if kind == Kind::WordPiece {
            let (_, text) = BERT_TOKENS.iter().find(|(known, _)| *known == key)?;
            return self.texts.iter().position(|token| token == text);
        }
        if key == keys::UNKNOWN
            && let Some(id) = self.types.iter().position(|&ty| ty == Type::Unknown)
        {
            return Some(id);
        }
        let first_three = match kind {
            Kind::SentencePiece => [keys::UNKNOWN, keys::BOS, keys::EOS],
            Kind::Unigram => [keys::PADDING, keys::EOS, keys::UNKNOWN],
            _ => return None,
        };
        first_three.iter().position(|&known| known == key)
    }

    /// The model's own list if the file kept it, and else every token at which llama.cpp stops.
    fn stops(&self) -> Vec<usize> {
        let mut stops = Vec::new();
        if let Some(listed) = self.metadata.get(keys::STOPS).and_then(Value::as_array) {
            stops.extend(listed.iter().filter_map(|id| id.as_integer::<usize>()));
            // The EOS may have been changed since.
            stops.extend(self.id(keys::EOS));
        } else {
            for key in [keys::EOS, keys::END_OF_TURN, keys::END_OF_MESSAGE] {
                stops.extend(self.id(key));
            }
            stops.extend(stops::by_name(self.texts.iter().zip(self.types.iter().copied())));
        }
        let mut seen = HashSet::new();
        stops.retain(|&id| id < self.len && seen.insert(id));
        stops
    }
}
