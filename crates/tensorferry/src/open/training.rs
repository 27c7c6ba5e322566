//! Opening a trainer's shards as one model.
//!
//! The steps know the trainers' conventions and the torch crate knows their files. This module
//! introduces them, and decides when the shards are what the user means.

use std::ops::Range;
use std::sync::Arc;

use tensorferry_steps::join;
use tensorferry_store::{Files, Folder, PlainFile, ReadOptions, Source};

use super::diagnose;
use super::folder::{is_training_state, is_weights};
use crate::{Checkpoint, ErrorKind, Format, Limits, Result};

/// The joined model, if `folder` has a trainer's shards and no finished model.
pub(super) fn read(folder: &dyn Folder, options: &ReadOptions) -> Result<Option<Checkpoint>> {
    let mut weights = folder.list("")?;
    weights.retain(|name| is_weights(name) && !name.starts_with('.') && !is_training_state(name));
    // A trainer often saves the model as well, and that is the one that its loader takes.
    let is_finished = |name: &String| {
        name.ends_with(".safetensors")
            || name.ends_with(".index.json")
            || name == "pytorch_model.bin"
    };
    if weights.iter().any(is_finished) {
        return Ok(None);
    }
    if let Some(joined) = join::open(folder, options, read_plain)? {
        return Ok(Some(as_torch(joined)));
    }
    if !weights.is_empty() {
        return Ok(None);
    }
    if let Some(joined) = join::open_nested(folder, options, read_plain)? {
        return Ok(Some(as_torch(joined)));
    }
    let Some(path) = join::nested_model_file(folder, &options.limits)? else { return Ok(None) };
    match folder.open(&path)? {
        Some(file) => Format::Torch.read(file, None, options).map(Some),
        None => Ok(None),
    }
}

/// The folder as its model sees it. verl keeps the config and the tokenizer one level down.
pub(super) fn with_model_files(folder: Arc<dyn Folder>) -> Result<Arc<dyn Folder>> {
    const UNDER: &str = "huggingface";
    let own = folder.list("")?;
    if !own.iter().any(|name| name.starts_with("model_world_size_")) {
        return Ok(folder);
    }
    let mut files = Files::new(folder.clone());
    for name in folder.list(UNDER)? {
        if !own.contains(&name) && !is_weights(&name) {
            files.replace(&name, folder.require(&format!("{UNDER}/{name}"))?);
        }
    }
    Ok(Arc::new(files))
}

/// The joined model, if the file `name` is the table of the shards beside it.
pub(super) fn read_index(
    folder: &dyn Folder,
    name: &str,
    options: &ReadOptions,
) -> Result<Option<Checkpoint>> {
    if !join::is_index(name) {
        return Ok(None);
    }
    Ok(join::open(folder, options, read_plain)?.map(as_torch))
}

/// Adds a warning if the file `name`, which was read alone, is only one rank's.
pub(super) fn warn_if_alone(
    folder: &dyn Folder,
    name: &str,
    checkpoint: &mut Checkpoint,
    limits: &Limits,
) {
    let notice = join::rank_alone(folder, name, checkpoint, limits);
    checkpoint.notices.extend(notice);
}

fn as_torch(mut checkpoint: Checkpoint) -> Checkpoint {
    checkpoint.format = Format::Torch.name();
    checkpoint
}

fn read_plain(source: Arc<dyn Source>, range: Range<u64>, limits: &Limits) -> Result<PlainFile> {
    #[cfg(feature = "torch")]
    let read = tensorferry_torch::read_plain(source.clone(), range, limits);
    #[cfg(not(feature = "torch"))]
    let read: Result<PlainFile> = {
        let _ = (range, limits);
        Err(Format::Torch.not_built())
    };

    // One rank's file may be a Git LFS pointer or an error page, like any other download.
    match read {
        Err(error)
            if error.kind() != ErrorKind::Unsupported && Format::detect(&source)?.is_none() =>
        {
            Err(diagnose::explain(&*source))
        }
        other => other,
    }
}
