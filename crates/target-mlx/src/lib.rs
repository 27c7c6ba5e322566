//! The target for MLX: the folders that mlx-lm runs.
//!
//! mlx-lm has transformers' names for most tensors, but rearranges some as it loads them: it stacks
//! experts, turns convolutions and splits latent attention. It cannot do that to quantised tensors,
//! so the `mlx-` recipes write the layout that it ends with, and undo it when such a folder is read.
//! Their marks say which weights are quantised, and the module `layers` does that.

#![forbid(unsafe_code)]

mod layers;

use tensorferry_remap::Recipe;
use tensorferry_steps as steps;
use tensorferry_store::{Error, Model, Notice, Result, TensorStore, Value};
use tensorferry_target::recipes::{for_runtime, model_types};
use tensorferry_target::{Remap, Request, SizeOf, Target, Transformers, adapters, packing};

use self::layers::Layers;

/// The header's key for the framework that saved a file.
const FRAMEWORK: &str = "format";

/// mlx-lm, and all that is built on it.
#[derive(Clone, Copy, Debug)]
pub struct Mlx;

impl Target for Mlx {
    fn name(&self) -> &'static str {
        "mlx"
    }

    fn format(&self) -> &'static str {
        "safetensors"
    }

    fn schemes(&self) -> &'static [&'static str] {
        &["mlx"]
    }

    fn dtypes(&self) -> Vec<&'static str> {
        packing::FLOATS.map(|float| float.name()).into_iter().chain(layers::names()).collect()
    }

    fn check(&self, request: &Request) -> Result<()> {
        request.refuse_projector()?;
        request.refuse_several_dtypes()
    }

    /// The header is the only mark of a folder that is not quantised, and the oldest lack it.
    fn has_layout_of(&self, model: &Model) -> bool {
        let framework = model.metadata().get(FRAMEWORK).and_then(Value::as_str);
        let is_packed =
            || matches!(steps::quantisation_method(model), Ok(Some(it)) if it == self.name());
        matches!(model.own_config(), Ok(Some(_))) && (framework == Some(self.name()) || is_packed())
    }

    /// Its names are so like transformers' that nobody would see the difference.
    fn is_reversed_for(&self, _is_folder: bool) -> bool {
        true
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
        let recipe = for_runtime(self.name(), model, request, Some)?;
        recipe.map(Some).ok_or_else(|| unknown(model, "to MLX; mlx-lm may lack it"))
    }

    fn reverse_recipe(&self, model: &Model, request: &Request) -> Result<Option<Recipe>> {
        if steps::scheme_of_codes(model).is_some() {
            let error = Error::unsupported("MLX's layout cannot be undone while it is quantised");
            return Err(error.in_file(model.path()).with_help(
                "dequantise it with `options.dtype = bf16`, or copy it with `options.recipe = none`",
            ));
        }
        let recipe = for_runtime(self.name(), model, request, |recipe| recipe.reverse().ok())?;
        recipe.map(Some).ok_or_else(|| unknown(model, "back from MLX's layout"))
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
        let dtype = adapters::dtype(self, request)?;
        let adapter = adapter.within(base)?;
        let mut output = adapter.source.successor();
        if adapter.changes_prompts(base)? {
            let message = format!(
                "it was trained with its own chat template or end token, and mlx-lm would use the \
                 base's; {}",
                adapters::MERGE_INSTEAD
            );
            output.notify(Notice::incomplete(message).with_code("adapter-tokenizer"));
        }
        let written = adapter
            .factors(base, request.lora_scale, remap)
            .and_then(|factors| steps::adapter::mlx::write(&factors, output));
        written.map_err(|error| adapters::merge_instead(error, &adapter))?.rounded(dtype)
    }

    fn finish(&self, mut model: Model, request: &Request, size_of: SizeOf<'_>) -> Result<Model> {
        request.require_folder("mlx-lm")?;
        if steps::is_adapter(&model)? {
            return Transformers.finish(model, request, size_of);
        }
        request.check_group_size(&steps::schemes::mlx::GROUP_SIZES)?;
        model.tensors.metadata_mut().insert(FRAMEWORK, self.name());
        request.edit_metadata(&mut model, self.key_types())?;
        let layers = Layers::new(&model, request);
        packing::finish(model, request, size_of, &layers)
    }
}

fn unknown(model: &Model, way: &str) -> Error {
    let kinds = model.own_config().ok().flatten().map(model_types).unwrap_or_default();
    let error = match kinds.first() {
        Some(kind) => Error::unsupported(format!(
            "no recipe takes the architecture `{kind}` {way}"
        ))
        .with_help(
            "write one, starting from the built-in `mlx-llama`, and pass it with \
             `options.recipe = FILE`; or pass `options.recipe = none` to keep the tensors as they are",
        ),
        None => Error::invalid("no config.json names its architecture")
            .with_help("give the model's folder, or its config with `options.with = config=FILE`"),
    };
    error.in_file(model.path())
}
