//! The nearest point of a grid, for the IQ types that store four or eight values as one index.
//!
//! The search is exhaustive, and so exact, but it costs only one instruction for each point and
//! sixteen groups of values. A point is named by a code of four hexadecimal digits, each for a
//! quarter of its coordinates, and its error is the sum of the four quarters' errors. So the error
//! of every low byte is worked out once, and the points that share a high byte need only the least
//! of their low bytes' errors. Each of those carries its byte in its last bits, so that taking the
//! minimum also says who won.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use fearless_simd::{i32x16, prelude::*};

use super::batch::{Batch, Columns};
use crate::encode::lanes::{Lanes, splat};

/// One of ggml's grids, arranged for searching.
pub(super) struct Grid {
    /// Coordinates of a point: 4 or 8.
    coordinates: usize,
    /// The few values that a coordinate can have, in order. A code holds indices into these.
    values: Vec<f32>,
    /// The root mean square of all the coordinates.
    rms: f32,
    /// The low bytes of the codes.
    lows: Vec<u8>,
    /// Each high byte of a code, with the low bytes that it is found with.
    runs: Vec<(u8, Vec<u8>)>,
    /// For a coordinate as the decoder's table has it, its index in `values`.
    ranks: [u8; 256],
    /// For a code, the index that is stored.
    indices: Vec<u16>,
}

impl Grid {
    /// `points` has a byte for each coordinate, which stands for that byte less `zero`.
    pub(super) fn new(points: &[u64], coordinates: usize, zero: u8) -> Self {
        let mut bytes = Vec::new();
        for point in points {
            bytes.extend_from_slice(&point.to_le_bytes()[..coordinates]);
        }
        let value = |byte: u8| f32::from(byte) - f32::from(zero);
        let squares: f32 = bytes.iter().map(|&byte| value(byte) * value(byte)).sum();
        let mut grid = Self {
            coordinates,
            values: Vec::new(),
            rms: (squares / bytes.len() as f32).sqrt(),
            lows: Vec::new(),
            runs: Vec::new(),
            ranks: [0; 256],
            indices: vec![0; 1 << 16],
        };
        for byte in BTreeSet::from_iter(bytes.iter().copied()) {
            grid.ranks[usize::from(byte)] = grid.values.len() as u8;
            grid.values.push(value(byte));
        }

        let (mut lows, mut runs) = (BTreeSet::new(), BTreeMap::<u8, Vec<u8>>::new());
        for (index, point) in bytes.chunks(coordinates).enumerate() {
            let code = grid.code(point);
            grid.indices[usize::from(code)] = index as u16;
            let [low, high] = code.to_le_bytes();
            lows.insert(low);
            runs.entry(high).or_default().push(low);
        }
        grid.lows.extend(lows);
        grid.runs.extend(runs);
        grid
    }

    /// The index of a point, given as the decoder's table has it.
    pub(super) fn index(&self, point: &[u8]) -> u16 {
        self.indices[usize::from(self.code(point))]
    }

    fn code(&self, point: &[u8]) -> u16 {
        let bits = 16 / point.len();
        let mut code = 0;
        for (axis, &byte) in point.iter().enumerate() {
            code |= u16::from(self.ranks[usize::from(byte)]) << (axis * bits);
        }
        code
    }

    /// Sets `levels` to the point that, plus `nudge` and times `scale`, is nearest to `values`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn nearest<S: Simd>(
        &self,
        [values, weights]: [&[Lanes<S>]; 2],
        scale: Lanes<S>,
        nudge: f32,
        costs: &mut Costs<S>,
        levels: &mut [Lanes<S>],
    ) {
        let simd = scale.simd;
        for (quarter, digits) in costs.digits.iter_mut().enumerate() {
            if self.coordinates == 4 {
                for (cost, level) in digits.iter_mut().zip(&self.values) {
                    let miss = values[quarter] - scale * (level + nudge);
                    *cost = weights[quarter] * miss * miss;
                }
                continue;
            }
            // Each of two coordinates has one of three values.
            let mut pair = [[scale; 3]; 2];
            for (axis, costs) in (2 * quarter..).zip(&mut pair) {
                for (cost, level) in costs.iter_mut().zip(&self.values[..3]) {
                    let miss = values[axis] - scale * (level + nudge);
                    *cost = weights[axis] * miss * miss;
                }
            }
            for second in 0..3 {
                for first in 0..3 {
                    digits[second << 2 | first] = pair[0][first] + pair[1][second];
                }
            }
        }

        // Errors are never negative, so their bits are in the same order as integers.
        for &low in &self.lows {
            let cost = costs.of_byte(0, low).bitcast::<i32x16<S>>();
            costs.lows[usize::from(low)] = cost & !255 | i32::from(low);
        }
        let worst = i32x16::splat(simd, i32::MAX);
        let (mut best_high, mut best_low) = (worst, worst);
        for (high, lows) in &self.runs {
            let mut low = worst;
            for &byte in lows {
                low = low.min(costs.lows[usize::from(byte)]);
            }
            let cost = costs.of_byte(1, *high) + low.bitcast::<Lanes<S>>();
            let cost = cost.bitcast::<i32x16<S>>() & !255 | i32::from(*high);
            best_low = cost.simd_lt(best_high).select(low, best_low);
            best_high = best_high.min(cost);
        }

        let bits = 16 / self.coordinates as u32;
        let mut code = (best_high & 255) << 8 | best_low & 255;
        for level in levels {
            let rank = code & ((1 << bits) - 1);
            for (at, value) in (0..).zip(&self.values) {
                *level = rank.simd_eq(at).select(splat(simd, value + nudge), *level);
            }
            code >>= bits;
        }
    }
}

/// The work space of a search.
pub(super) struct Costs<S: Simd> {
    /// The error of each digit in each of a code's four places.
    digits: [[Lanes<S>; 16]; 4],
    /// The error of each low byte, with that byte in its last bits.
    lows: [i32x16<S>; 256],
}

impl<S: Simd> Costs<S> {
    #[inline(always)]
    pub(super) fn new(simd: S) -> Self {
        Self { digits: [[splat(simd, 0.0); 16]; 4], lows: [i32x16::splat(simd, 0); 256] }
    }

    #[inline(always)]
    fn of_byte(&self, place: usize, byte: u8) -> Lanes<S> {
        self.digits[2 * place][usize::from(byte & 15)]
            + self.digits[2 * place + 1][usize::from(byte >> 4)]
    }
}

/// What is stored beside the index of a point.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extra {
    /// Each value's sign.
    Signs,
    /// Seven signs of eight. The last makes the number of minuses even.
    EvenSigns,
    /// For so many values, whether all are moved up or down by one.
    Nudge(usize),
}

/// The levels of one type.
pub(super) struct Lattice {
    pub(super) grid: &'static LazyLock<Grid>,
    pub(super) extra: Extra,
}

impl Lattice {
    /// A scale at which the grid is about as large as the values.
    #[inline(always)]
    pub(super) fn rough_scale<S: Simd>(&self, peak: Lanes<S>, rms: Lanes<S>) -> Lanes<S> {
        let largest = self.grid.values[self.grid.values.len() - 1];
        // The more values a coordinate can have, the better the grid can follow the peak.
        let of_peak = if self.grid.coordinates == 4 { 0.6 } else { 0.25 };
        peak * (of_peak / largest) + rms * ((1.0 - of_peak) / self.grid.rms)
    }

    /// Leaves what the grid must match: magnitudes, or a negative number where the sign that is
    /// stored has to be the wrong one.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn remove_signs<S: Simd>(&self, batch: &mut Batch<S>) {
        if let Extra::Nudge(_) = self.extra {
            return;
        }
        let zero = splat(batch.simd, 0.0);
        let smallest_level = batch.rms * (self.grid.values[0] / self.grid.rms);
        let groups = batch.values[..batch.len].chunks_mut(8).zip(batch.weights.chunks(8));
        for (values, weights) in groups {
            let mut is_odd = zero.simd_lt(zero);
            let (mut least, mut cheapest) = (zero + f32::INFINITY, zero);
            for (at, (value, &weight)) in values.iter_mut().zip(weights).enumerate() {
                is_odd ^= value.simd_lt(zero);
                *value = value.abs();
                // About what the wrong sign would add to the error.
                let cost = weight * *value * (*value + smallest_level * 3.0);
                cheapest = cost.simd_lt(least).select(zero + at as f32, cheapest);
                least = least.min(cost);
            }
            if self.extra == Extra::EvenSigns {
                for (at, value) in values.iter_mut().enumerate() {
                    *value = (is_odd & cheapest.simd_eq(at as f32)).select(-*value, *value);
                }
            }
        }
    }

    /// Gives the levels the signs that [`remove_signs`](Self::remove_signs) took from `signed`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn restore_signs<S: Simd>(
        &self,
        batch: &Batch<S>,
        signed: &Columns<S>,
        levels: &mut Columns<S>,
    ) {
        if let Extra::Nudge(_) = self.extra {
            return;
        }
        for (at, level) in levels[..batch.len].iter_mut().enumerate() {
            // The wrong sign may have been given to a zero, so it is the sign bit that tells.
            let is_negative = signed[at].simd_lt(0.0) ^ batch.values[at].is_sign_negative();
            *level = is_negative.select(-*level, *level);
        }
    }

    /// Sets the levels that are best for `scale`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn assign<S: Simd>(
        &self,
        batch: &Batch<S>,
        scale: Lanes<S>,
        costs: &mut Costs<S>,
        levels: &mut Columns<S>,
    ) {
        let Extra::Nudge(span) = self.extra else {
            return self.assign_nudged(batch, scale, 0.0, costs, levels);
        };
        let mut lowered = *levels;
        self.assign_nudged(batch, scale, 1.0, costs, levels);
        self.assign_nudged(batch, scale, -1.0, costs, &mut lowered);
        for first in (0..batch.len).step_by(span) {
            let places = first..first + span;
            let error = batch.error(scale, levels, places.clone());
            let lower = batch.error(scale, &lowered, places.clone()).simd_lt(error);
            for at in places {
                levels[at] = lower.select(lowered[at], levels[at]);
            }
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn assign_nudged<S: Simd>(
        &self,
        batch: &Batch<S>,
        scale: Lanes<S>,
        nudge: f32,
        costs: &mut Costs<S>,
        levels: &mut Columns<S>,
    ) {
        let grid: &Grid = self.grid;
        for first in (0..batch.len).step_by(grid.coordinates) {
            let places = first..first + grid.coordinates;
            let group = [&batch.values[places.clone()], &batch.weights[places.clone()]];
            grid.nearest(group, scale, nudge, costs, &mut levels[places]);
        }
    }
}
