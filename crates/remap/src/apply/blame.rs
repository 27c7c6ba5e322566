//! Telling a fault of the config from one of the recipe.

use serde_json::Value as Json;
use tensorferry_store::text::list;
use tensorferry_store::{Error, Model};

/// An expression that met the wrong type is not at fault if the config has numbers in quotes.
pub(super) fn on_config(error: Error, model: Option<&Model>) -> Error {
    let Some(model) = model.filter(|_| error.message().contains("expected ")) else { return error };
    let Ok(Some(config)) = model.json("config.json") else { return error };
    let tables = [&config, &config["text_config"]].into_iter().filter_map(Json::as_object);
    let mut quoted = Vec::new();
    for (key, value) in tables.flatten() {
        let is_number = value.as_str().is_some_and(|text| text.trim().parse::<f64>().is_ok());
        if is_number && !key.contains("version") {
            quoted.push(format!("`{key}`"));
        }
    }
    if quoted.is_empty() {
        return error;
    }
    Error::malformed(format!("config.json has numbers in quotes: {}", list(quoted)))
        .in_file(model.path())
        .with_help("write them without quotes")
}
