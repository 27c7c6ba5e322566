//! `--base` to GGUF: an adapter for llama.cpp, named and laid out by its base's own recipe.
//!
//! llama.cpp wants two thin matrices for each tensor of the base's GGUF that changes, and adds
//! `alpha / rank` times their product. [`steps::follow`] works those out from the recipe.

use std::path::Path;

use tensorferry_remap::{Origin, Output, Plan};
use tensorferry_steps::{self as steps, Change, Factors};
use tensorferry_store::Folder;
use tensorferry_store::text::folded_list;

use super::prepare;
use super::recipe::Job;
use super::request::{Precision, Request};
use crate::{DType, Error, Metadata, Model, Notice, Result, TensorMap, TensorStore};

const ARCHITECTURE: &str = "general.architecture";
const EMBEDDING: &str = "token_embd.weight";
const MERGE_INSTEAD: &str = "merge it instead, with `convert BASE OUTPUT --lora ADAPTER`";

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

/// The plan of the adapter's file, and the job that it stands for in the report.
pub(super) fn plan<'a>(
    adapter: &Model,
    base: &Path,
    request: &'a Request<'a>,
) -> Result<(Job<'a>, Plan)> {
    let dtype = dtype(request)?;
    let mut adapter = prepare::filter(adapter.clone(), request)?;
    let mut base = adapter.opener.open(base)?;
    prepare::use_given_config(&mut base, request)?;
    if steps::quantisation(&base.contents)?.is_some() {
        base = base.then(steps::dequantize)?;
    }

    let as_f32 = Precision::new("f32");
    let mut job = Job::new(base, request)?;
    let mut plan = job.run(Some(&as_f32))?;
    let architecture = architecture(&job, &plan)?;
    let steps::LowRankChanges { alpha, mut changes } =
        steps::low_rank_changes(&job.model.contents, &adapter.contents)?;
    for change in &mut changes {
        change.scale *= request.options.lora_scale;
    }
    // What the recipe says is about the base's own file, which is not being written.
    plan.notices.clear();
    leave_out_dropped(&mut changes, &mut plan);

    let weights = job.model.contents.tensors().clone();
    let convert = |tensors: &TensorMap| {
        job.model.contents.checkpoint.tensors = tensors.clone();
        Ok(job.run(Some(&as_f32))?.outputs.swap_remove(0).tensors)
    };
    let scale_of_rank = |rank: usize| if alpha == 0.0 { 1.0 } else { alpha / rank as f64 };
    let refuse = |error: Error| error.in_file(adapter.path()).with_help(MERGE_INSTEAD);
    let factors = steps::follow(&weights, &changes, convert, scale_of_rank).map_err(refuse)?;
    let output = &mut plan.outputs[0];
    check_applied(&factors, &output.tensors).map_err(refuse)?;

    fill(output, factors, dtype, request)?;
    *output.tensors.metadata_mut() = metadata(&architecture, &adapter.name, alpha);
    if adapter.contents.files().open("tokenizer_config.json")?.is_some() {
        let message =
            "llama.cpp will use the base's tokenizer and chat template, not the adapter's";
        adapter.contents.notify(Notice::note(message).with_code("adapter-tokenizer"));
    }
    job.model = adapter;
    Ok((job, plan))
}

/// The dtype of the matrices. It refuses the options that mean nothing for an adapter.
fn dtype(request: &Request<'_>) -> Result<DType> {
    let options = request.options;
    let needless = [
        ("--mmproj", options.mmproj),
        ("--average", !options.average.is_empty()),
        ("--imatrix", options.imatrix.is_some()),
        ("--tensor-type", !options.tensor_types.is_empty()),
        ("--target-size", options.target_size.is_some()),
        ("--max-shard-size", options.max_shard_size.is_some()),
    ];
    if let Some((flag, _)) = needless.iter().find(|(_, is_given)| *is_given) {
        let error = Error::invalid(format!("`{flag}` is not for an adapter for llama.cpp"));
        return Err(error.with_help(MERGE_INSTEAD));
    }
    match &request.precisions[..] {
        [None] => Ok(DType::F32),
        [Some(only)] if ["f32", "f16", "bf16"].contains(&only.name.as_str()) => only.name.parse(),
        _ => Err(Error::invalid("an adapter for llama.cpp has one dtype: f32, f16 or bf16")
            .with_help("leave out `--dtype`; the adapter fits its base in any quantisation")),
    }
}

/// llama.cpp's name for the base's architecture.
fn architecture(job: &Job<'_>, plan: &Plan) -> Result<String> {
    if let [output] = &plan.outputs[..]
        && job.recipe.is_some()
        && let Some(name) = output.tensors.metadata().get(ARCHITECTURE)
    {
        return Ok(name.to_string());
    }
    let error = Error::invalid("no recipe makes one model for llama.cpp from this base");
    Err(error.in_file(job.model.path()).with_help("give `--base` its Hugging Face folder"))
}

/// Removes the changes to tensors that the base's GGUF lacks, such as a vision tower's.
fn leave_out_dropped(changes: &mut Vec<Change>, plan: &mut Plan) {
    let absent = std::mem::take(&mut plan.dropped);
    for change in changes.extract_if(.., |change| absent.contains(&change.tensor)) {
        plan.dropped.extend(change.sources);
    }
    if !plan.dropped.is_empty() {
        let names = folded_list(&plan.dropped);
        let message = format!("left out what changes tensors that the base's GGUF lacks: {names}");
        plan.notices.push(Notice::warning(message).with_code("dropped"));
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

/// Puts the pairs in the place of the base's tensors.
fn fill(output: &mut Output, all: Vec<Factors>, dtype: DType, request: &Request<'_>) -> Result<()> {
    (output.tensors, output.origins) = (TensorMap::new(), Vec::new());
    for Factors { tensor, left, right, sources } in all {
        // llama.cpp looks a token's row up in A, and multiplies that by B.
        let (a, b) =
            if tensor == EMBEDDING { (left, right.permute(&[1, 0])?) } else { (right, left) };
        for (suffix, matrix) in [("lora_a", a), ("lora_b", b)] {
            let matrix = if request.options.allow_overflow {
                matrix.cast_allowing_overflow(dtype)?
            } else {
                matrix.cast(dtype)?
            };
            output.tensors.insert(format!("{tensor}.{suffix}"), matrix)?;
            let mut origin = Origin::default();
            origin.sources.clone_from(&sources);
            origin.steps.push(format!("laid out for {tensor}"));
            output.origins.push(origin);
        }
    }
    output.file = Some("adapter.gguf".to_owned());
    output.dtype = Some(dtype.name().to_owned());
    (output.files, output.carry, output.compare_with) = (Vec::new(), None, None);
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
