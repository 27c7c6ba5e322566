//! The target for frameworks that take plain tensors under any names.

use tensorferry_remap::Recipe;
use tensorferry_steps as steps;
use tensorferry_store::{Error, Model, Notice, Result};

use crate::{Request, SizeOf, Target};

/// transformers, and likewise PyTorch, Paddle and numpy: floats, in whatever layout the model has.
#[derive(Clone, Copy, Debug)]
pub struct Transformers;

impl Target for Transformers {
    fn name(&self) -> &'static str {
        "transformers"
    }

    fn format(&self) -> &'static str {
        "safetensors"
    }

    fn reads(&self, _format: &str) -> bool {
        true
    }

    fn dtypes(&self) -> Vec<&'static str> {
        vec!["f16", "bf16", "f32", "f64"]
    }

    fn check(&self, request: &Request) -> Result<()> {
        request.refuse_projector()?;
        if let Some(option) = request.quantiser_option() {
            let message = format!("{option} is for quantising, and this output has plain floats");
            return Err(Error::unsupported(message).with_help(
                "end the output in .gguf, or pass `options.target = mlx`, vllm or comfyui",
            ));
        }
        request.refuse_several_dtypes()
    }

    fn dequantize(&self, mut model: Model, request: &Request) -> Result<Model> {
        // A copy keeps its codes, and the config that explains them.
        if request.dtype.is_some() {
            model = crate::dequantize_with(model, steps::dequantize)?;
        }
        steps::restore_shapes(model, request.dtype.is_some())
    }

    fn recipe(&self, model: &mut Model, _: &Request) -> Result<Option<Recipe>> {
        if steps::is_adapter(model)? {
            let alone = steps::adapter_alone(model);
            let message = format!("{}; {}", alone.message(), alone.help().unwrap_or_default());
            model.notify(Notice::note(message).with_code("adapter-alone"));
        }
        Ok(None)
    }

    fn finish(&self, mut model: Model, request: &Request, _: SizeOf<'_>) -> Result<Model> {
        let wanted = match &request.dtype {
            Some(name) => Some(name.parse()?),
            None => None,
        };
        request.edit_metadata(&mut model, self.key_types())?;
        let dtypes = model.dtypes(std::iter::repeat(wanted));
        model.encoded(&dtypes, |_, tensor, dtype| request.cast(tensor, dtype))
    }
}
