//! The search for types in which a value is a level times a scale, less a minimum.
//!
//! The levels of a sub-block span about its range. Each trial moves the two ends of that span by a
//! fraction of a level, to a place that can be stored.

use std::ops::RangeInclusive;

use fearless_simd::prelude::*;

use super::batch::{Batch, Choice, Stepped, as_stored, inverse};
use crate::encode::lanes::{LANES, Lanes, round_within, splat};
use crate::half;

/// What tells one type's search from another's.
pub(super) struct Affine {
    /// The highest level.
    pub(super) top: i32,
    /// The most steps of a scale or a minimum. `None` if each has an f16 of its own.
    pub(super) most_steps: Option<i32>,
    /// How many levels inside the extreme values the span's ends are guessed to be.
    pub(super) inset: f32,
    /// The distance between two trials, in levels. It is never less than a step.
    pub(super) stride: f32,
}

/// The steps into which a number with an f16 of its own is cut while it is searched for.
const FINE: i32 = 1 << 12;
/// The places to try for each end, as so many strides from the guess.
const TRIALS: RangeInclusive<i8> = -3..=3;
/// How far the largest scale of a block, and its largest minimum, may rise above the guess.
const SCALE_HEADROOM: f32 = 1.1;
const MINIMUM_HEADROOM: f32 = 1.03;

impl Affine {
    /// Chooses the levels, scales and minimums of a batch.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn run<S: Simd>(&self, batch: &Batch<S>, choice: &mut Choice<S>) {
        self.try_ends(batch, choice);
        if self.most_steps.is_none() {
            for number in [&mut choice.scale, &mut choice.minimum] {
                number.unit = as_stored(number.unit * number.steps);
                number.steps = splat(batch.simd, 1.0);
            }
        }
        self.assign(batch, choice);
        refit_units(batch, choice);
        self.assign(batch, choice);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn try_ends<S: Simd>(&self, batch: &Batch<S>, choice: &mut Choice<S>) {
        let (zero, top) = (splat(batch.simd, 0.0), self.top as f32);
        // A minimum in steps cannot be negative, so such a span must reach down to zero.
        let min = if self.most_steps.is_some() { batch.min.min(0.0) } else { batch.min };
        let inset = self.inset;
        let level = (batch.max - min) / (top + 2.0 * inset);
        let (low, high) = (min + level * inset, batch.max - level * inset);

        let (scale_unit, minimum_unit, fewest, most) = match self.most_steps {
            Some(most) => {
                let deepest = (-low).simd_gt(zero).select(-low, zero);
                let scale_unit =
                    as_stored(batch.peak_of_block(level) * SCALE_HEADROOM / most as f32);
                (
                    scale_unit,
                    as_stored(batch.peak_of_block(deepest) * MINIMUM_HEADROOM / most as f32),
                    0,
                    most,
                )
            }
            None => (level / FINE as f32, (low.abs() + level) / FINE as f32, -4 * FINE, 4 * FINE),
        };
        let (per_scale, per_minimum) = (inverse(scale_unit), inverse(minimum_unit));
        let minimum_stride = (level * self.stride * per_minimum).max(1.0);
        let scale_stride = (level * (self.stride / top) * per_scale).max(1.0);

        let (mut best_scale, mut best_minimum) = (zero, zero);
        let mut least = splat(batch.simd, f32::INFINITY);
        for low_trial in TRIALS {
            let wanted = -low * per_minimum + minimum_stride * f32::from(low_trial);
            let minimum_steps = round_within(wanted, fewest, most);
            let minimum = minimum_unit * minimum_steps;
            let centre = (high + minimum) / top * per_scale;
            for high_trial in TRIALS {
                let scale_steps =
                    round_within(centre + scale_stride * f32::from(high_trial), 0, most);
                let error = self.error(batch, scale_unit * scale_steps, minimum);
                let better = error.simd_lt(least);
                least = better.select(error, least);
                best_scale = better.select(scale_steps, best_scale);
                best_minimum = better.select(minimum_steps, best_minimum);
            }
        }
        choice.scale = Stepped { unit: scale_unit, steps: best_scale };
        choice.minimum = Stepped { unit: minimum_unit, steps: best_minimum };
    }

    /// The weighted squared error that is left by the best levels for this scale and minimum.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn error<S: Simd>(&self, batch: &Batch<S>, scale: Lanes<S>, minimum: Lanes<S>) -> Lanes<S> {
        let stretch = inverse(scale);
        let mut sum = splat(batch.simd, 0.0);
        for (&value, &weight) in batch.values[..batch.len].iter().zip(&batch.weights) {
            let raised = value + minimum;
            let miss = raised - scale * round_within(raised * stretch, 0, self.top);
            sum += weight * miss * miss;
        }
        sum
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn assign<S: Simd>(&self, batch: &Batch<S>, choice: &mut Choice<S>) {
        let stretch = inverse(choice.scale.unit * choice.scale.steps);
        let minimum = choice.minimum.unit * choice.minimum.steps;
        for (level, &value) in choice.levels.iter_mut().zip(&batch.values[..batch.len]) {
            *level = round_within((value + minimum) * stretch, 0, self.top);
        }
    }
}

/// Moves each block's two units to where least squares wants them, if that still helps once they
/// are rounded to f16.
#[cfg_attr(not(debug_assertions), inline(always))]
fn refit_units<S: Simd>(batch: &Batch<S>, choice: &mut Choice<S>) {
    // A value is `scale.unit * a + minimum.unit * b`, and misses by `r`.
    let b = -choice.minimum.steps;
    let [mut aa, mut ab, mut bb, mut ar, mut br] = [splat(batch.simd, 0.0); 5];
    for (at, &level) in choice.levels[..batch.len].iter().enumerate() {
        let a = choice.scale.steps * level;
        let r = batch.values[at] - (choice.scale.unit * a + choice.minimum.unit * b);
        let (wa, wb) = (batch.weights[at] * a, batch.weights[at] * b);
        (aa, ab, bb) = (aa + wa * a, ab + wa * b, bb + wb * b);
        (ar, br) = (ar + wa * r, br + wb * r);
    }
    let sums: [[f32; LANES]; 5] =
        [aa.to_array(), ab.to_array(), bb.to_array(), ar.to_array(), br.to_array()];

    for block in batch.blocks() {
        let total =
            |sum: usize| sums[sum][block.clone()].iter().map(|&x| f64::from(x)).sum::<f64>();
        let (aa, ab, bb, ar, br) = (total(0), total(1), total(2), total(3), total(4));
        let determinant = aa * bb - ab * ab;
        // Near zero, the determinant is only the rounding of the sums.
        if determinant <= 1e-4 * aa * bb {
            continue;
        }
        let (scale, minimum) = (choice.scale.unit[block.start], choice.minimum.unit[block.start]);
        let new_scale = half::round(scale + ((bb * ar - ab * br) / determinant) as f32);
        let new_minimum = half::round(minimum + ((aa * br - ab * ar) / determinant) as f32);
        let (da, db) = (f64::from(new_scale - scale), f64::from(new_minimum - minimum));
        let change = aa * da * da + bb * db * db + 2.0 * (ab * da * db - ar * da - br * db);
        if change < 0.0 {
            choice.scale.unit.as_mut_slice()[block.clone()].fill(new_scale);
            choice.minimum.unit.as_mut_slice()[block].fill(new_minimum);
        }
    }
}
