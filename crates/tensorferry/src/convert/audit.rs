//! What the user should hear about the tensors of an output.

use std::collections::{HashMap, HashSet};

use tensorferry_store::text::{count, folded_list};

use super::request::{Precision, Request};
use crate::{DType, Format, Notice, TensorMap};

/// The floating or quantised dtype that most elements have.
pub(crate) fn main_dtype(tensors: &TensorMap) -> Option<DType> {
    let mut elements = HashMap::new();
    for (_, tensor) in tensors {
        if tensor.dtype().is_float() || tensor.dtype().is_quantised() {
            let total: &mut u64 = elements.entry(tensor.dtype()).or_default();
            *total = total.saturating_add(tensor.element_count());
        }
    }
    let (dtype, _) = elements.into_iter().max_by_key(|&(dtype, total)| (total, dtype.name()))?;
    Some(dtype)
}

pub(super) fn untied(tensors: &TensorMap, format: Format) -> Option<Notice> {
    if format == Format::Torch {
        return None;
    }
    let (mut seen, mut copies) = (HashSet::with_capacity(tensors.len()), Vec::new());
    for (name, tensor) in tensors {
        if !seen.insert(tensor.identity()) {
            copies.push(name);
        }
    }
    if copies.is_empty() {
        return None;
    }
    let (number, names) = (count(copies.len(), "tensor"), folded_list(copies));
    let message = format!("{format} cannot tie tensors, so it gets a copy of {number}: {names}");
    Some(Notice::note(message).with_code("untied"))
}

/// FP8 values that no known scheme has claimed may still be meant to be scaled.
pub(super) fn unscaled_fp8(source: &TensorMap) -> Option<Notice> {
    let is_fp8 = |dtype: DType| dtype.is_float() && dtype.block_bytes() == 1;
    let has_fp8 = source.iter().any(|(_, tensor)| is_fp8(tensor.dtype()));
    if !has_fp8 || !source.iter().any(|(name, _)| name.contains("scale")) {
        return None;
    }
    let message =
        "the fp8 values are cast as they are, without being multiplied by their scale tensors";
    Some(Notice::warning(message).with_code("unscaled-fp8"))
}

pub(super) fn unquantised(tensors: &TensorMap, precision: Option<&Precision>) -> Option<Notice> {
    let mix = precision?.mix?;
    if is_quantised(tensors) {
        return None;
    }
    let message =
        format!("no tensor could be quantised to {mix}; q8_0 and q4_0 need rows of only 32");
    Some(Notice::warning(message).with_code("nothing-quantised"))
}

/// A warning if the recipe writes another format than the file's name promises.
pub(super) fn misleading_extension(format: Format, request: &Request<'_>) -> Option<Notice> {
    let path = request.destination.file()?;
    let promised = Format::from_extension(path)?;
    if promised == format || request.options.format.is_some() || path.extension()? == "bin" {
        return None;
    }
    let message =
        format!("the recipe writes {format}, despite the name; `--to {promised}` overrides it");
    Some(Notice::warning(message).with_code("misleading-name"))
}

/// A warning if the file is called `m-Q4_K_M.gguf`, and is something else.
pub(super) fn misleading_precision(
    tensors: &TensorMap,
    precision: Option<&Precision>,
    request: &Request<'_>,
) -> Option<Notice> {
    let stem = request.destination.file()?.file_stem()?.to_str()?;
    let (_, promised) = Precision::split_off(stem)?;
    let written = match precision {
        Some(precision) => precision.name.as_str(),
        // A copy of a quantised file is of whatever mix that was.
        None if promised.mix.is_some() && is_quantised(tensors) => return None,
        None => main_dtype(tensors)?.name(),
    };
    if written == promised.name {
        return None;
    }
    let promised = promised.name;
    let message = format!(
        "the output's name says {promised}, but it is {written}; for that, pass `--dtype {promised}`"
    );
    Some(Notice::warning(message).with_code("misleading-name"))
}

fn is_quantised(tensors: &TensorMap) -> bool {
    tensors.iter().any(|(_, tensor)| tensor.dtype().is_quantised())
}
