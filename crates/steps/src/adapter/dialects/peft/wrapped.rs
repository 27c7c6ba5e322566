//! A whole model as it is while peft has it wrapped, which is what a trainer's shards hold.
//!
//! Each adapted layer has its own weight under `base_layer`, beside its pair. No loader takes that
//! for the model, so it is parted into a base and an adapter, and those are merged.

use std::collections::HashSet;

use serde_json::Value as Json;
use tensorferry_store::{Error, Model, Result, TensorStore};

use super::config::Config;
use super::{CONFIG, describe, parts_of, unwrapped};

/// Where verl notes the rank and alpha.
const VERL_SETTINGS: &str = "lora_train_meta.json";
/// Where it saves the adapter apart, if it does.
const VERL_CONFIG: &str = "lora_adapter/adapter_config.json";

/// What peft keeps for its own use: AdaLoRA's first rank, and the trained tokens' first rows.
const BOOKKEEPING: [&str; 2] = ["ranknum", "trainable_tokens_original"];

/// The merged model, if `model` is one that peft has wrapped. Any other is given back as it is.
///
/// The weights do not hold the adapter's alpha. Without a file that does, it is an error if the model
/// has a config, by which transformers would load it and find none of its weights.
pub fn merge_wrapped(mut model: Model) -> Result<Model> {
    if !is_wrapped(&model) {
        return Ok(model);
    }
    let path = model.path().to_owned();
    let Some(settings) = settings(&model)? else {
        // A model's own code may expect its adapters.
        if model.own_config()?.is_none_or(|config| config.get("auto_map").is_some()) {
            return Ok(model);
        }
        let error =
            Error::not_found("it is a model with an unmerged adapter, whose alpha is unknown");
        return Err(error.in_file(path).with_help(format!(
            "put its {CONFIG} beside the weights, with at least `peft_type`, `r` and `lora_alpha`; \
             or keep the tensors as they are with `options.recipe = none`"
        )));
    };

    let whole = model.take_tensors();
    let mut trained = model.successor();
    for (name, tensor) in &whole.tensors {
        let (parts, owner) = parts_of(name);
        if owner.is_some() {
            trained.tensors.insert(name, tensor.clone())?;
        } else if !parts.iter().any(|part| BOOKKEEPING.contains(part)) {
            let plain = base_name(&parts);
            model.insert_from(&plain, tensor, &whole, name)?;
            model.set_origin(&plain, whole.trace(&[name]));
        }
    }
    trained.notices.clear();
    model.files.remove(CONFIG);
    model.files.remove(VERL_SETTINGS);

    // Whatever the initialisation did to the base is in these weights, so any will do.
    let adapter = Config::new(settings, &trained).and_then(|config| describe(&trained, &config));
    adapter.map_err(|error| error.in_file(path))?.guarded()?.merge_into(model, 1.0)
}

/// Whether it has pairs under an adapter's name, and the weight of each one's layer.
fn is_wrapped(model: &Model) -> bool {
    if !model.names().any(|name| name.contains(".lora_")) {
        return false;
    }
    let (mut adapted, mut weighted) = (HashSet::new(), HashSet::new());
    for name in model.names() {
        let (parts, owner) = parts_of(name);
        match parts.iter().position(|part| part.starts_with("lora_")) {
            Some(_) if owner.is_none() => return false,
            Some(at) => adapted.extend([unwrapped(&parts[..at])]),
            None if name.ends_with("bias") => {}
            None => weighted.extend([base_name(&parts[..parts.len() - 1])]),
        }
    }
    adapted.is_subset(&weighted)
}

fn base_name(parts: &[&str]) -> String {
    let parts: Vec<_> = parts.iter().copied().filter(|part| *part != "original_module").collect();
    unwrapped(&parts)
}

/// The adapter's config, or what stands for it.
fn settings(model: &Model) -> Result<Option<Json>> {
    for file in [CONFIG, VERL_CONFIG] {
        if let Some(config) = model.json(file)? {
            return Ok(Some(config));
        }
    }
    match model.json(VERL_SETTINGS)? {
        // verl writes 0 for an alpha that it was not told.
        Some(mut noted) if noted["lora_alpha"].as_f64() > Some(0.0) => {
            noted["peft_type"] = "LORA".into();
            Ok(Some(noted))
        }
        _ => Ok(None),
    }
}
