//! The search for a sub-block's scale and minimum: that of Q2_K, Q4_K and Q5_K.
//!
//! Each trial stretches the sub-block over a few more or fewer levels than there are, and fits a line through
//! the result by weighted least squares.

use fearless_simd::prelude::*;

use super::lanes::{LANES, Lanes, TAME, load_columns, nearest_within, round_within, splat};

/// What tells one type's search from another's.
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

/// A value's level is `stretch * (value - origin)`, rounded, and stands for `scale * level + offset`.
#[derive(Clone, Copy)]
pub(super) struct Line<S: Simd> {
    origin: Lanes<S>,
    stretch: Lanes<S>,
    pub(super) scale: Lanes<S>,
    pub(super) offset: Lanes<S>,
}

/// Sixteen sub-blocks of `N` values, and the state of their search.
pub(super) struct Search<S: Simd, const N: usize> {
    pub(super) x: [Lanes<S>; N],
    pub(super) levels: [Lanes<S>; N],
    pub(super) best: Line<S>,
    least_error: Lanes<S>,
    trial: Line<S>,
    weights: [Lanes<S>; N],
    min: Lanes<S>,
    max: Lanes<S>,
    sum_w: Lanes<S>,
    sum_x: Lanes<S>,
}

impl<S: Simd, const N: usize> Search<S, N> {
    #[inline(always)]
    pub(super) fn new(simd: S) -> Self {
        let zero = splat(simd, 0.0);
        let line = Line { origin: zero, stretch: zero, scale: zero, offset: zero };
        Self {
            x: [zero; N],
            levels: [zero; N],
            best: line,
            least_error: zero,
            trial: line,
            weights: [zero; N],
            min: zero,
            max: zero,
            sum_w: zero,
            sum_x: zero,
        }
    }
}

impl Affine {
    /// Finds the best line, and its levels, for each sub-block of `values`.
    ///
    /// Each step needs the last one's result, which a division delays, so two searches take turns.
    #[inline(always)]
    pub(super) fn fit<S: Simd, const N: usize>(
        self,
        values: &[f32],
        searches: &mut [Search<S, N>; 2],
    ) {
        for (search, values) in searches.iter_mut().zip(values.chunks(N * LANES)) {
            self.start(search, values);
        }
        let [a, b] = searches;
        self.aim(a, 0);
        for trial in 0..self.trials {
            self.aim(b, trial);
            self.assign(a);
            Self::solve(a);
            self.assign(b);
            self.judge(a);
            Self::solve(b);
            self.aim(a, trial + 1);
            self.judge(b);
        }
        for search in [a, b] {
            search.trial = search.best;
            self.assign(search);
        }
    }

    /// Loads the values, and begins with the line through their extremes.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn start<S: Simd, const N: usize>(self, search: &mut Search<S, N>, values: &[f32]) {
        load_columns(values, &mut search.x);
        let zero = splat(search.min.simd, 0.0);
        let (mut min, mut max, mut squares) = (zero, search.x[0], zero);
        for &x in &search.x {
            (min, max, squares) = (min.min(x), max.max(x), squares + x * x);
        }
        let floor = if self.squared { (squares / N as f32).sqrt() } else { zero };
        let (mut sum_w, mut sum_x) = (zero, zero);
        for (weight, &x) in search.weights.iter_mut().zip(&search.x) {
            *weight = floor + x.abs();
            (sum_w, sum_x) = (sum_w + *weight, sum_x + *weight * x);
        }
        (search.min, search.max, search.sum_w, search.sum_x) = (min, max, sum_w, sum_x);

        let stretch = (zero + self.top as f32) / (max - min);
        search.trial = Line { origin: min, stretch, scale: (zero + 1.0) / stretch, offset: min };
        self.assign(search);
        (search.best, search.least_error) = (search.trial, self.error(search));
    }

    #[inline(always)]
    fn aim<S: Simd, const N: usize>(self, search: &mut Search<S, N>, trial: u8) {
        let span = splat(search.max.simd, self.first + 0.1 * f32::from(trial) + self.top as f32);
        search.trial.origin = search.best.offset;
        search.trial.stretch = span / (search.max - search.best.offset);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn assign<S: Simd, const N: usize>(self, search: &mut Search<S, N>) {
        let Line { origin, stretch, .. } = search.trial;
        let columns = search.levels.iter_mut().zip(&search.x);
        if (stretch * (search.min - origin)).abs().simd_lt(TAME).all_true() {
            for (level, &x) in columns {
                *level = round_within(stretch * (x - origin), 0, self.top);
            }
        } else {
            for (level, &x) in columns {
                *level = nearest_within(stretch * (x - origin), 0, self.top);
            }
        }
    }

    /// Fits the trial's line to its levels.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn solve<S: Simd, const N: usize>(search: &mut Search<S, N>) {
        let (zero, sum_w, sum_x) = (splat(search.min.simd, 0.0), search.sum_w, search.sum_x);
        let (mut sum_l, mut sum_ll, mut sum_lx) = (zero, zero, zero);
        for at in 0..N {
            let weighted = search.weights[at] * search.levels[at];
            sum_l += weighted;
            sum_ll += weighted * search.levels[at];
            sum_lx += weighted * search.x[at];
        }
        // Where no line fits, NaN spreads to the error, which then is never the least.
        let determinant = sum_w * sum_ll - sum_l * sum_l;
        let determinant = determinant.simd_gt(zero).select(determinant, zero + f32::NAN);
        let offset = (sum_ll * sum_x - sum_l * sum_lx) / determinant;
        let scale = (sum_w * sum_lx - sum_x * sum_l) / determinant;
        // A positive offset cannot be stored, so such a line is fitted through zero.
        let through_zero = offset.simd_gt(zero);
        search.trial.scale = through_zero.select(sum_lx / sum_ll, scale);
        search.trial.offset = through_zero.select(zero, offset);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn judge<S: Simd, const N: usize>(self, search: &mut Search<S, N>) {
        let (error, trial, best) = (self.error(search), search.trial, search.best);
        let better = error.simd_lt(search.least_error);
        search.least_error = better.select(error, search.least_error);
        search.best = Line {
            origin: better.select(trial.origin, best.origin),
            stretch: better.select(trial.stretch, best.stretch),
            scale: better.select(trial.scale, best.scale),
            offset: better.select(trial.offset, best.offset),
        };
    }

    #[inline(always)]
    fn error<S: Simd, const N: usize>(self, search: &Search<S, N>) -> Lanes<S> {
        let mut sum = splat(search.min.simd, 0.0);
        for at in 0..N {
            let miss = search.trial.scale * search.levels[at] + search.trial.offset - search.x[at];
            sum += search.weights[at] * if self.squared { miss * miss } else { miss.abs() };
        }
        sum
    }
}
