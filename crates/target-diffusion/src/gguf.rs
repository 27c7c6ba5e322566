//! A diffusion model as the GGUF that ComfyUI-GGUF and diffusers load.
//!
//! It has the single file's names and true shapes. What those loaders need is settled here, by
//! fixing some tensors' types, and the rest is quantised like any GGUF that is not a language model.

use std::collections::HashSet;

use tensorferry_llama_cpp::LlamaCpp;
use tensorferry_quant::{self as quant, Mix, fitting_type};
use tensorferry_store::text::folded_list;
use tensorferry_store::{
    DType, Error, Metadata, Model, Notice, Result, Tensor, TensorMap, TensorStore,
};
use tensorferry_target::{Request, SizeOf, Target, packing};

use crate::{ARCHITECTURE, single_file};

/// The recipes' mark for a matrix called `weight` that is not a linear layer's.
const NOT_LINEAR: &str = "not_linear";

/// What the medium and large mixes give a sensitive weight, in place of the type that most have.
const UPGRADES: [(DType, DType); 4] = [
    (quant::Q2_K, quant::Q3_K),
    (quant::Q3_K, quant::Q4_K),
    (quant::Q4_K, quant::Q5_K),
    (quant::Q5_K, quant::Q6_K),
];

/// The block types that both loaders decode with torch.
const USUAL_TYPES: [DType; 12] = {
    use quant::*;
    [Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, Q6_K, Q5_K, Q4_K, Q3_K, Q2_K, IQ4_NL, IQ4_XS]
};

pub(crate) fn finish(mut model: Model, request: &Request, size_of: SizeOf<'_>) -> Result<Model> {
    let is_known = |name: &str| LlamaCpp.dtype(name).is_some();
    if let Some(name) = request.dtype.as_deref().filter(|name| !is_known(name)) {
        let error = Error::unsupported(format!("a GGUF cannot be {name}"));
        return Err(error.with_help("end the output in .safetensors"));
    }
    single_file::leave_others_out(&mut model, "a GGUF", |_| false);
    fix_types(&mut model, request)?;

    // With an architecture, llama.cpp's rules for its own models would apply. So that comes last,
    // and with it the user's changes, which may be to it.
    let mut described = model.successor();
    described.notices.clear();
    *described.tensors.metadata_mut() = description(&mut model, request);
    request.edit_metadata(&mut described, LlamaCpp.key_types())?;
    let describe = |tensors: &mut TensorMap| {
        let of_matrix = std::mem::take(tensors.metadata_mut());
        let entries = described.metadata().iter().chain(of_matrix.iter());
        tensors.metadata_mut().extend(entries.map(|(key, value)| (key, value.clone())));
    };
    let size_of = |tensors: &TensorMap| {
        let mut tensors = tensors.clone();
        describe(&mut tensors);
        size_of(&tensors)
    };
    let mut unedited = request.clone();
    unedited.metadata.clear();
    unedited.fitting_types = Some(&USUAL_TYPES);
    let mut model = LlamaCpp.finish(model, &unedited, &size_of)?;
    describe(&mut model.tensors);
    model.notices.retain(|notice| notice.code() != "uneven-rows");
    model.notices.append(&mut described.notices);
    check_types(&mut model)?;
    Ok(model)
}

/// Takes the model's metadata, and gives it with the keys that ComfyUI-GGUF's own files begin with.
fn description(model: &mut Model, request: &Request) -> Metadata {
    let mut old = std::mem::take(model.tensors.metadata_mut());
    let mut new = Metadata::new();
    new.extend(old.remove(ARCHITECTURE).map(|name| (ARCHITECTURE, name)));
    new.insert("general.quantization_version", 2u32);
    if let Some(name) = &request.name {
        old.insert("general.name", name.as_str());
    }
    let file_type = match request.dtype.as_deref() {
        Some("f32") => Some(0),
        Some("f16") => Some(1),
        Some("bf16") => Some(32),
        Some(name) => name.parse().ok().map(Mix::file_type),
        None => None,
    };
    new.extend(file_type.map(|number| ("general.file_type", number)));
    // This only tells transformers that a safetensors file is for torch.
    old.remove("format");
    new.extend(old.iter().map(|(key, value)| (key, value.clone())));
    new
}

/// The loaders see every type but `f32` and `f16` as bytes, which only their linear layers decode.
fn is_linear(model: &Model, name: &str, tensor: &Tensor) -> bool {
    tensor.shape().len() == 2 && name.ends_with(".weight") && !model.has_mark(name, NOT_LINEAR)
}

fn fix_types(model: &mut Model, request: &Request) -> Result<()> {
    let mix = request.dtype.as_deref().and_then(|name| name.parse::<Mix>().ok());
    let float = packing::FLOATS.into_iter().find(|it| Some(it.name()) == request.dtype.as_deref());
    let marked: HashSet<String> = packing::marked(model).into_iter().map(str::to_owned).collect();
    if marked.is_empty() && request.quantises() {
        return Err(packing::unmarked(model));
    }
    let is_chosen_later = request.target_size.is_some() || request.types_from.is_some();
    let (half, mut again) = (packing::half_of(model), Vec::new());
    let tensors = model.tensors.clone();
    for (name, tensor) in &tensors {
        if !tensor.dtype().is_real() || model.fixed_dtype(name).is_some() {
            continue;
        }
        let stored = model.dtype_of(name).unwrap_or(tensor.dtype());
        let plain = float.or(packing::FLOATS.into_iter().find(|it| *it == stored)).unwrap_or(half);
        let dtype = match (is_linear(model, name, tensor), marked.contains(name), mix) {
            // A UNet's convolutions, which are most of its size.
            (false, true, _) if plain != DType::F32 || request.quantises() => DType::F16,
            (false, ..) => DType::F32,
            (true, false, _) => plain,
            (true, true, Some(mix)) => {
                let is_sensitive = model.has_mark(name, packing::SENSITIVE);
                let fitting = fitting_type(type_in(mix, is_sensitive), tensor.shape());
                if fitting.is_quantised() { fitting } else { plain }
            }
            (true, true, None) if is_chosen_later || stored.is_quantised() => {
                continue;
            }
            (true, true, None) => plain,
        };
        if stored.is_quantised() && dtype.is_quantised() && dtype != stored {
            again.push(name);
        }
        model.fix_dtype(name, dtype);
    }
    model.notices.extend(quant::requantised(&again));
    Ok(())
}

fn type_in(mix: Mix, is_sensitive: bool) -> DType {
    match UPGRADES.iter().find(|(base, _)| *base == mix.base()) {
        Some(&(_, better)) if is_sensitive && !mix.name().ends_with("_s") => better,
        _ => mix.base(),
    }
}

/// Holds the types that the user has asked for to what the loaders have.
fn check_types(model: &mut Model) -> Result<()> {
    let (mut unloadable, mut unusual) = (Vec::new(), None);
    for (name, tensor) in &model.tensors {
        let dtype = tensor.dtype();
        if (dtype.is_quantised() || dtype == DType::BF16) && !is_linear(model, name, tensor) {
            unloadable.push(name);
        } else if dtype.is_quantised() && !USUAL_TYPES.contains(&dtype) {
            unusual = Some(dtype);
        }
    }
    if !unloadable.is_empty() {
        let names = folded_list(unloadable);
        let message = format!("the loaders take only f32 and f16 outside linear layers: {names}");
        return Err(Error::unsupported(message).with_help("narrow `options.tensor_types`"));
    }
    if let Some(dtype) = unusual {
        let message =
            format!("ComfyUI-GGUF decodes {dtype} slowly, on the processor, and diffusers cannot");
        model.notify(Notice::warning(message).with_code("slow-type"));
    }
    Ok(())
}
