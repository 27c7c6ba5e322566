//! Whether a reverse conversion gave back every tensor, and no other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use libtest_mimic::Failed;
use tensorferry::{ConvertOptions, DType, Report, Tensor, TensorStore, Value, convert};

use crate::digest;

/// The paths are the model's, its GGUF's, and that of the folder which was made from the GGUF.
///
/// Most tensors come back under their names with their values. Some come back in another form, as
/// fused experts do. Each of those must lead, by the two reports, to a tensor of the folder, and
/// the folder must then convert to the same GGUF.
pub(crate) fn check(
    paths: [&Path; 3],
    options: &ConvertOptions,
    forward: &Report,
    reverse: &Report,
) -> Result<(), Failed> {
    let [model, gguf, back] = paths;
    let (originals, returned) = (digest::tensors(model), digest::tensors(back));

    // The originals that are not simply there again, and the tensors that are not simply originals.
    let mut changed = BTreeSet::new();
    let mut new: BTreeMap<&str, &String> = returned.keys().map(|name| (bare(name), name)).collect();
    for (name, original) in &originals {
        if new.get(bare(name)).is_some_and(|twin| is_close(&returned[*twin], original)) {
            new.remove(bare(name));
        } else if !forward.dropped.contains(name) {
            changed.insert(name.as_str());
        }
    }
    if changed.is_empty() && new.is_empty() {
        return Ok(());
    }

    let (stored_from, returned_from) = (sources(forward), sources(reverse));
    let mut omitted = changed.clone();
    for name in new.into_values() {
        let stored = returned_from[name.rsplit('/').next().unwrap()];
        let ancestors: Vec<&String> = stored.iter().flat_map(|name| stored_from[&**name]).collect();
        omitted.retain(|original| !ancestors.iter().any(|ancestor| ancestor == original));
        // Where llama.cpp wants a tensor that the model lacks, the file has one of zeros.
        let is_zeros = values(&returned[name]).iter().all(|value| *value == 0.0);
        // Where it wants a head, a tied one is written out, and so comes back untied.
        let is_tied_head = stored == ["output.weight"]
            && ancestors.iter().all(|ancestor| {
                stored_from["token_embd.weight"].contains(ancestor)
                    && is_close(&returned[name], &originals[*ancestor])
            });
        if !is_zeros
            && !is_tied_head
            && !ancestors.iter().any(|ancestor| changed.contains(ancestor.as_str()))
        {
            return Err(format!("the reverse conversion adds `{name}`").into());
        }
    }
    if !omitted.is_empty() {
        return Err(format!("the reverse conversion omits {omitted:?}").into());
    }

    let again = gguf.with_file_name("second.gguf");
    convert(back, &again, options)?;
    let (first, second) = (digest::tensors(gguf), digest::tensors(&again));
    // A model that comes back as a relative may have its rows in that one's order.
    let is_relative = architecture(gguf)? != architecture(&again)?;
    let is_alike = |a, b| is_close(a, b) || is_relative && is_close(&sorted(a), &sorted(b));
    for name in first.keys().chain(second.keys()) {
        if !matches!((first.get(name), second.get(name)), (Some(a), Some(b)) if is_alike(a, b)) {
            return Err(format!("converted again, the model has another `{name}`").into());
        }
    }
    Ok(())
}

fn architecture(gguf: &Path) -> Result<Option<Value>, Failed> {
    Ok(tensorferry::open(gguf)?.metadata().get("general.architecture").cloned())
}

fn sorted(tensor: &Tensor) -> Tensor {
    let mut values = values(tensor);
    values.sort_by(f32::total_cmp);
    Tensor::from_vec(values, tensor.shape()).unwrap()
}

/// For each tensor that a conversion wrote, those that it was made from.
fn sources(report: &Report) -> BTreeMap<&str, &[String]> {
    let tensors = report.outputs.iter().flat_map(|output| &output.tensors);
    tensors.map(|tensor| (tensor.name.as_str(), tensor.sources.as_slice())).collect()
}

/// A tensor's name without what a multimodal model or a head puts before it.
pub(crate) fn bare(name: &str) -> &str {
    let prefixes = ["model.", "language_model.", "text_model.", "transformer."];
    match prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)) {
        Some(rest) => bare(rest),
        None => name,
    }
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.cast(DType::F32).unwrap().to_vec().unwrap()
}

/// Whether they are equal but for rounding.
pub(crate) fn is_close(a: &Tensor, b: &Tensor) -> bool {
    let close = |(a, b): (f32, f32)| a == b || (a - b).abs() <= 1e-4 * b.abs().max(1.0);
    a.shape() == b.shape() && values(a).into_iter().zip(values(b)).all(close)
}
