//! SentencePiece's model file: a protocol buffer whose field numbers are in
//! `sentencepiece_model.proto`.

use super::base::{Base, Habits};
use super::config::Configs;
use super::ranks;
use crate::store::{Folder, Limits, Source, text};
use crate::tokens::{self, Token, Type};
use crate::{Error, Kind, Options, Result};

pub(crate) const MODELS: [&str; 2] = ["tokenizer.model", "spiece.model"];
/// The name in models that were trained with fairseq, which numbers the pieces in its own way.
pub(crate) const FAIRSEQ_MODEL: &str = "sentencepiece.bpe.model";

/// What a model says besides its pieces.
#[derive(Debug)]
pub(crate) struct Spec {
    pub(crate) kind: Kind,
    pub(crate) bos: Option<usize>,
    pub(crate) eos: Option<usize>,
    pub(crate) pad: Option<usize>,
    pub(crate) add_dummy_prefix: bool,
    pub(crate) remove_extra_whitespaces: bool,
    pub(crate) charsmap: Vec<u8>,
}

pub(super) fn read(folder: &dyn Folder, _: &Configs, options: &Options) -> Result<Option<Base>> {
    for name in MODELS {
        let Some(source) = folder.open(name)? else { continue };
        let bytes = source.read_vec(0, source.size(), &options.limits)?;
        // Llama 3's file of the same name is tiktoken's.
        if !ranks::is_tiktoken(&bytes) {
            return Ok(Some(to_base(&*source, &bytes, &options.limits)?));
        }
    }
    Ok(None)
}

/// fairseq puts its own special tokens first and `<mask>` last, so the pieces' ids shift.
pub(super) fn read_fairseq(
    folder: &dyn Folder,
    configs: &Configs,
    options: &Options,
) -> Result<Option<Base>> {
    let Some(source) = folder.open(FAIRSEQ_MODEL)? else { return Ok(None) };
    // The tokens that fairseq has, and how many of the model's first pieces they replace.
    let (first, replaced): (&[&str], usize) = if configs.class_is(&["xlmroberta"]) {
        (&["<s>", "<pad>", "</s>", "<unk>"], 3)
    } else if configs.class_is(&["camembert"]) {
        (&["<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>", "<unk>NOTUSED"], 1)
    } else {
        let class = configs.tokenizer_class().unwrap_or("this tokenizer");
        return Err(Error::unsupported(format!("it is unknown how {class} numbers the pieces"))
            .in_file(source.name())
            .with_help(
                "load the tokenizer in transformers and save it, which writes tokenizer.json",
            ));
    };
    let bytes = source.read_vec(0, source.size(), &options.limits)?;
    let mut base = to_base(&*source, &bytes, &options.limits)?;
    let special = |text: &str| {
        let ty = if text == "<unk>" { Type::Unknown } else { Type::Control };
        Token { text: text.to_owned(), score: 0.0, ty }
    };
    let replaced = replaced.min(base.tokens.len());
    base.tokens.splice(..replaced, first.iter().copied().map(special));
    base.tokens.push(special("<mask>"));
    base.habits = Habits::FAIRSEQ;
    Ok(Some(base))
}

fn to_base(source: &dyn Source, bytes: &[u8], limits: &Limits) -> Result<Base> {
    let (pieces, spec) = parse(bytes, limits).map_err(|error| error.in_file(source.name()))?;
    let mut base = Base::new(spec.kind, source, pieces);
    base.spec = Some(spec);
    Ok(base)
}

fn parse(bytes: &[u8], limits: &Limits) -> Result<(Vec<Token>, Spec)> {
    text::refuse_lfs_pointer(bytes)?;
    // A model opens with its first piece.
    if bytes.first().is_some_and(|&tag| tag != 0x0a) {
        return Err(Error::unsupported("it is not a SentencePiece model")
            .with_help("put the model's `tokenizer.json` beside it"));
    }
    let (mut pieces, mut trainer, mut normalizer) = (Vec::new(), None, None);
    for field in Fields(bytes) {
        match field? {
            (1, Field::Bytes(piece)) => {
                tokens::check_len(pieces.len() + 1, limits)?;
                pieces.push(parse_piece(piece, pieces.len())?);
            }
            (2, Field::Bytes(message)) => trainer = Some(message),
            (3, Field::Bytes(message)) => normalizer = Some(message),
            _ => {}
        }
    }
    let (Some(trainer), Some(normalizer)) = (trainer, normalizer) else {
        return Err(Error::truncated("the settings that follow the pieces are missing"));
    };
    Ok((pieces, parse_spec(trainer, normalizer)?))
}

fn parse_piece(message: &[u8], id: usize) -> Result<Token> {
    let bad =
        |what| Error::malformed(format!("piece {id} {what}")).with_help("fetch the file again");
    let mut token = Token::normal("", 0.0);
    for field in Fields(message) {
        match field? {
            (1, Field::Bytes(text)) => {
                token.text = str::from_utf8(text).map_err(|_| bad("is not UTF-8"))?.into()
            }
            (2, Field::Float(score)) => token.score = score,
            (3, Field::Number(ty)) => {
                token.ty = Type::from_number(ty).ok_or_else(|| bad("has no known type"))?
            }
            _ => {}
        }
    }
    if token.text.is_empty() { Err(bad("is empty")) } else { Ok(token) }
}

fn parse_spec(trainer: &[u8], normalizer: &[u8]) -> Result<Spec> {
    let mut spec = Spec {
        kind: Kind::Unigram,
        bos: Some(1),
        eos: Some(2),
        pad: None,
        add_dummy_prefix: true,
        remove_extra_whitespaces: true,
        charsmap: Vec::new(),
    };
    // -1 means that there is no such token.
    let id = |number: u64| usize::try_from(number as i32).ok();
    for field in Fields(trainer) {
        match field? {
            (3, Field::Number(1)) => spec.kind = Kind::Unigram,
            (3, Field::Number(2)) => spec.kind = Kind::SentencePiece,
            (3, _) => return Err(Error::unsupported("GGUF cannot hold a word or character model")),
            (41, Field::Number(number)) => spec.bos = id(number),
            (42, Field::Number(number)) => spec.eos = id(number),
            (43, Field::Number(number)) => spec.pad = id(number),
            _ => {}
        }
    }
    for field in Fields(normalizer) {
        match field? {
            (2, Field::Bytes(charsmap)) => spec.charsmap = charsmap.to_vec(),
            (3, Field::Number(flag)) => spec.add_dummy_prefix = flag != 0,
            (4, Field::Number(flag)) => spec.remove_extra_whitespaces = flag != 0,
            _ => {}
        }
    }
    Ok(spec)
}

enum Field<'a> {
    Number(u64),
    Float(f32),
    Bytes(&'a [u8]),
    Other,
}

/// A message's fields, one at a time, so that the limits hold before a long list of pieces is in
/// memory.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes(&mut self, len: u64) -> Result<&'a [u8]> {
        let taken = usize::try_from(len).ok().and_then(|len| self.0.split_off(..len));
        taken.ok_or_else(|| Error::truncated("it ends inside a field"))
    }

    fn varint(&mut self) -> Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.bytes(1)?[0];
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(damaged())
    }

    fn field(&mut self) -> Result<(u64, Field<'a>)> {
        let tag = self.varint()?;
        let field = match tag & 7 {
            0 => Field::Number(self.varint()?),
            1 => self.bytes(8).map(|_| Field::Other)?,
            2 => Field::Bytes(self.varint().and_then(|len| self.bytes(len))?),
            5 => Field::Float(f32::from_le_bytes(self.bytes(4)?.as_chunks().0[0])),
            _ => return Err(damaged()),
        };
        Ok((tag >> 3, field))
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Result<(u64, Field<'a>)>;

    fn next(&mut self) -> Option<Self::Item> {
        (!self.0.is_empty()).then(|| self.field())
    }
}

fn damaged() -> Error {
    Error::malformed("the SentencePiece model is damaged").with_help("fetch the file again")
}
