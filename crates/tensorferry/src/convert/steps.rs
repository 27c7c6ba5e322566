//! From the model as it was opened to the one that the recipes are given.
//!
//! The arithmetic is in `tensorferry_steps`. This module has the order, and what each step is asked.

use tensorferry_remap::InputKind;
use tensorferry_steps as steps;
use tensorferry_store::Folder;

use super::chain::{Chain, runtime_of};
use super::{adapters, mean, same};
use crate::{Model, Recipe, Result};

/// Takes a model and gives one. It does nothing unless the options or the model call for it.
type Step = fn(Model, &mut Chain<'_>) -> Result<Model>;

const STEPS: [Step; 6] = [
    keep_values,
    use_given_config,
    same::check_output,
    change_weights,
    dequantize_for_target,
    filter,
];

/// The steps that make other weights.
const CHANGES: [Step; 7] = [
    multiply_scales_in,
    mean::average,
    adapters::merge_wrapped,
    leave_metas_layout,
    leave_torchtitans_layout,
    dequantize,
    adapters::merge,
];

/// The recipe that brings Meta's and Mistral's own layout to that of transformers.
const FROM_META: &str = "meta";
/// The one that does so for torchtitan's, which has Meta's names beside transformers' config.
const FROM_TORCHTITAN: &str = "torchtitan";

/// The codes with which a reader says that it has only the tensors of a pickle.
const VALUES_LEFT_OUT: [&str; 3] = ["outside-root", "plain-values-left-out", "inside-objects"];

/// Runs every step on `model`.
pub(super) fn run(model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    run_all(&STEPS, model, chain)
}

fn change_weights(model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    let options = chain.job.options;
    chain.changes_codes = same::changes_weights(options) && steps::has_codes(&model);
    if chain.job.keeps_scheme && same::changes_weights(options) {
        return steps::keeping_scheme(&model, |plain| run_all(&CHANGES, plain, chain));
    }
    run_all(&CHANGES, model, chain)
}

fn run_all(steps: &[Step], mut model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    for step in steps {
        // A flaw is refused as soon as it is known, before it causes some error further on.
        model = step(model, chain)?;
        model = chain.request.accept(model)?;
    }
    Ok(model)
}

/// The base that an adapter is to be applied to as it runs, which is therefore not merged.
pub(super) fn prepare_base(base: Model, chain: &mut Chain<'_>) -> Result<Model> {
    steps::unquantised(with_whole_weights(use_given_config(chain.request.accept(base)?, chain)?)?)
}

fn multiply_scales_in(model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    if same::changes_weights(chain.job.options) { with_whole_weights(model) } else { Ok(model) }
}

/// `model` with whatever its runtime keeps beside a weight multiplied into that.
pub(super) fn with_whole_weights(model: Model) -> Result<Model> {
    match runtime_of(&model) {
        Some(runtime) => runtime.multiply_scales_in(model),
        None => Ok(model),
    }
}

/// The reader's word on what it left out is for a conversion that takes only the tensors.
fn keep_values(mut model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    if chain.job.options.keep_values {
        model.notices.retain(|notice| !VALUES_LEFT_OUT.contains(&notice.code()));
    }
    Ok(model)
}

/// Puts the further input `config` in the place of the model's own, for all that reads a config.
fn use_given_config(mut model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    let job = chain.job;
    if let Some((_, path)) = job.options.with.iter().find(|(name, _)| name == "config")
        && let (input, _) = job.opener.open_input(path, InputKind::Json)?
        && let Some(file) = input.file
    {
        model.files.replace("config.json", file);
    }
    Ok(model)
}

fn leave_metas_layout(model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    let is_needed = chain.chooses_first_recipe() && chain.target.needs_architecture();
    if !is_needed || model.files.open("params.json")?.is_none() {
        return Ok(model);
    }
    let recipe = Recipe::built_in(FROM_META)?;
    if !recipe.detects(&chain.job.request().inputs(&model))? {
        return Ok(model);
    }
    let model = chain.run_early(&recipe, model)?;
    use_given_config(model, chain)
}

fn leave_torchtitans_layout(model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    // A folder gets the config, and transformers would then find none of the weights.
    let gets_config = chain.wants_whole_model && model.files.owns("config.json");
    if !chain.chooses_first_recipe() || !(gets_config || chain.target.needs_architecture()) {
        return Ok(model);
    }
    let recipe = Recipe::built_in(FROM_TORCHTITAN)?;
    if !recipe.detects(&chain.job.request().inputs(&model))? {
        return Ok(model);
    }
    chain.run_early(&recipe, model)
}

fn dequantize(model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    if !chain.job.options.dequantize {
        return Ok(model);
    }
    let whole = with_whole_weights(model.clone())?;
    let had_scales = whole.tensors.len() < model.tensors.len();
    if had_scales { Ok(whole) } else { steps::dequantize(model) }
}

fn dequantize_for_target(model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    chain.target.dequantize(model, &chain.request)
}

fn filter(model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    chain.job.options.filter.apply(model)
}
