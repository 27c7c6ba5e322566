//! Operations that change values.

use std::sync::{Arc, Mutex, PoisonError};

use super::{Node, Tensor};
use crate::cast::Cast;
use crate::{DType, Error, Result, Source};

/// What a [`Node::Map`] does to each group of units along the last axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(
    unpredictable_function_pointer_comparisons,
    reason = "a false `!=` only writes a tied tensor twice"
)]
pub(super) enum Kernel {
    Cast(Cast),
    /// The same bytes as another dtype.
    Bitcast,
    /// The bits of two `f64`.
    Affine {
        scale: u64,
        offset: u64,
    },
    SwapBytes {
        width: usize,
    },
    Bytes(fn(&mut [u8])),
}

impl Kernel {
    /// Runs a kernel that does not change the size.
    pub(super) fn run_in_place(self, dtype: DType, bytes: &mut [u8]) {
        match self {
            Self::Cast(_) | Self::Bitcast => {}
            Self::Bytes(edit) => edit(bytes),
            Self::SwapBytes { width } => bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse),
            Self::Affine { scale, offset } => {
                // Adding -0.0 changes nothing, while adding 0.0 would turn -0.0 positive.
                let offset =
                    if f64::from_bits(offset) == 0.0 { -0.0 } else { f64::from_bits(offset) };
                let scale = f64::from_bits(scale);
                if dtype == DType::F64 {
                    for x in bytes.as_chunks_mut().0 {
                        *x = (f64::from_le_bytes(*x) * scale + offset).to_le_bytes();
                    }
                } else {
                    for x in bytes.as_chunks_mut().0 {
                        *x = (f32::from_le_bytes(*x) * scale as f32 + offset as f32).to_le_bytes();
                    }
                }
            }
        }
    }
}

impl Tensor {
    /// The values as `f16`, `bf16`, `f32`, `f64` or a quantised type, rounded once, to nearest even.
    ///
    /// Reading the result fails if a finite value would become infinite, or if NaN or Inf would be quantised.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        self.cast_with(dtype, false)
    }

    /// Like [`cast`](Self::cast), but a value too large for a floating dtype becomes infinite.
    pub fn cast_allowing_overflow(&self, dtype: DType) -> Result<Self> {
        self.cast_with(dtype, true)
    }

    fn cast_with(&self, dtype: DType, allow_overflow: bool) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        let kernel = Kernel::Cast(Cast::new(self.dtype(), dtype, allow_overflow)?);
        if let Node::Map { input, kernel: Kernel::Cast(_) } = &self.0.node
            && self.dtype() == DType::F32
            && matches!(input.dtype(), DType::F16 | DType::BF16)
        {
            // The widening was exact, so the pass over it can be saved.
            return input.cast_with(dtype, allow_overflow);
        }
        if self.dtype().is_quantised() && dtype.is_quantised() {
            return self.cast(DType::F32)?.cast(dtype);
        }
        Self::new(dtype, self.shape(), Node::Map { input: self.clone(), kernel })
    }

    /// The same bytes as a plain dtype whose size divides this one's. A smaller one lengthens the last axis.
    pub fn bitcast(&self, dtype: DType) -> Result<Self> {
        let (old, new) = (self.dtype().block_bytes(), dtype.block_bytes());
        if dtype.block_len() > 1 || !old.is_multiple_of(new) {
            return Err(Error::invalid(format!("{} cannot be viewed as {dtype}", self.dtype())));
        }
        let mut shape = self.units();
        match shape.last_mut() {
            Some(last) => *last *= old / new,
            None if old > new => return self.reshape(&[1])?.bitcast(dtype),
            None => {}
        }
        Self::new(dtype, &shape, Node::Map { input: self.clone(), kernel: Kernel::Bitcast })
    }

    /// `x * scale + offset` for each element. It is computed in `f32` and stays so, unless the tensor is `f64`.
    pub fn affine(&self, scale: f64, offset: f64) -> Result<Self> {
        let input = self.widened()?;
        input.mapped(Kernel::Affine { scale: scale.to_bits(), offset: offset.to_bits() })
    }

    /// Reverses the bytes of each number of a plain dtype, to read big-endian data.
    pub fn swap_bytes(&self) -> Result<Self> {
        match self.dtype().complex_part().unwrap_or(self.dtype()) {
            part if part.block_bytes() == 1 => Ok(self.clone()),
            part if part.block_len() == 1 => {
                self.mapped(Kernel::SwapBytes { width: part.block_bytes() })
            }
            part => {
                Err(Error::unsupported(format!("the byte order of {part} blocks is not known")))
            }
        }
    }

    /// Edits the bytes as they are read. `edit` is given any number of whole elements, or whole blocks.
    pub fn map_bytes(&self, edit: fn(&mut [u8])) -> Result<Self> {
        self.mapped(Kernel::Bytes(edit))
    }

    /// `rows` rows, each the mean over this tensor's first axis, as `f32` (`f64` for an `f64` tensor).
    /// The mean is computed when first read.
    pub fn mean_rows(&self, rows: usize) -> Result<Self> {
        self.check_readable()?;
        let dtype = self.widened()?.dtype();
        let (Some(1..), Some(row_shape)) = (self.shape().first(), self.shape().get(1..)) else {
            return Err(Error::invalid(format!(
                "the shape {:?} has no rows to average",
                self.shape()
            )));
        };
        let width: usize = row_shape.iter().product();
        let matrix = self.cast(DType::F64)?.reshape(&[self.shape()[0], width])?;
        let source = Arc::new(RowMean { matrix, mean: Mutex::new(None) });
        let repeated = Self::from_strided(source, 0, DType::F64, &[rows, width], &[0, 1])?;
        repeated.reshape(&[&[rows], row_shape].concat())?.cast(dtype)
    }

    fn widened(&self) -> Result<Self> {
        match self.dtype() {
            DType::F64 => Ok(self.clone()),
            dtype if dtype.is_float() || dtype.is_quantised() => self.cast(DType::F32),
            dtype => Err(Error::invalid(format!(
                "arithmetic needs a floating dtype, and this is {dtype}"
            ))),
        }
    }

    fn mapped(&self, kernel: Kernel) -> Result<Self> {
        Self::new(self.dtype(), self.shape(), Node::Map { input: self.clone(), kernel })
    }
}

/// The mean of the rows of an `f64` matrix, as bytes that exist once they are asked for.
struct RowMean {
    matrix: Tensor,
    mean: Mutex<Option<Vec<u8>>>,
}

impl RowMean {
    fn compute(&self) -> Result<Vec<u8>> {
        let mut sums = super::zeroed::<f64>(self.matrix.shape()[1] as u64)?;
        for region in self.matrix.regions(1 << 16) {
            let values = self.matrix.region(&region)?.to_vec::<f64>()?;
            for row in values.chunks_exact(region[1].len()) {
                sums[region[1].clone()].iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
            }
        }
        Ok(sums
            .iter()
            .flat_map(|sum| (sum / self.matrix.shape()[0] as f64).to_le_bytes())
            .collect())
    }
}

impl Source for RowMean {
    fn name(&self) -> &str {
        "mean of rows"
    }

    fn size(&self) -> u64 {
        self.matrix.shape()[1] as u64 * 8
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let mut slot = self.mean.lock().unwrap_or_else(PoisonError::into_inner);
        let mean = match &mut *slot {
            Some(mean) => mean,
            empty => empty.insert(self.compute()?),
        };
        buffer.copy_from_slice(&mean[offset as usize..][..buffer.len()]);
        Ok(())
    }
}
