//! An adapter's tensors, sorted by what their names say they are.

use indexmap::IndexMap;
use tensorferry_store::{Error, Result, Tensor};

use super::config::Config;
use tensorferry_store::Model;

/// The parts that peft's wrappers, and torch's, put in a name.
const WRAPPERS: [&str; 6] = [
    "base_layer",
    "token_adapter",
    "modules_to_save",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
];

/// Everything in an adapter, by the names that the adapted model had in memory.
pub(super) struct Contents {
    pub(super) pairs: Vec<Pair>,
    pub(super) wholes: Vec<Whole>,
    pub(super) token_rows: Vec<TokenRows>,
}

/// The two matrices for one weight: the change is `b @ a`.
pub(super) struct Pair {
    pub(super) module: String,
    /// How many more wrappers are around this one. A module has one for each adapted parameter.
    pub(super) depth: usize,
    pub(super) is_embedding: bool,
    pub(super) a: Tensor,
    pub(super) b: Tensor,
    pub(super) bias: Option<Tensor>,
    pub(super) magnitudes: Option<Tensor>,
    /// The names of all these in the adapter.
    pub(super) sources: Vec<String>,
}

/// A tensor that takes the place of the base's.
pub(super) struct Whole {
    pub(super) name: String,
    pub(super) tensor: Tensor,
    /// Whether it was trained as a copy, and so apart from any tensor that it was tied to.
    pub(super) is_copy: bool,
    pub(super) source: String,
}

/// Rows that take the place of some tokens' rows.
pub(super) struct TokenRows {
    pub(super) module: String,
    pub(super) tokens: Vec<usize>,
    pub(super) rows: Tensor,
    pub(super) source: String,
}

/// A [`Pair`] whose tensors are still being found.
#[derive(Default)]
struct Partial {
    is_embedding: bool,
    a: Option<Tensor>,
    b: Option<Tensor>,
    bias: Option<Tensor>,
    magnitudes: Option<Tensor>,
    sources: Vec<String>,
}

impl Contents {
    pub(super) fn read(adapter: &Model, config: &Config) -> Result<Self> {
        let mut partials: IndexMap<(String, usize), Partial> = IndexMap::new();
        let mut wholes = IndexMap::new();
        let mut token_rows = Vec::new();
        for (source, tensor) in &adapter.tensors {
            let (source, tensor) = (source.to_owned(), tensor.clone());
            let parts = parts_of(&source);
            if let Some(at) = parts.iter().position(|part| part.starts_with("lora_")) {
                let depth = parts[..at].iter().filter(|part| **part == "base_layer").count();
                let partial = partials.entry((unwrapped(&parts[..at]), depth)).or_default();
                partial.add(&parts[at..], tensor).map_err(|error| error.in_tensor(&source))?;
                partial.sources.push(source);
            } else if let [module @ .., "trainable_tokens_delta"] = &parts[..] {
                let module = unwrapped(module);
                let tokens = config.tokens_of(&module)?;
                token_rows.push(TokenRows { module, tokens, rows: tensor, source });
            } else if !parts.contains(&"original_module") {
                // A trained copy may be saved under two names, beside its untrained original.
                let name = unwrapped(&parts);
                let is_copy = config.saves(&name);
                wholes.insert(name.clone(), Whole { name, tensor, is_copy, source });
            }
        }

        let mut pairs = Vec::new();
        for ((module, depth), partial) in partials {
            pairs.push(partial.finish(module, depth, config)?);
        }
        if pairs.is_empty() && token_rows.is_empty() {
            return Err(Error::malformed("it has no `lora_A` and `lora_B` tensors").with_help(
                "give the adapter that peft's `save_pretrained` wrote, and not a whole model",
            ));
        }
        Ok(Self { pairs, wholes: wholes.into_values().collect(), token_rows })
    }
}

/// The parts of a name, less peft's prefix and the adapter's own name, which trainers leave in.
fn parts_of(name: &str) -> Vec<&str> {
    let name = name.strip_prefix("base_model.model.").unwrap_or(name);
    let mut parts: Vec<_> = name.split('.').collect();
    parts.dedup_by(|part, before| {
        let is_by_adapter = before.starts_with("lora_")
            || ["modules_to_save", "trainable_tokens_delta"].contains(before);
        is_by_adapter && *part == "default"
    });
    parts
}

fn unwrapped(parts: &[&str]) -> String {
    parts.iter().copied().filter(|part| !WRAPPERS.contains(part)).collect::<Vec<_>>().join(".")
}

impl Partial {
    fn add(&mut self, role: &[&str], tensor: Tensor) -> Result<()> {
        self.is_embedding |= role[0].starts_with("lora_embedding");
        let place = match role {
            ["lora_A", "weight"] | ["lora_embedding_A"] => &mut self.a,
            ["lora_B", "weight"] | ["lora_embedding_B"] => &mut self.b,
            ["lora_B", "bias"] => &mut self.bias,
            ["lora_magnitude_vector"] | ["lora_magnitude_vector", "weight"] => &mut self.magnitudes,
            _ => return Err(Error::unsupported("this part of an adapter is not supported")),
        };
        if tensor.element_count() == 0 {
            return Err(Error::malformed("it is empty").with_help(
                "under ZeRO stage 3 or FSDP, gather the parameters before saving the adapter",
            ));
        }
        if !tensor.dtype().is_float() {
            return Err(Error::malformed(format!("it is {}, not floating", tensor.dtype())));
        }
        match place.replace(tensor) {
            Some(_) => Err(Error::malformed("the adapter has it twice, under two names")),
            None => Ok(()),
        }
    }

    fn finish(self, module: String, depth: usize, config: &Config) -> Result<Pair> {
        let Self { is_embedding, a, b, bias, magnitudes, sources } = self;
        let (Some(a), Some(b)) = (a, b) else {
            return Err(Error::malformed(format!("`{module}` lacks its `lora_A` or its `lora_B`")));
        };
        if magnitudes.is_some() != config.is_dora {
            let has = if config.is_dora { "no" } else { "a" };
            return Err(Error::malformed(format!(
                "`use_dora` is {}, but `{module}` has {has} `lora_magnitude_vector`",
                config.is_dora
            )));
        }
        Ok(Pair { module, depth, is_embedding, a, b, bias, magnitudes, sources })
    }
}
