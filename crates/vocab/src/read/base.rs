//! The model's own tokens, from whichever files the folder has.

use std::collections::{HashMap, HashSet};

use super::sentencepiece::{self, Spec};
use super::tokenizer_json::{Entries, TokenizerJson};
use crate::store::{Folder, Limits, Notice, Source, json};
use crate::tokens::{self, Strings, Token, Type};
use crate::{Error, Kind, Result};

pub(crate) const TOKENIZER_JSON: &str = "tokenizer.json";
pub(crate) const SENTENCEPIECE_MODELS: [&str; 2] = ["tokenizer.model", "spiece.model"];

/// A tokenizer before any token is added to it.
#[derive(Debug)]
pub(crate) struct Base {
    pub(crate) kind: Kind,
    /// The file that errors about the tokenizer name.
    pub(crate) file: String,
    pub(crate) tokens: Vec<Token>,
    pub(crate) merges: Strings,
    /// Without its tokens and merges.
    pub(crate) json: Option<TokenizerJson>,
    pub(crate) spec: Option<Spec>,
    pub(crate) notices: Vec<Notice>,
}

impl Base {
    fn new(kind: Kind, source: &dyn Source, tokens: Vec<Token>) -> Self {
        let (file, merges) = (source.name().to_owned(), Strings::default());
        Self { kind, file, tokens, merges, json: None, spec: None, notices: Vec::new() }
    }

    /// Reads the first tokenizer in `folder` that is of the `wanted` kind.
    pub(crate) fn read(folder: &dyn Folder, wanted: Option<Kind>, limits: &Limits) -> Result<Self> {
        let mut mismatch = None;
        for reader in [from_json, from_sentencepiece, from_vocab_and_merges, from_vocab_txt] {
            let base = match reader(folder, limits) {
                Ok(Some(base)) => base,
                Err(error) => return Err(mismatch.unwrap_or(error)),
                Ok(None) => continue,
            };
            if base.tokens.is_empty() {
                return Err(Error::malformed("it holds no tokens").in_file(base.file));
            }
            let Some(wanted) = wanted.filter(|wanted| wanted.model() != base.kind.model()) else {
                return Ok(base);
            };
            let cause =
                format!("the tokenizer is {}, but {} is wanted", base.kind.name(), wanted.name());
            let help = "check that the tokenizer's files belong to this model";
            mismatch.get_or_insert(Error::invalid(cause).in_file(base.file).with_help(help));
        }
        Err(mismatch.unwrap_or_else(|| {
            Error::not_found("there is no tokenizer").in_file(folder.name()).with_help(
                "put the model's tokenizer.json, tokenizer.model, spiece.model, vocab.txt, or vocab.json \
                 and merges.txt in the folder",
            )
        }))
    }
}

fn from_json(folder: &dyn Folder, limits: &Limits) -> Result<Option<Base>> {
    let Some(source) = folder.open(TOKENIZER_JSON)? else { return Ok(None) };
    let in_file = |error: Error| error.in_file(source.name());
    let mut json: TokenizerJson = json::read(&*source, limits)?;
    let mut base = Base::new(json.kind().map_err(in_file)?, &*source, Vec::new());
    let entries = std::mem::take(&mut json.model.vocab);
    let merges = json.model.merges.take().unwrap_or_default().0;

    let has_scores = matches!(base.kind, Kind::SentencePiece | Kind::Unigram);
    if has_scores && let Some(model) = from_sentencepiece(folder, limits)? {
        if model.kind == base.kind && agrees(&model.tokens, &entries, &json) {
            return Ok(Some(Base { json: Some(json), ..model }));
        }
        base.notices.push(Notice::note(format!(
            "{} differs from tokenizer.json and is not used",
            model.file
        )));
    }

    base.tokens = entries.to_tokens(limits).map_err(in_file)?;
    if base.kind == Kind::SentencePiece {
        score_by_merges(&mut base.tokens, &merges);
    } else {
        base.merges = merges;
    }
    if has_scores {
        for token in base.tokens.iter_mut().filter(|token| is_byte(&token.text)) {
            token.ty = Type::Byte;
        }
        let unknown = json
            .model
            .unk_id
            .or_else(|| tokens::find(&base.tokens, json.model.unk_token.as_ref()?));
        if let Some(token) = unknown.and_then(|id| base.tokens.get_mut(id)) {
            token.ty = Type::Unknown;
        }
    }
    Ok(Some(Base { json: Some(json), ..base }))
}

/// Whether `pieces` and `entries` are the same vocabulary, apart from added tokens.
fn agrees(pieces: &[Token], entries: &Entries, json: &TokenizerJson) -> bool {
    let added: HashSet<usize> = json.added_tokens.iter().map(|token| token.id).collect();
    let same = |(id, text)| {
        pieces.get(id).is_some_and(|piece: &Token| piece.text == text) || added.contains(&id)
    };
    entries.iter().all(same) && (entries.iter().count()..pieces.len()).all(|id| added.contains(&id))
}

/// SentencePiece joins the pair that makes the best-scoring token, so an earlier merge is a higher score.
fn score_by_merges(tokens: &mut [Token], merges: &Strings) {
    let never = -(merges.pairs().len() as f32);
    let mut scores = HashMap::with_capacity(tokens.len());
    for Token { text, score, .. } in tokens.iter_mut().filter(|token| token.ty == Type::Normal) {
        *score = never;
        scores.insert(text.as_str(), score);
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

fn is_byte(text: &str) -> bool {
    let digits = text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    digits.is_some_and(|digits| {
        digits.len() == 2 && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
    })
}

fn from_sentencepiece(folder: &dyn Folder, limits: &Limits) -> Result<Option<Base>> {
    for name in SENTENCEPIECE_MODELS {
        if let Some(source) = folder.open(name)? {
            let bytes = source.read_vec(0, source.size(), limits)?;
            let (pieces, spec) =
                sentencepiece::parse(&bytes, limits).map_err(|e| e.in_file(source.name()))?;
            let base = Base::new(spec.kind, &*source, pieces);
            return Ok(Some(Base { spec: Some(spec), ..base }));
        }
    }
    Ok(None)
}

fn from_vocab_and_merges(folder: &dyn Folder, limits: &Limits) -> Result<Option<Base>> {
    let Some(source) = folder.open("vocab.json")? else { return Ok(None) };
    let tokens = json::read::<Entries>(&*source, limits)?.to_tokens(limits);
    let mut base =
        Base::new(Kind::Bpe, &*source, tokens.map_err(|error| error.in_file(source.name()))?);

    let source = folder.require("merges.txt")?;
    let known: HashSet<&str> = base.tokens.iter().map(|token| token.text.as_str()).collect();
    for (line, number) in source.read_text(limits)?.lines().zip(1..) {
        if line.is_empty() || number == 1 && line.starts_with("#version") {
            continue;
        }
        let merge = tokens::split_merge(line)
            .filter(|(left, right)| known.contains(&*[*left, right].concat()));
        let (left, right) = merge.ok_or_else(|| {
            Error::malformed(format!(
                "line {number} is not a merge that makes a token of vocab.json"
            ))
            .in_file(source.name())
            .with_help("fetch both files again")
        })?;
        base.merges.push(left);
        base.merges.push(right);
    }
    Ok(Some(base))
}

fn from_vocab_txt(folder: &dyn Folder, limits: &Limits) -> Result<Option<Base>> {
    let Some(source) = folder.open("vocab.txt")? else { return Ok(None) };
    let text = source.read_text(limits)?;
    tokens::check_len(text.lines().count(), limits)
        .map_err(|error| error.in_file(source.name()))?;
    // A token that is listed twice has its last id.
    let ids: HashMap<&str, usize> = text.lines().zip(0..).collect();
    let token =
        |(id, line)| if ids[line] == id { Token::normal(line, 0.0) } else { Token::padding(id) };
    Ok(Some(Base::new(Kind::WordPiece, &*source, text.lines().enumerate().map(token).collect())))
}
