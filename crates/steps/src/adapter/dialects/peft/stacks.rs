//! `target_parameters`: one pair of matrices for a whole stack of experts.
//!
//! A is `[experts * rank, inputs]`, one expert after another. B is `[outputs, rank * experts]`, with
//! the experts interleaved.

use std::sync::Arc;

use tensorferry_store::{Error, Result, Tensor};

use super::config::Config;
use crate::adapter::{Layer, Order, Pair};
use crate::arithmetic::{Held, matrix_shape};

/// The order in which experts declare their parameters, and so in which peft wraps them.
const DECLARED: [&str; 4] = ["gate_up_proj", "gate_proj", "up_proj", "down_proj"];

/// The parameter of `module` that a pair is for, unless it is for an ordinary layer's weight.
///
/// The pair's name does not say. The first parameter's wrapper is the innermost, which shows as one
/// more `base_layer`, or `depth`, for each later parameter.
pub(super) fn parameter_of(module: &str, depth: usize, config: &Config) -> Result<Option<String>> {
    let mut parameters = config.parameters_of(module);
    let place = |parameter: &&str| DECLARED.iter().position(|known| known == parameter);
    // A bare `down_proj` among the targets says nothing of a module that is not the experts.
    if !module.ends_with("experts") {
        parameters.retain(|parameter| place(parameter).is_none());
    }
    if parameters.is_empty() {
        return Ok(None);
    }
    let is_ordered = parameters.len() == 1 || parameters.iter().all(|p| place(p).is_some());
    parameters.sort_by_key(place);
    match parameters.iter().rev().nth(depth) {
        Some(parameter) if is_ordered => Ok(Some(format!("{module}.{parameter}"))),
        _ => Err(Error::unsupported(format!(
            "it is not known which of the `target_parameters` {parameters:?} it is for"
        ))),
    }
}

/// The pair for `parameter`, with its experts first.
pub(super) fn pair(
    parameter: String,
    [a, b]: [Tensor; 2],
    sources: Vec<String>,
    config: &Config,
    held: &Arc<Held>,
) -> Result<Pair> {
    let ([a_rows, inputs], [outputs, b_columns]) = (matrix_shape(&a)?, matrix_shape(&b)?);
    if a_rows != b_columns {
        let message = format!("{:?} and {:?} cannot be multiplied", b.shape(), a.shape());
        return Err(Error::malformed(message));
    }
    let stated = config.rank(&parameter) as usize;
    let rank = if a_rows.is_multiple_of(stated) { stated.min(a_rows) } else { a_rows };
    let scale = config.scale(&parameter, rank)?;
    let experts = a_rows / rank;
    if experts == 1 {
        return Ok(Pair::new(
            parameter,
            Layer::Tensor(Order::OutputsFirst),
            [a, b],
            scale,
            sources,
        ));
    }

    let a = a.reshape(&[experts, rank, inputs])?;
    // One expert's values are spread over all of B, so reading them apart would read it for each.
    let b = held.hold(&b.reshape(&[outputs, rank, experts])?.permute(&[2, 0, 1])?)?;
    // At first peft always took a stack's rows for its inputs, and 0.19.0 had the test the wrong way round.
    let order = match &config.release()[..] {
        [0, 19, 0] => Order::Opposite,
        release if release < &[0, 19][..] => Order::InputsFirst,
        _ => Order::Declared,
    };
    Ok(Pair::new(parameter, Layer::Tensor(order), [a, b], scale, sources))
}
