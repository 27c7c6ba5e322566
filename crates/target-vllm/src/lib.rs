//! The target for vLLM: folders in the scheme of compressed-tensors, made without calibration data.
//!
//! | Module | Job |
//! |---|---|
//! | `modules` | Which weights vLLM loads together |
//! | `layers` | Its types, and which shapes its kernels take |
//! | `floats` | The 16-bit float that the model runs in |
//! | `coverage` | Refusing a model that the recipes do not know enough of |
//! | `config` | The `quantization_config` that tells each layer's scheme |
//! | `patterns` | Naming layers there, so that every loader finds them |
//!
//! The `vllm` recipes take stacked experts apart and mark the linear layers. A further mark such as
//! `not_int4` keeps one type from a weight. The rules come from the source of vLLM 0.36's loader.

#![forbid(unsafe_code)]

mod config;
mod coverage;
mod floats;
mod layers;
mod modules;
mod patterns;

use tensorferry_remap::Recipe;
use tensorferry_steps as steps;
use tensorferry_store::{Error, Model, Result};
use tensorferry_target::recipes::for_runtime;
use tensorferry_target::{Request, SizeOf, Target, packing};

use self::layers::Layers;

/// vLLM, and others that read compressed-tensors, such as SGLang and transformers.
#[derive(Clone, Copy, Debug)]
pub struct Vllm;

impl Target for Vllm {
    fn name(&self) -> &'static str {
        "vllm"
    }

    fn format(&self) -> &'static str {
        "safetensors"
    }

    fn schemes(&self) -> &'static [&'static str] {
        &["compressed-tensors", "fp8", "gptq", "awq", "mxfp4", "modelopt"]
    }

    fn dtypes(&self) -> Vec<&'static str> {
        packing::FLOATS.map(|float| float.name()).into_iter().chain(layers::names()).collect()
    }

    fn check(&self, request: &Request) -> Result<()> {
        request.refuse_projector()?;
        request.refuse_several_dtypes()
    }

    fn needs_architecture(&self) -> bool {
        true
    }

    fn dequantize(&self, model: Model, _: &Request) -> Result<Model> {
        tensorferry_target::dequantize_with(model, steps::dequantize)
    }

    fn recipe(&self, model: &mut Model, request: &Request) -> Result<Option<Recipe>> {
        if steps::is_adapter(model)? {
            return Err(steps::adapter_alone(model));
        }
        if model.own_config()?.is_none_or(|config| !config["model_type"].is_string()) {
            let help = "give the model's folder, or its config with `options.with = config=FILE`";
            let error = Error::invalid("no config.json names its architecture");
            return Err(error.in_file(model.path()).with_help(help));
        }
        model.notices.extend(tensorferry_llama_cpp::lacking(model)?);
        for_runtime(self.name(), model, request, Some)
    }

    fn finish(&self, mut model: Model, request: &Request, size_of: SizeOf<'_>) -> Result<Model> {
        request.require_folder("vLLM")?;
        request.check_group_size(&layers::GROUP_SIZES)?;
        coverage::check(&model, request)?;
        request.edit_metadata(&mut model, self.key_types())?;
        let layers = Layers { request, half: floats::settle(&mut model, request)? };
        packing::finish(model, request, size_of, &layers)
    }
}
