//! The blocks of 32, whose scale follows from their extreme values.

use fearless_simd::prelude::*;

use super::encoders;
use super::lanes::{LANES, Lanes, fold, further, load, splat, truncate};
use crate::bits::{Plane, gather};
use crate::half;

encoders! {
    fn q8_0(simd, values: [f32; 512], blocks: [[u8; 34]; 16]) -> bool {
        let largest = fold(
            simd,
            #[inline(always)]
            |block| load(simd, values, 2 * block).abs().max(load(simd, values, 2 * block + 1).abs()),
            #[inline(always)]
            |a, b| a.max(b),
        );
        let steps = Steps::new(largest / 127.0, 0.0);
        // Just under a half, so that truncation rounds ties away from zero and nothing else wrongly.
        let almost_half = splat(simd, 0.5f32.next_down());
        for (at, block) in blocks.iter_mut().enumerate() {
            let low = load(simd, values, 2 * at) * steps.inverse[at];
            let high = load(simd, values, 2 * at + 1) * steps.inverse[at];
            let levels = truncate(low + almost_half.copysign(low), high + almost_half.copysign(high));
            block[2..].copy_from_slice(&levels);
        }
        write_halves(steps.size, blocks, 0)
    }

    fn q4_0(simd, values: [f32; 512], blocks: [[u8; 18]; 16]) -> bool {
        centred(simd, values, 4, blocks)
    }

    fn q5_0(simd, values: [f32; 512], blocks: [[u8; 22]; 16]) -> bool {
        centred(simd, values, 5, blocks)
    }

    fn q4_1(simd, values: [f32; 512], blocks: [[u8; 20]; 16]) -> bool {
        from_minimum(simd, values, 4, blocks)
    }

    fn q5_1(simd, values: [f32; 512], blocks: [[u8; 24]; 16]) -> bool {
        from_minimum(simd, values, 5, blocks)
    }
}

/// The distance between two levels in each block. A value's level is `value * inverse + bias`, truncated.
struct Steps<S: Simd> {
    size: Lanes<S>,
    inverse: Lanes<S>,
    bias: Lanes<S>,
}

impl<S: Simd> Steps<S> {
    #[inline(always)]
    fn new(size: Lanes<S>, bias: f32) -> Self {
        let (zero, inverse) = (splat(size.simd, 0.0), splat(size.simd, 1.0) / size);
        let usable = inverse.abs().simd_lt(f32::INFINITY);
        // Where a step is too small to invert, llama-quantize on x86 makes every level zero.
        let bias = (usable | size.simd_eq(zero)).select(zero + bias, zero);
        Self { size, inverse: usable.select(inverse, zero), bias }
    }

    /// Ends each block with its levels, which count from `origin`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn write_levels<const B: usize>(
        &self,
        values: &[f32; 512],
        origin: Lanes<S>,
        bits: u32,
        blocks: &mut [[u8; B]],
    ) {
        let (simd, top) = (origin.simd, ((1 << bits) - 1) as f32);
        for (at, block) in blocks.iter_mut().enumerate() {
            let low = (load(simd, values, 2 * at) - origin[at]) * self.inverse[at] + self.bias[at];
            let high =
                (load(simd, values, 2 * at + 1) - origin[at]) * self.inverse[at] + self.bias[at];
            let levels = truncate(low.min(top), high.min(top));
            Plane::<0, 4, 16>::write(simd, &levels, &mut block[B - 16..]);
            if bits == 5 {
                for (byte, &eight) in block[B - 20..].iter_mut().zip(levels.as_chunks().0) {
                    *byte = gather(u64::from_le_bytes(eight) >> 4);
                }
            }
        }
    }
}

/// The value furthest from zero gets the lowest level, and zero the middle one.
#[inline(always)]
fn centred<S: Simd, const B: usize>(
    simd: S,
    values: &[f32; 512],
    bits: u32,
    blocks: &mut [[u8; B]],
) -> bool {
    let middle = (1 << (bits - 1)) as f32;
    let peak = extreme(
        simd,
        values,
        #[inline(always)]
        |a, b| further(a, b),
    );
    // Adding zero makes a negative zero positive.
    let steps = Steps::new((peak + 0.0) / -middle, middle + 0.5);
    steps.write_levels(values, splat(simd, 0.0), bits, blocks);
    write_halves(steps.size, blocks, 0)
}

/// The levels run from the smallest value to the largest.
#[inline(always)]
fn from_minimum<S: Simd, const B: usize>(
    simd: S,
    values: &[f32; 512],
    bits: u32,
    blocks: &mut [[u8; B]],
) -> bool {
    // The minimum is stored, so of two zeros it must be the first.
    let min = extreme(
        simd,
        values,
        #[inline(always)]
        |a, b| b.simd_lt(a).select(b, a),
    );
    let max = extreme(
        simd,
        values,
        #[inline(always)]
        |a, b| b.simd_gt(a).select(b, a),
    );
    let steps = Steps::new((max - min) / ((1 << bits) - 1) as f32, 0.5);
    steps.write_levels(values, min, bits, blocks);
    write_halves(steps.size, blocks, 0) & write_halves(min, blocks, 2)
}

/// The value of each block that `pick` prefers, given the earlier one first.
#[cfg_attr(not(debug_assertions), inline(always))]
fn extreme<S: Simd>(
    simd: S,
    values: &[f32; 512],
    pick: impl Fn(Lanes<S>, Lanes<S>) -> Lanes<S> + Copy,
) -> Lanes<S> {
    fold(
        simd,
        #[inline(always)]
        |block| {
            let (even, odd) =
                load(simd, values, 2 * block).deinterleave(load(simd, values, 2 * block + 1));
            pick(even, odd)
        },
        pick,
    )
}

/// Puts an f16 at byte `at` of each block, and tells whether all are finite.
#[inline(always)]
fn write_halves<S: Simd, const B: usize>(
    values: Lanes<S>,
    blocks: &mut [[u8; B]],
    at: usize,
) -> bool {
    let (mut halves, mut finite) = ([0; LANES], true);
    for lane in 0..LANES {
        halves[lane] = half::narrow(values[lane]);
        finite &= half::holds(values[lane]);
    }
    for (block, half) in blocks.iter_mut().zip(halves) {
        block[at..at + 2].copy_from_slice(&half.to_le_bytes());
    }
    finite
}
