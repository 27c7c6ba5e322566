//! Searching for the scale and offset of each group.
//!
//! The scale that just spans a group is seldom the best. A slightly smaller one clips an outlier and
//! serves the rest better, and with few codes, luck in where they fall counts too. So several spans
//! are tried. For integers, least squares then says where each trial's scale and offset should move
//! for the codes that it gave, and the most promising move is tried, and so on.
//!
//! Every trial has a scale and an offset that can be stored, so the error that is compared is the
//! one that the file will have. Sixteen groups are searched at once, one in each lane. No sum crosses
//! lanes and no multiplication is fused, so every processor gives the same bytes.

use fearless_simd::prelude::*;

use super::grid::Grid;
use super::{Codes, Offset, Scale};
use crate::encode::lanes::{LANES, Lanes, load, splat, transpose};

/// How far to pull in each end of a span that has an offset, in steps.
const INSETS: &[f32] = &[0.0, 0.35, 0.7, -0.3];
/// Where few columns matter, luck counts for more.
const WEIGHTED_INSETS: &[f32] = &[0.0, 0.25, 0.5, 0.8, 1.2, -0.3];
/// How far to pull in the end of a span around zero, in steps.
const SYMMETRIC_INSETS: &[f32] = &[0.0, 0.25, 0.5, 0.8, 1.2, -0.25, -0.5, -0.9];
/// What to multiply NVFP4's scale by. At 1.5 the peak falls on 4, and avoids the gap below 6.
const FP4_FACTORS: &[f32] = &[1.0, 0.85, 0.92, 1.09, 1.19, 1.3, 1.41, 1.5];
/// How many times the best move is followed.
const MOVES: usize = 2;

/// Sixteen groups, with a vector for each place in a group.
pub(super) struct Batch<S: Simd> {
    simd: S,
    values: Vec<Lanes<S>>,
    weights: Vec<Lanes<S>>,
}

/// The best of some trials, in each lane.
#[derive(Clone, Copy)]
struct Best<S: Simd> {
    error: Lanes<S>,
    scale: Lanes<S>,
    offset: Lanes<S>,
}

impl<S: Simd> Best<S> {
    #[inline(always)]
    fn consider(&mut self, other: Self) {
        let is_better = other.error.simd_lt(self.error);
        self.error = is_better.select(other.error, self.error);
        self.scale = is_better.select(other.scale, self.scale);
        self.offset = is_better.select(other.offset, self.offset);
    }
}

impl<S: Simd> Batch<S> {
    /// For groups of `len` values, which is a multiple of sixteen.
    #[inline(always)]
    pub(super) fn new(simd: S, len: usize) -> Self {
        Self { simd, values: vec![splat(simd, 0.0); len], weights: vec![splat(simd, 1.0); len] }
    }

    /// Takes in up to sixteen groups. The first starts at `column` of a row with this `importance`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn load(&mut self, groups: &[f32], importance: Option<&[f32]>, column: usize) {
        let len = self.values.len();
        let count = groups.len() / len;
        // A lane with no group repeats the last.
        let starts: [usize; LANES] = std::array::from_fn(|lane| lane.min(count - 1) * len);
        load_places(groups, starts, &mut self.values);
        match importance {
            Some(all) => {
                load_places(all, starts.map(|at| (column + at) % all.len()), &mut self.weights)
            }
            None => self.weights.fill(splat(self.simd, 1.0)),
        }
    }

    /// Each group's scale and offset. `is_measured` says that the weights differ by much.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn search(&mut self, grid: Grid, is_measured: bool) -> (Lanes<S>, Lanes<S>) {
        let (mut low, mut high) = (self.values[0], self.values[0]);
        for &value in &self.values {
            (low, high) = (low.min(value), high.max(value));
        }
        let (scale, offset) = grid.spanning(low + 0.0, high + 0.0);
        let (first_scale, first_offset) = grid.storable((scale, offset));
        let mut best = Best {
            error: splat(self.simd, f32::INFINITY),
            scale: first_scale,
            offset: first_offset,
        };

        if grid.floats.is_some() {
            let is_fine = grid.format.codes == Codes::Fp4 && grid.format.scale != Scale::PowerOfTwo;
            for &factor in if is_fine { FP4_FACTORS } else { &[1.0, 0.5] } {
                best.consider(self.try_floats(grid, scale * factor));
            }
            return (best.scale, best.offset);
        }

        self.weigh_by_magnitude();
        let mut next = best;
        if grid.format.offset == Offset::None {
            for inset in SYMMETRIC_INSETS {
                let factor = grid.top / (grid.top + inset);
                self.try_integers(grid, (scale * factor, offset), &mut best, &mut next);
            }
        } else {
            let insets = if is_measured { WEIGHTED_INSETS } else { INSETS };
            for &below in insets {
                for &above in insets {
                    let step = scale * (grid.top / (grid.top + below + above));
                    self.try_integers(grid, (step, offset + step * below), &mut best, &mut next);
                }
            }
        }
        for _ in 0..MOVES {
            let promising = (next.scale, next.offset);
            next.error = splat(self.simd, f32::INFINITY);
            self.try_integers(grid, promising, &mut best, &mut next);
        }
        (best.scale, best.offset)
    }

    /// Least squares alone shrinks a model's largest weights, which carry more than their share.
    #[inline(always)]
    fn weigh_by_magnitude(&mut self) {
        let mut squares = splat(self.simd, 0.0);
        for &value in &self.values {
            squares += value * value;
        }
        let per_mean = splat(self.simd, self.values.len() as f32) / squares.max(1e-30);
        for (weight, &value) in self.weights.iter_mut().zip(&self.values) {
            *weight *= (value * value * per_mean + 1.0).sqrt();
        }
    }

    #[inline(always)]
    fn try_floats(&self, grid: Grid, scale: Lanes<S>) -> Best<S> {
        let (scale, offset) = grid.storable((scale, scale));
        let (per_step, mut error) = (splat(self.simd, 1.0) / scale, splat(self.simd, 0.0));
        for (&value, &weight) in self.values.iter().zip(&self.weights) {
            let miss = value - scale * grid.round(value * per_step);
            error += weight * miss * miss;
        }
        Best { error, scale, offset }
    }

    /// Offers one trial to `best`, and where least squares would move it to `next`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn try_integers(
        &self,
        grid: Grid,
        wanted: (Lanes<S>, Lanes<S>),
        best: &mut Best<S>,
        next: &mut Best<S>,
    ) {
        let (scale, offset) = grid.storable(wanted);
        let per_step = splat(self.simd, 1.0) / scale;
        // Weighted sums of 1, the code `q` and its miss `r`, both counted in steps.
        let [mut w, mut q, mut qq, mut r, mut qr, mut rr] = [splat(self.simd, 0.0); 6];
        for (&value, &weight) in self.values.iter().zip(&self.weights) {
            let steps = (value - offset) * per_step;
            let code = grid.round_to_integers(steps);
            let miss = steps - code;
            let (weighted_code, weighted_miss) = (weight * code, weight * miss);
            (w, q, qq) = (w + weight, q + weighted_code, qq + weighted_code * code);
            (r, qr, rr) = (r + weighted_miss, qr + weighted_miss * code, rr + weighted_miss * miss);
        }
        best.consider(Best { error: rr * scale * scale, scale, offset });

        // The miss is fitted as `stretch × code + shift`. A degenerate group gives NaN, which never wins.
        let (stretch, shift) = if grid.format.offset == Offset::None {
            (qr / qq, splat(self.simd, 0.0))
        } else {
            let determinant = w * qq - q * q;
            ((w * qr - q * r) / determinant, (qq * r - q * qr) / determinant)
        };
        let error = (rr - stretch * qr - shift * r) * scale * scale;
        let is_sound = stretch.abs().simd_lt(0.5) & shift.abs().simd_lt(grid.top);
        next.consider(Best {
            error: is_sound.select(error, splat(self.simd, f32::INFINITY)),
            scale: scale + scale * stretch,
            offset: offset + scale * shift,
        });
    }
}

/// Fills `places` from the groups that begin at `starts`.
#[inline(always)]
fn load_places<S: Simd>(values: &[f32], starts: [usize; LANES], places: &mut [Lanes<S>]) {
    let simd = places[0].simd;
    for (part, square) in places.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
        for (row, start) in square.iter_mut().zip(starts) {
            *row = load(simd, &values[start..], part);
        }
        transpose(square);
    }
}
