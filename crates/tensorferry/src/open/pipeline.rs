//! Models that lie in the sub-folders of another: the components of a diffusers pipeline, and the
//! further layers of a sentence-transformers model.

use std::sync::Arc;

use tensorferry_store::text::count;
use tensorferry_store::{Folder, SubFolder};

use super::location::Location;
use super::{Opener, diagnose};
use crate::{Checkpoint, Model, Result, TensorMap};

/// The file in which diffusers lists a pipeline's components.
pub(crate) const INDEX: &str = "model_index.json";

/// Whether the location is a pipeline's index.
pub(super) fn is_named(location: &Location) -> bool {
    location.file.as_ref().is_some_and(|(name, _)| name == INDEX)
}

/// Whether the location is a folder with a pipeline's index.
pub(super) fn is_in(location: &Location) -> Result<bool> {
    Ok(location.file.is_none() && location.folder.open(INDEX)?.is_some())
}

/// Opens every component that has weights.
pub(super) fn open(opener: &Opener, location: Location) -> Result<Model> {
    let opener = opener.for_further_inputs(opener.limits());
    let nothing = |format, variant: &str| Checkpoint::new(format, variant, TensorMap::new());
    let folder = opener.model(location.clone(), nothing("memory", ""), true)?;
    let mut components = Vec::new();
    for name in component_folders(&folder)? {
        components.extend(opener.open_sub_folder(&folder, &name)?);
    }
    let Some(first) = components.first() else {
        return Err(diagnose::no_weights(&folder.files).in_file(folder.path()));
    };
    let variant = format!("a pipeline of {}", count(components.len(), "model"));
    let mut pipeline =
        opener.model(location, nothing(first.checkpoint().format, &variant), true)?;
    for component in &components {
        pipeline.adopt(component)?;
    }
    pipeline.components = components;
    Ok(pipeline)
}

/// The sub-folders that a pipeline's index names, with weights or without.
pub(crate) fn component_folders(pipeline: &Model) -> Result<Vec<String>> {
    let index = pipeline.json(INDEX)?.unwrap_or_default();
    let mut folders = pipeline.files.sub_folders()?;
    folders.retain(|name| index[name].is_array());
    Ok(folders)
}

impl Opener {
    /// The model in the sub-folder `name` of another, if that has weights.
    pub(crate) fn open_sub_folder(&self, outer: &Model, name: &str) -> Result<Option<Model>> {
        let folder = SubFolder::new(Arc::new(outer.files.clone()), name);
        let location = Location {
            shown: folder.name().to_owned(),
            folder: Arc::new(folder),
            name: name.to_owned(),
            file: None,
            notices: Vec::new(),
        };
        match self.read(&location)? {
            Some((checkpoint, _)) => self.model(location, checkpoint, true).map(Some),
            None => Ok(None),
        }
    }
}
