//! Encoders that spend their precision on the columns that matter most.
//!
//! Each minimises the squared error of a block, weighted by the importance of each value's column.
//! The formats are ggml's, but the searches are not, and neither are the bits. ggml also weighs a
//! value by its size, which made no model better when it was tried here.
//!
//! A block is cut into sub-blocks of 16 or 32 values, and the scale of each is a small whole number
//! of steps of one f16, the block's *unit*. ggml finds each sub-block's best real scale and then
//! rounds it, which undoes much of the search. Here the unit is fixed first, and only scales that
//! can be stored are tried, so the error that is compared is the error that the file will have.
//! Last, the unit is fitted again to the levels that were chosen.
//!
//! Sixteen sub-blocks are searched at once, one in each SIMD lane. No sum crosses lanes and no
//! multiplication is fused, so every processor gives the same bytes.

mod affine;
mod batch;
mod lattice;
mod methods;
mod operation;
mod pack;
mod scaled;

use fearless_simd::prelude::*;
use tensorferry_store::DType;

use self::affine::Affine;
use self::batch::{Batch, Block, Choice};
use self::lattice::Costs;
pub(crate) use self::methods::{iq3_s, iq4_nl, iq4_xs};
pub(crate) use self::operation::matrix_index;
pub use self::operation::{encode_weighted, uses_importance};
use self::scaled::Scaled;
use crate::encode::lanes::LANES;

/// How one type is encoded.
pub(crate) struct Method {
    /// Values that share a scale.
    sub_block: usize,
    /// Sub-blocks in a block.
    per_block: usize,
    /// Bytes in a block.
    bytes: usize,
    search: Search,
    pack: fn(&Block<'_>, &mut [u8]),
}

enum Search {
    Scaled(Scaled),
    Affine(Affine),
}

impl Method {
    /// The method for `dtype`, if importance makes a difference to it.
    pub(crate) fn of(dtype: DType) -> Option<&'static Self> {
        methods::find(dtype)
    }

    /// Encodes whole rows of finite values, and tells whether the type's scales could hold them.
    /// `importance` has a number in `(0, 1]` for each column.
    pub(crate) fn encode(&self, values: &[f32], importance: &[f32], bytes: &mut [u8]) -> bool {
        fearless_simd::dispatch!(crate::cpu::level(), simd => {
            self.encode_batches(simd, values, importance, bytes)
        })
    }

    #[inline(always)]
    fn encode_batches<S: Simd>(
        &self,
        simd: S,
        values: &[f32],
        importance: &[f32],
        bytes: &mut [u8],
    ) -> bool {
        let mut batch = Batch::new(simd, self.sub_block, self.per_block);
        let mut choice = Choice::new(simd);
        let mut costs = Costs::new(simd);
        let mut importance = importance.chunks(self.sub_block).cycle();

        let inputs = values.chunks(LANES * self.sub_block);
        let outputs = bytes.chunks_mut(LANES / self.per_block * self.bytes);
        for (values, bytes) in inputs.zip(outputs) {
            if !batch.load(values, &mut importance) {
                return false;
            }
            match &self.search {
                Search::Scaled(search) => search.run(&mut batch, &mut costs, &mut choice),
                Search::Affine(search) => search.run(&batch, &mut choice),
            }
            if !choice.write(self, bytes) {
                return false;
            }
        }
        true
    }
}
