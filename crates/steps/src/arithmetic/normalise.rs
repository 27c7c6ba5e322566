//! Giving each row or column of a matrix a stated length.
//!
//! A tile of whole rows has all that their lengths depend on. For any other tile, the whole matrix
//! is measured once and the lengths are kept.

use std::sync::{Arc, Mutex, PoisonError};

use tensorferry_store::{DType, Error, Operation, Result, Tensor, Tile};

use super::matrix_shape;

/// How many values are read at a time to measure a matrix.
const MEASURED_AT_ONCE: usize = 1 << 18;

/// Scales each row (`axis` 0) or each column (`axis` 1) of `matrix` to its entry of `lengths`.
pub(crate) fn normalise(matrix: &Tensor, axis: usize, lengths: &Tensor) -> Result<Tensor> {
    let (shape, given) = (matrix_shape(matrix)?, lengths.element_count());
    if given != shape[axis] as u64 {
        return Err(Error::malformed(format!("it has {given} magnitudes, not {}", shape[axis])));
    }
    let inputs = vec![matrix.clone(), lengths.reshape(&[shape[axis]])?.cast(DType::F32)?];
    Tensor::computed(DType::F32, &shape, inputs, Normalise { axis, squares: Mutex::default() })
}

struct Normalise {
    axis: usize,
    /// The sum of squares of every row or column, once a tile has needed them.
    squares: Mutex<Option<Arc<[f64]>>>,
}

impl Operation for Normalise {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let (matrix, region) = (&inputs[0], tile.region);
        let (wanted, width) = (region[self.axis].clone(), region[1].len());
        let mut factors = inputs[1].read_region::<f32>(std::slice::from_ref(&wanted))?;
        tile.fill_as(|values: &mut [f32]| {
            super::read_into(matrix, region, values)?;
            let squares = if self.axis == 0 && width == matrix.shape()[1] {
                values.chunks_exact(width).map(sum_of_squares).collect()
            } else {
                self.all_squares(matrix)?[wanted].to_vec()
            };
            for (factor, square) in factors.iter_mut().zip(squares) {
                // Zeros have no direction, and stay zeros.
                *factor = if square == 0.0 { 0.0 } else { *factor / square.sqrt() as f32 };
            }
            for (index, row) in values.chunks_exact_mut(width).enumerate() {
                if self.axis == 0 {
                    let factor = factors[index];
                    row.iter_mut().for_each(|value| *value *= factor);
                } else {
                    row.iter_mut().zip(&*factors).for_each(|(value, factor)| *value *= factor);
                }
            }
            Ok(())
        })
    }
}

impl Normalise {
    fn all_squares(&self, matrix: &Tensor) -> Result<Arc<[f64]>> {
        let mut known = self.squares.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(squares) = &*known {
            return Ok(squares.clone());
        }
        let shape @ [rows, width] = matrix_shape(matrix)?;
        let mut squares = vec![0.0; shape[self.axis]];
        let step = MEASURED_AT_ONCE.div_ceil(width);
        for start in (0..rows).step_by(step) {
            let values = matrix.read_region::<f32>(&[start..rows.min(start + step), 0..width])?;
            for (index, row) in values.chunks_exact(width).enumerate() {
                if self.axis == 0 {
                    squares[start + index] = sum_of_squares(row);
                    continue;
                }
                for (sum, &value) in squares.iter_mut().zip(row) {
                    *sum += f64::from(value) * f64::from(value);
                }
            }
        }
        Ok(known.insert(squares.into()).clone())
    }
}

fn sum_of_squares(values: &[f32]) -> f64 {
    // Sums that do not wait for each other can be vectorised.
    let mut sums = [0.0; 8];
    let (groups, rest) = values.as_chunks::<8>();
    let mut add = |group: &[f32]| {
        for (sum, &value) in sums.iter_mut().zip(group) {
            *sum += f64::from(value) * f64::from(value);
        }
    };
    for group in groups {
        add(group);
    }
    add(rest);
    sums.iter().sum()
}
