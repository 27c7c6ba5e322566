//! Putting a tensor together from rectangular pieces, and telling copies from pieces.

use std::collections::BTreeMap;

use tensorferry_store::{DType, Notice, Result, Tensor, text};

use super::folder::mismatch;

/// Values compared to see whether two ranks have the same tensor. Opening must stay cheap, and
/// different parts of trained weights differ from the first value on.
const SAMPLE: usize = 256;

/// A part of a tensor, and the index in the whole of its first element.
pub(super) struct Piece {
    pub(super) offsets: Vec<usize>,
    pub(super) tensor: Tensor,
}

/// A tensor that was put together.
pub(super) struct Whole {
    pub(super) tensor: Tensor,
    /// Whether several ranks have one piece, and disagree on its values. The first was taken.
    pub(super) copies_differ: bool,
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
        return Ok(Whole { tensor: Tensor::zeros(dtype, shape)?, copies_differ: false });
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
    let (mut parts, mut end, mut copies_differ) = (Vec::new(), 0, false);
    for ((start, len), band) in bands {
        if start != end || len > shape[axis] - end {
            return Err(does_not_fit(end));
        }
        let part = join_along(axis + 1, shape, band)?;
        copies_differ |= part.copies_differ;
        parts.push(part.tensor);
        end += len;
    }
    if end != shape[axis] {
        return Err(does_not_fit(end));
    }
    Ok(Whole { tensor: concat(&parts, axis)?, copies_differ })
}

/// [`Tensor::concat`], which leaves a single part as it is, and blames the files for a misfit.
pub(super) fn concat(parts: &[Tensor], axis: usize) -> Result<Tensor> {
    match parts {
        [only] => Ok(only.clone()),
        _ => Tensor::concat(parts, axis).map_err(|error| mismatch(error.message())),
    }
}

/// The first of what should be each rank's copy of one tensor.
pub(super) fn first_copy(copies: &[Tensor]) -> Result<Whole> {
    let [first, others @ ..] = copies else { return Err(mismatch("no rank has it")) };
    let mut whole = Whole { tensor: first.clone(), copies_differ: false };
    if others.is_empty() {
        return Ok(whole);
    }
    let expected = sample(first)?;
    for other in others {
        if (other.dtype(), other.shape()) != (first.dtype(), first.shape()) {
            let [first, other] =
                [first, other].map(|it| format!("{} {:?}", it.dtype(), it.shape()));
            return Err(mismatch(format!("it is {first} on one rank and {other} on another")));
        }
        whole.copies_differ = whole.copies_differ || sample(other)? != expected;
    }
    Ok(whole)
}

fn sample(tensor: &Tensor) -> Result<Vec<u8>> {
    match tensor.regions(SAMPLE).next() {
        Some(region) if tensor.check_readable().is_ok() => tensor.region(&region)?.to_bytes(),
        _ => Ok(Vec::new()),
    }
}

/// The warning for tensors whose [copies differ](Whole::copies_differ), if there are any.
pub(super) fn differing_copies(names: &[String]) -> Option<Notice> {
    if names.is_empty() {
        return None;
    }
    let (count, names) = (text::count(names.len(), "tensor"), text::folded_list(names));
    let message = format!("took the first rank's values of {count} on which ranks differ: {names}");
    Some(Notice::warning(message).with_code("ranks-differ"))
}
