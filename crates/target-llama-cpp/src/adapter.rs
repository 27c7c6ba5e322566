//! An adapter for llama.cpp, named and laid out by its base's own recipe.
//!
//! llama.cpp wants two thin matrices for each tensor of the base's GGUF that changes, and adds
//! `alpha / rank` times their product. [`follow`] works those out from the recipe.

use std::collections::{BTreeSet, HashSet};

use tensorferry_steps::adapter::{Adapter, Change, Factors, follow};
use tensorferry_store::text::{folded_list, list};
use tensorferry_store::{DType, Error, Metadata, Model, Notice, Origin, Result, TensorStore};
use tensorferry_target::adapters::{self, MERGE_INSTEAD};
use tensorferry_target::card::{Card, Parent, hub_id};
use tensorferry_target::{Remap, Request};

use crate::{ARCHITECTURE, LlamaCpp};

const EMBEDDING: &str = "token_embd.weight";

/// The tensors that llama.cpp uses without looking for an adapter's pair. The file says how it is read.
const UNADAPTED: &str = include_str!("unadapted.txt");

/// How the keys begin on which a prompt's tokens and the end of a reply depend.
const PROMPT_KEYS: [&str; 7] = [
    "tokenizer.chat_template",
    "tokenizer.ggml.tokens",
    "tokenizer.ggml.bos_token_id",
    "tokenizer.ggml.eos_token_id",
    "tokenizer.ggml.eot_token_id",
    "tokenizer.ggml.eom_token_id",
    "tokenizer.ggml.merges",
];

/// The adapter's pairs under the names of the GGUF that `remap` makes from `base`.
pub(crate) fn convert(
    adapter: &Adapter,
    base: &Model,
    remap: Remap<'_>,
    request: &Request,
) -> Result<Model> {
    let dtype = adapters::dtype(&LlamaCpp, request)?.unwrap_or(DType::F32);
    let converted = remap(base.clone())?;
    let Some(architecture) =
        converted.metadata().get(ARCHITECTURE).filter(|_| !converted.recipes.is_empty())
    else {
        let error = Error::invalid("no recipe makes one model for llama.cpp from this base");
        return Err(error
            .in_file(base.path())
            .with_help("give `options.base` its Hugging Face folder"));
    };
    let architecture = architecture.to_string();

    let adapter = &adapter.within(base)?;
    // What the base's conversion says is about a file that is not being written.
    let mut output = adapter.source.successor();
    let refuse = |error| adapters::merge_instead(error, adapter);
    let mut changes = adapter.products(base).map_err(refuse)?;
    for change in &mut changes {
        change.scale *= request.lora_scale;
        if !(change.scale as f32).is_finite() {
            return Err(Error::invalid(format!(
                "an adapter cannot be weighed by {}",
                change.scale
            )));
        }
    }
    leave_out_dropped(&mut changes, &converted.dropped, &mut output)?;

    let alpha = adapter.alpha.unwrap_or(0.0);
    let scale_of_rank = |rank: usize| if alpha == 0.0 { 1.0 } else { alpha / rank as f64 };
    let mut factors = follow(base, &changes, remap, scale_of_rank).map_err(refuse)?;
    leave_out(&mut factors, &unadapted(&architecture, &converted), &mut output);
    if factors.is_empty() {
        // With nothing to write, no option allows the flaw that tells why.
        let why = output.notices.iter().rfind(|notice| notice.flaw().is_some());
        let message = why.map_or("it changes no tensor of the base's GGUF", |it| &it.message);
        return Err(Error::unsupported(message).in_file(adapter.source.path()));
    }
    add_pairs(&mut output, factors, dtype)?;
    if adapter.has_tokenizer()? {
        let trained = remap(adapter.with_tokenizer(base.clone())?)?;
        output.notices.extend(other_tokenizer(converted.metadata(), trained.metadata()));
    }

    *output.tensors.metadata_mut() = metadata(&architecture, &adapter.source.name, base, alpha);
    output.recipes = converted.recipes;
    output.hints.file = Some("adapter.gguf".to_owned());
    output.hints.dtype = Some(dtype.name().to_owned());
    Ok(output)
}

/// Removes the changes to tensors that the base's GGUF lacks, such as a vision tower's. Training on
/// text alone leaves those at zero, and then nothing is lost.
fn leave_out_dropped(
    changes: &mut Vec<Change>,
    absent: &[String],
    output: &mut Model,
) -> Result<()> {
    let absent: HashSet<_> = absent.iter().collect();
    let mut trained = Vec::new();
    for change in changes.extract_if(.., |change| absent.contains(&change.tensor)) {
        if !change.is_zero()? {
            trained.push(change.tensor);
        }
        output.dropped.extend(change.sources);
    }
    if !trained.is_empty() {
        let names = folded_list(trained);
        let message = format!("it changes {names}, which the base's GGUF lacks; {MERGE_INSTEAD}");
        output.notify(Notice::incomplete(message).with_code("dropped"));
    }
    Ok(())
}

/// The parts of names by which [`UNADAPTED`] knows such tensors of `base`.
fn unadapted(architecture: &str, base: &Model) -> HashSet<&'static str> {
    let is_among = |listed: &str| listed.split(' ').any(|it| it == "*" || it == architecture);
    let mut kinds = HashSet::new();
    for line in UNADAPTED.lines().filter(|line| !line.starts_with('#')) {
        if let Some((_, listed)) = line.split_once(" = ").filter(|(names, _)| is_among(names)) {
            kinds.extend(listed.split(' '));
        } else if let Some(encoders) = line.strip_prefix("encoders: ")
            && !is_among(encoders)
            && base.get("output.weight").is_none()
        {
            kinds.insert("token_embd");
        }
    }
    kinds
}

/// Removes the pairs that llama.cpp would load, and then not apply as it should.
fn leave_out(all: &mut Vec<Factors>, kinds: &HashSet<&str>, output: &mut Model) {
    let is_unadapted = |it: &mut Factors| it.tensor.split('.').any(|part| kinds.contains(part));
    let mut names = Vec::new();
    for Factors { tensor, sources, .. } in all.extract_if(.., is_unadapted) {
        names.push(tensor);
        output.dropped.extend(sources);
    }
    if !names.is_empty() {
        let names = folded_list(names);
        let message = format!("llama.cpp cannot apply an adapter to {names}; {MERGE_INSTEAD}");
        output.notify(Notice::incomplete(message).with_code("adapter-ignored"));
    }
}

/// The flaw of an adapter that was `trained` with other tokens or templates than the `base` has.
fn other_tokenizer(base: &Metadata, trained: &Metadata) -> Option<Notice> {
    let keys = base.iter().chain(trained.iter()).map(|(key, _)| key);
    let matters = |key: &&str| PROMPT_KEYS.iter().any(|start| key.starts_with(start));
    let differing: BTreeSet<_> =
        keys.filter(matters).filter(|key| base.get(key) != trained.get(key)).collect();
    if differing.is_empty() {
        return None;
    }
    let message = format!(
        "llama.cpp would use the base's tokenizer, and the adapter's has another {}; {MERGE_INSTEAD}",
        list(differing)
    );
    Some(Notice::incomplete(message).with_code("adapter-tokenizer"))
}

fn add_pairs(output: &mut Model, all: Vec<Factors>, dtype: DType) -> Result<()> {
    for Factors { tensor, left, right, sources, .. } in all {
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

fn metadata(architecture: &str, name: &str, base: &Model, alpha: f64) -> Metadata {
    let mut metadata = Metadata::new();
    metadata.insert(ARCHITECTURE, architecture);
    metadata.insert("general.type", "adapter");
    let mut card = Card::default();
    card.set("model_name", vec![name.to_owned()]);
    card.set_parents(&[Parent { id: hub_id(base.path()), name: base.name.clone() }], "adapter");
    crate::restate(&mut metadata, &card);
    metadata.insert("adapter.type", "lora");
    metadata.insert("adapter.lora.alpha", alpha as f32);
    metadata
}
