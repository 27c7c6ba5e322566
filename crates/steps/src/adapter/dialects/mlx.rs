//! LoRA and DoRA as mlx-lm trains and loads them, with the names and layouts of an MLX folder.
//!
//! A layer has `lora_a`, `[inputs, rank]`, and `lora_b`, `[rank, outputs]`. A stack of experts has
//! them the other way round, after an axis of experts. There is one rank and one scale for all.

use indexmap::IndexMap;
use serde_json::json;
use tensorferry_store::{DType, Error, Files, Model, Result, Tensor, TensorStore};

use super::peft::CONFIG;
use crate::adapter::{Adapter, Factors, Layer, Order, Pair, Whole};
use crate::arithmetic::transposed;

/// What mlx-lm calls an adapter's weights.
pub const WEIGHTS: &str = "adapters.safetensors";

/// What mlx-lm's models call their embeddings. Nothing else tells one's pair from a linear layer's.
const EMBEDDINGS: [&str; 9] = [
    "embed_in",
    "embed_tokens",
    "embed_tokens_per_layer",
    "embedding",
    "embeddings",
    "tok_embeddings",
    "word_embeddings",
    "wpe",
    "wte",
];

fn is_embedding(module: &str) -> bool {
    module.rsplit('.').next().is_some_and(|last| EMBEDDINGS.contains(&last))
}

pub(super) fn read(model: &Model) -> Result<Option<Adapter>> {
    let Some(config) = model.json(CONFIG)?.filter(|it| it["peft_type"].is_null()) else {
        return Ok(None);
    };
    if config["lora_parameters"].is_null() && config["fine_tune_type"].is_null() {
        return Ok(None);
    }
    let mut adapter = Adapter::new(model.clone());
    (adapter.runtime, adapter.keeps_tie) = (Some("mlx"), true);
    let is_dora = match config["fine_tune_type"].as_str().unwrap_or("lora") {
        "lora" => false,
        "dora" => true,
        "full" => {
            for (name, tensor) in &model.tensors {
                let (name, source, tensor) = (name.to_owned(), name.to_owned(), tensor.clone());
                adapter.wholes.push(Whole { name, tensor, is_copy: false, source });
            }
            return Ok(Some(adapter));
        }
        other => return Err(Error::unsupported(format!("`fine_tune_type` is `{other}`"))),
    };
    let Some(scale) = config["lora_parameters"]["scale"].as_f64() else {
        let error = Error::malformed(format!("{CONFIG} has no `scale` in `lora_parameters`"));
        return Err(error.with_help("give the folder that mlx-lm wrote"));
    };

    let mut layers = IndexMap::<&str, Vec<String>>::new();
    for name in model.names() {
        match name.rsplit_once('.') {
            Some((module, part))
                if matches!(part, "lora_a" | "lora_b") || (part == "m" && is_dora) =>
            {
                layers.entry(module).or_default().push(name.to_owned());
            }
            _ => {
                let error = Error::unsupported("this part of an adapter is not supported");
                return Err(error.in_tensor(name).with_help("the config may be another adapter's"));
            }
        }
    }
    for (module, sources) in layers {
        adapter.pairs.push(pair(model, module, scale, is_dora, sources)?);
    }
    if adapter.pairs.is_empty() {
        return Err(Error::malformed("it has no `lora_a` and `lora_b` tensors"));
    }
    Ok(Some(adapter))
}

fn pair(
    model: &Model,
    module: &str,
    scale: f64,
    is_dora: bool,
    sources: Vec<String>,
) -> Result<Pair> {
    let part = |part: &str| model.tensor(&format!("{module}.{part}"))?.cast(DType::F32);
    let (a, b) = (part("lora_a")?, part("lora_b")?);
    if a.shape().len() == 3 && !is_dora {
        let layer = Layer::Tensor(Order::OutputsFirst);
        return Ok(Pair::new(format!("{module}.weight"), layer, [a, b], scale, sources));
    }
    // An embedding's magnitudes are those of its rows too, so it is a linear layer turned round.
    let factors = if is_embedding(module) { [b, a] } else { [transposed(&a)?, transposed(&b)?] };
    let mut pair =
        Pair::new(module, Layer::Linear { inputs_first: false }, factors, scale, sources);
    if is_dora {
        pair.magnitudes = Some(part("m")?);
    }
    Ok(pair)
}

/// The adapter that mlx-lm loads, from `factors` in its layout. `output` gets its tensors and config.
pub fn write(factors: &[Factors], mut output: Model) -> Result<Model> {
    let rank = factors.iter().map(Factors::rank).max().unwrap_or(1);
    let is_dora = factors.iter().any(|it| it.magnitudes.is_some());
    let mut keys = Vec::new();
    for factors in factors {
        let refuse = |why: &str| Err(Error::unsupported(why).in_tensor(&factors.tensor));
        let Some(module) = factors.tensor.strip_suffix(".weight") else {
            return refuse("mlx-lm adapts only layers' weights");
        };
        let [left, right] = factors.padded(rank)?;
        let mut parts = match (left.shape().len(), right.shape().len()) {
            (2, 2) if is_embedding(module) => vec![("lora_a", left), ("lora_b", right)],
            (2, 2) => vec![("lora_a", transposed(&right)?), ("lora_b", transposed(&left)?)],
            (3, 3) if module.contains(".switch_") || module.contains(".experts.") => {
                vec![("lora_a", right), ("lora_b", left)]
            }
            _ => return refuse("mlx-lm adapts only linear layers, embeddings and experts"),
        };
        match &factors.magnitudes {
            Some((0, lengths)) => parts.push(("m", flat(lengths)?)),
            None if !is_dora => {}
            _ => {
                return refuse(
                    "mlx-lm's DoRA has a magnitude for each row of every adapted weight",
                );
            }
        }
        for (part, tensor) in parts {
            let name = format!("{module}.{part}");
            output.tensors.insert(&name, tensor)?;
            output.record(&name, &factors.sources, "to MLX's adapter");
        }
        keys.push(module);
    }

    // Whole names need no count of layers. The scales are in the matrices.
    let config = json!({
        "fine_tune_type": if is_dora { "dora" } else { "lora" },
        "num_layers": -1,
        "lora_parameters": { "rank": rank, "scale": 1.0, "dropout": 0.0, "keys": keys },
    });
    output.files = Files::none(output.path());
    output.files.write(CONFIG, format!("{config:#}\n"));
    output.hints.file = Some(WEIGHTS.to_owned());
    Ok(output)
}

fn flat(tensor: &Tensor) -> Result<Tensor> {
    tensor.reshape(&[tensor.shape().iter().product()])
}
