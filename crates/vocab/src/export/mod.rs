//! From GGUF's metadata to the files that transformers and `tokenizers` load.

mod model;
mod stages;

use std::borrow::Cow;
use std::collections::HashSet;

use serde::Serialize;
use serde_json::{Value as Json, json};

use self::model::Model;
use crate::pre::Pre;
use crate::read::base::TOKENIZER_JSON;
use crate::read::config::TOKENIZER_CONFIG;
use crate::store::{Array, Metadata, Value};
use crate::tokens::{self, CONTINUES, SPACE, Type};
use crate::{Error, Kind, Result, keys};

const BERT_TOKENS: [(&str, &str); 5] = [
    (keys::BOS, "[CLS]"),
    (keys::SEPARATOR, "[SEP]"),
    (keys::UNKNOWN, "[UNK]"),
    (keys::PADDING, "[PAD]"),
    (keys::MASK, "[MASK]"),
];

#[derive(Serialize)]
struct File<'a> {
    version: &'static str,
    added_tokens: Vec<Json>,
    normalizer: Json,
    pre_tokenizer: Json,
    post_processor: Json,
    decoder: Json,
    model: Model<'a>,
}

#[derive(Clone, Copy)]
enum Algorithm {
    ByteLevel(&'static Pre),
    SentencePiece,
    Unigram,
    WordPiece,
}

struct Export<'a> {
    metadata: &'a Metadata,
    /// Without the padding at the end.
    tokens: Cow<'a, [String]>,
    types: Vec<Type>,
    algorithm: Algorithm,
}

pub(crate) fn to_files(metadata: &Metadata) -> Result<Vec<(String, Vec<u8>)>> {
    let export = Export::new(metadata)?;
    let tokenizer = serde_json::to_vec(&export.tokenizer()?).map_err(json_error)?;
    Ok(vec![
        (TOKENIZER_JSON.to_owned(), tokenizer),
        (TOKENIZER_CONFIG.to_owned(), to_json(&export.config())?),
    ])
}

impl<'a> Export<'a> {
    fn new(metadata: &'a Metadata) -> Result<Self> {
        let string = |key| metadata.get(key).and_then(Value::as_str);
        let model = string(keys::MODEL).ok_or_else(|| keys::missing(keys::MODEL))?;
        let algorithm = if model == Kind::Bpe.model() {
            let name = string(keys::PRE).unwrap_or("default");
            Algorithm::ByteLevel(Pre::named(name).ok_or_else(|| {
                Error::unsupported(format!(
                    "it is unknown how the pre-tokenizer `{name}` splits text"
                ))
                .with_help(format!(
                    "take the tokenizer's files from the original model, or set `{}` to its name",
                    keys::PRE
                ))
            })?)
        } else if model == Kind::SentencePiece.model() {
            Algorithm::SentencePiece
        } else if model == Kind::Unigram.model() {
            Algorithm::Unigram
        } else if model == Kind::WordPiece.model() {
            Algorithm::WordPiece
        } else {
            return Err(Error::unsupported(format!(
                "a `{model}` tokenizer cannot be written as tokenizer.json"
            ))
            .with_help("take the tokenizer's files from the original model"));
        };

        let all = strings(metadata, keys::TOKENS)?;
        let number = |value: Value| value.as_integer().and_then(Type::from_number);
        let types = match metadata.get(keys::TYPES) {
            Some(_) => per_token(metadata, keys::TYPES, all.len(), |value| {
                number(value).or(Some(Type::Normal))
            })?,
            None => vec![Type::Normal; all.len()],
        };
        let len = (0..all.len())
            .rfind(|&id| !tokens::is_padding(&all[id], id))
            .map_or(0, |last| last + 1);
        let tokens: Cow<'_, [String]> = match algorithm {
            Algorithm::WordPiece => {
                all[..len].iter().zip(&types).map(|(text, &ty)| as_wordpiece(text, ty)).collect()
            }
            _ => all[..len].into(),
        };
        let mut seen = HashSet::with_capacity(len);
        if let Some(token) = tokens.iter().find(|&token| !seen.insert(token)) {
            return Err(Error::malformed(format!(
                "`{}` has the token `{token}` twice",
                keys::TOKENS
            )));
        }
        Ok(Self { metadata, tokens, types, algorithm })
    }

    fn flag(&self, key: &str) -> Option<bool> {
        self.metadata.get(key)?.as_bool()
    }

    /// The id and text of a special token. Many files leave out the customary ids.
    fn special(&self, key: &str) -> Option<(usize, &str)> {
        let first_three: &[&str] = match self.algorithm {
            Algorithm::ByteLevel(_) | Algorithm::WordPiece => &[],
            Algorithm::SentencePiece => &[keys::UNKNOWN, keys::BOS, keys::EOS],
            Algorithm::Unigram => &[keys::PADDING, keys::EOS, keys::UNKNOWN],
        };
        let stated = self.metadata.get(key).map(Value::as_integer);
        let id = stated.unwrap_or_else(|| match self.algorithm {
            Algorithm::WordPiece => {
                let (_, text) = BERT_TOKENS.iter().find(|(other, _)| *other == key)?;
                self.tokens.iter().position(|token| token == text)
            }
            _ if key == keys::UNKNOWN && self.types.contains(&Type::Unknown) => {
                self.types.iter().position(|&ty| ty == Type::Unknown)
            }
            _ => first_three.iter().position(|&other| other == key),
        })?;
        Some((id, self.tokens.get(id)?))
    }

    /// The tokens that a text gets before and after it.
    fn frame(&self) -> [Option<(usize, &str)>; 2] {
        let (usual_bos, usual_eos) = match self.algorithm {
            Algorithm::ByteLevel(pre) => (pre.add_bos, false),
            Algorithm::SentencePiece => (true, false),
            Algorithm::Unigram => (false, true),
            Algorithm::WordPiece => {
                return [self.special(keys::BOS), self.special(keys::SEPARATOR)];
            }
        };
        let add_bos = self.flag(keys::ADD_BOS).unwrap_or(usual_bos);
        let add_eos = self.flag(keys::ADD_EOS).unwrap_or(usual_eos);
        [self.special(keys::BOS).filter(|_| add_bos), self.special(keys::EOS).filter(|_| add_eos)]
    }

    fn tokenizer(&self) -> Result<File<'_>> {
        let ([normalizer, pre_tokenizer, decoder], model) = (self.stages()?, self.model()?);
        let (added_tokens, post_processor) = (self.added_tokens(), self.post_processor());
        Ok(File {
            version: "1.0",
            added_tokens,
            normalizer,
            pre_tokenizer,
            post_processor,
            decoder,
            model,
        })
    }

    fn added_tokens(&self) -> Vec<Json> {
        let added = |(id, (text, &ty)): (usize, (&String, _))| {
            let is_added = matches!(ty, Type::Unknown | Type::Control | Type::UserDefined);
            (is_added && !text.is_empty() && !tokens::is_padding(text, id)).then(|| {
                let mut token = added_token(text, ty != Type::UserDefined);
                token["id"] = id.into();
                token["normalized"] = (ty == Type::UserDefined
                    && matches!(self.algorithm, Algorithm::WordPiece))
                .into();
                token
            })
        };
        self.tokens.iter().zip(&self.types).enumerate().filter_map(added).collect()
    }

    fn space_prefix(&self) -> bool {
        let prefix = self.flag(keys::ADD_SPACE_PREFIX);
        match self.algorithm {
            Algorithm::ByteLevel(_) | Algorithm::WordPiece => false,
            Algorithm::SentencePiece => prefix.unwrap_or(true),
            Algorithm::Unigram => prefix.unwrap_or(false),
        }
    }

    fn config(&self) -> Json {
        let [bos, eos] = self.frame();
        // This class takes `tokenizer.json` as it is, where a model's own class would rebuild it.
        let mut config = json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "add_bos_token": bos.is_some(),
            "add_eos_token": eos.is_some(),
            "add_prefix_space": self.space_prefix(),
            "clean_up_tokenization_spaces": self.flag(keys::CLEAN_SPACES).unwrap_or(false),
        });
        let number = |key| self.metadata.get(key).and_then(Value::as_integer::<u64>);
        if let Some(length) = number(keys::MAX_LENGTH) {
            config["model_max_length"] = length.into();
        }
        if matches!(self.algorithm, Algorithm::WordPiece) && number(keys::SEGMENTS) > Some(1) {
            config["model_input_names"] = json!(["input_ids", "token_type_ids", "attention_mask"]);
        }
        if let (Algorithm::WordPiece, Some((_, text))) = (self.algorithm, bos) {
            config["cls_token"] = text.into();
        }
        for (role, key) in keys::ROLES {
            if let Some((_, text)) = self.special(key) {
                config[role] = text.into();
            }
        }
        let template = |(key, value): (&'a str, &'a Value)| {
            let name = key.strip_prefix(keys::CHAT_TEMPLATE)?;
            Some((
                if name.is_empty() { "default" } else { name.strip_prefix('.')? },
                value.as_str()?,
            ))
        };
        match self.metadata.iter().filter_map(template).collect::<Vec<_>>()[..] {
            [] => {}
            [("default", text)] => config["chat_template"] = text.into(),
            ref named => {
                config["chat_template"] = named
                    .iter()
                    .map(|(name, text)| json!({"name": name, "template": text}))
                    .collect();
            }
        }
        config
    }
}

/// llama.cpp marks the pieces that begin a word, and WordPiece those that go on with one.
fn as_wordpiece(text: &str, ty: Type) -> String {
    match text.strip_prefix(SPACE) {
        Some(word) => word.to_owned(),
        None if ty != Type::Normal || BERT_TOKENS.iter().any(|(_, special)| *special == text) => {
            text.to_owned()
        }
        None => [CONTINUES, text].concat(),
    }
}

fn strings<'a>(metadata: &'a Metadata, key: &str) -> Result<&'a [String]> {
    match metadata.get(key).ok_or_else(|| keys::missing(key))? {
        Value::Array(Array::String(items)) => Ok(items),
        Value::Array(Array::Bytes(_)) => {
            Err(Error::unsupported(format!("`{key}` is not UTF-8, which JSON needs")))
        }
        other => Err(keys::wrong_type(key, other, "[string]")),
    }
}

/// A list of numbers that has one for each of `len` tokens.
fn per_token<T>(
    metadata: &Metadata,
    key: &str,
    len: usize,
    number: impl Fn(Value) -> Option<T>,
) -> Result<Vec<T>> {
    let value = metadata.get(key).ok_or_else(|| keys::missing(key))?;
    let numbers: Option<Vec<T>> =
        value.as_array().and_then(|items| items.iter().map(number).collect());
    match numbers.ok_or_else(|| keys::wrong_type(key, value, "a list of numbers"))? {
        numbers if numbers.len() == len => Ok(numbers),
        numbers => {
            Err(Error::malformed(format!("`{key}` has {} items for {len} tokens", numbers.len())))
        }
    }
}

/// An added token that is matched in the text as it was written.
pub(crate) fn added_token(text: &str, special: bool) -> Json {
    json!({
        "content": text, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        "special": special,
    })
}

/// A JSON file for people to read.
pub(crate) fn to_json(content: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec_pretty(content).map_err(json_error)?;
    bytes.push(b'\n');
    Ok(bytes)
}

pub(crate) fn json_error(error: serde_json::Error) -> Error {
    Error::unsupported(format!("the tokenizer cannot be written as JSON: {error}"))
}
