//! Merging adapters: which there are, and at which point each one fits the model.
//!
//! An adapter has transformers' names or a runtime's, and so has its base. Where the two agree, it is
//! merged at once. A runtime's model that is about to be converted back takes its adapters after that
//! recipe. One that stays in its layout has their changes carried into it.

use tensorferry_diffusion::{is_lora_for, merge_lora};
use tensorferry_steps::adapter::{Adapter, Recipes, Scope, adapter_beside, unmerged_adapter};
use tensorferry_steps::unquantised;
use tensorferry_store::Folder;
use tensorferry_target::{Target, Transformers};

use super::chain::{Chain, runtime_of};
use super::destination::Destination;
use super::identity;
use super::job::Job;
use super::route::Route;

use crate::{Error, Model, Notice, Opener, Result};

const CONFIG: &str = "adapter_config.json";

/// The step for a model that peft has wrapped. A recipe that the user names sees it as it is.
pub(super) fn merge_wrapped(model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    if chain.chooses_first_recipe() { tensorferry_steps::merge_wrapped(model) } else { Ok(model) }
}

/// The step for the adapters that the options name.
pub(super) fn merge(mut model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    let job = chain.job;
    let mut adapters = all(chain.adapter, job)?;
    let sources: Vec<Model> = adapters.iter().map(|(adapter, _)| adapter.source.clone()).collect();
    settle_adapter_beside(&mut model, &sources)?;
    if adapters.is_empty() {
        return Ok(model);
    }

    // An image model's LoRA sees to its base's scheme and layout itself.
    if !adapters.iter().any(|(adapter, _)| is_lora_for(&model, adapter)) {
        model = unquantised(model)?;
        if is_about_to_be_reversed(&model, chain)? {
            let own = runtime_of(&model).map(Target::name);
            let last_native = adapters.iter().rposition(|(adapter, _)| adapter.runtime == own);
            chain.has_native_adapter = last_native.is_some();
            chain.unmerged = adapters.split_off(last_native.map_or(0, |last| last + 1));
        }
    }
    for (adapter, scale) in &adapters {
        model = merge_one(model, adapter, *scale, job)?;
    }
    if job.shares.is_none() {
        identity::of_fine_tune(&mut model, &sources, job.options)?;
    }
    Ok(model)
}

/// The job's adapters, after `input` if the conversion's input is one, and their scales.
pub(super) fn all(input: Option<&Model>, job: &Job<'_>) -> Result<Vec<(Adapter, f64)>> {
    if let Some(shares) = &job.shares {
        return Ok(shares.clone());
    }
    let (options, opener) = (job.options, &job.opener);
    let mut adapters = Vec::new();
    if let Some(input) = input {
        adapters.push(read(input.clone(), opener)?);
    }
    for path in &options.lora {
        adapters.push(read(opener.open(path)?, opener)?);
    }
    let scales = options.lora_scales.iter().copied().chain(std::iter::repeat(1.0));
    Ok(adapters.into_iter().zip(scales.map(|own| own * options.lora_scale)).collect())
}

/// `base` with the names and layouts that `adapter` has.
pub(super) fn in_layout_of(adapter: &Adapter, base: Model, chain: &Chain<'_>) -> Result<Model> {
    if is_lora_for(&base, adapter) || !chain.chooses_first_recipe() {
        return Ok(base);
    }
    match Route::new(&base, adapter.runtime, &chain.job.options.builtins)? {
        Some(route) => route.reverse(&base, Scope::Whole),
        None => Ok(base),
    }
}

/// Refuses to write a merged model where transformers would find an adapter, and apply it again.
pub(super) fn check_destination(
    model: &Model,
    chain: &Chain<'_>,
    destination: &Destination,
) -> Result<()> {
    let is_merged = model.notices.iter().any(|notice| notice.code() == "adapter-merged");
    if (!is_merged && chain.unmerged.is_empty()) || chain.target.name() != Transformers.name() {
        return Ok(());
    }
    let path = &destination.path;
    let is_loaded = path.file_stem().is_some_and(|it| it == "model" || it == "pytorch_model");
    let folder = match path.parent() {
        _ if destination.is_folder => path.as_path(),
        Some(parent) if is_loaded => parent,
        _ => return Ok(()),
    };
    if !folder.join(CONFIG).exists() {
        return Ok(());
    }
    let message = "the output's folder has an adapter, which transformers would apply once more";
    Err(Error::invalid(message).in_file(path.display()).with_help("write it to a new folder"))
}

/// The flaw of an adapter that was trained in a runtime which misreads its base, if the `notices` of
/// the reverse recipe say that it does.
pub(super) fn trained_on_another(notices: &[Notice]) -> Option<Notice> {
    let misread = notices.iter().find(|notice| notice.code() == "check:misread")?;
    Some(Notice::inexact(format!(
        "{}, and an adapter that was trained on it does not fit the model that the config describes",
        misread.message
    )))
}

/// The adapter that `opened` is, or that lies in its folder if it is a whole model.
fn read(opened: Model, opener: &Opener) -> Result<Adapter> {
    let Some(name) = adapter_beside(&opened)? else { return Adapter::read(&opened) };
    let folder: &dyn Folder = &opened.files;
    let mut adapter = opener.open_source(folder.require(name)?)?;
    adapter.name.clone_from(&opened.name);
    adapter.files.replace(CONFIG, folder.require(CONFIG)?);
    Adapter::read(&adapter)
}

/// An adapter in the model's own folder is a flaw, unless it is among those to be merged.
fn settle_adapter_beside(model: &mut Model, adapters: &[Model]) -> Result<()> {
    let Some(flaw) = unmerged_adapter(model)? else { return Ok(()) };
    let config = model.json(CONFIG)?;
    let mut is_named = false;
    for adapter in adapters {
        is_named |= adapter.json(CONFIG)? == config;
    }
    if !is_named {
        model.notify(flaw);
    }
    model.files.remove(CONFIG);
    Ok(())
}

/// Whether the first recipe will take `model` out of a runtime's layout.
fn is_about_to_be_reversed(model: &Model, chain: &Chain<'_>) -> Result<bool> {
    if chain.chooses_first_recipe() {
        return Ok(chain.reverse_recipe(model)?.is_some());
    }
    Ok(runtime_of(model).is_some() && chain.job.options.reverse && !chain.job.recipes.is_empty())
}

/// `model`, in whichever layout it has, with one adapter merged into it.
pub(super) fn merge_one(
    mut model: Model,
    adapter: &Adapter,
    scale: f64,
    job: &Job<'_>,
) -> Result<Model> {
    if is_lora_for(&model, adapter) {
        return merge_lora(model, adapter, scale);
    }
    model = unquantised(model)?;
    match Route::new(&model, adapter.runtime, &job.options.builtins) {
        Ok(Some(route)) => adapter.merge_through(model, &route, scale),
        Ok(None) => adapter.merge_into(model, scale),
        // A file that no recipe knows may have kept the names that the model had.
        Err(error) if adapter.runtime.is_none() => adapter.merge_into(model, scale).or(Err(error)),
        Err(error) => Err(error),
    }
}
