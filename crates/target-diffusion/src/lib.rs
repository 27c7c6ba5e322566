//! The targets for image and video models: ComfyUI and diffusers.
//!
//! Such a model has two layouts: diffusers' folder, and the *single file* that its makers trained,
//! which ComfyUI loads. Each family has one recipe, from the first to the second. A single file has
//! no config, so the reverse recipe knows it by its tensors' names, and works the config out.
//!
//! diffusers' layout is to these models what transformers' is to the others: a single file that is
//! quantised for ComfyUI goes there and back, and so gets the usual names and the recipe's marks.
//!
//! | Module | Job |
//! |---|---|
//! | `family` | Which recipe a model needs, in either direction |
//! | `single_file` | Prefixes, headers, and the other models of a whole checkpoint |
//! | `layers` | ComfyUI's own quantisations |
//! | `gguf` | The types and keys that ComfyUI-GGUF and diffusers load |
//! | `names` | The file's name in an output folder |
//! | `lora` | Finding a LoRA's layers in either layout, and merging it |
//! | `encoders` | A LoRA's part for text encoders |
//! | `dialect` | Writing a LoRA for either runtime |
//! | `compare` | One layout for two models that are to be compared |

#![forbid(unsafe_code)]

mod compare;
mod dialect;
mod encoders;
mod family;
mod gguf;
mod layers;
mod lora;
mod names;
mod single_file;

use tensorferry_llama_cpp::LlamaCpp;
use tensorferry_remap::Recipe;
use tensorferry_steps as steps;
use tensorferry_store::text::list;
use tensorferry_store::{DType, Error, Model, Notice, Result, TensorStore};
use tensorferry_target::{Remap, Request, SizeOf, Target, Transformers, packing};

pub use self::compare::in_one_layout;
pub use self::family::family;
use self::family::{class_of, unknown};
pub use self::lora::{is_lora_for, merge_lora, share_out};
pub use self::single_file::lost_prediction;

/// The key that names a family in a GGUF. The recipes always write it.
const ARCHITECTURE: &str = "general.architecture";

/// Begins the code of a reverse recipe's warning that the config which it makes may be wrong.
const DOUBT: &str = "check:config-";

/// A reverse recipe's mark for what diffusers keeps in another model than the denoiser.
const OTHER_MODEL: &str = "other_model";

/// ComfyUI's single files, in safetensors or, for ComfyUI-GGUF and diffusers, in GGUF.
#[derive(Clone, Copy, Debug)]
pub struct ComfyUi;

/// diffusers' folders.
#[derive(Clone, Copy, Debug)]
pub struct Diffusers;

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

    fn format_for(&self, dtype: &str) -> Option<&'static str> {
        match (self.dtypes().contains(&dtype), LlamaCpp.dtype(dtype)) {
            (true, None) => Some(self.format()),
            (false, Some(_)) => Some(LlamaCpp.format()),
            _ => None,
        }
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
        own.or_else(|| LlamaCpp.dtype(name).filter(|name| *name != DType::F64.name()))
    }

    fn split_off_dtype<'a>(&self, stem: &'a str) -> Option<(&'a str, &'static str)> {
        names::split_off_dtype(stem)
    }

    fn has_dtype(&self, model: &Model, dtype: &str) -> bool {
        LlamaCpp.has_dtype(model, dtype)
    }

    fn claims(&self, model: &Model, format: &str) -> bool {
        // Some of transformers' configs have a class too.
        let is_of_transformers =
            || matches!(model.config(), Ok(Some(config)) if config["model_type"].is_string());
        format == LlamaCpp.format()
            && (self.has_layout_of(model) || (class_of(model).is_some() && !is_of_transformers()))
    }

    fn component<'a>(&self, pipeline: &'a Model) -> Result<Option<&'a Model>> {
        let mut denoisers: Vec<&Model> = pipeline.components.iter().collect();
        denoisers.retain(|model| family(model).is_some());
        let (number, named) = match denoisers[..] {
            [denoiser] => return Ok(Some(denoiser)),
            [] => ("no denoiser of a known family", pipeline.components.iter().collect()),
            _ => ("several denoisers, and a single file holds one", denoisers),
        };
        let names = list(named.iter().map(|model| &model.name));
        let error = Error::unsupported(format!("the pipeline has {number}"));
        Err(error
            .in_file(pipeline.path())
            .with_help(format!("name one of the folders in it: {names}")))
    }

    fn check(&self, request: &Request) -> Result<()> {
        request.refuse_projector()?;
        request.check_group_size(&[])
    }

    fn has_layout_of(&self, model: &Model) -> bool {
        family::of_single_file(model).is_some()
    }

    fn is_reversed_for(&self, _is_folder: bool) -> bool {
        false
    }

    fn needs_architecture(&self) -> bool {
        true
    }

    fn dequantize(&self, mut model: Model, _: &Request) -> Result<Model> {
        if class_of(&model).is_some() || self.has_layout_of(&model) {
            family::keep_own_files(&mut model);
        }
        let packed = tensorferry_target::dequantize_with(model, steps::dequantize)?;
        let mut model = steps::restore_shapes(packed.clone(), true)?;
        // What had to be decoded for its shape has no need of 32 bits.
        let half = packing::half_of(&model);
        for (name, old) in packed.tensors.iter().filter(|(_, it)| it.dtype().is_quantised()) {
            if let Some(new) = model.get(name).filter(|new| new.dtype() != old.dtype()) {
                model.set(name, new, half);
            }
        }
        Ok(model)
    }

    fn recipe(&self, model: &mut Model, _: &Request) -> Result<Option<Recipe>> {
        if steps::is_adapter(model)? {
            return Err(steps::adapter_alone(model));
        }
        family::of_folder(model).map(Some).ok_or_else(|| unknown(model))
    }

    fn reverse_recipe(&self, model: &Model, _: &Request) -> Result<Option<Recipe>> {
        Ok(family::of_single_file(model).map(|found| found.recipe))
    }

    fn prepare_for(&self, recipe: &Recipe, model: Model) -> Result<Model> {
        if recipe.format() != Some(Diffusers.name()) {
            return Ok(model);
        }
        match family::of_single_file(&model) {
            Some(found) => single_file::unwrap(model, found.prefix),
            None => Ok(model),
        }
    }

    fn has_adapters(&self) -> bool {
        true
    }

    fn adapter(
        &self,
        adapter: &steps::Adapter,
        base: &Model,
        _: Remap<'_>,
        request: &Request,
    ) -> Result<Model> {
        dialect::convert(self, adapter, base, request)
    }

    fn finish(&self, mut model: Model, request: &Request, size_of: SizeOf<'_>) -> Result<Model> {
        if steps::is_adapter(&model)? && request.format == self.format() {
            return Transformers.finish(model, request, size_of);
        }
        // No config is written, so it does not matter whether the one in passing was right.
        model.notices.retain(|notice| !notice.code().starts_with(DOUBT));
        let file = model.hints.file.clone().unwrap_or_else(|| names::file_name(&model, request));
        let mut model = match request.format == LlamaCpp.format() {
            true => gguf::finish(model, request, size_of)?,
            false => layers::finish(model, request, size_of)?,
        };
        model.hints.file = Some(file);
        Ok(model)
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
            Some(_) if !family::has_a_single_files_names(model) => Ok(None),
            _ => Err(unknown(model)),
        }
    }

    fn has_adapters(&self) -> bool {
        true
    }

    fn adapter(
        &self,
        adapter: &steps::Adapter,
        base: &Model,
        _: Remap<'_>,
        request: &Request,
    ) -> Result<Model> {
        dialect::convert(self, adapter, base, request)
    }

    fn finish(&self, mut model: Model, request: &Request, size_of: SizeOf<'_>) -> Result<Model> {
        // A pipeline's text encoders are transformers' models, and keep their names.
        if class_of(&model).is_some() {
            model.hints.file = Some(format!("{}.safetensors", family::WEIGHTS));
        }
        for notice in model.notices.iter_mut().filter(|it| it.code().starts_with(DOUBT)) {
            let message = format!(
                "the config may be wrong, as {}; or give the right one, as `options.with = config=FILE`",
                notice.message
            );
            *notice = Notice::inexact(message).with_code("config-in-doubt");
        }
        let extra = model.hints.marks.remove(OTHER_MODEL).unwrap_or_default();
        single_file::leave_others_out(&mut model, "the folder", |name| extra.contains(name));
        if !model.recipes.is_empty() {
            model.tensors.metadata_mut().remove(single_file::HEADER);
        }
        // diffusers computes with neither the blocks of a GGUF nor 8-bit floats.
        let half = packing::half_of(&model);
        for (name, tensor) in &model.tensors.clone() {
            if tensor.dtype().is_real() && !tensor.dtype().is_plain_float() {
                model.set(name, tensor.cast(DType::F32)?, half);
            }
        }
        Transformers.finish(model, request, size_of)
    }
}
