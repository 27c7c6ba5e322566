//! From GGUF's metadata to the files that transformers and `tokenizers` load.
//!
//! `tokenizer.json` has a [`model`], and [`stages`] that prepare a text for it. GGUF holds the
//! model, and only hints of the stages: the algorithm's name, a pre-tokenizer's name, and some
//! flags. Many files leave out more, and rely on llama.cpp's defaults, which [`special`] follows.
//! [`config`] writes `tokenizer_config.json`.

mod config;
mod model;
pub(crate) mod special;
mod stages;
mod table;

use serde::Serialize;
use serde_json::{Value as Json, json};

use self::model::TokenizerModel;
use self::special::Special;
use self::table::Table;
use crate::pre::Pre;
use crate::read::base::TOKENIZER_JSON;
use crate::read::config::TOKENIZER_CONFIG;
use crate::store::{Metadata, Notice, Value};
use crate::tokens::{self, Type};
use crate::{Error, Kind, Result, keys};

/// A tokenizer's files, from [`Vocab::export`](crate::Vocab::export).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Exported {
    /// The name and content of each file.
    pub files: Vec<(String, Vec<u8>)>,
    /// What had to be guessed or left out.
    pub notices: Vec<Notice>,
}

/// `tokenizer.json`.
#[derive(Serialize)]
struct File<'a> {
    version: &'static str,
    added_tokens: Vec<Json>,
    normalizer: Json,
    pre_tokenizer: Json,
    post_processor: Json,
    decoder: Json,
    model: TokenizerModel<'a>,
}

#[derive(Clone, Copy)]
enum Algorithm {
    ByteLevel(&'static Pre),
    SentencePiece,
    Gemma4,
    Unigram,
    WordPiece,
}

struct Export<'a> {
    metadata: &'a Metadata,
    algorithm: Algorithm,
    table: Table<'a>,
    special: Special,
}

pub(crate) fn export(metadata: &Metadata) -> Result<Exported> {
    let mut notices = Vec::new();
    let kind = kind(metadata)?;
    let table = Table::new(metadata, kind)?;
    let algorithm = match kind {
        Kind::Bpe => Algorithm::ByteLevel(pre_tokenizer(metadata, &table, &mut notices)?),
        Kind::SentencePiece | Kind::SentencePiecePlain => Algorithm::SentencePiece,
        Kind::Gemma4 => Algorithm::Gemma4,
        Kind::Unigram => Algorithm::Unigram,
        Kind::WordPiece => Algorithm::WordPiece,
    };
    let export = Export { metadata, algorithm, table, special: Special::new(metadata) };

    let stages = export.stages()?;
    let file = File {
        version: "1.0",
        added_tokens: export.added_tokens(),
        normalizer: stages.normalizer,
        pre_tokenizer: stages.pre_tokenizer,
        post_processor: export.post_processor(),
        decoder: stages.decoder,
        model: export.model(&mut notices)?,
    };
    let files = vec![
        (TOKENIZER_JSON.to_owned(), serde_json::to_vec(&file).map_err(json_error)?),
        (TOKENIZER_CONFIG.to_owned(), to_json(&export.config())?),
    ];
    Ok(Exported { files, notices })
}

fn kind(metadata: &Metadata) -> Result<Kind> {
    let Some(model) = metadata.get(keys::MODEL).and_then(Value::as_str) else {
        return Err(keys::missing(keys::MODEL));
    };
    Kind::of_model(model).ok_or_else(|| {
        Error::unsupported(format!("a `{model}` tokenizer cannot be written as tokenizer.json"))
            .with_help("take the tokenizer's files from the original model")
    })
}

fn pre_tokenizer(
    metadata: &Metadata,
    table: &Table<'_>,
    notices: &mut Vec<Notice>,
) -> Result<&'static Pre> {
    let mut name = metadata.get(keys::PRE).and_then(Value::as_str);
    // Files from before May 2024 name none, and most of their models split as GPT-2 does.
    if name.is_none() && table.fits_gpt2() {
        name = Some("gpt-2");
        let cause = "the file names no pre-tokenizer, so it gets GPT-2's, which fits its tokens but may \
                     split text otherwise; name the model's own, or gpt-2, with `options.set = pre=NAME`";
        notices.push(Notice::inexact(cause).with_code("pre-tokenizer-assumed"));
    }
    let name = name.unwrap_or("default");
    Pre::named(name).ok_or_else(|| {
        Error::unsupported(format!("it is unknown how the pre-tokenizer `{name}` splits text"))
            .with_help(format!(
                "take the tokenizer's files from the original model, or set `{}` to its name",
                keys::PRE
            ))
    })
}

impl Export<'_> {
    fn flag(&self, key: &str) -> Option<bool> {
        self.metadata.get(key)?.as_bool()
    }

    /// The id and text of the special token that a key is for.
    fn token(&self, key: &str) -> Option<(usize, &str)> {
        let id = self.special.id(key)?;
        Some((id, self.table.texts.get(id)?))
    }

    /// The token that a text gets before it.
    fn leading(&self) -> Option<(usize, &str)> {
        let adds = match self.algorithm {
            Algorithm::ByteLevel(pre) => self.flag(keys::ADD_BOS).unwrap_or(pre.add_bos),
            Algorithm::SentencePiece | Algorithm::Gemma4 => {
                self.flag(keys::ADD_BOS).unwrap_or(true)
            }
            Algorithm::Unigram => self.flag(keys::ADD_BOS).unwrap_or(false),
            Algorithm::WordPiece => true,
        };
        if adds { self.token(keys::BOS) } else { None }
    }

    /// The token that a text gets after it.
    fn trailing(&self) -> Option<(usize, &str)> {
        let adds = match self.algorithm {
            Algorithm::WordPiece => return self.token(keys::SEPARATOR),
            Algorithm::Unigram => self.flag(keys::ADD_EOS).unwrap_or(true),
            _ => self.flag(keys::ADD_EOS).unwrap_or(false),
        };
        if adds { self.token(keys::EOS) } else { None }
    }

    /// Whether a space is put before a text.
    fn has_space_prefix(&self) -> bool {
        match self.algorithm {
            Algorithm::ByteLevel(_) => self.flag(keys::ORIGINAL_PREFIX_SPACE).unwrap_or(false),
            Algorithm::SentencePiece => self.flag(keys::ADD_SPACE_PREFIX).unwrap_or(true),
            Algorithm::Unigram => self.flag(keys::ADD_SPACE_PREFIX).unwrap_or(false),
            Algorithm::Gemma4 | Algorithm::WordPiece => false,
        }
    }

    fn added_tokens(&self) -> Vec<Json> {
        let mut added = Vec::new();
        for (id, text, ty) in self.table.iter() {
            let is_added = matches!(ty, Type::Unknown | Type::Control | Type::UserDefined);
            if !is_added || text.is_empty() || tokens::is_padding(text, id) {
                continue;
            }
            let is_special = ty != Type::UserDefined || tokens::GEMMA4_SHOWN.contains(&text);
            let mut token = added_token(text, is_special);
            token["id"] = id.into();
            if !is_special && matches!(self.algorithm, Algorithm::WordPiece) {
                token["normalized"] = true.into();
            }
            added.push(token);
        }
        added
    }
}

/// An added token that is matched in the text as it was written.
pub(crate) fn added_token(text: &str, special: bool) -> Json {
    json!({
        "content": text,
        "single_word": false,
        "lstrip": false,
        "rstrip": false,
        "normalized": false,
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
