//! LoRA adapters, as peft saves them.
//!
//! An adapter has two thin matrices for each weight that it changes, whose product is added to that
//! weight. It may also have whole tensors that replace the base's, and a tokenizer. It goes through
//! three stages:
//!
//! 1. [`config`] and [`contents`] read it, and refuse what they do not know.
//! 2. [`fit`] finds the base's tensor for each pair of matrices, and turns the pair to match it.
//! 3. [`merge`] puts the sums in the base. Or [`low_rank_changes`] hands the pairs on as they are,
//!    for a format that has adapters of its own, and [`mod@follow`] takes them through a recipe.

mod config;
mod contents;
mod experts;
mod fit;
mod follow;
mod merge;
mod names;
mod probe;
mod vocabulary;

use tensorferry_store::text::folded_list;
use tensorferry_store::{Error, Folder, Result, Tensor, TensorStore};

use self::config::Config;
use self::contents::Contents;
pub use self::fit::Change;
pub use self::follow::{Factors, follow};
pub use self::merge::merge_adapter;
use self::names::Names;
use self::vocabulary::Vocabulary;
use tensorferry_store::Model;

/// How many values are compared at a time.
const COMPARED_AT_ONCE: usize = 1 << 18;

/// Whether these are an adapter's tensors, and not a whole model's.
pub fn is_adapter(model: &Model) -> Result<bool> {
    let mut names = model.tensors.names().peekable();
    if names.peek().is_none() {
        return Ok(false);
    }
    // A merged model's folder often keeps the adapter's config, so that alone does not tell.
    let is_wrapped = names.all(|name| name.starts_with("base_model.") || name.contains(".lora_"));
    Ok(is_wrapped && model.files.open(config::FILE)?.is_some())
}

/// The error for an adapter where a whole model is needed. It names the base, and the ways on.
pub fn adapter_alone(adapter: &Model) -> Error {
    let config = adapter.json(config::FILE).ok().flatten().unwrap_or_default();
    let named = config["base_model_name_or_path"].as_str().filter(|name| !name.is_empty());
    let message = match named {
        Some(base) => format!("it is an adapter for `{base}`, and not a whole model"),
        None => "it is an adapter, and not a whole model".to_owned(),
    };
    let base = match named {
        // `owner/name` is a repository, unless it is a folder here.
        Some(base) if is_repository(base) => format!("hf://{base}"),
        Some(base) => base.to_owned(),
        None => "BASE".to_owned(),
    };
    let path = adapter.path();
    Error::invalid(message).in_file(path).with_help(format!(
        "name its base with `options.base = {base}`, which merges it or makes an adapter for the runtime; \
         or give the base as the input, with `options.lora = {path}`"
    ))
}

fn is_repository(name: &str) -> bool {
    name.matches('/').count() == 1
        && !name.starts_with(['/', '.', '~'])
        && !std::path::Path::new(name).exists()
}

/// An adapter that is nothing but products to add.
#[derive(Debug)]
pub struct LowRankChanges {
    /// The config's `lora_alpha`. It is part of each change's scale already.
    pub alpha: f64,
    /// What to add to the base's tensors.
    pub changes: Vec<Change>,
}

/// What `adapter` adds to the tensors of `base`. It fails if the adapter does anything else.
pub fn low_rank_changes(base: &Model, adapter: &Model) -> Result<LowRankChanges> {
    only_low_rank(base, adapter).map_err(|error| error.in_file(adapter.path()))
}

fn only_low_rank(base: &Model, adapter: &Model) -> Result<LowRankChanges> {
    let refuse = |what: &str| {
        Err(Error::unsupported(format!("an adapter for llama.cpp cannot hold {what}")).with_help(
            format!("merge it instead, with {} as the input and `options.lora`", base.path()),
        ))
    };
    let config = Config::read(adapter)?;
    let contents = Contents::read(adapter, &config)?;
    if config.is_dora {
        return refuse("DoRA's magnitudes (`use_dora`)");
    }
    if contents.pairs.iter().any(|pair| pair.bias.is_some()) {
        return refuse("biases (`lora_bias`)");
    }
    if !contents.token_rows.is_empty() {
        return refuse("trained tokens (`trainable_token_indices`)");
    }

    let mut base = base.clone();
    let vocabulary = Vocabulary::split_tie(&mut base, &contents)?;
    let names = Names::of(&base)?;
    // peft saves an embedding along with its pair, though it has not changed.
    let mut replaced = Vec::new();
    for whole in &contents.wholes {
        match names.find(&whole.name)? {
            Some(name) if are_equal(&base.tensors.tensor(name)?, &whole.tensor)? => {}
            _ => replaced.push(&whole.name),
        }
    }
    if !replaced.is_empty() {
        let names = folded_list(replaced);
        return refuse(&format!(
            "whole tensors (`modules_to_save`, `bias` or new tokens): {names}"
        ));
    }
    let changes = fit::changes(&base, &names, &config, &contents)?;
    if let Some(change) = changes.iter().find(|change| vocabulary.is_tied(&change.tensor)) {
        return refuse(&format!("a change to `{}`, which the base has tied", change.tensor));
    }
    Ok(LowRankChanges { alpha: config.alpha, changes })
}

/// Whether `saved` is `original`, in the same or a wider dtype.
fn are_equal(original: &Tensor, saved: &Tensor) -> Result<bool> {
    if original.shape() != saved.shape() || !original.dtype().is_float() {
        return Ok(false);
    }
    for region in original.regions(COMPARED_AT_ONCE) {
        if *original.read_region::<f32>(&region)? != *saved.read_region::<f32>(&region)? {
            return Ok(false);
        }
    }
    Ok(true)
}
