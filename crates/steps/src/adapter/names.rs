//! Finding the base's tensor that an adapter means.
//!
//! An adapter has the names that the model had in memory, and a file may have others. GPT-2's lacks
//! the `transformer.` in front, and transformers has regrouped its multimodal models but still
//! saves them the old way. So a name that is not there is looked for by its *essence*: without its
//! containers, and with the parts renamed that transformers is [known](super::known) to rename.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};

use tensorferry_store::text::list;
use tensorferry_store::{Error, Model, Result, TensorStore};

use super::known::{KNOWN, ModelType};

/// The names of a base's tensors.
pub(super) struct Names {
    pub(super) model_type: ModelType,
    all: HashSet<String>,
    by_essence: OnceCell<HashMap<String, Vec<String>>>,
}

impl Names {
    pub(super) fn of(base: &Model) -> Result<Self> {
        let all = base.names().map(str::to_owned).collect();
        Ok(Self { model_type: ModelType::of(base)?, all, by_essence: OnceCell::new() })
    }

    /// Whether the base has a tensor of just this name.
    pub(super) fn has(&self, name: &str) -> bool {
        self.all.contains(name)
    }

    /// The base's name for what the adapter calls `name`.
    pub(super) fn find(&self, name: &str) -> Result<Option<&str>> {
        if let Some(same) = self.all.get(name) {
            return Ok(Some(same));
        }
        let Some(alike) = self.by_essence().get(&self.essence(name)) else { return Ok(None) };
        // Two towers may differ only in their containers.
        let shared = |other: &str| {
            other.rsplit('.').zip(name.rsplit('.')).take_while(|(a, b)| a == b).count()
        };
        let most = alike.iter().map(|other| shared(other)).max();
        let mut nearest: Vec<_> = alike.iter().filter(|it| Some(shared(it)) == most).collect();
        if let [found] = nearest[..] {
            return Ok(Some(found));
        }
        nearest.sort();
        Err(Error::invalid(format!("`{name}` could be any of {}", list(nearest))))
    }

    /// Like [`find`](Self::find), for a tensor that must be there.
    pub(super) fn require(&self, name: &str) -> Result<&str> {
        self.find(name)?.ok_or_else(|| misfit(format!("the base has no `{name}`")))
    }

    /// The outermost module of `name` that is no mere container, such as `layers` or `visual`.
    pub(super) fn section(&self, name: &str) -> String {
        self.essence(name).split('.').next().unwrap_or_default().to_owned()
    }

    /// Every [`section`](Self::section) that the base has.
    pub(super) fn sections(&self) -> HashSet<&str> {
        self.by_essence().keys().filter_map(|essence| essence.split('.').next()).collect()
    }

    fn by_essence(&self) -> &HashMap<String, Vec<String>> {
        self.by_essence.get_or_init(|| {
            let mut index: HashMap<_, Vec<_>> = HashMap::new();
            for name in &self.all {
                index.entry(self.essence(name)).or_default().push(name.clone());
            }
            index
        })
    }

    fn essence(&self, name: &str) -> String {
        // A dot at each end lets a run of whole parts be found as text.
        let mut essence = ".".to_owned();
        for part in name.split('.') {
            if !KNOWN.containers.iter().any(|it| it == part) && part != self.model_type.name {
                essence += KNOWN.renamed.get(part).map_or(part, String::as_str);
                essence.push('.');
            }
        }
        for (old, new) in &self.model_type.renamed {
            essence = essence.replace(&format!(".{old}."), &format!(".{new}."));
        }
        essence.trim_matches('.').to_owned()
    }
}

/// The error for an adapter that was made for another model.
pub(super) fn misfit(problem: String) -> Error {
    Error::invalid(format!("the adapter does not fit its base: {problem}")).with_help(
        "give the base that it was trained on, which peft notes as `base_model_name_or_path`",
    )
}
