//! The super-blocks of 256, whose sub-blocks have scales that are themselves quantised.

use super::small::NON_LINEAR;
use super::{decoders, look_up, multiples, scale, scale_and_shift};
use crate::bits::{Plane, read_six_bit_pairs};
use crate::half;

decoders! {
    fn q2_k(_, block: [u8; 84], out: [f32; 256]) {
        let steps = Plane::<0, 4, 16>::read::<32>(block);
        let steps = steps.as_chunks::<16>().0;
        affine(&Plane::<0, 2, 32>::read(&block[16..]), &block[80..], [steps[0], steps[1]], out);
    }

    fn q3_k(_, block: [u8; 110], out: [f32; 256]) {
        let levels = Plane::<2, 1, 32>::add(block, Plane::<0, 2, 32>::read(&block[32..]));
        let steps = Plane::<4, 2, 4>::add(&block[104..], Plane::<0, 4, 8>::read::<16>(&block[96..]));
        scale(&levels, 4, multiples(half::read(&block[108..]), steps, 32), out);
    }

    fn q4_k(_, block: [u8; 144], out: [f32; 256]) {
        affine(&Plane::<0, 4, 32>::read(&block[16..]), block, read_six_bit_pairs(&block[4..]), out);
    }

    fn q5_k(_, block: [u8; 176], out: [f32; 256]) {
        let levels = Plane::<4, 1, 32>::add(&block[16..], Plane::<0, 4, 32>::read(&block[48..]));
        affine(&levels, block, read_six_bit_pairs(&block[4..]), out);
    }

    fn q6_k(_, block: [u8; 210], out: [f32; 256]) {
        let levels = Plane::<4, 2, 32>::add(&block[128..], Plane::<0, 4, 64>::read(block));
        let steps = block[192..].as_chunks::<16>().0[0];
        scale(&levels, 32, multiples(half::read(&block[208..]), steps, 0), out);
    }

    fn iq4_xs(simd, block: [u8; 136], out: [f32; 256]) {
        let levels = look_up(simd, NON_LINEAR, Plane::<0, 4, 16>::read(&block[8..]));
        let steps = Plane::<4, 2, 1>::add(&block[2..], Plane::<0, 4, 1>::read::<8>(&block[4..]));
        scale(&levels, 0, multiples(half::read(block), steps, 32), out);
    }
}

/// `units` starts with two f16: what a step of the scales is worth, and what one of the minimums takes away.
#[inline(always)]
fn affine<const G: usize>(levels: &[u8; 256], units: &[u8], steps: [[u8; G]; 2], out: &mut [f32; 256]) {
    let scales = multiples(half::read(units), steps[0], 0);
    scale_and_shift(levels, scales, multiples(-half::read(&units[2..]), steps[1], 0), out);
}
