//! From a Hugging Face folder to GGUF's metadata.

pub(crate) mod added;
mod algorithm;
pub(crate) mod base;
pub(crate) mod chat;
pub(crate) mod config;
mod sentencepiece;
mod special;
mod tokenizer_json;

use std::collections::HashSet;

use base::Base;
use config::Configs;
use tokenizer_json::Added;

use crate::store::{Array, Folder, Metadata, Notice, text};
use crate::tokens::{self, Token, Type};
use crate::{Error, Kind, Options, Result, Vocab, keys};

/// A tokenizer on its way to being metadata.
struct Reader<'a> {
    options: &'a Options,
    configs: Configs,
    base: Base,
    metadata: Metadata,
}

pub(crate) fn read(folder: &dyn Folder, options: &Options) -> Result<Vocab> {
    let base = Base::read(folder, options.kind, &options.limits)?;
    let configs = Configs::read(folder, &options.limits)?;
    let templates = chat::read(folder, &configs, &options.limits)?;
    let file = base.file.clone();
    let mut reader = Reader { options, configs, base, metadata: Metadata::new() };
    reader.describe().map_err(|error| error.in_file(file))?;
    reader.metadata.extend(templates.iter().map(|(key, value)| (key, value.clone())));
    Ok(reader.finish())
}

impl Reader<'_> {
    fn warn(&mut self, message: impl Into<String>) {
        self.base.notices.push(Notice::warning(message));
    }

    fn describe(&mut self) -> Result<()> {
        let (kind, own) = (self.base.kind, self.base.tokens.len());
        let plain = self.options.kind == Some(Kind::SentencePiecePlain);
        self.metadata.extend([(keys::MODEL, kind.model()), (keys::PRE, "default")]);

        let added = added::apply(&mut self.base, &self.configs, plain, &self.options.limits)?;
        self.fit(own, &added)?;
        self.special_tokens()?;
        match kind {
            Kind::Bpe => self.byte_level_bpe()?,
            Kind::SentencePiece | Kind::SentencePiecePlain => self.sentencepiece(&added, plain),
            Kind::Unigram => self.unigram()?,
            Kind::WordPiece => self.wordpiece(),
        }
        self.blank_repeats();
        for (id, token) in self.base.tokens.iter_mut().enumerate() {
            if plain && tokens::is_padding(&token.text, id) {
                token.ty = Type::Unknown;
            }
        }

        self.metadata.extend(
            self.configs.flag("clean_up_tokenization_spaces").map(|on| (keys::CLEAN_SPACES, on)),
        );
        if self.options.pre.is_some() && kind != Kind::Bpe {
            self.warn(format!(
                "`pre` is ignored, because a {} tokenizer has no pre-tokenizer",
                kind.name()
            ));
        }
        // WordPiece and unigram models drop that whitespace anyway.
        let stripping =
            text::list(added.iter().filter(|t| t.lstrip || t.rstrip).map(|token| &token.content));
        if !stripping.is_empty() && matches!(kind, Kind::Bpe | Kind::SentencePiece) {
            let note = format!(
                "GGUF cannot say that these tokens take the whitespace beside them: {stripping}"
            );
            self.base.notices.push(Notice::note(note));
        }
        Ok(())
    }

    /// Makes the table as long as the embedding. The model has `own` tokens of its own.
    fn fit(&mut self, own: usize, added: &[Added]) -> Result<()> {
        let Some(size) = self.options.size else { return Ok(()) };
        let tokens = &mut self.base.tokens;
        let len = tokens.len();
        let listed: HashSet<usize> = added.iter().map(|token| token.id).collect();
        let beyond: Vec<usize> =
            (size..len).filter(|&id| !tokens::is_padding(&tokens[id].text, id)).collect();
        let names = text::list(beyond.iter().map(|&id| &tokens[id].text));
        let may_go = |id: &usize| match self.base.kind {
            Kind::Bpe | Kind::WordPiece => *id >= own && !listed.contains(id),
            _ => *id >= own || self.base.spec.is_none() && listed.contains(id),
        };
        if !beyond.iter().all(may_go) {
            let cause = format!(
                "the tokenizer has {len} tokens, but the embedding has {size} rows, none for {names}"
            );
            return Err(Error::invalid(cause).with_help(
                "check that the tokenizer belongs to this model; if tokens were added, call \
                 `resize_token_embeddings` and save the model again",
            ));
        }
        tokens.truncate(size);
        tokens::pad(tokens, size, &self.options.limits)?;
        if !beyond.is_empty() {
            self.warn(format!(
                "added tokens beyond the embedding's {size} rows are left out: {names}"
            ));
        } else if size > len {
            self.base.notices.push(Notice::note(format!(
                "the {len} tokens are padded to the embedding's {size} rows"
            )));
        }
        Ok(())
    }

    /// llama.cpp aborts on a vocabulary that has a token twice.
    fn blank_repeats(&mut self) {
        let tokens = &mut self.base.tokens;
        let mut seen = HashSet::with_capacity(tokens.len());
        let repeats: Vec<usize> =
            (0..tokens.len()).filter(|&id| !seen.insert(tokens[id].text.as_str())).collect();
        let names = text::list(repeats.iter().map(|&id| &tokens[id].text));
        for &id in &repeats {
            tokens[id] = Token::padding(id);
        }
        if !repeats.is_empty() {
            self.warn(format!("tokens with several ids keep only the first: {names}"));
        }
    }

    fn finish(self) -> Vocab {
        let Self { base: Base { kind, tokens, merges, notices, .. }, mut metadata, .. } = self;
        // Each list is collected straight into its shared allocation, so that none is ever held twice.
        metadata
            .insert(keys::TYPES, Array::I32(tokens.iter().map(|token| token.ty as i32).collect()));
        if matches!(kind, Kind::SentencePiece | Kind::Unigram) {
            metadata
                .insert(keys::SCORES, Array::F32(tokens.iter().map(|token| token.score).collect()));
        }
        metadata.insert(
            keys::TOKENS,
            Array::String(tokens.into_iter().map(|token| token.text).collect()),
        );
        if kind == Kind::Bpe {
            // The one space in a merge is the one between its halves; any other is spelled as a byte.
            let join = |(left, right): (&str, &str)| match left.contains(' ') || right.contains(' ')
            {
                true => [left, right].map(|half| half.replace(' ', "Ġ")).join(" "),
                false => [left, right].join(" "),
            };
            metadata.insert(keys::MERGES, Array::String(merges.pairs().map(join).collect()));
        }
        Vocab { metadata, notices }
    }
}
