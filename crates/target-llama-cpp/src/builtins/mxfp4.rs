//! The operation `mxfp4`, by which a recipe gives gpt-oss's experts ggml's blocks.

use tensorferry_store::{DType, Error, Result, Tensor};

use crate::codes::blocks;

/// An exponent, and 32 values of 4 bits.
const BLOCK_BYTES: usize = 17;

/// Each row of `joined` is the exponents of its blocks, and then their values.
pub(super) fn repack(joined: &Tensor) -> Result<Tensor> {
    let (dtype, shape) = (joined.dtype(), joined.shape());
    let (outer, row) = match shape {
        [outer @ .., row] if dtype == DType::U8 && row.is_multiple_of(BLOCK_BYTES) => (outer, *row),
        _ => {
            return Err(Error::invalid(format!(
                "MXFP4 needs rows of u8 with {BLOCK_BYTES} bytes for each block, \
                 and these are {dtype} {shape:?}"
            )));
        }
    };
    let count = row / BLOCK_BYTES;
    blocks::mxfp4(&joined.slice(outer.len(), count..row)?, &joined.slice(outer.len(), 0..count)?)
}
