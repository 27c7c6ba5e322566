//! A tensor that is encoded as it is read, with each column's importance.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::sync::Arc;

use tensorferry_store::{DType, Error, ErrorKind, Operation, Result, Tensor, Tile};

use super::Method;

/// The least that a column counts, beside the most important of its matrix. A column that the
/// calibration text never used may yet matter for another.
const FLOOR: f32 = 1e-7;

/// How much an error counts in each column of a matrix, or of each matrix in a stack of experts.
#[derive(Clone, Debug)]
pub struct Importance {
    /// Shared with the importance matrix, which for a model with many experts is large.
    energies: Arc<[f32]>,
    columns: usize,
}

impl Importance {
    /// `energies` has the mean square of the input to each column, for one matrix after another.
    pub fn new(energies: impl Into<Arc<[f32]>>, columns: usize) -> Self {
        Self { energies: energies.into(), columns }
    }

    /// For a matrix of which nothing is known.
    pub fn alike(columns: usize) -> Self {
        Self::new(vec![1.0; columns], columns)
    }

    /// A weight of at most 1, and never 0, for each column of the `index`th matrix. One set of
    /// energies may serve a whole stack, and one that is all zeros has columns that count alike.
    pub fn of_matrix(&self, index: usize) -> Vec<f32> {
        let first = index * self.columns % self.energies.len().max(1);
        let energies = &self.energies[first..][..self.columns];
        let largest = energies.iter().copied().fold(0.0, f32::max);
        let weight = |energy: &f32| {
            let share = energy / largest;
            if share.is_finite() { share.max(FLOOR) } else { 1.0 }
        };
        energies.iter().map(weight).collect()
    }

    /// Whether this is for a tensor of `shape`.
    fn fits(&self, shape: &[usize]) -> bool {
        let [stack @ .., _, columns] = shape else { return false };
        let matrices: usize = stack.iter().product();
        *columns == self.columns && [*columns, matrices * columns].contains(&self.energies.len())
    }
}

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
    if !importance.fits(tensor.shape()) {
        let (len, shape) = (importance.energies.len(), tensor.shape());
        return Err(Error::invalid(format!("{len} importances do not fit the shape {shape:?}")));
    }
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
        let mut hasher = DefaultHasher::new();
        for energy in self.importance.energies.iter() {
            hasher.write_u32(energy.to_bits());
        }
        Some(format!("{} {:x}", self.dtype, hasher.finish()))
    }
}

/// The place in the whole tensor of the `at`th matrix of a region, given its ranges on the axes
/// that stack matrices.
fn matrix_index(stack: &[Range<usize>], shape: &[usize], mut at: usize) -> usize {
    let (mut index, mut stride) = (0, 1);
    for (range, extent) in stack.iter().zip(shape).rev() {
        index += (range.start + at % range.len()) * stride;
        at /= range.len();
        stride *= extent;
    }
    index
}
