//! Weights as 8-bit floats, with a scale for the tensor, for each row, or for each block.
//!
//! Blocks are DeepSeek-V3's layout, which transformers calls fine-grained FP8. Their scale
//! multiplies, although it is called `weight_scale_inv`. GPTQModel's has that name and divides,
//! which its config says.

use serde_json::Value as Json;
use tensorferry_quant::scaled::{Block, Codes, Format, Offset, Quantised, Scale, quantise};
use tensorferry_store::{DType, Error, Result, Tensor};

use super::requantise::cannot;
use super::{Named, Parts, Scheme, mxfp4, positive, require_one_of};
use crate::arithmetic::{Packing, Scales};

pub(super) const SCHEME: Scheme = Scheme {
    methods: &["fp8", "fbgemm_fp8", "mxfp8"],
    check: |settings| require_one_of(settings, SEMANTICS, &["inverse"]),
    decode,
    encode,
    endings: &["_scale_inv", "weight_scale", ".scale_weight", ".qscale_weight"],
};

/// GPTQModel's setting for what its scales mean.
pub(super) const SEMANTICS: &str = "weight_scale_semantics";

/// The blocks that a config may leave unsaid: DeepSeek's, and the microscaling formats'.
const USUAL_BLOCKS: [[usize; 2]; 2] = [[128, 128], [1, 32]];

/// Whether this is an 8-bit float that can hold a weight's codes.
pub(super) fn is_fp8(dtype: DType) -> bool {
    dtype.is_float() && dtype.block_bytes() == 1 && dtype != DType::F8E8M0
}

/// What the scale of the codes `name` may be called.
pub(super) fn scale_names(name: &str) -> Vec<String> {
    let mut names = vec![format!("{name}_scale_inv"), format!("{name}_scale")];
    if let Some(module) = name.strip_suffix("weight") {
        names
            .extend(["scale", "scale_weight", "qscale_weight"].map(|last| [module, last].concat()));
    }
    names
}

fn decode(parts: &mut Parts<'_>, settings: &Json) -> Result<Option<Named>> {
    let (name, codes) = (parts.name, parts.tensor);
    // DeepSeek-V4 keeps its experts as pairs of 4-bit floats, and calls each pair an int8.
    let is_fp4 = matches!(codes.dtype(), DType::I8 | DType::F4);
    if !is_fp8(codes.dtype()) && !is_fp4 {
        return Ok(None);
    }
    let Some(mut scales) = scale_names(name).iter().find_map(|scale| parts.optional(scale, ""))
    else {
        return Ok(None);
    };
    if !settings[SEMANTICS].is_null() {
        scales = reciprocal(&scales)?;
    }
    let values = if is_fp4 {
        scaled(&mxfp4::fp4_values(codes)?, &scales, &[[1, 32]])?
    } else {
        scaled(codes, &scales, stated_block(settings)?.as_slice())?
    };
    Ok(Some((name.to_owned(), values)))
}

fn encode(parts: &mut Parts<'_>, settings: &Json, values: &Tensor) -> Result<Vec<Named>> {
    let (name, dtype) = (parts.name, parts.tensor.dtype());
    let mut all = scale_names(name).into_iter();
    let Some((old, scale_name)) = all.find_map(|name| Some((parts.optional(&name, "")?, name)))
    else {
        return Err(cannot("it has no scale"));
    };
    let mut new = if is_fp8(dtype) {
        quantise_like(values, dtype, &old, stated_block(settings)?.as_slice())?
    } else {
        quantise_like(values, DType::F4, &old, &[[1, 32]])?
    };
    if !settings[SEMANTICS].is_null() {
        new.scales = reciprocal(&new.scales)?;
    }
    Ok(vec![(name.to_owned(), new.codes), (scale_name, new.scales)])
}

fn stated_block(settings: &Json) -> Result<Option<[usize; 2]>> {
    match &settings["weight_block_size"] {
        Json::Null => Ok(None),
        setting => block_size(setting).map(Some),
    }
}

/// `values` as codes of `dtype`, with scales like the `old` ones: the inverse of [`scaled`].
/// 4-bit floats are packed in pairs.
pub(super) fn quantise_like(
    values: &Tensor,
    dtype: DType,
    old: &Tensor,
    stated: &[[usize; 2]],
) -> Result<Quantised> {
    let scales = grid(values.shape(), old, stated)?;
    let mut format = Format {
        codes: codes_of(dtype)?,
        block: Block::Tensor,
        scale: scale_of(old.dtype())?,
        offset: Offset::None,
    };
    let mut new = match *scales.block() {
        _ if old.element_count() == 1 => {
            let columns = values.shape().last().copied().unwrap_or(1).max(1);
            let rows = values.reshape(&[values.element_count() as usize / columns, columns])?;
            quantise(&rows, format, None, None)?
        }
        [rows, columns] | [1, rows, columns] => {
            format.block = Block::Tile([rows, columns]);
            quantise(values, format, None, None)?
        }
        _ => return Err(cannot("its matrices share their scales")),
    };
    if format.codes == Codes::Fp4 {
        new.codes = Packing::dense(4)?.pack(&new.codes, DType::U8)?;
    }
    Ok(new)
}

/// What codes of `dtype` are, if they can be made.
pub(super) fn codes_of(dtype: DType) -> Result<Codes> {
    match dtype {
        DType::F8E4M3 => Ok(Codes::Fp8),
        DType::F4 => Ok(Codes::Fp4),
        DType::I8 => Ok(Codes::I8),
        other => Err(cannot(&format!("codes of {other} are only read"))),
    }
}

/// What scales of `dtype` are, if they can be made.
pub(super) fn scale_of(dtype: DType) -> Result<Scale> {
    match dtype {
        DType::F16 | DType::BF16 | DType::F32 => Ok(Scale::Float(dtype)),
        DType::U8 | DType::F8E8M0 => Ok(Scale::PowerOfTwo),
        DType::F8E4M3 => Ok(Scale::Fp8),
        other => Err(cannot(&format!("scales of {other} are only read"))),
    }
}

/// The rows and columns of a block, from a config.
pub(super) fn block_size(setting: &Json) -> Result<[usize; 2]> {
    match (positive(&setting[0]), positive(&setting[1]), setting.get(2)) {
        (Some(rows), Some(columns), None) => Ok([rows, columns]),
        _ => Err(Error::malformed(format!("the config's block size {setting} is not two sizes"))),
    }
}

/// `codes` times `scales`, which are for the `stated` blocks of its last two axes, or else are
/// broadcast.
///
/// A block's size cannot be worked out from the number of scales, because the last may be short.
pub(super) fn scaled(codes: &Tensor, scales: &Tensor, stated: &[[usize; 2]]) -> Result<Tensor> {
    grid(codes.shape(), scales, stated)?.apply(codes)
}

fn grid(shape: &[usize], scales: &Tensor, stated: &[[usize; 2]]) -> Result<Scales> {
    let scales = as_floats(scales)?;
    let broadcast = Scales::broadcast(&scales, shape)?;
    if broadcast.fit(shape) && (stated.is_empty() || scales.element_count() == 1) {
        return Ok(broadcast);
    }
    let in_blocks = |block| Scales::new(scales.clone(), &matrix_block(shape, block));
    let blocks = if stated.is_empty() { &USUAL_BLOCKS } else { stated };
    let fitting = blocks.iter().find(|&&block| in_blocks(block).fit(shape));
    // If none fits, the first gives the error.
    Ok(in_blocks(*fitting.unwrap_or(&blocks[0])))
}

/// `values` with each column multiplied by its factor, which is what multiplying a layer's input does.
pub(super) fn times_columns(values: &Tensor, factors: &Tensor) -> Result<Tensor> {
    let row = factors.reshape(&[1, factors.element_count() as usize])?;
    Scales::broadcast(&row, values.shape())?.apply(values)
}

/// The factors that do what dividing by `scales` does.
pub(super) fn reciprocal(scales: &Tensor) -> Result<Tensor> {
    scales.cast(DType::F32)?.map_bytes(|bytes| {
        for value in bytes.as_chunks_mut().0 {
            *value = f32::from_le_bytes(*value).recip().to_le_bytes();
        }
    })
}

/// A block of each matrix in a stack of them.
pub(super) fn matrix_block(shape: &[usize], block: [usize; 2]) -> Vec<usize> {
    [&vec![1; shape.len().saturating_sub(2)][..], &block].concat()
}

/// Scales as numbers. Plain bytes are powers of two, which older libraries have no dtype for.
pub(super) fn as_floats(scales: &Tensor) -> Result<Tensor> {
    match scales.dtype() {
        DType::U8 => scales.bitcast(DType::F8E8M0),
        dtype if dtype.is_float() => Ok(scales.clone()),
        other => Err(Error::unsupported(format!("scales of the type {other} are not supported"))),
    }
}
