//! compressed-tensors, which llm-compressor writes and vLLM reads.
//!
//! Codes of 8 bits are `weight` itself, and narrower ones are `weight_packed`: integers in 32-bit
//! words, or 4-bit floats in bytes. Each of the config's *groups* has a width and a block size.
//!
//! A group names its layers by their Python classes, which a file does not record. So a weight
//! takes the group that its tensors fit, and it is an error if that leaves a doubt.

use serde_json::{Value as Json, json};
use tensorferry_quant::Importance;
use tensorferry_quant::scaled::{Block, Codes, Format, Offset, Quantised, Scale, quantise};
use tensorferry_store::{DType, Error, Result, Tensor};

use super::gptq::subtract;
use super::requantise::{cannot, quantise_in_groups};

use super::{Named, Parts, Scheme, fp8, mxfp4, positive, require_one_of};
use crate::arithmetic::{Packing, Scales};

pub(super) const SCHEME: Scheme = Scheme {
    methods: &["compressed-tensors", "compressed_tensors", "sparseml"],
    check,
    decode,
    encode,
    endings: &[
        "weight_packed",
        "weight_scale",
        "weight_shape",
        "weight_zero_point",
        "weight_g_idx",
        "weight_global_scale",
    ],
};

const FORMATS: [&str; 9] = [
    "pack-quantized",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
];

/// The settings of NVFP4, which is the one format that its tensors' names give away.
pub(super) fn nvfp4_settings() -> Json {
    json!({"format": "nvfp4-pack-quantized", "config_groups": {"group_0": group(Format::NVFP4)}})
}

/// A config's group for layers in `format`, without its `targets`. FP8 has its activations
/// quantised too, as they come.
pub fn group(format: Format) -> Json {
    let is_integer = matches!(format.codes, Codes::Integer(_));
    let kind = if is_integer { "int" } else { "float" };
    let numbers =
        json!({"num_bits": format.bits(), "type": kind, "symmetric": true, "dynamic": false});
    let (mut weights, mut inputs) = (numbers.clone(), numbers);
    inputs["dynamic"] = true.into();
    match format.block {
        Block::Group(size) => {
            weights["strategy"] =
                if format == Format::NVFP4 { "tensor_group" } else { "group" }.into();
            weights["group_size"] = size.into();
        }
        Block::Tile(shape) => {
            (weights["strategy"], weights["block_structure"]) = ("block".into(), json!(shape));
            (inputs["strategy"], inputs["group_size"]) = ("group".into(), shape[1].into());
        }
        Block::Row => {
            (weights["strategy"], inputs["strategy"]) = ("channel".into(), "token".into())
        }
        Block::Tensor => {
            (weights["strategy"], inputs["strategy"]) = ("tensor".into(), "token".into())
        }
    }
    let (name, scale_dtype) = match (format.scale, format.codes) {
        (Scale::Fp8, _) => ("nvfp4-pack-quantized", Some("torch.float8_e4m3fn")),
        (Scale::PowerOfTwo, Codes::Fp4) => ("mxfp4-pack-quantized", Some("torch.uint8")),
        (Scale::PowerOfTwo, _) => ("mxfp8-quantized", Some("torch.uint8")),
        (_, Codes::Fp8) => ("float-quantized", None),
        _ => ("pack-quantized", None),
    };
    if let Some(dtype) = scale_dtype {
        weights["scale_dtype"] = dtype.into();
    }
    if name != "float-quantized" {
        inputs = Json::Null;
    }
    json!({"format": name, "weights": weights, "input_activations": inputs})
}

/// The tensors of the layer `module`, whose name ends in its dot, in a `format` with no offsets.
/// NVFP4 needs the [`peak`](tensorferry_quant::scaled::peak) of all the layers that are fused with it.
pub fn pack(
    module: &str,
    values: &Tensor,
    format: Format,
    importance: Option<&Importance>,
    peak: Option<&Tensor>,
) -> Result<Vec<(String, Tensor)>> {
    let (mut global, mut unit) = (None, None);
    if let Some(peak) = peak {
        let divisor = fp8::reciprocal(peak)?.affine(Format::NVFP4_RANGE, 0.0)?;
        (unit, global) = (Some(fp8::reciprocal(&divisor)?), Some(divisor));
    }
    let Quantised { codes, mut scales, .. } = quantise(values, format, importance, unit.as_ref())?;
    if format.scale == Scale::PowerOfTwo {
        scales = scales.bitcast(DType::U8)?;
    }
    let mut tensors = match format.codes {
        Codes::Fp8 | Codes::I8 => vec![("weight", codes)],
        Codes::Fp4 => vec![("weight_packed", Packing::dense(4)?.pack(&codes, DType::U8)?)],
        Codes::Integer(bits) => {
            let shape: Vec<i64> = values.shape().iter().map(|&extent| extent as i64).collect();
            vec![
                ("weight_packed", Packing::dense(bits.into())?.pack(&codes, DType::I32)?),
                ("weight_shape", Tensor::from_vec(shape, &[values.shape().len()])?),
            ]
        }
    };
    tensors.push(("weight_scale", scales));
    tensors.extend(global.map(|global| ("weight_global_scale", global)));
    Ok(tensors.into_iter().map(|(last, tensor)| (format!("{module}{last}"), tensor)).collect())
}

fn check(settings: &Json) -> Result<()> {
    require_one_of(settings, "format", &FORMATS)?;
    require_one_of(&settings["sparsity_config"], "format", &["dense"])?;
    for group in entries(&settings["config_groups"]) {
        require_one_of(group, "format", &FORMATS)?;
        require_one_of(&group["weights"], "type", &["int", "float"])?;
    }
    // A rotation anywhere else is not in the weights, and has to be applied as the model runs.
    for transform in entries(&settings["transform_config"]["config_groups"]) {
        for place in transform["apply"].as_array().into_iter().flatten() {
            require_one_of(place, "location", &["weight_input", "weight_output"])?;
        }
    }
    Ok(())
}

fn entries(object: &Json) -> impl Iterator<Item = &Json> {
    object.as_object().into_iter().flat_map(|object| object.values())
}

fn decode(parts: &mut Parts<'_>, settings: &Json) -> Result<Option<Named>> {
    let Some(module) = parts.module_of("weight_packed").or(parts.module_of("weight")) else {
        return Ok(None);
    };
    if parts.tensor.dtype().is_plain_float() {
        return Ok(None);
    }
    let (_, values) = read(&Stored::take(parts, module)?, module, settings)?;
    Ok(Some((format!("{module}weight"), values)))
}

fn encode(parts: &mut Parts<'_>, settings: &Json, values: &Tensor) -> Result<Vec<Named>> {
    let module = parts.module();
    let old = Stored::take(parts, module)?;
    let (weights, _) = read(&old, module, settings)?;
    let (bits, shape) = (positive(&weights["num_bits"]).unwrap_or(8), values.shape());
    let old_scales = parts.required(module, "weight_scale")?;
    let format = Format {
        codes: match old.codes.dtype() {
            DType::I32 | DType::I8 => Codes::Integer(bits.min(8) as u8),
            DType::U8 => Codes::Fp4,
            other => fp8::codes_of(other)?,
        },
        block: match block(weights, shape)? {
            block if block == shape && weights["symmetric"] != false => Block::Tensor,
            block => Block::Tile(block),
        },
        scale: fp8::scale_of(old_scales.dtype())?,
        offset: if weights["symmetric"] == false { Offset::ZeroPoint } else { Offset::None },
    };
    // Layers that the runtime fuses share the global scale, so it has to stay.
    let global = parts.optional(module, "weight_global_scale");
    let unit = global.as_ref().map(fp8::reciprocal).transpose()?;
    let new = quantise_in_groups(values, format, old.groups.as_ref(), unit.as_ref())?;

    let stored_as = |codes: &Tensor, dtype: DType| match (dtype, bits) {
        (DType::I32 | DType::U8, _) => Packing::dense(bits)?.pack(codes, dtype),
        (DType::I8, 8) => codes.map_bytes(subtract::<128>),
        (DType::I8, 4) => codes.map_bytes(subtract::<8>),
        (DType::F8E4M3, _) => Ok(codes.clone()),
        _ => Err(cannot(&format!("codes of {bits} bits in {dtype} are only read"))),
    };
    let mut tensors = vec![
        (parts.name.to_owned(), stored_as(&new.codes, old.codes.dtype())?),
        (format!("{module}weight_scale"), new.scales),
    ];
    if let (Some(zeros), Some(old)) = (new.offsets, old.zeros) {
        let zeros = turned(&stored_as(&turned(&zeros)?, old.dtype())?)?;
        tensors.push((format!("{module}weight_zero_point"), zeros));
    }
    Ok(tensors)
}

/// The `weights` settings of the group that a weight is in, and its values.
fn read<'a>(stored: &Stored, module: &str, settings: &'a Json) -> Result<(&'a Json, Tensor)> {
    let groups = || entries(&settings["config_groups"]).filter(|g| g["weights"].is_object());
    let names_it = |group: &&Json| {
        let mut targets = group["targets"].as_array().into_iter().flatten();
        targets.any(|target| target.as_str() == module.strip_suffix('.'))
    };
    let candidates: Vec<_> = match groups().find(names_it) {
        Some(group) => vec![group],
        None => groups().collect(),
    };
    let mut error = Error::malformed("no group of the config quantises weights");
    let mut found: Option<(Reading, _, _)> = None;
    for group in candidates {
        match (stored.read_as(&group["weights"]), &found) {
            (Err(misfit), _) => error = misfit,
            (Ok((reading, _)), Some((other, ..))) if reading != *other => {
                return Err(Error::unsupported("it fits two of the config's groups, which differ"));
            }
            (Ok((reading, values)), _) => found = Some((reading, &group["weights"], values)),
        }
    }
    let (_, weights, values) = found.ok_or(error)?;
    Ok((weights, values))
}

/// The tensors of one weight.
struct Stored {
    codes: Tensor,
    /// The length of a row, if the codes are in words.
    columns: Option<usize>,
    scales: Tensor,
    zeros: Option<Tensor>,
    groups: Option<Tensor>,
}

/// The width and the block that a weight is read with.
type Reading = (usize, Vec<usize>);

impl Stored {
    fn take(parts: &mut Parts<'_>, module: &str) -> Result<Self> {
        let codes = parts.tensor.clone();
        let mut scales = fp8::as_floats(&parts.required(module, "weight_scale")?)?;
        if codes.dtype() == DType::U8 && fp8::is_fp8(scales.dtype()) {
            // NVFP4's second scale divides.
            let global = fp8::reciprocal(&parts.required(module, "weight_global_scale")?)?;
            scales = Scales::broadcast(&global, scales.shape())?.apply(&scales)?;
        }
        let mut columns = None;
        if codes.dtype() == DType::I32 {
            columns = Some(row_length(&parts.required(module, "weight_shape")?, &codes)?);
        } else {
            parts.optional(module, "weight_shape");
        }
        let zeros = parts.optional(module, "weight_zero_point");
        Ok(Self { codes, columns, scales, zeros, groups: parts.optional(module, "weight_g_idx") })
    }

    /// The weight by the `weights` settings of one group, if it fits them.
    fn read_as(&self, settings: &Json) -> Result<(Reading, Tensor)> {
        let (bits, dtype) = (positive(&settings["num_bits"]).unwrap_or(8), self.codes.dtype());
        let is_float = settings["type"] == "float";
        let codes = match (self.columns, dtype, is_float) {
            (Some(columns), _, false) => signed(&self.codes, bits, columns)?,
            (None, DType::I8, false) => self.codes.clone(),
            (None, DType::U8, true) if bits == 4 => mxfp4::fp4_values(&self.codes)?,
            (None, _, true) if fp8::is_fp8(dtype) => self.codes.clone(),
            _ => return Err(Error::malformed(format!("no group of the config has {dtype} codes"))),
        };
        if settings["symmetric"] == false && self.zeros.is_none() {
            return Err(Error::not_found("it is asymmetric, but has no `weight_zero_point`"));
        }
        if settings["actorder"] == "group" && self.groups.is_none() {
            return Err(Error::not_found(
                "its columns are reordered, but it has no `weight_g_idx`",
            ));
        }

        let shape = codes.shape();
        let block = fp8::matrix_block(shape, block(settings, shape)?);
        let as_grid = |tensor: &Tensor| match tensor.element_count() {
            1 => tensor.reshape(&vec![1; shape.len()]),
            _ => Ok(tensor.clone()),
        };
        let zeros = match &self.zeros {
            Some(zeros) if zeros.dtype() == DType::I32 => Some(unpack_zeros(zeros, bits, shape)?),
            Some(zeros) => Some(as_grid(zeros)?),
            None => None,
        };
        let scales = Scales::new(as_grid(&self.scales)?, &block);
        let values = scales.with_zeros(zeros).with_groups(self.groups.clone()).apply(&codes)?;
        let width = if self.columns.is_some() { bits } else { 8 };
        Ok(((width, block), values))
    }
}

/// The rows and columns that share a scale, by the group's strategy, and at most those of `shape`.
fn block(settings: &Json, shape: &[usize]) -> Result<[usize; 2]> {
    let &[.., rows, columns] = shape else {
        return Err(Error::malformed(format!("a matrix was expected, not {shape:?}")));
    };
    require_one_of(settings, "strategy", &["tensor", "channel", "group", "tensor_group", "block"])?;
    let block = match (settings["strategy"].as_str(), positive(&settings["group_size"])) {
        (Some("block"), _) => fp8::block_size(&settings["block_structure"])?,
        (Some("channel"), _) => [1, columns],
        (Some("tensor"), _) => [rows, columns],
        (_, Some(group_size)) => [1, group_size],
        (_, None) if settings["group_size"] == -1 => [1, columns],
        (_, None) => [rows, columns],
    };
    Ok([block[0].min(rows), block[1].min(columns)])
}

/// The last extent in `weight_shape`. A row's last word need not be full.
fn row_length(shape: &Tensor, codes: &Tensor) -> Result<usize> {
    if shape.dtype().is_integer()
        && shape.shape() == [codes.shape().len()]
        && let Some(&columns) = shape.cast(DType::F64)?.to_vec::<f64>()?.last()
    {
        return Ok(columns as usize);
    }
    Err(Error::malformed("its `weight_shape` is not a shape for it"))
}

/// Packed integers are stored with half their range added, and not in two's complement.
fn signed(packed: &Tensor, bits: usize, len: usize) -> Result<Tensor> {
    let packing = Packing::dense(bits)?;
    packing.integers(packed, len, -(1 << (bits - 1)))
}

/// Zero points are packed down the rows, of which they have as many as the weight of `shape`.
fn unpack_zeros(packed: &Tensor, bits: usize, shape: &[usize]) -> Result<Tensor> {
    turned(&signed(&turned(packed)?, bits, shape[shape.len() - 2])?)
}

/// A matrix, or each of a stack, transposed.
fn turned(tensor: &Tensor) -> Result<Tensor> {
    let mut axes: Vec<_> = (0..tensor.shape().len()).collect();
    if let [.., rows, columns] = &mut axes[..] {
        std::mem::swap(rows, columns);
    }
    tensor.permute(&axes)
}
