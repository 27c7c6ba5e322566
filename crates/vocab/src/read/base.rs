//! The model's own tokens, from whichever files the folder has.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::config::Configs;
use super::sentencepiece::{self, Spec};
use super::tokenizer_json::{Entries, TokenizerJson};
use super::{lists, ranks};
use crate::pre::Pre;
use crate::store::{Folder, Notice, Source, json};
use crate::tokens::{self, Strings, Token, Type};
use crate::{Error, Kind, Options, Result};

pub(crate) const TOKENIZER_JSON: &str = "tokenizer.json";

/// Gives `None` if the folder lacks its kind of file.
type Read = fn(&dyn Folder, &Configs, &Options) -> Result<Option<Base>>;

/// The file that says the most comes first.
const READERS: [Read; 7] = [
    read_tokenizer_json,
    ranks::read_tekken,
    sentencepiece::read,
    sentencepiece::read_fairseq,
    lists::read_vocab_and_merges,
    ranks::read_tiktoken,
    lists::read_vocab_txt,
];

/// A tokenizer before any token is added to it.
#[derive(Debug)]
pub(crate) struct Base {
    pub(crate) kind: Kind,
    /// The file that errors about the tokenizer name.
    pub(crate) file: String,
    pub(crate) tokens: Vec<Token>,
    pub(crate) merges: Strings,
    /// Whether the merges were derived from ranks.
    pub(crate) has_ranks: bool,
    /// Without its tokens and merges.
    pub(crate) json: Option<TokenizerJson>,
    pub(crate) spec: Option<Spec>,
    pub(crate) habits: Habits,
    pub(crate) notices: Vec<Notice>,
}

/// What `tokenizer.json` would have said. For other files it is in the code of the tokenizer's
/// class, and is known here by that class's name. The configs outrank it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Habits {
    pub(crate) pre: Option<&'static Pre>,
    /// A role, such as `bos_token`, and its token.
    pub(crate) roles: &'static [(&'static str, &'static str)],
    pub(crate) adds_bos: bool,
    pub(crate) adds_eos: bool,
    /// Whether a second EOS parts the texts of a pair.
    pub(crate) doubles_eos: bool,
}

impl Habits {
    /// Those of RoBERTa, BART and the other models that were trained with fairseq.
    pub(crate) const FAIRSEQ: Self = Self {
        pre: None,
        roles: &[
            ("bos_token", "<s>"),
            ("eos_token", "</s>"),
            ("sep_token", "</s>"),
            ("unk_token", "<unk>"),
            ("pad_token", "<pad>"),
            ("mask_token", "<mask>"),
        ],
        adds_bos: true,
        adds_eos: true,
        doubles_eos: true,
    };

    fn of(kind: Kind) -> Self {
        let (adds_bos, adds_eos) = match kind {
            Kind::Bpe => (false, false),
            Kind::SentencePiece | Kind::SentencePiecePlain | Kind::Gemma4 => (true, false),
            Kind::Unigram => (false, true),
            Kind::WordPiece => (true, true),
        };
        Self { adds_bos, adds_eos, ..Self::default() }
    }
}

impl Base {
    pub(super) fn new(kind: Kind, source: &dyn Source, tokens: Vec<Token>) -> Self {
        Self {
            kind,
            file: source.name().to_owned(),
            tokens,
            merges: Strings::default(),
            has_ranks: false,
            json: None,
            spec: None,
            habits: Habits::of(kind),
            notices: Vec::new(),
        }
    }

    /// Reads the first tokenizer in `folder` that is of the kind that the options want.
    pub(crate) fn read(folder: &dyn Folder, configs: &Configs, options: &Options) -> Result<Self> {
        let mut mismatch = None;
        for read in READERS {
            let base = match read(folder, configs, options) {
                Ok(Some(base)) => base,
                Ok(None) => continue,
                Err(error) => return Err(mismatch.unwrap_or(error)),
            };
            if base.tokens.is_empty() {
                return Err(Error::malformed("it holds no tokens").in_file(base.file));
            }
            let wanted = options.kind.unwrap_or(base.kind);
            if wanted.model() == base.kind.model() {
                return Ok(base);
            }
            let (found, wanted) = (base.kind.name(), wanted.name());
            mismatch.get_or_insert(
                Error::invalid(format!("the tokenizer is {found}, but {wanted} is wanted"))
                    .in_file(base.file)
                    .with_help("check that the tokenizer's files belong to this model"),
            );
        }
        Err(mismatch.unwrap_or_else(|| {
            Error::not_found("there is no tokenizer").in_file(folder.name()).with_help(
                "put the model's tokenizer.json, tokenizer.model, spiece.model, tekken.json, \
                 vocab.txt, or vocab.json and merges.txt in the folder",
            )
        }))
    }

    pub(super) fn id(&self, text: &str) -> Option<usize> {
        tokens::find(&self.tokens, text)
    }

    /// The normalizers and then the pre-tokenizers of `tokenizer.json`, if there is one.
    pub(super) fn steps(&self) -> Vec<&Value> {
        match &self.json {
            Some(json) => [json.normalizers(), json.pre_tokenizers()].concat(),
            None => Vec::new(),
        }
    }

    /// The first of the steps that has the type `name`.
    pub(super) fn step(&self, name: &str) -> Option<&Value> {
        self.steps().into_iter().find(|step| step["type"] == name)
    }
}

fn read_tokenizer_json(
    folder: &dyn Folder,
    configs: &Configs,
    options: &Options,
) -> Result<Option<Base>> {
    let Some(source) = folder.open(TOKENIZER_JSON)? else { return Ok(None) };
    let in_file = |error: Error| error.in_file(source.name());
    let mut json: TokenizerJson = json::read(&*source, &options.limits)?;
    let entries = std::mem::take(&mut json.model.vocab);
    let mut kind = json.kind(&entries).map_err(in_file)?;
    let merges = json.model.merges.take().unwrap_or_default().0;

    // Gemma 4's file looks like Gemma 3's, but llama.cpp reads it by its merges.
    let wants_gemma4 = match options.kind {
        Some(wanted) => wanted == Kind::Gemma4,
        None => configs.model_type().starts_with("gemma4"),
    };
    if kind == Kind::SentencePiece && wants_gemma4 {
        kind = Kind::Gemma4;
    }
    let mut base = Base::new(kind, &*source, Vec::new());

    // A SentencePiece model has the true scores and types, which `tokenizer.json` has lost.
    let has_scores = matches!(kind, Kind::SentencePiece | Kind::Unigram);
    if has_scores && let Some(model) = sentencepiece::read(folder, configs, options)? {
        if model.kind == kind && agrees(&model.tokens, &entries, &json) {
            return Ok(Some(Base { json: Some(json), ..model }));
        }
        let cause = format!("{} differs from tokenizer.json and is not used", model.file);
        base.notices.push(Notice::note(cause).with_code("sentencepiece-stale"));
    }

    base.tokens = entries.to_tokens(&options.limits).map_err(in_file)?;
    if kind == Kind::SentencePiece {
        score_by_merges(&mut base.tokens, &merges);
    } else {
        base.merges = merges;
    }
    if has_scores || kind == Kind::Gemma4 {
        restore_types(&mut base.tokens, &json);
    }
    Ok(Some(Base { json: Some(json), ..base }))
}

/// Whether `pieces` and `entries` are the same vocabulary, apart from added tokens.
fn agrees(pieces: &[Token], entries: &Entries, json: &TokenizerJson) -> bool {
    let added: HashSet<usize> = json.added_tokens.iter().map(|token| token.id).collect();
    for (id, text) in entries.iter() {
        let is_piece = pieces.get(id).is_some_and(|piece| piece.text == text);
        if !is_piece && !added.contains(&id) {
            return false;
        }
    }
    (entries.iter().count()..pieces.len()).all(|id| added.contains(&id))
}

/// SentencePiece joins the pair that makes the best-scoring token, so an earlier merge is a higher
/// score.
fn score_by_merges(tokens: &mut [Token], merges: &Strings) {
    let never = -(merges.pairs().len() as f32);
    let mut scores = HashMap::with_capacity(tokens.len());
    for Token { text, score, ty } in tokens {
        if *ty == Type::Normal {
            *score = never;
            scores.insert(text.as_str(), score);
        }
    }
    let mut joined = String::new();
    for (rank, (left, right)) in merges.pairs().enumerate() {
        joined.clear();
        joined.extend([left, right]);
        if let Some(score) = scores.get_mut(joined.as_str()) {
            **score = score.max(0.0 - rank as f32);
        }
    }
}

/// Gives tokens the types that they had as SentencePiece's pieces.
fn restore_types(tokens: &mut [Token], json: &TokenizerJson) {
    let user_defined = json.isolated_texts();
    for token in tokens.iter_mut() {
        if is_byte(&token.text) {
            token.ty = Type::Byte;
        } else if user_defined.contains(&token.text) {
            token.ty = Type::UserDefined;
            token.score = 0.0;
        }
    }
    if let Some(id) = json.unknown_id(tokens) {
        tokens[id].ty = Type::Unknown;
    }
}

fn is_byte(text: &str) -> bool {
    match text.as_bytes() {
        [b'<', b'0', b'x', high, low, b'>'] => high.is_ascii_hexdigit() && low.is_ascii_hexdigit(),
        _ => false,
    }
}
