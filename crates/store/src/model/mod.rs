//! A model: lazy tensors, with the config and the files that belong to them.
//!
//! This is what every stage of a conversion takes and gives. Dequantising, merging an adapter,
//! averaging and running a recipe each make a new [`Model`] from the last, and none reads more than
//! headers and small tables. So they combine in any order, and whatever comes later need not know
//! what came before.
//!
//! Arithmetic stays at full precision. A merged weight is an `f32` tensor, and the model only
//! remembers that it [belongs in](Model::dtype_of) `bf16`. It is rounded once, at the very end.

mod dtypes;
mod files;
mod origin;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub use self::files::Files;
pub use self::origin::Origin;
use self::origin::Record;
use crate::{Checkpoint, Limits, Metadata, Notice, Result, Tensor, TensorMap, TensorStore};

/// Lazy tensors, with the config and the files that belong to them. Cloning it copies no data.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// Its name: that of its folder, or of its file without the extension.
    pub name: String,
    /// Its tensors and metadata.
    pub tensors: TensorMap,
    /// Its config, tokenizer and so on. Whatever reads the config does so through these, so a
    /// recipe, a tokenizer and the copy in an output folder cannot disagree.
    pub files: Files,
    /// What the user should know of how it was read and made.
    pub notices: Vec<Notice>,
    /// The bounds on what its files may ask for.
    pub limits: Limits,
    /// The models of a pipeline, each named for its folder. The pipeline's own tensors are theirs,
    /// as `folder/name`.
    pub components: Vec<Model>,
    /// The names of the recipes that made it, in order.
    pub recipes: Vec<String>,
    /// The tensors that those dropped. One of a further input is written `input:name`.
    pub dropped: Vec<String>,
    /// How it asks to be written.
    pub hints: OutputHints,
    path: String,
    checkpoint: Arc<Checkpoint>,
    /// Only for the tensors that are not as they were read.
    records: Arc<HashMap<Box<str>, Record>>,
}

/// What a recipe or a target says of how a [`Model`] is to be written.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OutputHints {
    /// The format that it is for.
    pub format: Option<String>,
    /// The dtype or quantisation to give it, unless the user asks for another.
    pub dtype: Option<String>,
    /// The name of its weights' file in an output folder.
    pub file: Option<String>,
    /// The sub-folder of the output that it belongs in.
    pub folder: Option<String>,
    /// The key to put its tensors under, in a pickle.
    pub wrap: Option<String>,
    /// For each of the recipe's marks, which its target gives a meaning, the tensors that have it.
    pub marks: HashMap<String, HashSet<String>>,
    /// The recipe that gave its tensors new names, and did not say whether its config fits those.
    pub renamed_by: Option<String>,
    /// Tensors whose distance from it is worth reporting, and what they are called.
    pub reference: Option<(String, TensorMap)>,
}

impl Model {
    /// The model in a checkpoint that was read from `path`.
    pub fn new(path: impl Into<String>, checkpoint: Checkpoint, files: Files) -> Self {
        let path = path.into();
        Self {
            name: path.clone(),
            tensors: checkpoint.tensors.clone(),
            files,
            notices: checkpoint.notices.clone(),
            limits: Limits::default(),
            components: Vec::new(),
            recipes: Vec::new(),
            dropped: Vec::new(),
            hints: OutputHints::default(),
            path,
            checkpoint: Arc::new(checkpoint),
            records: Arc::default(),
        }
    }

    /// A model from any store, such as one of your own. No data is copied.
    pub fn from_store(name: impl Into<String>, store: &dyn TensorStore) -> Result<Self> {
        if let Some(model) = store.as_model() {
            return Ok(model.clone());
        }
        let name = name.into();
        let checkpoint = Checkpoint::new("memory", "", TensorMap::from_store(store)?);
        Ok(Self::new(&name, checkpoint, Files::none(&name)))
    }

    /// A model with this one's name and history, and no tensors, metadata or files yet.
    #[must_use]
    pub fn successor(&self) -> Self {
        Self {
            name: self.name.clone(),
            notices: self.notices.clone(),
            limits: self.limits.clone(),
            recipes: self.recipes.clone(),
            dropped: self.dropped.clone(),
            checkpoint: self.checkpoint.clone(),
            ..Self::new(
                &self.path,
                Checkpoint::new("memory", "", TensorMap::new()),
                Files::none(&self.path),
            )
        }
    }

    /// The path or address that it was opened by, which is what errors call it.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The file as it was read, before any step: its format, its tensors, its pickle's keys.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Whether the last recipe gave the tensor `name` this [mark](OutputHints::marks).
    pub fn has_mark(&self, name: &str, mark: &str) -> bool {
        self.hints.marks.get(mark).is_some_and(|names| names.contains(name))
    }

    /// Tells the user something.
    pub fn notify(&mut self, notice: Notice) {
        self.notices.push(notice);
    }

    /// Passes on what the user should know of `other`, which is called `label` in the notices.
    pub fn adopt_notices(&mut self, label: &str, other: &Self) {
        for notice in &other.notices {
            let mut notice = notice.clone();
            notice.message = format!("in `{label}`: {}", notice.message);
            self.notify(notice);
        }
    }

    /// Adds the tensors of the model in one of its sub-folders, as `folder/name`.
    pub fn adopt(&mut self, inner: &Self) -> Result<()> {
        for (name, tensor) in &inner.tensors {
            self.insert_from(&format!("{}/{name}", inner.name), tensor, inner, name)?;
        }
        self.adopt_notices(&inner.name, inner);
        let checkpoint = Arc::make_mut(&mut self.checkpoint);
        checkpoint.checksums.extend_from_slice(&inner.checkpoint.checksums);
        checkpoint.callables.extend_from_slice(&inner.checkpoint.callables);
        Ok(())
    }
}

#[cfg(feature = "json")]
impl Model {
    /// Its `config.json`, if it has one. It is parsed when first asked for.
    pub fn config(&self) -> Result<Option<&serde_json::Value>> {
        self.files.config(&self.limits)
    }

    /// Its config, unless that only lies beside a lone file, and so may be another model's.
    pub fn own_config(&self) -> Result<Option<&serde_json::Value>> {
        if self.files.owns(files::CONFIG) { self.config() } else { Ok(None) }
    }

    /// Changes its config, if it has one. A config that stays the same keeps its bytes.
    pub fn edit_config(&mut self, change: impl FnOnce(&mut serde_json::Value)) -> Result<()> {
        self.edit_json(files::CONFIG, change)
    }

    /// Parses one of its files, if it has that.
    pub fn json(&self, path: &str) -> Result<Option<serde_json::Value>> {
        match crate::Folder::open(&self.files, path)? {
            Some(file) => crate::json::read_tree(&*file, &self.limits).map(Some),
            None => Ok(None),
        }
    }

    /// Changes one of its JSON files, if it has that.
    pub fn edit_json(
        &mut self,
        path: &str,
        change: impl FnOnce(&mut serde_json::Value),
    ) -> Result<()> {
        if let Some(file) = crate::Folder::open(&self.files, path)?
            && let Some(text) = crate::json::edit(&*file, &self.limits, change)?
        {
            self.files.write(path, text);
        }
        Ok(())
    }
}

impl TensorStore for Model {
    fn metadata(&self) -> &Metadata {
        self.tensors.metadata()
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        self.tensors.names()
    }

    fn get(&self, name: &str) -> Option<Tensor> {
        self.tensors.get(name)
    }

    fn as_model(&self) -> Option<&Model> {
        Some(self)
    }
}
