//! What a LoRA has for text encoders, in a checkpoint that holds them beside its denoiser.

use std::collections::BTreeSet;

use tensorferry_steps::Adapter;
use tensorferry_store::{DType, Model, Result, Tensor, TensorStore};

use crate::lora::{Index, is_main, split};

/// Each encoder by its name in a pipeline, and where checkpoints keep it under transformers' names.
const HOMES: [(&str, &str); 6] = [
    ("text_encoder", "cond_stage_model.transformer."),
    ("text_encoder", "conditioner.embedders.0.transformer."),
    ("text_encoder", "text_encoders.clip_l.transformer."),
    ("text_encoder_2", "text_encoders.clip_g.transformer."),
    ("text_encoder_2", "text_encoders.t5xxl.transformer."),
    ("text_encoder_3", "text_encoders.t5xxl.transformer."),
];

/// Where SD 2 and SDXL keep one under open_clip's names.
const OPEN_CLIP_HOMES: [(&str, &str); 2] = [
    ("text_encoder", "cond_stage_model.model.transformer.resblocks."),
    ("text_encoder_2", "conditioner.embedders.1.model.transformer.resblocks."),
];

/// The linear layers in a block of CLIP, by transformers' name and open_clip's, which fuses the first three.
const CLIP_LAYERS: [(&str, &str); 6] = [
    ("self_attn.q_proj", "attn"),
    ("self_attn.k_proj", "attn"),
    ("self_attn.v_proj", "attn"),
    ("self_attn.out_proj", "attn.out_proj"),
    ("mlp.fc1", "mlp.c_fc"),
    ("mlp.fc2", "mlp.c_proj"),
];
const FUSED: usize = 3;

/// The block that `layer` is in and its row of [`CLIP_LAYERS`], if it is one of CLIP's.
fn in_clip(layer: &str) -> Option<(usize, usize)> {
    let name = layer.replace('.', "_");
    let name = name.strip_prefix("text_model_").unwrap_or(&name);
    let (block, rest) = name.strip_prefix("encoder_layers_")?.split_once('_')?;
    let row = CLIP_LAYERS.iter().position(|(known, _)| known.replace('.', "_") == rest)?;
    Some((block.parse().ok()?, row))
}

/// The name with dots of one of CLIP's layers, which needs no base to look it up in.
pub(crate) fn clip_name(layer: &str) -> Option<String> {
    let (block, row) = in_clip(layer)?;
    Some(format!("text_model.encoder.layers.{block}.{}", CLIP_LAYERS[row].0))
}

/// What `adapter` has for the encoders in `base`, under exact names, and the models that `base` lacks.
pub(crate) fn in_checkpoint(
    adapter: &Adapter,
    base: &Model,
) -> Result<(Adapter, BTreeSet<String>)> {
    let indexes = HOMES.map(|(model, prefix)| (model, Index::new(base, prefix)));
    let place = |name: &str| {
        let (model, layer) = split(adapter, name);
        let mut own = indexes.iter().filter(|(known, _)| *known == model);
        Some(own.find_map(|(_, index)| index.get(layer))?.to_owned())
    };
    let mut found = adapter.renamed(place);
    let mut rest = adapter.only(|name| !is_main(split(adapter, name).0) && place(name).is_none());

    let mut others = Vec::new();
    for mut pair in std::mem::take(&mut rest.pairs) {
        let (model, layer) = split(adapter, &pair.name);
        let home = OPEN_CLIP_HOMES.iter().find(|(known, _)| *known == model);
        let is_plain = pair.bias.is_none() && pair.magnitudes.is_none();
        let (Some((_, prefix)), Some((block, row)), true) = (home, in_clip(layer), is_plain) else {
            others.push(pair);
            continue;
        };
        if base.get(&format!("{prefix}{block}.attn.in_proj_weight")).is_none() {
            others.push(pair);
            continue;
        }
        pair.name = format!("{prefix}{block}.{}", CLIP_LAYERS[row].1);
        if row < FUSED {
            let mut shares = vec![Tensor::zeros(DType::F32, pair.b.shape())?; FUSED];
            shares[row] = pair.b;
            pair.b = Tensor::concat(&shares, 0)?;
        }
        match found.pairs.iter_mut().find(|known| row < FUSED && known.name == pair.name) {
            Some(known) => known.join(pair)?,
            None => found.pairs.push(pair),
        }
    }
    rest.pairs = others;
    Ok((found, rest.targets().map(|name| split(adapter, name).0.to_owned()).collect()))
}
