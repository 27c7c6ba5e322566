//! A diffusion model as the GGUF that ComfyUI-GGUF and diffusers load.
//!
//! It has the single file's names and true shapes. What those loaders need is settled here, by
//! fixing some tensors' types, and the rest is quantised like any GGUF that is not a language model.

use std::collections::HashSet;

use tensorferry_llama_cpp::LlamaCpp;
use tensorferry_quant::{self as quant, Mix, fitting_type};
use tensorferry_store::{DType, Error, Model, Notice, Result, TensorMap};
use tensorferry_target::{Request, SizeOf, Target, packing};

use crate::ARCHITECTURE;

/// What the medium and large mixes give a sensitive weight, in place of the type that most have.
const UPGRADES: [(DType, DType); 4] = [
    (quant::Q2_K, quant::Q3_K),
    (quant::Q3_K, quant::Q4_K),
    (quant::Q4_K, quant::Q5_K),
    (quant::Q5_K, quant::Q6_K),
];

pub(crate) fn finish(mut model: Model, request: &Request, size_of: SizeOf<'_>) -> Result<Model> {
    if let Some(name) = request.dtype.as_deref().filter(|name| LlamaCpp.dtype(name).is_none()) {
        let error = Error::unsupported(format!("a GGUF cannot be {name}"));
        return Err(error.with_help("end the output in .safetensors"));
    }
    fix_types(&mut model, request)?;

    // With an architecture, llama.cpp's rules for its own models would apply.
    let architecture = model.tensors.metadata_mut().remove(ARCHITECTURE);
    let name_family = |tensors: &mut TensorMap| {
        if let Some(architecture) = &architecture {
            tensors.metadata_mut().insert(ARCHITECTURE, architecture.clone());
        }
    };
    let size_of = |tensors: &TensorMap| {
        let mut tensors = tensors.clone();
        name_family(&mut tensors);
        size_of(&tensors)
    };
    let mut model = LlamaCpp.finish(model, request, &size_of)?;
    name_family(&mut model.tensors);
    model.notices.retain(|notice| notice.code() != "uneven-rows");

    let is_slow = |dtype: &DType| {
        dtype.name().starts_with(['i', 't'])
            && dtype.is_quantised()
            && ![quant::IQ4_NL, quant::IQ4_XS].contains(dtype)
    };
    let slow = model.tensors.iter().map(|(_, tensor)| tensor.dtype()).find(is_slow);
    if let Some(dtype) = slow {
        let message =
            format!("ComfyUI-GGUF decodes {dtype} slowly, on the processor, and diffusers cannot");
        model.notify(Notice::warning(message).with_code("slow-type"));
    }
    Ok(model)
}

fn fix_types(model: &mut Model, request: &Request) -> Result<()> {
    let mix = request.dtype.as_deref().and_then(|name| name.parse::<Mix>().ok());
    let float = request
        .dtype
        .as_deref()
        .and_then(|name| name.parse::<DType>().ok())
        .filter(|it| it.is_plain_float());
    let marked: HashSet<String> = packing::marked(model).into_iter().map(str::to_owned).collect();
    if marked.is_empty() && request.quantises() {
        return Err(packing::unmarked(model));
    }
    for (name, tensor) in &model.tensors.clone() {
        if !tensor.dtype().is_real() || model.fixed_dtype(name).is_some() {
            continue;
        }
        let stored = model.dtype_of(name).unwrap_or(tensor.dtype());
        let plain = float.or(Some(stored).filter(|it| it.is_plain_float())).unwrap_or(DType::BF16);
        // The loaders see bf16 as bytes, which only their linear layers decode.
        let is_linear = tensor.shape().len() == 2 && name.ends_with(".weight");
        let dtype = match mix {
            _ if !is_linear => DType::F32,
            _ if !marked.contains(name) => plain,
            Some(mix) => {
                let is_upgraded =
                    model.has_mark(name, packing::SENSITIVE) && !mix.name().ends_with("_s");
                let upgrade = UPGRADES.iter().find(|(base, _)| is_upgraded && *base == mix.base());
                match fitting_type(upgrade.map_or(mix.base(), |it| it.1), tensor.shape()) {
                    fitting if fitting.is_quantised() => fitting,
                    _ => plain,
                }
            }
            None if request.target_size.is_some() || stored.is_quantised() => continue,
            None => plain,
        };
        model.fix_dtype(name, dtype);
    }
    Ok(())
}
