//! The ways in which a weight can be stored.

use std::fmt;

use tensorferry_quant::scaled::{self, Format};
use tensorferry_quant::{Importance, encode_weighted};
use tensorferry_store::{DType, Result, Tensor};

/// How one weight is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    /// As one tensor: of floats, or of ggml's blocks.
    DType(DType),
    /// As codes with their scales beside them.
    Scaled(Quantisation),
}

/// Codes and scales, under the name that a user asks for them by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantisation {
    /// Such as `int4`.
    pub name: &'static str,
    /// Its numbers.
    pub format: Format,
}

impl Encoding {
    /// The size of a weight of `shape`.
    pub fn bytes(self, shape: &[usize]) -> u64 {
        match self {
            Self::DType(dtype) => {
                let values: u64 = shape.iter().map(|&extent| extent as u64).product();
                values / dtype.block_len() as u64 * dtype.block_bytes() as u64
            }
            Self::Scaled(it) => it.format.bytes(shape),
        }
    }

    /// What encoding leaves of a matrix.
    pub(crate) fn round_trip(
        self,
        rows: &Tensor,
        importance: Option<&Importance>,
    ) -> Result<Vec<f32>> {
        match (self, importance) {
            (Self::DType(dtype), Some(importance)) => {
                encode_weighted(rows, dtype, importance)?.to_vec()
            }
            (Self::DType(dtype), None) => rows.cast(dtype)?.to_vec(),
            (Self::Scaled(it), _) => scaled::round_trip(rows, it.format, importance),
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::DType(dtype) => dtype.name(),
            Self::Scaled(it) => it.name,
        })
    }
}
