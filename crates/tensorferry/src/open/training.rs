//! Opening a trainer's shards as one model.
//!
//! The steps know the trainers' conventions and the format crates know their files. This module
//! introduces them, and decides when the shards are what the user means: always, unless the folder
//! also has a finished model under a name that loaders know. Even that may be a stub, because a
//! trainer that saves without gathering writes the file all the same.

use std::ops::Range;
use std::sync::Arc;

use tensorferry_steps::join::{self, Readers};
use tensorferry_store::text::list;
use tensorferry_store::{Callable, Files, Folder, PlainFile, ReadOptions, Source, VisitEntry};

use super::folder::{self, ADAPTER_STEM, is_finished, is_weights, library_stem};
use super::{diagnose, read_checkpoint};
use crate::{Checkpoint, ErrorKind, Format, Limits, Notice, Result};

pub(super) const READERS: Readers =
    Readers { plain: read_plain, tables: read_tables, checkpoint: read_checkpoint };

/// A finished model with fewer parameters is compared with the shards beside it. For a larger one
/// that would be slow, and needless.
const SMALL_MODEL: u64 = 32_000_000;

/// The model in `folder`, whether finished or in a trainer's shards.
pub(super) fn read(folder: &dyn Folder, options: &ReadOptions) -> Result<Option<Checkpoint>> {
    let weights = folder::weights(folder)?;
    if !folder::has_finished_model(folder, &weights, options)? {
        return match read_shards(folder, &weights, options)? {
            Some(joined) => Ok(Some(tell_of_others(joined, &weights))),
            None => folder::read(folder, options),
        };
    }
    let is_adapter = library_stem(folder)? == Some(ADAPTER_STEM);
    let finished = folder::read(folder, options);
    let joined = match &finished {
        Ok(Some(model)) if is_stub(model) => read_shards(folder, &weights, options)?,
        Ok(Some(model)) if !is_adapter && parameters(model) < SMALL_MODEL => {
            let joined = read_shards(folder, &weights, options).unwrap_or_default();
            // Shards repeat a tied embedding, which never doubles the count.
            joined.filter(|joined| parameters(joined) > 2 * parameters(model))
        }
        Err(error) if ![ErrorKind::Io, ErrorKind::Cancelled].contains(&error.kind()) => {
            read_shards(folder, &weights, options).unwrap_or_default()
        }
        _ => None,
    };
    let Some(mut joined) = joined else { return finished };
    if is_adapter {
        let saved = finished.ok().flatten().map(|stub| stub.tensors);
        join::keep_adapter(&mut joined, &saved.unwrap_or_default())?;
    }
    let stubs = list(weights.iter().filter(|name| is_finished(name)));
    let message = format!("read the trainer's shards, because no whole model is in {stubs}");
    joined.notices.push(Notice::note(message).with_code("stub-passed-over"));
    Ok(Some(joined))
}

/// Whether it lacks its weights' values, or their shapes.
fn is_stub(model: &Checkpoint) -> bool {
    let has_matrix = model.tensors.iter().any(|(_, tensor)| tensor.shape().len() > 1);
    !has_matrix || join::not_gathered(model).is_some()
}

fn parameters(model: &Checkpoint) -> u64 {
    model.tensors.iter().map(|(_, tensor)| tensor.element_count()).fold(0, u64::saturating_add)
}

/// `weights` are the files at the top of the folder that may be such.
fn read_shards(
    folder: &dyn Folder,
    weights: &[String],
    options: &ReadOptions,
) -> Result<Option<Checkpoint>> {
    if let Some(joined) = join::open(folder, options, READERS)? {
        return Ok(Some(as_torch(joined)));
    }
    // People delete the shards once they have a model, and leave the file that names their folder.
    if !weights.is_empty() && !has_nested_shards(folder)? {
        return Ok(None);
    }
    if let Some(joined) = join::open_nested(folder, options, READERS)? {
        return Ok(Some(as_torch(joined)));
    }
    let Some(path) = join::nested_model_file(folder, &options.limits)? else { return Ok(None) };
    match folder.open(&path)? {
        Some(file) => Format::Torch.read(file, None, options).map(Some),
        None => Ok(None),
    }
}

fn has_nested_shards(folder: &dyn Folder) -> Result<bool> {
    let has_shards = |under: &String| {
        folder.list(under).unwrap_or_default().iter().any(|name| join::is_shard(name))
    };
    Ok(folder.sub_folders()?.iter().any(has_shards))
}

fn tell_of_others(mut joined: Checkpoint, weights: &[String]) -> Checkpoint {
    // Ranks' files may also be known by their numbers alone.
    let is_numbered = |name: &str| name.contains(|c: char| c.is_ascii_digit());
    let others = list(weights.iter().filter(|name| !is_numbered(name)));
    if !others.is_empty() {
        let message = format!("read only the trainer's shards; the folder also has {others}");
        joined.notices.push(Notice::note(message).with_code("other-weights"));
    }
    joined
}

/// The folder as its model sees it. verl keeps the config and the tokenizer one level down.
pub(super) fn with_model_files(folder: Arc<dyn Folder>) -> Result<Arc<dyn Folder>> {
    const UNDER: &str = "huggingface";
    const TEMPLATES: &str = "additional_chat_templates";
    let own = folder.list("")?;
    if !own.iter().any(|name| name.starts_with("model_world_size_")) {
        return Ok(folder);
    }
    let mut paths = folder.list(UNDER)?;
    let templates = folder.list(&format!("{UNDER}/{TEMPLATES}"))?;
    paths.extend(templates.iter().map(|name| format!("{TEMPLATES}/{name}")));

    let mut files = Files::new(folder.clone());
    for path in paths {
        let below = format!("{UNDER}/{path}");
        if !own.contains(&path) && !is_weights(&path) && !folder.links_outside(&below) {
            files.replace(&path, folder.require(&below)?);
        }
    }
    Ok(Arc::new(files))
}

/// The joined model, if the file `name` stands for the shards beside it.
pub(super) fn read_named(
    folder: &dyn Folder,
    name: &str,
    options: &ReadOptions,
) -> Result<Option<Checkpoint>> {
    Ok(join::open_named(folder, name, options, READERS)?.map(as_torch))
}

fn as_torch(mut checkpoint: Checkpoint) -> Checkpoint {
    if checkpoint.format.is_empty() {
        checkpoint.format = Format::Torch.name();
    }
    checkpoint
}

#[cfg_attr(not(feature = "torch"), expect(unused_variables, reason = "there is no reader"))]
fn read_plain(source: Arc<dyn Source>, range: Range<u64>, limits: &Limits) -> Result<PlainFile> {
    let read = cfg_select! {
        feature = "torch" => tensorferry_torch::read_plain(source.clone(), range, limits),
        _ => Err(Format::Torch.not_built()),
    };
    diagnosed(read, &source)
}

#[cfg_attr(not(feature = "torch"), expect(unused_variables, reason = "there is no reader"))]
fn read_tables(
    source: Arc<dyn Source>,
    limits: &Limits,
    tables: &[&str],
    visit: &mut VisitEntry<'_>,
) -> Result<Vec<Callable>> {
    let read = cfg_select! {
        feature = "torch" => tensorferry_torch::read_tables(source.clone(), limits, tables, visit),
        _ => Err(Format::Torch.not_built()),
    };
    diagnosed(read, &source)
}

/// One rank's file may be a Git LFS pointer or an error page, like any other download.
fn diagnosed<T>(read: Result<T>, source: &Arc<dyn Source>) -> Result<T> {
    match read {
        Err(error)
            if error.kind() != ErrorKind::Unsupported && Format::detect(source)?.is_none() =>
        {
            Err(diagnose::explain(&**source))
        }
        other => other,
    }
}
