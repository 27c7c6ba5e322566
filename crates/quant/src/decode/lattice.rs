//! The IQ types that store each few values as the index of a point in a grid.

use super::{decoders, grids, scale};
use crate::bits::{ONES, Plane, spread, word16, word32};
use crate::half;

decoders! {
    fn iq2_xxs(simd, block: [u8; 66], out: [f32; 256]) {
        // Each 32 values have four indices, then a word of signs and a scale.
        let words: [u32; 8] = table(|group| word32(&block[2..], 2 * group + 1));
        let levels = points(|at| {
            let index = block[2 + at / 4 * 8 + at % 4];
            negate(grids::IQ2_XXS[usize::from(index)], even_signs(words[at / 4] >> (at % 4 * 7)))
        });
        let steps: [_; 8] = table(|at| (words[at] >> 28) as u8);
        scale(simd, &levels, 0, odd_multiples(half::read(block) / 8.0, steps), out);
    }

    fn iq2_xs(simd, block: [u8; 74], out: [f32; 256]) {
        let levels = points(|at| {
            let word = word16(&block[2..], at);
            negate(grids::IQ2_XS[usize::from(word & 511)], even_signs(u32::from(word >> 9)))
        });
        let steps: [_; 16] = Pairs::read(simd, &block[66..]);
        scale(simd, &levels, 0, odd_multiples(half::read(block) / 8.0, steps), out);
    }

    fn iq2_s(simd, block: [u8; 82], out: [f32; 256]) {
        let levels = points(|at| {
            let index = index(block[2 + at], block[66 + at / 4] >> (at % 4 * 2) & 3);
            negate(grids::IQ2_S[index], block[34 + at])
        });
        let steps: [_; 16] = Pairs::read(simd, &block[74..]);
        scale(simd, &levels, 0, odd_multiples(half::read(block) / 8.0, steps), out);
    }

    fn iq3_xxs(simd, block: [u8; 98], out: [f32; 256]) {
        let words: [u32; 8] = table(|group| word32(&block[66..], group));
        let four = |at: usize| grids::IQ3_XXS[usize::from(block[2 + at])];
        let signs = |at: usize| even_signs(words[at / 4] >> (at % 4 * 7));
        let levels = points(|at| negate(four(2 * at) | four(2 * at + 1) << 32, signs(at)));
        let steps: [_; 8] = table(|at| (words[at] >> 28) as u8);
        scale(simd, &levels, 0, odd_multiples(half::read(block) / 4.0, steps), out);
    }

    fn iq3_s(simd, block: [u8; 110], out: [f32; 256]) {
        let four = |at: usize| grids::IQ3_S[index(block[2 + at], block[66 + at / 8] >> (at % 8) & 1)];
        let levels = points(|at| negate(four(2 * at) | four(2 * at + 1) << 32, block[74 + at]));
        let steps: [_; 8] = Pairs::read(simd, &block[106..]);
        scale(simd, &levels, 0, odd_multiples(half::read(block), steps), out);
    }

    fn iq1_s(simd, block: [u8; 50], out: [f32; 256]) {
        // Each 32 values have a word: the top bits of four indices, a scale, and which way they are nudged.
        let word = |group: usize| word16(&block[34..], group);
        let levels = points(|at| {
            nudged(index(block[2 + at], (word(at / 4) >> (at % 4 * 3)) as u8 & 7), word(at / 4) >> 15 == 1)
        });
        let steps = table(|group| (word(group) >> 12) as u8 & 7);
        scale(simd, &levels, NUDGED_ZERO, odd_multiples::<8>(half::read(block) / 8.0, steps), out);
    }

    fn iq1_m(simd, block: [u8; 56], out: [f32; 256]) {
        let levels = points(|at| {
            let nibble = block[32 + at / 2] >> (at % 2 * 4);
            nudged(index(block[at], nibble & 7), nibble & 8 != 0)
        });
        // Four words each hold four scales and, above them, a quarter of the f16.
        let word = |at: usize| word16(&block[48..], at);
        let unit = half::widen((0..4).fold(0, |bits, at| bits | word(at) >> 12 << (4 * at)));
        let steps = table(|group| (word(group / 4) >> (group % 4 * 3)) as u8 & 7);
        scale(simd, &levels, NUDGED_ZERO, odd_multiples::<16>(unit / 8.0, steps), out);
    }
}

/// Two neighbouring 4-bit scales in each byte.
type Pairs = Plane<0, 4, 1>;

/// Like `array::from_fn`, but sure to be inlined, and so compiled for the caller's instruction set.
#[inline(always)]
fn table<T: Copy + Default, const N: usize>(entry: impl Fn(usize) -> T) -> [T; N] {
    let mut table = [T::default(); N];
    for (at, slot) in table.iter_mut().enumerate() {
        *slot = entry(at);
    }
    table
}

/// The levels of a super-block, from a word for each eight.
#[inline(always)]
fn points(eight: impl Fn(usize) -> u64) -> [u8; 256] {
    let mut levels = [0; 256];
    for (at, slot) in levels.as_chunks_mut().0.iter_mut().enumerate() {
        *slot = eight(at).to_le_bytes();
    }
    levels
}

#[inline(always)]
fn index(low: u8, high: u8) -> usize {
    usize::from(u16::from_le_bytes([low, high]))
}

#[inline(always)]
fn odd_multiples<const G: usize>(unit: f32, steps: [u8; G]) -> [f32; G] {
    table(|at| unit * f32::from(2 * steps[at] + 1))
}

/// Seven stored signs, and an eighth that makes the number of minuses even.
#[inline(always)]
fn even_signs(word: u32) -> u8 {
    (word & 127 | (word & 127).count_ones() << 7) as u8
}

/// Negates the bytes that `signs` marks. None is zero, so nothing carries from one to the next.
#[inline(always)]
fn negate(point: u64, signs: u8) -> u64 {
    (point ^ (spread(signs) * 255)) + spread(signs)
}

const NUDGED_ZERO: u8 = 9;

/// A ternary point moved up or down by an eighth, in eighths above `-NUDGED_ZERO`.
#[inline(always)]
fn nudged(index: usize, down: bool) -> u64 {
    grids::IQ1[index] + u64::from(!down) * 2 * ONES
}
