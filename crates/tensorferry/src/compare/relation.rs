//! How one tensor may be made from another, and trying each way on a few values before reading them all.

use std::ops::Range;

use super::measure::{Measure, Tolerance};
use crate::numbers::real;
use crate::{DType, Result, Tensor};

/// The most [`Measure::mismatch`] at which two tensors are still the same weights. The coarsest
/// quantisations reach about 0.35.
const SAME_WEIGHTS: f64 = 0.5;
/// Below this many values, only equality says anything.
const FEW: u64 = 16;

/// A way of moving a tensor's elements.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Movement {
    None,
    Reshape(Vec<usize>),
    Permute(Vec<usize>),
    /// In each head, the rows' two halves are interleaved, or with `undo` the reverse.
    Rope {
        heads: usize,
        undo: bool,
    },
    /// Each head's q, k and v rows become all of q, then k, then v, as from GPT-NeoX; or with `undo` the reverse.
    Thirds {
        heads: usize,
        undo: bool,
    },
}

impl Movement {
    /// Those that turn the shape `from` into `to`, simplest first.
    fn between(from: &[usize], to: &[usize]) -> Vec<Self> {
        let mut found = vec![if from == to { Self::None } else { Self::Reshape(to.to_vec()) }];
        if from.len() == to.len() && from.len() <= 4 {
            let mut orders = vec![Vec::new()];
            for extent in to {
                let longer = |order: &Vec<usize>| {
                    let free = (0..from.len())
                        .filter(|axis| from[*axis] == *extent && !order.contains(axis));
                    free.map(|axis| [order, &[axis][..]].concat()).collect::<Vec<_>>()
                };
                orders = orders.iter().flat_map(longer).collect();
            }
            found.extend(orders.into_iter().filter(|order| !order.is_sorted()).map(Self::Permute));
        }
        if let (true, Some(&rows)) = (from == to, from.first()) {
            let heads = (1..=(rows / 4).min(1024)).filter(|heads| rows.is_multiple_of(2 * heads));
            found.extend(
                heads.flat_map(|heads| [false, true].map(|undo| Self::Rope { heads, undo })),
            );
            let heads = (2..=(rows / 12).min(256)).filter(|heads| rows.is_multiple_of(3 * heads));
            found.extend(
                heads.flat_map(|heads| [false, true].map(|undo| Self::Thirds { heads, undo })),
            );
        }
        found
    }

    fn apply(&self, tensor: &Tensor) -> Result<Tensor> {
        match self {
            Self::None => Ok(tensor.clone()),
            Self::Reshape(shape) => tensor.reshape(shape),
            Self::Permute(order) => tensor.permute(order),
            &Self::Rope { heads, undo } => {
                let (rows, rest) = (tensor.shape()[0], tensor.shape()[1..].iter().product());
                let half = rows / heads / 2;
                let split = if undo { [heads, half, 2, rest] } else { [heads, 2, half, rest] };
                tensor.reshape(&split)?.permute(&[0, 2, 1, 3])?.reshape(tensor.shape())
            }
            &Self::Thirds { heads, undo } => {
                let run = tensor.shape().iter().product::<usize>() / heads / 3;
                let split = if undo { [3, heads, run] } else { [heads, 3, run] };
                tensor.reshape(&split)?.permute(&[1, 0, 2])?.reshape(tensor.shape())
            }
        }
    }
}

/// A part of a tensor.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Piece {
    pub(super) axis: usize,
    pub(super) range: Range<usize>,
    /// The piece is one index of the first axis, without that axis.
    pub(super) unstacked: bool,
}

impl Piece {
    /// The places where a tensor shaped `part`, or its transpose, may lie in one shaped `whole`: at multiples
    /// of its length from either end, which covers equal parts and grouped-query attention's.
    pub(super) fn candidates(whole: &[usize], part: &[usize]) -> Vec<Self> {
        const MOST: usize = 512;
        let mut found = Vec::new();
        let transposed: Vec<usize> = part.iter().rev().copied().collect();
        for shape in [part, &transposed]
            .into_iter()
            .take(if part.len() == 2 && part != transposed { 2 } else { 1 })
        {
            if whole.get(1..) == Some(shape) {
                found.extend((0..whole[0].min(MOST)).map(|index| Self {
                    axis: 0,
                    range: index..index + 1,
                    unstacked: true,
                }));
            }
            let differing: Vec<usize> =
                (0..whole.len()).filter(|&axis| shape.get(axis) != Some(&whole[axis])).collect();
            if let ([axis], true) = (&differing[..], whole.len() == shape.len()) {
                let (axis, total, len) = (*axis, whole[*axis], shape[*axis]);
                let fitting = total.checked_div(len).unwrap_or(0).min(MOST);
                let from_the_end = (1..=fitting)
                    .map(|k| total - k * len)
                    .filter(|start| !start.is_multiple_of(len));
                let starts = (0..fitting).map(|k| k * len).chain(from_the_end);
                found.extend(starts.map(|start| Self {
                    axis,
                    range: start..start + len,
                    unstacked: false,
                }));
            }
        }
        found
    }

    fn of(&self, tensor: &Tensor) -> Result<Tensor> {
        let piece = tensor.slice(self.axis, self.range.clone())?;
        if self.unstacked { piece.reshape(&tensor.shape()[1..]) } else { Ok(piece) }
    }
}

/// Which side is only partly concerned.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Extent {
    Whole,
    /// B is this piece of A.
    Split(Piece),
    /// A is this piece of B.
    Fused(Piece),
}

/// `b = movement(a) * scale + offset`, over an extent.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Relation {
    pub(super) extent: Extent,
    pub(super) movement: Movement,
    pub(super) scale: f64,
    pub(super) offset: f64,
}

/// A relation that has been measured in full, after rounding A to B's dtype if that is a plain one.
#[derive(Clone, Debug)]
pub(super) struct Fit {
    pub(super) relation: Relation,
    pub(super) measure: Measure,
}

impl Relation {
    pub(super) const IDENTITY: Self =
        Self { extent: Extent::Whole, movement: Movement::None, scale: 1.0, offset: 0.0 };

    /// The two tensors that are equal if the relation holds.
    fn sides(&self, a: &Tensor, b: &Tensor) -> Result<(Tensor, Tensor)> {
        let decoded = |tensor: &Tensor| {
            if tensor.dtype().is_quantised() { tensor.cast(DType::F32) } else { Ok(tensor.clone()) }
        };
        let (mut a, mut b, rounding) = (decoded(a)?, decoded(b)?, b.dtype());
        match &self.extent {
            Extent::Whole => {}
            Extent::Split(piece) => a = piece.of(&a)?,
            Extent::Fused(piece) => b = piece.of(&b)?,
        }
        a = self.movement.apply(&a)?;
        if (self.scale, self.offset) != (1.0, 0.0) {
            a = a.affine(self.scale, self.offset)?;
        }
        if rounding.is_float() && a.dtype().is_float() {
            a = a.cast_allowing_overflow(rounding).unwrap_or(a);
        }
        Ok((a, b))
    }

    /// Measures it in full; `None` if it does not hold.
    pub(super) fn confirm(self, a: &Tensor, b: &Tensor) -> Result<Option<Fit>> {
        let Some((a, b)) = self.sides(a, b).ok().filter(|(a, b)| a.shape() == b.shape()) else {
            return Ok(None);
        };
        let measure = Measure::of(&a, &b, Tolerance::default())?;
        let holds = |measure: &Measure| {
            !measure.exceeds || measure.pairs >= FEW && measure.mismatch() < allowed(measure.pairs)
        };
        Ok(measure.filter(holds).map(|measure| Fit { relation: self, measure }))
    }

    /// The relation over `extent` that fits a sample best, with its mismatch, if any fits.
    pub(super) fn guess(a: &Tensor, b: &Tensor, extent: Extent) -> Result<Option<(Self, f64)>> {
        let whole = extent == Extent::Whole;
        let plain = Self { extent, ..Self::IDENTITY };
        let Ok((from, to)) = plain.sides(a, b) else { return Ok(None) };
        let Some(wanted) = sample(&to)?.filter(|_| from.element_count() == to.element_count())
        else {
            return Ok(None);
        };
        let mut best: Option<(Self, f64)> = None;
        for movement in Movement::between(from.shape(), to.shape()) {
            let Some(offered) =
                sample(&movement.apply(&from)?)?.filter(|offered| offered.len() == wanted.len())
            else {
                continue;
            };
            let arithmetic = whole
                && !a.dtype().is_integer()
                && a.dtype().complex_part().is_none()
                && wanted.len() as u64 >= FEW;
            let affines = if arithmetic { affine_guesses(&offered, &wanted) } else { Vec::new() };
            for (scale, offset) in [(1.0, 0.0)].into_iter().chain(affines) {
                let mut measure = Measure::default();
                let mut moved: Vec<f64> = offered.iter().map(|x| x * scale + offset).collect();
                measure.add(&mut moved, &mut wanted.clone(), Tolerance::default());
                let mismatch = measure.mismatch();
                // A less simple relation has to be clearly better, and arithmetic has to fit closely.
                let bound =
                    if (scale, offset) == (1.0, 0.0) { allowed(measure.pairs) } else { 0.15 };
                if mismatch < best.as_ref().map_or(bound, |(_, so_far)| bound.min(so_far / 3.0)) {
                    best = Some((
                        Self { movement: movement.clone(), scale, offset, ..plain.clone() },
                        mismatch,
                    ));
                }
            }
            if best.as_ref().is_some_and(|(_, mismatch)| *mismatch == 0.0) {
                break;
            }
        }
        Ok(best)
    }
}

/// The fewer the values, the likelier a chance resemblance.
fn allowed(pairs: u64) -> f64 {
    if pairs >= 64 { SAME_WEIGHTS } else { 0.1 }
}

/// Two small boxes, one at the start and one past the middle, where different head counts disagree.
fn sample(tensor: &Tensor) -> Result<Option<Vec<f64>>> {
    let Some(tensor) = real(tensor) else { return Ok(None) };
    if tensor.element_count() <= 1024 {
        return tensor.to_vec().map(Some);
    }
    let (mut values, mut budget, mut lens) = (Vec::new(), 256, Vec::new());
    for (axis, &extent) in tensor.shape().iter().enumerate().rev() {
        let len = extent.min(if axis == 0 { budget } else { budget.min(16) }).max(1);
        // Only the first few axes are sure of two indexes, or the box would double with each axis.
        budget = (budget / len).max(if axis < 4 { 2 } else { 1 });
        lens.insert(0, len);
    }
    for eighths in [0, 5] {
        let place = |(&extent, &len): (&usize, &usize)| {
            let start = (extent - len) / 8 * eighths;
            start..start + len
        };
        values.extend(
            tensor
                .region(&tensor.shape().iter().zip(&lens).map(place).collect::<Vec<_>>())?
                .to_vec::<f64>()?,
        );
    }
    Ok(Some(values))
}

/// By least squares, and rounded, because the constants that people use are round: an offset alone, a scale
/// alone, and both.
fn affine_guesses(x: &[f64], y: &[f64]) -> Vec<(f64, f64)> {
    let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
    let (mean_x, mean_y) = (mean(x), mean(y));
    let covariance = |y: &[f64], mean_y: f64| {
        x.iter().zip(y).map(|(x, y)| (x - mean_x) * (y - mean_y)).sum::<f64>()
    };
    let slope = covariance(y, mean_y) / covariance(x, mean_x);
    let round = |value: f64, digits: usize| format!("{value:.digits$e}").parse().unwrap_or(value);
    let guesses = [2, 7].map(|digits| {
        let scale = round(slope, digits);
        [
            (1.0, round(mean_y - mean_x, digits)),
            (scale, 0.0),
            (scale, round(mean_y - scale * mean_x, digits)),
        ]
    });
    guesses
        .concat()
        .into_iter()
        .filter(|(scale, offset)| scale.is_normal() && offset.is_finite())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_is_small_at_any_rank() {
        let tensor = Tensor::zeros(DType::U8, &[2; 20]).unwrap();
        assert_eq!(sample(&tensor).unwrap().unwrap().len(), 4096);
    }
}
