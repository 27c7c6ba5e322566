//! Converting a diffusers pipeline as a whole, each component in its folder.

use tensorferry_store::text::list;

use super::companions::Companions;
use super::draft::Draft;
use super::prepare;
use super::request::Request;
use crate::{ConvertOptions, Error, Model, NameFilter, RecipeChoice, Result, TensorMap};

pub(super) fn plan(pipeline: &Model, request: &Request<'_>, draft: &mut Draft) -> Result<()> {
    let names: Vec<&str> = pipeline.components.iter().map(|model| model.name.as_str()).collect();
    let is_for_one_model = |what: &str| {
        let error = Error::invalid(format!("it is a pipeline of several models, and {what}"));
        let help = format!("name one of the folders in it: {}", list(&names));
        Err(error.in_file(pipeline.path()).with_help(help))
    };
    let options = request.options;
    if !request.destination.is_folder {
        return is_for_one_model("only an output that ends in / can hold them");
    }
    let adds_models =
        options.base.is_some() || !options.lora.is_empty() || !options.average.is_empty();
    let has_recipe = request.recipe.is_some() || options.mmproj || !options.with.is_empty();
    if adds_models || has_recipe || options.target_size.is_some() {
        return is_for_one_model("recipes, adapters, means and sizes are for one");
    }

    // The user's patterns are for the names that `inspect` shows, which begin with the folder.
    let filtered = prepare::filter(pipeline.clone(), request)?;
    draft.report.notices.extend_from_slice(&filtered.checkpoint().notices);
    let mut tensors = filtered.contents.checkpoint.tensors;
    let plain =
        ConvertOptions { filter: NameFilter::new(), recipe: RecipeChoice::None, ..options.clone() };
    for component in &pipeline.components {
        let mut component = component.clone();
        let checkpoint = &mut component.contents.checkpoint;
        checkpoint.notices.clear();
        checkpoint.tensors = take_under(&component.name, &mut tensors, &checkpoint.tensors)?;
        if !checkpoint.tensors.is_empty() {
            let destination = request.destination.join(&component.name);
            let request =
                Request { options: &plain, destination, is_automatic: false, ..request.clone() };
            super::plan_model(&component, &request, draft)?;
        }
    }
    if let Some((name, _)) = tensors.iter().next() {
        return is_for_one_model(&format!("`{name}` is renamed out of its folder"));
    }

    let mut weightless = pipeline.component_folders()?;
    weightless.retain(|name| !names.contains(&name.as_str()));
    let mut files = Companions::new(pipeline.limits());
    files.carry_with(pipeline.contents.files(), &weightless, &names, &mut draft.report.notices)?;
    draft.add_files(&request.destination, files.into_layouts()?);
    Ok(())
}

/// Moves the tensors called `folder/name` out of `all`, into a map with the metadata of `like`.
fn take_under(folder: &str, all: &mut TensorMap, like: &TensorMap) -> Result<TensorMap> {
    let prefix = format!("{folder}/");
    let mut taken = like.clone();
    taken.retain(|_, _| false);
    for (name, tensor) in all.iter() {
        if let Some(name) = name.strip_prefix(&prefix) {
            taken.insert(name, tensor.clone())?;
        }
    }
    all.retain(|name, _| !name.starts_with(&prefix));
    Ok(taken)
}
