//! Models that lie in the sub-folders of another: the components of a diffusers pipeline, and the
//! further layers of a sentence-transformers model.

use std::sync::Arc;

use tensorferry_store::text::count;
use tensorferry_store::{Folder, Source};

use super::location::Location;
use super::{Model, Opener, diagnose};
use crate::{Checkpoint, Notice, Result, TensorMap};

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
    let nothing = Checkpoint::new("memory", "", TensorMap::new());
    let mut pipeline = opener.model(location, nothing, true)?;
    for name in pipeline.component_folders()? {
        if let Some(component) = pipeline.open_sub_folder(&name)? {
            pipeline.adopt(&component)?;
            pipeline.components.push(component);
        }
    }
    let Some(first) = pipeline.components.first() else {
        return Err(diagnose::no_weights(pipeline.contents.files()).in_file(pipeline.path()));
    };
    let checkpoint = &mut pipeline.contents.checkpoint;
    checkpoint.format = first.checkpoint().format;
    checkpoint.variant = format!("a pipeline of {}", count(pipeline.components.len(), "model"));
    Ok(pipeline)
}

impl Model {
    /// The sub-folders that a pipeline's index names, with weights or without.
    pub(crate) fn component_folders(&self) -> Result<Vec<String>> {
        let index = self.contents.json(INDEX)?.unwrap_or_default();
        let mut folders = self.contents.files().sub_folders()?;
        folders.retain(|name| index[name].is_array());
        Ok(folders)
    }

    /// The model in the sub-folder `name`, if that has weights.
    pub(crate) fn open_sub_folder(&self, name: &str) -> Result<Option<Self>> {
        let shown = format!("{}/{name}", self.contents.files().name().trim_end_matches('/'));
        let parent = Arc::new(self.contents.files().clone());
        let location = Location {
            folder: Arc::new(SubFolder { parent, path: name.to_owned(), shown: shown.clone() }),
            shown,
            name: name.to_owned(),
            file: None,
            notices: Vec::new(),
        };
        match self.opener.read(&location)? {
            Some((checkpoint, _)) => self.opener.model(location, checkpoint, true).map(Some),
            None => Ok(None),
        }
    }

    /// Adds the tensors of the model in a sub-folder, as `folder/name`.
    pub(crate) fn adopt(&mut self, inner: &Self) -> Result<()> {
        let checkpoint = &mut self.contents.checkpoint;
        for (name, tensor) in inner.contents.tensors() {
            checkpoint.tensors.insert(format!("{}/{name}", inner.name), tensor.clone())?;
        }
        checkpoint.checksums.extend_from_slice(&inner.checkpoint().checksums);
        checkpoint.callables.extend_from_slice(&inner.checkpoint().callables);
        checkpoint.notices.extend(within(&inner.name, &inner.checkpoint().notices));
        Ok(())
    }
}

/// `notices`, saying that they are about what is called `name`.
pub(crate) fn within(name: &str, notices: &[Notice]) -> Vec<Notice> {
    let mut notices = notices.to_vec();
    for notice in &mut notices {
        notice.message = format!("in `{name}`: {}", notice.message);
    }
    notices
}

#[derive(Debug)]
struct SubFolder {
    parent: Arc<dyn Folder>,
    path: String,
    shown: String,
}

impl SubFolder {
    fn in_parent(&self, path: &str) -> String {
        format!("{}/{path}", self.path).trim_end_matches('/').to_owned()
    }
}

impl Folder for SubFolder {
    fn name(&self) -> &str {
        &self.shown
    }

    fn list(&self, under: &str) -> Result<Vec<String>> {
        self.parent.list(&self.in_parent(under))
    }

    fn will_open(&self, paths: &[&str]) {
        let paths: Vec<String> = paths.iter().map(|path| self.in_parent(path)).collect();
        self.parent.will_open(&paths.iter().map(String::as_str).collect::<Vec<_>>());
    }

    fn open(&self, path: &str) -> Result<Option<Arc<dyn Source>>> {
        self.parent.open(&self.in_parent(path))
    }
}
