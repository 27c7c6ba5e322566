//! The built-in `stop-tokens`. A GGUF has a key each for the token that ends a text, a turn and a
//! message, and a config lists them all under `eos_token_id`.

use serde_json::Value as Json;
use tensorferry_remap::{Built, Call};
use tensorferry_store::{Result, Value};

use super::settings::stored;

pub(super) fn stop_tokens(call: &Call<'_>) -> Result<Built> {
    let mut ids = Vec::new();
    for kind in ["eos", "eot", "eom"] {
        let id = stored(call, &format!("tokenizer.ggml.{kind}_token_id"));
        if !id.is_null() && !ids.contains(&id) {
            ids.push(id);
        }
    }
    // The tokenizer may know of more, and in their first order.
    if let Some(listed) = call.args.get("listed").and_then(Value::as_array) {
        let listed: Vec<Json> = listed.iter().map(|id| id.as_integer::<i64>().into()).collect();
        if !ids.is_empty() && ids.iter().all(|id| listed.contains(id)) {
            ids = listed;
        }
    }
    let ids = if ids.len() > 1 { ids.into() } else { ids.pop().unwrap_or(Json::Null) };
    let mut built = Built::default();
    built.json.insert("eos_token_id".into(), ids);
    Ok(built)
}
