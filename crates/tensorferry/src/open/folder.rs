//! Finding the weights in a folder.

use std::collections::HashSet;
use std::path::Path;

use tensorferry_store::text::list;
use tensorferry_store::{Folder, ReadOptions, shards};

use super::read_file;
use crate::{Checkpoint, Error, Format, Notice, Result};

/// The names that frameworks give the weights, best first.
const STANDARD: [&str; 6] = [
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "model_state.pdparams.index.json",
    "model_state.pdparams",
];
/// Otherwise, the endings to look for, best first.
const ENDINGS: [&[&str]; 6] = [
    &[".index.json"],
    &[".safetensors", ".sft"],
    &[".pt", ".pth", ".ckpt", ".pth.tar"],
    &[".pdparams"],
    &[".gguf"],
    &[".bin", ".ggml"],
];
/// The names that diffusers and PEFT give the weights.
const LIBRARY_STEMS: [&str; 2] = ["diffusion_pytorch_model", "adapter_model"];
/// What a trainer leaves beside the weights.
const TRAINING_STATE: [&str; 5] =
    ["training_args", "optimizer", "scheduler", "rng_state", "scaler"];

/// Whether a file of this name holds tensors, or is the index of such files.
pub(crate) fn is_weights(name: &str) -> bool {
    Format::from_extension(Path::new(name)).is_some()
        || name.contains(".index.") && name.ends_with(".json")
        || ENDINGS.concat().iter().any(|ending| name.ends_with(ending))
}

pub(crate) fn is_training_state(name: &str) -> bool {
    TRAINING_STATE.iter().any(|state| name.starts_with(state))
}

/// The weights' name without its extension, in a folder of diffusers or PEFT, whose loaders insist on it.
pub(crate) fn library_stem(folder: &dyn Folder) -> Result<Option<&'static str>> {
    let names = folder.list("")?;
    let has = |stem: &&str| names.iter().any(|name| name.starts_with(stem) && is_weights(name));
    let is_standard = names.iter().any(|name| STANDARD.contains(&name.as_str()));
    Ok(LIBRARY_STEMS.into_iter().find(has).filter(|_| !is_standard))
}

/// The name of the checkpoint that a file is, is a part of, or is the index of.
pub(crate) fn whole_name(name: &str) -> String {
    shards::parse_part_name(name)
        .map_or_else(|| name.trim_end_matches(".index.json").to_owned(), |(whole, ..)| whole)
}

/// The names in quotes in an index, among which are its shards', whatever it calls them.
fn named_in(index: &str, folder: &dyn Folder, options: &ReadOptions) -> Result<HashSet<String>> {
    let text = folder.require(index)?.read_text(&options.limits)?;
    Ok(text.split('"').filter(|quoted| quoted.contains('.')).map(str::to_owned).collect())
}

/// The name without the word by which diffusers marks a variant, such as `fp16`, if it has one.
fn without_variant(name: &str) -> Option<String> {
    match name.split('.').collect::<Vec<_>>()[..] {
        [stem, _, extension] if LIBRARY_STEMS.contains(&stem) => {
            Some(format!("{stem}.{extension}"))
        }
        _ => None,
    }
}

pub(super) fn read(folder: &dyn Folder, options: &ReadOptions) -> Result<Option<Checkpoint>> {
    let mut names = folder.list("")?;
    names.retain(|name| is_weights(name) && !name.starts_with('.') && !is_training_state(name));
    // Saving one file over shards deletes them and leaves their index.
    let mut stale = None;
    if let Some(index) =
        names.iter().find(|name| name.ends_with(".index.json") && names.contains(&whole_name(name)))
    {
        let shards = named_in(index, folder, options)?;
        stale = names.iter().all(|name| !shards.contains(name)).then(|| index.clone());
    }
    names.retain(|name| Some(name) != stale.as_ref());
    let with_ending = |endings: &[&str]| -> Vec<&str> {
        names
            .iter()
            .map(String::as_str)
            .filter(|name| endings.iter().any(|ending| name.ends_with(ending)))
            .collect()
    };
    let standard = STANDARD.into_iter().find(|standard| names.iter().any(|name| name == standard));
    let Some(mut found) = standard
        .map(|name| vec![name])
        .or_else(|| ENDINGS.into_iter().map(with_ending).find(|found| !found.is_empty()))
    else {
        return Ok(None);
    };
    found.retain(|name| without_variant(name).is_none_or(|plain| !names.contains(&plain)));
    let whole = whole_name(found[0]);
    if found.iter().any(|name| whole_name(name) != whole) {
        return Err(Error::invalid(format!(
            "the folder has several checkpoints: {}",
            list(&found)
        ))
        .in_file(folder.name())
        .with_help("name the one that you mean"));
    }

    let read =
        |name: &str| Ok::<_, Error>(read_file(folder.require(name)?, folder, name, options)?.0);
    let mut checkpoint = match shards::parse_part_name(found[0])
        .filter(|_| !found.contains(&whole.as_str()))
    {
        Some((_, _, parts)) if !whole.ends_with(".gguf") => {
            // Shards without an index: their names say how many there are.
            folder.will_open(&found);
            let shards = (0..parts).map(|index| read(&shards::part_name(&whole, index, parts)));
            shards::join(shards, &options.limits).map_err(|error| error.in_file(folder.name()))?
        }
        Some(_) => read(found[0])?,
        None => read(if found.len() == 1 { found[0] } else { &whole })?,
    };
    let is_index = found[0].ends_with(".index.json");
    let mut others: Vec<&String> = names
        .iter()
        .filter(|name| whole_name(name) != whole || is_index && **name == whole)
        .collect();
    if is_index && !others.is_empty() {
        let shards = named_in(found[0], folder, options)?;
        others.retain(|name| !shards.contains(*name));
    }
    if is_index && others.contains(&&whole) {
        checkpoint.notices.push(Notice::warning(format!(
            "read the shards, but transformers would load {whole}; remove whichever is out of date"
        )));
        others.retain(|name| **name != whole);
    }
    checkpoint.notices.extend(
        stale.map(|index| Notice::note(format!("passed over {index}, whose shards are gone"))),
    );
    if !others.is_empty() {
        checkpoint.notices.push(Notice::note(format!(
            "read only {}; the folder also has {}",
            found[0],
            list(others)
        )));
    }
    Ok(Some(checkpoint))
}
