//! What the user should hear about a finished output.

use std::collections::HashSet;
use std::path::Path;

use tensorferry_store::text::{count, folded_list};
use tensorferry_target::Target;

use crate::{Error, Format, Model, Notice, Result};

pub(super) fn untied(model: &Model, format: Format) -> Option<Notice> {
    if format.row().ties {
        return None;
    }
    let (mut seen, mut copies) = (HashSet::with_capacity(model.tensors.len()), Vec::new());
    for (name, tensor) in &model.tensors {
        // Layers may share a scale, which nobody thinks of as a tie.
        if tensor.element_count() > 1 && !seen.insert(tensor.identity()) {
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

/// Fails if the file's name promises another format. Loaders go by the name.
pub(super) fn check_extension(path: &Path, format: Format) -> Result<()> {
    match Format::from_extension(path) {
        // Files of any kind are called `.bin`.
        Some(promised) if promised != format && path.extension() != Some("bin".as_ref()) => {
            let error =
                Error::invalid(format!("the name says {promised}, but the file would be {format}"));
            Err(error.in_file(path.display()).with_help(format!(
                "call it something like {}, or pass `options.format = {promised}`",
                format.row().name_in_folder
            )))
        }
        _ => Ok(()),
    }
}

/// A warning if the file is called `m-Q4_K_M.gguf`, and another dtype was asked for.
pub(super) fn misleading_dtype(
    path: &Path,
    dtype: Option<&str>,
    target: &dyn Target,
) -> Option<Notice> {
    let (_, promised) = target.split_off_dtype(path.file_stem()?.to_str()?)?;
    let written = dtype.filter(|written| *written != promised)?;
    let message = format!(
        "the output's name says {promised}, but it is {written}; for that, pass `options.dtype = {promised}`"
    );
    Some(Notice::warning(message).with_code("misleading-name"))
}
