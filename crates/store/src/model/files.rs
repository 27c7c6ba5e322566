//! A model's config, tokenizer and other files, with the changes that steps have made to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{Folder, MemorySource, Result, Source};

#[cfg(feature = "json")]
pub(super) const CONFIG: &str = "config.json";

/// A folder in which some files are replaced or hidden. The folder itself is never written to.
#[derive(Clone, Debug)]
pub struct Files {
    name: String,
    folder: Option<Arc<dyn Folder>>,
    /// Whether the folder only happens to hold the model's file.
    is_shared: bool,
    /// By path. `None` hides a file.
    changes: BTreeMap<String, Option<Arc<dyn Source>>>,
    #[cfg(feature = "json")]
    config: std::sync::OnceLock<Option<Arc<serde_json::Value>>>,
}

impl Files {
    /// The files of a model's own `folder`.
    pub fn new(folder: Arc<dyn Folder>) -> Self {
        Self { folder: Some(folder.clone()), ..Self::none(folder.name()) }
    }

    /// The neighbours of a lone file. They can be read, but may be another model's, and so do not
    /// go into an output folder.
    pub fn beside(folder: Arc<dyn Folder>) -> Self {
        Self { is_shared: true, ..Self::new(folder) }
    }

    /// No files; errors call them `name`.
    pub fn none(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            folder: None,
            is_shared: false,
            changes: BTreeMap::new(),
            #[cfg(feature = "json")]
            config: std::sync::OnceLock::new(),
        }
    }

    /// Whether there is neither a folder nor a file that stands in for one of its.
    pub fn is_none(&self) -> bool {
        self.folder.is_none() && self.changes.is_empty()
    }

    /// Whether these are the files of a folder that is the model's own.
    pub fn is_own_folder(&self) -> bool {
        self.folder.is_some() && !self.is_shared
    }

    /// Whether the file at `path`, if there is one, is surely the model's.
    pub fn owns(&self, path: &str) -> bool {
        !self.is_shared || self.changes.contains_key(path)
    }

    /// The files that are surely the model's.
    #[must_use]
    pub fn own(&self) -> Self {
        if self.is_shared {
            Self { changes: self.changes.clone(), ..Self::none(&self.name) }
        } else {
            self.clone()
        }
    }

    /// The paths of the files that were put in, and are not the folder's.
    pub fn replaced(&self) -> impl Iterator<Item = &str> {
        self.changes.iter().filter(|(_, file)| file.is_some()).map(|(path, _)| path.as_str())
    }

    /// Whether only its owner may read the file at `path`, or the one that it has replaced.
    pub fn is_private(&self, path: &str) -> bool {
        let original = self.folder.as_ref().and_then(|folder| folder.open(path).ok()?);
        let files = original.iter().chain(self.changes.get(path).into_iter().flatten());
        files.filter_map(|file| file.as_file()?.metadata().ok()).any(|file| is_private(&file))
    }

    /// Makes `path` read as `file`.
    pub fn replace(&mut self, path: impl Into<String>, file: Arc<dyn Source>) {
        self.change(path.into(), Some(file));
    }

    /// Makes `path` read as `content`.
    pub fn write(&mut self, path: &str, content: impl Into<Vec<u8>>) {
        self.replace(path, Arc::new(MemorySource::new(path, content.into())));
    }

    /// Hides the file at `path`, if there is one.
    pub fn remove(&mut self, path: impl Into<String>) {
        self.change(path.into(), None);
    }

    fn change(&mut self, path: String, file: Option<Arc<dyn Source>>) {
        #[cfg(feature = "json")]
        if path == CONFIG {
            self.config.take();
        }
        self.changes.insert(path, file);
    }

    #[cfg(feature = "json")]
    pub(super) fn config(&self, limits: &crate::Limits) -> Result<Option<&serde_json::Value>> {
        if let Some(known) = self.config.get() {
            return Ok(known.as_deref());
        }
        let parsed = match self.open(CONFIG)? {
            Some(file) => Some(Arc::new(crate::json::read_tree(&*file, limits)?)),
            None => None,
        };
        Ok(self.config.get_or_init(|| parsed).as_deref())
    }
}

#[cfg(unix)]
fn is_private(file: &std::fs::Metadata) -> bool {
    const OTHERS_READ: u32 = 0o044;
    std::os::unix::fs::MetadataExt::mode(file) & OTHERS_READ == 0
}

#[cfg(not(unix))]
fn is_private(_: &std::fs::Metadata) -> bool {
    false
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

    fn links_outside(&self, path: &str) -> bool {
        !self.changes.contains_key(path)
            && self.folder.as_ref().is_some_and(|it| it.links_outside(path))
    }

    fn open(&self, path: &str) -> Result<Option<Arc<dyn Source>>> {
        match (self.changes.get(path), &self.folder) {
            (Some(changed), _) => Ok(changed.clone()),
            (None, Some(folder)) => folder.open(path),
            (None, None) => Ok(None),
        }
    }
}
