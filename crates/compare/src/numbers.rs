//! Streaming any tensor as real numbers.
//!
//! `inspect`, `diff` and `infer` read a tensor a tile at a time as `f64`, whatever its dtype, so
//! their memory is fixed and their arithmetic is written once.

use multiversion::multiversion;
use tensorferry_store::{Reads, Workers};

use tensorferry_store::{DType, Result, Tensor};

/// Elements in a tile: two of them, as `f64`, fit the second-level cache.
pub(crate) const TILE: usize = 1 << 16;
/// Independent sums, so that the loops over a tile vectorise.
pub(crate) const LANES: usize = 8;

/// The tensor as `f64`, a complex number as two; `None` if its dtype can only be copied.
pub(crate) fn real(tensor: &Tensor) -> Option<Tensor> {
    match tensor.dtype().complex_part() {
        Some(part) => tensor.bitcast(part).ok()?.cast(DType::F64).ok(),
        None => tensor.cast(DType::F64).ok(),
    }
}

/// Moments and extremes of the finite values, and counts of the rest. None depends on their order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Summary {
    pub(crate) finite: u64,
    pub(crate) nan: u64,
    pub(crate) infinite: u64,
    pub(crate) min: f64,
    pub(crate) max: f64,
    sum: f64,
    squares: f64,
}

impl Summary {
    /// Reads every byte. A tensor that cannot be decoded has no values.
    pub(crate) fn of(tensor: &Tensor, workers: &Workers) -> Result<Self> {
        let mut summary = Self {
            finite: 0,
            nan: 0,
            infinite: 0,
            min: f64::INFINITY,
            max: f64::NEG_INFINITY,
            sum: 0.0,
            squares: 0.0,
        };
        let Some(real) = real(tensor) else {
            for region in tensor.regions(TILE) {
                workers.check_cancelled()?;
                tensor.region(&region)?.to_bytes()?;
            }
            return Ok(summary);
        };
        let mut values = Vec::new();
        for region in real.regions(TILE) {
            workers.check_cancelled()?;
            read(&real.region(&region)?, &mut values)?;
            summary.add(&mut values);
        }
        Ok(summary)
    }

    fn add(&mut self, values: &mut Vec<f64>) {
        if !all_finite(values) {
            let (total, nan) = (values.len(), values.iter().filter(|x| x.is_nan()).count());
            values.retain(|x| x.is_finite());
            self.nan += nan as u64;
            self.infinite += (total - nan - values.len()) as u64;
        }
        self.finite += values.len() as u64;
        let [min, max, sum, squares] = moments(values);
        (self.min, self.max) = (self.min.min(min), self.max.max(max));
        self.sum += sum;
        self.squares += squares;
    }

    pub(crate) fn mean(&self) -> f64 {
        self.sum / self.finite.max(1) as f64
    }

    pub(crate) fn deviation(&self) -> f64 {
        if self.is_constant() {
            0.0
        } else {
            (self.squares / self.finite as f64 - self.mean().powi(2)).max(0.0).sqrt()
        }
    }

    pub(crate) fn is_constant(&self) -> bool {
        self.min >= self.max
    }
}

/// One value for each lane. The compiler vectorises operations on whole arrays reliably.
pub(crate) type Lanes = [f64; LANES];

#[inline(always)]
pub(crate) fn zip(a: Lanes, b: Lanes, f: impl Fn(f64, f64) -> f64) -> Lanes {
    std::array::from_fn(|lane| f(a[lane], b[lane]))
}

/// Unlike `f64::max`, a single instruction; no NaN gets this far.
#[inline(always)]
pub(crate) fn larger(a: f64, b: f64) -> f64 {
    if b > a { b } else { a }
}

/// The least and the greatest value, the sum, and the sum of squares.
#[multiversion(targets("x86_64+avx2"))]
fn moments(values: &[f64]) -> [f64; 4] {
    let [mut negated_min, mut max] = [[f64::NEG_INFINITY; LANES]; 2];
    let [mut sum, mut squares] = [[0.0; LANES]; 2];
    let (chunks, rest) = values.as_chunks::<LANES>();
    for &x in chunks {
        negated_min = zip(negated_min, x, |most, x| larger(most, -x));
        max = zip(max, x, larger);
        sum = zip(sum, x, |sum, x| sum + x);
        squares = zip(squares, x, |sum, x| sum + x * x);
    }
    let mut min = -negated_min.into_iter().fold(f64::NEG_INFINITY, f64::max);
    let mut max = max.into_iter().fold(f64::NEG_INFINITY, f64::max);
    let (mut sum, mut squares): (f64, f64) = (sum.iter().sum(), squares.iter().sum());
    for &x in rest {
        (min, max) = (min.min(x), max.max(x));
        sum += x;
        squares += x * x;
    }
    [min, max, sum, squares]
}

#[multiversion(targets("x86_64+avx2"))]
pub(crate) fn all_finite(values: &[f64]) -> bool {
    // Adding one to an exponent of all ones carries into the sign's place.
    const EXPONENT: u64 = 0x7ff << 52;
    values.iter().fold(0, |carries, x| carries | ((x.to_bits() & EXPONENT) + (1 << 52))) >> 63 == 0
}

pub(crate) fn read(tile: &Tensor, values: &mut Vec<f64>) -> Result<()> {
    values.resize(tile.element_count() as usize, 0.0);
    tile.read_into(values)
}

/// Maps `items`, each of which reads the whole of its `tensors`, and keeps their order.
///
/// The sources are told of the reads first, and the work goes through the first tensors' files
/// from front to back. The caller confirms the reads once it has made its last.
pub(crate) fn map_in_source_order<'a, T: Sync, U: Send, const N: usize>(
    items: &'a [T],
    tensors: impl Fn(&'a T) -> [&'a Tensor; N],
    workers: &Workers,
    map: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let reads = Reads::of(items.iter().flat_map(&tensors));
    reads.announce();
    let mut order: Vec<usize> = (0..items.len()).collect();
    order.sort_by_cached_key(|&index| reads.position(tensors(&items[index])[0]));
    let mut results = workers.map(&order, |&index| Ok((index, map(&items[index])?)))?;
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}
