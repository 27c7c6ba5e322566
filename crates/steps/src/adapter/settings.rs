//! The settings of a base's language model, which a multimodal config has one level down.

use serde_json::Value as Json;
use tensorferry_store::{Model, Result};

pub(super) fn get<'a>(config: &'a Json, key: &str) -> &'a Json {
    config["text_config"].get(key).unwrap_or(&config[key])
}

pub(super) fn set(model: &mut Model, key: &str, value: Json) -> Result<()> {
    model.edit_config(|config| {
        let Json::Object(config) = config else { return };
        let mut is_nested = false;
        if let Some(Json::Object(text)) = config.get_mut("text_config") {
            text.insert(key.to_owned(), value.clone());
            is_nested = true;
        }
        // transformers reads the tie at the top, where its default would tie them again.
        if !is_nested || config.contains_key(key) || value.is_boolean() {
            config.insert(key.to_owned(), value);
        }
    })
}
