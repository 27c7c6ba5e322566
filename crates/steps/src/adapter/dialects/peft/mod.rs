//! LoRA and AdaLoRA adapters, as peft saves them.
//!
//! The tensors have the names that the adapted model had in memory, and their scales are in the
//! [`config`]. This module sorts the tensors by what their names say they are.

mod config;
mod folder;
mod patterns;
mod stacks;
mod wrapped;

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use tensorferry_store::text::list;
use tensorferry_store::{DType, Error, Model, Result, Tensor};

pub(super) use self::config::Config;
pub use self::folder::{adapter_alone, adapter_beside, is_adapter, unmerged_adapter};
pub use self::wrapped::merge_wrapped;
use crate::adapter::{Adapter, Layer, Pair, TokenRows, Whole};
use crate::arithmetic::{Held, Pick, pick_rows};

pub(super) const CONFIG: &str = "adapter_config.json";

/// The parts that peft's wrappers, and torch's, put in a name.
const WRAPPERS: [&str; 6] = [
    "base_layer",
    "token_adapter",
    "modules_to_save",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
];

/// The tensors of one adapted layer, while they are being found.
#[derive(Default)]
struct Parts {
    is_embedding: bool,
    a: Option<Tensor>,
    b: Option<Tensor>,
    /// AdaLoRA's singular values.
    e: Option<Tensor>,
    bias: Option<Tensor>,
    magnitudes: Option<Tensor>,
    sources: Vec<String>,
}

pub(super) fn read(model: &Model) -> Result<Option<Adapter>> {
    let Some(json) = model.json(CONFIG)? else { return Ok(None) };
    let config = Config::new(json, model)?;
    config.check_start()?;
    describe(model, &config).map(Some)
}

fn describe(model: &Model, config: &Config) -> Result<Adapter> {
    let mut adapter = Adapter::new(model.clone());
    adapter.source.notices.extend(config.unknown_settings());
    adapter.keeps_tie = config.keeps_tie;
    adapter.class = config.class();
    adapter.alpha = Some(config.alpha);

    // A module has one wrapper around another for each of its adapted parameters.
    let mut layers: IndexMap<(String, usize), Parts> = IndexMap::new();
    let (mut wholes, mut owners) = (IndexMap::new(), IndexSet::new());
    for (source, tensor) in &model.tensors {
        let (parts, owner) = parts_of(source);
        owners.extend(owner);
        let (source, tensor) = (source.to_owned(), tensor.clone());
        if let Some(at) = parts.iter().position(|part| part.starts_with("lora_")) {
            let depth = parts[..at].iter().filter(|part| **part == "base_layer").count();
            let layer = layers.entry((unwrapped(&parts[..at]), depth)).or_default();
            layer.add(&parts[at..], tensor).map_err(|error| error.in_tensor(&source))?;
            layer.sources.push(source);
        } else if let [module @ .., "trainable_tokens_delta"] = &parts[..] {
            let module = unwrapped(module);
            let tokens = config.tokens_of(&module)?;
            adapter.token_rows.push(TokenRows { module, tokens, rows: tensor, source });
        } else if !parts.contains(&"original_module") {
            // A trained copy may be saved under two names, beside its untrained original.
            let name = unwrapped(&parts);
            let is_copy = config.saves(&name);
            wholes.insert(name.clone(), Whole { name, tensor, is_copy, source });
        }
    }
    if owners.len() > 1 {
        let message = format!("it holds several adapters: {}", list(owners));
        return Err(Error::unsupported(message).with_help("save the one that you mean with peft"));
    }
    if layers.is_empty() && adapter.token_rows.is_empty() {
        return Err(Error::malformed("it has no `lora_A` and `lora_B` tensors").with_help(
            "give the adapter that peft's `save_pretrained` wrote, and not a whole model",
        ));
    }

    adapter.wholes = wholes.into_values().collect();
    let held = Arc::default();
    for ((module, depth), layer) in layers {
        let source = layer.sources[0].clone();
        let pair = layer.finish(&module, depth, config, &held);
        adapter.pairs.extend(pair.map_err(|error| error.in_tensor(&source))?);
    }
    Ok(adapter)
}

/// The parts of a name, less peft's prefix. Trainers leave in the adapter's own name, which is
/// usually `default`; that is given apart.
fn parts_of(name: &str) -> (Vec<&str>, Option<&str>) {
    let name = name.strip_prefix("base_model.model.").unwrap_or(name);
    let mut parts: Vec<_> = name.split('.').collect();
    let is_by_adapter = |part: &str| {
        part.starts_with("lora_") || ["modules_to_save", "trainable_tokens_delta"].contains(&part)
    };
    let is_owner = |two: &[&str]| is_by_adapter(two[0]) && !["weight", "bias"].contains(&two[1]);
    let owner = parts.windows(2).position(is_owner).map(|at| parts.remove(at + 1));
    (parts, owner)
}

fn unwrapped(parts: &[&str]) -> String {
    parts.iter().copied().filter(|part| !WRAPPERS.contains(part)).collect::<Vec<_>>().join(".")
}

impl Parts {
    fn add(&mut self, role: &[&str], tensor: Tensor) -> Result<()> {
        self.is_embedding |= role[0].starts_with("lora_embedding");
        let place = match role {
            ["lora_A", "weight"] | ["lora_A" | "lora_embedding_A"] => &mut self.a,
            ["lora_B", "weight"] | ["lora_B" | "lora_embedding_B"] => &mut self.b,
            ["lora_E"] => &mut self.e,
            ["lora_B", "bias"] => &mut self.bias,
            ["lora_magnitude_vector"] | ["lora_magnitude_vector", "weight"] => &mut self.magnitudes,
            _ => return Err(Error::unsupported("this part of an adapter is not supported")),
        };
        // What AdaLoRA has pruned to nothing keeps its axes, and a shard that was not gathered has one.
        if tensor.shape() == [0] {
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

    /// The pair, unless AdaLoRA has pruned all of it.
    fn finish(
        self,
        module: &str,
        depth: usize,
        config: &Config,
        held: &Arc<Held>,
    ) -> Result<Option<Pair>> {
        let Self { is_embedding, a, b, e, bias, magnitudes, sources } = self;
        let (Some(mut a), Some(b)) = (a, b) else {
            return Err(Error::malformed(format!("`{module}` lacks its `lora_A` or its `lora_B`")));
        };
        let check = |is_set: bool, setting: &str, is_there: bool, part: &str| {
            let has = match (is_set, is_there) {
                (true, false) => "no",
                (false, true) => "a",
                _ => return Ok(()),
            };
            let message = format!("`{module}` has {has} `{part}`, against {CONFIG}'s `{setting}`");
            Err(Error::malformed(message).with_help("the config may be another adapter's"))
        };
        check(config.is_dora, "use_dora", magnitudes.is_some(), "lora_magnitude_vector")?;
        check(config.is_adaptive, "peft_type", e.is_some(), "lora_E")?;
        if let Some(parameter) = stacks::parameter_of(module, depth, config)? {
            return stacks::pair(parameter, [a, b], sources, config, held).map(Some);
        }

        let rank = a.shape().first().copied().unwrap_or(1);
        if let Some(singular_values) = e {
            if rank == 0 {
                return Ok(None);
            }
            a = with_rows_scaled(&a, &singular_values)?;
        }
        let inputs_first = config.inputs_first;
        let layer = if is_embedding { Layer::Embedding } else { Layer::Linear { inputs_first } };
        let pair = Pair::new(module, layer, [a, b], config.scale(module, rank)?, sources);
        Ok(Some(Pair { bias, magnitudes, ..pair }))
    }
}

fn with_rows_scaled(a: &Tensor, factors: &Tensor) -> Result<Tensor> {
    let (shape, count) = (a.shape(), factors.element_count());
    if shape.len() < 2 || shape[0] as u64 != count {
        return Err(Error::malformed(format!("{count} singular values do not go with {shape:?}")));
    }
    let factors = factors.cast(DType::F32)?.to_vec::<f32>()?;
    let picks = (0..).zip(factors).map(|(row, factor)| Some(Pick::new(row, factor))).collect();
    pick_rows(&a.reshape(&[shape[0], shape[1..].iter().product()])?, &picks)?.reshape(shape)
}
