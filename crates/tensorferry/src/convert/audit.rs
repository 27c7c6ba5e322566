//! What the user should hear about a finished output.

use std::collections::HashSet;
use std::path::Path;

use tensorferry_store::text::{count, folded_list};
use tensorferry_target::Target;

use crate::{DType, Format, Model, Notice};

pub(super) fn untied(model: &Model, format: Format) -> Option<Notice> {
    if format.row().ties {
        return None;
    }
    let (mut seen, mut copies) = (HashSet::with_capacity(model.tensors.len()), Vec::new());
    for (name, tensor) in &model.tensors {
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

/// A warning if the recipe writes another format than the file's name promises.
pub(super) fn misleading_extension(path: &Path, format: Format) -> Option<Notice> {
    let promised = Format::from_extension(path)?;
    if promised == format || path.extension()? == "bin" {
        return None;
    }
    let message = format!(
        "the recipe writes {format}, despite the name; `options.format = {promised}` overrides it"
    );
    Some(Notice::warning(message).with_code("misleading-name"))
}

/// A warning if the file is called `m-Q4_K_M.gguf`, and is something else.
pub(super) fn misleading_dtype(
    path: &Path,
    model: &Model,
    dtype: Option<&str>,
    target: &dyn Target,
) -> Option<Notice> {
    let (_, promised) = target.split_off_dtype(path.file_stem()?.to_str()?)?;
    let is_quantised = model.tensors.iter().any(|(_, tensor)| tensor.dtype().is_quantised());
    let written = match dtype {
        Some(dtype) => dtype,
        // A copy of a quantised file is of whatever mix that was.
        None if is_quantised && promised.parse::<DType>().is_err() => return None,
        None => model.main_dtype()?.name(),
    };
    if written == promised {
        return None;
    }
    let message = format!(
        "the output's name says {promised}, but it is {written}; for that, pass `options.dtype = {promised}`"
    );
    Some(Notice::warning(message).with_code("misleading-name"))
}
