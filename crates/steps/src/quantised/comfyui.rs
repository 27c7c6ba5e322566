//! ComfyUI's quantised layers.
//!
//! A *marker* is some JSON that names a layer's format. It is the bytes of the tensor `comfy_quant`,
//! or an entry in the header, which wins. The codes are `weight`, and every scale multiplies.
//!
//! | Format | `weight_scale` | |
//! |---|---|---|
//! | `float8_e4m3fn`, `float8_e5m2` | One | Older files call it `scale_weight`, and have no markers |
//! | `int8_tensorwise` | One, or one for each row | With `convrot`, the rows are rotated |
//! | `convrot_w4a4` | One for each row | Signed, with the low nibble first. The rows are rotated |
//! | `mxfp8` | One for 32 codes, swizzled | |
//! | `nvfp4` | One for 16 codes, swizzled | Times `weight_scale_2`. The high nibble is first |

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};
use tensorferry_quant::Importance;
use tensorferry_quant::scaled::{Block, Codes, Format, Offset, Scale, peak, quantise};
use tensorferry_store::text::list;
use tensorferry_store::{DType, Error, Notice, Result, Tensor, TensorMap, TensorStore};

use super::{Named, Parts, Scheme, fp8, mxfp4, positive, require_one_of};
use crate::arithmetic::{Packing, Scales, matrix_shape, rotate, swizzle, unswizzle};

pub(super) const SCHEME: Scheme = Scheme {
    methods: &["comfyui"],
    check: |_| Ok(()),
    decode,
    encode,
    endings: &["weight_scale", "weight_scale_2", ".scale_weight", "pre_quant_scale"],
};

/// The header's key for the markers.
pub(super) const HEADER: &str = "_quantization_metadata";
/// The last part of a marker's name.
pub(super) const MARKER: &str = "comfy_quant";
/// The last part of the name of an older file's only marker.
pub(super) const OLD_MARKER: &str = "scaled_fp8";
/// What a denoiser's tensors may begin with, the usual one first. The header's names may lack it.
pub const PREFIXES: [&str; 5] =
    ["model.diffusion_model.", "model.model.", "diffusion_model.", "net.", "model."];
/// A marker is a few dozen bytes.
const LONGEST_MARKER: u64 = 1 << 16;
const FORMATS: [&str; 6] =
    ["float8_e4m3fn", "float8_e5m2", INT8_FORMAT, INT4_FORMAT, "mxfp8", "nvfp4"];
const INT8_FORMAT: &str = "int8_tensorwise";
const INT4_FORMAT: &str = "convrot_w4a4";
/// A marker's fields that are read here, and then those that say nothing new about the weight.
const FIELDS: [&str; 11] = [
    "format",
    "params",
    "convrot",
    "convrot_groupsize",
    "orig_shape",
    "full_precision_matrix_mult",
    "linear_dtype",
    "num_experts",
    "orig_dtype",
    "group_size",
    "per_row",
];

/// FP8 with one scale.
pub const FP8: Format = Format::fp8(Block::Tensor, DType::F32);
/// int8 with a scale for each row.
pub const INT8: Format = Format {
    codes: Codes::I8,
    block: Block::Row,
    scale: Scale::Float(DType::F32),
    offset: Offset::None,
};
/// The columns that ConvRot rotates together, unless a marker says otherwise.
pub const ROTATED_GROUP: usize = 256;

/// The tensors of the layer `module`, whose name ends in its dot, and its marker. `format` is
/// [`FP8`], [`INT8`], NVFP4 or MXFP8, and `rotated` is the size of ConvRot's groups.
pub fn pack(
    module: &str,
    values: &Tensor,
    format: Format,
    rotated: Option<usize>,
    importance: Option<&Importance>,
) -> Result<Vec<(String, Tensor)>> {
    let name = match format {
        Format::NVFP4 => "nvfp4",
        Format::MXFP8 => "mxfp8",
        Format { codes: Codes::I8, .. } => INT8_FORMAT,
        _ => "float8_e4m3fn",
    };
    let marker = match rotated {
        Some(group) => json!({"format": name, "convrot": true, "convrot_groupsize": group}),
        // Without a measured `input_scale`, ComfyUI would clip the activations at 448.
        None if format == FP8 => json!({"format": name, "full_precision_matrix_mult": true}),
        None => json!({"format": name}),
    };
    let marker = marker.to_string().into_bytes();
    let mut tensors = codes_and_scales(module, values, format, rotated, importance)?;
    let len = marker.len();
    tensors.push((format!("{module}{MARKER}"), Tensor::from_vec(marker, &[len])?));
    Ok(tensors)
}

fn codes_and_scales(
    module: &str,
    values: &Tensor,
    format: Format,
    rotated: Option<usize>,
    importance: Option<&Importance>,
) -> Result<Vec<Named>> {
    let mut tensors = Vec::new();
    let mut unit = None;
    if format == Format::NVFP4 {
        let peak = peak(std::slice::from_ref(values))?;
        let global = unit.insert(peak.affine(1.0 / Format::NVFP4_RANGE, 0.0)?);
        tensors.push((format!("{module}weight_scale_2"), global.reshape(&[])?));
    }
    let quantised = match rotated {
        Some(group) => quantise(&rotate(values, group)?, format, None, None)?,
        None => quantise(values, format, importance, unit.as_ref())?,
    };
    let codes = match format.codes {
        Codes::Fp4 => {
            Packing::dense(4)?.pack(&quantised.codes, DType::U8)?.map_bytes(swap_nibbles)?
        }
        _ => quantised.codes,
    };
    let scales = match (format.block, format.scale) {
        (Block::Tensor, _) => quantised.scales.reshape(&[])?,
        (_, Scale::Float(_)) => quantised.scales,
        (_, Scale::Fp8) => swizzle(&quantised.scales)?,
        // Most builds of PyTorch cannot load E8M0, and ComfyUI views the bytes as that.
        (_, Scale::PowerOfTwo) => swizzle(&quantised.scales)?.bitcast(DType::U8)?,
    };
    tensors.insert(0, (format!("{module}weight_scale"), scales));
    tensors.insert(0, (format!("{module}weight"), codes));
    Ok(tensors)
}

/// The markers by their layers' names, under `layers`, if the tensors are ComfyUI's.
pub(super) fn settings(tensors: &TensorMap) -> Result<Option<Json>> {
    let (mut layers, mut is_marked) = (serde_json::Map::new(), false);
    for (name, tensor) in tensors {
        let (layer, last) = name.rsplit_once('.').unwrap_or(("", name));
        is_marked |= last == MARKER || last == OLD_MARKER;
        if last == MARKER {
            layers.insert(layer.to_owned(), read_marker(tensor).map_err(|e| e.in_tensor(name))?);
        }
    }
    if let Some(header) = tensors.metadata().get(HEADER) {
        let header = parse(header.to_string().as_bytes())?;
        let Some(listed) = header["layers"].as_object() else {
            return Err(damaged("has no `layers`"));
        };
        for (layer, marker) in listed {
            let fits = |prefix: &&str| tensors.get(&format!("{prefix}{layer}.weight")).is_some();
            let prefix = [""].into_iter().chain(PREFIXES).find(fits).unwrap_or_default();
            layers.insert(format!("{prefix}{layer}"), marker.clone());
        }
    } else if !is_marked {
        return Ok(None);
    }

    let mut formats = BTreeSet::new();
    for marker in layers.values() {
        let rotation = if *setting(marker, "convrot") == true { " with convrot" } else { "" };
        formats.insert(format!("{}{rotation}", marker["format"].as_str().unwrap_or("unnamed")));
    }
    let formats =
        if formats.is_empty() { vec![OLD_MARKER.to_owned()] } else { Vec::from_iter(formats) };
    Ok(Some(json!({"format": formats.join(", "), "layers": layers})))
}

fn read_marker(tensor: &Tensor) -> Result<Json> {
    if tensor.byte_len() > LONGEST_MARKER {
        return Err(Error::malformed(format!("it is {} bytes, and no marker", tensor.byte_len())));
    }
    parse(&tensor.to_bytes()?)
}

fn parse(text: &[u8]) -> Result<Json> {
    serde_json::from_slice(text).map_err(|error| damaged(&format!("is not JSON: {error}")))
}

fn damaged(how: &str) -> Error {
    Error::malformed(format!("ComfyUI's record of its quantisation {how}"))
        .with_help("the file is damaged; download or quantise it again")
}

/// The flaw of markers with a field that is not known. It may change what the codes mean, as
/// `convrot` did when it was new.
pub(super) fn unknown_fields(settings: &Json) -> Option<Notice> {
    let mut unknown = BTreeSet::new();
    for marker in settings["layers"].as_object()?.values() {
        for table in [marker, &marker["params"]].into_iter().filter_map(Json::as_object) {
            unknown.extend(table.keys().filter(|key| !FIELDS.contains(&key.as_str())));
        }
    }
    if unknown.is_empty() {
        return None;
    }
    let message = format!(
        "its quantised layers have settings that are not known, and may change their weights: {}",
        list(unknown)
    );
    Some(Notice::inexact(message).with_code("unknown-settings"))
}

/// A marker's field, which may be one level down.
fn setting<'a>(marker: &'a Json, key: &str) -> &'a Json {
    marker.get(key).unwrap_or(&marker["params"][key])
}

/// The size of ConvRot's groups, if the layer is rotated.
fn rotated(marker: &Json) -> Result<Option<usize>> {
    let unsupported = |key: &str| {
        let (value, format) = (setting(marker, key), &marker["format"]);
        Error::unsupported(format!("`{key}` = {value} is not supported for {format}"))
            .with_help("dequantise it with the tool that made it")
    };
    match (marker["format"].as_str(), setting(marker, "convrot")) {
        (Some(INT4_FORMAT), _) | (Some(INT8_FORMAT), Json::Bool(true)) => {}
        (_, Json::Null | Json::Bool(false)) => return Ok(None),
        _ => return Err(unsupported("convrot")),
    }
    match setting(marker, "convrot_groupsize") {
        Json::Null => Ok(Some(ROTATED_GROUP)),
        size => positive(size).map(Some).ok_or_else(|| unsupported("convrot_groupsize")),
    }
}

fn decode(parts: &mut Parts<'_>, settings: &Json) -> Result<Option<Named>> {
    let (module, codes) = (parts.module(), parts.tensor);
    let marker = &settings["layers"][module.trim_end_matches('.')];
    if parts.module_of("weight").is_none() || marker.is_null() {
        return decode_unmarked(parts);
    }
    // Tools that cast a file to floats leave its markers behind.
    if codes.dtype().is_plain_float() {
        return Ok(None);
    }
    let Some(format) = marker["format"].as_str() else {
        return Err(Error::unsupported("its marker names no `format`, so ComfyUI cannot load it")
            .with_help("dequantise it with the tool that made it"));
    };
    require_one_of(marker, "format", &FORMATS)?;
    let scales = parts.required(module, "weight_scale")?;
    let mut values = match (format, codes.dtype()) {
        ("nvfp4", DType::U8) => {
            let codes = mxfp4::fp4_values(&codes.map_bytes(swap_nibbles)?)?;
            let scales = block_scales(&scales, &codes, Format::NVFP4)?;
            let global = parts.required(module, "weight_scale_2")?;
            let scales = Scales::broadcast(&global, scales.shape())?.apply(&scales)?;
            let values = Scales::new(scales, &[1, 16]).apply(&codes)?;
            unpadded(&values, marker, parts)?
        }
        ("mxfp8", DType::F8E4M3) => {
            let scales = block_scales(&scales, codes, Format::MXFP8)?;
            unpadded(&Scales::new(scales, &[1, 32]).apply(codes)?, marker, parts)?
        }
        (INT4_FORMAT, DType::I8) => {
            let codes = signed_nibbles(codes)?;
            Scales::broadcast(&scales, codes.shape())?.apply(&codes)?
        }
        ("float8_e4m3fn", DType::F8E4M3)
        | ("float8_e5m2", DType::F8E5M2)
        | (INT8_FORMAT, DType::I8) => Scales::broadcast(&scales, codes.shape())?.apply(codes)?,
        (_, dtype) => {
            return Err(Error::malformed(format!("it is {dtype}, and marked as {format}")));
        }
    };
    if let Some(group) = rotated(marker)? {
        values = rotate(&values, group)?;
    }
    if let Some(smoothing) = parts.optional(module, "pre_quant_scale") {
        values = fp8::times_columns(&values, &smoothing)?;
    }
    Ok(Some((parts.name.to_owned(), values)))
}

fn signed_nibbles(packed: &Tensor) -> Result<Tensor> {
    let [_, bytes] = matrix_shape(packed)?;
    let values: Vec<f32> = (0..8i8).chain(-8..0).map(f32::from).collect();
    let table = Tensor::from_vec(values, &[16])?;
    Packing::dense(4)?.look_up(&packed.bitcast(DType::U8)?, bytes.saturating_mul(2), &table)
}

/// A matrix without the zeros that fill its last blocks. ComfyUI has the true shape from its own
/// model, and a file shows it only in some markers, and in the length of a bias.
fn unpadded(values: &Tensor, marker: &Json, parts: &Parts<'_>) -> Result<Tensor> {
    /// No format fills up to a multiple of more than this.
    const BLOCK: usize = 32;
    let stated = setting(marker, "orig_shape");
    let bias = parts.beside("bias").and_then(|bias| bias.shape().first().copied());
    let mut values = values.clone();
    for (axis, extent) in
        [positive(&stated[0]).or(bias), positive(&stated[1])].into_iter().enumerate()
    {
        let stored = values.shape()[axis];
        if let Some(extent) = extent.filter(|&it| it < stored && stored - it < BLOCK) {
            values = values.slice(axis, 0..extent)?;
        }
    }
    Ok(values)
}

/// The older form, where a tensor in FP8 that has no scale is its values.
fn decode_unmarked(parts: &mut Parts<'_>) -> Result<Option<Named>> {
    let (name, codes) = (parts.name, parts.tensor);
    let last = &name[parts.module().len()..];
    let is_scale = last.ends_with("_scale") || ["scale_weight", "scale_input"].contains(&last);
    if is_scale || last == OLD_MARKER || !codes.dtype().is_float() {
        return Ok(None);
    }
    // ComfyUI applies this scale to a weight of any float, and some files have one in every layer.
    let values = match old_scale(parts) {
        Some(scale) => Scales::broadcast(&scale, codes.shape())?.apply(codes)?,
        None if fp8::is_fp8(codes.dtype()) => codes.cast(DType::F32)?,
        None => return Ok(None),
    };
    Ok(Some((name.to_owned(), values)))
}

fn old_scale(parts: &mut Parts<'_>) -> Option<Tensor> {
    parts.optional(parts.module_of("weight")?, "scale_weight")
}

fn block_scales(stored: &Tensor, codes: &Tensor, format: Format) -> Result<Tensor> {
    let [rows, columns] = matrix_shape(codes)?;
    let [_, width] = format.block_in([rows, columns]);
    unswizzle(stored, [rows, columns.div_ceil(width)])?.bitcast(format.scale_dtype())
}

fn encode(parts: &mut Parts<'_>, settings: &Json, values: &Tensor) -> Result<Vec<Named>> {
    let (name, module) = (parts.name, parts.module());
    let marker = &settings["layers"][module.trim_end_matches('.')];
    if parts.module_of("weight").is_none() || marker.is_null() {
        let Some(old) = old_scale(parts) else {
            return Ok(vec![(name.to_owned(), values.cast(parts.tensor.dtype())?)]);
        };
        if parts.tensor.dtype().is_plain_float() {
            let unscaled = Scales::broadcast(&fp8::reciprocal(&old)?, values.shape())?;
            return Ok(vec![(name.to_owned(), unscaled.apply(values)?)]);
        }
        let new = fp8::quantise_like(values, parts.tensor.dtype(), &old, &[])?;
        return Ok(vec![
            (name.to_owned(), new.codes),
            (format!("{module}scale_weight"), new.scales),
        ]);
    }
    let mut values = values.clone();
    if let Some(smoothing) = parts.optional(module, "pre_quant_scale") {
        values = fp8::times_columns(&values, &fp8::reciprocal(&smoothing)?)?;
    }
    let has_one_scale = parts.required(module, "weight_scale")?.element_count() == 1;
    let format = match marker["format"].as_str() {
        Some("nvfp4") => Format::NVFP4,
        Some("mxfp8") => Format::MXFP8,
        Some(INT4_FORMAT) => {
            let error = Error::unsupported(format!("{INT4_FORMAT} is read, and not written"));
            return Err(error.with_help("choose another `options.dtype`"));
        }
        _ => Format {
            codes: fp8::codes_of(parts.tensor.dtype())?,
            block: if has_one_scale { Block::Tensor } else { Block::Row },
            ..FP8
        },
    };
    codes_and_scales(module, &values, format, rotated(marker)?, None)
}

fn swap_nibbles(bytes: &mut [u8]) {
    for byte in bytes {
        *byte = byte.rotate_left(4);
    }
}
