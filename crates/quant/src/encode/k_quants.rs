//! The super-blocks of 256: fit each sub-block, quantise the scales, then choose levels for those scales.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::encoders;
use super::lanes::{LANES, Lanes, nearest, nearest_within, to_columns, to_levels};
use super::search::{Affine, Centred, Fit, NEGLIGIBLE};
use crate::bits::{Plane, write_six_bit_pairs};
use crate::half;

encoders! {
    fn q2_k(simd, values: [f32; 256], blocks: [[u8; 84]; 1]) -> bool {
        let (x, block) = (to_columns::<_, 16>(simd, values), &mut blocks[0]);
        let mut fit = Affine { top: 3, first: -0.5, trials: 16, squared: false }.fit(&x);
        let mut scales = Scales::unsigned(fit.scale.to_array(), 15.0);
        let mut minimums = Scales::unsigned(fit.minimum.to_array(), 15.0);
        for (at, byte) in block[..16].iter_mut().enumerate() {
            // A negative scale spills into the minimum's bits, and the levels must suit what is stored.
            *byte = scales.steps[at] | minimums.steps[at] << 4;
            (scales.steps[at], minimums.steps[at]) = (*byte & 15, *byte >> 4);
        }
        (*fit.scale, *fit.minimum) = (scales.stored(0), minimums.stored(0));
        Plane::<0, 2, 32>::write(&levels::<_, 16, 256>(&x, fit, 0..4), &mut block[16..]);
        scales.write_unit(&mut block[80..]) & minimums.write_unit(&mut block[82..])
    }

    fn q3_k(simd, values: [f32; 256], blocks: [[u8; 110]; 1]) -> bool {
        let (x, block) = (to_columns(simd, values), &mut blocks[0]);
        let mut fit = Centred::new(&x, 4).fit_by_descent();
        let scales = Scales::signed(fit.scale.to_array(), 32, 32, 0.0).unwrap_or(Scales::ZERO);
        *fit.scale = scales.stored(32);
        let levels = levels::<_, 16, 256>(&x, fit, -4..4);
        Plane::<2, 1, 32>::write(&levels, block);
        Plane::<0, 2, 32>::write(&levels, &mut block[32..]);
        Plane::<0, 4, 8>::write(&scales.steps, &mut block[96..]);
        Plane::<4, 2, 4>::write(&scales.steps, &mut block[104..]);
        scales.write_unit(&mut block[108..])
    }

    fn q4_k(simd, values: [f32; 512], blocks: [[u8; 144]; 2]) -> bool {
        in_sub_blocks_of_32(simd, values, Affine { top: 15, first: -1.0, trials: 21, squared: true }, blocks)
    }

    fn q5_k(simd, values: [f32; 512], blocks: [[u8; 176]; 2]) -> bool {
        in_sub_blocks_of_32(simd, values, Affine { top: 31, first: -0.5, trials: 16, squared: true }, blocks)
    }

    fn q6_k(simd, values: [f32; 256], blocks: [[u8; 210]; 1]) -> bool {
        let (x, block) = (to_columns(simd, values), &mut blocks[0]);
        let mut fit = Centred::new(&x, 32).fit_by_stretching();
        if let Some(scales) = Scales::signed(fit.scale.to_array(), 128, 0, NEGLIGIBLE) {
            *fit.scale = scales.stored(0);
            let levels = levels::<_, 16, 256>(&x, fit, -32..32);
            Plane::<0, 4, 64>::write(&levels, block);
            Plane::<4, 2, 32>::write(&levels, &mut block[128..]);
            block[192..208].copy_from_slice(&scales.steps);
            scales.write_unit(&mut block[208..])
        } else {
            block.fill(0);
            true
        }
    }
}

/// Q4_K and Q5_K, two super-blocks at a time.
#[inline(always)]
fn in_sub_blocks_of_32<S: Simd, const B: usize>(
    simd: S,
    values: &[f32; 512],
    search: Affine,
    blocks: &mut [[u8; B]],
) -> bool {
    let x = to_columns::<_, 32>(simd, values);
    let (mut fit, mut fits) = (search.fit(&x), true);
    let lanes = fit.scale.as_chunks_mut().0.iter_mut().zip(fit.minimum.as_chunks_mut().0);
    for (block, (scale, minimum)) in blocks.iter_mut().zip(lanes) {
        let (mut scales, mut minimums) = (Scales::unsigned(*scale, 63.0), Scales::unsigned(*minimum, 63.0));
        for at in 0..8 {
            (scales.steps[at], minimums.steps[at]) = (scales.steps[at].min(63), minimums.steps[at].min(63));
        }
        (*scale, *minimum) = (scales.stored(0), minimums.stored(0));
        fits &= scales.write_unit(block) & minimums.write_unit(&mut block[2..]);
        write_six_bit_pairs(&scales.steps, &minimums.steps, &mut block[4..]);
    }
    let levels = levels::<_, 32, 512>(&x, fit, 0..search.top + 1);
    for (block, levels) in blocks.iter_mut().zip(levels.as_chunks::<256>().0) {
        Plane::<0, 4, 32>::write(levels, &mut block[B - 128..]);
        if search.top > 15 {
            Plane::<4, 1, 32>::write(levels, &mut block[16..]);
        }
    }
    fits
}

/// The levels for the scales and minimums as stored, counted from the lowest of `range`. A sub-block whose
/// scale became zero keeps those of its search.
#[inline(always)]
fn levels<S: Simd, const N: usize, const ALL: usize>(
    x: &[Lanes<S>; N],
    mut fit: Fit<S, N>,
    range: Range<i32>,
) -> [u8; ALL] {
    const { assert!(ALL == N * LANES) };
    let vanished = fit.scale.simd_eq(0.0);
    for (level, &x) in fit.levels.iter_mut().zip(x) {
        *level = vanished
            .select(*level, nearest_within((x + fit.minimum) / fit.scale, range.start, range.end - 1));
    }
    let mut levels = [0; ALL];
    to_levels(fit.levels, -range.start as f32, &mut levels);
    levels
}

/// The scales, or the minimums, of a super-block as whole steps of one f16.
struct Scales<const G: usize> {
    unit: f32,
    steps: [u8; G],
}

impl<const G: usize> Scales<G> {
    const ZERO: Self = Self { unit: 0.0, steps: [0; G] };

    /// The largest of `values` takes `top` steps. A negative one wraps around.
    #[inline(always)]
    fn unsigned(values: [f32; G], top: f32) -> Self {
        let largest =
            values.iter().fold(0.0, |largest, &value| if value > largest { value } else { largest });
        let mut steps = [0; G];
        if largest > 0.0 {
            for at in 0..G {
                steps[at] = nearest(top / largest * values[at]) as u8;
            }
        }
        Self { unit: largest / top, steps }
    }

    /// The value furthest from zero takes `-half` steps, counted from `zero`. `None` if it is zero or less
    /// than `least` from it.
    #[inline(always)]
    fn signed(values: [f32; G], half: i32, zero: i32, least: f32) -> Option<Self> {
        let peak =
            values.iter().fold(0f32, |peak, &value| if value.abs() > peak.abs() { value } else { peak });
        if peak == 0.0 || peak.abs() < least {
            return None;
        }
        let (stretch, mut steps) = (-half as f32 / peak, [0; G]);
        for at in 0..G {
            steps[at] = (nearest(stretch * values[at]).clamp(-half, half - 1) + zero) as u8;
        }
        Some(Self { unit: 1.0 / stretch, steps })
    }

    /// What a decoder will read.
    #[inline(always)]
    fn stored(&self, zero: u8) -> [f32; G] {
        crate::decode::multiples(half::widen(half::narrow(self.unit)), self.steps, zero)
    }

    /// Writes the f16, and tells whether it is finite.
    #[inline(always)]
    fn write_unit(&self, bytes: &mut [u8]) -> bool {
        bytes[..2].copy_from_slice(&half::narrow(self.unit).to_le_bytes());
        half::holds(self.unit)
    }
}
