//! The runtimes that a model can be written for.

use tensorferry_remap::suggest;

pub use tensorferry_diffusion::{ComfyUi, Diffusers};
pub use tensorferry_llama_cpp::{LlamaCpp, WhisperCpp};
pub use tensorferry_mlx::Mlx;
pub use tensorferry_ollama::Ollama;
pub use tensorferry_target::{Request, Target, Transformers};
pub use tensorferry_vllm::Vllm;

use crate::{Error, Format, Result};

/// Every built-in target. Where two know a model's layout, as with a diffusion model's GGUF, the
/// first is right.
pub static ALL: &[&dyn Target] =
    &[&Transformers, &Mlx, &Vllm, &ComfyUi, &Diffusers, &LlamaCpp, &WhisperCpp, &Ollama];

/// A longer list of dtypes would hide the rest of a message.
const MOST_LISTED: usize = 10;

/// The built-in target with this [name](Target::name).
pub fn named(name: &str) -> Option<&'static dyn Target> {
    ALL.iter().copied().find(|target| target.name().eq_ignore_ascii_case(name))
}

/// The option that chooses `target`. Most people know the usual ones by their formats.
fn option_for(target: &dyn Target) -> String {
    match target.format().parse::<Format>() {
        Ok(format) if format.row().target.name() == target.name() => {
            format!("`options.format = {format}`")
        }
        _ => format!("`options.target = {}`", target.name()),
    }
}

/// The name that `target` has for the dtype that the user typed.
pub(crate) fn dtype(target: &dyn Target, typed: &str) -> Result<&'static str> {
    let typed = typed.trim().to_ascii_lowercase();
    let name = match typed.as_str() {
        "fp16" | "float16" | "half" => "f16",
        "bfloat16" => "bf16",
        "fp32" | "float32" | "float" => "f32",
        "fp64" | "float64" | "double" => "f64",
        other => other,
    };
    if let Some(known) = target.dtype(name) {
        return Ok(known);
    }
    let others = ALL.iter().filter(|other| {
        other.dtypes().contains(&name)
            || (other.format() != "safetensors" && other.dtype(name).is_some())
    });
    let others: Vec<_> = others.map(|other| option_for(*other)).collect();
    if others.is_empty() {
        let error = Error::invalid(format!("`{name}` is not a dtype that can be written"));
        return Err(error.with_help(suggest(name, target.dtypes())));
    }
    let mut help = format!("for {name}, pass {}", others.join(" or "));
    let own = target.dtypes();
    if own.len() <= MOST_LISTED {
        help += &format!("; or else choose from {}", own.join(", "));
    }
    let message = format!("an output for {} cannot be {name}", target.name());
    Err(Error::unsupported(message).with_help(help))
}
