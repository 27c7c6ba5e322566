//! Decoders. Nearly every type is a small integer level times a scale, so a decoder only unpacks the two.

pub(crate) mod grids;
mod k_quants;
mod lattice;
mod small;

use fearless_simd::{f32x16, i8x16, prelude::*, u8x16};

pub(crate) use self::{k_quants::*, lattice::*, small::*};

/// Defines each decoder of whole blocks from the body that decodes one, compiled for each instruction set.
macro_rules! decoders {
    ($(fn $name:ident($simd:ident, $block:ident: [u8; $bytes:literal], $out:ident: [f32; $len:literal])
        $body:block)*) => {$(
        pub(crate) fn $name(blocks: &[u8], values: &mut [f32]) {
            let (blocks, values) = (blocks.as_chunks::<$bytes>().0, values.as_chunks_mut::<$len>().0);
            fearless_simd::dispatch!(crate::cpu::level(), $simd => {
                for ($block, $out) in blocks.iter().zip(values) $body
            })
        }
    )*};
}
use decoders;

/// Sets each value to `scale * (level - zero)`, with one of `scales` for each equal share of the levels.
#[inline(always)]
fn scale<S: Simd, const N: usize, const G: usize>(
    simd: S,
    levels: &[u8; N],
    zero: u8,
    scales: [f32; G],
    out: &mut [f32; N],
) {
    for (at, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
        *out = (sixteen(simd, levels, at, zero) * scales[at * 16 / (N / G)]).to_array();
    }
}

/// Sets each value to `scale * level + offset`, with one of each for each equal share of the levels.
#[inline(always)]
fn scale_and_shift<S: Simd, const N: usize, const G: usize>(
    simd: S,
    levels: &[u8; N],
    scales: [f32; G],
    offsets: [f32; G],
    out: &mut [f32; N],
) {
    for (at, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
        let group = at * 16 / (N / G);
        *out = (sixteen(simd, levels, at, 0) * scales[group] + offsets[group]).to_array();
    }
}

/// The `at`th sixteen levels, less `zero`. Left to itself the compiler vectorises across blocks, by gathers.
#[inline(always)]
fn sixteen<S: Simd>(simd: S, levels: &[u8], at: usize, zero: u8) -> f32x16<S> {
    let (low, high) =
        (u8x16::load_array(simd, levels.as_chunks().0[at]) - zero).bitcast::<i8x16<S>>().widen();
    let (low, high) = low.combine(high).widen();
    low.combine(high).to_float()
}

/// `unit * (step - zero)` for each of the quantised scales of a super-block.
#[inline(always)]
pub(crate) fn multiples<const G: usize>(unit: f32, steps: [u8; G], zero: u8) -> [f32; G] {
    let mut scales = [0.0; G];
    for at in 0..G {
        scales[at] = unit * f32::from(steps[at].wrapping_sub(zero).cast_signed());
    }
    scales
}

/// Replaces each 4-bit code with its entry in `table`.
#[inline(always)]
fn look_up<S: Simd, const N: usize>(simd: S, table: [i8; 16], mut codes: [u8; N]) -> [u8; N] {
    let table = u8x16::load_array(simd, table.map(i8::cast_unsigned));
    for codes in codes.as_chunks_mut().0 {
        *codes = table.swizzle_dyn_within_blocks(*codes).to_array();
    }
    codes
}
