//! The table of tokens, by id.

use std::collections::{HashMap, HashSet};

use crate::Result;
use crate::store::{Limit, Limits};

/// SentencePiece's stand-in for a space.
pub(crate) const SPACE: &str = "▁";
/// What WordPiece puts before a piece that goes on with a word.
pub(crate) const CONTINUES: &str = "##";

/// Gemma 4's special tokens for thinking and for calling tools. llama.cpp's chat parser must see
/// them in the output, so GGUF has them as user-defined.
pub(crate) const GEMMA4_SHOWN: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

/// A token's type. The numbers are SentencePiece's, which GGUF took over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

impl Type {
    pub(crate) fn from_number(number: u64) -> Option<Self> {
        [Self::Normal, Self::Unknown, Self::Control, Self::UserDefined, Self::Unused, Self::Byte]
            .into_iter()
            .find(|&candidate| candidate as u64 == number)
    }
}

#[derive(Debug)]
pub(crate) struct Token {
    pub(crate) text: String,
    pub(crate) score: f32,
    pub(crate) ty: Type,
}

impl Token {
    pub(crate) fn normal(text: &str, score: f32) -> Self {
        Self { text: text.to_owned(), score, ty: Type::Normal }
    }

    /// What stands for an id that has no token.
    pub(crate) fn padding(id: usize) -> Self {
        Self { text: format!("[PAD{id}]"), score: -10000.0, ty: Type::Unused }
    }

    pub(crate) fn is_merged(&self) -> bool {
        is_merged(&self.text, self.ty)
    }
}

/// Whether a BPE has to make this token from others.
pub(crate) fn is_merged(text: &str, ty: Type) -> bool {
    ty == Type::Normal && text.chars().nth(1).is_some()
}

/// Every way to cut `text` in two.
pub(crate) fn splits(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.char_indices().skip(1).map(|(at, _)| text.split_at(at))
}

/// Whether `text` is that of [`Token::padding`].
pub(crate) fn is_padding(text: &str, id: usize) -> bool {
    text.strip_prefix("[PAD")
        .and_then(|rest| rest.strip_suffix(']'))
        .is_some_and(|n| n.parse() == Ok(id))
}

/// Fails if a table of `len` tokens would take more memory than a header may.
pub(crate) fn check_len(len: usize, limits: &Limits) -> Result<()> {
    const BYTES_PER_TOKEN: u64 = 64;
    limits.check(Limit::HeaderBytes, (len as u64).saturating_mul(BYTES_PER_TOKEN))
}

/// Pads `tokens` to at least `len`.
pub(crate) fn pad(tokens: &mut Vec<Token>, len: usize, limits: &Limits) -> Result<()> {
    check_len(len, limits)?;
    tokens.extend((tokens.len()..len).map(Token::padding));
    Ok(())
}

/// The id of the token `text`.
pub(crate) fn find(tokens: &[Token], text: &str) -> Option<usize> {
    tokens.iter().position(|token| token.text == text)
}

/// The ids of those of `texts` that are tokens, in one pass.
pub(crate) fn find_all<'a>(tokens: &[Token], texts: &[&'a str]) -> HashMap<&'a str, usize> {
    let wanted: HashSet<&str> = texts.iter().copied().collect();
    let mut ids = HashMap::new();
    for (id, token) in tokens.iter().enumerate() {
        if let Some(&text) = wanted.get(token.text.as_str()) {
            ids.entry(text).or_insert(id);
        }
    }
    ids
}

/// Many short strings in one allocation, which takes a fifth of the memory of a `Vec<String>`.
#[derive(Debug, Default)]
pub(crate) struct Strings {
    text: String,
    ends: Vec<usize>,
}

impl Strings {
    pub(crate) fn push(&mut self, string: &str) {
        self.text.push_str(string);
        self.ends.push(self.text.len());
    }

    fn len(&self) -> usize {
        self.ends.len()
    }

    fn get(&self, index: usize) -> &str {
        let start = if index == 0 { 0 } else { self.ends[index - 1] };
        &self.text[start..self.ends[index]]
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// The strings two by two.
    pub(crate) fn pairs(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        (0..self.len() / 2).map(|pair| (self.get(2 * pair), self.get(2 * pair + 1)))
    }
}

/// A merge as GGUF has it. The one space is that between its halves; any other is spelled as a
/// byte.
pub(crate) fn join_merge((left, right): (&str, &str)) -> String {
    if left.contains(' ') || right.contains(' ') {
        return [left, right].map(|half| half.replace(' ', "Ġ")).join(" ");
    }
    [left, right].join(" ")
}

/// The halves of a merge that is written as `"left right"`.
pub(crate) fn split_merge(merge: &str) -> Option<(&str, &str)> {
    merge
        .split_once(' ')
        .filter(|(left, right)| !left.is_empty() && !right.is_empty() && !right.contains(' '))
}
