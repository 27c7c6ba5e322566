//! A GGUF's tokens, checked, and spelled as `tokenizer.json` spells them.

use std::borrow::Cow;
use std::collections::HashSet;

use super::special::BERT_TOKENS;
use crate::store::{Array, Metadata, Value};
use crate::tokens::{self, CONTINUES, SPACE, Type};
use crate::{Error, Kind, Result, alphabet, keys};

pub(super) struct Table<'a> {
    /// Without the padding at the end.
    pub(super) texts: Cow<'a, [String]>,
    /// With the padding, like every other list in the file.
    pub(super) types: Vec<Type>,
}

impl<'a> Table<'a> {
    pub(super) fn new(metadata: &'a Metadata, kind: Kind) -> Result<Self> {
        let mut texts = strings(metadata, keys::TOKENS)?;
        let types = types(metadata, texts.len())?;
        while let [before @ .., last] = texts
            && tokens::is_padding(last, before.len())
        {
            texts = before;
        }
        let mut table = Self { texts: Cow::Borrowed(texts), types };
        match kind {
            Kind::WordPiece => table.respell_as_wordpiece(),
            Kind::Bpe => table.respell_whitespace(),
            _ => {}
        }

        let mut seen = HashSet::with_capacity(table.texts.len());
        if let Some(text) = table.texts.iter().find(|&text| !seen.insert(text)) {
            let cause = format!("`{}` has the token `{text}` twice", keys::TOKENS);
            return Err(Error::malformed(cause));
        }
        Ok(table)
    }

    /// Each token's id, text and type.
    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, &str, Type)> {
        self.texts.iter().enumerate().map(|(id, text)| (id, text.as_str(), self.types[id]))
    }

    /// llama.cpp marks the pieces that begin a word, and WordPiece those that go on with one.
    fn respell_as_wordpiece(&mut self) {
        for (text, &ty) in self.texts.to_mut().iter_mut().zip(&self.types) {
            let is_special = BERT_TOKENS.iter().any(|(_, special)| special == text);
            if let Some(word) = text.strip_prefix(SPACE) {
                *text = word.to_owned();
            } else if ty == Type::Normal && !is_special {
                *text = format!("{CONTINUES}{text}");
            }
        }
    }

    /// llama.cpp's converter decodes a byte's token if it is listed as added, as Falcon3's line
    /// feed is. The merges still spell it, and no text with that byte could do without it.
    fn respell_whitespace(&mut self) {
        for plain in [" ", "\t", "\n", "\r"] {
            let spelled = alphabet::spell(plain.as_bytes());
            if let Some(id) = self.texts.iter().position(|text| text == plain)
                && !self.texts.contains(&spelled)
            {
                self.texts.to_mut()[id] = spelled;
                self.types[id] = Type::Normal;
            }
        }
    }

    /// Whether GPT-2's regex could have made these tokens. It never joins punctuation to a letter
    /// or a line feed after it, as the later ones do, apart from contractions such as `'s`.
    pub(super) fn fits_gpt2(&self) -> bool {
        let is_joined = |text: &str| match text.strip_prefix(['.', ',', '(', '_']) {
            Some(rest) => rest.starts_with(|c: char| c.is_ascii_alphabetic() || c == 'Ċ'),
            None => false,
        };
        !self.iter().any(|(_, text, ty)| ty == Type::Normal && is_joined(text))
    }
}

pub(super) fn strings<'a>(metadata: &'a Metadata, key: &str) -> Result<&'a [String]> {
    match metadata.get(key) {
        Some(Value::Array(Array::String(items))) => Ok(items),
        Some(Value::Array(Array::Bytes(_))) => {
            Err(Error::unsupported(format!("`{key}` is not UTF-8, which JSON needs")))
        }
        Some(other) => Err(keys::wrong_type(key, other, "[string]")),
        None => Err(keys::missing(key)),
    }
}

/// The types of `len` tokens. One that is not stated, or not known, is normal.
pub(super) fn types(metadata: &Metadata, len: usize) -> Result<Vec<Type>> {
    if metadata.get(keys::TYPES).is_none() {
        return Ok(vec![Type::Normal; len]);
    }
    per_token(metadata, keys::TYPES, len, |value| {
        Some(value.as_integer().and_then(Type::from_number).unwrap_or(Type::Normal))
    })
}

/// A list of numbers that has one for each of `len` tokens.
pub(super) fn per_token<T>(
    metadata: &Metadata,
    key: &str,
    len: usize,
    read: impl Fn(Value) -> Option<T>,
) -> Result<Vec<T>> {
    let value = metadata.get(key).ok_or_else(|| keys::missing(key))?;
    let wrong_type = || keys::wrong_type(key, value, "a list of numbers");
    let items = value.as_array().ok_or_else(wrong_type)?;
    if items.len() != len {
        let cause = format!("`{key}` has {} items for {len} tokens", items.len());
        return Err(Error::malformed(cause));
    }
    items.iter().map(|item| read(item).ok_or_else(wrong_type)).collect()
}
