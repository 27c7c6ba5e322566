//! Repacks MXFP4 from the layout of safetensors checkpoints into ggml's. No value changes.
//!
//! A checkpoint keeps the blocks' exponents apart, and has two neighbouring values in each byte.
//! ggml puts each exponent before its block, and has values 0 and 16, 1 and 17 and so on together.

use std::ops::Range;

use tensorferry_quant::MXFP4;
use tensorferry_store::{Operation, Tile};

use tensorferry_store::{DType, Error, Result, Tensor};

const BLOCK_LEN: usize = 32;
const VALUE_BYTES: usize = BLOCK_LEN / 2;
const BLOCK_BYTES: usize = 1 + VALUE_BYTES;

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
    let blocks = row / BLOCK_BYTES;
    let exponents = joined.slice(outer.len(), 0..blocks)?;
    let values = joined.slice(outer.len(), blocks..row)?;
    let shape = [outer, &[blocks.saturating_mul(BLOCK_LEN)]].concat();
    Tensor::computed(MXFP4, &shape, vec![values, exponents], Repack)
}

struct Repack;

impl Operation for Repack {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let values = read_blocks(&inputs[0], tile.region, VALUE_BYTES)?;
        let exponents = read_blocks(&inputs[1], tile.region, 1)?;
        let sources = exponents.into_iter().zip(values.as_chunks::<VALUE_BYTES>().0);
        let (blocks, _) = tile.bytes.as_chunks_mut::<BLOCK_BYTES>();
        for (block, (exponent, values)) in blocks.iter_mut().zip(sources) {
            block[0] = exponent;
            for at in 0..VALUE_BYTES / 2 {
                let (early, late) = (values[at], values[at + VALUE_BYTES / 2]);
                block[1 + 2 * at] = (early & 0x0f) | (late << 4);
                block[2 + 2 * at] = (early >> 4) | (late & 0xf0);
            }
        }
        Ok(())
    }
}

/// What `input`, which has `bytes` for each block, holds for a region of the result.
fn read_blocks(input: &Tensor, region: &[Range<usize>], bytes: usize) -> Result<Vec<u8>> {
    let mut region = region.to_vec();
    if let Some(row) = region.last_mut() {
        *row = row.start / BLOCK_LEN * bytes..row.end / BLOCK_LEN * bytes;
    }
    input.region(&region)?.to_vec()
}
