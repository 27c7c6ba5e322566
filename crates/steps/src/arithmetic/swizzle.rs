//! The order in which NVIDIA's tensor cores take block scales, as cuBLAS's manual gives it.
//!
//! A grid of one-byte scales is padded to tiles of 128 rows and 4 columns. The tiles follow each
//! other, and within one, rows that are 32 apart are neighbours. The tensor keeps the padded grid's
//! shape, so nothing shows that it is swizzled.

use tensorferry_store::{Error, Operation, Result, Tensor, Tile};

use super::matrix_shape;

const TILE: [usize; 2] = [128, 4];

/// A grid of scales, padded and swizzled.
pub(crate) fn swizzle(scales: &Tensor) -> Result<Tensor> {
    let grid = matrix_shape(scales)?;
    let operation = Swizzle { grid, is_undone: false };
    Tensor::computed(scales.dtype(), &padded(grid), vec![scales.clone()], operation)
}

/// The `grid` of scales that `swizzled` holds.
pub(crate) fn unswizzle(swizzled: &Tensor, grid: [usize; 2]) -> Result<Tensor> {
    let (dtype, shape, needed) = (swizzled.dtype(), swizzled.shape(), padded(grid));
    if dtype.block_bytes() != 1 || shape != needed {
        let message =
            format!("its block scales are {dtype} {shape:?}, and not bytes of {needed:?}");
        return Err(Error::malformed(message));
    }
    Tensor::computed(dtype, &grid, vec![swizzled.clone()], Swizzle { grid, is_undone: true })
}

fn padded(grid: [usize; 2]) -> [usize; 2] {
    [0, 1].map(|axis| grid[axis].div_ceil(TILE[axis]).saturating_mul(TILE[axis]))
}

struct Swizzle {
    grid: [usize; 2],
    is_undone: bool,
}

impl Operation for Swizzle {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let (rows, [height, width]) = (&tile.region[0], matrix_shape(&inputs[0])?);
        let end = height.min(rows.end.next_multiple_of(TILE[0]));
        let input = inputs[0].read_region_bytes(&[rows.start..end, 0..width])?;

        let (columns, padded_columns) = (self.grid[1], padded(self.grid)[1]);
        tile.bytes.fill(0);
        for row in 0..rows.end.min(self.grid[0]) - rows.start {
            let start = row / 128 * 128 * padded_columns + row % 32 * 16 + row % 128 / 32 * 4;
            for column in 0..columns {
                let (plain, swizzled) =
                    (row * columns + column, start + column / 4 * 512 + column % 4);
                if self.is_undone {
                    tile.bytes[plain] = input[swizzled];
                } else {
                    tile.bytes[swizzled] = input[plain];
                }
            }
        }
        Ok(())
    }

    fn grain(&self, axis: usize) -> usize {
        if axis == 0 { TILE[0] } else { padded(self.grid)[1] }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pads_and_moves_each_scale_and_back() -> Result<()> {
        let bytes: Vec<u8> = (0..200 * 6).map(|n| (n % 251 + 1) as u8).collect();
        let swizzled = swizzle(&Tensor::from_vec(bytes.clone(), &[200, 6])?)?;
        assert_eq!(swizzled.shape(), [256, 8]);
        // Row 161 is in the second row of tiles, and column 5 in its second tile.
        assert_eq!(swizzled.to_bytes()?[3 * 512 + 16 + 4 + 1], bytes[161 * 6 + 5]);
        let back = unswizzle(&swizzled, [200, 6])?;
        assert_eq!(back.to_bytes()?, bytes);
        assert_eq!(back.region(&[130..131, 2..4])?.to_bytes()?, bytes[782..784]);
        Ok(())
    }
}
