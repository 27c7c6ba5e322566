//! Single files as people have them, and as the recipes know them.
//!
//! A recipe knows the denoiser's tensors by their bare names. A file may have a prefix on those, and
//! may be a whole checkpoint, with a VAE and text encoders. [`unwrap`] takes the prefix off, and puts
//! `others/` before the names of the rest, which the recipes pass on. [`wrap`] undoes that.

use std::collections::BTreeSet;

use tensorferry_steps::schemes::comfyui::PREFIXES;
use tensorferry_store::text::{count, list};
use tensorferry_store::{Model, Notice, Result, TensorStore};

use crate::family;

const OTHERS: &str = "others/";
/// The prefix that every loader knows.
const USUAL_PREFIX: &str = PREFIXES[0];
/// The other models of a checkpoint, for one whose denoiser has no prefix to tell it from them.
const OTHER_MODELS: [&str; 8] = [
    "vae.",
    "audio_vae.",
    "vocoder.",
    "first_stage_model.",
    "text_encoders.",
    "text_embedding_projection.",
    "cond_stage_model.",
    "conditioner.",
];

/// The header's key for the settings of some families, as JSON.
pub(crate) const HEADER: &str = "config";
/// The file in which a recipe finds those.
const HEADER_FILE: &str = "header.json";
/// The keys that tell of the bytes that were read.
const STALE_KEYS: [&str; 4] = [
    "general.architecture",
    "general.file_type",
    "general.quantization_version",
    "modelspec.hash_sha256",
];

/// The model as a reverse recipe expects it, where the denoiser's names begin with `prefix`.
pub(crate) fn unwrap(mut model: Model, prefix: &str) -> Result<Model> {
    let old = model.take_tensors();
    for (name, tensor) in &old.tensors {
        let is_other = OTHER_MODELS.iter().any(|start| name.starts_with(start));
        let new = match name.strip_prefix(prefix).filter(|_| !is_other) {
            Some(bare) => bare.to_owned(),
            None => format!("{OTHERS}{name}"),
        };
        model.insert_from(&new, tensor, &old, name)?;
        model.set_origin(&new, old.trace(&[name]));
    }

    family::keep_own_files(&mut model);
    if let Some(header) = old.metadata().get(HEADER) {
        let header = header.to_string();
        // Trainers keep text of their own under this key.
        if header.starts_with('{') {
            model.files.write(HEADER_FILE, header);
        }
    }
    for key in STALE_KEYS {
        model.tensors.metadata_mut().remove(key);
    }
    Ok(model)
}

/// A whole checkpoint with its own names again. A denoiser alone stays bare.
pub(crate) fn wrap(model: Model) -> Result<Model> {
    if !model.names().any(|name| name.starts_with(OTHERS)) {
        return Ok(model);
    }
    with_prefix(model, USUAL_PREFIX)
}

/// The model as it was before [`unwrap`] took `prefix` off.
pub(crate) fn with_prefix(mut model: Model, prefix: &str) -> Result<Model> {
    let whole_name = |name: &str| match name.strip_prefix(OTHERS) {
        Some(other) => other.to_owned(),
        None if name.starts_with(USUAL_PREFIX) => name.to_owned(),
        None => format!("{prefix}{name}"),
    };
    let old = model.take_tensors();
    for (name, tensor) in &old.tensors {
        model.insert_from(&whole_name(name), tensor, &old, name)?;
    }
    for names in model.hints.marks.values_mut() {
        names.retain(|name| !name.starts_with(OTHERS));
        *names = names.iter().map(|name| whole_name(name)).collect();
    }
    Ok(model)
}

/// The names that the tensors of other models than the denoiser will have.
pub(crate) fn others(model: &Model) -> impl Iterator<Item = &str> {
    model.names().filter_map(|name| name.strip_prefix(OTHERS))
}

/// The flaw of a single file made from the `denoiser` of a `pipeline`, if ComfyUI would take a UNet that
/// predicts something else for one that predicts noise.
pub fn lost_prediction(pipeline: &Model, denoiser: &Model) -> Result<Option<Notice>> {
    let scheduler = pipeline.json("scheduler/scheduler_config.json")?.unwrap_or_default();
    let prediction = scheduler["prediction_type"].as_str().unwrap_or("epsilon");
    if prediction == "epsilon" || !family::is_unet(denoiser) {
        return Ok(None);
    }
    let message = format!(
        "the scheduler has `{prediction}`, for which a UNet's file has no place, so it would be \
         sampled wrongly unless ComfyUI's node ModelSamplingDiscrete says so"
    );
    Ok(Some(Notice::inexact(message).with_code("prediction-lost")))
}

/// Takes out what is not the denoiser, and the tensors that `is_extra`, as a flaw of `output`.
pub(crate) fn leave_others_out(model: &mut Model, output: &str, is_extra: impl Fn(&str) -> bool) {
    let (mut left_out, mut patterns) = (BTreeSet::new(), BTreeSet::new());
    for name in model.names().filter(|name| name.starts_with(OTHERS) || is_extra(name)) {
        left_out.insert(name.to_owned());
        patterns.insert(match name.strip_prefix(OTHERS).unwrap_or(name).split_once('.') {
            Some((first, _)) if name.starts_with(OTHERS) => format!("{first}.*"),
            Some((first, _)) => format!("*{first}.*"),
            None => name.trim_start_matches(OTHERS).to_owned(),
        });
    }
    if left_out.is_empty() {
        return;
    }
    model.tensors.retain(|name, _| !left_out.contains(name));
    let mut message = format!(
        "{output} holds only the denoiser, and the file has {} besides; to leave them out, \
         `options.filter.exclude` each of {}",
        count(left_out.len(), "tensor"),
        list(patterns),
    );
    if left_out.contains(&format!("{OTHERS}v_pred")) {
        message += "; `v_pred` says that it predicts velocity, which its sampler must then be told";
    }
    model.notify(Notice::incomplete(message).with_code("other-models"));
    model.dropped.extend(left_out.iter().map(|name| name.trim_start_matches(OTHERS).to_owned()));
}
