//! The searches for a sub-block's scale where there is no minimum: those of Q3_K and Q6_K.

use fearless_simd::prelude::*;

use super::lanes::{Lanes, further, nearest_within, round_within, splat};

/// A magnitude below which a sub-block, or a super-block's scale, counts as zero.
pub(super) const NEGLIGIBLE: f32 = 1e-15;
/// A magnitude that no K-quant can hold, yet below any whose sums turn to NaN and so pass for zero.
const HOPELESS: f32 = 1e10;

/// Sub-blocks to be fitted through zero by the levels `-half..half`, with each value's square as its weight.
pub(super) struct Centred<'a, S: Simd> {
    x: &'a [Lanes<S>; 16],
    w: [Lanes<S>; 16],
    wx: [Lanes<S>; 16],
    peak: Lanes<S>,
    half: i32,
}

impl<'a, S: Simd> Centred<'a, S> {
    #[inline(always)]
    pub(super) fn new(x: &'a [Lanes<S>; 16], half: i32) -> Self {
        let (mut w, mut wx, mut peak) = (*x, *x, x[0]);
        for at in 0..16 {
            w[at] = x[at] * x[at];
            wx[at] = w[at] * x[at];
            peak = further(peak, x[at]);
        }
        Self { x, w, wx, peak, half }
    }

    /// Q6_K's search: the best of nineteen stretches. Sets the levels and returns the scale.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn fit_by_stretching(&self, levels: &mut [Lanes<S>; 16]) -> Lanes<S> {
        let zero = splat(self.peak.simd, 0.0);
        let mut stretches = [zero; 18];
        for (stretch, tenths) in stretches.iter_mut().zip((-9..0).chain(1..10)) {
            *stretch = self.stretch(tenths);
        }
        let mut best_stretch = self.stretch(0);
        let [(sum_lx, sum_ll)] = self.sums([best_stretch]);
        let mut scale = sum_ll.simd_eq(zero).select(zero, sum_lx / sum_ll);
        let mut gain = scale * sum_lx;
        for &pair in stretches.as_chunks::<2>().0 {
            let sums = self.sums(pair);
            for (&stretch, &(sum_lx, sum_ll)) in pair.iter().zip(&sums) {
                let better = sum_ll.simd_gt(zero) & (sum_lx * sum_lx).simd_gt(gain * sum_ll);
                scale = better.select(sum_lx / sum_ll, scale);
                gain = better.select(scale * sum_lx, gain);
                best_stretch = better.select(stretch, best_stretch);
            }
        }
        self.assign(best_stretch, levels);
        self.finish(scale, levels)
    }

    /// Q3_K's search: up to five rounds of moving one level at a time to where the others want it. Sets the
    /// levels and returns the scale.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn fit_by_descent(&self, levels: &mut [Lanes<S>; 16]) -> Lanes<S> {
        let (zero, stretch) = (splat(self.peak.simd, 0.0), self.stretch(0));
        self.assign(stretch, levels);
        let [(mut sum_lx, mut sum_ll)] = self.sums([stretch]);
        for _ in 0..5 {
            let mut settled = true;
            for (at, level) in levels.iter_mut().enumerate() {
                let (x, w, wx, old) = (self.x[at], self.w[at], self.wx[at], *level);
                let (other_lx, other_ll) = (sum_lx - wx * old, sum_ll - w * old * old);
                let new = nearest_within(x * other_ll / other_lx, -self.half, self.half - 1);
                let (new_lx, new_ll) = (other_lx + wx * new, other_ll + w * new * new);
                let valid = other_lx.simd_gt(zero) & !new.simd_eq(old) & new_ll.simd_gt(zero);
                let better = valid & (new_lx * new_lx * sum_ll).simd_gt(sum_lx * sum_lx * new_ll);
                if better.any_true() {
                    *level = better.select(new, old);
                    (sum_lx, sum_ll) =
                        (better.select(new_lx, sum_lx), better.select(new_ll, sum_ll));
                    settled = false;
                }
            }
            if settled {
                break;
            }
        }
        self.finish(sum_ll.simd_gt(zero).select(sum_lx / sum_ll, zero), levels)
    }

    /// The factor that takes the peak some tenths of a level past the lowest.
    #[inline(always)]
    fn stretch(&self, tenths: i8) -> Lanes<S> {
        splat(self.peak.simd, -(self.half as f32 + 0.1 * f32::from(tenths))) / self.peak
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn level(&self, stretch: Lanes<S>, at: usize) -> Lanes<S> {
        round_within(stretch * self.x[at], -self.half, self.half - 1)
    }

    #[inline(always)]
    fn assign(&self, stretch: Lanes<S>, levels: &mut [Lanes<S>; 16]) {
        for (at, level) in levels.iter_mut().enumerate() {
            *level = self.level(stretch, at);
        }
    }

    /// For each stretch, the weighted sums of level times value and of level squared. One sum's additions
    /// wait for each other, so several stretches at once are faster.
    #[inline(always)]
    fn sums<const K: usize>(&self, stretches: [Lanes<S>; K]) -> [(Lanes<S>, Lanes<S>); K] {
        let mut sums = [(splat(self.peak.simd, 0.0), splat(self.peak.simd, 0.0)); K];
        for at in 0..16 {
            for (&stretch, (sum_lx, sum_ll)) in stretches.iter().zip(&mut sums) {
                let level = self.level(stretch, at);
                *sum_lx += self.wx[at] * level;
                *sum_ll += self.w[at] * level * level;
            }
        }
        sums
    }

    #[inline(always)]
    fn finish(&self, scale: Lanes<S>, levels: &mut [Lanes<S>; 16]) -> Lanes<S> {
        let (zero, magnitude) = (splat(scale.simd, 0.0), self.peak.abs());
        let negligible = magnitude.simd_lt(NEGLIGIBLE);
        for level in levels {
            *level = negligible.select(zero - self.half as f32, *level);
        }
        negligible.select(zero, magnitude.simd_gt(HOPELESS).select(zero + f32::INFINITY, scale))
    }
}
