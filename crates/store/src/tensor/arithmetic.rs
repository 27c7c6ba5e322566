//! The operations that the core has itself: casts, `x * scale + offset`, byte edits and a mean.

use std::sync::{Mutex, PoisonError};

use super::computed::{Operation, Tile};
use super::{Tensor, volume};
use crate::cast::Cast;
use crate::{DType, Error, Result};

impl Tensor {
    /// The values as `f16`, `bf16`, `f32`, `f64` or a quantised type, rounded once, to nearest
    /// even.
    ///
    /// Reading the result fails if a finite value would become infinite, or if NaN or Inf would be
    /// quantised.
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
        let cast = Cast::new(self.dtype(), dtype, allow_overflow)?;
        if let Some(narrow) = self.cast_input()
            && self.dtype() == DType::F32
            && matches!(narrow.dtype(), DType::F16 | DType::BF16)
        {
            // The widening was exact, so the pass over it can be saved.
            return narrow.cast_with(dtype, allow_overflow);
        }
        if self.dtype().is_quantised() && dtype.is_quantised() {
            return self.cast(DType::F32)?.cast(dtype);
        }
        let last_axis = self.shape().len().saturating_sub(1);
        Self::computed(dtype, self.shape(), vec![self.clone()], Casting { cast, last_axis })
    }

    /// The tensor that this one is a cast of, if it is one.
    fn cast_input(&self) -> Option<&Self> {
        self.operation::<Casting>()?;
        self.inputs().first()
    }

    /// `x * scale + offset` for each element. It is computed in `f32` and stays so, unless the
    /// tensor is `f64`.
    pub fn affine(&self, scale: f64, offset: f64) -> Result<Self> {
        // Adding -0.0 changes nothing, while adding 0.0 would turn -0.0 positive.
        let offset = if offset == 0.0 { -0.0 } else { offset };
        self.widened()?.edited(Edit::Affine { scale, offset })
    }

    /// Reverses the bytes of each number of a plain dtype, to read big-endian data.
    pub fn swap_bytes(&self) -> Result<Self> {
        let number = self.dtype().complex_part().unwrap_or(self.dtype());
        if number.block_bytes() == 1 {
            return Ok(self.clone());
        }
        if number.block_len() > 1 {
            let message = format!("the byte order of {number} blocks is not known");
            return Err(Error::unsupported(message));
        }
        self.edited(Edit::SwapBytes { width: number.block_bytes() })
    }

    /// Edits the bytes as they are read. `edit` is given any number of whole elements, or whole
    /// blocks.
    pub fn map_bytes(&self, edit: fn(&mut [u8])) -> Result<Self> {
        self.edited(Edit::Bytes(edit))
    }

    /// `rows` rows, each the mean over this tensor's first axis, as `f32` (`f64` for an `f64`
    /// tensor). The mean is computed when first read.
    pub fn mean_rows(&self, rows: usize) -> Result<Self> {
        self.check_readable()?;
        let dtype = self.widened()?.dtype();
        let [height @ (1..), row_shape @ ..] = self.shape() else {
            let message = format!("the shape {:?} has no rows to average", self.shape());
            return Err(Error::invalid(message));
        };
        let width = row_shape.iter().product();
        let matrix = self.cast(DType::F64)?.reshape(&[*height, width])?;
        let means = Self::computed(DType::F64, &[rows, width], vec![matrix], RowMean::default())?;
        means.reshape(&[&[rows], row_shape].concat())?.cast(dtype)
    }

    /// The tensor in the dtype in which arithmetic is done on it: `f64` if it is that, else `f32`.
    #[doc(hidden)]
    pub fn widened(&self) -> Result<Self> {
        let dtype = self.dtype();
        if dtype == DType::F64 {
            Ok(self.clone())
        } else if dtype.is_float() || dtype.is_quantised() {
            self.cast(DType::F32)
        } else {
            Err(Error::invalid(format!("arithmetic needs a floating dtype, and this is {dtype}")))
        }
    }

    fn edited(&self, edit: Edit) -> Result<Self> {
        Self::computed(self.dtype(), self.shape(), vec![self.clone()], edit)
    }
}

struct Casting {
    cast: Cast,
    last_axis: usize,
}

impl Operation for Casting {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let input = &inputs[0];
        let units = input.in_units(tile.region);
        let input_len = volume(&units) * input.dtype().block_bytes();
        if self.cast.to != DType::F32 || input_len > tile.bytes.len() {
            return self.cast.run(&input.read_region_bytes(tile.region)?, tile.bytes);
        }
        // A tile of `f32` has room for its narrower input, which saves a buffer.
        let start = tile.bytes.len() - input_len;
        input.read_units(&units, &mut tile.bytes[start..])?;
        self.cast.run_in_place(tile.bytes, start)
    }

    fn grain(&self, axis: usize) -> usize {
        if axis == self.last_axis { self.cast.from.block_len() } else { 1 }
    }

    fn is_elementwise(&self) -> bool {
        self.cast.from.block_len() == 1
    }

    fn key(&self) -> Option<String> {
        Some(self.cast.allow_overflow.to_string())
    }
}

/// A change that keeps the dtype, and so is made in place.
#[derive(Debug)]
enum Edit {
    Affine { scale: f64, offset: f64 },
    SwapBytes { width: usize },
    Bytes(fn(&mut [u8])),
}

impl Operation for Edit {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let (input, bytes) = (&inputs[0], tile.bytes);
        input.read_units(&input.in_units(tile.region), bytes)?;
        match *self {
            Self::Bytes(edit) => edit(bytes),
            Self::SwapBytes { width } => bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse),
            Self::Affine { scale, offset } if input.dtype() == DType::F64 => {
                for x in bytes.as_chunks_mut().0 {
                    *x = (f64::from_le_bytes(*x) * scale + offset).to_le_bytes();
                }
            }
            Self::Affine { scale, offset } => {
                for x in bytes.as_chunks_mut().0 {
                    *x = (f32::from_le_bytes(*x) * scale as f32 + offset as f32).to_le_bytes();
                }
            }
        }
        Ok(())
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn key(&self) -> Option<String> {
        Some(format!("{self:?}"))
    }
}

/// Repeats the mean of the rows of an `f64` matrix, which is remembered once it is known.
#[derive(Default)]
struct RowMean(Mutex<Option<Vec<f64>>>);

impl Operation for RowMean {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mean = match &mut *known {
            Some(mean) => mean,
            unknown => unknown.insert(mean_of_rows(&inputs[0])?),
        };
        let wanted = &mean[tile.region[1].clone()];
        tile.fill_as(|values: &mut [f64]| {
            for row in values.chunks_exact_mut(wanted.len()) {
                row.copy_from_slice(wanted);
            }
            Ok(())
        })
    }
}

fn mean_of_rows(matrix: &Tensor) -> Result<Vec<f64>> {
    let mut sums = super::zeroed::<f64>(matrix.shape()[1] as u64)?;
    for region in matrix.regions(1 << 16) {
        for row in matrix.read_region::<f64>(&region)?.chunks_exact(region[1].len()) {
            for (sum, value) in sums[region[1].clone()].iter_mut().zip(row) {
                *sum += value;
            }
        }
    }
    for sum in &mut sums {
        *sum /= matrix.shape()[0] as f64;
    }
    Ok(sums)
}
