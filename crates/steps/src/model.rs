//! What a step takes and gives.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use serde_json::Value as Json;
use tensorferry_store::{
    Checkpoint, DType, Folder, Limits, MemorySource, Notice, Result, Source, TensorMap, json,
};

use crate::Files;

const CONFIG: &str = "config.json";

/// Lazy tensors, with the config and the files that belong to them.
///
/// The config is one of the files. Whatever reads it, the recipe, the tokenizer or the copy into an
/// output folder, goes through [`files`](Self::files), and so they cannot disagree.
#[derive(Clone, Debug)]
pub struct Model {
    /// What errors call it: a path or an address.
    pub path: String,
    /// The tensors, and the notices so far.
    pub checkpoint: Checkpoint,
    /// The bounds on what its files may ask for.
    pub limits: Limits,
    files: Files,
    config: OnceLock<Option<Arc<Json>>>,
    origins: HashMap<String, Origin>,
}

/// How steps made a tensor.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// The tensors on disk that it is made from.
    pub sources: Vec<String>,
    /// What was done to them, in words.
    pub steps: Vec<String>,
}

impl Model {
    /// A model as it was opened.
    pub fn new(path: String, checkpoint: Checkpoint, files: Files, limits: Limits) -> Self {
        Self { path, checkpoint, limits, files, config: OnceLock::new(), origins: HashMap::new() }
    }

    /// Its tensors.
    pub fn tensors(&self) -> &TensorMap {
        &self.checkpoint.tensors
    }

    /// Its config, tokenizer and so on.
    pub fn files(&self) -> &Files {
        &self.files
    }

    /// Its files, to replace or hide some.
    pub fn files_mut(&mut self) -> &mut Files {
        self.config = OnceLock::new();
        &mut self.files
    }

    /// Its `config.json`, which is parsed when first asked for.
    pub fn config(&self) -> Result<Option<&Json>> {
        if let Some(known) = self.config.get() {
            return Ok(known.as_deref());
        }
        let parsed = self.json(CONFIG)?.map(Arc::new);
        Ok(self.config.get_or_init(|| parsed).as_deref())
    }

    /// Changes its config, if it has one.
    pub fn edit_config(&mut self, change: impl FnOnce(&mut Json)) -> Result<()> {
        if let Some(file) = self.files.open(CONFIG)?
            && let Some(text) = json::edit(&*file, &self.limits, change)?
        {
            self.set_config_file(Arc::new(MemorySource::new(CONFIG, text)));
        }
        Ok(())
    }

    /// Replaces its config by a file.
    pub fn set_config_file(&mut self, file: Arc<dyn Source>) {
        self.files_mut().replace(CONFIG, file);
    }

    /// Parses one of its files, if it has that.
    pub fn json(&self, path: &str) -> Result<Option<Json>> {
        match self.files.open(path)? {
            Some(file) => json::read_tree(&*file, &self.limits).map(Some),
            None => Ok(None),
        }
    }

    /// Tells the user something.
    pub fn notify(&mut self, notice: Notice) {
        self.checkpoint.notices.push(notice);
    }

    /// Passes on what the user should know of `other`, which a step has drawn on.
    pub(crate) fn adopt_notices(&mut self, other: &Self) {
        for notice in &other.checkpoint.notices {
            let mut notice = notice.clone();
            notice.message = format!("{}: {}", other.path, notice.message);
            self.notify(notice);
        }
    }

    /// Records, for `--dry-run` and the report, that `step` made the tensor `name` from `sources`.
    /// Those may themselves have been made by steps.
    pub fn record<S: AsRef<str>>(&mut self, name: &str, sources: &[S], step: impl Into<String>) {
        let mut origin = self.trace(sources);
        origin.steps.push(step.into());
        self.origins.insert(name.to_owned(), origin);
    }

    /// Gives the tensors that steps made as they were before they were rounded to the model's
    /// dtype, so that a cast to another is their only rounding.
    pub fn undo_rounding(&mut self) {
        for (name, tensor) in self.checkpoint.tensors.iter_mut() {
            if self.origins.contains_key(name)
                && let Some(exact) = tensor.before_cast().filter(|it| it.dtype() == DType::F32)
            {
                *tensor = exact.clone();
            }
        }
    }

    /// What the tensors called `names` were made from, and how.
    pub fn trace<S: AsRef<str>>(&self, names: &[S]) -> Origin {
        let mut origin = Origin { sources: Vec::with_capacity(names.len()), steps: Vec::new() };
        for name in names.iter().map(AsRef::as_ref) {
            let Some(earlier) = self.origins.get(name) else {
                origin.sources.push(name.to_owned());
                continue;
            };
            origin.sources.extend_from_slice(&earlier.sources);
            if !origin.steps.ends_with(&earlier.steps) {
                origin.steps.extend_from_slice(&earlier.steps);
            }
        }
        origin
    }
}
