//! Opening whatever a path or an address holds.

mod diagnose;
pub(crate) mod folder;
mod location;
mod training;

use std::path::Path;
use std::sync::Arc;

use tensorferry_remap::{Input, InputKind};
use tensorferry_store::{Folder, ReadOptions, Source, json, shards};

use self::location::{Location, Remote};
use crate::{
    Checkpoint, Error, Format, Limits, Metadata, Notice, Result, Tensor, TensorMap, TensorStore,
};

/// Opens a checkpoint in any format, a model's folder, or an index. Only headers are read.
pub fn open(path: impl AsRef<Path>) -> Result<Model> {
    Opener::new().open(path)
}

/// [`open`] with options. Everything that one opener reads from a Hub repository is of one commit.
#[derive(Clone, Debug, Default)]
pub struct Opener {
    pub(crate) options: ReadOptions,
    remote: Remote,
}

impl Opener {
    /// The default root and limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes this sub-tree of a nested checkpoint, such as `ema.shadow`; `.` is all of it.
    #[must_use]
    pub fn with_root(mut self, root: impl Into<String>) -> Self {
        self.options.root = Some(root.into());
        self
    }

    /// Sets the bounds on what a file may ask for.
    #[must_use]
    pub fn with_limits(mut self, limits: Limits) -> Self {
        self.options.limits = limits;
        self
    }

    /// Opens a file, a folder, an index, or with the feature `hub`, `hf://org/name[@revision][/file]`. The
    /// format is found from the content.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Model> {
        let location = self.remote.locate(path.as_ref())?;
        let found = self.read(&location)?;
        let (mut checkpoint, is_folder) = found
            .ok_or_else(|| diagnose::no_weights(&*location.folder).in_file(&location.shown))?;
        checkpoint.notices.extend(location.notices);
        let opener = Self {
            options: ReadOptions::default().with_limits(self.options.limits.clone()),
            ..self.clone()
        };
        let folder = match is_folder {
            true => training::with_model_files(location.folder)?,
            false => location.folder,
        };
        Ok(Model {
            path: location.shown,
            name: location.name,
            checkpoint,
            folder: Some(folder),
            is_folder,
            opener,
        })
    }

    /// The checkpoint, and whether it stands for its whole folder; `None` for a folder without weights.
    fn read(&self, location: &Location) -> Result<Option<(Checkpoint, bool)>> {
        let folder = &*location.folder;
        let Some((name, source)) = &location.file else {
            if let Some(joined) = training::read(folder, &self.options)? {
                return Ok(Some((joined, true)));
            }
            return Ok(folder::read(folder, &self.options)?.map(|checkpoint| (checkpoint, true)));
        };
        if let Some(joined) = training::read_index(folder, name, &self.options)? {
            return Ok(Some((joined, true)));
        }
        let (mut checkpoint, is_index) = read_file(source.clone(), folder, name, &self.options)?;
        if let Some((_, index, count @ 2..)) =
            shards::parse_part_name(name).filter(|_| checkpoint.format != Format::Gguf.name())
        {
            let message = format!(
                "{name} is only part {} of {count}; give its folder for the whole model",
                index + 1
            );
            checkpoint.notices.push(Notice::warning(message));
        }
        training::warn_if_alone(folder, name, &mut checkpoint, &self.options.limits);
        Ok(Some((checkpoint, is_index)))
    }

    /// Opens one of a recipe's further inputs. Its checkpoint is apart, because the input will borrow it.
    pub(crate) fn open_input(
        &self,
        path: &Path,
        kind: InputKind,
    ) -> Result<(Input<'static>, Option<Checkpoint>)> {
        let location = self.remote.locate(path)?;
        let input = Input::new(&location.name).with_folder(location.folder.clone());
        match (kind, &location.file) {
            (InputKind::Model, _) => {
                Ok((input, self.read(&location)?.map(|(checkpoint, _)| checkpoint)))
            }
            (_, Some((_, file))) => Ok((input.with_file(file.clone()), None)),
            (InputKind::Json, None) => {
                Ok((input.with_file(location.folder.require("config.json")?), None))
            }
            _ => {
                Err(Error::invalid("it is a folder, where a file is needed")
                    .in_file(&location.shown))
            }
        }
    }
}

/// Reads a checkpoint or an index, and says whether it was an index.
fn read_file(
    source: Arc<dyn Source>,
    folder: &dyn Folder,
    name: &str,
    options: &ReadOptions,
) -> Result<(Checkpoint, bool)> {
    let or_by_name =
        |error: Error| diagnose::by_name(name).map_or(error, |known| known.in_file(source.name()));
    if let Some(format) = Format::detect(&source)? {
        return Ok((
            format.read(source.clone(), Some((folder, name)), options).map_err(or_by_name)?,
            false,
        ));
    }
    if !diagnose::is_index(&*source, name)? {
        return Err(or_by_name(diagnose::explain(&*source)));
    }
    let checkpoint = shards::read_index(&*source, folder, &options.limits, |shard| {
        match Format::detect(&shard)? {
            Some(format) => format.read(shard, None, options),
            None => Err(diagnose::explain(&*shard)),
        }
    })?;
    Ok((checkpoint, true))
}

/// An opened model: its lazy tensors, and the folder with its config and tokenizer.
#[derive(Clone, Debug)]
pub struct Model {
    path: String,
    name: String,
    checkpoint: Checkpoint,
    pub(crate) folder: Option<Arc<dyn Folder>>,
    /// Whether it was opened as a folder, rather than as a file that happens to lie in one.
    is_folder: bool,
    /// For the further inputs of a recipe.
    pub(crate) opener: Opener,
}

impl Model {
    /// A model from any store, such as one of your own. No data is copied.
    pub fn from_store(name: impl Into<String>, store: &dyn TensorStore) -> Result<Self> {
        let (name, checkpoint) =
            (name.into(), Checkpoint::new("memory", "", TensorMap::from_store(store)?));
        Ok(Self {
            path: name.clone(),
            name,
            checkpoint,
            folder: None,
            is_folder: false,
            opener: Opener::new(),
        })
    }

    /// The path or address that it was opened by.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The format that it was read from; `None` for one made by [`from_store`](Self::from_store).
    pub fn format(&self) -> Option<Format> {
        self.checkpoint.format.parse().ok()
    }

    /// Its tensors and what the reader learnt, such as the format and the notices.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// The model as a recipe's input, with its name, root and folder.
    pub fn as_input(&self) -> Input<'_> {
        let mut input = Input::new(&self.name).with_store(self);
        input.root.clone_from(&self.checkpoint.root);
        input.folder.clone_from(&self.folder);
        input
    }

    /// Its folder, if it was opened as one. A lone file's neighbours are not its own.
    pub(crate) fn own_folder(&self) -> Option<&dyn Folder> {
        self.folder.as_deref().filter(|_| self.is_folder)
    }

    /// The `config.json` of its own folder.
    pub(crate) fn config(&self) -> Result<Option<serde_json::Value>> {
        let file =
            self.own_folder().map(|folder| folder.open("config.json")).transpose()?.flatten();
        file.map(|file| json::read(&*file, self.limits())).transpose()
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.opener.options.limits
    }
}

impl TensorStore for Model {
    fn metadata(&self) -> &Metadata {
        self.checkpoint.metadata()
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        self.checkpoint.names()
    }

    fn get(&self, name: &str) -> Option<Tensor> {
        self.checkpoint.get(name)
    }
}
