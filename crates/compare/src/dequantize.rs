//! Choosing whether a quantised model is compared by its codes or by its weights.

use tensorferry_steps as steps;
use tensorferry_store::{Model, Notice, Result, TensorStore};

/// `model` as it would be written, and dequantised unless `other` has such codes too. `side` is its
/// letter.
pub(super) fn to_compare(model: &Model, other: &Model, side: &str) -> Result<Model> {
    let mut model = model.clone();
    let Some(own) = steps::scheme_of_codes(&model) else { return model.rounded(None) };
    let is_packed_alike = match steps::scheme_of_codes(other) {
        Some(theirs) => theirs == own,
        // A copy without its config names no scheme.
        None => model.names().all(|name| other.get(name).is_some()),
    };
    if is_packed_alike {
        return Ok(model);
    }
    let notice = match steps::dequantize(model.clone()) {
        Ok(mut plain) => {
            plain.notices = model.notices;
            model = plain;
            Notice::note(format!("{side} is dequantised from {own} to be compared"))
                .with_code("compared-unpacked")
        }
        Err(error) => {
            Notice::warning(format!("{side} is compared by its codes: {}", error.message()))
                .with_code("compared-packed")
        }
    };
    model.notify(notice);
    model.rounded(None)
}
