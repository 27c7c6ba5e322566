//! What a caller may say about a tokenizer.

use std::str::FromStr;

use crate::store::Limits;
use crate::{Error, Result};

/// A tokenizer's algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// `bpe`: byte-level BPE, as in GPT-2, Llama 3 and Qwen.
    Bpe,
    /// `sentencepiece`: SentencePiece's BPE, as in Llama 2, Mistral and Gemma.
    SentencePiece,
    /// `sentencepiece-plain`: the same, with every piece spelled, scored and typed as in
    /// `tokenizer.model`. Added tokens are user-defined, even special ones, and padding has the
    /// type "unknown". This is the convention of older GGUF files, such as PaliGemma's. It is never
    /// chosen from the files.
    SentencePiecePlain,
    /// `unigram`: SentencePiece's unigram model, as in T5.
    Unigram,
    /// `wordpiece`: as in BERT.
    WordPiece,
    /// `gemma4`: SentencePiece's BPE, held as merges in place of scores. It is chosen from the
    /// files if `config.json` is that of a Gemma 4.
    Gemma4,
}

/// In the order of the variants.
const NAMES: [(&str, Kind); 6] = [
    ("bpe", Kind::Bpe),
    ("sentencepiece", Kind::SentencePiece),
    ("sentencepiece-plain", Kind::SentencePiecePlain),
    ("unigram", Kind::Unigram),
    ("wordpiece", Kind::WordPiece),
    ("gemma4", Kind::Gemma4),
];

impl Kind {
    /// Its name, which it is also parsed from.
    pub fn name(self) -> &'static str {
        NAMES[self as usize].0
    }

    /// The value of `tokenizer.ggml.model`, which is the same for kinds that share an algorithm.
    pub(crate) fn model(self) -> &'static str {
        match self {
            Self::Bpe => "gpt2",
            Self::SentencePiece | Self::SentencePiecePlain => "llama",
            Self::Unigram => "t5",
            Self::WordPiece => "bert",
            Self::Gemma4 => "gemma4",
        }
    }

    /// The first kind that has this [`model`](Self::model).
    pub(crate) fn of_model(model: &str) -> Option<Self> {
        NAMES.iter().map(|row| row.1).find(|kind| kind.model() == model)
    }
}

impl FromStr for Kind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        NAMES.iter().find(|row| row.0 == name).map(|row| row.1).ok_or_else(|| {
            Error::invalid(format!("there is no kind of tokenizer `{name}`"))
                .with_help(format!("the kinds are {}", NAMES.map(|row| row.0).join(", ")))
        })
    }
}

/// How [`Vocab::read`](crate::Vocab::read) reads a folder.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The algorithm that the tokenizer must have. With `None` the files decide.
    pub kind: Option<Kind>,
    /// The rows of the model's embedding. The vocabulary is padded to this size. A token beyond it
    /// is an error, unless it was added to a SentencePiece or unigram model: that is left out with
    /// a notice.
    pub size: Option<usize>,
    /// llama.cpp's name for a byte-level BPE's pre-tokenizer, such as `llama-bpe`. With `None` it
    /// is identified from the structure of `tokenizer.json`.
    pub pre: Option<String>,
    /// Tokens whose ids are wanted, spelled as in the tokenizer's own files, as for transformers'
    /// `convert_tokens_to_ids`. One that is missing is an error.
    pub find: Vec<String>,
    /// Bounds on what the files may put in memory.
    pub limits: Limits,
}

impl Options {
    pub(crate) fn is_plain(&self) -> bool {
        self.kind == Some(Kind::SentencePiecePlain)
    }
}
