//! MLX's quantised layers, as mlx-lm saves them.
//!
//! | Tensor | |
//! |---|---|
//! | `weight` | The codes, as one stream of bits in each row, in `u32` |
//! | `scales` | One for each group of a row: a float, or else a byte |
//! | `biases` | In the mode `affine`, what each group adds. `bias` is the layer's own |
//! | `global_scale` | In the mode `nvfp4`, optionally each expert's largest magnitude |
//!
//! The config's `quantization` has the usual mode, width and group size, and an entry for each
//! layer that differs. mlx-lm does not need those entries, so some folders lack them.

use serde_json::{Value as Json, json};
use tensorferry_quant::Importance;
use tensorferry_quant::scaled::{Block, Codes, Format, Offset, Quantised, Scale, quantise};
use tensorferry_store::{DType, Error, Result, Tensor};

use super::{Named, Parts, Scheme, fp8, mxfp4, positive, require_one_of};
use crate::arithmetic::{Packing, Scales};

pub(super) const SCHEME: Scheme = Scheme {
    methods: &["mlx"],
    check: |_| Ok(()),
    decode,
    encode,
    endings: &[".scales", ".biases", "global_scale"],
};

/// The modes that have one width and one group size.
const MODES: [(&str, Format); 3] =
    [("mxfp4", Format::MXFP4), ("nvfp4", Format::NVFP4), ("mxfp8", Format::MXFP8)];

/// The sizes of a group in the mode `affine`.
pub const GROUP_SIZES: [usize; 3] = [32, 64, 128];
const WIDTHS: [u8; 6] = [2, 3, 4, 5, 6, 8];

/// The largest FP4 code times the largest FP8 scale, which stands for a `global_scale`.
const NVFP4_PEAK: f32 = 6.0 * 448.0;

/// The mode `affine`, with scales and biases of `dtype`.
pub fn affine(bits: u8, group_size: usize, dtype: DType) -> Format {
    Format {
        codes: Codes::Integer(bits),
        block: Block::Group(group_size),
        scale: Scale::Float(dtype),
        offset: Offset::Bias,
    }
}

/// What a config says of a layer in `format`.
pub fn settings(format: Format) -> Json {
    let mode = MODES.iter().find(|(_, known)| *known == format).map_or("affine", |(mode, _)| mode);
    json!({"group_size": group_size(format), "bits": format.bits(), "mode": mode})
}

/// The tensors of the layer `module`, whose name ends in its dot.
pub fn pack(
    module: &str,
    values: &Tensor,
    format: Format,
    importance: Option<&Importance>,
) -> Result<Vec<(String, Tensor)>> {
    let Quantised { codes, mut scales, offsets } = quantise(values, format, importance, None)?;
    if offsets.is_none() {
        scales = scales.bitcast(DType::U8)?;
    }
    let words = Packing::dense(format.bits())?.pack(&codes, DType::U32)?;
    let mut tensors = vec![(format!("{module}weight"), words), (format!("{module}scales"), scales)];
    tensors.extend(offsets.map(|biases| (format!("{module}biases"), biases)));
    Ok(tensors)
}

fn decode(parts: &mut Parts<'_>, settings: &Json) -> Result<Option<Named>> {
    let (Some(module), DType::U32) = (parts.module_of("weight"), parts.tensor.dtype()) else {
        return Ok(None);
    };
    let (words, scales) = (parts.tensor, parts.required(module, "scales")?);
    let format = format_of(module, words, &scales, settings)?;
    let block = fp8::matrix_block(words.shape(), [1, group_size(format)]);
    let values = match format.codes {
        Codes::Fp4 | Codes::Fp8 => {
            let codes = match format.codes {
                Codes::Fp4 => mxfp4::fp4_values(words)?,
                _ => words.bitcast(DType::F8E4M3)?,
            };
            let mut scales = scales.bitcast(format.scale_dtype())?;
            if format == Format::NVFP4
                && let Some(peaks) = parts.optional(module, "global_scale")
            {
                let factors = peaks.affine(1.0 / f64::from(NVFP4_PEAK), 0.0)?;
                scales = Scales::broadcast(&factors, scales.shape())?.apply(&scales)?;
            }
            Scales::new(scales, &block).apply(&codes)?
        }
        Codes::Integer(_) | Codes::I8 => {
            let columns = words.shape().last().unwrap_or(&0).saturating_mul(32) / format.bits();
            let codes = Packing::dense(format.bits())?.integers(words, columns, 0)?;
            let biases = parts.required(module, "biases")?;
            Scales::new(scales, &block).with_biases(biases).apply(&codes)?
        }
    };
    Ok(Some((parts.name.to_owned(), values)))
}

fn encode(parts: &mut Parts<'_>, settings: &Json, values: &Tensor) -> Result<Vec<Named>> {
    let module = parts.module();
    let format = format_of(module, parts.tensor, &parts.required(module, "scales")?, settings)?;
    let mut tensors = pack(module, values, format, None)?;
    if let Some(peaks) = parts.optional(module, "global_scale") {
        tensors.push((format!("{module}global_scale"), Tensor::full(NVFP4_PEAK, peaks.shape())?));
    }
    Ok(tensors)
}

/// A layer's entry may be just `true`. One with no mode is affine, whatever the model's mode is.
fn format_of(module: &str, words: &Tensor, scales: &Tensor, settings: &Json) -> Result<Format> {
    let own = &settings[module.trim_end_matches('.')];
    if own.is_null()
        && let Some(format) = inferred(words, scales, settings)
    {
        return Ok(format);
    }
    let layer = if own.is_object() { own } else { settings };
    require_one_of(layer, "mode", &["affine", "mxfp4", "nvfp4", "mxfp8"])?;
    let fixed = MODES.iter().find(|(mode, _)| layer["mode"] == *mode);
    let dtype = scales.dtype();
    if dtype.is_plain_float() == fixed.is_some() || (fixed.is_some() && dtype.block_bytes() != 1) {
        return Err(Error::malformed(format!("its scales are {dtype}, unlike those of its mode")));
    }
    if let Some(&(_, format)) = fixed {
        return Ok(format);
    }
    require_one_of(layer, "bits", &["1", "2", "3", "4", "5", "6", "8"])?;
    let bits = positive(&layer["bits"]).unwrap_or(4);
    Ok(affine(bits as u8, positive(&layer["group_size"]).unwrap_or(64), dtype))
}

/// The format of a layer that has no entry, from the bits that its codes have for each scale.
///
/// That settles the modes with a byte for a scale. For `affine`, mlx-lm also knows how many columns
/// the layer has. Here it is taken to have the model's group size or else its width, and where that
/// is wrong, the weight has a shape that the recipe refuses.
fn inferred(words: &Tensor, scales: &Tensor, settings: &Json) -> Option<Format> {
    let (bits, groups) = (words.shape().last()?.checked_mul(32)?, *scales.shape().last()?);
    let fits =
        |format: &Format| Some(bits) == groups.checked_mul(group_size(*format) * format.bits());
    if scales.dtype() == DType::U8 {
        return MODES.map(|(_, format)| format).into_iter().find(fits);
    }
    let mut formats = Vec::new();
    for group_size in GROUP_SIZES.into_iter().filter(|_| scales.dtype().is_plain_float()) {
        formats.extend(WIDTHS.map(|bits| affine(bits, group_size, scales.dtype())));
    }
    formats.into_iter().filter(fits).min_by_key(|format| {
        (settings["group_size"] != group_size(*format), settings["bits"] != format.bits())
    })
}

fn group_size(format: Format) -> usize {
    format.block_in([1, usize::MAX])[1]
}
