//! A model's config, tokenizer and other files, with the changes that steps have made to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use tensorferry_store::{Folder, Result, Source};

/// A folder in which some files are replaced or hidden. The folder itself is never written to.
#[derive(Clone, Debug)]
pub struct Files {
    name: String,
    folder: Option<Arc<dyn Folder>>,
    /// By path. `None` hides a file.
    changes: BTreeMap<String, Option<Arc<dyn Source>>>,
}

impl Files {
    /// The files of `folder`.
    pub fn new(folder: Arc<dyn Folder>) -> Self {
        Self { name: folder.name().to_owned(), folder: Some(folder), changes: BTreeMap::new() }
    }

    /// No files; errors call them `name`.
    pub fn none(name: impl Into<String>) -> Self {
        Self { name: name.into(), folder: None, changes: BTreeMap::new() }
    }

    /// Whether there is neither a folder nor a file that stands in for one of its.
    pub fn is_none(&self) -> bool {
        self.folder.is_none() && self.changes.is_empty()
    }

    /// Makes `path` read as `file`.
    pub fn replace(&mut self, path: impl Into<String>, file: Arc<dyn Source>) {
        self.changes.insert(path.into(), Some(file));
    }

    /// Hides the file at `path`, if there is one.
    pub fn remove(&mut self, path: impl Into<String>) {
        self.changes.insert(path.into(), None);
    }
}

impl Folder for Files {
    fn name(&self) -> &str {
        &self.name
    }

    fn list(&self, under: &str) -> Result<Vec<String>> {
        let mut names = match &self.folder {
            Some(folder) => folder.list(under)?,
            None => Vec::new(),
        };
        for (path, file) in &self.changes {
            let (parent, name) = path.rsplit_once('/').unwrap_or(("", path));
            if parent == under {
                names.retain(|other| other != name);
                if file.is_some() {
                    names.push(name.to_owned());
                }
            }
        }
        names.sort();
        Ok(names)
    }

    fn sub_folders(&self) -> Result<Vec<String>> {
        match &self.folder {
            Some(folder) => folder.sub_folders(),
            None => Ok(Vec::new()),
        }
    }

    fn will_open(&self, paths: &[&str]) {
        if let Some(folder) = &self.folder {
            folder.will_open(paths);
        }
    }

    fn open(&self, path: &str) -> Result<Option<Arc<dyn Source>>> {
        match (self.changes.get(path), &self.folder) {
            (Some(changed), _) => Ok(changed.clone()),
            (None, Some(folder)) => folder.open(path),
            (None, None) => Ok(None),
        }
    }
}
