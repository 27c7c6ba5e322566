//! Choosing the recipe, the format and the dtype's name.

use std::path::Path;

use tensorferry_quant::Mix;
use tensorferry_remap::Inputs;

use super::destination::Destination;
use super::{ConvertOptions, RecipeChoice};
use crate::{Error, Format, Model, Notice, Recipe, Result, TensorStore};

/// The recipe that the options name, the right way round.
pub(super) fn given(options: &ConvertOptions) -> Result<Option<Recipe>> {
    match &options.recipe {
        RecipeChoice::Given(recipe) if options.reverse => recipe.reverse().map(Some),
        RecipeChoice::Given(recipe) => Ok(Some((**recipe).clone())),
        _ => Ok(None),
    }
}

/// The built-in recipe that recognises the model, where the conversion is one that needs a recipe.
pub(super) fn automatic(
    model: &Model,
    inputs: &Inputs<'_>,
    destination: &Destination,
    options: &ConvertOptions,
    notices: &mut Vec<Notice>,
) -> Result<Option<Recipe>> {
    if !matches!(options.recipe, RecipeChoice::Automatic) {
        return Ok(None);
    }
    let format = format(options, None, destination)?;
    let architecture = model.metadata().get("general.architecture");
    let from_gguf = model.format() == Some(Format::Gguf);
    let (reverse, kind) = match architecture {
        Some(architecture)
            if from_gguf
                && !format.is_ggml_family()
                && (destination.is_folder || options.reverse) =>
        {
            (true, architecture.to_string())
        }
        _ if format == Format::Gguf && !from_gguf => {
            if options.with.iter().any(|(name, _)| name == "config") {
                (false, "in the given config".to_owned())
            } else if let Some(config) = model.config()? {
                (
                    false,
                    config["model_type"]
                        .as_str()
                        .unwrap_or("that config.json does not name")
                        .to_owned(),
                )
            } else {
                let beside = model
                    .folder
                    .as_ref()
                    .map(|folder| folder.open("config.json"))
                    .transpose()?
                    .flatten();
                notices.extend(beside.map(|_| {
                    Notice::note(
                        "the tensors keep their names; for a model that llama.cpp runs, give its folder",
                    )
                }));
                return Ok(None);
            }
        }
        _ => return Ok(None),
    };

    let (mut known, mut best) = (Vec::new(), None);
    for name in Recipe::built_in_names() {
        let recipe = Recipe::built_in(name)?;
        let Some(recipe) = (if reverse { recipe.reverse().ok() } else { Some(recipe) }) else {
            continue;
        };
        known.extend(recipe.is_automatic().then_some(name));
        let confidence = if recipe.is_projector() { 0.0 } else { recipe.confidence(inputs)? };
        if confidence > best.as_ref().map_or(0.0, |(level, _)| *level) {
            best = Some((confidence, recipe));
        }
    }
    if let Some((_, recipe)) = best {
        return Ok(Some(recipe));
    }
    let way = if reverse { "back from GGUF" } else { "to GGUF" };
    Err(Error::unsupported(format!("no recipe takes the architecture `{kind}` {way}; the known ones are {}", known.join(", ")))
        .in_file(model.path())
        .with_help(
            "write a recipe, starting from `tensorferry recipes llama`, and pass it with `--recipe FILE`; or pass \
             `--recipe none` to keep the tensors' names",
        ))
}

pub(super) fn format(
    options: &ConvertOptions,
    of_recipe: Option<&str>,
    destination: &Destination,
) -> Result<Format> {
    let by_path = if destination.is_folder {
        Some(Format::Safetensors)
    } else {
        Format::from_extension(&destination.path)
    };
    options.format.or(of_recipe.map(str::parse).transpose()?).or(by_path).ok_or_else(|| {
        Error::invalid("the name does not say which format to write").in_file(destination.path.display()).with_help(
            "end it in .safetensors, .pt, .pdparams, .gguf or .ggml, or in / for a folder, or pass `--to FORMAT`",
        )
    })
}

/// Fails if `format` cannot be what the options ask for.
pub(super) fn check_format(
    format: Format,
    dtype: Option<&str>,
    options: &ConvertOptions,
) -> Result<()> {
    if let Some(mix) = dtype.filter(|name| name.parse::<Mix>().is_ok() && !format.is_ggml_family())
    {
        return Err(Error::unsupported(format!(
            "{format} has no {mix}; only GGUF and GGML are quantised"
        ))
        .with_help("end the output in .gguf or pass `--to gguf`, or else choose `--dtype f16`"));
    }
    if options.wrap.is_some() && !format.nests() {
        return Err(Error::invalid(format!(
            "{format} has no nesting, so `--wrap` is for torch and paddle only"
        )));
    }
    Ok(())
}

/// A warning if the recipe writes another format than the file's name promises.
pub(super) fn misleading_name(
    path: &Path,
    format: Format,
    options: &ConvertOptions,
) -> Option<Notice> {
    let promised = Format::from_extension(path)
        .filter(|_| path.extension().is_some_and(|extension| extension != "bin"))?;
    (promised != format && options.format.is_none()).then(|| {
        Notice::warning(format!(
            "the recipe writes {format}, despite the name; `--to {promised}` overrides it"
        ))
    })
}

/// The usual spelling of a dtype's or a mix's name.
pub(super) fn dtype_name(name: &str) -> String {
    let name = name.to_ascii_lowercase();
    match name.as_str() {
        "fp16" | "float16" | "half" => "f16",
        "bfloat16" => "bf16",
        "fp32" | "float32" | "float" => "f32",
        "fp64" | "float64" | "double" => "f64",
        other => other.parse().map_or(other, |mix: Mix| mix.name()),
    }
    .to_owned()
}
