//! bitsandbytes: NF4 and FP4, as QLoRA uses them, and LLM.int8().
//!
//! A 4-bit weight is flattened and cut into blocks, which may cross rows. `weight.absmax` has each
//! block's scale, and `weight.quant_map` the sixteen values. With double quantisation the scales
//! are such codes themselves, of 8 bits. The shape and the block sizes are JSON, whose bytes are
//! kept in a tensor.

use serde_json::Value as Json;
use tensorferry_store::{DType, Error, Result, Tensor, json, text};

use super::{Named, Parts, Scheme, positive};
use crate::arithmetic::{Packing, Scales};

pub(super) const SCHEME: Scheme = Scheme {
    methods: &["bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit"],
    check: |_| Ok(()),
    decode,
    encode: |_, _, _| {
        Err(super::requantise::cannot("bitsandbytes quantises a model as it loads it"))
    },
    endings: &["absmax", "quant_map", ".SCB", STATES[0], STATES[1]],
};

/// What follows a weight's name in the name of its JSON.
const STATES: [&str; 2] = [".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"];
/// Real ones have under 200 bytes.
const MAX_STATE_BYTES: u64 = 4096;
const HIGH_HALF_FIRST: Packing = Packing::nibbles([1, 0, 3, 2, 5, 4, 7, 6]);

/// Whether only a model that bitsandbytes has quantised has a tensor of this name.
pub(super) fn is_state(name: &str) -> bool {
    name.ends_with(".SCB") || STATES.iter().any(|state| name.ends_with(state))
}

fn decode(parts: &mut Parts<'_>, _: &Json) -> Result<Option<Named>> {
    let name = parts.name;
    let values = if let Some(state) = STATES.iter().find_map(|end| parts.optional(name, end)) {
        decode_4_bits(parts, &read_state(&state)?)?
    } else if let Some(module) = parts.module_of("weight")
        && parts.tensor.dtype() == DType::I8
    {
        decode_8_bits(parts, module)?
    } else {
        return Ok(None);
    };
    Ok(Some((name.to_owned(), values)))
}

fn read_state(state: &Tensor) -> Result<Json> {
    if state.dtype() != DType::U8 || state.byte_len() > MAX_STATE_BYTES {
        let (dtype, shape) = (state.dtype(), state.shape());
        return Err(Error::malformed(format!("its quant_state is {dtype} {shape:?}, not a text")));
    }
    json::parse(&text::decode(state.to_bytes()?)?)
        .map_err(|error| Error::malformed("its quant_state is not JSON").with_source(error))
}

fn decode_4_bits(parts: &mut Parts<'_>, state: &Json) -> Result<Tensor> {
    let name = parts.name;
    let lacks = |key: &str| Error::malformed(format!("its quant_state has no valid `{key}`"));
    let size = |key: &str| positive(&state[key]).ok_or_else(|| lacks(key));
    let extents = state["shape"].as_array().ok_or_else(|| lacks("shape"))?;
    let shape: Vec<_> =
        extents.iter().map(positive).collect::<Option<_>>().ok_or_else(|| lacks("shape"))?;
    let len = shape.iter().fold(1usize, |len, &extent| len.saturating_mul(extent));

    let mut scales = parts.required(name, ".absmax")?;
    if !state["nested_blocksize"].is_null() {
        let offset = state["nested_offset"].as_f64().ok_or_else(|| lacks("nested_offset"))?;
        let table = parts.required(name, ".nested_quant_map")?;
        let codes = Packing::dense(8)?.look_up(&scales, scales.element_count() as usize, &table)?;
        let outer = parts.required(name, ".nested_absmax")?;
        let centred = Scales::new(outer, &[size("nested_blocksize")?]).apply(&codes)?;
        scales = centred.affine(1.0, offset)?;
    } else if !scales.dtype().is_float() {
        return Err(lacks("nested_blocksize"));
    }

    // For FSDP's sake the bytes may claim to be of any dtype.
    let packed = parts.tensor.reshape(&[parts.tensor.element_count() as usize])?;
    let codes = HIGH_HALF_FIRST.look_up(&packed, len, &parts.required(name, ".quant_map")?)?;
    Scales::new(scales, &[size("blocksize")?]).apply(&codes)?.reshape(&shape)
}

/// `SCB` has each row's largest magnitude, which the code 127 stands for.
fn decode_8_bits(parts: &mut Parts<'_>, module: &str) -> Result<Tensor> {
    if let Some(format) = parts.optional(module, "weight_format")
        && (format.element_count() != 1 || format.to_vec::<u8>()? != [0])
    {
        return Err(Error::unsupported("its `weight_format` is a GPU's layout, and not rows")
            .with_help("load and save it again with bitsandbytes 0.43"));
    }
    let scales = parts.required(module, "SCB")?.affine(1.0 / 127.0, 0.0)?;
    Scales::broadcast(&scales, parts.tensor.shape())?.apply(parts.tensor)
}
