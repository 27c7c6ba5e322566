//! A matrix with its columns in another order.

use tensorferry_store::{Operation, Result, Tensor, Tile};

/// The matrix whose `n`th column is the column `order[n]` of `matrix`.
pub(crate) fn gather_columns(matrix: &Tensor, order: Vec<usize>) -> Result<Tensor> {
    Tensor::computed(matrix.dtype(), matrix.shape(), vec![matrix.clone()], Gather(order))
}

struct Gather(Vec<usize>);

impl Operation for Gather {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let (size, columns) = (inputs[0].dtype().block_bytes(), self.0.len());
        let input = inputs[0].read_region_bytes(&[tile.region[0].clone(), 0..columns])?;
        let order = &self.0[tile.region[1].clone()];
        let rows = tile.bytes.chunks_exact_mut(order.len() * size);
        for (row, old) in rows.zip(input.chunks_exact(columns * size)) {
            for (element, &column) in row.chunks_exact_mut(size).zip(order) {
                element.copy_from_slice(&old[column * size..][..size]);
            }
        }
        Ok(())
    }
}
