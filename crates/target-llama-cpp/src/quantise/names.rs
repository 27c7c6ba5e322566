//! What GGUF's names and keys say of a model.

use tensorferry_store::{Metadata, Value};

/// Whether this is a table in which tokens are looked up.
pub(super) fn is_embedding(name: &str) -> bool {
    matches!(name, "token_embd.weight" | "per_layer_token_embd.weight")
}

/// The `N` of a name that starts with `blk.N.`.
pub(super) fn layer(name: &str) -> Option<u64> {
    name.strip_prefix("blk.")?.split('.').next()?.parse::<u32>().ok().map(u64::from)
}

/// One of the architecture's settings, such as `block_count`.
pub(super) fn number(metadata: &Metadata, key: &str) -> Option<f64> {
    let architecture = metadata.get("general.architecture")?.as_str()?;
    metadata.get(&format!("{architecture}.{key}")).and_then(Value::as_f64)
}
