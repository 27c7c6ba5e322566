//! Adapters for llama.cpp, which have the names and layouts of their base's GGUF.
//!
//! `NAME.lora_a` and `NAME.lora_b` add `alpha / rank` times their product to `NAME`.

use tensorferry_store::{DType, Error, Model, Result, Tensor, TensorStore, Value};

use crate::adapter::{Adapter, Layer, Order, Pair, Whole};
use crate::arithmetic::transposed;

const ARCHITECTURE: &str = "general.architecture";

pub(super) fn read(model: &Model) -> Result<Option<Adapter>> {
    let metadata = model.metadata();
    let text = |key| metadata.get(key).and_then(Value::as_str);
    if text("general.type") != Some("adapter") {
        return Ok(None);
    }
    if text("adapter.type") != Some("lora") {
        return Err(Error::unsupported("its `adapter.type` is not `lora`"));
    }
    if metadata.get("adapter.alora.invocation_tokens").is_some() {
        let message = "it is an activated LoRA, which applies only after certain tokens";
        return Err(Error::unsupported(message).with_help("give it to llama.cpp unmerged"));
    }

    let mut adapter = Adapter::new(model.clone());
    adapter.runtime = Some("llama.cpp");
    if let Some(architecture) = metadata.get(ARCHITECTURE) {
        adapter.expects.insert(ARCHITECTURE, architecture.clone());
    }
    let alpha = metadata.get("adapter.lora.alpha").and_then(Value::as_f64);
    adapter.alpha = alpha.filter(|alpha| *alpha != 0.0);
    for (source, tensor) in &model.tensors {
        match source.rsplit_once('.') {
            Some((name, "lora_a" | "lora_b")) => {
                let pair = pair(model, name, adapter.alpha)?;
                if source.ends_with('a') {
                    adapter.pairs.push(pair);
                }
            }
            // llama.cpp's converter keeps the norms that were trained whole.
            _ => {
                let (name, source, tensor) = (source.to_owned(), source.to_owned(), tensor.clone());
                adapter.wholes.push(Whole { name, tensor, is_copy: false, source });
            }
        }
    }
    if adapter.pairs.is_empty() {
        return Err(Error::malformed("it has no `lora_a` and `lora_b` tensors"));
    }
    Ok(Some(adapter))
}

fn pair(model: &Model, name: &str, alpha: Option<f64>) -> Result<Pair> {
    let sources = vec![format!("{name}.lora_a"), format!("{name}.lora_b")];
    let factor = |source: &str| -> Result<Tensor> { model.tensor(source)?.cast(DType::F32) };
    let (mut a, mut b) = (factor(&sources[0])?, factor(&sources[1])?);
    // llama.cpp looks a token's row up in A, and multiplies that by B.
    if name.ends_with("token_embd.weight") {
        (a, b) = (transposed(&b)?, a);
    }
    let rank = b.shape().last().copied().unwrap_or(1);
    let scale = match alpha {
        Some(alpha) => alpha / rank as f64,
        None => 1.0,
    };
    Ok(Pair::new(name, Layer::Tensor(Order::OutputsFirst), [a, b], scale, sources))
}
