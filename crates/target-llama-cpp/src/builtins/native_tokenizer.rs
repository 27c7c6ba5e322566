//! From a tokenizer as its makers ship it, in one file of their own, to transformers' files.

use std::sync::Arc;

use tensorferry_remap::{Built, Call};
use tensorferry_store::Files;
use tensorferry_vocab::{Options, Vocab};

use tensorferry_store::{Result, Source, Value};

/// Writes `tokenizer.json` and its config, and gives the special ids. With no tokenizer to read,
/// it gives nothing.
pub(super) fn convert(call: &Call<'_>) -> Result<Built> {
    let mut built = Built::default();
    let Some(file) = find(call)? else { return Ok(built) };
    let mut folder = Files::none(file.name());
    let name = if file.name().ends_with(".json") { "tekken.json" } else { "tokenizer.model" };
    folder.replace(name, file);

    let mut options = Options::default();
    options.size = call.args.get("size").and_then(Value::as_integer);
    options.limits = call.limits.clone();
    let vocab = Vocab::read(&folder, &options)?;
    let exported = vocab.export()?;
    built.files = exported.files;
    built.notices = [vocab.notices(), &exported.notices].concat();

    let ids = vocab.config_ids();
    built.values.insert("size", vocab.len() as u64);
    built.values.extend(ids.bos.map(|id| ("bos_token_id", id as u64)));
    built.values.insert("eos_token_ids", Vec::from_iter(ids.eos.iter().map(|&id| id as u64)));
    Ok(built)
}

fn find(call: &Call<'_>) -> Result<Option<Arc<dyn Source>>> {
    let (None, Some(folder)) = (&call.input.file, &call.input.folder) else {
        return Ok(call.input.file.clone());
    };
    // Mistral puts a version after the name, as in `tokenizer.model.v3`.
    let is_tokenizer = |name: &String| name == "tekken.json" || name.starts_with("tokenizer.model");
    match folder.list("")?.into_iter().find(is_tokenizer) {
        Some(name) => folder.open(&name),
        None => Ok(None),
    }
}
