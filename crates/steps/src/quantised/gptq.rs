//! GPTQ, as AutoGPTQ and GPTQModel save it.
//!
//! | Tensor | Shape | |
//! |---|---|---|
//! | `qweight` | `[inputs * bits / 32, outputs]` | The codes, packed down the columns |
//! | `qzeros` | `[groups, outputs * bits / 32]` | The zero points, packed along the rows |
//! | `scales` | `[groups, outputs]` | |
//! | `g_idx` | `[inputs]` | Each input's group. The oldest files lack it |

use serde_json::Value as Json;
use tensorferry_quant::scaled::{Block, Codes, Format, Offset};
use tensorferry_store::{DType, Error, Result, Tensor};

use super::requantise::quantise_in_groups;
use super::{Named, Parts, Scheme, fp8, positive, require_one_of};
use crate::arithmetic::{Packing, Scales, matrix_shape, transposed};

pub(super) const SCHEME: Scheme = Scheme {
    methods: &["gptq"],
    check,
    decode,
    encode,
    endings: &[".qweight", ".qzeros", ".scales", ".g_idx"],
};

/// The two names of the setting that tells the first format from the second.
const FORMAT_KEYS: [&str; 2] = ["checkpoint_format", "format"];

fn check(settings: &Json) -> Result<()> {
    for key in FORMAT_KEYS {
        require_one_of(settings, key, &["gptq", "gptq_v2"])?;
    }
    require_one_of(settings, "bits", &["2", "3", "4", "8"])?;
    require_one_of(settings, "pack_dtype", &["int32"])?;
    require_one_of(settings, "is_marlin_format", &["false"])?;
    // Each of these changes what the layer computes besides its weight.
    require_one_of(settings, "rotation", &[])?;
    require_one_of(settings, "adapter", &[])
}

fn decode(parts: &mut Parts<'_>, settings: &Json) -> Result<Option<Named>> {
    let Some(module) = parts.module_of("qweight") else { return Ok(None) };
    let Stored { bits, inputs, group_size, scales, zeros, groups } = Stored::take(parts, settings)?;
    let codes = Packing::dense(bits)?.integers(&transposed(parts.tensor)?, inputs, 0)?;
    let values = Scales::new(transposed(&scales)?, &[1, group_size])
        .with_zeros(Some(transposed(&zeros)?))
        .with_groups(groups)
        .apply(&codes)?;
    Ok(Some((format!("{module}weight"), values)))
}

fn encode(parts: &mut Parts<'_>, settings: &Json, values: &Tensor) -> Result<Vec<Named>> {
    let (module, old) = (parts.module(), Stored::take(parts, settings)?);
    // Kernels for symmetric codes never read the zero points, and `dynamic` can say so of any layer.
    let middle = (1 << (old.bits - 1)) as f32;
    let is_symmetric =
        old.zeros.slice(0, 0..1)?.to_vec::<f32>()?.iter().all(|&zero| zero == middle);
    let format = Format {
        codes: Codes::Integer(old.bits as u8),
        block: Block::Group(old.group_size),
        scale: fp8::scale_of(old.scales.dtype())?,
        offset: if is_symmetric { Offset::None } else { Offset::ZeroPoint },
    };
    let new = quantise_in_groups(values, format, old.groups.as_ref(), None)?;
    let packing = Packing::dense(old.bits)?;
    let mut tensors = vec![
        (parts.name.to_owned(), transposed(&packing.pack(&new.codes, DType::I32)?)?),
        (format!("{module}scales"), transposed(&new.scales)?),
    ];
    if let Some(mut zeros) = new.offsets {
        if !is_second_format(settings) {
            zeros = zeros.map_bytes(subtract::<1>)?;
        }
        tensors.push((format!("{module}qzeros"), packing.pack(&transposed(&zeros)?, DType::I32)?));
    }
    Ok(tensors)
}

/// Subtracts from each byte, and wraps around.
pub(super) fn subtract<const AMOUNT: u8>(bytes: &mut [u8]) {
    for byte in bytes {
        *byte = byte.wrapping_sub(AMOUNT);
    }
}

/// What goes with one weight's codes.
struct Stored {
    bits: usize,
    inputs: usize,
    group_size: usize,
    scales: Tensor,
    /// Unpacked.
    zeros: Tensor,
    groups: Option<Tensor>,
}

impl Stored {
    fn take(parts: &mut Parts<'_>, settings: &Json) -> Result<Self> {
        let module = parts.module();
        let (scales, zeros) =
            (parts.required(module, "scales")?, parts.required(module, "qzeros")?);
        let groups = if settings["desc_act"] == true && settings["group_size"] != -1 {
            Some(parts.required(module, "g_idx")?)
        } else {
            parts.optional(module, "g_idx")
        };
        let ([words, outputs], [_, zero_words]) = (word_shape(parts.tensor)?, word_shape(&zeros)?);

        // `dynamic` gives layers their own widths by regular expressions, but the shapes tell them too.
        let bits = match positive(&settings["bits"]) {
            Some(bits) if settings["dynamic"].is_null() => bits,
            _ => zero_words.saturating_mul(32) / outputs.max(1),
        };
        if ![2, 3, 4, 8].contains(&bits) {
            return Err(Error::unsupported(format!("GPTQ with {bits} bits is not supported")));
        }
        let inputs = match &groups {
            Some(groups) => groups.element_count() as usize,
            None => words.saturating_mul(32) / bits,
        };
        let zeros = if is_second_format(settings) {
            Packing::dense(bits)?.integers(&zeros, outputs, 0)?
        } else {
            first_format_zeros(&zeros, bits, outputs)?
        };
        let group_size = positive(&settings["group_size"]).unwrap_or(inputs);
        Ok(Self { bits, inputs, group_size, scales, zeros, groups })
    }
}

fn is_second_format(settings: &Json) -> bool {
    let mut formats = FORMAT_KEYS.iter().filter_map(|key| settings[key].as_str());
    formats.any(|format| format.eq_ignore_ascii_case("gptq_v2"))
}

/// The shape of a matrix of 32-bit words.
pub(super) fn word_shape(packed: &Tensor) -> Result<[usize; 2]> {
    if packed.dtype() != DType::I32 {
        let message = format!("codes packed in {}, and not i32, are not supported", packed.dtype());
        return Err(Error::unsupported(message));
    }
    matrix_shape(packed)
}

/// The first format stores each zero point less one.
///
/// Where codes do not straddle words, the ones were subtracted from whole words, so a zero point of
/// 0 borrowed from its neighbour. Only adding them to whole words gives that back.
fn first_format_zeros(packed: &Tensor, bits: usize, len: usize) -> Result<Tensor> {
    let packing = Packing::dense(bits)?;
    let add_ones = match bits {
        2 => add_to_words::<0x5555_5555>,
        4 => add_to_words::<0x1111_1111>,
        8 => add_to_words::<0x0101_0101>,
        _ => {
            let one_more = Tensor::from_vec(vec![1f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 0.0], &[8])?;
            return packing.look_up(packed, len, &one_more);
        }
    };
    packing.integers(&packed.map_bytes(add_ones)?, len, 0)
}

fn add_to_words<const ONES: u32>(bytes: &mut [u8]) {
    for word in bytes.as_chunks_mut().0 {
        *word = u32::from_le_bytes(*word).wrapping_add(ONES).to_le_bytes();
    }
}
