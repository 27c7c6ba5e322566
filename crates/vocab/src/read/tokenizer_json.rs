//! `tokenizer.json`. It can be tens of megabytes, so tokens and merges go straight into compact
//! lists.

use std::collections::HashSet;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::store::Limits;
use crate::tokens::{self, SPACE, Strings, Token};
use crate::{Error, Kind, Result};

#[derive(Debug, Deserialize)]
pub(crate) struct TokenizerJson {
    #[serde(default)]
    pub(crate) added_tokens: Vec<Added>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    #[serde(default)]
    decoder: Value,
    pub(crate) model: TokenizerModel,
}

/// A token that is matched in the text before the model sees it.
#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Added {
    pub(crate) id: usize,
    pub(crate) content: String,
    #[serde(default)]
    pub(crate) special: bool,
    #[serde(default)]
    pub(crate) lstrip: bool,
    #[serde(default)]
    pub(crate) rstrip: bool,
}

#[derive(Debug, Deserialize)]
pub(crate) struct TokenizerModel {
    /// Old files leave it out.
    r#type: Option<String>,
    pub(crate) vocab: Entries,
    pub(crate) merges: Option<Merges>,
    pub(crate) unk_token: Option<String>,
    pub(crate) unk_id: Option<usize>,
    pub(crate) continuing_subword_prefix: Option<String>,
    pub(crate) end_of_word_suffix: Option<String>,
    pub(crate) ignore_merges: Option<bool>,
    byte_fallback: Option<bool>,
}

impl TokenizerJson {
    pub(crate) fn normalizers(&self) -> Vec<&Value> {
        flatten(&self.normalizer, "normalizers")
    }

    pub(crate) fn pre_tokenizers(&self) -> Vec<&Value> {
        flatten(&self.pre_tokenizer, "pretokenizers")
    }

    pub(crate) fn post_processors(&self) -> Vec<&Value> {
        flatten(&self.post_processor, "processors")
    }

    pub(crate) fn unknown_id(&self, tokens: &[Token]) -> Option<usize> {
        match (self.model.unk_id, &self.model.unk_token) {
            (Some(id), _) if id < tokens.len() => Some(id),
            (_, Some(text)) => tokens::find(tokens, text),
            _ => None,
        }
    }

    /// The texts that a pre-tokenizer lists and sets apart.
    pub(crate) fn isolated_texts(&self) -> HashSet<String> {
        self.pre_tokenizers().into_iter().filter_map(literals).flatten().collect()
    }

    /// The algorithm, given the vocabulary that was taken out of the model.
    pub(crate) fn kind(&self, vocab: &Entries) -> Result<Kind> {
        let model = &self.model;
        let implied = match model {
            TokenizerModel { merges: Some(_), .. } => "BPE",
            _ if !vocab.scores.is_empty() => "Unigram",
            TokenizerModel { continuing_subword_prefix: Some(_), .. } => "WordPiece",
            _ => "WordLevel",
        };
        match model.r#type.as_deref().unwrap_or(implied) {
            "BPE" if self.is_sentencepiece() => Ok(Kind::SentencePiece),
            "BPE" => Ok(Kind::Bpe),
            "Unigram" => Ok(Kind::Unigram),
            "WordPiece" => Ok(Kind::WordPiece),
            other => Err(Error::unsupported(format!("GGUF cannot hold a `{other}` tokenizer"))
                .with_help("it holds BPE, Unigram and WordPiece")),
        }
    }

    fn is_sentencepiece(&self) -> bool {
        let steps = [self.normalizers(), self.pre_tokenizers(), flatten(&self.decoder, "decoders")]
            .concat();
        let marks_spaces = |step: &&Value| step["type"] == "Metaspace" || step["content"] == SPACE;
        !steps.iter().any(|step| step["type"] == "ByteLevel")
            && (self.model.byte_fallback == Some(true) || steps.iter().any(marks_spaces))
    }
}

/// The texts that a `Split` step sets apart, if its regex is only a list of them.
pub(crate) fn literals(step: &Value) -> Option<Vec<String>> {
    if step["behavior"] != "Isolated" {
        return None;
    }
    let mut texts = Vec::new();
    let mut text = String::new();
    let mut characters = step["pattern"]["Regex"].as_str()?.chars();
    while let Some(character) = characters.next() {
        match character {
            '|' => texts.push(std::mem::take(&mut text)),
            // An escaped letter is a class of characters.
            '\\' => text.push(characters.next().filter(|c| !c.is_ascii_alphanumeric())?),
            '.' | '^' | '$' | '*' | '+' | '?' | '(' | '[' | '{' => return None,
            _ => text.push(character),
        }
    }
    texts.push(text);
    Some(texts)
}

/// The steps of a stage, with each `Sequence` opened. The JSON parser bounds the depth.
fn flatten<'a>(stage: &'a Value, list: &str) -> Vec<&'a Value> {
    match &stage[list] {
        Value::Array(steps) => steps.iter().flat_map(|step| flatten(step, list)).collect(),
        _ if stage.is_null() => Vec::new(),
        _ => vec![stage],
    }
}

/// A map from token to id, or a list of tokens with their scores.
#[derive(Debug, Default)]
pub(crate) struct Entries {
    texts: Strings,
    ids: Vec<u32>,
    scores: Vec<f32>,
}

impl Entries {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (usize, &str)> {
        self.texts.iter().enumerate().map(|(index, text)| match self.ids.get(index) {
            Some(&id) => (id as usize, text),
            None => (index, text),
        })
    }

    /// The tokens by id, with padding in the gaps.
    pub(crate) fn to_tokens(&self, limits: &Limits) -> Result<Vec<Token>> {
        let len = self.iter().map(|(id, _)| id.saturating_add(1)).max().unwrap_or(0);
        tokens::check_len(len, limits)?;
        let mut table: Vec<Option<Token>> = std::iter::repeat_with(|| None).take(len).collect();
        for (id, text) in self.iter() {
            let token = Token::normal(text, self.scores.get(id).copied().unwrap_or(0.0));
            if let Some(other) = table[id].replace(token) {
                return Err(Error::malformed(format!(
                    "`{}` and `{text}` both have the id {id}",
                    other.text
                )));
            }
        }
        let fill = |(id, token): (usize, Option<Token>)| match token {
            Some(token) if !tokens::is_padding(&token.text, id) => token,
            _ => Token::padding(id),
        };
        Ok(table.into_iter().enumerate().map(fill).collect())
    }
}

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a vocabulary")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while map.next_key_seed(Push(&mut self.texts))?.is_some() {
            self.ids.push(map.next_value()?);
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some((text, score)) = list.next_element::<(String, f32)>()? {
            self.texts.push(&text);
            self.scores.push(score);
        }
        Ok(self)
    }
}

/// The left and right half of each merge, in turn.
#[derive(Debug, Default)]
pub(crate) struct Merges(pub(crate) Strings);

impl<'de> Deserialize<'de> for Merges {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Merges {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while list.next_element_seed(PushMerge(&mut self.0))?.is_some() {}
        Ok(self)
    }
}

/// Appends one string.
struct Push<'a>(&'a mut Strings);

impl<'de> DeserializeSeed<'de> for Push<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for Push<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a token")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.0.push(text);
        Ok(())
    }
}

/// Appends the halves of `"left right"` or `["left", "right"]`.
struct PushMerge<'a>(&'a mut Strings);

impl<'de> DeserializeSeed<'de> for PushMerge<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for PushMerge<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a merge of two tokens")
    }

    fn visit_str<E: de::Error>(self, merge: &str) -> Result<(), E> {
        let halves = tokens::split_merge(merge);
        let (left, right) =
            halves.ok_or_else(|| E::invalid_value(de::Unexpected::Str(merge), &self))?;
        self.0.push(left);
        self.0.push(right);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut halves: A) -> Result<(), A::Error> {
        for read in 0..2 {
            halves
                .next_element_seed(Push(self.0))?
                .ok_or_else(|| de::Error::invalid_length(read, &self))?;
        }
        Ok(())
    }
}
