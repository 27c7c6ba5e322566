//! Reading settings as transformers means them, from a config or from a GGUF's metadata.

use serde_json::Value as Json;
use tensorferry_remap::Call;
use tensorferry_store::Value;

/// Python's truth, by which a config's flags are read: null, 0 and what is empty are false.
pub(super) fn is_true(json: &Json) -> bool {
    match json {
        Json::Null => false,
        Json::Bool(flag) => *flag,
        Json::Number(number) => number.as_f64() != Some(0.0),
        Json::String(text) => !text.is_empty(),
        Json::Array(items) => !items.is_empty(),
        Json::Object(entries) => !entries.is_empty(),
    }
}

/// The first that is not null, or else null.
pub(super) fn first_of<'a>(values: &[&'a Json]) -> &'a Json {
    values.iter().copied().find(|value| !value.is_null()).unwrap_or(&Json::Null)
}

/// An argument that is a table, or null if it was not given.
pub(super) fn table<'a>(call: &'a Call<'_>, name: &str) -> &'a Json {
    call.json.get(name).unwrap_or(&Json::Null)
}

/// One value of the input's metadata as a config would have it, or null if there is none.
pub(super) fn stored(call: &Call<'_>, key: &str) -> Json {
    match call.input.store.and_then(|store| store.metadata().get(key)) {
        None | Some(Value::Array(_)) => Json::Null,
        Some(Value::Bool(flag)) => (*flag).into(),
        // By its shortest digits, so that 0.1 goes back into a config as 0.1.
        Some(Value::F32(number)) => number.to_string().parse::<f64>().ok().into(),
        Some(Value::F64(number)) => (*number).into(),
        Some(value) => match value.as_integer::<i64>() {
            Some(number) => number.into(),
            None => value.to_string().into(),
        },
    }
}
