//! The ways in which libraries save adapters. Each is read into an [`Adapter`].
//!
//! To add one, write its `read`, and give it a row in [`DIALECTS`].

pub mod diffusion;
mod llama_cpp;
pub mod mlx;
pub(super) mod peft;

use tensorferry_store::{Error, Model, Result};

use super::Adapter;
use crate::arithmetic::finite;

/// Reads an adapter, unless it is of another dialect.
type Dialect = fn(&Model) -> Result<Option<Adapter>>;

/// Those that the weights' own file announces come before those that a file beside it does.
const DIALECTS: [Dialect; 4] = [llama_cpp::read, diffusion::read, mlx::read, peft::read];

/// How the libraries' names for the factors of a product begin, in lower case.
const FACTORS: [&str; 9] = [
    "lora_a",
    "lora_b",
    "lora_down",
    "lora_up",
    "lora_embedding_",
    "lora_linear_layer",
    "lora_mid",
    "lokr_",
    "hada_",
];

impl Adapter {
    /// Reads an adapter that peft or mlx-lm saved, one for llama.cpp, or an image model's LoRA.
    pub fn read(model: &Model) -> Result<Self> {
        for dialect in DIALECTS {
            if let Some(adapter) = dialect(model).map_err(|error| error.in_file(model.path()))? {
                return adapter.guarded();
            }
        }
        let message = format!(
            "there is no {} beside its weights, and its tensors' names are not those of kohya's, \
             ComfyUI's or diffusers' adapters",
            peft::CONFIG
        );
        Err(Error::not_found(message).in_file(model.path()).with_help(
            "give the folder in which peft or mlx-lm saved the adapter, or a GGUF adapter; merge any \
             other kind with its trainer",
        ))
    }

    /// Has the factors fail when they are read, if the training had diverged.
    fn guarded(mut self) -> Result<Self> {
        let path = self.source.path();
        for pair in &mut self.pairs {
            let tensors = [&mut pair.a, &mut pair.b].into_iter();
            for tensor in tensors.chain(&mut pair.bias).chain(&mut pair.magnitudes) {
                *tensor = finite(tensor, path, &pair.name)?;
            }
        }
        for difference in &mut self.differences {
            difference.values = finite(&difference.values, path, &difference.name)?;
        }
        for trained in &mut self.token_rows {
            trained.rows = finite(&trained.rows, path, &trained.source)?;
        }
        Ok(self)
    }
}

/// Whether a tensor of this name is one matrix of a pair, in any library's dialect.
pub(crate) fn is_factor(name: &str) -> bool {
    let name = name.to_ascii_lowercase().replace(".lora.", ".lora_");
    name.split('.').any(|part| FACTORS.iter().any(|factor| part.starts_with(factor)))
}
