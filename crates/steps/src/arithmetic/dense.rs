//! Changes to a weight that are no product of two thin matrices.

use tensorferry_store::{DType, Error, Operation, Result, Tensor, Tile};

use super::{matrix_shape, read_into};

/// `base + scale * change`, which have one shape.
pub(crate) fn add_scaled(base: &Tensor, change: &Tensor, scale: f32) -> Result<Tensor> {
    let inputs = vec![base.cast(DType::F32)?, change.cast(DType::F32)?];
    Tensor::computed(DType::F32, base.shape(), inputs, AddScaled(scale))
}

struct AddScaled(f32);

impl Operation for AddScaled {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let region = tile.region;
        tile.fill_as(|values: &mut [f32]| {
            read_into(&inputs[0], region, values)?;
            let changes = inputs[1].read_region::<f32>(region)?;
            for (value, change) in values.iter_mut().zip(changes.iter()) {
                *value += self.0 * change;
            }
            Ok(())
        })
    }
}

/// The Kronecker product: a copy of `inner` for each value of `outer`, times that value.
pub(crate) fn kronecker(outer: &Tensor, inner: &Tensor) -> Result<Tensor> {
    let (blocks, block) = (matrix_shape(outer)?, matrix_shape(inner)?);
    let (Some(rows @ 1..), Some(columns @ 1..)) =
        (blocks[0].checked_mul(block[0]), blocks[1].checked_mul(block[1]))
    else {
        return Err(Error::malformed(format!("{blocks:?} and {block:?} have no product")));
    };
    let inputs = vec![outer.cast(DType::F32)?, inner.cast(DType::F32)?];
    Tensor::computed(DType::F32, &[rows, columns], inputs, Kronecker { blocks, block })
}

struct Kronecker {
    blocks: [usize; 2],
    block: [usize; 2],
}

impl Operation for Kronecker {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let (rows, columns) = (tile.region[0].clone(), tile.region[1].clone());
        let [height, width] = self.block;
        tile.fill_as(|mut values: &mut [f32]| {
            // One band of rows at a time: those that share a row of `outer`.
            let mut row = rows.start;
            while row < rows.end {
                let (band, first) = (row / height, row % height);
                let count = (height - first).min(rows.end - row);
                let outer = inputs[0].read_region::<f32>(&[band..band + 1, 0..self.blocks[1]])?;
                let inner = inputs[1].read_region::<f32>(&[first..first + count, 0..width])?;
                for inner in inner.chunks_exact(width) {
                    let line;
                    (line, values) = values.split_at_mut(columns.len());
                    for (value, column) in line.iter_mut().zip(columns.clone()) {
                        *value = outer[column / width] * inner[column % width];
                    }
                }
                row += count;
            }
            Ok(())
        })
    }
}
