//! The keys by which a GGUF says what it is, where they depend on its finished tensors.

use tensorferry_quant::Mix;

use super::audit::main_dtype;
use super::request::Precision;
use crate::{DType, TensorMap, TensorStore};

/// Sets llama.cpp's `general.file_type`, by the mix or else by the main dtype.
pub(super) fn file_type(tensors: &mut TensorMap, precision: Option<&Precision>) {
    let file_type = match (precision.and_then(|precision| precision.mix), main_dtype(tensors)) {
        (Some(mix), _) => {
            tensors.metadata_mut().insert("general.quantization_version", 2u32);
            mix.file_type()
        }
        (None, Some(DType::F32)) => 0,
        (None, Some(DType::F16)) => 1,
        (None, Some(DType::BF16)) => 32,
        (None, Some(dtype)) if let Some(mix) = nearest_mix(dtype) => mix.file_type(),
        _ => return,
    };
    tensors.metadata_mut().insert("general.file_type", file_type);
}

/// The mix by which to name a file that is mostly of `dtype`.
fn nearest_mix(dtype: DType) -> Option<Mix> {
    let named_alike = dtype.name().parse::<Mix>().ok().filter(|mix| mix.base() == dtype);
    named_alike.or_else(|| Mix::ALL.iter().copied().find(|mix| mix.base() == dtype))
}

/// Sets `general.size_label` as GGUF's naming convention has it: `135M`, `8.0B`, or `8x7.2B` for
/// eight experts with which the model would have that size if it had only one.
pub(super) fn size_label(tensors: &mut TensorMap) {
    const KEY: &str = "general.size_label";
    let metadata = tensors.metadata();
    let is_model = metadata.get("general.type").is_some_and(|kind| kind.to_string() == "model");
    if !is_model || metadata.get(KEY).is_some() {
        return;
    }
    let (mut parameters, mut experts) = (0.0, None);
    for (name, tensor) in tensors.iter() {
        let mut elements = tensor.element_count() as f64;
        if name.contains("_exps.")
            && let [count @ (1..), _, ..] = tensor.shape()
        {
            elements /= *count as f64;
            experts = Some(*count);
        }
        parameters += elements;
    }
    let label = match experts {
        Some(experts) => format!("{experts}x{}", rounded(parameters)),
        None => rounded(parameters),
    };
    tensors.metadata_mut().insert(KEY, label);
}

/// With at least two significant digits.
fn rounded(number: f64) -> String {
    let units = [(1e12, 'T'), (1e9, 'B'), (1e6, 'M')];
    let (size, unit) = units.into_iter().find(|(size, _)| number >= *size).unwrap_or((1e3, 'K'));
    let decimals = usize::from(number / size < 9.95);
    format!("{:.decimals$}{unit}", number / size)
}
