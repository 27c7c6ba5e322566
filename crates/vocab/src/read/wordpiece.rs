//! WordPiece, as in BERT.
//!
//! WordPiece marks the pieces that go on with a word, with `##`. llama.cpp marks those that begin
//! one, with `▁`, so every token is respelled.

use super::Reader;
use super::lists::BERT_CLASSES;
use crate::keys;
use crate::tokens::{CONTINUES, SPACE, Type};

/// What is done to a text before it is cut into pieces.
#[derive(Clone, Copy)]
struct Normalizer {
    lowercase: bool,
    /// With `None`, accents go when the case does.
    strip_accents: Option<bool>,
    /// Whether each Chinese character is a word.
    split_chinese: bool,
}

impl Normalizer {
    const BERT: Self = Self { lowercase: true, strip_accents: None, split_chinese: true };

    fn strips_accents(self) -> bool {
        self.strip_accents.unwrap_or(self.lowercase)
    }
}

impl Reader<'_> {
    pub(super) fn describe_wordpiece(&mut self) {
        let followed = ["BertNormalizer", "BertPreTokenizer", "Lowercase", "NFD", "StripAccents"];
        self.check_steps(|name, _| followed.contains(&name));

        let normalizer = self.normalizer();
        self.metadata.insert(keys::LOWERCASE, normalizer.lowercase);
        self.metadata.insert(keys::STRIP_ACCENTS, normalizer.strips_accents());
        if !normalizer.split_chinese {
            self.metadata.insert(keys::ORIGINAL_SPLIT_CHINESE, false);
            self.inexact(
                "chinese-characters-split",
                "llama.cpp makes a word of each Chinese character, though `tokenize_chinese_chars` \
                 is off, so Chinese and Japanese text gets other ids",
            );
        }
        self.respell(normalizer.lowercase);
    }

    /// BERT's class in transformers follows the config, where that and `tokenizer.json` disagree.
    fn normalizer(&mut self) -> Normalizer {
        let stored = self.stored_normalizer();
        let has_json = self.base.json.is_some();
        if has_json && !self.configs.class_is(BERT_CLASSES) {
            return stored;
        }
        let lowercase = self.configs.flag("do_lower_case");
        if lowercase.is_none() && !stored.lowercase {
            self.warn(
                "tokenizer-files-disagree",
                "the tokenizer stays cased, as in tokenizer.json, but transformers lower-cases \
                 text unless tokenizer_config.json has `\"do_lower_case\": false`",
            );
        }
        let configured = Normalizer {
            lowercase: lowercase.unwrap_or(stored.lowercase),
            strip_accents: self.configs.flag("strip_accents"),
            split_chinese: self.configs.flag("tokenize_chinese_chars").unwrap_or(true),
        };
        let effects = |n: Normalizer| (n.lowercase, n.strips_accents(), n.split_chinese);
        if has_json && effects(configured) != effects(stored) {
            self.note(
                "tokenizer-files-disagree",
                "tokenizer.json and tokenizer_config.json normalise text differently; the config \
                 is followed, as in transformers",
            );
        }
        configured
    }

    fn stored_normalizer(&self) -> Normalizer {
        if self.base.json.is_none() {
            return Normalizer::BERT;
        }
        match self.base.step("BertNormalizer") {
            Some(bert) => Normalizer {
                lowercase: bert["lowercase"] != false,
                strip_accents: bert["strip_accents"].as_bool(),
                split_chinese: bert["handle_chinese_chars"] != false,
            },
            None => Normalizer {
                lowercase: self.base.step("Lowercase").is_some(),
                strip_accents: Some(self.base.step("StripAccents").is_some()),
                split_chinese: false,
            },
        }
    }

    fn respell(&mut self, lowercase: bool) {
        let model = self.base.json.as_ref().map(|json| &json.model);
        let mark = model.and_then(|model| model.continuing_subword_prefix.as_deref());
        let mark = mark.unwrap_or(CONTINUES);
        for (id, token) in self.base.tokens.iter_mut().enumerate() {
            if !matches!(token.ty, Type::Normal | Type::UserDefined) {
                continue;
            }
            let is_added = token.ty == Type::UserDefined;
            if is_added && lowercase {
                // The original looks for an added token in the normalised text.
                token.text = token.text.to_lowercase();
            }
            // No word can hold such a token. Unmarked, llama.cpp finds it in the raw text.
            let stays_unmarked = is_added && spans_words(&token.text);
            if id < self.own && token.text.starts_with(mark) {
                token.text.drain(..mark.len());
            } else if !stays_unmarked {
                token.text.insert_str(0, SPACE);
            }
        }
    }
}

/// Whether BERT would cut `text` in several words: at spaces, punctuation and Chinese characters.
fn spans_words(text: &str) -> bool {
    let is_chinese = |c| matches!(c, '\u{3400}'..='\u{9fff}' | '\u{20000}'..='\u{2fa1f}');
    let is_punctuation = |c: char| {
        c.is_ascii_punctuation()
            || matches!(c, '¡' | '§' | '«' | '¶' | '·' | '»' | '¿')
            || matches!(c, '\u{2010}'..='\u{205e}' | '\u{3001}'..='\u{3011}')
            || matches!(c, '\u{ff01}'..='\u{ff0f}')
    };
    let cuts = |c: char| c.is_whitespace() || is_punctuation(c) || is_chinese(c);
    text.chars().nth(1).is_some() && text.contains(cuts)
}
