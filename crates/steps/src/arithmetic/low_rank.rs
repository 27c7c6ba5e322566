//! `W + s·LR`, where `L` has few columns and `R` as few rows.
//!
//! The product is never held. A tile of `W` is read, and four rows by sixteen columns at a time are
//! summed in registers and added to it. For that `R` is laid out in panels of sixteen columns, so
//! that the innermost loop reads it in order.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use fearless_simd::{Level, dispatch, f32x16, prelude::*};
use tensorferry_store::{DType, Error, Identity, Operation, Result, Tensor, Tile};

use super::matrix_shape;

const LANES: usize = 16;
const ROWS: usize = 4;
/// What [`PanelCache`] keeps besides the newest entry.
const CACHED_BYTES: usize = 4 << 20;
/// It is searched for each tile, so small matrices must not fill those bytes by the thousand.
const CACHED_ENTRIES: usize = 64;

/// Sixteen columns of one row of `R`. Each panel has one of these for each row.
#[derive(Clone, Copy)]
#[repr(align(64))] // One cache line, and not parts of two.
struct Strip([f32; LANES]);

/// `weight + scale * left @ right`, for three matrices.
pub(crate) fn add_product(
    weight: &Tensor,
    [left, right]: [&Tensor; 2],
    scale: f32,
    cache: &Arc<PanelCache>,
) -> Result<Tensor> {
    let ([rows, rank], [right_rank, columns]) = (matrix_shape(left)?, matrix_shape(right)?);
    if weight.shape() != [rows, columns] || rank != right_rank || rank == 0 {
        let shapes = [weight.shape(), left.shape(), right.shape()];
        return Err(Error::invalid(format!("{shapes:?} are not a matrix and its two factors")));
    }
    let inputs = vec![weight.cast(DType::F32)?, left.cast(DType::F32)?, right.cast(DType::F32)?];
    let operation = AddProduct { scale, cache: cache.clone() };
    Tensor::computed(DType::F32, weight.shape(), inputs, operation)
}

/// The panels of the matrices that were last worked on.
///
/// Every tile needs all of `R`, which for a wide matrix is as large as the tile, so reading it anew
/// would double the work. Keeping every matrix's would hold half of the adapter in memory.
#[derive(Default)]
pub(crate) struct PanelCache(Mutex<VecDeque<Cached>>);

struct Cached {
    key: Identity,
    /// A key is valid only while its tensor lives.
    _tensor: Tensor,
    panels: Arc<Vec<Strip>>,
}

impl PanelCache {
    fn panels(&self, right: &Tensor) -> Result<Arc<Vec<Strip>>> {
        let key = right.identity();
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(entry) = entries.iter().find(|entry| entry.key == key) {
            return Ok(entry.panels.clone());
        }
        // The last one stays whatever its size, as other threads may be finishing its tiles.
        let mut bytes: usize = entries.iter().map(|entry| size_of_val(&entry.panels[..])).sum();
        while (bytes > CACHED_BYTES && entries.len() > 1) || entries.len() > CACHED_ENTRIES {
            bytes -= size_of_val(&entries[0].panels[..]);
            entries.pop_front();
        }
        let panels = Arc::new(read_panels(right)?);
        entries.push_back(Cached { key, _tensor: right.clone(), panels: panels.clone() });
        Ok(panels)
    }
}

fn read_panels(right: &Tensor) -> Result<Vec<Strip>> {
    let [rank, columns] = matrix_shape(right)?;
    let values = right.to_vec::<f32>()?;
    let mut panels = vec![Strip([0.0; LANES]); columns.div_ceil(LANES) * rank];
    for (index, row) in values.chunks_exact(columns).enumerate() {
        for (panel, strip) in row.chunks(LANES).enumerate() {
            panels[panel * rank + index].0[..strip.len()].copy_from_slice(strip);
        }
    }
    Ok(panels)
}

struct AddProduct {
    scale: f32,
    cache: Arc<PanelCache>,
}

impl Operation for AddProduct {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let (region, rank) = (tile.region, inputs[1].shape()[1]);
        let left = inputs[1].read_region::<f32>(&[region[0].clone(), 0..rank])?;
        let panels = self.cache.panels(&inputs[2])?;
        let panels = &panels[region[1].start / LANES * rank..];
        let product = Product { left: &left, panels, rank, scale: self.scale };
        tile.fill_as(|values: &mut [f32]| {
            super::read_into(&inputs[0], region, values)?;
            product.add_to(values, region[1].len(), Level::new());
            Ok(())
        })
    }

    fn grain(&self, axis: usize) -> usize {
        if axis == 1 { LANES } else { 1 }
    }
}

/// The factors for one tile.
struct Product<'a> {
    left: &'a [f32],
    panels: &'a [Strip],
    rank: usize,
    scale: f32,
}

impl Product<'_> {
    fn add_to(&self, values: &mut [f32], width: usize, level: Level) {
        // The columns of four rows of `L`. Past the tile's last row, the sums are not used.
        let mut factors = vec![[0.0; ROWS]; self.rank];
        for (rows, left) in values.chunks_mut(ROWS * width).zip(self.left.chunks(ROWS * self.rank))
        {
            for (row, left) in left.chunks_exact(self.rank).enumerate() {
                for (factor, &value) in factors.iter_mut().zip(left) {
                    factor[row] = value;
                }
            }
            dispatch!(level, simd => self.add_to_rows(simd, &factors, rows, width));
        }
    }

    #[inline(always)]
    fn add_to_rows<S: Simd>(
        &self,
        simd: S,
        factors: &[[f32; ROWS]],
        rows: &mut [f32],
        width: usize,
    ) {
        for (start, panel) in (0..width).step_by(LANES).zip(self.panels.chunks_exact(self.rank)) {
            let mut sums = [f32x16::splat(simd, 0.0); ROWS];
            for (strip, factors) in panel.iter().zip(factors) {
                let strip = f32x16::load_array(simd, strip.0);
                for (sum, &factor) in sums.iter_mut().zip(factors) {
                    *sum += strip * factor;
                }
            }
            for (row, sum) in sums.into_iter().enumerate() {
                let Some(values) = rows.get_mut(row * width + start..(row + 1) * width) else {
                    break;
                };
                let change = sum * self.scale;
                if let Some(strip) = values.first_chunk_mut::<LANES>() {
                    (f32x16::load_array(simd, *strip) + change).store_slice(strip);
                } else {
                    for (value, change) in values.iter_mut().zip(<[f32; LANES]>::from(change)) {
                        *value += change;
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_gives_the_bits_of_the_plain_loop() {
        let (rows, rank, width, scale) = (7, 5, 37, 0.3);
        let noise = |len: usize| (0..len).map(|i| ((i * len) as f32).sin()).collect::<Vec<_>>();
        let (weight, left, right) = (noise(rows * width), noise(rows * rank), noise(rank * width));
        let mut expected = weight.clone();
        for (at, value) in expected.iter_mut().enumerate() {
            let term = |k: usize| left[at / width * rank + k] * right[k * width + at % width];
            *value += (0..rank).map(term).sum::<f32>() * scale;
        }

        let panels = read_panels(&Tensor::from_vec(right, &[rank, width]).unwrap()).unwrap();
        for level in [Level::baseline(), Level::new()] {
            let mut values = weight.clone();
            Product { left: &left, panels: &panels, rank, scale }.add_to(&mut values, width, level);
            assert_eq!(values, expected, "{level:?}");
        }
    }
}
