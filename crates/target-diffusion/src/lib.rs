//! The targets for image and video models: ComfyUI and diffusers.
//!
//! Such a model has two layouts: diffusers' folder, and the *single file* that its makers trained,
//! which ComfyUI loads. Each family has one recipe, from the first to the second. A single file has
//! no config, so the reverse recipe knows it by its tensors' names, and works the config out.
//!
//! diffusers' layout is to these models what transformers' is to the others: a single file that is
//! quantised for ComfyUI goes there and back, and so gets the usual names and the recipe's marks.

#![forbid(unsafe_code)]

mod gguf;
mod layers;

use tensorferry_llama_cpp::LlamaCpp;
use tensorferry_remap::Recipe;
use tensorferry_steps as steps;
use tensorferry_store::text::list;
use tensorferry_store::{DType, Error, Model, Result};
use tensorferry_target::recipes::for_runtime;
use tensorferry_target::{KeyTypes, Request, SizeOf, Target, Transformers, packing};

use self::layers::Layers;

/// The key that names a family in a GGUF. The recipes always write it.
const ARCHITECTURE: &str = "general.architecture";

/// ComfyUI's single files, in safetensors or, for ComfyUI-GGUF and diffusers, in GGUF.
#[derive(Clone, Copy, Debug)]
pub struct ComfyUi;

/// diffusers' folders.
#[derive(Clone, Copy, Debug)]
pub struct Diffusers;

/// The recipe of the model's family, whichever layout it has.
pub fn family(model: &Model) -> Option<Recipe> {
    from_folder(model).or_else(|| from_single_file(model))
}

fn from_folder(model: &Model) -> Option<Recipe> {
    class_of(model)?;
    for_runtime(ComfyUi.name(), model, &Request::default(), Some).ok()?
}

fn from_single_file(model: &Model) -> Option<Recipe> {
    // Reading the recipes takes time, which a model that says what it is should not have to wait.
    if matches!(model.own_config(), Ok(Some(config)) if config["model_type"].is_string())
        || class_of(model).is_some()
    {
        return None;
    }
    for_runtime(ComfyUi.name(), model, &Request::default(), |recipe| recipe.reverse().ok()).ok()?
}

/// diffusers' class for the model, if it has its config.
fn class_of(model: &Model) -> Option<&str> {
    model.own_config().ok()??["_class_name"].as_str()
}

impl Target for ComfyUi {
    fn name(&self) -> &'static str {
        "comfyui"
    }

    fn format(&self) -> &'static str {
        "safetensors"
    }

    fn reads(&self, format: &str) -> bool {
        [self.format(), LlamaCpp.format()].contains(&format)
    }

    fn schemes(&self) -> &'static [&'static str] {
        &["comfyui"]
    }

    fn dtypes(&self) -> Vec<&'static str> {
        let mut names = packing::FLOATS.map(|float| float.name()).to_vec();
        names.extend(layers::QUANTISATIONS.map(|it| it.name));
        names
    }

    fn dtype(&self, name: &str) -> Option<&'static str> {
        let own = self.dtypes().into_iter().find(|known| *known == name);
        own.or_else(|| LlamaCpp.dtype(name))
    }

    fn has_dtype(&self, model: &Model, dtype: &str) -> bool {
        LlamaCpp.has_dtype(model, dtype)
    }

    fn claims(&self, model: &Model, format: &str) -> bool {
        format == LlamaCpp.format() && (class_of(model).is_some() || self.has_layout_of(model))
    }

    fn check(&self, request: &Request) -> Result<()> {
        request.refuse_projector()?;
        request.check_group_size(&[])
    }

    fn has_layout_of(&self, model: &Model) -> bool {
        from_single_file(model).is_some()
    }

    fn is_reversed_for(&self, _is_folder: bool) -> bool {
        false
    }

    fn needs_architecture(&self) -> bool {
        true
    }

    fn dequantize(&self, model: Model, _: &Request) -> Result<Model> {
        steps::restore_shapes(tensorferry_target::dequantize_with(model, steps::dequantize)?, true)
    }

    fn recipe(&self, model: &mut Model, _: &Request) -> Result<Option<Recipe>> {
        if steps::is_adapter(model)? {
            return Err(steps::adapter_alone(model));
        }
        from_folder(model).map(Some).ok_or_else(|| unknown(model))
    }

    fn reverse_recipe(&self, model: &Model, _: &Request) -> Result<Option<Recipe>> {
        Ok(from_single_file(model))
    }

    fn finish(&self, mut model: Model, request: &Request, size_of: SizeOf<'_>) -> Result<Model> {
        if request.format == LlamaCpp.format() {
            return gguf::finish(model, request, size_of);
        }
        request.refuse_several_dtypes()?;
        if let Some(name) = request.dtype.as_deref().filter(|name| !self.dtypes().contains(name)) {
            let error = Error::unsupported(format!("only a GGUF can be {name}"));
            return Err(error.with_help("end the output in .gguf"));
        }
        model.tensors.metadata_mut().remove(ARCHITECTURE);
        request.edit_metadata(&mut model, KeyTypes::Text)?;
        packing::finish(model, request, size_of, &Layers(request))
    }
}

impl Target for Diffusers {
    fn name(&self) -> &'static str {
        "diffusers"
    }

    fn format(&self) -> &'static str {
        "safetensors"
    }

    fn dtypes(&self) -> Vec<&'static str> {
        Transformers.dtypes()
    }

    fn check(&self, request: &Request) -> Result<()> {
        Transformers.check(request)
    }

    fn needs_architecture(&self) -> bool {
        true
    }

    fn dequantize(&self, model: Model, request: &Request) -> Result<Model> {
        ComfyUi.dequantize(model, request)
    }

    fn recipe(&self, model: &mut Model, _: &Request) -> Result<Option<Recipe>> {
        if steps::is_adapter(model)? {
            return Err(steps::adapter_alone(model));
        }
        match class_of(model) {
            Some(_) => Ok(None),
            None => Err(unknown(model)),
        }
    }

    fn finish(&self, mut model: Model, request: &Request, size_of: SizeOf<'_>) -> Result<Model> {
        model.hints.file = Some("diffusion_pytorch_model.safetensors".to_owned());
        // A folder cannot hold the blocks of a GGUF.
        let half = packing::half_of(&model);
        for (name, tensor) in &model.tensors.clone() {
            if tensor.dtype().is_quantised() {
                model.set(name, tensor.cast(DType::F32)?, half);
            }
        }
        Transformers.finish(model, request, size_of)
    }
}

fn unknown(model: &Model) -> Error {
    let mut families = Recipe::built_in_names_for(ComfyUi.name());
    families.retain(|name| Recipe::built_in(name).is_ok_and(|recipe| !recipe.is_part()));
    families.sort_unstable();
    let message = match class_of(model) {
        Some(class) => format!("no recipe makes a single file of a `{class}`"),
        None => "its tensors are not those of a known family of image or video models".to_owned(),
    };
    Error::unsupported(message).in_file(model.path()).with_help(format!(
        "the known ones are {}; write a recipe, starting from one of those, or pass \
         `options.recipe = none` to keep the tensors' names",
        list(families)
    ))
}
