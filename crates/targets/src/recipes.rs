//! Finding the built-in recipe for a model.

use serde_json::Value as Json;
use tensorferry_remap::Recipe;
use tensorferry_store::{Model, Result};

use crate::Request;

/// The config's `model_type`, and those of its language model and its towers.
pub fn model_types(config: &Json) -> Vec<String> {
    let sections = config.as_object().into_iter().flat_map(|config| config.values());
    let types = [config].into_iter().chain(sections).filter_map(|json| json["model_type"].as_str());
    // transformers saves an empty one for a section that has no type of its own.
    types.filter(|kind| !kind.is_empty()).map(str::to_owned).collect()
}

/// The recipe that is surest of `model`, of those that `candidate` gives for the built-in ones.
///
/// Reading every recipe takes longer than many a conversion, so those that name one of the model's
/// `kinds` are asked first.
pub fn search(
    kinds: &[String],
    model: &Model,
    request: &Request,
    candidate: impl Fn(Recipe) -> Option<Recipe>,
) -> Result<Option<Recipe>> {
    search_among(&Vec::from_iter(Recipe::built_in_names()), kinds, model, request, candidate)
}

fn search_among(
    names: &[&'static str],
    kinds: &[String],
    model: &Model,
    request: &Request,
    candidate: impl Fn(Recipe) -> Option<Recipe>,
) -> Result<Option<Recipe>> {
    let mut likely = Vec::new();
    for kind in kinds {
        likely.extend(Recipe::built_in_names_mentioning(kind));
    }
    likely.retain(|name| names.contains(name));
    likely.sort_unstable();
    likely.dedup();
    match surest(likely, model, request, &candidate)? {
        Some(recipe) => Ok(Some(recipe)),
        None => surest(names.iter().copied(), model, request, &candidate),
    }
}

/// The surest of the built-in recipes that are for `runtime`, as `candidate` gives them.
pub fn for_runtime(
    runtime: &str,
    model: &Model,
    request: &Request,
    candidate: impl Fn(Recipe) -> Option<Recipe>,
) -> Result<Option<Recipe>> {
    let is_for_it = |recipe: &Recipe| recipe.format() == Some(runtime) && !recipe.is_part();
    let candidate = |recipe| Some(recipe).filter(is_for_it).and_then(&candidate);
    let kinds = model.config().ok().flatten().map(model_types).unwrap_or_default();
    search_among(&Recipe::built_in_names_for(runtime), &kinds, model, request, candidate)
}

/// Like [`search`], among the built-in recipes called `names`.
pub fn surest(
    names: impl IntoIterator<Item = &'static str>,
    model: &Model,
    request: &Request,
    candidate: impl Fn(Recipe) -> Option<Recipe>,
) -> Result<Option<Recipe>> {
    let mut inputs = request.inputs(model);
    for (name, value) in &request.set {
        inputs = inputs.set(name, value);
    }
    let (mut best, mut best_confidence) = (None, 0.0);
    for name in names {
        let Some(recipe) = candidate(Recipe::built_in(name)?) else { continue };
        let confidence = recipe.confidence(&inputs)?;
        if confidence > best_confidence {
            (best, best_confidence) = (Some(recipe), confidence);
        }
    }
    Ok(best)
}
