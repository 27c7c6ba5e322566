//! Byte-level BPEs that are stored as ranks: OpenAI's tiktoken files, and Mistral's `tekken.json`.
//!
//! Such a file lists strings of bytes, best first. It has no merges, because tiktoken joins
//! whichever two neighbours make the best token. Listing every way to make each token, in order of
//! rank, gives a list of merges that does the same.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::base::{Base, Habits};
use super::config::Configs;
use crate::pre::Pre;
use crate::store::{Folder, Limit, Limits, Notice, Source, json, text};
use crate::tokens::{self, Strings, Token, Type};
use crate::{Error, Kind, Options, Result, alphabet};

pub(crate) const TEKKEN_JSON: &str = "tekken.json";

/// The special tokens of a `tekken.json` that lists none, as the mistral-common package has them.
const TEKKEN_SPECIAL: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] \
    [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] \
    [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";

/// Models that ship a tiktoken file, and what only their own code says about it.
struct Family {
    /// How its tokenizer's class, or its model's type, begins.
    classes: &'static [&'static str],
    pre: &'static str,
    /// The tokens that follow the ranks, with spaces between.
    special: &'static str,
    /// The spare tokens after those: a prefix and its numbers.
    spare: (&'static str, std::ops::Range<usize>),
    roles: &'static [(&'static str, &'static str)],
    adds_bos: bool,
}

impl Family {
    /// One whose configs list its special tokens.
    const fn new(classes: &'static [&'static str], pre: &'static str) -> Self {
        Self { classes, pre, special: "", spare: ("", 0..0), roles: &[], adds_bos: false }
    }
}

const LLAMA3: Family = Family {
    special: "<|begin_of_text|> <|end_of_text|> <|reserved_special_token_0|> \
        <|reserved_special_token_1|> <|finetune_right_pad_id|> <|step_id|> <|start_header_id|> \
        <|end_header_id|> <|eom_id|> <|eot_id|> <|python_tag|> <|image|>",
    spare: ("reserved_special_token", 2..246),
    roles: &[("bos_token", "<|begin_of_text|>"), ("eos_token", "<|end_of_text|>")],
    adds_bos: true,
    ..Family::new(&["llama"], "llama-bpe")
};
const LLAMA4: Family = Family::new(&["llama4"], "llama4");
/// Llama 4's file has the same name as Llama 3's, and Meta ships both with no config.
const LLAMA4_RANKS: usize = 200_000;

static FAMILIES: [Family; 6] = [
    LLAMA4,
    LLAMA3,
    Family {
        special: "<|endoftext|> <|im_start|> <|im_end|>",
        spare: ("extra", 0..205),
        ..Family::new(&["qwen"], "qwen2")
    },
    Family {
        special: "<|endoftext|> <|startoftext|> <|bos|> <|eos|> <|pad|>",
        spare: ("extra", 0..204),
        ..Family::new(&["hytokenizer", "hunyuan"], "hunyuan")
    },
    Family::new(&["tiktokentokenizer", "kimi"], "kimi-k2"),
    Family::new(&["chatglm4", "glm"], "glm4"),
];

pub(crate) fn is_tiktoken_name(name: &str) -> bool {
    name == "tiktoken.model" || name.ends_with(".tiktoken")
}

/// Whether a file begins as a tiktoken file does: with base64, a space and a digit.
pub(super) fn is_tiktoken(bytes: &[u8]) -> bool {
    let start = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    let is_base64 = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+/=".contains(byte);
    let len = start.iter().take_while(is_base64).count();
    len >= 4 && matches!(start[len..], [b' ', b'0'..=b'9', ..])
}

pub(super) fn read_tiktoken(
    folder: &dyn Folder,
    configs: &Configs,
    options: &Options,
) -> Result<Option<Base>> {
    let names = folder.list("")?;
    let name = names.iter().find(|name| is_tiktoken_name(name));
    let source = match name {
        Some(name) => folder.open(name)?,
        None => folder.open("tokenizer.model")?,
    };
    let Some(source) = source else { return Ok(None) };
    let bytes = source.read_vec(0, source.size(), &options.limits)?;
    if name.is_none() && !is_tiktoken(&bytes) {
        return Ok(None);
    }
    let in_file = |error: Error| error.in_file(source.name());
    text::refuse_lfs_pointer(&bytes).map_err(in_file)?;
    let text = text::decode(bytes).map_err(in_file)?;
    let tokens = parse_tiktoken(&text, &options.limits).map_err(in_file)?;
    let mut base = with_merges(&*source, tokens, &options.limits).map_err(in_file)?;

    let Some(family) = family(configs, base.tokens.len()) else { return Ok(Some(base)) };
    base.habits = Habits { pre: Pre::named(family.pre), roles: family.roles, ..base.habits };
    if configs.decoder.is_empty() && configs.added_tokens.is_empty() {
        // Meta ships Llama's file with no config, but another model's config rules Llama out.
        let is_guess = configs.is_generic()
            && !configs.model_type().is_empty()
            && !configs.type_is(family.classes);
        add_special_tokens(&mut base, family, options.size, is_guess);
    }
    Ok(Some(base))
}

fn parse_tiktoken(text: &str, limits: &Limits) -> Result<Vec<Token>> {
    let mut tokens = Vec::new();
    for (line, number) in text.lines().zip(1..) {
        let mut words = line.split_whitespace();
        let Some(encoded) = words.next() else { continue };
        let rank = tokens.len();
        let has_rank = words.next().is_some_and(|word| word.parse() == Ok(rank));
        match decode(encoded) {
            Some(token) if has_rank => tokens.push(token),
            _ => return Err(damaged(format!("line {number} is not a token with the rank {rank}"))),
        }
        tokens::check_len(tokens.len(), limits)?;
    }
    Ok(tokens)
}

fn family(configs: &Configs, ranks: usize) -> Option<&'static Family> {
    if !configs.is_generic() {
        return FAMILIES.iter().find(|family| configs.class_is(family.classes));
    }
    // transformers' generic class takes any tiktoken file for Llama 3's.
    let llama = if ranks == LLAMA4_RANKS { &LLAMA4 } else { &LLAMA3 };
    Some(FAMILIES.iter().find(|family| configs.type_is(family.classes)).unwrap_or(llama))
}

/// Appends the special tokens that the family's code would, as far as the embedding has rows.
fn add_special_tokens(base: &mut Base, family: &Family, size: Option<usize>, is_guess: bool) {
    if family.special.is_empty() {
        let cause = "a tiktoken file holds no special tokens, and tokenizer_config.json lists none";
        base.notices.push(Notice::incomplete(cause).with_code("special-tokens-missing"));
        return;
    }
    let (prefix, numbers) = family.spare.clone();
    let spare = numbers.map(|number| format!("<|{prefix}_{number}|>"));
    let special = family.special.split(' ').map(String::from).chain(spare);
    let room = size.unwrap_or(usize::MAX).saturating_sub(base.tokens.len());
    base.tokens.extend(special.take(room).map(control));
    base.habits.adds_bos = family.adds_bos;
    let cause = format!(
        "a tiktoken file holds no special tokens, so it gets those of `{}` models",
        family.pre
    );
    let notice = if is_guess { Notice::inexact(cause) } else { Notice::note(cause) };
    base.notices.push(notice.with_code("special-tokens-assumed"));
}

#[derive(Deserialize)]
struct Tekken {
    config: TekkenConfig,
    vocab: Vec<TekkenToken>,
    special_tokens: Option<Vec<TekkenSpecial>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    /// With the special tokens. The file lists more ranks than the model uses.
    default_vocab_size: Option<usize>,
    default_num_special_tokens: Option<usize>,
}

#[derive(Deserialize)]
struct TekkenToken {
    rank: usize,
    token_bytes: String,
}

#[derive(Deserialize)]
struct TekkenSpecial {
    rank: usize,
    token_str: String,
}

pub(super) fn read_tekken(
    folder: &dyn Folder,
    _: &Configs,
    options: &Options,
) -> Result<Option<Base>> {
    let Some(source) = folder.open(TEKKEN_JSON)? else { return Ok(None) };
    let in_file = |error: Error| error.in_file(source.name());
    let tekken: Tekken = json::read(&*source, &options.limits)?;
    let tokens = tekken.tokens(&options.limits).map_err(in_file)?;
    let mut base = with_merges(&*source, tokens, &options.limits).map_err(in_file)?;
    base.habits = Habits {
        pre: Pre::splitting_by(&tekken.config.pattern),
        roles: &[
            ("bos_token", "<s>"),
            ("eos_token", "</s>"),
            ("unk_token", "<unk>"),
            ("pad_token", "<pad>"),
        ],
        adds_bos: true,
        ..Habits::default()
    };
    Ok(Some(base))
}

impl Tekken {
    /// The special tokens, and then the ranks.
    fn tokens(&self, limits: &Limits) -> Result<Vec<Token>> {
        let special = self.special_tokens()?;
        let reserved = self.config.default_num_special_tokens.unwrap_or(special.len());
        let size = self.config.default_vocab_size;
        let size = size.unwrap_or(reserved.saturating_add(self.vocab.len()));
        tokens::check_len(size, limits)?;
        if special.len() > reserved || reserved > size || size - reserved > self.vocab.len() {
            return Err(damaged("the counts in its `config` do not fit its lists of tokens"));
        }

        let mut tokens: Vec<Token> = special.into_iter().map(control).collect();
        tokens.extend((tokens.len()..reserved).map(|id| control(format!("<SPECIAL_{id}>"))));
        for (rank, entry) in self.vocab[..size - reserved].iter().enumerate() {
            match decode(&entry.token_bytes) {
                Some(token) if entry.rank == rank => tokens.push(token),
                _ => return Err(damaged(format!("it has no token with the rank {rank}"))),
            }
        }
        Ok(tokens)
    }

    fn special_tokens(&self) -> Result<Vec<String>> {
        let Some(listed) = &self.special_tokens else {
            return Ok(TEKKEN_SPECIAL.split(' ').map(String::from).collect());
        };
        let mut listed: Vec<&TekkenSpecial> = listed.iter().collect();
        listed.sort_by_key(|token| token.rank);
        if let Some(rank) = (0..listed.len()).find(|&rank| listed[rank].rank != rank) {
            return Err(damaged(format!("it has no special token with the rank {rank}")));
        }
        Ok(listed.iter().map(|token| token.token_str.clone()).collect())
    }
}

fn control(text: String) -> Token {
    Token { text, score: 0.0, ty: Type::Control }
}

fn decode(base64: &str) -> Option<Token> {
    let bytes = BASE64_STANDARD.decode(base64).ok()?;
    if bytes.is_empty() {
        return None;
    }
    Some(Token { text: alphabet::spell(&bytes), score: 0.0, ty: Type::Normal })
}

fn damaged(cause: impl Into<String>) -> Error {
    Error::malformed(cause).with_help("fetch the file again")
}

/// A tokenizer of these tokens, with the merges that their order implies.
fn with_merges(source: &dyn Source, tokens: Vec<Token>, limits: &Limits) -> Result<Base> {
    let ranked = || tokens.iter().filter(|token| token.ty == Type::Normal);
    let ranks: HashMap<&str, usize> = ranked().map(|token| token.text.as_str()).zip(0..).collect();
    let mut merges = Strings::default();
    let mut work: u64 = 0;
    let mut ways = Vec::new();
    for Token { text, .. } in ranked() {
        // Trying every split takes time as the square of the length.
        work = work.saturating_add((text.len() as u64).saturating_pow(2) / 2);
        limits.check(Limit::HeaderBytes, work)?;
        for (left, right) in tokens::splits(text) {
            if let Some(left_rank) = ranks.get(left)
                && let Some(right_rank) = ranks.get(right)
            {
                ways.push((left_rank, right_rank, left, right));
            }
        }
        ways.sort_unstable();
        for (_, _, left, right) in ways.drain(..) {
            merges.push(left);
            merges.push(right);
        }
    }
    let mut base = Base::new(Kind::Bpe, source, tokens);
    base.merges = merges;
    base.has_ranks = true;
    Ok(base)
}
