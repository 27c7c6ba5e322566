//! The lazy operations that the steps are made of. They know no library's conventions.
//!
//! Each gives `f32`. A step casts its result to the model's dtype, and the next step reaches past
//! that cast with [`exact`], so a weight is rounded once however many steps it goes through.
//!
//! A value's bits depend on nothing but the inputs: every sum has a fixed order, whatever the tile,
//! and no multiplication is fused with an addition, which not every processor can do.

mod low_rank;
mod normalise;
mod pick;
mod scale;
mod unpack;

use std::ops::Range;

use tensorferry_store::{DType, Error, Result, Tensor};

pub(crate) use low_rank::{PanelCache, add_product};
pub(crate) use normalise::normalise;
pub(crate) use pick::{Pick, Picks, pick_rows};
pub(crate) use scale::Scales;
pub(crate) use unpack::Packing;

/// The values as `f32`, from before an earlier step rounded them.
pub(crate) fn exact(tensor: &Tensor) -> Result<Tensor> {
    tensor.before_cast().unwrap_or(tensor).cast(DType::F32)
}

/// Whether this is a floating dtype that weights are computed in, and so not one of 8 bits.
pub(crate) fn is_plain_float(dtype: DType) -> bool {
    dtype.is_float() && dtype.block_bytes() > 1
}

/// The rows and columns of a tensor that must have two axes.
pub(crate) fn matrix_shape(tensor: &Tensor) -> Result<[usize; 2]> {
    match *tensor.shape() {
        [rows, columns] => Ok([rows, columns]),
        ref other => Err(Error::malformed(format!("a matrix was expected, not {other:?}"))),
    }
}

/// A matrix with its rows as columns.
pub(crate) fn transposed(matrix: &Tensor) -> Result<Tensor> {
    matrix.permute(&[1, 0])
}

/// Reads a region straight into a tile, for an operation that then works in place.
fn read_into(tensor: &Tensor, region: &[Range<usize>], values: &mut [f32]) -> Result<()> {
    tensor.region(region)?.read_into(values)
}
