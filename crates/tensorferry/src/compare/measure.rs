//! The streamed distance between two tensors of one shape.

use crate::numbers::{self, LANES, TILE};
use crate::{Result, Tensor};

/// How far apart two values may be: `absolute + relative * |b|`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tolerance {
    pub(super) absolute: f64,
    pub(super) relative: f64,
}

/// Sums over the pairs in which both values are finite.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Measure {
    pub(super) pairs: u64,
    error_squares: f64,
    pub(super) max_error: f64,
    a_squares: f64,
    b_squares: f64,
    b_sum: f64,
    /// Whether a pair is further apart than the tolerance.
    pub(super) exceeds: bool,
    /// Pairs in which a NaN or an infinity is not matched by the same.
    pub(super) unmatched: u64,
}

impl Measure {
    /// `None` if they cannot be compared: complex with real, or two dtypes that cannot be decoded.
    pub(super) fn of(a: &Tensor, b: &Tensor, tolerance: Tolerance) -> Result<Option<Self>> {
        let mut measure = Self::default();
        let same_dtype = a.dtype() == b.dtype();
        let (x, y) = match (numbers::real(a), numbers::real(b)) {
            (Some(x), Some(y)) if x.shape() == y.shape() => (x, y),
            _ if same_dtype => return Ok(Some(Self { exceeds: !same_bytes(a, b)?, ..measure })),
            _ => return Ok(None),
        };
        let (mut xs, mut ys) = (Vec::new(), Vec::new());
        // The tiles are those of whichever side is transposed, as the other reads well either way.
        let guide = if x.regions(TILE).take(2).eq(Tensor::zeros(x.dtype(), x.shape())?.regions(TILE).take(2))
        {
            &y
        } else {
            &x
        };
        for region in guide.regions(TILE) {
            numbers::read(&x.region(&region)?, &mut xs)?;
            numbers::read(&y.region(&region)?, &mut ys)?;
            measure.add(&mut xs, &mut ys, tolerance);
        }
        // An f64 cannot tell all 64-bit integers apart.
        if same_dtype
            && a.dtype().is_integer()
            && tolerance.absolute + tolerance.relative == 0.0
            && !measure.exceeds
        {
            measure.exceeds = !same_bytes(a, b)?;
        }
        Ok(Some(measure))
    }

    pub(super) fn add(&mut self, a: &mut [f64], b: &mut [f64], tolerance: Tolerance) {
        self.pairs += a.len() as u64;
        if !numbers::all_finite(a) || !numbers::all_finite(b) {
            for (x, y) in a.iter_mut().zip(&mut *b).filter(|(x, y)| !x.is_finite() || !y.is_finite()) {
                self.unmatched += u64::from(x != y && !(x.is_nan() && y.is_nan()));
                (*x, *y) = (0.0, 0.0);
            }
        }
        let [mut errors, mut worst, mut excess, mut a_squares, mut b_squares, mut b_sum] =
            [[0.0f64; LANES]; 6];
        let mut add = |a: &[f64], b: &[f64]| {
            for (lane, (&x, &y)) in a.iter().zip(b).enumerate() {
                let error = (x - y).abs();
                let over = error - (tolerance.absolute + tolerance.relative * y.abs());
                errors[lane] += error * error;
                worst[lane] = if error > worst[lane] { error } else { worst[lane] };
                excess[lane] = if over > excess[lane] { over } else { excess[lane] };
                a_squares[lane] += x * x;
                b_squares[lane] += y * y;
                b_sum[lane] += y;
            }
        };
        let (a, b) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
        a.0.iter().zip(b.0).for_each(|(a, b)| add(a, b));
        add(a.1, b.1);
        self.error_squares += errors.iter().sum::<f64>();
        self.a_squares += a_squares.iter().sum::<f64>();
        self.b_squares += b_squares.iter().sum::<f64>();
        self.b_sum += b_sum.iter().sum::<f64>();
        self.max_error = worst.into_iter().fold(self.max_error, f64::max);
        self.exceeds |= self.unmatched > 0 || excess.iter().any(|&over| over > 0.0);
    }

    pub(super) fn l2(&self) -> f64 {
        self.error_squares.sqrt()
    }

    pub(super) fn cosine(&self) -> Option<f64> {
        if self.error_squares == 0.0 {
            return Some(1.0);
        }
        let product = (self.a_squares + self.b_squares - self.error_squares) / 2.0;
        Some((product / (self.a_squares.sqrt() * self.b_squares.sqrt())).clamp(-1.0, 1.0))
            .filter(|cosine| cosine.is_finite())
    }

    /// The L2 norm of the error over that of `b`.
    pub(super) fn relative_error(&self) -> f64 {
        if self.error_squares == 0.0 { 0.0 } else { (self.error_squares / self.b_squares).sqrt() }
    }

    /// The error against the spread of `b`: 0 for equal tensors, and about 1.4 for unrelated ones, even if
    /// both lie close around 1 as norms do.
    pub(super) fn mismatch(&self) -> f64 {
        let spread = self.b_squares - self.b_sum * self.b_sum / self.pairs as f64;
        match (self.unmatched, self.error_squares) {
            (0, 0.0) => 0.0,
            (0, error) if spread > 0.0 => (error / spread).sqrt(),
            _ => f64::INFINITY,
        }
    }
}

pub(super) fn same_bytes(a: &Tensor, b: &Tensor) -> Result<bool> {
    for region in a.regions(TILE) {
        if a.region(&region)?.to_bytes()? != b.region(&region)?.to_bytes()? {
            return Ok(false);
        }
    }
    Ok(true)
}
