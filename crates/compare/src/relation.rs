//! How one tensor is made from another.
//!
//! [`Relation::guess`] tries every way on a sample, and [`Relation::confirm`] reads both tensors
//! whole to see whether the best of them holds.

use tensorferry_store::Workers;

use super::measure::{Measure, Tolerance};
use super::movement::{Movement, Piece};
use super::reorder::Reorder;
use super::sample::Sample;
use tensorferry_store::{DType, Result, Tensor};

/// The most [`Measure::mismatch`] at which two tensors are still the same weights. The coarsest
/// quantisations reach about 0.35.
const SAME_WEIGHTS: f64 = 0.5;
/// A mismatch that is too small to be chance, even among few values or after fitting a line.
const CLOSE: f64 = 0.15;
/// Below this many values, only equality says anything.
const FEW: u64 = 16;

/// Which side is only partly concerned.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Extent {
    Whole,
    /// B is this piece of A.
    Split(Piece),
    /// A is this piece of B.
    Fused(Piece),
}

impl Extent {
    pub(super) fn piece(&self) -> Option<&Piece> {
        match self {
            Self::Whole => None,
            Self::Split(piece) | Self::Fused(piece) => Some(piece),
        }
    }
}

/// `b = movement(a) * scale + offset`, over an extent.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Relation {
    pub(super) extent: Extent,
    pub(super) movement: Movement,
    pub(super) scale: f64,
    pub(super) offset: f64,
}

/// A relation that fits a sample.
pub(super) struct Guess {
    pub(super) relation: Relation,
    pub(super) mismatch: f64,
}

/// A relation that has been measured in full, after rounding A to B's dtype if that is a plain one.
#[derive(Clone, Debug)]
pub(super) struct Fit {
    pub(super) relation: Relation,
    pub(super) measure: Measure,
    /// Whether more error is left than the two dtypes account for.
    pub(super) has_other_values: bool,
}

impl Relation {
    pub(super) const IDENTITY: Self =
        Self { extent: Extent::Whole, movement: Movement::None, scale: 1.0, offset: 0.0 };

    /// The relation over `extent` that fits a sample best, if any fits.
    pub(super) fn guess(a: &Tensor, b: &Tensor, extent: Extent) -> Result<Option<Guess>> {
        let plain = Self { extent, ..Self::IDENTITY };
        let Some((from, to)) = plain.sides(a, b) else { return Ok(None) };
        if from.element_count() != to.element_count() {
            return Ok(None);
        }
        let Some(wanted) = Sample::of(&to)? else { return Ok(None) };
        let is_real = !a.dtype().is_integer() && a.dtype().complex_part().is_none();

        let mut best = None;
        let mut to_beat = f64::INFINITY;
        for movement in Movement::candidates(from.shape(), to.shape()) {
            let offered = match Sample::of(&movement.apply(&from)?)? {
                Some(offered) if offered.len() == wanted.len() => offered,
                _ => continue,
            };
            let mut arithmetic = vec![(1.0, 0.0)];
            if is_real && wanted.len() >= FEW {
                arithmetic.extend(offered.scales_and_offsets(&wanted));
            }
            for (scale, offset) in arithmetic {
                let mismatch = offered.mismatch(scale, offset, &wanted);
                let is_plain = (scale, offset) == (1.0, 0.0);
                let allowed = if is_plain { allowed_mismatch(wanted.len()) } else { CLOSE };
                if mismatch < allowed.min(to_beat) {
                    let movement = movement.clone();
                    let relation = Self { movement, scale, offset, ..plain.clone() };
                    best = Some(Guess { relation, mismatch });
                    // A less simple relation has to be clearly better.
                    to_beat = mismatch / 3.0;
                }
            }
            if to_beat == 0.0 {
                break;
            }
        }
        Ok(best)
    }

    /// Measures it in full; `None` if it does not hold.
    pub(super) fn confirm(self, a: &Tensor, b: &Tensor, workers: &Workers) -> Result<Option<Fit>> {
        let Some((from, to)) = self.sides(a, b) else { return Ok(None) };
        if from.shape() != to.shape() {
            return Ok(None);
        }
        let Some(measure) = Measure::of(&from, &to, Tolerance::default(), workers)? else {
            return Ok(None);
        };
        let Some(mut fit) = self.judge(measure, a.dtype(), b.dtype()) else { return Ok(None) };
        let was_widened = a.dtype().is_float() && a.dtype().block_bytes() < b.dtype().block_bytes();
        // Widening is exact, so it explains no error, unless B is the original that A was rounded
        // from. Then the same rounding gives A again.
        let is_small = measure.relative_error() <= rounding_error(a.dtype());
        if fit.has_other_values && was_widened && is_small {
            let rounded = [from, to].map(|side| side.cast_allowing_overflow(a.dtype()));
            if let [Ok(from), Ok(to)] = rounded {
                let again = Measure::of(&from, &to, Tolerance::default(), workers)?;
                fit.has_other_values = again.is_none_or(|again| again.exceeds);
            }
        }
        Ok(Some(fit))
    }

    /// The fit, if `measure` says that the relation holds between tensors of these dtypes.
    pub(super) fn judge(self, measure: Measure, a: DType, b: DType) -> Option<Fit> {
        let is_near = measure.pairs >= FEW && measure.mismatch() < allowed_mismatch(measure.pairs);
        if measure.exceeds && !is_near {
            return None;
        }
        // A cast has been done again exactly. A quantisation or someone's arithmetic cannot be.
        let is_repeatable =
            !a.is_quantised() && !b.is_quantised() && (self.scale, self.offset) == (1.0, 0.0);
        let rounding = if is_repeatable { 0.0 } else { rounding_error(a).max(rounding_error(b)) };
        let has_other_values = measure.relative_error() > rounding;
        Some(Fit { relation: self, measure, has_other_values })
    }

    /// The two tensors that are equal if the relation holds; `None` if it cannot apply to them.
    fn sides(&self, a: &Tensor, b: &Tensor) -> Option<(Tensor, Tensor)> {
        let (mut from, mut to) = (decoded(a)?, decoded(b)?);
        match &self.extent {
            Extent::Whole => {}
            Extent::Split(piece) => from = piece.cut_from(&from).ok()?,
            Extent::Fused(piece) => to = piece.cut_from(&to).ok()?,
        }
        from = self.movement.apply(&from).ok()?;
        if (self.scale, self.offset) != (1.0, 0.0) {
            from = from.affine(self.scale, self.offset).ok()?;
        }
        if b.dtype().is_float() && from.dtype().is_float() {
            from = from.cast_allowing_overflow(b.dtype()).unwrap_or(from);
        }
        Some((from, to))
    }
}

impl Fit {
    /// Guesses the relation over `extent`, and confirms it.
    pub(super) fn find(
        a: &Tensor,
        b: &Tensor,
        extent: Extent,
        workers: &Workers,
    ) -> Result<Option<Self>> {
        workers.check_cancelled()?;
        match Relation::guess(a, b, extent)? {
            Some(guess) => guess.relation.confirm(a, b, workers),
            None => Ok(None),
        }
    }

    /// `fit`, unless it is poor and a reorder does better. When only small parts have changed
    /// places, the tensors still pass for the same weights as they stand.
    pub(super) fn or_reordered(
        fit: Option<Self>,
        a: &Tensor,
        b: &Tensor,
        workers: &Workers,
    ) -> Result<Option<Self>> {
        let mismatch = match &fit {
            Some(fit) if fit.has_other_values => fit.measure.mismatch(),
            Some(_) => 0.0,
            None => f64::INFINITY,
        };
        if mismatch < CLOSE || a.element_count() < FEW {
            return Ok(fit);
        }
        let Some((from, to)) = Relation::IDENTITY.sides(a, b) else { return Ok(fit) };
        let tolerance = if a.dtype().is_quantised() || b.dtype().is_quantised() {
            // A few values of a coarse type can be further off than the whole tensor is.
            0.7
        } else if a.dtype().block_bytes() < b.dtype().block_bytes() {
            rounding_error(a.dtype()) as f32
        } else {
            0.0
        };
        let Some(reorder) = Reorder::find(&from, &to, tolerance)? else { return Ok(fit) };
        let relation = Relation { movement: Movement::Reorder(reorder), ..Relation::IDENTITY };
        match relation.confirm(a, b, workers)? {
            Some(better) if better.measure.mismatch() < mismatch => Ok(Some(better)),
            _ => Ok(fit),
        }
    }
}

fn decoded(tensor: &Tensor) -> Option<Tensor> {
    if tensor.dtype().is_quantised() { tensor.cast(DType::F32).ok() } else { Some(tensor.clone()) }
}

/// The fewer the values, the likelier a chance resemblance.
fn allowed_mismatch(pairs: u64) -> f64 {
    if pairs >= 64 { SAME_WEIGHTS } else { 0.1 }
}

/// The most relative error that storing ordinary weights in `dtype` leaves: about twice the usual.
fn rounding_error(dtype: DType) -> f64 {
    match dtype {
        DType::Block(_) => {
            let bits = 8.0 * dtype.block_bytes() as f64 / dtype.block_len() as f64;
            5.0 / bits.exp2()
        }
        DType::F16 => 1e-3,
        DType::BF16 => 4e-3,
        DType::F32 => 1e-7,
        _ if dtype.is_float() && dtype.block_bytes() == 1 => 0.1,
        _ => 0.0,
    }
}
