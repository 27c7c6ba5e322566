//! An opened model.

use std::sync::Arc;

use tensorferry_remap::Input;
use tensorferry_steps::{self as steps, Files};
use tensorferry_store::Folder;

use super::Opener;
use crate::{Checkpoint, Format, Limits, Metadata, Result, Tensor, TensorMap, TensorStore};

/// An opened model: its lazy tensors, and the folder with its config and tokenizer.
#[derive(Clone, Debug)]
pub struct Model {
    /// The tensors, the config and the files, as the steps take and give them.
    pub(crate) contents: steps::Model,
    /// The folder's name, or the file's without its extension.
    pub(crate) name: String,
    /// Whether it was opened as a folder, rather than as a file that happens to lie in one.
    pub(crate) is_folder: bool,
    /// The models of a pipeline, each named for its folder. Its own tensors are theirs, as
    /// `folder/name`.
    pub(crate) components: Vec<Model>,
    /// For adapters, and for the further inputs of a recipe.
    pub(crate) opener: Opener,
}

impl Model {
    /// A model from any store, such as one of your own. No data is copied.
    pub fn from_store(name: impl Into<String>, store: &dyn TensorStore) -> Result<Self> {
        let checkpoint = Checkpoint::new("memory", "", TensorMap::from_store(store)?);
        Ok(Self::without_files(name.into(), checkpoint, Opener::new()))
    }

    pub(super) fn without_files(name: String, checkpoint: Checkpoint, mut opener: Opener) -> Self {
        opener.options.root = None;
        let (files, limits) = (Files::none(&name), opener.options.limits.clone());
        let contents = steps::Model::new(name.clone(), checkpoint, files, limits);
        Self { contents, name, is_folder: false, components: Vec::new(), opener }
    }

    /// The path or address that it was opened by.
    pub fn path(&self) -> &str {
        &self.contents.path
    }

    /// The format that it was read from; `None` for one made by [`from_store`](Self::from_store).
    pub fn format(&self) -> Option<Format> {
        self.checkpoint().format.parse().ok()
    }

    /// Its tensors and what the reader learnt, such as the format and the notices.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.contents.checkpoint
    }

    /// The model as a recipe's input, with its name, root and folder.
    pub fn as_input(&self) -> Input<'_> {
        let mut input = Input::new(&self.name).with_store(self.contents.tensors());
        input.root.clone_from(&self.checkpoint().root);
        if !self.contents.files().is_none() {
            input.folder = Some(Arc::new(self.contents.files().clone()));
        }
        let (values, limits) = (self.checkpoint().values.clone(), self.limits().clone());
        input.plain_values = Some(Arc::new(move || values.to_json(&limits)));
        input
    }

    /// The model after a step.
    pub(crate) fn then(
        self,
        step: impl FnOnce(steps::Model) -> Result<steps::Model>,
    ) -> Result<Self> {
        Ok(Self { contents: step(self.contents)?, ..self })
    }

    /// Its folder, if it was opened as one. A lone file's neighbours are not its own.
    pub(crate) fn own_folder(&self) -> Option<&dyn Folder> {
        if self.is_folder { Some(self.contents.files()) } else { None }
    }

    /// The `config.json` of its own folder.
    pub(crate) fn config(&self) -> Result<Option<serde_json::Value>> {
        if self.is_folder { Ok(self.contents.config()?.cloned()) } else { Ok(None) }
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.contents.limits
    }
}

impl TensorStore for Model {
    fn metadata(&self) -> &Metadata {
        self.checkpoint().metadata()
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        self.checkpoint().names()
    }

    fn get(&self, name: &str) -> Option<Tensor> {
        self.checkpoint().get(name)
    }
}
