//! Weights that remember their codes, for a runtime that has the same format under other names.
//!
//! Recipes are written for plain weights, so a model is always dequantised before one. A weight in
//! one of the open floating formats can carry its [`Codes`] along. If the recipe has only moved its
//! values, [`Tensor::same_view_of`] then moves the codes likewise.

use serde_json::Value as Json;
use tensorferry_store::{DType, Operation, Result, Tensor, TensorMap, TensorStore, Tile};

use super::{Settings, Weight, compressed, fp8, modelopt};

/// How a weight was stored, as its tensor's [`operation`](Tensor::operation) tells. Pairs of 4-bit
/// floats are `u8`, with the first in the low half.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Codes {
    /// `f8_e4m3` codes, times one `f32` factor.
    Fp8 { codes: Tensor, factor: Tensor },
    /// Pairs, times the byte of an `f8_e4m3` for each 16 values, times one `f32` factor. The model
    /// may have been calibrated for inputs of 4 bits as well.
    Nvfp4 { pairs: Tensor, scales: Tensor, factor: Tensor, quantises_inputs: bool },
    /// Pairs, times the byte of a power of two for each 32 values.
    Mxfp4 { pairs: Tensor, exponents: Tensor },
}

/// Its values are those of its one input, the dequantised weight.
impl Operation for Codes {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        inputs[0].region(tile.region)?.read_bytes_into(tile.bytes)
    }
}

/// Has `weight` carry its codes, if they are all that it is made of and in one of these formats.
pub(super) fn attach(weight: &mut Weight, tensors: &TensorMap, settings: &Settings) -> Result<()> {
    // Other schemes use the same names and dtypes for other layouts.
    let schemes = [fp8::SCHEME, modelopt::SCHEME, compressed::SCHEME];
    if schemes.iter().any(|scheme| scheme.methods.contains(&&*settings.method))
        && let Some(codes) = recognise(weight, tensors, &settings.json)?
    {
        let values = &weight.values;
        weight.values =
            Tensor::computed(values.dtype(), values.shape(), vec![values.clone()], codes)?;
    }
    Ok(())
}

fn recognise(weight: &Weight, tensors: &TensorMap, settings: &Json) -> Result<Option<Codes>> {
    let parts: Vec<Tensor> = weight.sources.iter().filter_map(|name| tensors.get(name)).collect();
    let ([codes, scales, rest @ ..], [rows @ .., columns]) = (&parts[..], weight.values.shape())
    else {
        return Ok(None);
    };
    let divides = !settings[fp8::SEMANTICS].is_null();
    let has_one_for = |tensor: &Tensor, values: usize| {
        columns.is_multiple_of(values) && tensor.shape() == [rows, &[columns / values]].concat()
    };
    let bytes = codes.bitcast(DType::U8)?;
    let has_pairs = has_one_for(&bytes, 2) && !divides;

    Ok(Some(match (scales.dtype(), rest) {
        (_, []) if codes.dtype() == DType::F8E4M3 && scales.element_count() == 1 => {
            Codes::Fp8 { codes: codes.clone(), factor: factor(scales, divides)? }
        }
        (DType::U8 | DType::F8E8M0, []) if has_pairs && has_one_for(scales, 32) => {
            Codes::Mxfp4 { pairs: bytes, exponents: scales.bitcast(DType::U8)? }
        }
        (DType::F8E4M3, [global])
            if has_pairs && has_one_for(scales, 16) && global.element_count() == 1 =>
        {
            Codes::Nvfp4 {
                pairs: bytes,
                scales: scales.bitcast(DType::U8)?,
                factor: factor(global, weight.sources[2].ends_with("weight_global_scale"))?,
                quantises_inputs: quantises_inputs(&weight.name, tensors, settings),
            }
        }
        _ => return Ok(None),
    }))
}

fn factor(scale: &Tensor, divides: bool) -> Result<Tensor> {
    let scale = fp8::as_floats(scale)?.cast(DType::F32)?.reshape(&[1])?;
    if divides { fp8::reciprocal(&scale) } else { Ok(scale) }
}

fn quantises_inputs(weight: &str, tensors: &TensorMap, settings: &Json) -> bool {
    const WEIGHTS_ONLY: &str = "W4A16_NVFP4";
    let module = weight.trim_end_matches(".weight");
    let mut modules = std::iter::successors(Some(module), |name| Some(name.rsplit_once('.')?.0));
    let own = modules.find_map(|name| settings["quantized_layers"].get(name));
    let has = |last: &str| tensors.get(&format!("{module}.{last}")).is_some();
    own.unwrap_or(settings)["quant_algo"] != WEIGHTS_ONLY
        && (has("input_scale") || has("input_global_scale"))
}
