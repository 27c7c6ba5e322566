//! The tensors `NAME.scale`, by which llama.cpp multiplies its product with `NAME.weight`: one number
//! for a matrix, or one for each expert.

use std::collections::HashSet;

use tensorferry_store::{
    DType, Error, Model, Notice, Operation, Result, Tensor, TensorStore, Tile, Value,
};

use crate::ARCHITECTURE;

/// The modules for which llama.cpp 1.0.0 loads a scale, within a block.
const SCALED: &str = "attn_q attn_k attn_v attn_qkv attn_gate attn_output ffn_gate ffn_up ffn_down \
    ffn_gate_shexp ffn_up_shexp ffn_down_shexp ffn_gate_exps ffn_up_exps ffn_down_exps \
    ffn_gate_up_exps ssm_in ssm_out ssm_alpha ssm_beta nextn.eh_proj nextn.shared_head_head";

/// Architectures whose graphs ignore a scale that has been loaded, and the modules where they do.
const IGNORED: [(&str, &str); 7] = [
    ("deepseek2 deepseek2-ocr mistral4 mistral-large4 plm", "output attn_q"),
    ("deepseek32 deepseek4 deepseek41 dots3note glm-dsa xing4_0", "output"),
    ("hy_v4", "output attn_gate"),
    ("graniteswitch", "attn_qkv"),
    ("kimi-linear glm5-next", "output attn_q attn_k attn_v attn_qkv attn_output ssm_beta"),
    ("bailingmoe3", "output attn_q attn_k attn_v attn_gate attn_output ssm_beta"),
    (
        "kimi-k3 kimi-k31",
        "output attn_q attn_k attn_v attn_gate attn_output ssm_beta ffn_gate ffn_up ffn_down \
         ffn_gate_shexp ffn_up_shexp ffn_down_shexp",
    ),
];

/// Gemma 4 has a scale for each expert among its own weights.
const TRAINED: (&str, &str) = ("gemma4", "ffn_down_exps");

/// What only llama.cpp's quantised arithmetic could use.
const FOR_ACTIVATIONS: [&str; 3] = ["input_scale", "k_scale", "v_scale"];

fn architecture(model: &Model) -> &str {
    model.metadata().get(ARCHITECTURE).and_then(Value::as_str).unwrap_or_default()
}

fn lists(words: &str, word: &str) -> bool {
    words.split(' ').any(|listed| listed == word)
}

/// The kind of `module`, as `attn_q` of `blk.3.attn_q`, if it can have a scale.
fn kind(module: &str) -> Option<&str> {
    if module == "output" {
        return Some(module);
    }
    let (_, kind) = module.strip_prefix("blk.")?.split_once('.')?;
    Some(kind).filter(|kind| lists(SCALED, kind))
}

/// Whether llama.cpp would apply a scale of this module's.
pub(super) fn is_applied(model: &Model, module: &str) -> bool {
    let Some(kind) = kind(module) else { return false };
    let own = architecture(model);
    !is_for_next_token(model, module)
        && !IGNORED
            .iter()
            .any(|(architectures, kinds)| lists(architectures, own) && lists(kinds, kind))
}

/// llama.cpp usually skips the blocks that predict further tokens, and then takes their scales for
/// stray tensors and loads nothing.
fn is_for_next_token(model: &Model, module: &str) -> bool {
    let count = |key: &str| {
        let value = model.metadata().get(&format!("{}.{key}", architecture(model)));
        value.and_then(Value::as_integer::<u32>).unwrap_or(0)
    };
    let block = module.split('.').nth(1).and_then(|number| number.parse::<u32>().ok());
    block.is_some_and(|block| {
        block >= count("block_count").saturating_sub(count("nextn_predict_layers"))
    })
}

/// A note, if the model's trained scales may have a quantiser's multiplied into them. An adapter is to
/// have the one and not the other, so a merge refuses what has this code.
pub(crate) fn inseparable(model: &Model) -> Option<Notice> {
    let (own, module) = TRAINED;
    let has_own_scale = |dtype: DType| dtype == DType::F8E4M3 || dtype.name() == "nvfp4";
    let mut stacks = model.checkpoint().tensors.iter().filter(|(name, _)| name.contains(module));
    if architecture(model) != own || !stacks.any(|(_, stack)| has_own_scale(stack.dtype())) {
        return None;
    }
    let message = "the experts' trained scales have their quantiser's multiplied in";
    Some(Notice::note(message).with_code("check:folded"))
}

/// The model with its scales multiplied into their weights, as other runtimes have them.
pub(crate) fn multiply_in(mut model: Model) -> Result<Model> {
    let old = model.tensors.clone();
    let plain = model.dtype_of("token_embd.weight").filter(|dtype| dtype.is_plain_float());
    let mut gone = HashSet::new();
    for (name, scale) in &old {
        let Some((module, last)) = name.rsplit_once('.') else { continue };
        let weight_name = format!("{module}.weight");
        let (Some(kind), Some(weight)) = (kind(module), old.get(&weight_name)) else { continue };
        if last == "scale" && (architecture(&model), kind) != TRAINED {
            let values = times(&weight, scale).map_err(|error| error.in_tensor(name))?;
            model.set(&weight_name, values, plain.unwrap_or(DType::F32));
            model.record(&weight_name, &[&weight_name, name], "times its scale");
            gone.insert(name);
        } else if FOR_ACTIVATIONS.contains(&last) {
            gone.insert(name);
        }
    }
    model.tensors.retain(|name, _| !gone.contains(name));
    // Dequantising FP8 has multiplied even a trained scale in.
    let is_trained =
        |module: &&str| kind(module).map(|it| (architecture(&model), it)) == Some(TRAINED);
    let modules = old.names().filter_map(|name| name.strip_suffix(".weight")).filter(is_trained);
    for name in Vec::from_iter(modules.map(|module| format!("{module}.scale"))) {
        if let (None, Some(spent)) = (old.get(&name), model.checkpoint().tensors.get(&name))
            && model.trace(&[name.replace(".scale", ".weight")]).sources.contains(&name)
        {
            model.set(&name, Tensor::full(1f32, spent.shape())?, DType::F32);
        }
    }
    Ok(model)
}

/// `values` in `f32`, times one factor, or one for each index of the first axis.
pub(super) fn times(values: &Tensor, factors: &Tensor) -> Result<Tensor> {
    let count = factors.element_count() as usize;
    if values.shape().first().is_none_or(|&first| count != 1 && count != first) {
        let shape = values.shape();
        return Err(Error::malformed(format!("{count} scales do not fit the shape {shape:?}")));
    }
    let inputs = vec![values.cast(DType::F32)?, factors.cast(DType::F32)?.reshape(&[count])?];
    Tensor::computed(DType::F32, values.shape(), inputs, Times)
}

struct Times;

impl Operation for Times {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let (region, factors) = (tile.region, &inputs[1]);
        let wanted = if factors.element_count() == 1 { 0..1 } else { region[0].clone() };
        let factors = factors.read_region::<f32>(&[wanted])?;
        tile.fill_as(|values: &mut [f32]| {
            inputs[0].region(region)?.read_into(values)?;
            let each = values.len() / factors.len();
            for (values, factor) in values.chunks_mut(each).zip(factors.iter()) {
                values.iter_mut().for_each(|value| *value *= factor);
            }
            Ok(())
        })
    }
}
