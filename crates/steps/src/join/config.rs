//! What a transformers config shows to be lost, where the ranks' files do not say how many they are.

use std::collections::HashSet;

use serde_json::Value as Json;
use tensorferry_store::{Folder, Limits, Notice, TensorMap, TensorStore, json};

use super::folder::number;

const EMBEDDING: &str = "model.embed_tokens.weight";
const FINAL_NORM: &str = "model.norm.weight";

/// The folder's `config.json`, or null. One that is damaged is reported by whatever needs it.
pub(super) struct Config(Json);

impl Config {
    pub(super) fn read(folder: &dyn Folder, limits: &Limits) -> Self {
        let file = folder.open("config.json").ok().flatten();
        Self(file.and_then(|file| json::read_tree(&*file, limits).ok()).unwrap_or_default())
    }

    fn size(&self, key: &str) -> Option<usize> {
        whole_number(&self.0[key])
    }

    /// For a model that was divided between its layers.
    pub(super) fn lost_layer(&self, tensors: &TensorMap) -> Option<Notice> {
        let stated = self.size("num_hidden_layers")?;
        let layer_of = |name: &str| {
            let rest = name.strip_prefix("model.").unwrap_or(name).strip_prefix("layers.")?;
            number(rest.split('.').next()?)
        };
        let found: HashSet<usize> = tensors.names().filter_map(layer_of).collect();
        let lost =
            (0..stated).find(|layer| !found.contains(layer)).filter(|_| !found.is_empty())?;
        Some(lacks(format!("config.json has {stated} layers, and the files lack layer {lost}")))
    }

    /// For one whose last file may hold only what follows the layers.
    pub(super) fn lost_end(&self, tensors: &TensorMap) -> Option<Notice> {
        tensors.get(EMBEDDING)?;
        let class = self.0["architectures"][0].as_str()?;
        let has_head = class.ends_with("ForCausalLM") && self.0["tie_word_embeddings"] == false;
        let is_lost = |name: &&str| tensors.get(name).is_none();
        let head = Some("lm_head.weight").filter(|_| has_head);
        let lost = [FINAL_NORM].into_iter().chain(head).find(is_lost)?;
        Some(lacks(format!("the files lack `{lost}`")))
    }

    /// For one whose every tensor was cut, and so is short without the last ranks.
    pub(super) fn lost_rows(&self, tensors: &TensorMap) -> Option<Notice> {
        let embedding = tensors.get(EMBEDDING)?;
        let &[rows, width] = embedding.shape() else { return None };
        let stated = [self.size("vocab_size"), self.size("hidden_size")];
        if stated[0] > Some(rows) || stated[1] > Some(width) {
            let found = embedding.shape();
            return Some(lacks(format!("`{EMBEDDING}` is {found:?}, less than config.json says")));
        }
        // Without a config, the norm shows it: it was cut along the axis that the embedding keeps.
        if tensors.get(FINAL_NORM)?.element_count() < width as u64 {
            return Some(lacks(format!("`{FINAL_NORM}` is narrower than the embedding")));
        }
        None
    }
}

/// A size, however a config that has been through a script or an editor spells it: 16, 16.0 or "16".
pub(super) fn whole_number(value: &Json) -> Option<usize> {
    let number = match value {
        Json::String(text) => text.trim().parse().ok()?,
        other => other.as_f64()?,
    };
    let is_size = number.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(&number);
    if is_size { Some(number as usize) } else { None }
}

fn lacks(evidence: String) -> Notice {
    Notice::incomplete(format!("{evidence}, so some rank's or part's file is probably missing"))
        .with_code("shards-missing")
}
