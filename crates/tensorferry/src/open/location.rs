//! From what the user typed to a folder, and perhaps a file in it.

mod cache;
#[cfg(feature = "hub")]
mod hub;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tensorferry_store::{FileSource, Folder, LocalFolder, Source};

use super::Opener;
use super::folder::is_weights;
use crate::{Error, ErrorKind, Notice, Result};

#[derive(Clone)]
pub(super) struct Location {
    /// As it was given.
    pub(super) shown: String,
    /// The model's name: the folder's, or the file's without its extension.
    pub(super) name: String,
    pub(super) folder: Arc<dyn Folder>,
    pub(super) file: Option<(String, Arc<dyn Source>)>,
    /// What the user should know of the place, such as that it has only part of the model.
    pub(super) notices: Vec<Notice>,
}

/// The way to the Hub, which is set up when first needed.
#[derive(Clone, Debug, Default)]
pub(super) struct Remote {
    #[cfg(feature = "hub")]
    hub: hub::Lazy,
}

/// How the Hub is read. Without the feature `hub` these have no effect.
#[cfg_attr(not(feature = "hub"), expect(unused_mut, unused_variables, reason = "there is no Hub"))]
impl Opener {
    /// Makes reads from the Hub stop waiting once `flag` is set.
    #[must_use]
    pub fn cancel_on(mut self, flag: Arc<AtomicBool>) -> Self {
        #[cfg(feature = "hub")]
        self.remote.hub.change(|settings| settings.cancel = flag);
        self
    }

    /// Whether to keep all that is downloaded for as long as its model is open, so that
    /// [`diff`](crate::diff) and [`infer`](crate::infer), which read tensors more than once,
    /// download nothing twice. The temporary folder then needs room for all that is read.
    #[must_use]
    pub fn keep_downloads(mut self, keep: bool) -> Self {
        #[cfg(feature = "hub")]
        self.remote.hub.change(|settings| settings.keeps_downloads = keep);
        self
    }

    /// Calls `listener`, from any thread, with what cannot wait for a report: that an outage or a
    /// rate limit of the Hub is being waited out.
    #[must_use]
    pub fn on_notice(mut self, listener: impl Fn(&Notice) + Send + Sync + 'static) -> Self {
        #[cfg(feature = "hub")]
        self.remote.hub.change(|settings| settings.listener = Some(Arc::new(listener)));
        self
    }
}

impl Remote {
    pub(super) fn locate(&self, path: &Path) -> Result<Location> {
        let shown = path.display().to_string();
        if is_address(&shown) {
            return self.locate_on_hub(shown);
        }
        if path.is_dir() {
            let snapshot = cache::snapshot(path)?;
            let path = snapshot.as_deref().unwrap_or(path);
            let shown = path.display().to_string();
            let (name, folder) = (folder_name(path), Arc::new(LocalFolder::new(path)));
            return Ok(Location { shown, name, folder, file: None, notices: Vec::new() });
        }
        let source = Arc::new(FileSource::open(path).map_err(|error| or_on_hub(error, &shown))?);
        let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let name = match model_name(&file) {
            Some(name) => name.to_owned(),
            None => folder_name(&Path::new(".").join(path).with_file_name("")),
        };
        let folder = Arc::new(LocalFolder::containing(path));
        Ok(Location { shown, name, folder, file: Some((file, source)), notices: Vec::new() })
    }

    #[cfg(not(feature = "hub"))]
    fn locate_on_hub(&self, address: String) -> Result<Location> {
        Err(Error::unsupported("this build cannot read from the Hub")
            .in_file(address)
            .with_help("turn on the feature `hub`"))
    }

    #[cfg(feature = "hub")]
    fn locate_on_hub(&self, shown: String) -> Result<Location> {
        self.hub.locate(shown)
    }
}

/// Whether `text` is meant for the Hub. A page's address may be copied without `https://`.
fn is_address(text: &str) -> bool {
    let lower = text.to_ascii_lowercase();
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| lower.starts_with(prefix));
    starts(&["hf://", "https://", "http://"])
        || starts(&["huggingface.co/", "hf.co/"]) && !Path::new(text).exists()
}

/// Adds the address to the error for a missing path that reads like a model's name on the Hub.
fn or_on_hub(error: Error, typed: &str) -> Error {
    // A library for paths makes `hf:/` of `hf://`.
    let marked = typed.strip_prefix("hf:").map(|rest| rest.trim_start_matches('/'));
    let name = marked.unwrap_or(typed).trim_end_matches('/');
    if error.kind() != ErrorKind::NotFound || !is_like_a_repository(name) {
        return error;
    }
    error.with_help(format!("if it is on the Hugging Face Hub, write `hf://{name}`"))
}

/// Whether `text` is `org/name`, perhaps with a revision, or with a path that is in no local folder.
fn is_like_a_repository(text: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|it: char| it.is_ascii_alphanumeric())
            && word.chars().all(|it| it.is_ascii_alphanumeric() || "-_.@".contains(it))
    };
    let parts: Vec<&str> = text.split('/').collect();
    let [owner, name, path @ ..] = &parts[..] else { return false };
    let is_local = is_weights(name) || (!path.is_empty() && Path::new(owner).exists());
    is_word(owner) && is_word(name) && !is_local
}

/// The name that a file gives its model; an index gives none.
fn model_name(file: &str) -> Option<&str> {
    if file.ends_with(".index.json") {
        return None;
    }
    match file.rsplit_once('.') {
        Some((stem, _)) => Some(stem),
        None => Some(file),
    }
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
