//! Locations on the Hub.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use tensorferry_hub::{Hub, Repo};
use tensorferry_store::shards::whole_name;
use tensorferry_store::{Files, Folder, SubFolder};

use super::{Location, model_name};
use crate::open::folder::{ADAPTER_STEM, is_finished};
use crate::{Error, Notice, Result};

type Listener = dyn Fn(&Notice) + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Settings {
    pub(super) cancel: Arc<AtomicBool>,
    pub(super) keeps_downloads: bool,
    pub(super) listener: Option<Arc<Listener>>,
}

/// A Hub that its clones share, so that they see the same commits.
#[derive(Clone, Default)]
pub(super) struct Lazy {
    settings: Settings,
    hub: Arc<OnceLock<Hub>>,
}

impl Lazy {
    pub(super) fn change(&mut self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.settings);
        self.hub = Arc::default();
    }

    fn connect(&self) -> Hub {
        let Settings { cancel, keeps_downloads, listener } = self.settings.clone();
        let hub = Hub::from_env().cancel_on(cancel).keep_downloads(keeps_downloads);
        match listener {
            Some(listener) => hub.on_notice(move |notice| listener(notice)),
            None => hub,
        }
    }

    pub(super) fn locate(&self, shown: String) -> Result<Location> {
        let hub = self.hub.get_or_init(|| self.connect());
        let address = hub.address(&shown)?;
        let repo = hub.repo(&address)?;
        let path = address.path().unwrap_or("");
        if path.is_empty() || !repo.list(path)?.is_empty() {
            let (name, notices) = (address.name().to_owned(), repo.incompleteness(path));
            let (folder, notices) =
                (sub_folder(without_absent_formats(repo)?, path), Vec::from_iter(notices));
            return Ok(Location { shown, name, folder, file: None, notices });
        }
        let Some(source) = repo.open(path)? else {
            let error = Error::not_found("the repository has no such file or folder");
            return Err(error.in_file(&shown));
        };
        let (prefix, file) = path.rsplit_once('/').unwrap_or(("", path));
        Ok(Location {
            shown,
            name: model_name(file).unwrap_or(address.name()).to_owned(),
            folder: sub_folder(Arc::new(repo), prefix),
            file: Some((file.to_owned(), source)),
            notices: Vec::new(),
        })
    }
}

impl fmt::Debug for Lazy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.hub.fmt(f)
    }
}

/// A repository often has its weights in several formats, and a cache only one. Offline, the others
/// are hidden, so that the best of those that are there is read.
fn without_absent_formats(repo: Repo) -> Result<Arc<dyn Folder>> {
    let missing: BTreeSet<&str> = repo.missing().collect();
    let mut files = Files::new(Arc::new(repo.clone()));
    for &path in &missing {
        let (under, name) = path.rsplit_once('/').unwrap_or(("", path));
        let stands_in = |other: &String| {
            let is_cached = !missing.contains(format!("{under}/{other}").trim_start_matches('/'));
            // An adapter does not stand in for the model beside it, nor a shard for another.
            let is_other_format = whole_name(other) != whole_name(name)
                && other.starts_with(ADAPTER_STEM) == name.starts_with(ADAPTER_STEM);
            is_cached && is_other_format && is_finished(other) && !other.ends_with(".json")
        };
        if is_finished(name) && repo.list(under)?.iter().any(stands_in) {
            files.remove(path);
        }
    }
    Ok(Arc::new(files))
}

fn sub_folder(top: Arc<dyn Folder>, prefix: &str) -> Arc<dyn Folder> {
    if prefix.is_empty() {
        return top;
    }
    Arc::new(SubFolder::new(top, prefix))
}
