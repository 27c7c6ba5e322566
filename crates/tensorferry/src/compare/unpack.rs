//! Choosing whether a quantised model is compared by its codes or by its weights.

use std::borrow::Cow;

use tensorferry_steps as steps;

use crate::inspect::scheme;
use crate::{Model, Notice, TensorStore};

/// `model` with plain weights, unless `other` has such codes too. `side` is its letter.
pub(super) fn to_compare<'a>(model: &'a Model, other: &Model, side: &str) -> Cow<'a, Model> {
    let Some(own) = scheme(model) else { return Cow::Borrowed(model) };
    let is_packed_alike = match scheme(other) {
        Some(theirs) => theirs == own,
        // A copy without its config names no scheme.
        None => model.names().all(|name| other.get(name).is_some()),
    };
    if is_packed_alike {
        return Cow::Borrowed(model);
    }
    let mut model = model.clone();
    let notice = match steps::dequantize(model.contents.clone()) {
        Ok(mut plain) => {
            plain.checkpoint.notices.clone_from(&model.checkpoint().notices);
            model.contents = plain;
            Notice::note(format!("{side} is unpacked from {own} to be compared"))
                .with_code("compared-unpacked")
        }
        Err(error) => {
            Notice::warning(format!("{side} is compared by its codes: {}", error.message()))
                .with_code("compared-packed")
        }
    };
    model.contents.notify(notice);
    Cow::Owned(model)
}
