//! The streamed distance between two tensors of one shape.

use multiversion::multiversion;
use tensorferry_store::Region;

use crate::numbers::{self, LANES, Lanes, TILE, larger, zip};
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
        if same_dtype && same_bytes(a, b)? {
            return Ok(Some(Self { pairs: a.element_count(), ..measure }));
        }
        let (x, y) = match (numbers::real(a), numbers::real(b)) {
            (Some(x), Some(y)) if x.shape() == y.shape() => (x, y),
            _ => return Ok(same_dtype.then_some(Self { exceeds: true, ..measure })),
        };
        let (mut xs, mut ys) = (Vec::new(), Vec::new());
        for region in tiles(&x, &y) {
            numbers::read(&x.region(&region)?, &mut xs)?;
            numbers::read(&y.region(&region)?, &mut ys)?;
            measure.add(&mut xs, &mut ys, tolerance);
        }
        // An f64 cannot tell all 64-bit integers apart, but their bytes did.
        measure.exceeds |=
            same_dtype && a.dtype().is_integer() && tolerance.absolute + tolerance.relative == 0.0;
        Ok(Some(measure))
    }

    pub(super) fn add(&mut self, a: &mut [f64], b: &mut [f64], tolerance: Tolerance) {
        self.pairs += a.len() as u64;
        if !numbers::all_finite(a) || !numbers::all_finite(b) {
            for (x, y) in
                a.iter_mut().zip(&mut *b).filter(|(x, y)| !x.is_finite() || !y.is_finite())
            {
                self.unmatched += u64::from(x != y && !(x.is_nan() && y.is_nan()));
                (*x, *y) = (0.0, 0.0);
            }
        }
        let [errors, a_squares, b_squares, b_sum, worst, excess] = sums(a, b, tolerance);
        self.error_squares += errors;
        self.a_squares += a_squares;
        self.b_squares += b_squares;
        self.b_sum += b_sum;
        self.max_error = self.max_error.max(worst);
        self.exceeds |= self.unmatched > 0 || excess > 0.0;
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

/// The sums of squares of the error, of `a` and of `b`; the sum of `b`; the largest error, and the most by
/// which one exceeds the tolerance.
#[multiversion(targets("x86_64+avx2"))]
fn sums(a: &[f64], b: &[f64], tolerance: Tolerance) -> [f64; 6] {
    #[inline(always)]
    fn add(
        [errors, a, b, sum, worst, excess]: [Lanes; 6],
        x: Lanes,
        y: Lanes,
        tolerance: Tolerance,
    ) -> [Lanes; 6] {
        let error = zip(x, y, |x, y| (x - y).abs());
        let over =
            zip(error, y, |error, y| error - (tolerance.absolute + tolerance.relative * y.abs()));
        let square = |sum: f64, x: f64| sum + x * x;
        let sum = zip(sum, y, |sum, y| sum + y);
        [
            zip(errors, error, square),
            zip(a, x, square),
            zip(b, y, square),
            sum,
            zip(worst, error, larger),
            zip(excess, over, larger),
        ]
    }

    let (a, b) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let padded = |rest: &[f64]| std::array::from_fn(|lane| rest.get(lane).copied().unwrap_or(0.0));
    let mut lanes = add([[0.0; LANES]; 6], padded(a.1), padded(b.1), tolerance);
    for (&x, &y) in a.0.iter().zip(b.0) {
        lanes = add(lanes, x, y, tolerance);
    }
    std::array::from_fn(|at| {
        if at < 4 { lanes[at].iter().sum() } else { lanes[at].into_iter().fold(0.0, f64::max) }
    })
}

/// The tiles of whichever side is transposed, as the other reads well either way.
fn tiles(a: &Tensor, b: &Tensor) -> impl Iterator<Item = Region> + use<> {
    let height =
        |tensor: &Tensor| tensor.regions(TILE).next().and_then(|tile| Some(tile.first()?.len()));
    if height(a) > height(b) { a } else { b }.regions(TILE)
}

fn same_bytes(a: &Tensor, b: &Tensor) -> Result<bool> {
    let mut buffers = [Vec::new(), Vec::new()];
    for region in tiles(a, b) {
        for (tile, buffer) in [a.region(&region)?, b.region(&region)?].iter().zip(&mut buffers) {
            buffer.resize(tile.byte_len() as usize, 0);
            tile.read_bytes_into(buffer)?;
        }
        if buffers[0] != buffers[1] {
            return Ok(false);
        }
    }
    Ok(true)
}
