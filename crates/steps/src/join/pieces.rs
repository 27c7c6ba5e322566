//! Putting a tensor together from rectangular pieces.

use std::collections::BTreeMap;

use tensorferry_store::{DType, Result, Tensor};

use super::copies::{Agreement, Whole, first_copy};
use super::folder::mismatch;

/// A part of a tensor, and the index in the whole of its first element.
pub(super) struct Piece {
    pub(super) offsets: Vec<usize>,
    pub(super) tensor: Tensor,
}

/// The tensor that `pieces` cover, in a grid and without gaps. They may be empty or repeated.
pub(super) fn assemble(dtype: DType, shape: &[usize], mut pieces: Vec<Piece>) -> Result<Whole> {
    for Piece { offsets, tensor } in &pieces {
        let has_axes = offsets.len() == shape.len() && tensor.shape().len() == shape.len();
        if !has_axes || tensor.dtype() != dtype {
            let (found, extents) = (tensor.dtype(), tensor.shape());
            return Err(mismatch(format!("{found} {extents:?} is no piece of {dtype} {shape:?}")));
        }
    }
    if shape.contains(&0) {
        return Ok(Whole::new(Tensor::zeros(dtype, shape)?));
    }
    pieces.retain(|piece| piece.tensor.element_count() > 0);
    join_along(0, shape, pieces)
}

/// Joins pieces that all have the same place on the axes before `axis`.
fn join_along(axis: usize, shape: &[usize], pieces: Vec<Piece>) -> Result<Whole> {
    if axis == shape.len() {
        return first_copy(&Vec::from_iter(pieces.into_iter().map(|piece| piece.tensor)));
    }
    let mut bands: BTreeMap<(usize, usize), Vec<Piece>> = BTreeMap::new();
    for piece in pieces {
        bands.entry((piece.offsets[axis], piece.tensor.shape()[axis])).or_default().push(piece);
    }
    let does_not_fit = |at: usize| {
        mismatch(format!("its pieces do not add up to {shape:?}: they part at {at} on axis {axis}"))
    };
    let (mut parts, mut end, mut agreement) = (Vec::new(), 0, Agreement::Equal);
    for ((start, len), band) in bands {
        if start != end || len > shape[axis] - end {
            return Err(does_not_fit(end));
        }
        let part = join_along(axis + 1, shape, band)?;
        agreement = agreement.max(part.agreement);
        parts.push(part.tensor);
        end += len;
    }
    if end != shape[axis] {
        return Err(does_not_fit(end));
    }
    Ok(Whole { tensor: concat(&parts, axis)?, agreement })
}

/// [`Tensor::concat`], which leaves a single part as it is, and blames the files for a misfit.
pub(super) fn concat(parts: &[Tensor], axis: usize) -> Result<Tensor> {
    match parts {
        [only] => Ok(only.clone()),
        _ => Tensor::concat(parts, axis).map_err(|error| mismatch(error.message())),
    }
}
