//! Moving sixteen blocks into the lanes of vectors and out again, and ggml's rounding.
//!
//! Everything is inlined, closures too: only so is it compiled for the instruction set that was chosen.

use fearless_simd::{f32x16, i32x16, prelude::*};

pub(super) const LANES: usize = 16;

/// One number for each of sixteen blocks.
pub(super) type Lanes<S> = f32x16<S>;

#[inline(always)]
pub(super) fn splat<S: Simd>(simd: S, value: f32) -> Lanes<S> {
    Lanes::splat(simd, value)
}

/// The `index`th sixteen of `values`.
#[inline(always)]
pub(super) fn load<S: Simd>(simd: S, values: &[f32], index: usize) -> Lanes<S> {
    Lanes::load_array(simd, values.as_chunks().0[index])
}

/// Sixteen blocks of `N` as `N` columns: the first value of each block, the second, and so on.
#[inline(always)]
pub(super) fn to_columns<S: Simd, const N: usize>(simd: S, values: &[f32]) -> [Lanes<S>; N] {
    let mut rows = [splat(simd, 0.0); N];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = load(simd, values, index);
    }
    shuffle(rows, LANES.ilog2())
}

/// The inverse of [`to_columns`] for whole numbers, which it adds to `zero` and stores as bytes.
#[inline(always)]
pub(super) fn to_levels<S: Simd, const N: usize>(columns: [Lanes<S>; N], zero: f32, levels: &mut [u8]) {
    let rows = shuffle(columns, N.ilog2());
    for (index, levels) in levels.as_chunks_mut().0.iter_mut().enumerate() {
        *levels = truncate(rows[2 * index] + zero, rows[2 * index + 1] + zero);
    }
}

/// Each perfect shuffle rotates the bits of a value's index by one, so a few of them transpose.
#[inline(always)]
fn shuffle<S: Simd, const N: usize>(mut vectors: [Lanes<S>; N], times: u32) -> [Lanes<S>; N] {
    for _ in 0..times {
        let before = vectors;
        for at in 0..N / 2 {
            (vectors[2 * at], vectors[2 * at + 1]) = before[at].interleave(before[at + N / 2]);
        }
    }
    vectors
}

/// Folds each of sixteen vectors into one lane. `pick` always gets the earlier of two values first.
#[inline(always)]
pub(super) fn fold<S: Simd>(
    simd: S,
    vector: impl Fn(usize) -> Lanes<S>,
    pick: impl Fn(Lanes<S>, Lanes<S>) -> Lanes<S>,
) -> Lanes<S> {
    let mut tree = [splat(simd, 0.0); 2 * LANES];
    for at in 0..LANES {
        tree[LANES + at] = vector(at);
    }
    for at in (1..LANES).rev() {
        let (even, odd) = tree[2 * at].deinterleave(tree[2 * at + 1]);
        tree[at] = pick(even, odd);
    }
    tree[1]
}

/// Whichever is further from zero; the first if they tie.
#[inline(always)]
pub(super) fn further<S: Simd>(first: Lanes<S>, second: Lanes<S>) -> Lanes<S> {
    second.abs().simd_gt(first.abs()).select(second, first)
}

/// Rounds values in the range of an `i8` towards zero.
#[inline(always)]
pub(super) fn truncate<S: Simd>(first: Lanes<S>, second: Lanes<S>) -> [u8; 32] {
    let (low, high) = first.to_int::<i32x16<S>>().saturating_narrow(second.to_int()).split();
    low.saturating_narrow(high).to_bytes().to_array()
}

/// Adding 1.5 × 2²³ rounds a number to an integer, and leaves that in the mantissa.
const ROUNDER: f32 = 12_582_912.0;
const MANTISSA: i32 = (1 << 23) - 1;

/// ggml's rounding: to nearest even up to 2²², and garbage beyond, which degenerate blocks do reach.
#[inline(always)]
pub(super) fn nearest(value: f32) -> i32 {
    ((value + ROUNDER).to_bits().cast_signed() & MANTISSA) - (1 << 22)
}

/// [`nearest`], clamped to `low..=high`.
#[inline(always)]
pub(super) fn nearest_within<S: Simd>(values: Lanes<S>, low: i32, high: i32) -> Lanes<S> {
    let zero = ROUNDER.to_bits().cast_signed();
    let rounded = (values + ROUNDER).bitcast::<i32x16<S>>() & MANTISSA | zero & !MANTISSA;
    rounded.max(zero + low).min(zero + high).bitcast::<Lanes<S>>() - ROUNDER
}
