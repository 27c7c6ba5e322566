//! The searches for each sub-block's scale, as Iwan Kawrakow designed them for ggml's K-quants.
//!
//! All are weighted least squares. `x` is sixteen sub-blocks in columns, and `w` their weights. The order
//! of every product and sum is part of the result.

use fearless_simd::prelude::*;

use super::lanes::{Lanes, further, nearest_within, splat};

/// Each value is about `scale * level - minimum`.
pub(super) struct Fit<S: Simd, const N: usize> {
    pub(super) scale: Lanes<S>,
    pub(super) minimum: Lanes<S>,
    pub(super) levels: [Lanes<S>; N],
}

/// A search for a scale and an offset, which stretches each sub-block over a few more or fewer levels than
/// there are, and fits a line through each result.
#[derive(Clone, Copy)]
pub(super) struct Affine {
    /// The highest level.
    pub(super) top: i32,
    /// How many levels the first trial adds. Each later one adds a tenth more.
    pub(super) first: f32,
    pub(super) trials: u8,
    /// Whether errors are squared, and weights raised by the sub-block's root mean square.
    pub(super) squared: bool,
}

impl Affine {
    #[inline(always)]
    pub(super) fn fit<S: Simd, const N: usize>(self, x: &[Lanes<S>; N]) -> Fit<S, N> {
        let zero = splat(x[0].simd, 0.0);
        let (mut min, mut max, mut squares) = (zero, x[0], zero);
        for &x in x {
            (min, max, squares) = (min.min(x), max.max(x), squares + x * x);
        }
        let floor = if self.squared { (squares / N as f32).sqrt() } else { zero };
        let (mut w, mut sum_w, mut sum_x) = (*x, zero, zero);
        for at in 0..N {
            w[at] = floor + x[at].abs();
            (sum_w, sum_x) = (sum_w + w[at], sum_x + w[at] * x[at]);
        }

        // The best levels are not kept, only the origin and the stretch that give them again.
        let (mut best_origin, mut best_stretch) = (min, (zero + self.top as f32) / (max - min));
        let (mut best_scale, mut best_offset, mut levels) = ((zero + 1.0) / best_stretch, min, *x);
        self.assign(x, best_origin, best_stretch, &mut levels);
        let mut least = self.error(x, &w, &levels, best_scale, best_offset);

        for trial in 0..self.trials {
            let origin = best_offset;
            let stretch = (zero + (self.first + 0.1 * f32::from(trial) + self.top as f32)) / (max - origin);
            let (mut sum_l, mut sum_ll, mut sum_lx) = (zero, zero, zero);
            for at in 0..N {
                let level = nearest_within(stretch * (x[at] - origin), 0, self.top);
                let weighted = w[at] * level;
                levels[at] = level;
                sum_l += weighted;
                sum_ll += weighted * level;
                sum_lx += weighted * x[at];
            }
            let determinant = sum_w * sum_ll - sum_l * sum_l;
            let offset = (sum_ll * sum_x - sum_l * sum_lx) / determinant;
            // A positive offset cannot be stored, so such a line is fitted through zero.
            let through_zero = offset.simd_gt(zero);
            let scale = through_zero.select(sum_lx / sum_ll, (sum_w * sum_lx - sum_x * sum_l) / determinant);
            let offset = through_zero.select(zero, offset);

            let error = self.error(x, &w, &levels, scale, offset);
            let better = determinant.simd_gt(zero) & error.simd_lt(least);
            least = better.select(error, least);
            best_scale = better.select(scale, best_scale);
            best_offset = better.select(offset, best_offset);
            best_origin = better.select(origin, best_origin);
            best_stretch = better.select(stretch, best_stretch);
        }
        self.assign(x, best_origin, best_stretch, &mut levels);
        Fit { scale: best_scale, minimum: -best_offset, levels }
    }

    #[inline(always)]
    fn assign<S: Simd, const N: usize>(
        self,
        x: &[Lanes<S>; N],
        origin: Lanes<S>,
        stretch: Lanes<S>,
        levels: &mut [Lanes<S>; N],
    ) {
        for at in 0..N {
            levels[at] = nearest_within(stretch * (x[at] - origin), 0, self.top);
        }
    }

    #[inline(always)]
    fn error<S: Simd, const N: usize>(
        self,
        x: &[Lanes<S>; N],
        w: &[Lanes<S>; N],
        levels: &[Lanes<S>; N],
        scale: Lanes<S>,
        offset: Lanes<S>,
    ) -> Lanes<S> {
        let mut sum = splat(scale.simd, 0.0);
        for at in 0..N {
            let miss = scale * levels[at] + offset - x[at];
            sum += w[at] * if self.squared { miss * miss } else { miss.abs() };
        }
        sum
    }
}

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

    /// Q6_K's search: the best of nineteen stretches.
    #[inline(always)]
    pub(super) fn fit_by_stretching(&self) -> Fit<S, 16> {
        let (zero, mut levels) = (splat(self.peak.simd, 0.0), *self.x);
        let mut best_stretch = self.stretch(0);
        let (sum_lx, sum_ll) = self.assign(best_stretch, &mut levels);
        let mut scale = sum_ll.simd_eq(zero).select(zero, sum_lx / sum_ll);
        let mut gain = scale * sum_lx;
        for tenths in [-9, -8, -7, -6, -5, -4, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7, 8, 9] {
            let stretch = self.stretch(tenths);
            let (sum_lx, sum_ll) = self.assign(stretch, &mut levels);
            let better = sum_ll.simd_gt(zero) & (sum_lx * sum_lx).simd_gt(gain * sum_ll);
            scale = better.select(sum_lx / sum_ll, scale);
            gain = better.select(scale * sum_lx, gain);
            best_stretch = better.select(stretch, best_stretch);
        }
        self.assign(best_stretch, &mut levels);
        self.finish(scale, levels)
    }

    /// Q3_K's search: up to five rounds of moving one level at a time to where the others want it.
    #[inline(always)]
    pub(super) fn fit_by_descent(&self) -> Fit<S, 16> {
        let (zero, mut levels) = (splat(self.peak.simd, 0.0), *self.x);
        let (mut sum_lx, mut sum_ll) = self.assign(self.stretch(0), &mut levels);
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
                    (sum_lx, sum_ll) = (better.select(new_lx, sum_lx), better.select(new_ll, sum_ll));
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

    /// Sets the levels, and returns the weighted sums of level times value and of level squared.
    #[inline(always)]
    fn assign(&self, stretch: Lanes<S>, levels: &mut [Lanes<S>; 16]) -> (Lanes<S>, Lanes<S>) {
        let (mut sum_lx, mut sum_ll) = (splat(stretch.simd, 0.0), splat(stretch.simd, 0.0));
        for (at, level) in levels.iter_mut().enumerate() {
            *level = nearest_within(stretch * self.x[at], -self.half, self.half - 1);
            sum_lx += self.wx[at] * *level;
            sum_ll += self.w[at] * *level * *level;
        }
        (sum_lx, sum_ll)
    }

    #[inline(always)]
    fn finish(&self, scale: Lanes<S>, mut levels: [Lanes<S>; 16]) -> Fit<S, 16> {
        let (zero, magnitude) = (splat(scale.simd, 0.0), self.peak.abs());
        let negligible = magnitude.simd_lt(NEGLIGIBLE);
        for level in &mut levels {
            *level = negligible.select(zero - self.half as f32, *level);
        }
        let scale = magnitude.simd_gt(HOPELESS).select(zero + f32::INFINITY, scale);
        Fit { scale: negligible.select(zero, scale), minimum: zero, levels }
    }
}
