//! The search for types in which a value is a level times its sub-block's scale.

use std::ops::RangeInclusive;

use fearless_simd::prelude::*;

use super::batch::{Batch, Choice, Columns, Stepped, as_stored, inverse};
use super::lattice::{Costs, Lattice};
use crate::decode::NON_LINEAR;
use crate::encode::lanes::{Lanes, further, round_within, splat};

/// The levels that a type can store.
pub(super) enum Levels {
    /// The whole numbers from minus this up to one less than it.
    Even(i32),
    /// The sixteen of IQ4_NL and IQ4_XS.
    NonLinear,
    /// Several values at a time, as a point of a grid.
    Lattice(Lattice),
}

/// How a sub-block's scale is stored.
#[derive(Clone, Copy)]
pub(super) enum Scales {
    /// As an f16 of its own.
    Own,
    /// As `unit * steps`, with steps from minus this up to one less than it.
    Signed(i32),
    /// As `unit * (2 * steps + 1) / divisor`, with steps from zero to `most`.
    Odd { most: i32, divisor: f32 },
}

/// What tells one type's search from another's.
pub(super) struct Scaled {
    pub(super) levels: Levels,
    pub(super) scales: Scales,
    /// The scales to try, as so many strides from the first guess.
    pub(super) trials: RangeInclusive<i8>,
    /// A stride, as a share of the guess. It is never less than a step.
    pub(super) stride: f32,
    /// How far the largest scale of a block may rise above its guess.
    pub(super) headroom: f32,
    /// Whether to try each scale's negative too, which helps where the levels are lopsided.
    pub(super) mirrored: bool,
}

/// The steps into which a scale with an f16 of its own is cut while it is searched for.
const FINE: i32 = 1024;

impl Scales {
    /// The fewest steps, the most, and the number that the block's largest scale should get.
    fn range(self) -> (i32, i32, f32) {
        match self {
            Self::Own => (-2 * FINE, 2 * FINE, FINE as f32),
            Self::Signed(half) => (-half, half - 1, -half as f32),
            Self::Odd { most, .. } => (0, most, most as f32),
        }
    }

    /// `a` and `b` such that a scale is `unit * (a * steps + b)`.
    fn line(self) -> (f32, f32) {
        match self {
            Self::Own | Self::Signed(_) => (1.0, 0.0),
            Self::Odd { divisor, .. } => (2.0 / divisor, 1.0 / divisor),
        }
    }
}

impl Scaled {
    /// Chooses the levels and scales of a batch.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn run<S: Simd>(
        &self,
        batch: &mut Batch<S>,
        costs: &mut Costs<S>,
        choice: &mut Choice<S>,
    ) {
        let signed = batch.values;
        if let Levels::Lattice(lattice) = &self.levels {
            lattice.remove_signs(batch);
        }
        let levels = &mut choice.levels;
        let guess = self.guess(batch, costs, levels);

        let (fewest, most, peak_steps) = self.scales.range();
        let (slope, base) = self.scales.line();
        let mut unit = batch.peak_of_block(guess) * (self.headroom / (slope * peak_steps + base));
        if !matches!(self.scales, Scales::Own) {
            unit = as_stored(unit);
        }

        let centre = (guess * inverse(unit) - base) / slope;
        // Later trials are further from zero, whatever the sign.
        let stride = (centre.abs() * self.stride).max(1.0);
        let stride = centre.simd_lt(0.0).select(-stride, stride);
        let signs: &[f32] = if self.mirrored { &[1.0, -1.0] } else { &[1.0] };
        let mut steps = splat(batch.simd, 0.0);
        let mut least = splat(batch.simd, f32::INFINITY);
        for &sign in signs {
            for trial in self.trials.clone() {
                let tried = round_within((centre + stride * f32::from(trial)) * sign, fewest, most);
                let scale = unit * (tried * slope + base);
                self.assign(batch, scale, costs, levels);
                let error = batch.error(scale, levels, 0..batch.len);
                let better = error.simd_lt(least);
                least = better.select(error, least);
                steps = better.select(tried, steps);
            }
        }
        if matches!(self.scales, Scales::Own) {
            (unit, steps) = (unit * steps, splat(batch.simd, 1.0));
        }

        let multiples = steps * slope + base;
        self.assign(batch, unit * multiples, costs, levels);
        choice.scale = Stepped { unit: as_stored(best_unit(batch, multiples, levels)), steps };
        if let Levels::Lattice(lattice) = &self.levels {
            lattice.restore_signs(batch, &signed, levels);
        }
    }

    /// A scale near which the best one should be.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn guess<S: Simd>(
        &self,
        batch: &Batch<S>,
        costs: &mut Costs<S>,
        levels: &mut Columns<S>,
    ) -> Lanes<S> {
        let peak = further(batch.min, batch.max);
        match &self.levels {
            Levels::Even(half) => peak / -*half as f32,
            Levels::NonLinear => peak / f32::from(NON_LINEAR[0]),
            Levels::Lattice(lattice) => {
                let rough = lattice.rough_scale(peak.abs(), batch.rms);
                lattice.assign(batch, rough, costs, levels);
                let (along, square) = projection(batch, levels);
                along.simd_gt(0.0).select(along / square, rough)
            }
        }
    }

    /// Sets the levels that are best for `scale`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn assign<S: Simd>(
        &self,
        batch: &Batch<S>,
        scale: Lanes<S>,
        costs: &mut Costs<S>,
        levels: &mut Columns<S>,
    ) {
        let stretch = inverse(scale);
        let values = &batch.values[..batch.len];
        match &self.levels {
            Levels::Even(half) => {
                for (level, &value) in levels.iter_mut().zip(values) {
                    *level = round_within(value * stretch, -half, half - 1);
                }
            }
            Levels::NonLinear => {
                for (level, &value) in levels.iter_mut().zip(values) {
                    *level = nearest_non_linear(value * stretch);
                }
            }
            Levels::Lattice(lattice) => lattice.assign(batch, scale, costs, levels),
        }
    }
}

/// The nearest of IQ4's levels.
#[inline(always)]
fn nearest_non_linear<S: Simd>(values: Lanes<S>) -> Lanes<S> {
    let mut nearest = splat(values.simd, f32::from(NON_LINEAR[0]));
    for at in 1..NON_LINEAR.len() {
        let (below, level) = (f32::from(NON_LINEAR[at - 1]), f32::from(NON_LINEAR[at]));
        nearest = values.simd_gt((below + level) / 2.0).select(splat(values.simd, level), nearest);
    }
    nearest
}

/// The weighted sums of level times value and of level squared, whose ratio is the best scale.
#[inline(always)]
fn projection<S: Simd>(batch: &Batch<S>, levels: &Columns<S>) -> (Lanes<S>, Lanes<S>) {
    let (mut along, mut square) = (splat(batch.simd, 0.0), splat(batch.simd, 0.0));
    for (at, &level) in levels[..batch.len].iter().enumerate() {
        let weighted = batch.weights[at] * level;
        along += weighted * batch.values[at];
        square += weighted * level;
    }
    (along, square)
}

/// Each block's unit by least squares, given the multiple of it that each sub-block's scale is.
#[inline(always)]
fn best_unit<S: Simd>(batch: &Batch<S>, multiples: Lanes<S>, levels: &Columns<S>) -> Lanes<S> {
    let (along, square) = projection(batch, levels);
    let along = (along * multiples).to_array();
    let square = (square * multiples * multiples).to_array();
    let mut units = [0.0; 16];
    for block in batch.blocks() {
        let along: f32 = along[block.clone()].iter().sum();
        let square: f32 = square[block.clone()].iter().sum();
        if square > 0.0 {
            units[block].fill(along / square);
        }
    }
    Lanes::load_array(batch.simd, units)
}
