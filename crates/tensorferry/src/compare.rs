//! `inspect` and `diff`, with what the recipes know of image and video models.

use tensorferry_diffusion::{family, in_one_layout};

use crate::{Diff, DiffOptions, InspectOptions, Inspection, Model, Result};

/// Describes a model.
pub fn inspect(model: &Model, options: &InspectOptions) -> Result<Inspection> {
    let mut inspection = tensorferry_compare::inspect(model, options)?;
    let recipe = [model].into_iter().chain(&model.components).find_map(family);
    inspection.family = recipe.map(|recipe| recipe.name().to_owned());
    Ok(inspection)
}

/// Compares two models in any formats, streaming, and explains what differs.
///
/// A model in FP8, GPTQ or the like is dequantised first, unless the other is packed alike. Image or
/// video models of one family are compared in one layout.
pub fn diff(a: &Model, b: &Model, options: &DiffOptions) -> Result<Diff> {
    match in_one_layout(a, b) {
        Some([a, b]) => tensorferry_compare::diff(&a, &b, options),
        None => tensorferry_compare::diff(a, b, options),
    }
}
