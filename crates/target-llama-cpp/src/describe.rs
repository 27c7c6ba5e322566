//! The keys and the name by which a file says what it is, where they depend on its finished tensors.

use tensorferry_quant::Mix;
use tensorferry_store::{DType, Model, Result, TensorMap, TensorStore};
use tensorferry_target::{Request, Target};

use crate::{LlamaCpp, is_for_llama_cpp};

/// Sets the keys that tell of the model's types and size, and then makes the user's changes.
pub(crate) fn complete_metadata(
    model: &mut Model,
    request: &Request,
    target: &dyn Target,
) -> Result<()> {
    if is_for_llama_cpp(model) {
        let is_new = !model.recipes.is_empty()
            && target.format() == LlamaCpp.format()
            && model.metadata().get("general.file_type").is_none();
        // A recipe has seen the name, and may have had to change it.
        if let Some(name) = request.name.as_deref().filter(|_| model.recipes.is_empty()) {
            model.tensors.metadata_mut().insert("general.name", name);
        }
        if is_new || request.dtype.is_some() || request.quantises() {
            file_type(model, request);
        }
        if is_new {
            size_label(&mut model.tensors);
        }
    }
    request.edit_metadata(model, target.key_types())
}

/// Names the file by llama.cpp's conventions, for when the output is a folder. `usual` is its stem
/// if the folder has only the one.
pub(crate) fn name_file(model: &mut Model, request: &Request, usual: &str, extension: &str) {
    let prefix = if request.mmproj { "mmproj-" } else { "" };
    let name = match (&request.dtype, &model.hints.file) {
        (dtype, None) if let Some(name) = &request.name => {
            let stem = Vec::from_iter(name.split_whitespace()).join("-");
            let dtype =
                dtype.as_ref().map_or(String::new(), |it| format!("-{}", it.to_uppercase()));
            format!("{prefix}{stem}{dtype}.{extension}")
        }
        (Some(dtype), file) if request.has_several_dtypes => {
            let name = match file {
                Some(file) => file.rsplit_once('.').map_or(file.as_str(), |(stem, _)| stem),
                None => &model.name,
            };
            let stem = LlamaCpp.split_off_dtype(name).map_or(name, |(stem, _)| stem);
            format!("{prefix}{stem}-{}.{extension}", dtype.to_uppercase())
        }
        (_, Some(file)) => file.clone(),
        (_, None) => format!("{prefix}{usual}.{extension}"),
    };
    model.hints.file = Some(name);
}

/// Sets llama.cpp's `general.file_type`, by the mix or else by the main dtype.
fn file_type(model: &mut Model, request: &Request) {
    let mix = request.dtype.as_ref().and_then(|name| name.parse::<Mix>().ok());
    let main_dtype = model.main_dtype();
    let metadata = model.tensors.metadata_mut();
    if request.quantises() {
        metadata.insert("general.quantization_version", 2u32);
    }
    let copied = request
        .types_from
        .as_ref()
        .and_then(|it| it.metadata().get("general.file_type")?.as_integer());
    let file_type = match (mix, main_dtype) {
        _ if let Some(file_type) = copied => file_type,
        (Some(mix), _) => mix.file_type(),
        (None, Some(DType::F32)) => 0,
        (None, Some(DType::F16)) => 1,
        (None, Some(DType::BF16)) => 32,
        (None, Some(dtype)) if let Some(mix) = nearest_mix(dtype) => mix.file_type(),
        _ => return,
    };
    metadata.insert("general.file_type", file_type);
}

/// The mix by which to name a file that is mostly of `dtype`.
fn nearest_mix(dtype: DType) -> Option<Mix> {
    let named_alike = dtype.name().parse::<Mix>().ok().filter(|mix| mix.base() == dtype);
    named_alike.or_else(|| Mix::ALL.iter().copied().find(|mix| mix.base() == dtype))
}

/// Sets `general.size_label` as GGUF's naming convention has it: `135M`, `8.0B`, or `8x7.2B` for
/// eight experts with which the model would have that size if it had only one.
fn size_label(tensors: &mut TensorMap) {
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
