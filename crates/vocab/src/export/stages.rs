//! What `tokenizer.json` does to a text before and after its model.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value as Json, json};

use super::{Algorithm, Export};
use crate::pre::{self, Pre};
use crate::store::{Array, Value};
use crate::tokens::{CONTINUES, SPACE};
use crate::{Result, keys};

impl Export<'_> {
    /// The normalizer, pre-tokenizer and decoder.
    pub(super) fn stages(&self) -> Result<[Json; 3]> {
        Ok(match self.algorithm {
            Algorithm::ByteLevel(pre) => self.byte_level_stages(pre),
            Algorithm::SentencePiece => self.sentencepiece_stages(),
            Algorithm::Unigram => self.unigram_stages()?,
            Algorithm::WordPiece => self.wordpiece_stages(),
        })
    }

    pub(super) fn post_processor(&self) -> Json {
        let [bos, eos] = self.frame();
        let special = |token: Option<(usize, &str)>, type_id: u8| {
            token.map(|(_, text)| json!({"SpecialToken": {"id": text, "type_id": type_id}}))
        };
        let text =
            |name: &str, type_id: u8| Some(json!({"Sequence": {"id": name, "type_id": type_id}}));
        // An EOS parts a pair, with a separator after it or none. Without one, each text has its BOS.
        let separator =
            self.special(keys::SEPARATOR).filter(|_| self.flag(keys::ADD_SEPARATOR) == Some(true));
        let between = if eos.is_some() { separator } else { bos };
        let first = [special(bos, 0), text("A", 0), special(eos, 0)];
        let second = [special(between, 1), text("B", 1), special(eos, 1)];
        let entry = |(id, text): (usize, &str)| {
            (text.to_owned(), json!({"id": text, "ids": [id], "tokens": [text]}))
        };
        json!({
            "type": "TemplateProcessing",
            "single": Json::from_iter(first.iter().flatten().cloned()),
            "pair": Json::from_iter(first.into_iter().chain(second).flatten()),
            "special_tokens": Json::from_iter([bos, eos, between].into_iter().flatten().map(entry)),
        })
    }

    fn byte_level_stages(&self, pre: &Pre) -> [Json; 3] {
        let normalizer = self.flag(keys::NFC).unwrap_or(pre.nfc).then(|| json!({"type": "NFC"}));
        [
            normalizer.into(),
            json!({"type": "Sequence", "pretokenizers": pre.steps()}),
            pre::byte_level(true),
        ]
    }

    fn sentencepiece_stages(&self) -> [Json; 3] {
        let replace =
            |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![replace(" ", SPACE)];
        let mut decoders =
            vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        let mut pre_tokenizer = Json::Null;
        if self.space_prefix() {
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
            match self.prepend_scheme() {
                Some(scheme) => {
                    pre_tokenizer = json!({
                        "type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false,
                    });
                    normalizers.clear();
                }
                None => normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE})),
            }
        }
        let normalizer = json!({"type": "Sequence", "normalizers": normalizers});
        [normalizer, pre_tokenizer, json!({"type": "Sequence", "decoders": decoders})]
    }

    fn unigram_stages(&self) -> Result<[Json; 3]> {
        let charsmap = match self.metadata.get(keys::CHARSMAP) {
            Some(Value::Array(Array::U8(bytes))) => Some(BASE64_STANDARD.encode(bytes)),
            Some(other) => return Err(keys::wrong_type(keys::CHARSMAP, other, "[u8]")),
            None => None,
        };
        let normalizer =
            charsmap.map(|map| json!({"type": "Precompiled", "precompiled_charsmap": map}));
        let scheme = if self.space_prefix() { "always" } else { "never" };
        let metaspace = json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": true});
        let collapses = self.flag(keys::REMOVE_EXTRA_WHITESPACES) == Some(true);
        let words = collapses.then(|| json!({"type": "WhitespaceSplit"}));
        let steps = Json::from_iter(words.into_iter().chain([metaspace.clone()]));
        Ok([normalizer.into(), json!({"type": "Sequence", "pretokenizers": steps}), metaspace])
    }

    fn wordpiece_stages(&self) -> [Json; 3] {
        let normalizer = json!({
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": true,
            "strip_accents": self.flag(keys::STRIP_ACCENTS),
            "lowercase": self.flag(keys::LOWERCASE).unwrap_or(true),
        });
        let decoder = json!({"type": "WordPiece", "prefix": CONTINUES, "cleanup": true});
        [normalizer, json!({"type": "BertPreTokenizer"}), decoder]
    }

    fn prepend_scheme(&self) -> Option<&str> {
        self.metadata
            .get(keys::PREPEND_SCHEME)?
            .as_str()
            .filter(|scheme| ["first", "always"].contains(scheme))
    }
}
