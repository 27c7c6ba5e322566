//! Finding the weights in a folder.

use std::collections::BTreeSet;
use std::path::Path;

use tensorferry_steps::join;
use tensorferry_store::shards::{self, whole_name};
use tensorferry_store::text::list;
use tensorferry_store::{Folder, ReadOptions, json};

use super::{alone, read_file};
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
/// The names that trainers give a whole model which no loader is to read.
const OF_TRAINERS: [&str; 3] =
    ["consolidated.00.pth", "pytorch_model_fsdp.bin", "mp_rank_00_model_states.pt"];
/// Otherwise, the endings to look for, best first.
const ENDINGS: [&[&str]; 8] = [
    &[".index.json"],
    &[".safetensors", ".sft"],
    &[".pt", ".pth", ".ckpt", ".pth.tar"],
    &[".pdparams"],
    &[".gguf"],
    &[".bin", ".ggml"],
    &["weights.npz", "model.npz", "params.npz"],
    &[".onnx"],
];
/// The names that diffusers and PEFT give the weights.
const LIBRARY_STEMS: [&str; 2] = ["diffusion_pytorch_model", ADAPTER_STEM];
pub(super) const ADAPTER_STEM: &str = "adapter_model";
/// The key by which a config tells transformers to load another file than the usual one.
pub(crate) const WEIGHTS_KEY: &str = "transformers_weights";
/// What a trainer leaves beside the weights.
const TRAINING_STATE: [&str; 5] =
    ["training_args", "optimizer", "scheduler", "rng_state", "scaler"];

/// Whether a file of this name holds tensors, or is the index of such files.
pub(crate) fn is_weights(name: &str) -> bool {
    // numpy's files hold all kinds of data, so only a few names mean weights.
    let is_numpy = [".npz", ".npy"].iter().any(|ending| name.ends_with(ending));
    Format::from_extension(Path::new(name)).is_some() && !is_numpy
        || name.contains(".index.") && name.ends_with(".json")
        || ENDINGS.concat().iter().any(|ending| name.ends_with(ending))
}

pub(crate) fn is_training_state(name: &str) -> bool {
    TRAINING_STATE.iter().any(|state| name.starts_with(state))
}

/// The files at the top of `folder` that may be the model.
pub(super) fn weights(folder: &dyn Folder) -> Result<Vec<String>> {
    let mut names = folder.list("")?;
    names.retain(|name| is_weights(name) && !name.starts_with('.') && !is_training_state(name));
    Ok(names)
}

/// Whether some library's loader would take a file of this name for the model, or for a part of it.
pub(crate) fn is_finished(name: &str) -> bool {
    let whole = whole_name(name);
    let plain = without_variant(&whole).unwrap_or(whole);
    let is_librarys = |stem: &&str| plain.strip_prefix(stem).is_some_and(|it| it.starts_with('.'));
    is_weights(name)
        && (name.ends_with(".index.json")
            || STANDARD.contains(&plain.as_str())
            || plain == "consolidated.safetensors"
            || LIBRARY_STEMS.iter().any(is_librarys))
}

/// Whether a loader would find a model among the folder's `weights`.
pub(super) fn has_finished_model(
    folder: &dyn Folder,
    weights: &[String],
    options: &ReadOptions,
) -> Result<bool> {
    Ok(weights.iter().any(|name| is_finished(name))
        || !weights.is_empty() && Search::new(folder, options)?.named_by_config()?.is_some())
}

/// The weights' name without its extension, in a folder of diffusers or PEFT, whose loaders insist on it.
pub(crate) fn library_stem(folder: &dyn Folder) -> Result<Option<&'static str>> {
    let names = folder.list("")?;
    let has = |stem: &&str| names.iter().any(|name| name.starts_with(stem) && is_weights(name));
    let is_standard = names.iter().any(|name| STANDARD.contains(&name.as_str()));
    Ok(LIBRARY_STEMS.into_iter().find(has).filter(|_| !is_standard))
}

/// The name without the word by which diffusers marks a variant, such as `fp16`, if it has one.
pub(crate) fn without_variant(name: &str) -> Option<String> {
    const STEMS: [&str; 2] = ["model", "pytorch_model"];
    match name.split('.').collect::<Vec<_>>()[..] {
        [stem, _, extension] if LIBRARY_STEMS.contains(&stem) || STEMS.contains(&stem) => {
            Some(format!("{stem}.{extension}"))
        }
        _ => None,
    }
}

/// Reads the weights that the folder's own loader would, and says which others it has.
pub(super) fn read(folder: &dyn Folder, options: &ReadOptions) -> Result<Option<Checkpoint>> {
    let mut search = Search::new(folder, options)?;
    let stale_index = search.forget_stale_index()?;
    let found = search.best_files()?;
    if found.is_empty() {
        return Ok(None);
    }
    let mut checkpoint = search.read(&found)?;
    let mut chosen = found[0].to_owned();
    if let Some(whole) = search.whole_beside_index(&chosen, &checkpoint)? {
        (chosen, checkpoint) = (whole_name(&chosen), whole);
    }
    if let Some(index) = stale_index {
        let message = format!("passed over {index}, whose shards are gone");
        checkpoint.notices.push(Notice::note(message).with_code("stale-index"));
    }
    checkpoint.notices.extend(search.tell_of_others(&chosen)?);
    Ok(Some(checkpoint))
}

struct Search<'a> {
    folder: &'a dyn Folder,
    options: &'a ReadOptions,
    /// The files that may be weights.
    names: Vec<String>,
}

impl<'a> Search<'a> {
    fn new(folder: &'a dyn Folder, options: &'a ReadOptions) -> Result<Self> {
        Ok(Self { folder, options, names: weights(folder)? })
    }

    fn has(&self, name: &str) -> bool {
        self.names.iter().any(|other| other == name)
    }

    fn files_in(&self, index: &str) -> Result<BTreeSet<String>> {
        let files = shards::files_in_index(&*self.folder.require(index)?, &self.options.limits)?;
        Ok(files.iter().map(|path| path.trim_start_matches("./").to_owned()).collect())
    }

    /// Saving one file over shards deletes them and leaves their index.
    fn forget_stale_index(&mut self) -> Result<Option<String>> {
        let is_rival = |name: &String| name.ends_with(".index.json") && self.has(&whole_name(name));
        let Some(place) = self.names.iter().position(is_rival) else { return Ok(None) };
        if self.files_in(&self.names[place])?.iter().any(|shard| self.has(shard)) {
            return Ok(None);
        }
        Ok(Some(self.names.remove(place)))
    }

    /// The file that the config's `transformers_weights` names.
    fn named_by_config(&self) -> Result<Option<&str>> {
        let Some(config) = self.folder.open("config.json")? else { return Ok(None) };
        // A damaged config is reported by whatever needs its settings.
        let config = json::read_tree(&*config, &self.options.limits).unwrap_or_default();
        let Some(named) = config[WEIGHTS_KEY].as_str() else { return Ok(None) };
        match self.names.iter().find(|name| *name == named) {
            Some(name) => Ok(Some(name)),
            None => Err(Error::not_found(format!(
                "config.json has `{WEIGHTS_KEY}` = `{named}`, and the folder has no such weights"
            ))
            .in_file(self.folder.name())
            .with_help("fetch that file, remove the key, or name the file that you mean")),
        }
    }

    /// The files of the one checkpoint to read, or none.
    fn best_files(&self) -> Result<Vec<&str>> {
        if let Some(name) = self.named_by_config()?.or(STANDARD.into_iter().find(|n| self.has(n))) {
            return Ok(vec![name]);
        }
        let mut candidates: Vec<&str> = self.names.iter().map(String::as_str).collect();
        if candidates.iter().any(|name| is_finished(name)) {
            candidates.retain(|name| is_finished(name));
        } else if let Some(name) = OF_TRAINERS.into_iter().find(|name| self.has(name)) {
            return Ok(vec![name]);
        }
        for endings in ENDINGS {
            let mut found = candidates.clone();
            found.retain(|name| endings.iter().any(|ending| name.ends_with(ending)));
            found.retain(|name| without_variant(name).is_none_or(|plain| !self.has(&plain)));
            let Some(first) = found.first() else { continue };
            if found.iter().any(|name| whole_name(name) != whole_name(first)) {
                let message = format!("the folder has several checkpoints: {}", list(&found));
                let error = Error::invalid(message).in_file(self.folder.name());
                return Err(error.with_help("name the one that you mean"));
            }
            return Ok(found);
        }
        Ok(Vec::new())
    }

    fn read(&self, found: &[&str]) -> Result<Checkpoint> {
        let read = |name: &str| -> Result<Checkpoint> {
            Ok(read_file(self.folder.require(name)?, self.folder, name, self.options)?.0)
        };
        let whole = whole_name(found[0]);
        if found.contains(&whole.as_str()) {
            let mut checkpoint = read(&whole)?;
            alone::mark(&mut checkpoint, self.folder, &whole, self.options);
            return Ok(checkpoint);
        }
        match shards::parse_part_name(found[0]) {
            // Shards without an index: their names say how many there are.
            Some((_, _, count))
                if !Format::from_extension(Path::new(&whole))
                    .is_some_and(Format::splits_itself) =>
            {
                self.folder.will_open(found);
                let parts = (0..count).map(|index| read(&shards::part_name(&whole, index, count)));
                let joined = shards::join(parts, &self.options.limits);
                joined.map_err(|error| error.in_file(self.folder.name()))
            }
            _ => read(found[0]),
        }
    }

    /// The whole file of the index's name, which transformers prefers, if the folder has that too.
    /// It fails unless that is the same model as the `sharded` one.
    fn whole_beside_index(&self, index: &str, sharded: &Checkpoint) -> Result<Option<Checkpoint>> {
        let name = whole_name(index);
        let is_rival = index.ends_with(".index.json") && self.has(&name);
        if !is_rival || self.named_by_config()?.is_some() || self.files_in(index)?.contains(&name) {
            return Ok(None);
        }
        let whole = self.read(&[&name])?;
        if join::are_copies(&whole.tensors, &sharded.tensors)? {
            return Ok(Some(whole));
        }
        Err(Error::invalid(format!("{name} and the shards in {index} are different models"))
            .in_file(self.folder.name())
            .with_help("remove whichever is out of date, or name the file that you mean"))
    }

    /// A note of the weights that are left unread, when `chosen` is read.
    fn tell_of_others(&self, chosen: &str) -> Result<Option<Notice>> {
        let mut others: Vec<&String> = self.names.iter().filter(|name| *name != chosen).collect();
        if chosen.ends_with(".index.json") {
            let shards = self.files_in(chosen)?;
            others.retain(|name| !shards.contains(*name));
        } else if shards::parse_part_name(chosen).is_some() {
            others.retain(|name| whole_name(name) != whole_name(chosen));
        }
        if others.is_empty() {
            return Ok(None);
        }
        let message = format!("read only {chosen}; the folder also has {}", list(others));
        Ok(Some(Notice::note(message).with_code("other-weights")))
    }
}
