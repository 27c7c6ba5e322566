//! The streamed distance between two tensors of one shape.

use multiversion::multiversion;
use tensorferry_store::{Region, Workers};

use crate::numbers::{self, LANES, Lanes, TILE, larger, zip};
use tensorferry_store::{Result, Tensor};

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
    pub(super) fn of(
        a: &Tensor,
        b: &Tensor,
        tolerance: Tolerance,
        workers: &Workers,
    ) -> Result<Option<Self>> {
        let mut measure = Self::default();
        let same_dtype = a.dtype() == b.dtype();
        if same_dtype && same_bytes(a, b, workers)? {
            return Ok(Some(Self { pairs: a.element_count(), ..measure }));
        }
        let (x, y) = match (numbers::real(a), numbers::real(b)) {
            (Some(x), Some(y)) if x.shape() == y.shape() => (x, y),
            _ if same_dtype => return Ok(Some(Self { exceeds: true, ..measure })),
            _ => return Ok(None),
        };
        let (mut xs, mut ys) = (Vec::new(), Vec::new());
        for region in tiles(&x, &y) {
            workers.check_cancelled()?;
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
            for (x, y) in a.iter_mut().zip(&mut *b) {
                if !x.is_finite() || !y.is_finite() {
                    self.unmatched += u64::from(x != y && !(x.is_nan() && y.is_nan()));
                    (*x, *y) = (0.0, 0.0);
                }
            }
        }
        let sums = sums(a, b, tolerance);
        let total = |lanes: Lanes| lanes.iter().sum::<f64>();
        let largest = |lanes: Lanes| lanes.into_iter().fold(0.0, f64::max);
        self.error_squares += total(sums.error_squares);
        self.a_squares += total(sums.a_squares);
        self.b_squares += total(sums.b_squares);
        self.b_sum += total(sums.b);
        self.max_error = self.max_error.max(largest(sums.max_error));
        self.exceeds |= self.unmatched > 0 || largest(sums.max_excess) > 0.0;
    }

    pub(super) fn l2(&self) -> f64 {
        self.error_squares.sqrt()
    }

    pub(super) fn cosine(&self) -> Option<f64> {
        if self.error_squares == 0.0 {
            return Some(1.0);
        }
        let product = (self.a_squares + self.b_squares - self.error_squares) / 2.0;
        let cosine = product / (self.a_squares.sqrt() * self.b_squares.sqrt());
        if cosine.is_nan() { None } else { Some(cosine.clamp(-1.0, 1.0)) }
    }

    /// The L2 norm of the error over that of `b`.
    pub(super) fn relative_error(&self) -> f64 {
        if self.error_squares == 0.0 { 0.0 } else { (self.error_squares / self.b_squares).sqrt() }
    }

    /// The error against the spread of `b`: 0 for equal tensors, and about 1.4 for unrelated
    /// ones, even if both lie close around 1 as norms do.
    pub(super) fn mismatch(&self) -> f64 {
        let spread = self.b_squares - self.b_sum * self.b_sum / self.pairs as f64;
        match (self.unmatched, self.error_squares) {
            (0, 0.0) => 0.0,
            (0, error) if spread > 0.0 => (error / spread).sqrt(),
            _ => f64::INFINITY,
        }
    }
}

/// A [`Measure`]'s figures over one tile, in lanes.
#[derive(Clone, Copy, Default)]
struct Sums {
    error_squares: Lanes,
    a_squares: Lanes,
    b_squares: Lanes,
    b: Lanes,
    max_error: Lanes,
    /// The most by which an error exceeds the tolerance.
    max_excess: Lanes,
}

impl Sums {
    #[inline(always)]
    fn with(self, a: Lanes, b: Lanes, tolerance: Tolerance) -> Self {
        let allowed = |b: f64| tolerance.absolute + tolerance.relative * b.abs();
        let add_square = |sum: f64, x: f64| sum + x * x;
        let error = zip(a, b, |a, b| (a - b).abs());
        let excess = zip(error, b, |error, b| error - allowed(b));
        Self {
            error_squares: zip(self.error_squares, error, add_square),
            a_squares: zip(self.a_squares, a, add_square),
            b_squares: zip(self.b_squares, b, add_square),
            b: zip(self.b, b, |sum, b| sum + b),
            max_error: zip(self.max_error, error, larger),
            max_excess: zip(self.max_excess, excess, larger),
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn sums(a: &[f64], b: &[f64], tolerance: Tolerance) -> Sums {
    let (a_chunks, a_rest) = a.as_chunks::<LANES>();
    let (b_chunks, b_rest) = b.as_chunks::<LANES>();
    let padded = |rest: &[f64]| std::array::from_fn(|lane| rest.get(lane).copied().unwrap_or(0.0));
    let mut sums = Sums::default().with(padded(a_rest), padded(b_rest), tolerance);
    for (&a, &b) in a_chunks.iter().zip(b_chunks) {
        sums = sums.with(a, b, tolerance);
    }
    sums
}

/// The tiles of whichever side is transposed, as the other reads well either way.
pub(super) fn tiles(a: &Tensor, b: &Tensor) -> impl Iterator<Item = Region> + use<> {
    let height =
        |tensor: &Tensor| tensor.regions(TILE).next().and_then(|tile| Some(tile.first()?.len()));
    if height(a) > height(b) { a.regions(TILE) } else { b.regions(TILE) }
}

fn same_bytes(a: &Tensor, b: &Tensor, workers: &Workers) -> Result<bool> {
    let mut buffers = [Vec::new(), Vec::new()];
    for region in tiles(a, b) {
        workers.check_cancelled()?;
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
