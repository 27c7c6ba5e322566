//! Merging adapters: which there are, and at which point each one fits the model.
//!
//! An adapter has transformers' names or a runtime's, and so has its base. Where the two agree, it is
//! merged at once. A runtime's model that is about to be converted back takes its adapters after that
//! recipe. One that stays in its layout has their changes carried into it.

use tensorferry_remap::{Builtins, Inputs};
use tensorferry_steps::adapter::{Adapter, Recipes, Scope, adapter_beside, unmerged_adapter};
use tensorferry_store::Folder;
use tensorferry_target::{Request, Target, Transformers};

use super::chain::{Chain, runtime_of};
use super::destination::Destination;
use super::identity;
use crate::{Error, Model, Opener, Recipe, Result};

const CONFIG: &str = "adapter_config.json";

/// The variable with which a reverse recipe leaves the tokenizer out.
const WRITES_TOKENIZER: &str = "writes_tokenizer";

/// The step for a model that peft has wrapped. A recipe that the user names sees it as it is.
pub(super) fn merge_wrapped(model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    if chain.chooses_first_recipe() { tensorferry_steps::merge_wrapped(model) } else { Ok(model) }
}

/// The step for the adapters that the options name.
pub(super) fn merge(mut model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    let (options, opener) = (chain.job.options, &chain.job.opener);
    let mut adapters = Vec::new();
    if let Some(input) = chain.adapter {
        adapters.push(read(input.clone(), opener)?);
    }
    for path in &options.lora {
        adapters.push(read(opener.open(path)?, opener)?);
    }
    settle_adapter_beside(&mut model, &adapters)?;
    if adapters.is_empty() {
        return Ok(model);
    }

    let sources: Vec<Model> = adapters.iter().map(|adapter| adapter.source.clone()).collect();
    let scales = options.lora_scales.iter().copied().chain(std::iter::repeat(1.0));
    let mut adapters: Vec<_> =
        adapters.into_iter().zip(scales.map(|own| own * options.lora_scale)).collect();
    if is_about_to_be_reversed(&model, chain)? {
        let last_native = adapters.iter().rposition(|(adapter, _)| adapter.runtime.is_some());
        chain.unmerged = adapters.split_off(last_native.map_or(0, |last| last + 1));
    }
    for (adapter, scale) in &adapters {
        model = merge_one(model, adapter, *scale, chain)?;
    }
    identity::of_fine_tune(&mut model, &sources, options.name.as_deref())?;
    Ok(model)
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
fn settle_adapter_beside(model: &mut Model, adapters: &[Adapter]) -> Result<()> {
    let Some(flaw) = unmerged_adapter(model)? else { return Ok(()) };
    let config = model.json(CONFIG)?;
    let mut is_named = false;
    for adapter in adapters {
        is_named |= adapter.source.json(CONFIG)? == config;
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

fn merge_one(model: Model, adapter: &Adapter, scale: f64, chain: &Chain<'_>) -> Result<Model> {
    let runtime = match (runtime_of(&model), adapter.runtime) {
        (None, None) => return adapter.merge_into(model, scale),
        (Some(runtime), Some(own)) if runtime.name() == own => {
            return adapter.merge_into(model, scale);
        }
        (_, Some(own)) => {
            let error = Error::invalid(format!("it is an adapter for {own}, and the base is not"));
            let help = format!("convert the base for {own} first, and merge it into that");
            return Err(error.in_file(adapter.source.path()).with_help(help));
        }
        (Some(runtime), None) => runtime,
    };

    let mut request = Request::default();
    request.chooses_recipe = true;
    // The base is as exact as it is, whatever the recipes say of its runtime.
    request.allowed.inexact = true;
    request.allowed.incomplete = true;
    match runtime.reverse_recipe(&model, &request) {
        Ok(Some(reverse)) => {
            let builtins = &chain.job.options.builtins;
            // What comes back may look like another kind of model, as a reranker does.
            let forward = Recipe::built_in(reverse.name())?;
            let recipes = BuiltIn { forward, reverse, request, builtins };
            adapter.merge_through(model, &recipes, scale)
        }
        // Such a file may have kept the names that the model had.
        Ok(None) => adapter.merge_into(model, scale),
        Err(error) => adapter.merge_into(model, scale).or(Err(error)),
    }
}

/// The built-in recipe for one base, in both directions.
struct BuiltIn<'a> {
    forward: Recipe,
    reverse: Recipe,
    request: Request,
    builtins: &'a Builtins,
}

impl BuiltIn<'_> {
    /// The recipe's output as one model, with those of its sub-folders in it.
    fn run(&self, recipe: &Recipe, inputs: &Inputs<'_>) -> Result<Model> {
        let mut outputs = recipe.run(inputs, self.builtins)?.outputs;
        let mut model = outputs.remove(0);
        for mut inner in outputs {
            inner.name = inner.hints.folder.take().unwrap_or(inner.name);
            inner.notices.clear();
            model.adopt(&inner)?;
        }
        Ok(model)
    }
}

impl Recipes for BuiltIn<'_> {
    fn reverse(&self, base: &Model, scope: Scope) -> Result<Model> {
        let inputs = self.request.inputs(base);
        // A recipe may look tokens up even for its tensors, so the tokenizer comes back if it can.
        let mut plain = self.run(&self.reverse, &inputs);
        if plain.is_err() && scope == Scope::Tensors && self.reverse.has_variable(WRITES_TOKENIZER)
        {
            plain = self.run(&self.reverse, &inputs.set(WRITES_TOKENIZER, "false"));
        }
        plain.map_err(|error| {
            let message =
                format!("to take this adapter it must be converted back: {}", error.message());
            let help = "merge into the model that it was made from";
            Error::new(error.kind(), message).in_file(base.path()).with_help(help)
        })
    }

    fn forward(&self, plain: &Model, scope: Scope) -> Result<Model> {
        let inputs = self.request.inputs(plain).only_tensors(scope == Scope::Tensors);
        let help = "merge the adapter into a folder, ending in /, and convert that";
        self.run(&self.forward, &inputs).map_err(|error| error.with_help(help))
    }
}
