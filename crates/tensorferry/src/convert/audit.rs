//! What the user should hear about the tensors of an output.

use std::collections::{HashMap, HashSet};

use tensorferry_quant::Mix;
use tensorferry_store::text::{count, folded_list};

use crate::{DType, Format, Model, Notice, TensorMap};

/// The floating or quantised dtype that most elements have.
pub(crate) fn main_dtype(tensors: &TensorMap) -> Option<DType> {
    let mut elements = HashMap::new();
    for (_, tensor) in tensors
        .iter()
        .filter(|(_, tensor)| tensor.dtype().is_float() || tensor.dtype().is_quantised())
    {
        let total: &mut u64 = elements.entry(tensor.dtype()).or_default();
        *total = total.saturating_add(tensor.element_count());
    }
    elements
        .into_iter()
        .max_by_key(|&(dtype, elements)| (elements, dtype.name()))
        .map(|(dtype, _)| dtype)
}

pub(super) fn untied(tensors: &TensorMap, format: Format) -> Option<Notice> {
    if format == Format::Torch {
        return None;
    }
    let mut seen = HashSet::new();
    let copies: Vec<&str> = tensors
        .iter()
        .filter(|(_, tensor)| !seen.insert(tensor.identity()))
        .map(|(name, _)| name)
        .collect();
    let number = count(copies.len(), "tensor");
    (!copies.is_empty()).then(|| {
        Notice::note(format!(
            "{format} cannot tie tensors, so it gets a copy of {number}: {}",
            folded_list(copies)
        ))
    })
}

/// An fp8 checkpoint means its values times a scale, and a cast knows nothing of that.
pub(super) fn unscaled_fp8(source: &TensorMap) -> Option<Notice> {
    let has_fp8 = source
        .iter()
        .any(|(_, tensor)| tensor.dtype().is_float() && tensor.dtype().block_bytes() == 1);
    (has_fp8 && source.iter().any(|(name, _)| name.contains("scale"))).then(|| {
        Notice::warning(
            "the fp8 values are cast as they are, without being multiplied by their scale tensors",
        )
    })
}

/// bitsandbytes, GPTQ and their like keep packed bits and exact tables in ordinary floating tensors.
pub(super) fn packed_by_another(model: &Model) -> Option<Notice> {
    let config = model.config().ok()??;
    [&config, &config["text_config"]].iter().any(|config| config["quantization_config"].is_object()).then(|| {
        Notice::warning(
            "the config says that the model is quantised, and a cast treats its packed data and scales as \
             plain numbers; convert the model that it was made from",
        )
    })
}

pub(super) fn unquantised(tensors: &TensorMap, dtype: &str) -> Option<Notice> {
    let in_vain = dtype.parse::<Mix>().is_ok()
        && !tensors.iter().any(|(_, tensor)| tensor.dtype().is_quantised());
    in_vain.then(|| {
        Notice::warning(format!(
            "no tensor could be quantised to {dtype}; q8_0 and q4_0 need rows of only 32"
        ))
    })
}
