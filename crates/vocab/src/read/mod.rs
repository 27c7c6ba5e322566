//! From a Hugging Face folder to GGUF's metadata.
//!
//! A tokenizer is spread over up to ten files, which may disagree. Reading goes in steps:
//!
//! 1. [`base`] takes the model's own tokens from the best file that the folder has.
//! 2. [`added`] puts in the tokens that were added later, and the table is fitted to the embedding.
//! 3. [`roles`], [`frame`] and [`stops`] name the special tokens.
//! 4. [`byte_level`], [`pieces`] or [`wordpiece`] says how the algorithm prepares a text, and
//!    respells tokens where llama.cpp spells them otherwise.
//!
//! Wherever the files leave room, the rule is to do what transformers does.

pub(crate) mod added;
pub(crate) mod base;
mod byte_level;
pub(crate) mod chat;
pub(crate) mod config;
mod frame;
mod lists;
mod pieces;
pub(crate) mod ranks;
mod roles;
pub(crate) mod sentencepiece;
mod stops;
mod tokenizer_json;
mod wordpiece;

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use base::Base;
use config::Configs;
use serde_json::Value;
use tokenizer_json::Added;

use crate::store::{Array, Folder, Metadata, Notice, text};
use crate::tokens::{self, Token, Type};
use crate::{Error, Kind, Options, Result, Vocab, keys};

/// A tokenizer on its way to being metadata.
struct Reader<'a> {
    options: &'a Options,
    configs: Configs,
    base: Base,
    /// How many tokens the model had before any was added.
    own: usize,
    /// The added tokens that the files list, sorted by id.
    added: Vec<Added>,
    /// The chat templates, under their keys.
    templates: Metadata,
    metadata: Metadata,
}

pub(crate) fn read(folder: &dyn Folder, options: &Options) -> Result<Vocab> {
    let mut reader = Reader::new(folder, options)?;
    reader.templates = chat::read(folder, &reader.configs, &options.limits)?;
    // This comes first, because describing respells some tokens.
    let found = reader.find()?;
    reader.describe().map_err(|error| error.in_file(&reader.base.file))?;
    for (key, template) in &reader.templates {
        reader.metadata.insert(key, template.clone());
    }
    Ok(reader.finish(found))
}

pub(crate) fn find(folder: &dyn Folder, options: &Options) -> Result<Vec<usize>> {
    Reader::new(folder, options)?.find()
}

impl<'a> Reader<'a> {
    fn new(folder: &dyn Folder, options: &'a Options) -> Result<Self> {
        let configs = Configs::read(folder, &options.limits)?;
        let mut base = Base::read(folder, &configs, options)?;
        let own = base.tokens.len();
        let added = added::apply(&mut base, &configs, options);
        let added = added.map_err(|error| error.in_file(&base.file))?;
        Ok(Self {
            options,
            configs,
            base,
            own,
            added,
            templates: Metadata::new(),
            metadata: Metadata::new(),
        })
    }

    /// Says that ordinary text will get other ids, which stops a conversion.
    fn inexact(&mut self, code: &'static str, message: impl Into<String>) {
        self.base.notices.push(Notice::inexact(message).with_code(code));
    }

    fn warn(&mut self, code: &'static str, message: impl Into<String>) {
        self.base.notices.push(Notice::warning(message).with_code(code));
    }

    fn note(&mut self, code: &'static str, message: impl Into<String>) {
        self.base.notices.push(Notice::note(message).with_code(code));
    }

    fn find(&self) -> Result<Vec<usize>> {
        let mut ids = Vec::new();
        for text in &self.options.find {
            let Some(id) = self.base.id(text) else {
                return Err(Error::not_found(format!("the tokenizer has no token `{text}`"))
                    .in_file(&self.base.file)
                    .with_help("check that the tokenizer's files belong to this model"));
            };
            ids.push(id);
        }
        Ok(ids)
    }

    fn describe(&mut self) -> Result<()> {
        let kind = self.base.kind;
        self.metadata.insert(keys::MODEL, kind.model());
        self.metadata.insert(keys::PRE, "default");

        self.fit()?;
        self.describe_roles();
        self.describe_frame()?;
        self.describe_stops();
        match kind {
            Kind::Bpe => self.describe_byte_level()?,
            Kind::SentencePiece | Kind::SentencePiecePlain => self.describe_sentencepiece(),
            Kind::Gemma4 => self.describe_gemma4()?,
            Kind::Unigram => self.describe_unigram()?,
            Kind::WordPiece => self.describe_wordpiece(),
        }
        self.blank_repeats();
        if self.options.is_plain() {
            for (id, token) in self.base.tokens.iter_mut().enumerate() {
                if tokens::is_padding(&token.text, id) {
                    token.ty = Type::Unknown;
                }
            }
        }

        if let Some(cleans) = self.configs.flag("clean_up_tokenization_spaces") {
            self.metadata.insert(keys::CLEAN_SPACES, cleans);
        }
        if self.options.pre.is_some() && kind != Kind::Bpe {
            let kind = kind.name();
            let cause =
                format!("`pre` is ignored, because a {kind} tokenizer has no pre-tokenizer");
            self.warn("pre-tokenizer-ignored", cause);
        }
        self.check_stripping();
        Ok(())
    }

    /// Makes the table as long as the embedding.
    fn fit(&mut self) -> Result<()> {
        let Some(size) = self.options.size else { return Ok(()) };
        let tokens = &self.base.tokens;
        let len = tokens.len();
        let beyond: Vec<usize> =
            (size..len).filter(|&id| !tokens::is_padding(&tokens[id].text, id)).collect();
        let names = self.names(&beyond);
        if !beyond.iter().all(|&id| self.may_be_left_out(id)) {
            return Err(Error::invalid(format!(
                "the tokenizer has {len} tokens, but the embedding has {size} rows, \
                 none for {names}"
            ))
            .with_help(
                "check that the tokenizer belongs to this model; if tokens were added, call \
                 `resize_token_embeddings` and save the model again",
            ));
        }
        let stops = self.configs.stop_ids();
        let is_needed = |&id: &usize| {
            let has_role = |role| self.configs.named(role) == Some(&tokens[id].text);
            stops.contains(&id)
                || has_role("bos_token")
                || has_role("eos_token")
                || self.is_in_chats(id)
        };
        let needed: Vec<usize> = beyond.iter().copied().filter(is_needed).collect();
        if !needed.is_empty() {
            let cause = format!(
                "the model begins or ends its texts or chats with tokens beyond the embedding's \
                 {size} rows: {}; call `resize_token_embeddings` before training it",
                self.names(&needed)
            );
            self.inexact("tokens-without-rows", cause);
        }
        self.base.tokens.truncate(size);
        tokens::pad(&mut self.base.tokens, size, &self.options.limits)?;
        if !beyond.is_empty() {
            let cause =
                format!("added tokens beyond the embedding's {size} rows are left out: {names}");
            self.note("tokens-left-out", cause);
        } else if size > len {
            let cause = format!("the {len} tokens are padded to the embedding's {size} rows");
            self.note("tokens-padded", cause);
        }
        Ok(())
    }

    /// Whether a token may lack a row. Gemma 3's text models have none for the image token.
    fn may_be_left_out(&self, id: usize) -> bool {
        let is_own = id < self.own;
        match self.base.kind {
            Kind::Bpe | Kind::WordPiece => !is_own && !self.is_listed(id),
            // `tokenizer.json` may have added tokens among the model's own.
            _ => !is_own || self.base.spec.is_none() && self.is_listed(id),
        }
    }

    /// Whether a chat template spells this token.
    fn is_in_chats(&self, id: usize) -> bool {
        let Some(token) = self.base.tokens.get(id) else { return false };
        let mut templates = self.templates.iter().filter_map(|(_, template)| template.as_str());
        templates.any(|template| template.contains(&token.text))
    }

    /// Whether the files list this token as an added one.
    fn is_listed(&self, id: usize) -> bool {
        self.added.binary_search_by_key(&id, |token| token.id).is_ok()
    }

    /// Some tokens, for a message.
    fn names(&self, ids: &[usize]) -> String {
        text::list(ids.iter().map(|&id| &self.base.tokens[id].text))
    }

    /// Tells of the normalizers and pre-tokenizers that llama.cpp will not apply.
    fn check_steps(&mut self, is_followed: impl Fn(&str, &Value) -> bool) {
        let mut names = Vec::new();
        for step in self.base.steps() {
            let name = step["type"].as_str().unwrap_or("untyped");
            if !is_followed(name, step) {
                names.push(name);
            }
        }
        if !names.is_empty() {
            // Nearly all text is composed already.
            let is_rare = names.iter().all(|&name| name == "NFC");
            let names = text::list(names);
            let cause = format!(
                "llama.cpp does not apply the tokenizer's {names}, so some text gets other ids"
            );
            let notice = if is_rare { Notice::warning(cause) } else { Notice::inexact(cause) };
            self.base.notices.push(notice.with_code("tokenizer-step-lost"));
        }
    }

    fn check_stripping(&mut self) {
        // These drop that whitespace anyway.
        if matches!(self.base.kind, Kind::WordPiece | Kind::Unigram) {
            return;
        }
        let stripping = self.added.iter().filter(|token| token.lstrip || token.rstrip);
        let names = text::list(stripping.map(|token| &token.content));
        if !names.is_empty() {
            let cause = format!(
                "GGUF cannot say that these tokens take the whitespace beside them: {names}"
            );
            self.note("token-strip-lost", cause);
        }
    }

    /// llama.cpp aborts on a vocabulary that has a token twice.
    fn blank_repeats(&mut self) {
        let tokens = &self.base.tokens;
        // Sorting by a hash is as quick as a set of the texts, in less than half the memory.
        let hasher = RandomState::new();
        let hashes = tokens.iter().map(|token| hasher.hash_one(&token.text) as u32);
        let mut hashed: Vec<(u32, u32)> = hashes.zip(0..).collect();
        hashed.sort_unstable();
        let mut repeats = Vec::new();
        for alike in hashed.chunk_by(|a, b| a.0 == b.0).filter(|alike| alike.len() > 1) {
            let mut seen = HashSet::new();
            let ids = alike.iter().map(|&(_, id)| id as usize);
            repeats.extend(ids.filter(|&id| !seen.insert(&tokens[id].text)));
        }
        repeats.sort_unstable();
        if repeats.is_empty() {
            return;
        }
        let names = self.names(&repeats);
        self.warn(
            "tokens-repeated",
            format!("tokens with several ids keep only the first: {names}"),
        );
        for id in repeats {
            self.base.tokens[id] = Token::padding(id);
        }
    }

    fn finish(self, found: Vec<usize>) -> Vocab {
        let Base { kind, tokens, merges, notices, .. } = self.base;
        let mut metadata = self.metadata;
        let types = tokens.iter().map(|token| token.ty as i32);
        metadata.insert(keys::TYPES, Array::I32(types.collect()));
        if matches!(kind, Kind::SentencePiece | Kind::Unigram) {
            let scores = tokens.iter().map(|token| token.score);
            metadata.insert(keys::SCORES, Array::F32(scores.collect()));
        }
        // The texts take over the table's memory, and give back the rest before they are copied.
        let mut texts: Vec<String> = tokens.into_iter().map(|token| token.text).collect();
        texts.shrink_to_fit();
        metadata.insert(keys::TOKENS, texts);
        if matches!(kind, Kind::Bpe | Kind::Gemma4) {
            let merges = merges.pairs().map(tokens::join_merge);
            metadata.insert(keys::MERGES, Array::String(merges.collect()));
        }
        Vocab { metadata, notices, found }
    }
}
