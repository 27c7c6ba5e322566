//! The float that a quantised model runs in.
//!
//! The kernels take activations of 16 bits, and loaders choose those by the config's dtype. So the
//! config, the scales and the plain matrices all get the same one.

use serde_json::Value as Json;
use tensorferry_store::{DType, Error, Model, Notice, Result};
use tensorferry_target::Request;
use tensorferry_target::packing::{LINEAR, half_of};

use crate::modules::is_number;

/// Some of vLLM's kernels for the MX types take only `bf16`, and transformers unpacks all three to that.
const ONLY_IN_BF16: [&str; 3] = ["nvfp4", "mxfp4", "mxfp8"];

/// Chooses the float, and gives it to the config and to the matrices that may stay plain.
pub(crate) fn settle(model: &mut Model, request: &Request) -> Result<DType> {
    let asked = request.dtype.as_deref().and_then(|name| name.parse::<DType>().ok());
    let asked = asked.filter(|dtype| dtype.is_plain_float());
    let mut types = request.dtype.iter().chain(request.tensor_types.iter().map(|(_, it)| it));
    let needs_bf16 = types.find(|name| ONLY_IN_BF16.contains(&&*name.to_ascii_lowercase()));
    let half = match (needs_bf16, asked) {
        (Some(name), Some(other)) if other != DType::BF16 => {
            let error = Error::unsupported(format!("a model with {name} cannot run in {other}"));
            return Err(error.with_help("pass `options.dtype = bf16`"));
        }
        (Some(_), _) => DType::BF16,
        (None, Some(half @ (DType::F16 | DType::BF16))) => half,
        (None, _) => half_of(model),
    };
    if request.quantises() {
        if asked.is_none() {
            round_matrices(model, half)?;
        }
        model.edit_config(|config| state_dtype(config, half))?;
    }
    Ok(half)
}

fn round_matrices(model: &mut Model, half: DType) -> Result<()> {
    let mut is_changed = false;
    for (name, tensor) in &model.tensors.clone() {
        let Some(dtype) = model.dtype_of(name).filter(|it| it.is_plain_float()) else { continue };
        // vLLM holds some routers and state-space parameters in f32.
        let is_small = name.split('.').any(is_number) && !model.has_mark(name, LINEAR);
        if dtype == half || tensor.shape().len() < 2 || (dtype == DType::F32 && is_small) {
            continue;
        }
        model.set(name, tensor.cast(DType::F32)?, half);
        is_changed = true;
    }
    if is_changed {
        let message = format!("the model will run in {half}, so its plain matrices are that too");
        model.notify(Notice::note(message).with_code("plain-matrices-rounded"));
    }
    Ok(())
}

/// A config from a GGUF has no dtype, and a multimodal one has one for each of its models.
fn state_dtype(config: &mut Json, half: DType) {
    let name = if half == DType::F16 { "float16" } else { "bfloat16" };
    let Json::Object(config) = config else { return };
    if !config.get("torch_dtype").is_some_and(Json::is_string) {
        config.insert("dtype".to_owned(), name.into());
    }
    let state = |section: &mut serde_json::Map<_, _>| {
        for key in ["dtype", "torch_dtype"] {
            if let Some(dtype @ Json::String(_)) = section.get_mut(key) {
                *dtype = name.into();
            }
        }
    };
    state(config);
    config.values_mut().filter_map(Json::as_object_mut).for_each(state);
}
