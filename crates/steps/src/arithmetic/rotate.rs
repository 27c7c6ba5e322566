//! ConvRot's rotation (Huang et al., "ConvRot: Rotation-Based Plug-and-Play 4-bit Quantization").
//!
//! Each group of a row is multiplied by a Kronecker power of `H / 2`, where `H` is four by four and
//! all ones, but for −1 on its antidiagonal. That spreads an outlier over its group. The matrix is
//! its own inverse, and is applied a factor at a time, like a fast Hadamard transform.

use fearless_simd::{Level, dispatch};
use tensorferry_store::{DType, Error, Operation, Result, Tensor, Tile};

use super::matrix_shape;

/// `matrix` with each `group` of neighbouring columns rotated.
pub(crate) fn rotate(matrix: &Tensor, group: usize) -> Result<Tensor> {
    let [_, columns] = matrix_shape(matrix)?;
    if group < 4 || 4usize.pow(group.ilog(4)) != group || !columns.is_multiple_of(group) {
        return Err(Error::malformed(format!(
            "rows of {columns} cannot be rotated in groups of {group}, which must be a power of 4 \
             that divides them"
        )));
    }
    Tensor::computed(DType::F32, matrix.shape(), vec![matrix.cast(DType::F32)?], Rotate(group))
}

struct Rotate(usize);

impl Operation for Rotate {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let region = tile.region;
        tile.fill_as(|values: &mut [f32]| {
            super::read_into(&inputs[0], region, values)?;
            dispatch!(Level::new(), _simd => {
                for group in values.chunks_exact_mut(self.0) {
                    rotate_group(group);
                }
            });
            Ok(())
        })
    }

    fn grain(&self, axis: usize) -> usize {
        if axis == 1 { self.0 } else { 1 }
    }
}

#[inline(always)]
fn rotate_group(group: &mut [f32]) {
    // With a constant stride, the short loops are vectorised too.
    mix(group, 1);
    mix(group, 4);
    mix(group, 16);
    let mut stride = 64;
    while stride < group.len() {
        mix(group, stride);
        stride *= 4;
    }
}

/// Multiplies every four values that are `stride` apart by `H / 2`.
#[inline(always)]
fn mix(group: &mut [f32], stride: usize) {
    for run in group.chunks_exact_mut(4 * stride) {
        let (first, second) = run.split_at_mut(2 * stride);
        let ((a, b), (c, d)) = (first.split_at_mut(stride), second.split_at_mut(stride));
        for at in 0..stride {
            let half = ((a[at] + b[at]) + (c[at] + d[at])) * 0.5;
            (a[at], b[at], c[at], d[at]) = (half - d[at], half - c[at], half - b[at], half - a[at]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_the_kronecker_power() -> Result<()> {
        for group in [4, 16, 256] {
            let identity = (0..group * group).map(|at| f32::from(at / group == at % group));
            let identity = Tensor::from_vec(identity.collect(), &[group, group])?;
            for (at, found) in rotate(&identity, group)?.to_vec::<f32>()?.into_iter().enumerate() {
                let (row, column) = (at / group, at % group);
                let factor = |digit: u32| {
                    let sum = (row >> (2 * digit)) % 4 + (column >> (2 * digit)) % 4;
                    if sum == 3 { -0.5 } else { 0.5 }
                };
                assert_eq!(found, (0..group.ilog(4)).map(factor).product::<f32>());
            }
        }
        assert!(rotate(&Tensor::zeros(DType::F32, &[1, 64])?, 32).is_err());
        Ok(())
    }
}
