//! The super-blocks of 256: fit each sub-block, quantise the scales, then choose levels for those scales.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::affine::{Affine, Search};
use super::centred::{Centred, NEGLIGIBLE};
use super::encoders;
use super::lanes::{LANES, Lanes, load_columns, nearest, nearest_within, splat, to_levels};
use crate::bits::{Plane, write_six_bit_pairs};
use crate::half;

encoders! {
    fn q2_k(simd, values: [f32; 512], blocks: [[u8; 84]; 2]) -> bool {
        let (mut searches, mut fits) = ([Search::<_, 16>::new(simd), Search::new(simd)], true);
        Affine { top: 3, first: -0.5, trials: 16, squared: false }.fit(values, &mut searches);
        for (search, block) in searches.iter_mut().zip(blocks) {
            let mut scales = Scales::unsigned(search.best.scale.to_array(), 15.0);
            let mut minimums = Scales::unsigned((-search.best.offset).to_array(), 15.0);
            for (at, byte) in block[..16].iter_mut().enumerate() {
                // A negative scale spills into the minimum's bits, and the levels must suit what is stored.
                *byte = scales.steps[at] | minimums.steps[at] << 4;
                (scales.steps[at], minimums.steps[at]) = (*byte & 15, *byte >> 4);
            }
            let stored = [scales.stored(0), minimums.stored(0)];
            let levels: [_; 256] = settle(&search.x, &mut search.levels, stored, 0..4);
            Plane::<0, 2, 32>::write(simd, &levels, &mut block[16..]);
            fits &= scales.write_unit(&mut block[80..]) & minimums.write_unit(&mut block[82..]);
        }
        fits
    }

    fn q3_k(simd, values: [f32; 256], blocks: [[u8; 110]; 1]) -> bool {
        let ([mut x, mut levels], block) = ([[splat(simd, 0.0); 16]; 2], &mut blocks[0]);
        load_columns(values, &mut x);
        let scales = Centred::new(&x, 4).fit_by_descent(&mut levels);
        let scales = Scales::signed(scales.to_array(), 32, 32, 0.0).unwrap_or(Scales::ZERO);
        let levels: [_; 256] = settle(&x, &mut levels, [scales.stored(32), [0.0; LANES]], -4..4);
        Plane::<2, 1, 32>::write(simd, &levels, block);
        Plane::<0, 2, 32>::write(simd, &levels, &mut block[32..]);
        Plane::<0, 4, 8>::write(simd, &scales.steps, &mut block[96..]);
        Plane::<4, 2, 4>::write(simd, &scales.steps, &mut block[104..]);
        scales.write_unit(&mut block[108..])
    }

    fn q4_k(simd, values: [f32; 1024], blocks: [[u8; 144]; 4]) -> bool {
        in_sub_blocks_of_32(simd, values, Affine { top: 15, first: -1.0, trials: 21, squared: true }, blocks)
    }

    fn q5_k(simd, values: [f32; 1024], blocks: [[u8; 176]; 4]) -> bool {
        in_sub_blocks_of_32(simd, values, Affine { top: 31, first: -0.5, trials: 16, squared: true }, blocks)
    }

    fn q6_k(simd, values: [f32; 256], blocks: [[u8; 210]; 1]) -> bool {
        let ([mut x, mut levels], block) = ([[splat(simd, 0.0); 16]; 2], &mut blocks[0]);
        load_columns(values, &mut x);
        let scales = Centred::new(&x, 32).fit_by_stretching(&mut levels);
        if let Some(scales) = Scales::signed(scales.to_array(), 128, 0, NEGLIGIBLE) {
            let levels: [_; 256] = settle(&x, &mut levels, [scales.stored(0), [0.0; LANES]], -32..32);
            Plane::<0, 4, 64>::write(simd, &levels, block);
            Plane::<4, 2, 32>::write(simd, &levels, &mut block[128..]);
            block[192..208].copy_from_slice(&scales.steps);
            scales.write_unit(&mut block[208..])
        } else {
            block.fill(0);
            true
        }
    }
}

/// Q4_K and Q5_K, of which two super-blocks fill the lanes.
#[inline(always)]
fn in_sub_blocks_of_32<S: Simd, const B: usize>(
    simd: S,
    values: &[f32; 1024],
    affine: Affine,
    blocks: &mut [[u8; B]],
) -> bool {
    let (mut searches, mut fits) = ([Search::<_, 32>::new(simd), Search::new(simd)], true);
    affine.fit(values, &mut searches);
    for (search, blocks) in searches.iter_mut().zip(blocks.chunks_mut(2)) {
        let (mut all_scales, mut all_minimums) =
            (search.best.scale.to_array(), (-search.best.offset).to_array());
        let halves = all_scales.as_chunks_mut().0.iter_mut().zip(all_minimums.as_chunks_mut().0);
        for (block, (scale, minimum)) in blocks.iter_mut().zip(halves) {
            let (mut scales, mut minimums) =
                (Scales::unsigned(*scale, 63.0), Scales::unsigned(*minimum, 63.0));
            for step in scales.steps.iter_mut().chain(&mut minimums.steps) {
                *step = (*step).min(63);
            }
            (*scale, *minimum) = (scales.stored(0), minimums.stored(0));
            fits &= scales.write_unit(block) & minimums.write_unit(&mut block[2..]);
            write_six_bit_pairs(&scales.steps, &minimums.steps, &mut block[4..]);
        }
        let levels: [_; 512] =
            settle(&search.x, &mut search.levels, [all_scales, all_minimums], 0..affine.top + 1);
        for (block, levels) in blocks.iter_mut().zip(levels.as_chunks::<256>().0) {
            Plane::<0, 4, 32>::write(simd, levels, &mut block[B - 128..]);
            if affine.top > 15 {
                Plane::<4, 1, 32>::write(simd, levels, &mut block[16..]);
            }
        }
    }
    fits
}

/// The levels for the scales and minimums as stored, counted from the lowest of `range`. A sub-block whose
/// scale became zero keeps those that were `searched`.
#[cfg_attr(not(debug_assertions), inline(always))]
fn settle<S: Simd, const N: usize, const ALL: usize>(
    x: &[Lanes<S>; N],
    searched: &mut [Lanes<S>; N],
    [scales, minimums]: [[f32; LANES]; 2],
    range: Range<i32>,
) -> [u8; ALL] {
    const { assert!(ALL == N * LANES) };
    let (scales, minimums) =
        (Lanes::load_array(x[0].simd, scales), Lanes::load_array(x[0].simd, minimums));
    for (level, &x) in searched.iter_mut().zip(x) {
        let settled = nearest_within((x + minimums) / scales, range.start, range.end - 1);
        *level = scales.simd_eq(0.0).select(*level, settled);
    }
    let mut levels = [0; ALL];
    to_levels(searched, -range.start as f32, &mut levels);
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
        let largest = values
            .iter()
            .fold(0.0, |largest, &value| if value > largest { value } else { largest });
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
        let peak = values
            .iter()
            .fold(0f32, |peak, &value| if value.abs() > peak.abs() { value } else { peak });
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
