//! gpt-oss's experts, in the Open Compute Project's MXFP4: 32 floats of 4 bits to a power of two.
//!
//! `NAME_blocks` is `[experts, outputs, blocks, 16 bytes]`, and `NAME_scales` has each block's
//! exponent. The plain weight `NAME` has its inputs before its outputs.

use serde_json::Value as Json;
use tensorferry_quant::scaled::{FP4, Format, quantise};
use tensorferry_store::{DType, Error, Result, Tensor};

use super::{Named, Parts, Scheme, fp8};
use crate::arithmetic::{Packing, Scales};

pub(super) const SCHEME: Scheme = Scheme {
    methods: &["mxfp4"],
    check: |_| Ok(()),
    decode,
    encode,
    endings: &["_blocks", "_scales"],
};

fn decode(parts: &mut Parts<'_>, _: &Json) -> Result<Option<Named>> {
    let Some(name) = parts.name.strip_suffix("_blocks") else { return Ok(None) };
    let (dtype, shape) = (parts.tensor.dtype(), parts.tensor.shape());
    let (DType::U8, &[experts, outputs, blocks, 16]) = (dtype, shape) else {
        return Err(Error::malformed(format!("{dtype} {shape:?} are not experts' MXFP4 blocks")));
    };
    let bytes = parts.tensor.reshape(&[experts, outputs, blocks.saturating_mul(16)])?;
    let scales = fp8::as_floats(&parts.required(name, "_scales")?)?;
    let values = Scales::new(scales, &[1, 1, 32]).apply(&fp4_values(&bytes)?)?;
    Ok(Some((name.to_owned(), values.permute(&[0, 2, 1])?)))
}

fn encode(parts: &mut Parts<'_>, _: &Json, values: &Tensor) -> Result<Vec<Named>> {
    let new = quantise(&values.permute(&[0, 2, 1])?, Format::MXFP4, None, None)?;
    let scales = format!("{}_scales", parts.name.trim_end_matches("_blocks"));
    let blocks = Packing::dense(4)?.pack(&new.codes, DType::U8)?;
    Ok(vec![(parts.name.to_owned(), blocks), (scales, new.scales)])
}

/// The 4-bit floats in `packed`. Each byte has the first of its two in the low half.
pub(super) fn fp4_values(packed: &Tensor) -> Result<Tensor> {
    let bytes = packed.bitcast(DType::U8)?;
    let len = bytes.shape().last().unwrap_or(&0).saturating_mul(2);
    Packing::dense(4)?.look_up(&bytes, len, &Tensor::from_vec(FP4.to_vec(), &[16])?)
}
