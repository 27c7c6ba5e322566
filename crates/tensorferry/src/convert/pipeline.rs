//! Converting a diffusers pipeline as a whole, each component in its folder, or only its denoiser.

use std::collections::HashMap;

use tensorferry_steps::Adapter;
use tensorferry_store::text::list;

use super::destination::Destination;
use super::draft::Draft;
use super::job::Job;
use super::{adapters, companions, identity};
use crate::open::pipeline::component_folders;
use crate::{ConvertOptions, Error, Model, NameFilter, Notice, RecipeChoice, Result, targets};

pub(super) fn plan(
    pipeline: &Model,
    job: &Job<'_>,
    destination: &Destination,
    draft: &mut Draft,
) -> Result<()> {
    let names: Vec<&str> = pipeline.components.iter().map(|model| model.name.as_str()).collect();
    let is_for_one_model = |what: &str| {
        let error = Error::invalid(format!("it is a pipeline of several models, and {what}"));
        let help = format!("name one of the folders in it: {}", list(&names));
        Err(error.in_file(pipeline.path()).with_help(help))
    };
    let options = job.options;
    if let Some(component) = sole_component(pipeline, job, destination)? {
        let mut rest = options.filter.apply(pipeline.clone())?;
        let mut model = take_component(component, &mut rest)?;
        let message = format!("of the pipeline's models, only `{}` is converted", component.name);
        (model.name, model.notices) = (rest.name, rest.notices);
        model.notify(Notice::note(message).with_code("one-component"));
        model.notices.extend(tensorferry_diffusion::lost_prediction(pipeline, component)?);
        let unfiltered = ConvertOptions { filter: NameFilter::new(), ..options.clone() };
        let job = Job::resolve(&unfiltered, &pipeline.limits)?;
        return super::plan_model(&model, &job, destination, draft);
    }
    if !destination.is_folder {
        return is_for_one_model("only an output that ends in / can hold them");
    }
    let adds_models = options.base.is_some() || !options.average.is_empty();
    let has_recipe = !job.recipes.is_empty() || options.mmproj || !options.with.is_empty();
    if adds_models || has_recipe || options.target_size.is_some() {
        return is_for_one_model("recipes, bases, means and sizes are for one");
    }

    // The user's patterns are for the names that `inspect` shows, which begin with the folder.
    let mut rest = options.filter.apply(pipeline.clone())?;
    let adapters = adapters::all(None, job)?;
    let mut shares = share_out(&adapters, &mut rest)?;
    if !adapters.is_empty() {
        let sources: Vec<Model> = adapters.into_iter().map(|(adapter, _)| adapter.source).collect();
        identity::of_fine_tune(&mut rest, &sources, options)?;
    }
    draft.report.notices.append(&mut rest.notices);
    let plain =
        ConvertOptions { filter: NameFilter::new(), recipe: RecipeChoice::None, ..options.clone() };
    let mut plain = Job::resolve(&plain, &pipeline.limits)?;
    for component in &pipeline.components {
        plain.shares = Some(shares.remove(&component.name).unwrap_or_default());
        let component = take_component(component, &mut rest)?;
        if !component.tensors.is_empty() {
            super::plan_model(&component, &plain, &destination.join(&component.name), draft)?;
        }
    }
    if let Some((name, _)) = rest.tensors.iter().next() {
        return is_for_one_model(&format!("`{name}` is renamed out of its folder"));
    }

    let mut weightless = component_folders(pipeline)?;
    weightless.retain(|name| !names.contains(&name.as_str()));
    companions::drop_local_paths(&mut rest)?;
    let notices = &mut draft.report.notices;
    notices.extend(companions::spare_card(&mut rest, &destination.path)?);
    let files = companions::gather(&rest, &weightless, &names, &job.opener, notices)?;
    draft.add_files(destination, files);
    Ok(())
}

/// What `adapters` have for each model of `pipeline`, by the name of its folder.
pub(super) fn share_out(
    adapters: &[(Adapter, f64)],
    pipeline: &mut Model,
) -> Result<HashMap<String, Vec<(Adapter, f64)>>> {
    let mut shares = HashMap::<_, Vec<_>>::new();
    for (adapter, scale) in adapters {
        for (folder, share) in tensorferry_diffusion::share_out(adapter, pipeline)? {
            shares.entry(folder).or_default().push((share, *scale));
        }
    }
    Ok(shares)
}

/// The one model that the output is for, if its runtime takes only one of a pipeline.
fn sole_component<'a>(
    pipeline: &'a Model,
    job: &Job<'_>,
    destination: &Destination,
) -> Result<Option<&'a Model>> {
    if let Some(target) = job.options.target {
        return target.component(pipeline);
    }
    // A folder has room for them all.
    let (Some(_), Ok((format, _))) = (destination.file(), destination.target(job, None)) else {
        return Ok(None);
    };
    for target in targets::ALL {
        if pipeline.components.iter().any(|model| target.claims(model, format.name())) {
            return target.component(pipeline);
        }
    }
    Ok(None)
}

/// `component` with the tensors that `pipeline` has for it, which are moved out of that.
fn take_component(component: &Model, pipeline: &mut Model) -> Result<Model> {
    let prefix = format!("{}/", component.name);
    let mut taken = component.clone();
    taken.notices.clear();
    drop(taken.take_tensors());
    for (path, tensor) in &pipeline.tensors {
        if let Some(name) = path.strip_prefix(&prefix) {
            taken.insert_from(name, tensor, pipeline, path)?;
        }
    }
    pipeline.tensors.retain(|name, _| !name.starts_with(&prefix));
    Ok(taken)
}
