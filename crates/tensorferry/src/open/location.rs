//! From what the user typed to a folder, and perhaps a file in it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tensorferry_store::{FileSource, Folder, LocalFolder, Source};

use crate::Result;

pub(super) struct Location {
    /// As it was given.
    pub(super) shown: String,
    /// The model's name: the folder's, or the file's without its extension.
    pub(super) name: String,
    pub(super) folder: Arc<dyn Folder>,
    pub(super) file: Option<(String, Arc<dyn Source>)>,
}

/// The way to the Hub, which is set up when first needed.
#[derive(Clone, Debug, Default)]
pub(super) struct Remote {
    #[cfg_attr(not(feature = "hub"), expect(dead_code, reason = "only the Hub is waited for"))]
    cancel: Arc<AtomicBool>,
    #[cfg(feature = "hub")]
    hub: Arc<std::sync::OnceLock<tensorferry_hub::Hub>>,
}

impl Remote {
    pub(super) fn cancelled_by(cancel: Arc<AtomicBool>) -> Self {
        Self {
            cancel,
            #[cfg(feature = "hub")]
            hub: Arc::default(),
        }
    }

    pub(super) fn locate(&self, path: &Path) -> Result<Location> {
        let shown = path.display().to_string();
        if shown.starts_with("hf://") {
            return self.locate_on_hub(shown);
        }
        if path.is_dir() {
            return Ok(Location {
                shown,
                name: folder_name(path),
                folder: Arc::new(LocalFolder::new(path)),
                file: None,
            });
        }
        let source = Arc::new(FileSource::open(path)?);
        let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let name = model_name(&file)
            .unwrap_or_else(|| folder_name(&Path::new(".").join(path).with_file_name("")));
        Ok(Location {
            shown,
            name,
            folder: Arc::new(LocalFolder::containing(path)),
            file: Some((file, source)),
        })
    }

    #[cfg(not(feature = "hub"))]
    fn locate_on_hub(&self, address: String) -> Result<Location> {
        Err(crate::Error::unsupported("this build cannot read from the Hub")
            .in_file(address)
            .with_help("turn on the feature `hub`"))
    }

    #[cfg(feature = "hub")]
    fn locate_on_hub(&self, shown: String) -> Result<Location> {
        let address: tensorferry_hub::Address = shown.parse()?;
        let hub = self
            .hub
            .get_or_init(|| tensorferry_hub::Hub::from_env().cancel_on(self.cancel.clone()));
        let repo: Arc<dyn Folder> = Arc::new(hub.repo(&address)?);
        let name = shown
            .split('/')
            .nth(3)
            .and_then(|name| name.split('@').next())
            .unwrap_or("model")
            .to_owned();
        let under = |prefix: &str| match prefix {
            "" => repo.clone(),
            _ => Arc::new(SubFolder {
                name: format!("{}/{prefix}", repo.name()),
                top: repo.clone(),
                prefix: prefix.to_owned(),
            }),
        };
        let path = address.path().unwrap_or("");
        if path.is_empty() || !repo.list(path)?.is_empty() {
            return Ok(Location { shown, name, folder: under(path), file: None });
        }
        let (prefix, file) = path.rsplit_once('/').unwrap_or(("", path));
        let missing =
            || crate::Error::not_found("the repository has no such file or folder").in_file(&shown);
        let source = repo.open(path)?.ok_or_else(missing)?;
        Ok(Location {
            shown,
            name: model_name(file).unwrap_or(name),
            folder: under(prefix),
            file: Some((file.to_owned(), source)),
        })
    }
}

/// The name that a file gives its model; an index gives none.
fn model_name(file: &str) -> Option<String> {
    (!file.ends_with(".index.json"))
        .then(|| file.rsplit_once('.').map_or(file, |(stem, _)| stem).to_owned())
}

fn folder_name(path: &Path) -> String {
    let absolute =
        if path.file_name().is_some() { std::path::absolute(path) } else { path.canonicalize() }
            .unwrap_or_default();
    let names: Vec<_> = absolute.iter().rev().take(3).map(|name| name.to_string_lossy()).collect();
    match &names[..] {
        // A Hugging Face cache keeps a model in `models--org--name/snapshots/commit`.
        [_, snapshots, repo] if snapshots == "snapshots" && repo.starts_with("models--") => {
            repo.rsplit("--").next()
        }
        _ => names.first().map(|name| &**name),
    }
    .unwrap_or("model")
    .to_owned()
}

#[cfg(feature = "hub")]
struct SubFolder {
    name: String,
    top: Arc<dyn Folder>,
    prefix: String,
}

#[cfg(feature = "hub")]
impl Folder for SubFolder {
    fn name(&self) -> &str {
        &self.name
    }

    fn list(&self, under: &str) -> Result<Vec<String>> {
        self.top.list(format!("{}/{under}", self.prefix).trim_end_matches('/'))
    }

    fn open(&self, path: &str) -> Result<Option<Arc<dyn Source>>> {
        self.top.open(&format!("{}/{path}", self.prefix))
    }
}
