//! The super-blocks of 256, whose sub-blocks have scales that are themselves quantised.

use fearless_simd::Simd;

use super::small::NON_LINEAR;
use super::{decoders, look_up, multiples, scale, scale_and_shift};
use crate::bits::{Plane, read_six_bit_pairs};
use crate::half;

decoders! {
    fn q2_k(simd, block: [u8; 84], out: [f32; 256]) {
        let steps = Plane::<0, 4, 16>::read::<_, 32>(simd, block);
        let steps = steps.as_chunks::<16>().0;
        affine(simd, &Plane::<0, 2, 32>::read(simd, &block[16..]), &block[80..], [steps[0], steps[1]], out);
    }

    fn q3_k(simd, block: [u8; 110], out: [f32; 256]) {
        let levels = Plane::<2, 1, 32>::add(simd, block, Plane::<0, 2, 32>::read(simd, &block[32..]));
        let steps: [_; 16] = Plane::<0, 4, 8>::read(simd, &block[96..]);
        let steps = Plane::<4, 2, 4>::add(simd, &block[104..], steps);
        scale(simd, &levels, 4, multiples(half::read(&block[108..]), steps, 32), out);
    }

    fn q4_k(simd, block: [u8; 144], out: [f32; 256]) {
        let levels = Plane::<0, 4, 32>::read(simd, &block[16..]);
        affine(simd, &levels, block, read_six_bit_pairs(&block[4..]), out);
    }

    fn q5_k(simd, block: [u8; 176], out: [f32; 256]) {
        let levels = Plane::<4, 1, 32>::add(simd, &block[16..], Plane::<0, 4, 32>::read(simd, &block[48..]));
        affine(simd, &levels, block, read_six_bit_pairs(&block[4..]), out);
    }

    fn q6_k(simd, block: [u8; 210], out: [f32; 256]) {
        let levels = Plane::<4, 2, 32>::add(simd, &block[128..], Plane::<0, 4, 64>::read(simd, block));
        let steps = block[192..].as_chunks::<16>().0[0];
        scale(simd, &levels, 32, multiples(half::read(&block[208..]), steps, 0), out);
    }

    fn iq4_xs(simd, block: [u8; 136], out: [f32; 256]) {
        let levels = look_up(simd, NON_LINEAR, Plane::<0, 4, 16>::read(simd, &block[8..]));
        let steps: [_; 8] = Plane::<0, 4, 1>::read(simd, &block[4..]);
        let steps = Plane::<4, 2, 1>::add(simd, &block[2..], steps);
        scale(simd, &levels, 0, multiples(half::read(block), steps, 32), out);
    }
}

/// `units` starts with two f16: what a step of the scales is worth, and what one of the minimums takes away.
#[inline(always)]
fn affine<S: Simd, const G: usize>(
    simd: S,
    levels: &[u8; 256],
    units: &[u8],
    steps: [[u8; G]; 2],
    out: &mut [f32; 256],
) {
    let scales = multiples(half::read(units), steps[0], 0);
    scale_and_shift(simd, levels, scales, multiples(-half::read(&units[2..]), steps[1], 0), out);
}
