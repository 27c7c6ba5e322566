//! Moving sixteen blocks into the lanes of vectors and out again, and ggml's rounding.
//!
//! Everything is inlined, closures too: only so is it compiled for the instruction set that was chosen. A
//! debug build keeps the largest functions apart, or one stack frame would take most of a megabyte.

use fearless_simd::{f32x16, i32x16, prelude::*};

pub(crate) const LANES: usize = 16;

/// One number for each of sixteen blocks.
pub(crate) type Lanes<S> = f32x16<S>;

#[inline(always)]
pub(crate) fn splat<S: Simd>(simd: S, value: f32) -> Lanes<S> {
    Lanes::splat(simd, value)
}

/// The `index`th sixteen of `values`.
#[inline(always)]
pub(crate) fn load<S: Simd>(simd: S, values: &[f32], index: usize) -> Lanes<S> {
    Lanes::load_array(simd, values.as_chunks().0[index])
}

/// Sixteen blocks of `N` as `N` columns: the first value of each block, the second, and so on.
#[inline(always)]
pub(crate) fn load_columns<S: Simd, const N: usize>(values: &[f32], columns: &mut [Lanes<S>; N]) {
    let simd = columns[0].simd;
    for (part, square) in columns.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
        for (block, row) in square.iter_mut().enumerate() {
            *row = load(simd, values, block * (N / LANES) + part);
        }
        transpose(square);
    }
}

/// The inverse of [`load_columns`] for whole numbers, which it adds to `zero` and stores as bytes.
#[inline(always)]
pub(crate) fn to_levels<S: Simd, const N: usize>(
    columns: &mut [Lanes<S>; N],
    zero: f32,
    levels: &mut [u8],
) {
    for square in columns.as_chunks_mut().0 {
        transpose(square);
    }
    let row = |index: usize| index % (N / LANES) * LANES + index / (N / LANES);
    for (index, levels) in levels.as_chunks_mut().0.iter_mut().enumerate() {
        *levels = truncate(columns[row(2 * index)] + zero, columns[row(2 * index + 1)] + zero);
    }
}

/// Each round trades one bit of a value's row for one of its column.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn transpose<S: Simd>(square: &mut [Lanes<S>; LANES]) {
    interleave::<S, 8>(square);
    interleave::<S, 4>(square);
    interleave::<S, 2>(square);
    interleave::<S, 1>(square);
}

#[inline(always)]
fn interleave<S: Simd, const APART: usize>(square: &mut [Lanes<S>; LANES]) {
    for pair in 0..LANES / 2 {
        let at = pair + pair / APART * APART;
        (square[at], square[at + APART]) = square[at].interleave(square[at + APART]);
    }
}

/// Folds each of sixteen vectors into one lane. `pick` always gets the earlier of two values first.
#[inline(always)]
pub(crate) fn fold<S: Simd>(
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
pub(crate) fn further<S: Simd>(first: Lanes<S>, second: Lanes<S>) -> Lanes<S> {
    second.abs().simd_gt(first.abs()).select(second, first)
}

/// Rounds values in the range of an `i8` towards zero.
#[inline(always)]
pub(crate) fn truncate<S: Simd>(first: Lanes<S>, second: Lanes<S>) -> [u8; 32] {
    let (low, high) = first.to_int::<i32x16<S>>().saturating_narrow(second.to_int()).split();
    low.saturating_narrow(high).to_bytes().to_array()
}

/// Adding 1.5 × 2²³ rounds a number to an integer, and leaves that in the mantissa.
const ROUNDER: f32 = 12_582_912.0;
const ZERO: i32 = ROUNDER.to_bits().cast_signed();
const MANTISSA: i32 = (1 << 23) - 1;

/// ggml's rounding: to nearest even up to 2²², and garbage beyond, which degenerate blocks do reach.
#[inline(always)]
pub(crate) fn nearest(value: f32) -> i32 {
    ((value + ROUNDER).to_bits().cast_signed() & MANTISSA) - (1 << 22)
}

/// [`nearest`], clamped to `low..=high`.
#[inline(always)]
pub(crate) fn nearest_within<S: Simd>(values: Lanes<S>, low: i32, high: i32) -> Lanes<S> {
    clamp_rounded(
        (values + ROUNDER).bitcast::<i32x16<S>>() & MANTISSA | ZERO & !MANTISSA,
        low,
        high,
    )
}

/// The magnitude up to which [`nearest`] is plain rounding, with a margin.
pub(crate) const TAME: f32 = 4e6;

/// [`nearest_within`] in fewer instructions, for values within [`TAME`].
#[inline(always)]
pub(crate) fn round_within<S: Simd>(values: Lanes<S>, low: i32, high: i32) -> Lanes<S> {
    clamp_rounded((values + ROUNDER).bitcast(), low, high)
}

/// Clamping as integers leaves the floating-point adders, which the searches wait for, to other work.
#[inline(always)]
fn clamp_rounded<S: Simd>(bits: i32x16<S>, low: i32, high: i32) -> Lanes<S> {
    bits.max(ZERO + low).min(ZERO + high).bitcast::<Lanes<S>>() - ROUNDER
}
