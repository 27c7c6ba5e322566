//! The types with one level of scales: the blocks of 32, the 4-bit floats and the ternary types.

use super::{decoders, look_up, scale, scale_and_shift};
use crate::bits::{Plane, spread};
use crate::half;

type Nibbles = Plane<0, 4, 16>;

/// The levels of IQ4_NL and IQ4_XS.
pub(crate) const NON_LINEAR: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice each 4-bit float. ggml reads the negative zero as positive.
const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

decoders! {
    fn q4_0(simd, block: [u8; 18], out: [f32; 32]) {
        scale(simd, &Nibbles::read(simd, &block[2..]), 8, [half::read(block)], out);
    }

    fn q4_1(simd, block: [u8; 20], out: [f32; 32]) {
        let levels = Nibbles::read(simd, &block[4..]);
        scale_and_shift(simd, &levels, [half::read(block)], [half::read(&block[2..])], out);
    }

    fn q5_0(simd, block: [u8; 22], out: [f32; 32]) {
        scale(simd, &Nibbles::add(simd, &block[6..], flags(&block[2..], 16)), 16, [half::read(block)], out);
    }

    fn q5_1(simd, block: [u8; 24], out: [f32; 32]) {
        let levels = Nibbles::add(simd, &block[8..], flags(&block[4..], 16));
        scale_and_shift(simd, &levels, [half::read(block)], [half::read(&block[2..])], out);
    }

    fn q8_0(simd, block: [u8; 34], out: [f32; 32]) {
        let [_, _, levels @ ..] = block;
        scale(simd, levels, 0, [half::read(block)], out);
    }

    fn q1_0(simd, block: [u8; 18], out: [f32; 128]) {
        scale(simd, &flags(&block[2..], 2), 1, [half::read(block)], out);
    }

    fn iq4_nl(simd, block: [u8; 18], out: [f32; 32]) {
        let levels = look_up(simd, NON_LINEAR, Nibbles::read(simd, &block[2..]));
        scale(simd, &levels, 0, [half::read(block)], out);
    }

    fn mxfp4(simd, block: [u8; 17], out: [f32; 32]) {
        let levels = look_up(simd, DOUBLED_E2M1, Nibbles::read(simd, &block[1..]));
        scale(simd, &levels, 0, [halved_e8m0(block[0])], out);
    }

    fn nvfp4(simd, block: [u8; 36], out: [f32; 64]) {
        let scales = [block[0], block[1], block[2], block[3]].map(|byte| HALVED_E4M3[usize::from(byte)]);
        let levels = look_up(simd, DOUBLED_E2M1, Plane::<0, 4, 8>::read(simd, &block[4..]));
        scale(simd, &levels, 0, scales, out);
    }

    fn tq1_0(simd, block: [u8; 54], out: [f32; 256]) {
        let mut levels = [0; 256];
        ternary_digits::<32>(block, &mut levels[..160]);
        ternary_digits::<16>(&block[32..], &mut levels[160..240]);
        ternary_digits::<4>(&block[48..], &mut levels[240..]);
        scale(simd, &levels, 1, [half::read(&block[52..])], out);
    }

    fn tq2_0(simd, block: [u8; 66], out: [f32; 256]) {
        scale(simd, &Plane::<0, 2, 32>::read(simd, block), 1, [half::read(&block[64..])], out);
    }
}

/// `value` for each bit that is set, and zero for the others.
#[inline(always)]
fn flags<const N: usize>(bytes: &[u8], value: u64) -> [u8; N] {
    let mut levels = [0; N];
    for (index, eight) in levels.as_chunks_mut().0.iter_mut().enumerate() {
        *eight = (spread(bytes[index]) * value).to_le_bytes();
    }
    levels
}

/// Each byte is a fraction of 256 in base three. The first digits of a run come first, then the second ones.
#[inline(always)]
fn ternary_digits<const RUN: usize>(bytes: &[u8], digits: &mut [u8]) {
    let mut fractions = bytes.as_chunks::<RUN>().0[0];
    for row in digits.as_chunks_mut::<RUN>().0 {
        for at in 0..RUN {
            row[at] = u8::from(fractions[at] > 85) + u8::from(fractions[at] > 170);
            fractions[at] = fractions[at].wrapping_mul(3);
        }
    }
}

/// 2 to the power of `byte - 128`. The lowest two are subnormal.
#[inline(always)]
fn halved_e8m0(byte: u8) -> f32 {
    f32::from_bits(if byte < 2 { 1 << (21 + byte) } else { u32::from(byte - 1) << 23 })
}

/// Half of each 8-bit float, without its sign. ggml reads the positive NaN as zero.
static HALVED_E4M3: [f32; 256] = {
    let mut table = [0.0; 256];
    let mut byte = 0;
    while byte < 256 {
        let (exponent, mantissa) = (byte >> 3 & 15, byte & 7);
        table[byte] =
            if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) } as f32 / 1024.0;
        byte += 1;
    }
    table[0x7f] = 0.0;
    table
};
