//! The lazy operations that the steps are made of. They know no library's conventions.
//!
//! Arithmetic gives `f32`, and no step rounds that, so a weight is rounded once however many it goes
//! through.
//!
//! A value's bits depend on nothing but the inputs: every sum has a fixed order, whatever the tile,
//! and no multiplication is fused with an addition, which not every processor can do.

mod dense;
mod finite;
mod gather;
mod held;
mod low_rank;
mod normalise;
mod pack;
mod pick;
mod rotate;
mod scale;
mod swizzle;
mod unpack;

use std::ops::Range;

use tensorferry_store::{Error, Result, Tensor};

pub(crate) use dense::{add_scaled, kronecker};
pub(crate) use finite::finite;
pub(crate) use gather::gather_columns;
pub(crate) use held::Held;
pub(crate) use low_rank::{PanelCache, add_product};
pub(crate) use normalise::normalise;
pub(crate) use pick::{Pick, Picks, pick_rows};
pub(crate) use rotate::rotate;
pub(crate) use scale::Scales;
pub(crate) use swizzle::{swizzle, unswizzle};
pub(crate) use unpack::Packing;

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
