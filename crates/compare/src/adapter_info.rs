//! What an adapter is, in brief: its rank and its base.

use std::collections::BTreeSet;

use serde::Serialize;
use tensorferry_steps::adapter::{Layer, Pair};
use tensorferry_steps::{Adapter, is_adapter};
use tensorferry_store::{Model, Notice, TensorStore};

use crate::overview::or_noted;

/// The metadata keys in which a GGUF and kohya's trainer name the base, best first.
const BASE_KEYS: [&str; 4] = [
    "general.base_model.0.repo_url",
    "general.base_model.0.name",
    "ss_sd_model_name",
    "ss_base_model_version",
];

/// A low-rank adapter, in brief.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// Each rank that some layer has, from the least. Most adapters have one.
    pub ranks: Vec<usize>,
    /// The alpha that it states, if it has just one.
    pub alpha: Option<f64>,
    /// The model that it says it was trained on.
    pub base: Option<String>,
}

impl AdapterInfo {
    /// The description of `model`, if it is an adapter. One that cannot be merged gets a notice, and
    /// has only its base.
    pub fn of(model: &Model, notices: &mut Vec<Notice>) -> Option<Self> {
        let adapter = match Adapter::read(model) {
            Err(_) if !is_adapter(model).unwrap_or(false) => return None,
            read => or_noted(read.map(Some), "the adapter's rank", notices),
        };
        let pairs = adapter.iter().flat_map(|adapter| &adapter.pairs);
        let ranks: BTreeSet<usize> = pairs.filter_map(rank).collect();
        let alpha = adapter.and_then(|adapter| adapter.alpha);
        Some(Self { ranks: ranks.into_iter().collect(), alpha, base: base(model) })
    }
}

fn rank(pair: &Pair) -> Option<usize> {
    match (pair.layer, pair.a.shape()) {
        (Layer::Tensor(_), &[_experts, rank, _inputs]) => Some(rank),
        (_, shape) => shape.first().copied(),
    }
}

fn base(model: &Model) -> Option<String> {
    let config = model.json("adapter_config.json").ok().flatten().unwrap_or_default();
    let in_metadata = BASE_KEYS.iter().filter_map(|key| model.metadata().get(key)?.as_str());
    let mut names = in_metadata.chain(config["base_model_name_or_path"].as_str());
    names.find(|name| !name.is_empty()).map(str::to_owned)
}
