//! Repacks 4-bit floats from the layout of safetensors checkpoints into ggml's. No value changes.
//!
//! A checkpoint keeps the groups' scales apart, and has two neighbouring values in each byte. A block
//! of ggml has its scales first, and each byte has a value from either half of a group.

use std::ops::Range;

use tensorferry_quant::{MXFP4, NVFP4};
use tensorferry_store::{DType, Error, Operation, Result, Tensor, Tile};

/// MXFP4 blocks, from `u8` rows of pairs and of the exponents of each 32 values.
pub(crate) fn mxfp4(pairs: &Tensor, exponents: &Tensor) -> Result<Tensor> {
    Repack { dtype: MXFP4, group: 32 }.apply(pairs, exponents)
}

/// NVFP4 blocks, from `u8` rows of pairs and of the scales of each 16 values.
pub(super) fn nvfp4(pairs: &Tensor, scales: &Tensor) -> Result<Tensor> {
    Repack { dtype: NVFP4, group: 16 }.apply(pairs, scales)
}

struct Repack {
    dtype: DType,
    /// How many values share a scale.
    group: usize,
}

impl Repack {
    fn apply(self, pairs: &Tensor, scales: &Tensor) -> Result<Tensor> {
        let mut shape = pairs.shape().to_vec();
        if let Some(row) = shape.last_mut() {
            *row = row.saturating_mul(2);
        }
        Tensor::computed(self.dtype, &shape, vec![pairs.clone(), scales.clone()], self)
    }
}

impl Operation for Repack {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        const MINUS_ZERO: u8 = 0x80;
        let pairs = read(&inputs[0], tile.region, 2)?;
        let mut scales = read(&inputs[1], tile.region, self.group)?;
        if self.dtype == NVFP4 {
            if scales.iter().any(|&scale| scale > MINUS_ZERO) {
                let error = Error::unsupported("a scale is negative, and GGUF's nvfp4 has no sign");
                return Err(error.with_help("give `options.dtype` to have it dequantised"));
            }
            scales.iter_mut().for_each(|scale| *scale &= !MINUS_ZERO);
        }

        let (len, bytes) = (self.dtype.block_len(), self.group / 2);
        let sources = scales.chunks(len / self.group).zip(pairs.chunks(len / 2));
        for (block, (scales, pairs)) in tile.bytes.chunks_mut(self.dtype.block_bytes()).zip(sources)
        {
            let (head, groups) = block.split_at_mut(scales.len());
            head.copy_from_slice(scales);
            for (group, pairs) in groups.chunks_exact_mut(bytes).zip(pairs.chunks_exact(bytes)) {
                let (early, late) = pairs.split_at(bytes / 2);
                for ((out, early), late) in group.as_chunks_mut().0.iter_mut().zip(early).zip(late)
                {
                    *out = [(early & 0x0f) | (late << 4), (early >> 4) | (late & 0xf0)];
                }
            }
        }
        Ok(())
    }
}

/// What `input`, which has a byte for so many `values`, holds for a region of the result.
fn read(input: &Tensor, region: &[Range<usize>], values: usize) -> Result<Vec<u8>> {
    let mut region = region.to_vec();
    if let Some(row) = region.last_mut() {
        *row = row.start / values..row.end / values;
    }
    input.region(&region)?.to_vec()
}
