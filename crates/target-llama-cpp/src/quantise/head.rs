//! The importance of the output head's columns, which llama-imatrix does not usually measure.
//!
//! It matters more than any other tensor's, since an error in the head goes straight into the
//! logits, and a few of its inputs are often a hundred times as large as the rest. They can be
//! estimated. The head reads the residual stream through the last norm, and the last layer reads
//! nearly the same stream through a norm of its own. So the matrix's entry for that layer, with the
//! one norm undone and the other applied, is close to what would have been measured.

use tensorferry_quant::Imatrix;
use tensorferry_store::{Result, TensorMap, TensorStore};

use super::names;

/// Each norm of a layer with the tensors that may read its output, latest first.
const READERS: &[(&str, &[&str])] = &[
    ("ffn_norm", &["ffn_up", "ffn_gate_inp"]),
    ("attn_norm", &["attn_qkv", "attn_q", "attn_q_a", "ssm_in", "shortconv.in_proj", "ffn_up"]),
];

/// The share of the average that every channel of the stream is given besides, since the last layer
/// may add to any of them.
const UNSEEN: f64 = 0.1;

/// The tensor that makes the logits.
pub(super) struct Head {
    /// `output.weight`, or the embedding if the two are tied.
    pub(super) name: &'static str,
    /// The mean square of the input to each column.
    pub(super) energies: Vec<f32>,
}

/// The head of a model that has one behind a norm.
pub(super) fn find(tensors: &TensorMap, matrix: Option<&Imatrix>) -> Result<Option<Head>> {
    let mut heads = ["output.weight", "token_embd.weight"].into_iter();
    let Some((name, head)) = heads.find_map(|name| Some((name, tensors.tensor(name).ok()?))) else {
        return Ok(None);
    };
    let &[_, columns] = head.shape() else { return Ok(None) };
    if let Some(measured) = matrix.and_then(|matrix| matrix.get(name)) {
        return Ok(Some(Head { name, energies: measured.to_vec() }));
    }
    let Some(norm) = Norm::read(tensors, "output_norm", columns)? else { return Ok(None) };

    let mut stream = vec![1.0; columns];
    if let Some(matrix) = matrix
        && let Some(measured) = last_stream(tensors, matrix, columns)?
    {
        stream = measured;
    }
    let mut energies = Vec::new();
    for ((share, gain), bias) in stream.iter().zip(&norm.gains).zip(&norm.biases) {
        energies.push((share * gain + bias) as f32);
    }
    Ok(Some(Head { name, energies }))
}

/// A guess at the mean square of the input to each column of a layer's tensor, if it reads a norm.
pub(super) fn input_of(tensors: &TensorMap, name: &str) -> Result<Option<Vec<f32>>> {
    let (Some(layer), Some(&width)) = (names::layer(name), tensors.tensor(name)?.shape().last())
    else {
        return Ok(None);
    };
    let role = name.split('.').nth(2).unwrap_or_default();
    let norms: &[&str] = match role {
        "attn_q" | "attn_k" | "attn_v" | "attn_qkv" | "attn_gate" | "attn_q_a"
        | "attn_kv_a_mqa" | "ssm_in" => &["attn_norm"],
        // Some architectures have another name for it, and some run both halves of a layer at once.
        _ if role.starts_with("ffn_gate") || role.starts_with("ffn_up") => {
            &["ffn_norm", "post_attention_norm", "attn_norm"]
        }
        _ => &[],
    };
    // With no norm before the attention, those that it has come after.
    if tensors.get(&format!("blk.{layer}.attn_norm.weight")).is_none() {
        return Ok(None);
    }
    for norm in norms {
        if let Some(Norm { gains, biases }) =
            Norm::read(tensors, &format!("blk.{layer}.{norm}"), width)?
        {
            return Ok(Some(
                gains.iter().zip(biases).map(|(gain, bias)| (gain + bias) as f32).collect(),
            ));
        }
    }
    Ok(None)
}

/// The mean square of each channel of the normalised stream in the last layer. They average one.
fn last_stream(tensors: &TensorMap, matrix: &Imatrix, width: usize) -> Result<Option<Vec<f64>>> {
    let Some(last) = matrix.names().filter_map(names::layer).max() else { return Ok(None) };
    for (norm, readers) in READERS {
        let entry = |reader: &&str| matrix.get(&format!("blk.{last}.{reader}.weight"));
        let Some(energies) = readers.iter().filter_map(entry).find(|e| e.len() == width) else {
            continue;
        };
        let Some(norm) = Norm::read(tensors, &format!("blk.{last}.{norm}"), width)? else {
            continue;
        };
        let mut stream = Vec::new();
        for ((&energy, gain), bias) in energies.iter().zip(&norm.gains).zip(&norm.biases) {
            // A channel that the norm shuts tells nothing.
            stream.push(if gain + bias > 0.0 { f64::from(energy) / (gain + bias) } else { 1.0 });
        }
        let mean = stream.iter().sum::<f64>() / width as f64;
        if mean.is_normal() {
            return Ok(Some(stream.iter().map(|x| (x / mean + UNSEEN) / (1.0 + UNSEEN)).collect()));
        }
    }
    Ok(None)
}

/// The squares of a norm's weights and biases.
struct Norm {
    gains: Vec<f64>,
    biases: Vec<f64>,
}

impl Norm {
    fn read(tensors: &TensorMap, name: &str, width: usize) -> Result<Option<Self>> {
        let Some(gains) = squares(tensors, &format!("{name}.weight"), width)? else {
            return Ok(None);
        };
        let biases = squares(tensors, &format!("{name}.bias"), width)?;
        Ok(Some(Self { gains, biases: biases.unwrap_or_else(|| vec![0.0; width]) }))
    }
}

/// The squares of a vector, if the model has it with this width and it is finite.
fn squares(tensors: &TensorMap, name: &str, width: usize) -> Result<Option<Vec<f64>>> {
    let Ok(tensor) = tensors.tensor(name) else { return Ok(None) };
    if tensor.shape() != [width] || !tensor.dtype().is_float() {
        return Ok(None);
    }
    let values = tensor.to_vec::<f64>().map_err(|error| error.in_tensor(name))?;
    if !values.iter().all(|value| value.is_finite()) {
        return Ok(None);
    }
    Ok(Some(values.iter().map(|value| value * value).collect()))
}
