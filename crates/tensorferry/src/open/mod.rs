//! Opening whatever a path or an address holds.

mod adapter;
mod alone;
mod diagnose;
pub(crate) mod folder;
mod location;

pub(crate) mod pipeline;
mod training;

use std::path::Path;
use std::sync::Arc;

use tensorferry_remap::{Input, InputKind};
use tensorferry_steps::join;
use tensorferry_store::{Files, Folder, ReadOptions, Source, shards};

use self::location::{Location, Remote};
use crate::{Checkpoint, Error, Format, Limits, Model, Result};

/// Opens a checkpoint in any format, a model's folder, or an index. Only headers are read.
pub fn open(path: impl AsRef<Path>) -> Result<Model> {
    Opener::new().open(path)
}

/// [`open`] with options. Everything that one opener reads from a Hub repository is of one commit.
#[derive(Clone, Debug, Default)]
pub struct Opener {
    options: ReadOptions,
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
        if pipeline::is_named(&location) {
            return pipeline::open(self, location);
        }
        match self.read(&location) {
            Ok(Some((checkpoint, is_folder))) => self.model(location, checkpoint, is_folder),
            // A pipeline often has several single-file checkpoints beside its components.
            _ if pipeline::is_in(&location)? => pipeline::open(self, location),
            Ok(None) => Err(diagnose::no_weights(&*location.folder).in_file(&location.shown)),
            Err(error) => match diagnose::interrupted_replacement(&*location.folder) {
                Some(help) => Err(error.with_help(help)),
                None => Err(error),
            },
        }
    }

    /// Opens one checkpoint from any source of bytes, such as a mapped file or a buffer.
    pub fn open_source(&self, source: Arc<dyn Source>) -> Result<Model> {
        let name = source.name().to_owned();
        let mut checkpoint = read_checkpoint(source, &self.options)?;
        checkpoint.notices.extend(join::not_gathered(&checkpoint));
        let mut model = Model::new(&name, checkpoint, Files::none(&name));
        model.limits = self.limits().clone();
        Ok(model)
    }

    /// Opens another checkpoint of the same run as `first`, and takes the same part of it.
    pub(crate) fn open_like(&self, path: &Path, first: &Model) -> Result<Model> {
        let Some(root) = &first.checkpoint().root else { return self.open(path) };
        let refusal = match self.clone().with_root(root).open(path) {
            Ok(model) => return Ok(model),
            Err(error) => error,
        };
        // A file that has nothing but one set of weights cannot be misread.
        match self.open(path) {
            Ok(model) if model.checkpoint().root.is_none() => Ok(model),
            _ => Err(refusal),
        }
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.options.limits
    }

    /// An opener for what goes along with a model that has these limits. The root was that model's.
    pub(crate) fn for_further_inputs(&self, limits: &Limits) -> Self {
        let options = ReadOptions::default().with_limits(limits.clone());
        Self { options, remote: self.remote.clone() }
    }

    fn model(&self, place: Location, mut checkpoint: Checkpoint, is_folder: bool) -> Result<Model> {
        checkpoint.notices.extend(place.notices);
        checkpoint.notices.extend(join::not_gathered(&checkpoint));
        let files = if is_folder {
            Files::new(training::with_model_files(place.folder)?)
        } else {
            Files::beside(place.folder)
        };
        let mut model = Model::new(place.shown, checkpoint, files);
        (model.name, model.limits) = (place.name, self.limits().clone());
        Ok(model)
    }

    /// The checkpoint, and whether it stands for its whole folder; `None` for a folder without weights.
    fn read(&self, location: &Location) -> Result<Option<(Checkpoint, bool)>> {
        let folder = &*location.folder;
        let Some((name, source)) = &location.file else {
            if let Some(adapter) = adapter::read(folder, &self.options)? {
                return Ok(Some((adapter, true)));
            }
            return Ok(training::read(folder, &self.options)?.map(|checkpoint| (checkpoint, true)));
        };
        if let Some(joined) = training::read_named(folder, name, &self.options)? {
            return Ok(Some((joined, true)));
        }
        let (mut checkpoint, is_index) = read_file(source.clone(), folder, name, &self.options)?;
        if !is_index {
            alone::mark(&mut checkpoint, folder, name, &self.options);
        }
        checkpoint.notices.extend(adapter::alone(folder, name)?);
        Ok(Some((checkpoint, is_index)))
    }

    /// Opens a file that is not weights.
    pub(crate) fn open_file(&self, path: &Path) -> Result<Arc<dyn Source>> {
        let location = self.remote.locate(path)?;
        match location.file {
            Some((_, file)) => Ok(file),
            None => Err(not_a_file(&location)),
        }
    }

    /// Opens one of a recipe's further inputs. Its model is apart, because the input will borrow it.
    pub(crate) fn open_input(
        &self,
        path: &Path,
        kind: InputKind,
    ) -> Result<(Input<'static>, Option<Model>)> {
        let location = self.remote.locate(path)?;
        let input = Input::new(&location.name).with_folder(location.folder.clone());
        match (kind, &location.file) {
            (InputKind::Model, _) => match self.read(&location)? {
                Some((checkpoint, is_folder)) => {
                    Ok((input, Some(self.model(location, checkpoint, is_folder)?)))
                }
                None => Ok((input, None)),
            },
            (_, Some((_, file))) => Ok((input.with_file(file.clone()), None)),
            (InputKind::Json, None) => {
                Ok((input.with_file(location.folder.require("config.json")?), None))
            }
            _ => Err(not_a_file(&location)),
        }
    }
}

fn not_a_file(location: &Location) -> Error {
    Error::invalid("it is a folder, where a file is needed").in_file(&location.shown)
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
    let read = |shard| read_checkpoint(shard, options);
    Ok((shards::read_index(&*source, folder, &options.limits, read)?, true))
}

/// Reads one file, whatever lies beside it.
fn read_checkpoint(source: Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    match Format::detect(&source)? {
        Some(format) => format.read(source, None, options),
        None => Err(diagnose::explain(&*source)),
    }
}
