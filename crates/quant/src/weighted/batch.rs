//! Sixteen sub-blocks on their way into a search, and what the search chose for them.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::Method;
use crate::encode::lanes::{LANES, Lanes, load_columns, splat, to_levels, truncate};
use crate::half;

/// The most values in a sub-block.
pub(super) const LONGEST: usize = 32;

/// One vector for each place in a sub-block. Sub-blocks of 16 leave the second half unused.
pub(super) type Columns<S> = [Lanes<S>; LONGEST];

/// A magnitude that no type can hold, yet below any whose weighted error overflows.
const HOPELESS: f32 = 1e10;

/// Sixteen sub-blocks, one in each lane.
pub(super) struct Batch<S: Simd> {
    pub(super) simd: S,
    /// Values in a sub-block.
    pub(super) len: usize,
    /// How many neighbouring lanes make a block.
    pub(super) per_block: usize,
    pub(super) values: Columns<S>,
    pub(super) weights: Columns<S>,
    pub(super) min: Lanes<S>,
    pub(super) max: Lanes<S>,
    /// The root mean square.
    pub(super) rms: Lanes<S>,
}

impl<S: Simd> Batch<S> {
    #[inline(always)]
    pub(super) fn new(simd: S, len: usize, per_block: usize) -> Self {
        let zero = splat(simd, 0.0);
        let (values, weights) = ([zero; LONGEST], [zero; LONGEST]);
        Self { simd, len, per_block, values, weights, min: zero, max: zero, rms: zero }
    }

    /// Takes in up to sixteen sub-blocks and the importance of each. False if a value is hopeless.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn load<'a>(
        &mut self,
        values: &[f32],
        importance: &mut impl Iterator<Item = &'a [f32]>,
    ) -> bool {
        let mut rows = [0.0; LANES * LONGEST];
        rows[..values.len()].copy_from_slice(values);
        transpose_into(&rows, self.len, &mut self.values);
        for (row, importance) in rows.chunks_mut(self.len).take(LANES).zip(importance) {
            row.copy_from_slice(importance);
        }
        transpose_into(&rows, self.len, &mut self.weights);

        let (mut min, mut max) = (self.values[0], self.values[0]);
        let mut squares = splat(self.simd, 0.0);
        for &value in &self.values[..self.len] {
            (min, max) = (min.min(value), max.max(value));
            squares += value * value;
        }
        // Processors differ on which of two zeros is the less. Adding zero makes both positive.
        (self.min, self.max) = (min + 0.0, max + 0.0);
        self.rms = (squares / self.len as f32).sqrt();
        max.max(-min).simd_lt(HOPELESS).all_true()
    }

    /// The weighted squared error of `scale * level`, over some of the places.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "three arrays are read in step")]
    pub(super) fn error(
        &self,
        scale: Lanes<S>,
        levels: &Columns<S>,
        places: Range<usize>,
    ) -> Lanes<S> {
        let mut sum = splat(self.simd, 0.0);
        for at in places.start..places.end.min(LONGEST) {
            let miss = self.values[at] - scale * levels[at];
            sum += self.weights[at] * miss * miss;
        }
        sum
    }

    /// The lanes of each block.
    #[inline(always)]
    pub(super) fn blocks(&self) -> impl Iterator<Item = Range<usize>> + use<S> {
        let per_block = self.per_block;
        (0..LANES).step_by(per_block).map(move |first| first..first + per_block)
    }

    /// Gives every lane the number of its block that is furthest from zero.
    #[inline(always)]
    pub(super) fn peak_of_block(&self, numbers: Lanes<S>) -> Lanes<S> {
        let mut numbers = numbers.to_array();
        for block in numbers.chunks_mut(self.per_block) {
            let mut peak = 0f32;
            for &number in &*block {
                if number.abs() > peak.abs() {
                    peak = number;
                }
            }
            block.fill(peak);
        }
        Lanes::load_array(self.simd, numbers)
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn transpose_into<S: Simd>(rows: &[f32], len: usize, columns: &mut Columns<S>) {
    if len == LONGEST {
        load_columns(rows, columns);
    } else {
        load_columns(rows, &mut columns.as_chunks_mut::<16>().0[0]);
    }
}

/// One over each number, or zero for what is too small to be stored.
#[inline(always)]
pub(super) fn inverse<S: Simd>(numbers: Lanes<S>) -> Lanes<S> {
    let zero = splat(numbers.simd, 0.0);
    numbers.abs().simd_gt(1e-20).select((zero + 1.0) / numbers, zero)
}

/// Each number as an f16 would hold it. One that is too large stays, to be refused when written.
#[inline(always)]
pub(super) fn as_stored<S: Simd>(numbers: Lanes<S>) -> Lanes<S> {
    let mut stored = numbers.to_array();
    for number in &mut stored {
        *number = half::round(*number);
    }
    Lanes::load_array(numbers.simd, stored)
}

/// A number for each sub-block, as whole steps of its block's unit.
#[derive(Clone, Copy)]
pub(super) struct Stepped<S: Simd> {
    /// The same in all the lanes of a block.
    pub(super) unit: Lanes<S>,
    pub(super) steps: Lanes<S>,
}

/// What a search chose for a batch.
pub(super) struct Choice<S: Simd> {
    pub(super) levels: Columns<S>,
    pub(super) scale: Stepped<S>,
    pub(super) minimum: Stepped<S>,
}

/// What a search chose for one block. Negative numbers are in two's complement.
pub(super) struct Block<'a> {
    pub(super) levels: &'a [u8],
    /// The bits of an f16.
    pub(super) unit: u16,
    pub(super) steps: &'a [u8],
    pub(super) minimum_unit: u16,
    pub(super) minimum_steps: &'a [u8],
}

impl<S: Simd> Choice<S> {
    #[inline(always)]
    pub(super) fn new(simd: S) -> Self {
        let zero = splat(simd, 0.0);
        let none = Stepped { unit: zero, steps: zero };
        Self { levels: [zero; LONGEST], scale: none, minimum: none }
    }

    /// Packs as many blocks as `bytes` has room for. False if a unit is too large for an f16.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn write(&mut self, method: &Method, bytes: &mut [u8]) -> bool {
        let mut levels = [0; LANES * LONGEST];
        if method.sub_block == LONGEST {
            to_levels(&mut self.levels, 0.0, &mut levels);
        } else {
            let columns = &mut self.levels.as_chunks_mut::<16>().0[0];
            to_levels(columns, 0.0, &mut levels[..LANES * 16]);
        }
        let both = truncate(self.scale.steps, self.minimum.steps);
        let (steps, minimum_steps) = both.split_at(LANES);

        for (index, bytes) in bytes.chunks_mut(method.bytes).enumerate() {
            let lanes = index * method.per_block..(index + 1) * method.per_block;
            let (unit, minimum_unit) =
                (self.scale.unit[lanes.start], self.minimum.unit[lanes.start]);
            if !half::holds(unit) || !half::holds(minimum_unit) {
                return false;
            }
            let block = Block {
                levels: &levels[lanes.start * method.sub_block..lanes.end * method.sub_block],
                unit: half::narrow(unit),
                steps: &steps[lanes.clone()],
                minimum_unit: half::narrow(minimum_unit),
                minimum_steps: &minimum_steps[lanes],
            };
            bytes.fill(0);
            (method.pack)(&block, bytes);
        }
        true
    }
}
