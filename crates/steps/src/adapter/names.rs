//! Finding the base's tensor that an adapter means.
//!
//! An adapter has the names that the model had in memory, and a file may have others. GPT-2's lacks
//! the `transformer.` in front, and transformers has regrouped its multimodal models but still
//! saves them the old way. So a name that is not there is looked for without its containers.

use std::collections::HashMap;

use tensorferry_store::text::list;
use tensorferry_store::{Error, Result, TensorStore};

use tensorferry_store::Model;

/// The modules that only hold other modules. So does one that is named after the model's type.
const CONTAINERS: [&str; 6] =
    ["model", "transformer", "language_model", "vision_model", "bert", "roberta"];

/// Parts that transformers renames as it loads a file, with what they become.
const RENAMED: [(&str, &str); 7] = [
    ("block_sparse_moe", "mlp"),
    ("embed_out", "lm_head"),
    ("gamma", "weight"),
    ("beta", "bias"),
    ("w1", "gate_proj"),
    ("w2", "down_proj"),
    ("w3", "up_proj"),
];

/// The names of a base's tensors.
pub(super) struct Names {
    /// The config's `model_type`, or nothing.
    pub(super) model_type: String,
    by_essence: HashMap<String, Vec<String>>,
}

impl Names {
    pub(super) fn of(base: &Model) -> Result<Self> {
        let model_type = base.config()?.and_then(|config| config["model_type"].as_str());
        let model_type = model_type.unwrap_or_default().to_owned();
        let mut names = Self { model_type, by_essence: HashMap::new() };
        for name in base.tensors.names() {
            names.by_essence.entry(names.essence(name)).or_default().push(name.to_owned());
        }
        Ok(names)
    }

    /// The base's name for what the adapter calls `name`.
    pub(super) fn find(&self, name: &str) -> Result<Option<&str>> {
        let Some(alike) = self.by_essence.get(&self.essence(name)) else { return Ok(None) };
        match (alike.iter().find(|other| *other == name), &alike[..]) {
            (Some(found), _) | (None, [found]) => Ok(Some(found)),
            _ => Err(Error::invalid(format!("`{name}` could be any of {}", list(alike)))),
        }
    }

    /// Like [`find`](Self::find), for a tensor that must be there.
    pub(super) fn require(&self, name: &str) -> Result<&str> {
        self.find(name)?.ok_or_else(|| misfit(format!("the base has no `{name}`")))
    }

    fn essence(&self, name: &str) -> String {
        let mut parts = Vec::new();
        for part in name.split('.') {
            if !CONTAINERS.contains(&part) && part != self.model_type {
                let renamed = RENAMED.iter().find(|(old, _)| *old == part);
                parts.push(if let Some((_, new)) = renamed { new } else { part });
            }
        }
        parts.join(".")
    }
}

/// The error for an adapter that was made for another model.
pub(super) fn misfit(problem: String) -> Error {
    Error::invalid(format!("the adapter does not fit its base: {problem}"))
        .with_help("give the base that `base_model_name_or_path` in adapter_config.json names")
}
