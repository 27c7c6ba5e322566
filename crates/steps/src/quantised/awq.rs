//! AWQ, as AutoAWQ saves it: 4-bit codes, with a scale and a zero point for each group of inputs.
//!
//! The usual layout, `gemm`, has a row for each input and shuffles the eight codes of a word.
//! `gemv` has a row for each output, and pads its rows of scales and zero points.

use serde_json::Value as Json;
use tensorferry_quant::scaled::{Block, Codes, Format, Offset, quantise};
use tensorferry_store::{DType, Error, Result, Tensor};

use super::gptq::word_shape;
use super::requantise::cannot;
use super::{Named, Parts, Scheme, fp8, positive, require_one_of};
use crate::arithmetic::{Packing, Scales, transposed};

pub(super) const SCHEME: Scheme = Scheme {
    methods: &["awq"],
    check,
    decode,
    encode,
    endings: &[".qweight", ".qzeros", ".scales"],
};

/// A word holds the codes 0, 2, 4, 6, 1, 3, 5 and 7, from its lowest bits up.
const SHUFFLED: Packing = Packing::nibbles([0, 4, 1, 5, 2, 6, 3, 7]);

/// The names that the layout's setting has had.
const LAYOUT_KEYS: [&str; 3] = ["version", "format", "checkpoint_format"];

fn check(settings: &Json) -> Result<()> {
    for key in LAYOUT_KEYS {
        require_one_of(settings, key, &["gemm", "gemv"])?;
    }
    require_one_of(settings, "bits", &["4"])?;
    require_one_of(settings, "w_bit", &["4"])?;
    require_one_of(settings, "zero_point", &["true"])
}

fn decode(parts: &mut Parts<'_>, settings: &Json) -> Result<Option<Named>> {
    let Some(module) = parts.module_of("qweight") else { return Ok(None) };
    let (scales, zeros) = (parts.required(module, "scales")?, parts.required(module, "qzeros")?);
    let [rows, words] = word_shape(parts.tensor)?;
    let (columns, zero_columns) =
        (words.saturating_mul(8), word_shape(&zeros)?[1].saturating_mul(8));
    let values = if is_gemv(settings) {
        let (packing, group_size) = (Packing::dense(4)?, group_size(settings, columns)?);
        let used = 0..columns.div_ceil(group_size);
        let zeros = packing.integers(&zeros, zero_columns, 0)?.slice(1, used.clone())?;
        Scales::new(scales.slice(1, used)?, &[1, group_size])
            .with_zeros(Some(zeros))
            .apply(&packing.integers(parts.tensor, columns, 0)?)?
    } else {
        let by_input = Scales::new(scales, &[group_size(settings, rows)?, 1])
            .with_zeros(Some(SHUFFLED.integers(&zeros, zero_columns, 0)?))
            .apply(&SHUFFLED.integers(parts.tensor, columns, 0)?)?;
        transposed(&by_input)?
    };
    Ok(Some((format!("{module}weight"), values)))
}

fn encode(parts: &mut Parts<'_>, settings: &Json, values: &Tensor) -> Result<Vec<Named>> {
    if is_gemv(settings) {
        return Err(cannot("AWQ's gemv layout is only read"));
    }
    let module = parts.module();
    let format = Format {
        codes: Codes::Integer(4),
        block: Block::Group(group_size(settings, values.shape()[1])?),
        scale: fp8::scale_of(parts.required(module, "scales")?.dtype())?,
        offset: Offset::ZeroPoint,
    };
    let new = quantise(values, format, None, None)?;
    let mut tensors = vec![
        (parts.name.to_owned(), SHUFFLED.pack(&transposed(&new.codes)?, DType::I32)?),
        (format!("{module}scales"), transposed(&new.scales)?),
    ];
    if let Some(zeros) = new.offsets {
        tensors.push((format!("{module}qzeros"), SHUFFLED.pack(&transposed(&zeros)?, DType::I32)?));
    }
    Ok(tensors)
}

fn is_gemv(settings: &Json) -> bool {
    let mut layouts = LAYOUT_KEYS.iter().filter_map(|key| settings[key].as_str());
    layouts.any(|name| name.eq_ignore_ascii_case("gemv"))
}

fn group_size(settings: &Json, inputs: usize) -> Result<usize> {
    let setting = settings.get("group_size").unwrap_or(&settings["q_group_size"]);
    match positive(setting) {
        Some(size) => Ok(size),
        None if *setting == -1 => Ok(inputs.max(1)),
        None => Err(Error::malformed("the quantisation settings have no `group_size`")),
    }
}
