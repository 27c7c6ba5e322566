//! Which family a model is of, and which of the two layouts it has.
//!
//! Every conversion asks, so the answer "none" has to be quick. No recipe is parsed unless the model
//! has one of the tensors that the recipe's line `signs` names.

use std::sync::LazyLock;

use tensorferry_remap::Recipe;
use tensorferry_steps::schemes::comfyui::PREFIXES;
use tensorferry_store::text::list;
use tensorferry_store::{Error, Folder, Model, TensorStore};
use tensorferry_target::recipes::surest;
use tensorferry_target::{Request, Target};

use crate::{ComfyUi, single_file};

/// How diffusers begins the names of its weights' files.
pub(crate) const WEIGHTS: &str = "diffusion_pytorch_model";
const CONFIG: &str = "config.json";

/// Each family's recipe, by its name, with the tensors by which it knows a single file.
static SIGNS: LazyLock<Vec<(&str, Vec<&str>)>> = LazyLock::new(|| {
    let mut families = Vec::new();
    let runtime = format!("\nto = \"{}\"", ComfyUi.name());
    for (name, text) in Recipe::built_in_texts().filter(|(_, text)| text.contains(&runtime)) {
        let line = text.lines().find(|line| line.starts_with("signs = ")).unwrap_or_default();
        families.push((name, line.split('\'').skip(1).step_by(2).collect()));
    }
    families
});

/// What a model in the single file's layout is.
pub(crate) struct SingleFile {
    /// The family's recipe, reversed.
    pub(crate) recipe: Recipe,
    /// What the names of the denoiser's tensors begin with.
    pub(crate) prefix: &'static str,
    /// Below 1 if a sign is lacking, so that it is a damaged file or a relative of the family.
    confidence: f64,
}

/// The recipe of the model's family, whichever layout it has.
pub fn family(model: &Model) -> Option<Recipe> {
    match of_single_file(model) {
        Some(found) if found.confidence >= 1.0 => Recipe::built_in(found.recipe.name()).ok(),
        Some(_) => None,
        None => of_folder(model),
    }
}

/// The recipe for the class that the model's config names.
pub(crate) fn of_folder(model: &Model) -> Option<Recipe> {
    class_of(model)?;
    let names = SIGNS.iter().map(|(name, _)| *name);
    surest(names, model, &Request::default(), Some).ok()?
}

pub(crate) fn of_single_file(model: &Model) -> Option<SingleFile> {
    let mut best: Option<SingleFile> = None;
    for prefix in [""].into_iter().chain(PREFIXES) {
        let has = |sign: &&str| model.get(&format!("{prefix}{sign}")).is_some();
        let likely: Vec<_> = SIGNS.iter().filter(|(_, signs)| signs.iter().any(has)).collect();
        if likely.is_empty() || says_it_is_none(model) {
            continue;
        }
        let bare = single_file::unwrap(model.clone(), prefix).ok()?;
        let inputs = Request::default().inputs(&bare);
        for (name, _) in likely {
            let recipe = Recipe::built_in(name).ok()?.reverse().ok()?;
            let confidence = recipe.confidence(&inputs).unwrap_or(0.0);
            if confidence > best.as_ref().map_or(0.0, |best| best.confidence) {
                best = Some(SingleFile { recipe, prefix, confidence });
            }
        }
    }
    best
}

/// Whether it has all the signs of a family under a class that no recipe knows. That is likely its
/// makers' own class, as with Wan's relatives, and diffusers could not load it.
pub(crate) fn has_a_single_files_names(model: &Model) -> bool {
    let has = |sign: &&str| model.get(sign).is_some();
    SIGNS.iter().any(|(_, signs)| signs.iter().all(has)) && of_folder(model).is_none()
}

/// Whether it is a language model, or diffusers' own folder, whose names may be the single file's.
fn says_it_is_none(model: &Model) -> bool {
    if model.metadata().get("tokenizer.ggml.model").is_some() {
        return true;
    }
    if class_of(model).is_none() {
        return matches!(model.own_config(), Ok(Some(config)) if config["model_type"].is_string());
    }
    let files = if model.files.is_own_folder() { model.files.list("") } else { Ok(Vec::new()) };
    files.is_ok_and(|files| files.iter().any(|name| name.starts_with(WEIGHTS)))
        && of_folder(model).is_some()
}

/// diffusers' class for the model, if it has its config.
pub(crate) fn class_of(model: &Model) -> Option<&str> {
    let config = if is_from_folder(model) { model.config() } else { model.own_config() };
    config.ok()??["_class_name"].as_str()
}

pub(crate) fn is_unet(model: &Model) -> bool {
    class_of(model).is_some_and(|class| class.starts_with("UNet"))
}

/// Whether it was opened by a file that has the name which diffusers gives one beside its config.
fn is_from_folder(model: &Model) -> bool {
    model.name.starts_with(WEIGHTS) && !model.files.is_own_folder()
}

/// Hides the neighbours of a lone file, which in a folder of models are other models'.
pub(crate) fn keep_own_files(model: &mut Model) {
    let config = model.files.open(CONFIG).ok().flatten().filter(|_| is_from_folder(model));
    model.files = model.files.own();
    if let Some(config) = config {
        model.files.replace(CONFIG, config);
    }
}

/// The refusal of a model that is of no family.
pub(crate) fn unknown(model: &Model) -> Error {
    let (message, way_out) = match class_of(model) {
        Some(class) => (format!("no recipe makes a single file of this `{class}`"), ""),
        None => (
            "its tensors are not those of a known family of image or video models".to_owned(),
            "if it has diffusers' names, give its folder or `options.with = config=FILE`; else ",
        ),
    };
    let families = list(SIGNS.iter().map(|(name, _)| *name));
    Error::unsupported(message).in_file(model.path()).with_help(format!(
        "{way_out}write a recipe, starting from one of {families}, or pass `options.recipe = none` \
         to keep the tensors' names"
    ))
}
