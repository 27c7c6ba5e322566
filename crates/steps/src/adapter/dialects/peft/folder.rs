//! Telling an adapter's folder from a model's, and from one that has both.

use tensorferry_store::{Error, Folder, Model, Notice, Result, TensorStore};

use super::CONFIG;
use crate::adapter::diffusion;

/// What peft calls an adapter's weights, in the order in which it looks for them.
const WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// Whether these are the tensors of an adapter, and not a whole model's.
pub fn is_adapter(model: &Model) -> Result<bool> {
    // A merged model's folder often keeps the adapter's config, so that alone does not tell.
    let is_wrapped = |name: &str| name.starts_with("base_model.");
    let has_factors = model.names().any(|name| name.contains(".lora_"));
    let is_like_one = has_factors || (!model.tensors.is_empty() && model.names().all(is_wrapped));
    Ok((is_like_one && model.files.open(CONFIG)?.is_some()) || diffusion::is_all_of(model))
}

/// The error for an adapter where a whole model is needed. It names the base, and the ways on.
pub fn adapter_alone(adapter: &Model) -> Error {
    let config = adapter.json(CONFIG).ok().flatten().unwrap_or_default();
    let named = config["base_model_name_or_path"].as_str().or(config["model"].as_str());
    let named = named.filter(|name| !name.is_empty());
    let message = match named {
        Some(base) => format!("it is an adapter for `{base}`, and not a whole model"),
        None => "it is an adapter, and not a whole model".to_owned(),
    };
    let base = match named {
        // `owner/name` is a repository, unless it is a folder here.
        Some(base) if is_repository(base) => format!("hf://{base}"),
        Some(base) => base.to_owned(),
        None => "BASE".to_owned(),
    };
    let path = adapter.path();
    Error::invalid(message).in_file(path).with_help(format!(
        "name its base with `options.base = {base}`, which merges it or makes an adapter for the runtime; \
         or give the base as the input, with `options.lora = {path}`"
    ))
}

fn is_repository(name: &str) -> bool {
    name.matches('/').count() == 1
        && !name.starts_with(['/', '.', '~'])
        && !std::path::Path::new(name).exists()
}

/// The file of an adapter that lies in the folder of the whole model `model`, if one does.
pub fn adapter_beside(model: &Model) -> Result<Option<&'static str>> {
    if !model.files.is_own_folder() {
        return Ok(None);
    }
    let names = model.files.list("")?;
    let has = |wanted: &&str| names.iter().any(|name| name == wanted);
    match WEIGHTS.into_iter().find(has) {
        Some(file) if has(&CONFIG) && !is_adapter(model)? => Ok(Some(file)),
        _ => Ok(None),
    }
}

/// The flaw of a model with an [adapter beside it](adapter_beside), which transformers would apply.
pub fn unmerged_adapter(model: &Model) -> Result<Option<Notice>> {
    let Some(file) = adapter_beside(model)? else { return Ok(None) };
    let message = format!(
        "the folder also has an adapter, {file}, and does not say whether that is merged already; \
         merge it with `options.lora = {}`, or take the weights as they are with \
         `options.allow_incomplete`",
        model.path()
    );
    Ok(Some(Notice::incomplete(message).with_code("adapter-beside")))
}
