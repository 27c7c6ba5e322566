//! The targets for llama.cpp and whisper.cpp, the runtimes of the ggml project.
//!
//! Their recipes give a model ggml's names and layouts. This crate has what recipes cannot say:
//!
//! | Module | Job |
//! |---|---|
//! | `recipes` | Which built-in recipe a model needs, in either direction |
//! | `builtins` | What those recipes call: tokenizers, rope factors, model cards, mel filters |
//! | `quantise` | Each tensor's type: llama-quantize's mixes, importance matrices and target sizes |
//! | `codes` | Keeping the codes of a model that was published in NVFP4, MXFP4 or FP8 |
//! | `describe` | The metadata and the file name that depend on those types |
//! | `programs` | Running llama.cpp, to calibrate and to measure |
//! | `adapter` | LoRAs that llama.cpp applies as it runs |

#![forbid(unsafe_code)]

mod adapter;
mod builtins;
mod codes;
mod describe;
mod key_types;
pub mod programs;
mod quantise;
mod recipes;

use tensorferry_quant::Mix;
use tensorferry_remap::Recipe;
use tensorferry_steps as steps;
use tensorferry_store::{DType, Error, Model, Notice, Result, TensorStore, Value};
use tensorferry_target::{KeyTypes, Remap, Request, SizeOf, Target};

pub use self::builtins::builtins;
pub use self::builtins::card::restate;
pub use self::quantise::estimates;
pub use self::recipes::lacking;

const ARCHITECTURE: &str = "general.architecture";

/// llama.cpp, and all that is built on it: GGUF files.
#[derive(Clone, Copy, Debug)]
pub struct LlamaCpp;

/// whisper.cpp, and the other programs that read GGML files.
#[derive(Clone, Copy, Debug)]
pub struct WhisperCpp;

impl Target for LlamaCpp {
    fn name(&self) -> &'static str {
        "llama.cpp"
    }

    fn format(&self) -> &'static str {
        "gguf"
    }

    fn dtypes(&self) -> Vec<&'static str> {
        let mixes = Mix::ALL.iter().map(|mix| mix.name());
        ["f16", "bf16", "f32", "f64"].into_iter().chain(mixes).collect()
    }

    fn dtype(&self, name: &str) -> Option<&'static str> {
        match name.parse::<Mix>() {
            Ok(mix) => Some(mix.name()),
            Err(_) => self.dtypes().into_iter().find(|known| *known == name),
        }
    }

    fn has_dtype(&self, model: &Model, dtype: &str) -> bool {
        let Some(main) = model.main_dtype() else { return true };
        let Ok(mix) = dtype.parse::<Mix>() else { return main.name() == dtype };
        // Published mixes differ from llama-quantize's in many tensors, so the file's word counts.
        let stated = model.metadata().get("general.file_type").and_then(Value::as_integer);
        main.is_quantised() && (stated == Some(mix.file_type()) || main == mix.base())
    }

    fn key_types(&self) -> KeyTypes {
        KeyTypes::Typed(key_types::type_of)
    }

    fn is_implied_by(&self, request: &Request) -> bool {
        request.has_several_dtypes
            || request.mmproj
            || request.target_size.is_some()
            || request.types_from.is_some()
            || request.imatrix.is_some()
    }

    fn check(&self, request: &Request) -> Result<()> {
        if request.mmproj && request.is_sharded {
            let error = Error::unsupported("llama.cpp cannot load a projector that is split");
            return Err(error.with_help("leave out `options.max_shard_size`"));
        }
        request.check_group_size(&[])
    }

    fn takes_as_it_is(&self, model: &Model) -> bool {
        self.has_layout_of(model)
    }

    fn has_layout_of(&self, model: &Model) -> bool {
        model.checkpoint().format == self.format() && model.recipes.is_empty()
    }

    fn needs_architecture(&self) -> bool {
        true
    }

    fn dequantize(&self, mut model: Model, request: &Request) -> Result<Model> {
        let is_retyped = request.dtype.is_some() || request.quantiser_option().is_some();
        if is_retyped && self.has_layout_of(&model) {
            model = codes::scales::multiply_in(model)?;
        }
        tensorferry_target::dequantize_with(model, |model| {
            if request.keeps_names {
                return steps::dequantize(model);
            }
            steps::dequantize_keeping_codes(model, codes::are_wanted(request))
        })
    }

    fn recipe(&self, model: &mut Model, request: &Request) -> Result<Option<Recipe>> {
        if request.mmproj {
            return recipes::for_projector(model, request).map(Some);
        }
        if self.has_layout_of(model) {
            return Ok(None);
        }
        recipes::for_model(model, request)
    }

    fn reverse_recipe(&self, model: &Model, request: &Request) -> Result<Option<Recipe>> {
        recipes::reverse(model, request)
    }

    fn prepare_for(&self, recipe: &Recipe, model: Model) -> Result<Model> {
        if recipe.is_reversed() { codes::scales::multiply_in(model) } else { Ok(model) }
    }

    fn multiply_scales_in(&self, mut model: Model) -> Result<Model> {
        model.notices.extend(codes::scales::inseparable(&model));
        codes::scales::multiply_in(model)
    }

    fn has_adapters(&self) -> bool {
        true
    }

    fn adapter(
        &self,
        adapter: &steps::Adapter,
        base: &Model,
        remap: Remap<'_>,
        request: &Request,
    ) -> Result<Model> {
        adapter::convert(adapter, base, remap, request)
    }

    fn finish(&self, model: Model, request: &Request, size_of: SizeOf<'_>) -> Result<Model> {
        let mut model = quantise::finish(codes::keep(model, request)?, request, size_of, self)?;
        if request.dtype.as_deref() == Some(DType::F64.name()) && is_for_llama_cpp(&model) {
            let message = "llama.cpp cannot compute in f64; f32 is the widest that it runs";
            model.notify(Notice::inexact(message).with_code("f64"));
        }
        describe::name_file(&mut model, request, "model", "gguf");
        Ok(model)
    }
}

impl Target for WhisperCpp {
    fn name(&self) -> &'static str {
        "whisper.cpp"
    }

    fn format(&self) -> &'static str {
        "ggml"
    }

    fn dtypes(&self) -> Vec<&'static str> {
        LlamaCpp.dtypes()
    }

    fn dtype(&self, name: &str) -> Option<&'static str> {
        LlamaCpp.dtype(name)
    }

    fn has_dtype(&self, model: &Model, dtype: &str) -> bool {
        LlamaCpp.has_dtype(model, dtype)
    }

    fn key_types(&self) -> KeyTypes {
        LlamaCpp.key_types()
    }

    fn check(&self, request: &Request) -> Result<()> {
        request.refuse_projector()?;
        LlamaCpp.check(request)
    }

    /// A GGUF becomes a GGML file as it is.
    fn takes_as_it_is(&self, model: &Model) -> bool {
        LlamaCpp.has_layout_of(model)
    }

    fn dequantize(&self, model: Model, request: &Request) -> Result<Model> {
        LlamaCpp.dequantize(model, request)
    }

    fn recipe(&self, model: &mut Model, request: &Request) -> Result<Option<Recipe>> {
        recipes::for_ggml(model, request)
    }

    fn finish(&self, model: Model, request: &Request, size_of: SizeOf<'_>) -> Result<Model> {
        let mut model = quantise::finish(model, request, size_of, self)?;
        check_fixed_types(&model, request)?;
        describe::name_file(&mut model, request, "ggml-model", "bin");
        Ok(model)
    }
}

/// The readers of GGML files do not look at a tensor's type. Their recipes fix the ones they expect.
fn check_fixed_types(model: &Model, request: &Request) -> Result<()> {
    for (name, tensor) in &model.tensors {
        let Some(expected) = model.fixed_dtype(name) else { continue };
        let cause = if tensor.dtype() != expected {
            format!("expects `{name}` in {expected}, whatever `options.tensor_types` says")
        } else if request.target_size.is_some() {
            "expects one type for all matrices, which leaves `options.target_size` no choice".into()
        } else {
            continue;
        };
        let error = Error::unsupported(format!("the program that reads this file {cause}"));
        return Err(error.with_help("choose the type with `options.dtype` alone"));
    }
    Ok(())
}

/// Whether the store is a model for llama.cpp, whose rules then apply.
fn is_for_llama_cpp(store: &dyn TensorStore) -> bool {
    store.metadata().get(ARCHITECTURE).is_some()
}
