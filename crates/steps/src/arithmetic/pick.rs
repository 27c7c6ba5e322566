//! A matrix made of another's rows, each with a factor.

use std::sync::Arc;

use tensorferry_store::{DType, Operation, Result, Tensor, Tile};

use super::matrix_shape;

/// One row of the result: a row of the input, times a factor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Pick {
    pub(crate) row: u32,
    /// As bits, so that equal lists of picks can be shared.
    factor: u32,
}

impl Pick {
    pub(crate) fn new(row: u32, factor: f32) -> Self {
        Self { row, factor: factor.to_bits() }
    }

    pub(crate) fn factor(self) -> f32 {
        f32::from_bits(self.factor)
    }
}

/// `None` is a row of zeros.
pub(crate) type Picks = Arc<[Option<Pick>]>;

/// A matrix with a row for each of `picks`.
pub(crate) fn pick_rows(matrix: &Tensor, picks: &Picks) -> Result<Tensor> {
    let [_, columns] = matrix_shape(matrix)?;
    let inputs = vec![matrix.cast(DType::F32)?];
    Tensor::computed(DType::F32, &[picks.len(), columns], inputs, PickRows(picks.clone()))
}

struct PickRows(Picks);

impl Operation for PickRows {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let (picks, columns) = (&self.0[tile.region[0].clone()], tile.region[1].clone());
        let rows = || picks.iter().flatten().map(|pick| pick.row as usize);
        let (Some(first), Some(last)) = (rows().min(), rows().max()) else {
            tile.bytes.fill(0);
            return Ok(());
        };
        let width = columns.len();
        let input = inputs[0].read_region::<f32>(&[first..last + 1, columns])?;
        tile.fill_as(|values: &mut [f32]| {
            values.fill(0.0);
            for (row, pick) in values.chunks_exact_mut(width).zip(picks) {
                let Some(pick) = pick else { continue };
                let picked = &input[(pick.row as usize - first) * width..];
                for (value, picked) in row.iter_mut().zip(picked) {
                    *value = picked * pick.factor();
                }
            }
            Ok(())
        })
    }
}
