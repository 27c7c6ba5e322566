//! Tokenizer vocabularies, between a Hugging Face folder and the `tokenizer.*` metadata of a GGUF
//! file.
//!
//! ```
//! use tensorferry_vocab::store::{LocalFolder, Value};
//! use tensorferry_vocab::{Options, Vocab};
//!
//! # let path = tempfile::tempdir()?;
//! # let path = path.path();
//! std::fs::write(path.join("vocab.txt"), "[PAD]\n[UNK]\n[CLS]\n[SEP]\nferry\n##man\n")?;
//!
//! let mut options = Options::default();
//! options.size = Some(8); // the rows of the model's embedding
//! let vocab = Vocab::read(&LocalFolder::new(path), &options)?;
//! assert_eq!(vocab.len(), 8);
//!
//! let metadata = vocab.into_metadata();
//! assert_eq!(metadata.get("tokenizer.ggml.model"), Some(&Value::from("bert")));
//! assert_eq!(metadata.get("tokenizer.ggml.bos_token_id"), Some(&Value::U32(2)));
//! # Ok::<(), tensorferry_vocab::Error>(())
//! ```
//!
//! This crate does not tokenize. It describes a tokenizer so that llama.cpp, whose keys and
//! pre-tokenizer names it uses, gives the ids that the `tokenizers` package gives. Where llama.cpp
//! cannot, that is an error or one of the [`Vocab::notices`].
#![forbid(unsafe_code)]

mod alphabet;
mod bytes;
mod clip;
mod export;
mod extend;
mod keys;
mod options;
mod pre;
mod read;
mod stops;
mod tokens;

pub use bytes::read_token_bytes;
pub use export::Exported;
pub use export::special::ConfigIds;
pub use extend::{Extended, add_special_tokens};
pub use options::{Kind, Options};
pub use stops::is_known_stop;
pub use tensorferry_store as store;
pub use tensorferry_store::{Error, Result};

use store::{Array, Folder, Limits, Metadata, Notice, Source, Value};

/// A tokenizer's tokens, merges or scores, special tokens and chat templates.
#[derive(Clone, Debug)]
pub struct Vocab {
    metadata: Metadata,
    notices: Vec<Notice>,
    found: Vec<usize>,
}

impl Vocab {
    /// Reads the tokenizer of a Hugging Face folder.
    ///
    /// The tokens come from the first that is there of `tokenizer.json`, `tekken.json`, a
    /// SentencePiece model, `vocab.json` with `merges.txt`, a tiktoken file, and `vocab.txt`. A
    /// SentencePiece model that agrees with `tokenizer.json` supplies the scores.
    pub fn read(folder: &dyn Folder, options: &Options) -> Result<Self> {
        read::read(folder, options).map_err(|error| error.in_file(folder.name()))
    }

    /// Builds CLIP's vocabulary from its list of merges, `bpe_simple_vocab_16e6.txt`, gzipped or
    /// not.
    ///
    /// The metadata is `tokenizer.ggml.tokens` and `tokenizer.ggml.merges`, each merge as `"left
    /// right"`.
    pub fn read_clip_merges(source: &dyn Source, limits: &Limits) -> Result<Self> {
        let metadata = clip::read(source, limits).map_err(|error| error.in_file(source.name()))?;
        Ok(Self { metadata, notices: Vec::new(), found: Vec::new() })
    }

    /// Takes the `tokenizer.*` keys of a GGUF file.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        match metadata.get(keys::TOKENS) {
            Some(Value::Array(Array::String(_) | Array::Bytes(_))) => {}
            Some(other) => return Err(keys::wrong_type(keys::TOKENS, other, "[string]")),
            None => return Err(keys::missing(keys::TOKENS)),
        }
        let ours = metadata.iter().filter(|(key, _)| key.starts_with("tokenizer."));
        Ok(Self {
            metadata: ours.map(|(key, value)| (key, value.clone())).collect(),
            notices: Vec::new(),
            found: Vec::new(),
        })
    }

    /// Its algorithm, unless the metadata names none that is known.
    pub fn kind(&self) -> Option<Kind> {
        Kind::of_model(self.metadata.get(keys::MODEL)?.as_str()?)
    }

    /// The number of tokens, padding included.
    pub fn len(&self) -> usize {
        self.metadata.get(keys::TOKENS).and_then(Value::as_array).map_or(0, Array::len)
    }

    /// Whether there are no tokens.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What was left out or added, and where llama.cpp will not behave as the original does.
    pub fn notices(&self) -> &[Notice] {
        &self.notices
    }

    /// The ids of the tokens in [`Options::find`], in that order.
    pub fn found(&self) -> &[usize] {
        &self.found
    }

    /// The special ids for a model's config, as llama.cpp finds them: an id that has no token is
    /// ignored, and generation also stops at tokens that it knows by name, such as `<end_of_turn>`.
    pub fn config_ids(&self) -> ConfigIds {
        export::special::Special::new(&self.metadata).into_config_ids()
    }

    /// GGUF's `tokenizer.*` keys, with the types that llama.cpp wants.
    pub fn into_metadata(self) -> Metadata {
        self.metadata
    }

    /// The files that transformers and `tokenizers` load: `tokenizer.json`, and
    /// `tokenizer_config.json` with the chat templates. Padding at the end is dropped. The key
    /// `tokenizer.model_max_length`, if the metadata was given one, becomes that setting.
    pub fn export(&self) -> Result<Exported> {
        export::export(&self.metadata)
    }
}

/// The ids of the tokens in [`Options::find`], in that order.
///
/// This does less than [`Vocab::read`], and also serves for a tokenizer whose way of splitting text
/// llama.cpp lacks.
pub fn find_tokens(folder: &dyn Folder, options: &Options) -> Result<Vec<usize>> {
    read::find(folder, options).map_err(|error| error.in_file(folder.name()))
}
