//! An adapter for llama.cpp, named and laid out by its base's own recipe.
//!
//! llama.cpp wants two thin matrices for each tensor of the base's GGUF that changes, and adds
//! `alpha / rank` times their product. [`steps::follow`] works those out from the recipe.

use tensorferry_steps::{self as steps, Change, Factors};
use tensorferry_store::text::folded_list;
use tensorferry_store::{
    DType, Error, Folder, Metadata, Model, Notice, Origin, Result, TensorMap, TensorStore,
};
use tensorferry_target::{Remap, Request};

use crate::ARCHITECTURE;

const EMBEDDING: &str = "token_embd.weight";
const MERGE_INSTEAD: &str =
    "merge it instead: give its base as the input, and pass it with `options.lora`";

/// Parts of the names of tensors that llama.cpp uses without looking for an adapter's pair.
const NEVER_ADAPTED: [&str; 8] = [
    "position_embd",
    "token_types",
    "attn_rel_b",
    "per_layer_token_embd",
    "altup_",
    "ffn_latent_",
    "cls.",
    "dense_",
];

/// The adapter's pairs under the names of the GGUF that `remap` makes from `base`.
pub(crate) fn convert(
    adapter: &Model,
    base: &Model,
    remap: Remap<'_>,
    request: &Request,
) -> Result<Model> {
    let dtype = dtype(request)?;
    let converted = remap(base.clone())?;
    let Some(architecture) =
        converted.metadata().get(ARCHITECTURE).filter(|_| !converted.recipes.is_empty())
    else {
        let error = Error::invalid("no recipe makes one model for llama.cpp from this base");
        return Err(error
            .in_file(base.path())
            .with_help("give `options.base` its Hugging Face folder"));
    };

    // What the base's conversion says is about a file that is not being written.
    let mut output = adapter.successor();
    let steps::LowRankChanges { alpha, mut changes } = steps::low_rank_changes(base, adapter)?;
    for change in &mut changes {
        change.scale *= request.lora_scale;
    }
    leave_out_dropped(&mut changes, &converted.dropped, &mut output);

    let convert = |tensors: &TensorMap| {
        let mut probe = base.clone();
        probe.tensors = tensors.clone();
        Ok(remap(probe)?.tensors)
    };
    let scale_of_rank = |rank: usize| if alpha == 0.0 { 1.0 } else { alpha / rank as f64 };
    let refuse = |error: Error| error.in_file(adapter.path()).with_help(MERGE_INSTEAD);
    let factors = steps::follow(&base.tensors, &changes, convert, scale_of_rank).map_err(refuse)?;
    check_applied(&factors, &converted.tensors).map_err(refuse)?;
    add_pairs(&mut output, factors, dtype)?;

    *output.tensors.metadata_mut() = metadata(&architecture.to_string(), &adapter.name, alpha);
    output.recipes = converted.recipes;

    output.hints.file = Some("adapter.gguf".to_owned());
    output.hints.dtype = Some(dtype.name().to_owned());
    if adapter.files.open("tokenizer_config.json")?.is_some() {
        let message =
            "llama.cpp will use the base's tokenizer and chat template, not the adapter's";
        output.notify(Notice::note(message).with_code("adapter-tokenizer"));
    }
    Ok(output)
}

/// The dtype of the matrices. It refuses the options that mean nothing for an adapter.
fn dtype(request: &Request) -> Result<DType> {
    let projector = Some("`options.mmproj`").filter(|_| request.mmproj);
    if let Some(option) = request.quantiser_option().or(projector) {
        let error = Error::invalid(format!("{option} is not for an adapter for llama.cpp"));
        return Err(error.with_help(MERGE_INSTEAD));
    }
    match request.dtype.as_deref() {
        None => Ok(DType::F32),
        Some(name @ ("f32" | "f16" | "bf16")) if !request.has_several_dtypes => name.parse(),
        _ => Err(Error::invalid("an adapter for llama.cpp has one dtype: f32, f16 or bf16")
            .with_help("leave out `options.dtype`; the adapter fits its base in any quantisation")),
    }
}

/// Removes the changes to tensors that the base's GGUF lacks, such as a vision tower's.
fn leave_out_dropped(changes: &mut Vec<Change>, absent: &[String], output: &mut Model) {
    for change in changes.extract_if(.., |change| absent.contains(&change.tensor)) {
        output.dropped.extend(change.sources);
    }
    if !output.dropped.is_empty() {
        let names = folded_list(&output.dropped);
        let message = format!("left out what changes tensors that the base's GGUF lacks: {names}");
        output.notify(Notice::warning(message).with_code("dropped"));
    }
}

/// llama.cpp loads a pair for any tensor, and then ignores some in silence.
fn check_applied(all: &[Factors], base: &TensorMap) -> Result<()> {
    if all.is_empty() {
        return Err(Error::invalid("it changes no tensor of the base's GGUF"));
    }
    // In such models, only the feed-forward layers can be relied on.
    let has_latent_attention = base.names().any(|name| name.contains(".attn_kv_a_mqa."));
    let mut ignored = Vec::new();
    for Factors { tensor, .. } in all {
        if NEVER_ADAPTED.iter().any(|part| tensor.contains(part))
            || (has_latent_attention && !tensor.contains(".ffn_"))
        {
            ignored.push(tensor);
        }
    }
    if ignored.is_empty() {
        return Ok(());
    }
    Err(Error::unsupported(format!("llama.cpp may ignore its change to {}", folded_list(ignored))))
}

fn add_pairs(output: &mut Model, all: Vec<Factors>, dtype: DType) -> Result<()> {
    for Factors { tensor, left, right, sources } in all {
        // llama.cpp looks a token's row up in A, and multiplies that by B.
        let (a, b) =
            if tensor == EMBEDDING { (left, right.permute(&[1, 0])?) } else { (right, left) };
        for (suffix, matrix) in [("lora_a", a), ("lora_b", b)] {
            let name = format!("{tensor}.{suffix}");
            let mut origin = Origin::default();
            origin.sources.clone_from(&sources);
            origin.steps.push(format!("laid out for {tensor}"));
            output.set(&name, matrix, dtype);
            output.set_origin(&name, origin);
        }
    }
    Ok(())
}

fn metadata(architecture: &str, name: &str, alpha: f64) -> Metadata {
    let mut metadata = Metadata::new();
    metadata.insert(ARCHITECTURE, architecture);
    metadata.insert("general.type", "adapter");
    metadata.insert("general.name", name);
    metadata.insert("adapter.type", "lora");
    metadata.insert("adapter.lora.alpha", alpha as f32);
    metadata
}
