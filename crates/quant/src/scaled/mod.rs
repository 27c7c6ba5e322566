//! Quantising to codes and scales that are tensors of their own.
//!
//! MLX, compressed-tensors, GPTQ and ComfyUI all store a weight as
//!
//! ```text
//! value = scale × code + offset
//! ```
//!
//! with a scale for each block of codes. They differ in what they call those tensors and in how they
//! pack them, and that is for each of them to say. The numbers are a [`Format`], and are chosen here.
//!
//! [`quantise`] gives three lazy tensors that come from one search. So that it is not made three
//! times, a matrix is cut into *bands* of rows, and the scales of the last few bands are remembered.
//! The writer takes the three side by side, so whichever asks first does the work. A band that has
//! been forgotten is searched again, with the same result.
//!
//! ```
//! use tensorferry_quant::scaled::{Block, Codes, Format, Offset, Scale, quantise};
//! use tensorferry_quant::store::{DType, Tensor};
//!
//! let weight = Tensor::from_vec((0..128).map(|n| (n as f32).sin()).collect(), &[2, 64])?;
//! let format = Format {
//!     codes: Codes::Integer(4),
//!     block: Block::Group(32),
//!     scale: Scale::Float(DType::BF16),
//!     offset: Offset::Bias,
//! };
//! let quantised = quantise(&weight, format, None, None)?;
//! assert_eq!(quantised.scales.shape(), [2, 2]);
//! assert!(quantised.codes.to_vec::<u8>()?.iter().all(|&code| code < 16));
//! # Ok::<(), tensorferry_quant::store::Error>(())
//! ```

mod bands;
mod cache;
mod grid;
mod kernels;
mod peak;
mod search;

use tensorferry_store::{DType, Error, Result, Tensor};

pub use self::peak::peak;
use crate::Importance;

/// How the numbers of a quantised weight are stored, apart from names and packing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    /// What a code is.
    pub codes: Codes,
    /// Which codes share a scale.
    pub block: Block,
    /// What a scale is.
    pub scale: Scale,
    /// What is added.
    pub offset: Offset,
}

/// What a code is. Each takes a byte here, and its scheme packs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codes {
    /// A `u8` of this many bits. With no offset, half its range stands for zero.
    Integer(u8),
    /// An `i8`.
    I8,
    /// An 8-bit float, E4M3.
    Fp8,
    /// A 4-bit float, E2M1, in a `u8`.
    Fp4,
}

/// Which codes of a matrix share a scale. The last block along an axis may be short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Block {
    /// This many neighbours in a row.
    Group(usize),
    /// A row.
    Row,
    /// This many rows and columns.
    Tile([usize; 2]),
    /// All of them, which takes a pass over the tensor first.
    Tensor,
}

/// What a scale is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scale {
    /// An `f16`, a `bf16` or an `f32`.
    Float(DType),
    /// E8M0, as in the microscaling formats.
    PowerOfTwo,
    /// E4M3, as in NVFP4.
    Fp8,
}

/// What is added to a scaled code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Offset {
    /// Nothing.
    None,
    /// A number of the scale's type.
    Bias,
    /// The scale times a `u8`, the code that stands for zero, negated. It is never 0, which
    /// GPTQ cannot store.
    ZeroPoint,
}

/// A quantised weight's lazy tensors.
#[derive(Clone, Debug)]
pub struct Quantised {
    /// In the weight's shape.
    pub codes: Tensor,
    /// One for each block, with as many axes as the weight.
    pub scales: Tensor,
    /// Likewise, if the format has them.
    pub offsets: Option<Tensor>,
}

impl Format {
    /// FP8 with a scale of type `scale` for each block.
    pub const fn fp8(block: Block, scale: DType) -> Self {
        Self { codes: Codes::Fp8, block, scale: Scale::Float(scale), offset: Offset::None }
    }

    /// NVIDIA's NVFP4. Its scales are usually [in a unit](quantise) of the tensor's peak over 2688.
    pub const NVFP4: Self = Self {
        codes: Codes::Fp4,
        block: Block::Group(16),
        scale: Scale::Fp8,
        offset: Offset::None,
    };

    /// The Open Compute Project's MXFP4.
    pub const MXFP4: Self =
        Self { block: Block::Group(32), scale: Scale::PowerOfTwo, ..Self::NVFP4 };

    /// The Open Compute Project's MXFP8.
    pub const MXFP8: Self = Self { codes: Codes::Fp8, ..Self::MXFP4 };

    /// The largest NVFP4 value, in its unit: 6 times 448.
    pub const NVFP4_RANGE: f64 = 2688.0;

    /// The bits of one code.
    pub fn bits(self) -> usize {
        match self.codes {
            Codes::Integer(bits) => bits.into(),
            Codes::I8 | Codes::Fp8 => 8,
            Codes::Fp4 => 4,
        }
    }

    /// Whether its scales are searched for, and so take account of importances. A scale that is
    /// shared by many fine codes gains nothing by it.
    pub fn is_searched(self) -> bool {
        let [height, width] = self.block_in([usize::MAX; 2]);
        height == 1 && self.codes != Codes::Fp8 && (self.bits() < 8 || width <= 128)
    }

    /// The dtype of the scales.
    pub fn scale_dtype(self) -> DType {
        match self.scale {
            Scale::Float(dtype) => dtype,
            Scale::PowerOfTwo => DType::F8E8M0,
            Scale::Fp8 => DType::F8E4M3,
        }
    }

    /// The rows and columns of a block, in a matrix of this shape.
    pub fn block_in(self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        let [height, width] = match self.block {
            Block::Group(len) => [1, len],
            Block::Row => [1, columns],
            Block::Tile(shape) => shape,
            Block::Tensor => [rows, columns],
        };
        [height.min(rows).max(1), width.min(columns).max(1)]
    }

    /// The size of a weight of `shape`, with its codes packed tightly.
    pub fn bytes(self, shape: &[usize]) -> u64 {
        let &[ref stack @ .., rows, columns] = shape else { return 0 };
        let [height, width] = self.block_in([rows, columns]);
        let blocks = (rows.div_ceil(height) * columns.div_ceil(width)) as u64;
        let scale_bits = 8 * self.scale_dtype().block_bytes();
        let block_bits = match self.offset {
            Offset::None => scale_bits,
            Offset::Bias => 2 * scale_bits,
            Offset::ZeroPoint => scale_bits + self.bits(),
        };
        let bits = (rows * columns) as u64 * self.bits() as u64 + blocks * block_bits as u64;
        stack.iter().product::<usize>() as u64 * bits.div_ceil(8)
    }

    fn check(self, shape: &[usize]) -> Result<()> {
        let has_integers = matches!(self.codes, Codes::Integer(2..=8));
        let is_known = match self.scale {
            Scale::Float(dtype) => [DType::F16, DType::BF16, DType::F32].contains(&dtype),
            Scale::PowerOfTwo | Scale::Fp8 => self.offset == Offset::None,
        };
        let is_sound = match self.codes {
            Codes::Integer(_) => has_integers,
            _ => self.offset == Offset::None,
        };
        let is_whole =
            self.block != Block::Tensor || (shape.len() == 2 && self.offset == Offset::None);
        if is_known && is_sound && is_whole && shape.len() >= 2 && !shape.contains(&0) {
            return Ok(());
        }
        Err(Error::unsupported(format!("a tensor of {shape:?} cannot be quantised as {self:?}")))
    }
}

/// A matrix, or a stack of them, in `format`. Nothing is read until one of the results is.
///
/// The scales of small groups are searched for, to make the error least in the columns that have most
/// `importance`. `unit` is a tensor of one value, by which every scale is to be multiplied.
pub fn quantise(
    values: &Tensor,
    format: Format,
    importance: Option<&Importance>,
    unit: Option<&Tensor>,
) -> Result<Quantised> {
    format.check(values.shape())?;
    if let Some(importance) = importance {
        importance.check(values.shape())?;
    }
    bands::tensors(values.cast(DType::F32)?, format, importance.cloned(), unit)
}

/// The values that [`quantise`] leaves of a matrix, to measure a format's error on a few rows.
pub fn round_trip(
    rows: &Tensor,
    format: Format,
    importance: Option<&Importance>,
) -> Result<Vec<f32>> {
    let &[_, columns] = rows.shape() else { return Err(Error::invalid("a matrix was expected")) };
    let unit = match format.scale {
        Scale::Fp8 => {
            Some(peak(std::slice::from_ref(rows))?.affine(1.0 / Format::NVFP4_RANGE, 0.0)?)
        }
        _ => None,
    };
    let Quantised { codes, scales, offsets } = quantise(rows, format, importance, unit.as_ref())?;
    let unit = unit.map_or(Ok(1.0), |unit| Ok::<_, Error>(unit.to_vec::<f32>()?[0]))?;
    let [height, width] = format.block_in([rows.shape()[0], columns]);
    let floats = |tensor: &Tensor| tensor.cast(DType::F32)?.to_vec::<f32>();
    let (mut values, scales, offsets) =
        (floats(&codes)?, floats(&scales)?, offsets.as_ref().map(floats).transpose()?);
    for (at, value) in values.iter_mut().enumerate() {
        let block = at / columns / height * columns.div_ceil(width) + at % columns / width;
        let (scale, offset) =
            (scales[block] * unit, offsets.as_ref().map_or(0.0, |all| all[block]));
        *value = match (format.codes, format.offset) {
            (Codes::Fp4, _) => scale * FP4[*value as usize % 16],
            (Codes::Integer(bits), Offset::None) => scale * (*value - f32::from(1u8 << (bits - 1))),
            (_, Offset::ZeroPoint) => scale * (*value - offset),
            _ => scale * *value + offset,
        };
    }
    Ok(values)
}

/// The values of E2M1, the 4-bit float, by their codes.
pub const FP4: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
