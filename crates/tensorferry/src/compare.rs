//! `diff` and `inspect`, which see through a runtime's layout where that would mislead.
//!
//! A GGUF's names tell everyone that it is laid out for llama.cpp. An MLX folder has nearly the names
//! of transformers, with other values under some of them, so it is shown as it would be converted.

use std::collections::HashSet;

use tensorferry_compare::{self as compare, AdapterInfo, Overview};
use tensorferry_diffusion::{family, in_one_layout};

use crate::targets::{self, Target};
use crate::{ConvertOptions, Diff, DiffOptions, InspectOptions, Inspection, Model, Notice, Result};
use crate::{TensorStore, reach, steps, transform};

/// Compares two models in any formats, streaming, and explains what differs.
///
/// A model in FP8, GPTQ or the like is dequantised first, unless the other is packed alike. An MLX
/// folder is given transformers' layout, unless the other is one too. Image or video models of one
/// family are compared in one layout.
pub fn diff(a: &Model, b: &Model, options: &DiffOptions) -> Result<Diff> {
    if let Some([a, b]) = in_one_layout(a, b) {
        return compare::diff(&a, &b, options);
    }
    match (hidden_layout(a), hidden_layout(b)) {
        (Some(runtime), None) => compare::diff(&undone(a, runtime, "A"), b, options),
        (None, Some(runtime)) => compare::diff(a, &undone(b, runtime, "B"), options),
        _ => compare::diff(a, b, options),
    }
}

/// Describes a model. An MLX folder's tensors are given in transformers' layout, and its size and
/// its dtypes as they are stored.
pub fn inspect(model: &Model, options: &InspectOptions) -> Result<Inspection> {
    let mut inspection = match hidden_layout(model) {
        Some(runtime) => inspect_undone(model, runtime, options)?,
        None => compare::inspect(model, options)?,
    };
    let recipe = [model].into_iter().chain(&model.components).find_map(family);
    inspection.family = recipe.map(|recipe| recipe.name().to_owned());
    // One key is shown alone, so the tokenizer need not be read for it.
    if options.key.is_none() {
        inspection.adapter = AdapterInfo::of(model, &mut inspection.notices);
        inspection.model = Overview::of(model, &mut inspection.notices);
    }
    if let (Some(overview), None) = (&mut inspection.model, &inspection.adapter) {
        reach::add_targets(overview, model);
    }
    Ok(inspection)
}

fn inspect_undone(
    model: &Model,
    runtime: &dyn Target,
    options: &InspectOptions,
) -> Result<Inspection> {
    let mut plain = undone(model, runtime, "the model");
    plain.tensors.metadata_mut().clone_from(model.tensors.metadata());
    let mut inspection = compare::inspect(&plain, options)?;

    let chosen = Vec::from_iter(inspection.tensors.iter().map(|tensor| &tensor.name));
    let sources = HashSet::<String>::from_iter(plain.trace(&chosen).sources);
    let mut stored = model.clone();
    stored.tensors.retain(|name, _| sources.contains(name));
    let stored = compare::inspect(&stored, &InspectOptions::default())?;
    (inspection.bytes, inspection.dtypes) = (stored.bytes, stored.dtypes);
    inspection.quantisation = steps::scheme_of_codes(model);
    Ok(inspection)
}

/// The runtime whose layout the model has, if that is undone even for a lone file.
fn hidden_layout(model: &Model) -> Option<&'static dyn Target> {
    let runtime = targets::ALL.iter().copied().find(|target| target.has_layout_of(model))?;
    Some(runtime).filter(|runtime| runtime.is_reversed_for(false))
}

/// The model dequantised and in transformers' layout, or else as it is. A notice says which.
fn undone(model: &Model, runtime: &dyn Target, label: &str) -> Model {
    let options = ConvertOptions {
        dequantize: steps::scheme_of_codes(model).is_some(),
        ..ConvertOptions::default()
    };
    let runtime = runtime.name();
    match transform(model, &options).and_then(|plain| plain.rounded(None)) {
        Ok(mut plain) => {
            let message = format!("{label} is read with {runtime}'s layout undone");
            plain.notify(Notice::note(message).with_code("layout-undone"));
            plain
        }
        Err(error) => {
            let mut model = model.clone();
            let message = format!("{label} is read in {runtime}'s layout: {}", error.message());
            model.notify(Notice::warning(message).with_code("layout-kept"));
            model
        }
    }
}
