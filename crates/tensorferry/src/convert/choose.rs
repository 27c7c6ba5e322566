//! Choosing the built-in recipe, where the user names none.

use serde_json::Value as Json;
use tensorferry_remap::Inputs;
use tensorferry_steps as steps;
use tensorferry_store::Folder;

use super::request::Request;
use crate::{Error, Format, Model, Notice, Recipe, Result, TensorStore};

/// The recipe for a GGUF that has a vocabulary and no tensors.
const FOR_VOCABULARY: &str = "tokenizer";

/// The recipe that recognises the model, if the conversion is one that needs a recipe.
pub(super) fn automatic(
    model: &Model,
    inputs: &Inputs<'_>,
    request: &Request<'_>,
    notices: &mut Vec<Notice>,
) -> Result<Option<Recipe>> {
    let format = request.format()?;
    if request.options.mmproj {
        return projector(model, inputs, request).map(Some);
    }
    if model.format() == Some(Format::Gguf) {
        let wants_a_model = request.destination.is_folder || request.options.reverse;
        if wants_a_model && !format.is_ggml_family() {
            return way_back(model, inputs);
        }
        return Ok(None);
    }
    if steps::is_adapter(&model.contents)? {
        let alone = steps::adapter_alone(&model.contents);
        if format == Format::Gguf {
            return Err(alone);
        }
        let message = format!("{}; {}", alone.message(), alone.help().unwrap_or_default());
        notices.push(Notice::note(message).with_code("adapter-alone"));
        return Ok(None);
    }
    match format {
        Format::Gguf => to_gguf(model, inputs, request, notices),
        // Most GGML files are for no program in particular, so having no recipe is no error.
        Format::Ggml => {
            surest(Recipe::built_in_names_for(format.name()), Purpose::Model(format), inputs)
        }
        _ => Ok(None),
    }
}

fn to_gguf(
    model: &Model,
    inputs: &Inputs<'_>,
    request: &Request<'_>,
    notices: &mut Vec<Notice>,
) -> Result<Option<Recipe>> {
    let Some(config) = config(model, request)? else {
        if model.contents.files().open("config.json")?.is_some() {
            let message =
                "the tensors keep their names; for a model that llama.cpp runs, give its folder";
            notices.push(Notice::note(message).with_code("no-recipe"));
        }
        return Ok(None);
    };
    let kinds = model_types(config);
    let Some(recipe) = search(&kinds, Purpose::Model(Format::Gguf), inputs)? else {
        return Err(unknown(model, &kinds, "to GGUF"));
    };
    if has_tower(config) && search(&kinds, Purpose::Projector, inputs)?.is_some() {
        let message = format!(
            "this is the language model; for the projector, run \
             `tensorferry convert {} mmproj.gguf --mmproj`",
            model.path()
        );
        notices.push(Notice::note(message).with_code("has-projector"));
    }
    Ok(Some(recipe))
}

fn way_back(model: &Model, inputs: &Inputs<'_>) -> Result<Option<Recipe>> {
    let for_vocabulary = Recipe::built_in(FOR_VOCABULARY)?;
    if for_vocabulary.detects(inputs)? {
        return Ok(Some(for_vocabulary));
    }
    let metadata = model.metadata();
    let Some(architecture) = metadata.get("general.architecture") else { return Ok(None) };
    let mut kinds = vec![architecture.to_string()];
    kinds.extend(metadata.get("transformers.model_type").map(ToString::to_string));
    match search(&kinds, Purpose::WayBack, inputs)? {
        Some(recipe) => Ok(Some(recipe)),
        None => Err(unknown(model, &kinds[..1], "back from GGUF")),
    }
}

fn projector(model: &Model, inputs: &Inputs<'_>, request: &Request<'_>) -> Result<Recipe> {
    let Some(config) = config(model, request)? else {
        let error = Error::invalid("a projector is made from a model's folder, with its config");
        return Err(error.in_file(model.path()).with_help("give that folder as the input"));
    };
    let kinds = model_types(config);
    if let Some(recipe) = search(&kinds, Purpose::Projector, inputs)? {
        return Ok(recipe);
    }
    let kind = describe(&kinds);
    let error = if has_tower(config) {
        Error::unsupported(format!("no recipe makes a projector for the architecture {kind}"))
            .with_help("write one, starting from an `mmproj-` recipe of `tensorferry recipes`")
    } else {
        Error::invalid(format!("the architecture {kind} has no vision or audio tower"))
            .with_help("leave out `--mmproj`")
    };
    Err(error.in_file(model.path()))
}

/// The config to go by. The one beside a lone file may be another model's.
fn config<'a>(model: &'a Model, request: &Request<'_>) -> Result<Option<&'a Json>> {
    if model.is_folder || request.config().is_some() { model.contents.config() } else { Ok(None) }
}

/// The config's `model_type`, and those of its language model and its towers.
fn model_types(config: &Json) -> Vec<String> {
    let sections = config.as_object().into_iter().flat_map(|config| config.values());
    let types = [config].into_iter().chain(sections).filter_map(|json| json["model_type"].as_str());
    types.map(str::to_owned).collect()
}

fn has_tower(config: &Json) -> bool {
    ["vision_config", "audio_config", "thinker_config"].iter().any(|key| config[key].is_object())
}

fn describe(kinds: &[String]) -> String {
    match kinds.first() {
        Some(kind) => format!("`{kind}`"),
        None => "that config.json does not name".to_owned(),
    }
}

fn unknown(model: &Model, kinds: &[String], way: &str) -> Error {
    let message = format!("no recipe takes the architecture {} {way}", describe(kinds));
    Error::unsupported(message).in_file(model.path()).with_help(
        "`tensorferry recipes` lists the known ones; write one, starting from `tensorferry recipes \
         llama`, and pass it with `--recipe FILE`; or pass `--recipe none` to keep the tensors' \
         names",
    )
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Model(Format),
    Projector,
    WayBack,
}

/// Reading every recipe takes longer than many a conversion, so those that name one of the model's
/// `kinds` are asked first.
fn search(kinds: &[String], purpose: Purpose, inputs: &Inputs<'_>) -> Result<Option<Recipe>> {
    let mut likely = Vec::new();
    for kind in kinds {
        likely.extend(Recipe::built_in_names_mentioning(kind));
    }
    likely.sort_unstable();
    likely.dedup();
    match surest(likely, purpose, inputs)? {
        Some(recipe) => Ok(Some(recipe)),
        None => surest(Recipe::built_in_names(), purpose, inputs),
    }
}

fn surest(
    names: impl IntoIterator<Item = &'static str>,
    purpose: Purpose,
    inputs: &Inputs<'_>,
) -> Result<Option<Recipe>> {
    let (mut best, mut best_confidence) = (None, 0.0);
    for name in names {
        let recipe = Recipe::built_in(name)?;
        let candidate = match purpose {
            _ if recipe.is_projector() != (purpose == Purpose::Projector) => continue,
            Purpose::Model(format) if recipe.format() != Some(format.name()) => continue,
            Purpose::Model(_) | Purpose::Projector => recipe,
            Purpose::WayBack => match recipe.reverse() {
                Ok(reversed) => reversed,
                Err(_) => continue,
            },
        };
        let confidence = candidate.confidence(inputs)?;
        if confidence > best_confidence {
            (best, best_confidence) = (Some(candidate), confidence);
        }
    }
    Ok(best)
}
