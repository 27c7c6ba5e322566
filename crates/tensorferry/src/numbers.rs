//! Streaming any tensor as real numbers, on all cores.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::{DType, Result, Tensor};

/// Elements in a tile: large enough for a transposed read to be efficient.
pub(crate) const TILE: usize = 1 << 18;
/// Independent sums, so that the loops over a tile vectorise.
pub(crate) const LANES: usize = 8;

/// The tensor as `f64`, a complex number as two; `None` if its dtype can only be copied.
pub(crate) fn real(tensor: &Tensor) -> Option<Tensor> {
    match tensor.dtype().complex_part() {
        Some(part) => tensor.bitcast(part).ok()?.cast(DType::F64).ok(),
        None => tensor.cast(DType::F64).ok(),
    }
}

/// Moments and extremes of the finite values, which do not depend on their order, and counts of the rest.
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
    pub(crate) fn of(tensor: &Tensor) -> Result<Self> {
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
            return tensor
                .regions(TILE)
                .try_for_each(|region| tensor.region(&region)?.to_bytes().map(drop))
                .map(|()| summary);
        };
        let mut values = Vec::new();
        for region in real.regions(TILE) {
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
        let (mut min, mut max, mut sum, mut squares) =
            ([self.min; LANES], [self.max; LANES], [0.0; LANES], [0.0; LANES]);
        let mut add = |chunk: &[f64]| {
            for (lane, &x) in chunk.iter().enumerate() {
                min[lane] = if x < min[lane] { x } else { min[lane] };
                max[lane] = if x > max[lane] { x } else { max[lane] };
                sum[lane] += x;
                squares[lane] += x * x;
            }
        };
        let (chunks, rest) = values.as_chunks::<LANES>();
        chunks.iter().for_each(|chunk| add(chunk));
        add(rest);
        (self.min, self.max) =
            (min.into_iter().fold(self.min, f64::min), max.into_iter().fold(self.max, f64::max));
        self.sum += sum.iter().sum::<f64>();
        self.squares += squares.iter().sum::<f64>();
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

pub(crate) fn all_finite(values: &[f64]) -> bool {
    values.iter().fold(true, |all, x| all & x.is_finite())
}

pub(crate) fn read(tile: &Tensor, values: &mut Vec<f64>) -> Result<()> {
    values.resize(tile.element_count() as usize, 0.0);
    tile.read_into(values)
}

/// Maps `items` on every core, keeping their order. Stops at the first failure.
pub(crate) fn parallel_map<T: Sync, U: Send>(
    items: &[T],
    map: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let (next, failed) = (AtomicUsize::new(0), AtomicBool::new(false));
    let work = || {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let wanted = indexes.take_while(|&index| index < items.len());
        let mut results = Vec::new();
        for index in wanted {
            results.push((index, map(&items[index]).inspect_err(|_| failed.store(true, Ordering::Relaxed))));
            if failed.load(Ordering::Relaxed) {
                break;
            }
        }
        results
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(items.len());
    let mut results = std::thread::scope(|scope| {
        let spawned: Vec<_> =
            (1..threads).filter_map(|_| std::thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
        let mut results = work();
        for thread in spawned {
            results.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
