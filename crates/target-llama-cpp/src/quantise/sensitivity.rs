//! How much noise in each tensor harms a model.
//!
//! Small errors add up: the divergence of a quantised model is close to the sum, over its tensors,
//! of a *sensitivity* times the noise in that tensor's output as a share of its signal (Malinovskii
//! et al., "Pushing the Limits of Large Language Model Quantization via the Linearity Theorem").
//! Measuring sensitivities takes running the model, so these are rules:
//!
//! - All the layers together have a fixed sensitivity, however many and however large they are. It
//!   is shared out by each tensor's role and depth. So a small tensor, such as the values under
//!   grouped attention, is worth more bits for each weight than a large one, and a stack of experts,
//!   which does the work of one dense tensor, is worth fewer.
//! - Queries and keys meet in a softmax, where an error counts by its own size and not by its share.
//!   So a layer in which they are unusually large is more sensitive.
//! - The head's is worked out. Noise in the logits costs half its variance.
//! - An embedding that is only looked up matters about as much as one tensor of a shallow model.

use std::collections::HashMap;

use tensorferry_store::{Result, Tensor, TensorMap, TensorStore};
use tensorferry_target::Sample;
use tensorferry_target::fit::Estimate;

use super::matrix::Weights;

use super::names;

/// The sensitivity of all the layers together.
const LAYERS: f64 = 10.0;
/// That of an embedding as the model's input.
const EMBEDDING: f64 = 0.3;

/// A tensor's share within its layer, by the first of these that its name contains. Any other has 1.
const SHARES: &[(&str, f64)] = &[
    ("attn_qkv", 3.2),
    ("attn_kv_", 1.8),
    ("attn_q", 0.6),
    ("attn_k", 0.9),
    ("attn_v", 1.2),
    ("attn_output", 0.7),
    ("attn_gate", 0.4),
    ("ffn_gate_up", 2.2),
    ("ffn_gate", 0.9),
    ("ffn_up", 1.3),
    ("ffn_down", 1.4),
    ("ssm_in", 3.0),
];

const QUERIES_AND_KEYS: [&str; 3] = ["attn_qkv", "attn_q", "attn_k"];

/// What is known of each of `matrices`, which are all of the model's that can be quantised.
pub(super) fn estimates<'a>(
    tensors: &TensorMap,
    matrices: impl Iterator<Item = (&'a str, &'a Tensor)>,
    weights: &Weights<'_>,
) -> Result<HashMap<&'a str, Estimate>> {
    let matrices: Vec<_> = matrices.collect();
    let head_of = |name: &str| weights.head.as_ref().filter(|head| head.name == name);
    let mut in_layers: Vec<_> = matrices.iter().map(|&(name, _)| name).collect();
    in_layers.retain(|name| head_of(name).is_none() && !names::is_embedding(name));
    let mut of_layers = of_layers(tensors, &in_layers);
    for role in QUERIES_AND_KEYS {
        for (name, excess) in excess_scales(tensors, &in_layers, role, weights)? {
            of_layers.entry(name).and_modify(|sensitivity| *sensitivity *= excess);
        }
    }

    let mut estimates = HashMap::new();
    for (name, tensor) in matrices {
        let (importance, head) = (weights.of(name, tensor), head_of(name));
        let sensitivity = match head {
            Some(head) => {
                let sample =
                    Sample::take(tensor, &importance, false).map_err(|e| e.in_tensor(name))?;
                of_head(tensors, sample.output_variance(&head.energies))
            }
            None => of_layers.get(name).copied().unwrap_or(EMBEDDING),
        };
        estimates.insert(name, Estimate { importance, sensitivity, is_head: head.is_some() });
    }
    Ok(estimates)
}

/// The sensitivity of each of `matrices`, which are neither the head nor an embedding.
fn of_layers<'a>(tensors: &TensorMap, matrices: &[&'a str]) -> HashMap<&'a str, f64> {
    let layers = matrices.iter().filter_map(|name| names::layer(name)).max().map_or(0, |n| n + 1);
    let mut shares = Vec::new();
    for name in matrices {
        shares.push(role(tensors, name) * depth(name, layers));
    }
    let total: f64 = shares.iter().sum();
    matrices.iter().zip(shares).map(|(&name, share)| (name, LAYERS * share / total)).collect()
}

/// For each of `matrices` that has this role, how many times larger its outputs are than those of
/// a quiet layer. In pythia-160m they grow forty times over the layers, and so does the harm.
fn excess_scales<'a>(
    tensors: &TensorMap,
    matrices: &[&'a str],
    role: &str,
    weights: &Weights<'_>,
) -> Result<Vec<(&'a str, f64)>> {
    let mut variances = Vec::new();
    for &name in matrices.iter().filter(|name| name.split('.').nth(2) == Some(role)) {
        // A norm after it takes its scale away.
        if tensors.get(&name.replace(role, "attn_q_norm")).is_some() {
            continue;
        }
        let tensor = tensors.tensor(name)?;
        let sample = Sample::take(&tensor, &weights.of(name, &tensor), false);
        let sample = sample.map_err(|error| error.in_tensor(name))?;
        let ones = vec![1.0; tensor.shape().last().copied().unwrap_or(1)];
        variances.push((name, sample.output_variance(weights.measured(name).unwrap_or(&ones))));
    }
    variances.retain(|(_, variance)| variance.is_normal());
    variances.sort_by(|a, b| a.1.total_cmp(&b.1));
    let Some(&(_, quiet)) = variances.get(variances.len() / 4) else { return Ok(Vec::new()) };
    Ok(variances.into_iter().map(|(name, own)| (name, (own / quiet).sqrt().max(1.0))).collect())
}

fn role(tensors: &TensorMap, name: &str) -> f64 {
    let mut share = SHARES.iter().find(|(part, _)| name.contains(part)).map_or(1.0, |row| row.1);
    let has = |from: &str, to: &str| tensors.tensor(&name.replace(from, to)).is_ok();
    if name.contains("ffn_up") && !has("ffn_up", "ffn_gate") {
        // With no gate, this tensor does the work of both.
        share *= 1.6;
    }
    // Routed experts and a shared one split the work of a dense tensor.
    if name.contains("_exps") && has("_exps", "_shexp") {
        share *= 0.7;
    } else if name.contains("_shexp") {
        share *= 0.5;
    }
    share
}

/// No later layer evens out the errors of the last, and all build on those of the first.
fn depth(name: &str, layers: u64) -> f64 {
    match names::layer(name) {
        Some(layer) if layer + 1 == layers && name.contains("ffn_") => 2.5,
        Some(0) if name.contains("ffn_") => 2.5,
        Some(layer) if layer + 2 == layers && name.contains("ffn_") => 1.5,
        Some(layer) if layer < layers / 8 => 1.3,
        _ => 1.0,
    }
}

/// The head's sensitivity, given the variance that its weights would give a logit if its inputs
/// were independent.
fn of_head(tensors: &TensorMap, logit_variance: f64) -> f64 {
    // Some architectures multiply by this and some divide, and all to make the logits smaller.
    let scale = match names::number(tensors.metadata(), "logit_scale") {
        Some(scale) if scale > 0.0 => scale.min(1.0 / scale),
        _ => 1.0,
    };
    // Noise does no harm where the model is sure of the next token, which it is part of the time.
    let sensitivity = 0.5 * 0.7 * logit_variance * scale * scale;
    sensitivity.max(1.0)
}
