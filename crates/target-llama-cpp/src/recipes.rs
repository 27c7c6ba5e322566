//! Choosing the built-in recipe, where the user names none.

use serde_json::Value as Json;
use tensorferry_remap::Recipe;
use tensorferry_steps as steps;
use tensorferry_store::text::folded_list;
use tensorferry_store::{Error, Folder, Model, Notice, Result, TensorStore};
use tensorferry_target::recipes::{model_types, search, surest};
use tensorferry_target::{Request, Target, Transformers};

use crate::ARCHITECTURE;

/// The recipe for a GGUF that has a vocabulary and no tensors.
const FOR_VOCABULARY: &str = "tokenizer";

/// The recipe for a language model. One without a config needs none, and keeps its names.
pub(crate) fn for_model(model: &mut Model, request: &Request) -> Result<Option<Recipe>> {
    if steps::is_adapter(model)? {
        return Err(steps::adapter_alone(model));
    }
    let Some(config) = model.own_config()? else {
        let cause = if model.files.is_own_folder() {
            "the folder has no config.json; give one with `options.with = config=FILE`"
        } else if model.files.open("config.json")?.is_some() {
            "this is only the weights' file; give its folder"
        } else {
            return Ok(None);
        };
        let message = format!(
            "llama.cpp could not run the output, as {cause}, or pass `options.recipe = none` for the \
             bare tensors"
        );
        model.notify(Notice::incomplete(message).with_code("no-recipe"));
        return Ok(None);
    };
    let kinds = model_types(config);
    let Some(recipe) = search(&kinds, model, request, |recipe| if_it_writes("gguf", recipe))?
    else {
        let error = unknown(model, &language_model(config), "to GGUF");
        if for_ggml(model, request)?.is_some() {
            return Err(error.with_help("its runtime reads GGML, so pass `options.format = ggml`"));
        }
        return Err(error);
    };
    if has_tower(config) {
        let notice = if search(&kinds, model, request, if_projector)?.is_some() {
            let message = "this is the language model; for the projector, convert it again with \
                           `options.mmproj`";
            Notice::note(message).with_code("has-projector")
        } else {
            let message = format!(
                "this is the language model, which takes only text: no recipe makes a projector of \
                 the vision or audio tower of {}",
                describe(&kinds)
            );
            Notice::warning(message).with_code("no-projector")
        };
        model.notify(notice);
    }
    Ok(Some(recipe))
}

/// The recipe for the language model that the config describes.
pub(crate) fn for_config(model: &Model, request: &Request) -> Result<Recipe> {
    let kinds = model.config()?.map(model_types).unwrap_or_default();
    let recipe = search(&kinds, model, request, |recipe| if_it_writes("gguf", recipe))?;
    recipe.ok_or_else(|| unknown(model, &describe(&kinds), "to GGUF"))
}

/// The flaw of a language model that lacks tensors which its config calls for, or has them in other
/// shapes. It is for runtimes whose own recipes pass any tensors on, and so would not notice.
pub fn lacking(model: &Model) -> Result<Option<Notice>> {
    let mut request = Request::default();
    (request.allowed.incomplete, request.allowed.inexact) = (true, true);
    let inputs = request.inputs(model).only_tensors(true);
    // A recipe that refuses the config knows nothing of such a model.
    let lacking = |recipe: Recipe| recipe.lacking(&inputs, &crate::builtins());
    let mut names = for_config(model, &request).and_then(lacking).unwrap_or_default();
    let config = model.config()?.unwrap_or_default();
    let class = config["architectures"][0].as_str().unwrap_or_default();
    let generates = ["ForCausalLM", "ForConditionalGeneration", "LMHeadModel"]
        .iter()
        .any(|it| class.ends_with(it));
    if !generates {
        // A bare model has no head, and the class for another task may have other names.
        names.retain(|name| !name.contains("lm_head.") && !class.ends_with("ForQuestionAnswering"));
    }
    let message = format!(
        "these tensors are missing, or have other shapes than the config gives them: {}",
        folded_list(&names)
    );
    Ok(Some(Notice::incomplete(message).with_code("incomplete")).filter(|_| !names.is_empty()))
}

pub(crate) fn for_projector(model: &Model, request: &Request) -> Result<Recipe> {
    let Some(config) = model.own_config()? else {
        let error = Error::invalid("a projector is made from a model's folder, with its config");
        return Err(error.in_file(model.path()).with_help("give that folder as the input"));
    };
    let kinds = model_types(config);
    if let Some(recipe) = search(&kinds, model, request, if_projector)? {
        return Ok(recipe);
    }
    let kind = describe(&kinds);
    let error = if has_tower(config) {
        Error::unsupported(format!("no recipe makes a projector for the architecture {kind}"))
            .with_help("write one, starting from a built-in `mmproj-` recipe")
    } else {
        Error::invalid(format!("the architecture {kind} has no vision or audio tower"))
            .with_help("leave out `options.mmproj`")
    };
    Err(error.in_file(model.path()))
}

/// Most GGML files are for no program in particular, so having no recipe is no error.
pub(crate) fn for_ggml(model: &mut Model, request: &Request) -> Result<Option<Recipe>> {
    let names = Recipe::built_in_names_for("ggml");
    match surest(names, model, request, |recipe| if_it_writes("ggml", recipe))? {
        Some(recipe) => Ok(Some(recipe)),
        None => Transformers.recipe(model, request),
    }
}

/// The recipe from a GGUF to transformers' layout. One that names no architecture needs none.
pub(crate) fn reverse(model: &Model, request: &Request) -> Result<Option<Recipe>> {
    if let Some(recipe) = surest([FOR_VOCABULARY], model, request, Some)? {
        return Ok(Some(recipe));
    }
    let metadata = model.metadata();
    let Some(architecture) = metadata.get(ARCHITECTURE) else { return Ok(None) };
    if metadata.get("general.type").is_some_and(|kind| kind.as_str() == Some("adapter")) {
        return Err(steps::adapter_alone(model));
    }
    let mut kinds = vec![architecture.to_string()];
    kinds.extend(metadata.get("transformers.model_type").map(ToString::to_string));
    let reversed = |recipe| if_it_writes("gguf", recipe)?.reverse().ok();
    match search(&kinds, model, request, reversed)? {
        Some(recipe) => Ok(Some(recipe)),
        None => Err(unknown(model, &describe(&kinds), "back from GGUF")),
    }
}

fn if_it_writes(format: &str, recipe: Recipe) -> Option<Recipe> {
    Some(recipe).filter(|recipe| recipe.format() == Some(format) && !recipe.is_projector())
}

fn if_projector(recipe: Recipe) -> Option<Recipe> {
    Some(recipe).filter(Recipe::is_projector)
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

/// The architecture that needs a recipe. In a multimodal model, that is not the outer one.
fn language_model(config: &Json) -> String {
    let outer = describe(&model_types(config));
    let section = ["text_config", "llm_config", "language_config"].map(|key| &config[key]);
    match section.iter().find_map(|section| section["model_type"].as_str()) {
        Some(inner) if config["model_type"] != inner => {
            format!("`{inner}`, the language model of {outer},")
        }
        _ => outer,
    }
}

fn unknown(model: &Model, kind: &str, way: &str) -> Error {
    let message = format!("no recipe takes the architecture {kind} {way}");
    Error::unsupported(message).in_file(model.path()).with_help(
        "write one, starting from the built-in `llama`, and pass it with `options.recipe = FILE`; or pass \
         `options.recipe = none` to keep the tensors' names",
    )
}
