//! The table in `known.toml`, which says what each field means.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use serde::Deserialize;
use tensorferry_store::{Model, Result};

pub(super) static KNOWN: LazyLock<Known> =
    LazyLock::new(|| toml::from_str(include_str!("known.toml")).expect("the table is built in"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Known {
    pub(super) containers: Vec<String>,
    pub(super) token_heads: Vec<String>,
    pub(super) renamed: HashMap<String, String>,
    types: HashMap<String, ModelType>,
}

/// What is known of one `model_type`.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ModelType {
    /// Empty for a model without a config.
    #[serde(skip)]
    pub(super) name: String,
    pub(super) renamed: BTreeMap<String, String>,
    pub(super) fused: BTreeMap<String, Vec<String>>,
    pub(super) experts_inputs_first: bool,
    pub(super) family: Option<String>,
}

impl ModelType {
    pub(super) fn of(model: &Model) -> Result<Self> {
        let name = model.config()?.and_then(|config| config["model_type"].as_str());
        let name = name.unwrap_or_default().to_owned();
        let known = KNOWN.types.get(&name).cloned().unwrap_or_default();
        Ok(Self { name, ..known })
    }
}
