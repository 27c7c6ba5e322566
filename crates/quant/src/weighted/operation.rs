//! A tensor that is encoded as it is read, with each column's importance.

use std::ops::Range;

use tensorferry_store::{DType, Error, ErrorKind, Operation, Result, Tensor, Tile};

use super::Method;
use crate::Importance;

/// Whether importance makes a difference to how `dtype` is encoded.
pub fn uses_importance(dtype: DType) -> bool {
    Method::of(dtype).is_some()
}

/// `tensor` as `dtype`, with the least error where it matters most. For a type in which importance
/// makes no difference, such as `q8_0`, this is a plain cast.
///
/// ```
/// use tensorferry_quant::store::Tensor;
/// use tensorferry_quant::{Importance, Q2_K, encode_weighted};
///
/// let values: Vec<f32> = (0..256).map(|n| (n as f32).sin()).collect();
/// let weight = Tensor::from_vec(values.clone(), &[1, 256])?;
/// // The layer's input is far larger in column 7 than in any other.
/// let mut energies = vec![1.0; 256];
/// energies[7] = 1e4;
///
/// let encoded = encode_weighted(&weight, Q2_K, &Importance::new(energies, 256))?;
/// assert!((encoded.to_vec::<f32>()?[7] - values[7]).abs() < 0.02);
/// # Ok::<(), tensorferry_quant::store::Error>(())
/// ```
pub fn encode_weighted(tensor: &Tensor, dtype: DType, importance: &Importance) -> Result<Tensor> {
    let Some(method) = Method::of(dtype).filter(|_| dtype != tensor.dtype()) else {
        return tensor.cast(dtype);
    };
    importance.check(tensor.shape())?;
    let encoding = Encoding { dtype, method, importance: importance.clone() };
    Tensor::computed(dtype, tensor.shape(), vec![tensor.cast(DType::F32)?], encoding)
}

struct Encoding {
    dtype: DType,
    method: &'static Method,
    importance: Importance,
}

impl Operation for Encoding {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let values = inputs[0].read_region::<f32>(tile.region)?;
        if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
            let message = format!("it holds NaN or Inf, which {} cannot store", self.dtype);
            return Err(Error::new(ErrorKind::OutOfRange, message).with_help(
                "the checkpoint is probably damaged; inspecting its statistics counts such values",
            ));
        }

        let (stack, matrix) = tile.region.split_at(tile.region.len() - 2);
        let (rows, columns) = (&matrix[0], &matrix[1]);
        let row_bytes = columns.len() / self.dtype.block_len() * self.dtype.block_bytes();
        let matrices = values.chunks(rows.len() * columns.len());
        let outputs = tile.bytes.chunks_mut(rows.len() * row_bytes);
        for (at, (values, bytes)) in matrices.zip(outputs).enumerate() {
            let weights = self.importance.of_matrix(matrix_index(stack, inputs[0].shape(), at));
            if !self.method.encode(values, &weights[columns.clone()], bytes) {
                let message = format!("its values are too large for {}", self.dtype);
                return Err(Error::new(ErrorKind::OutOfRange, message)
                    .with_help("use bf16, which has the range of f32"));
            }
        }
        Ok(())
    }

    fn key(&self) -> Option<String> {
        Some(format!("{} {:x}", self.dtype, self.importance.digest()))
    }
}

/// The place in the whole tensor of the `at`th matrix of a region, given its ranges on the axes
/// that stack matrices.
pub(crate) fn matrix_index(stack: &[Range<usize>], shape: &[usize], mut at: usize) -> usize {
    let (mut index, mut stride) = (0, 1);
    for (range, extent) in stack.iter().zip(shape).rev() {
        index += (range.start + at % range.len()) * stride;
        at /= range.len();
        stride *= extent;
    }
    index
}
