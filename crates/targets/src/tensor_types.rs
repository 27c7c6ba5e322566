//! The user's own choices of type for some tensors, which win over any other.

use std::fmt::Display;

use tensorferry_remap::NameFilter;
use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{Error, ErrorKind, Model, Notice, Result, Tensor, TensorMap, TensorStore};

use crate::Request;

/// The type that the first of the request's matching patterns gives each tensor, if any does.
///
/// `parse` reads a type's name. `fit` gives the nearest type that a tensor can have, or `None` if
/// the runtime needs that tensor as it is.
pub fn tensor_types<T: Copy + Display + PartialEq>(
    model: &Model,
    request: &Request,
    parse: impl Fn(&str) -> Result<T>,
    fit: impl Fn(T, &str, &Tensor) -> Option<T>,
    notices: &mut Vec<Notice>,
) -> Result<Vec<Option<T>>> {
    let mut chosen = vec![None; model.tensors.len()];
    for (pattern, dtype) in &request.tensor_types {
        let dtype = parse(&dtype.to_ascii_lowercase())?;
        let matched = matches(pattern, model)?;
        let (mut kept, mut uneven, mut used) = (Vec::new(), Vec::new(), false);
        for ((name, tensor), chosen) in model.tensors.iter().zip(&mut chosen) {
            if matched.get(name).is_none() {
                continue;
            }
            match fit(dtype, name, tensor) {
                None => kept.push(name),
                Some(_) if chosen.is_some() => {}
                Some(fitting) => {
                    if fitting != dtype {
                        uneven.push(format!("{name} as {fitting}"));
                    }
                    (*chosen, used) = (Some(fitting), true);
                }
            }
        }

        if kept.len() == matched.len() {
            let names = folded_list(kept);
            return Err(Error::invalid(format!(
                "the `options.tensor_types` pattern `{pattern}` matches only tensors that must keep their type: {names}"
            ))
            .with_help(
                "the runtime needs norms, biases, routers and convolutions as they are, and has no \
                 kernel for some shapes",
            ));
        }
        if !used {
            let message = format!(
                "`options.tensor_types = {pattern}={dtype}` does nothing, since the first pattern that \
                 matches a tensor wins"
            );
            notices.push(Notice::warning(message).with_code("tensor-type-unused"));
        }
        if !kept.is_empty() {
            let (number, names) = (count(kept.len(), "tensor"), folded_list(kept));
            let message =
                format!("`{pattern}` also matches {number} that cannot be {dtype}: {names}");
            notices.push(Notice::note(message).with_code("tensor-type-skipped"));
        }
        if !uneven.is_empty() {
            let (number, names) = (count(uneven.len(), "tensor"), folded_list(uneven));
            let message = format!(
                "`{pattern}` matches {number} with rows that are not whole blocks of {dtype}: {names}"
            );
            notices.push(Notice::warning(message).with_code("tensor-type-fallback"));
        }
    }
    Ok(chosen)
}

/// The tensors that the pattern matches, of which there must be one.
fn matches(pattern: &str, model: &Model) -> Result<TensorMap> {
    match NameFilter::new().include(pattern)?.apply(model.clone()) {
        Ok(matched) if !matched.tensors.is_empty() => return Ok(matched.tensors),
        Err(error) if error.kind() == ErrorKind::Limit => return Err(error),
        _ => {}
    }
    // llama-quantize's patterns match any part of a name.
    let help = if model.names().any(|name| name.contains(pattern)) {
        format!("a pattern matches a whole name, so write `*{pattern}*`")
    } else {
        format!("a pattern matches a whole name of the output: {}", folded_list(model.names()))
    };
    let message = format!("the `options.tensor_types` pattern `{pattern}` matches no tensor");
    Err(Error::invalid(message).with_help(help))
}
