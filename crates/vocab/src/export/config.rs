//! `tokenizer_config.json`: the special tokens by name, and the chat templates.

use serde_json::{Value as Json, json};

use super::{Algorithm, Export};
use crate::keys;

impl Export<'_> {
    pub(super) fn config(&self) -> Json {
        // This class takes `tokenizer.json` as it is, where a model's own class would rebuild it.
        let mut config = json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "add_bos_token": self.leading().is_some(),
            "add_eos_token": self.trailing().is_some(),
            "add_prefix_space": self.has_space_prefix(),
            "clean_up_tokenization_spaces": self.flag(keys::CLEAN_SPACES).unwrap_or(false),
        });
        if let Some(length) = self.number(keys::MAX_LENGTH) {
            config["model_max_length"] = length.into();
        }
        if let Algorithm::WordPiece = self.algorithm {
            if self.number(keys::SEGMENTS) > Some(1) {
                config["model_input_names"] =
                    json!(["input_ids", "token_type_ids", "attention_mask"]);
            }
            if let Some((_, text)) = self.leading() {
                config["cls_token"] = text.into();
            }
        }
        for (role, key) in keys::ROLES {
            if let Some((_, text)) = self.token(key) {
                config[role] = text.into();
            }
        }
        match self.chat_templates()[..] {
            [] => {}
            [("default", template)] => config["chat_template"] = template.into(),
            ref named => {
                let entry = |(name, text): &(&str, &str)| json!({"name": name, "template": text});
                config["chat_template"] = named.iter().map(entry).collect();
            }
        }
        config
    }

    fn number(&self, key: &str) -> Option<u64> {
        self.metadata.get(key)?.as_integer()
    }

    /// Each template, after its name.
    fn chat_templates(&self) -> Vec<(&str, &str)> {
        let mut templates = Vec::new();
        for (key, value) in self.metadata {
            let Some(rest) = key.strip_prefix(keys::CHAT_TEMPLATE) else { continue };
            let Some(template) = value.as_str() else { continue };
            if rest.is_empty() {
                templates.push(("default", template));
            } else if let Some(name) = rest.strip_prefix('.') {
                templates.push((name, template));
            }
        }
        templates
    }
}
