//! Keeping the codes of a model that was published in NVFP4, MXFP4 or FP8, which ggml has too.
//!
//! The recipe is given dequantised weights that carry their [`Codes`]. Where it has only moved whole
//! [blocks] about, the output is made again from those codes, and a factor for the whole matrix
//! becomes one of llama.cpp's [scales]. Any other output stays dequantised, which is as right.

pub(crate) mod blocks;
pub(crate) mod scales;

use tensorferry_quant::is_quantisable;
use tensorferry_steps::Codes;
use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{Array, DType, Error, Model, Notice, Result, Tensor, TensorStore};
use tensorferry_target::Request;

use crate::is_for_llama_cpp;

/// Whether the request leaves the types to the model.
pub(crate) fn are_wanted(request: &Request) -> bool {
    request.dtype.is_none()
        && request.target_size.is_none()
        && request.types_from.is_none()
        && request.format == "gguf"
}

/// One output, as it was published.
struct Kept {
    codes: Tensor,
    scale: Option<Tensor>,
    /// Whether a GPU must not round its inputs to 4 bits, as it would for NVFP4.
    needs_wide_inputs: bool,
}

/// The model with codes in the place of every weight that can have them.
pub(crate) fn keep(mut model: Model, request: &Request) -> Result<Model> {
    if !are_wanted(request) || !is_for_llama_cpp(&model) {
        return Ok(model);
    }
    let plain = model.tensors.clone();
    let (mut names, mut with_wide_inputs) = (Vec::new(), Vec::new());
    for (name, tensor) in &plain {
        let Some(module) = name.strip_suffix(".weight") else { continue };
        if model.fixed_dtype(name).is_some() || !is_quantisable(plain.metadata(), name, tensor) {
            continue;
        }
        let Some(kept) = from_codes(tensor) else { continue };
        if let Some(mut scale) = kept.scale {
            if !scales::is_applied(&model, module) {
                continue;
            }
            let scale_name = format!("{module}.scale");
            if let Some(trained) = plain.get(&scale_name) {
                scale = scales::times(&trained, &scale)?;
            }
            model.set(&scale_name, scale, DType::F32);
            model.fix_dtype(&scale_name, DType::F32);
            model.record(&scale_name, &[name], "its scale");
        }
        let dtype = kept.codes.dtype();
        model.set(name, kept.codes, dtype);
        model.record(name, &[name], "back to the same codes");
        names.push(name);
        if kept.needs_wide_inputs {
            with_wide_inputs.push(name.to_owned());
        }
    }

    if !with_wide_inputs.is_empty() {
        let metadata = model.tensors.metadata_mut();
        let flags = vec![false; with_wide_inputs.len()];
        metadata.insert("general.tensor_extra.name", with_wide_inputs);
        metadata.insert("general.tensor_extra.prec_a4", Array::Bool(flags.into()));
    }
    if !names.is_empty() {
        let message = format!(
            "kept the codes of {}, which `options.dtype` would dequantise: {}",
            count(names.len(), "tensor"),
            folded_list(names)
        );
        model.notices.retain(|notice| notice.code() != "dequantised");
        model.notify(Notice::note(message).with_code("codes-kept"));
    }
    Ok(model)
}

/// `tensor` from its codes, if it is a view of one weight or a stack of whole ones.
fn from_codes(tensor: &Tensor) -> Option<Kept> {
    let mut weights = Vec::new();
    // This fails where a source has no codes, or the recipe has mixed formats or broken up blocks.
    let codes = tensor.same_view_of(&mut |weight| {
        weights.push(weight.clone());
        match weight.operation() {
            Some(Codes::Fp8 { codes, .. }) => Ok(codes.clone()),
            Some(Codes::Nvfp4 { pairs, scales, .. }) => blocks::nvfp4(pairs, scales),
            Some(Codes::Mxfp4 { pairs, exponents }) => blocks::mxfp4(pairs, exponents),
            None => Err(Error::unsupported("it has no codes")),
        }
    });
    let mut kept = Kept { codes: codes.ok()?, scale: None, needs_wide_inputs: false };

    let mut factors = Vec::new();
    for codes in weights.iter().filter_map(Tensor::operation) {
        if let Codes::Fp8 { factor, .. } | Codes::Nvfp4 { factor, .. } = codes {
            factors.push(factor.clone());
        }
        kept.needs_wide_inputs |= matches!(codes, Codes::Nvfp4 { quantises_inputs: false, .. });
    }
    let Some(first) = factors.first().cloned() else { return Some(kept) };
    let is_one_weight = weights.iter().all(|weight| weight.identity() == weights[0].identity());
    match tensor.shape() {
        [_, _] if is_one_weight => factors = vec![first],
        &[experts, _, _] if is_one_weight => factors = vec![first; experts],
        [_, _, _] if is_stack_of(tensor, &weights) => {}
        _ => return None,
    }
    kept.scale = Some(Tensor::concat(&factors, 0).ok()?);
    Some(kept)
}

fn is_stack_of(tensor: &Tensor, matrices: &[Tensor]) -> bool {
    let layers = matrices.iter().map(|matrix| matrix.reshape(&[&[1], matrix.shape()].concat()));
    let stack = layers.collect::<Result<Vec<_>>>().and_then(|layers| Tensor::concat(&layers, 0));
    stack.is_ok_and(|stack| stack.identity() == tensor.identity())
}
