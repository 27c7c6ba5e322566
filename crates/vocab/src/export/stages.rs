//! What `tokenizer.json` does to a text before and after its model.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value as Json, json};

use super::{Algorithm, Export};
use crate::pre::{self, Pre};
use crate::store::{Array, Value};
use crate::tokens::{CONTINUES, SPACE};
use crate::{Result, keys};

/// A stage that does nothing is null.
pub(super) struct Stages {
    pub(super) normalizer: Json,
    pub(super) pre_tokenizer: Json,
    pub(super) decoder: Json,
}

/// A template of `TemplateProcessing`. Its pieces belong to the first or the second text.
#[derive(Default)]
struct Template {
    pieces: Vec<Json>,
    special_tokens: serde_json::Map<String, Json>,
}

impl Template {
    fn push_text(&mut self, name: &str, segment: u8) {
        self.pieces.push(json!({"Sequence": {"id": name, "type_id": segment}}));
    }

    fn push_token(&mut self, token: Option<(usize, &str)>, segment: u8) {
        let Some((id, text)) = token else { return };
        self.pieces.push(json!({"SpecialToken": {"id": text, "type_id": segment}}));
        let entry = json!({"id": text, "ids": [id], "tokens": [text]});
        self.special_tokens.insert(text.to_owned(), entry);
    }
}

impl Export<'_> {
    pub(super) fn stages(&self) -> Result<Stages> {
        Ok(match self.algorithm {
            Algorithm::ByteLevel(pre) => self.byte_level_stages(pre),
            Algorithm::SentencePiece | Algorithm::Gemma4 => self.sentencepiece_stages(),
            Algorithm::Unigram => self.unigram_stages()?,
            Algorithm::WordPiece => self.wordpiece_stages(),
        })
    }

    pub(super) fn post_processor(&self) -> Json {
        let (leading, trailing) = (self.leading(), self.trailing());
        let mut template = Template::default();
        template.push_token(leading, 0);
        template.push_text("A", 0);
        template.push_token(trailing, 0);
        let single = template.pieces.clone();

        // An EOS parts a pair, with a separator after it or none. Without one, each text has a BOS.
        if trailing.is_none() {
            template.push_token(leading, 1);
        } else if self.flag(keys::ADD_SEPARATOR) == Some(true) {
            template.push_token(self.token(keys::SEPARATOR), 1);
        }
        template.push_text("B", 1);
        template.push_token(trailing, 1);
        json!({
            "type": "TemplateProcessing",
            "single": single,
            "pair": template.pieces,
            "special_tokens": template.special_tokens,
        })
    }

    fn byte_level_stages(&self, pre: &Pre) -> Stages {
        let mut normalizer = Json::Null;
        if self.flag(keys::NFC).unwrap_or(pre.nfc) {
            normalizer = json!({"type": "NFC"});
        }
        let mut steps = pre.steps();
        // After another step, the space would go before every word.
        if let [only] = &mut steps[..] {
            only["add_prefix_space"] = self.has_space_prefix().into();
        }
        let pre_tokenizer = json!({"type": "Sequence", "pretokenizers": steps});
        Stages { normalizer, pre_tokenizer, decoder: pre::byte_level(true) }
    }

    fn sentencepiece_stages(&self) -> Stages {
        let mut normalizers = vec![replace(" ", SPACE)];
        let mut pre_tokenizer = Json::Null;
        let mut decoders =
            vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if self.has_space_prefix() {
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
            match self.metadata.get(keys::PREPEND_SCHEME).and_then(Value::as_str) {
                Some(scheme @ ("first" | "always")) => {
                    pre_tokenizer = metaspace(scheme, false);
                    normalizers.clear();
                }
                _ => normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE})),
            }
        }
        Stages {
            normalizer: json!({"type": "Sequence", "normalizers": normalizers}),
            pre_tokenizer,
            decoder: json!({"type": "Sequence", "decoders": decoders}),
        }
    }

    fn unigram_stages(&self) -> Result<Stages> {
        let normalizer = match self.metadata.get(keys::CHARSMAP) {
            Some(Value::Array(Array::U8(bytes))) => {
                let charsmap = BASE64_STANDARD.encode(bytes);
                json!({"type": "Precompiled", "precompiled_charsmap": charsmap})
            }
            Some(other) => return Err(keys::wrong_type(keys::CHARSMAP, other, "[u8]")),
            None => Json::Null,
        };
        let metaspace = metaspace(if self.has_space_prefix() { "always" } else { "never" }, true);
        let mut steps = vec![metaspace.clone()];
        if self.flag(keys::REMOVE_EXTRA_WHITESPACES) == Some(true) {
            steps.insert(0, json!({"type": "WhitespaceSplit"}));
        }
        let pre_tokenizer = json!({"type": "Sequence", "pretokenizers": steps});
        Ok(Stages { normalizer, pre_tokenizer, decoder: metaspace })
    }

    fn wordpiece_stages(&self) -> Stages {
        Stages {
            normalizer: json!({
                "type": "BertNormalizer",
                "clean_text": true,
                "handle_chinese_chars": self.flag(keys::ORIGINAL_SPLIT_CHINESE).unwrap_or(true),
                "strip_accents": self.flag(keys::STRIP_ACCENTS),
                "lowercase": self.flag(keys::LOWERCASE).unwrap_or(true),
            }),
            pre_tokenizer: json!({"type": "BertPreTokenizer"}),
            decoder: json!({"type": "WordPiece", "prefix": CONTINUES, "cleanup": true}),
        }
    }
}

fn replace(from: &str, to: &str) -> Json {
    json!({"type": "Replace", "pattern": {"String": from}, "content": to})
}

fn metaspace(scheme: &str, split: bool) -> Json {
    json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": split})
}
