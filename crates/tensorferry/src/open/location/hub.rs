//! Locations on the Hub.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use tensorferry_hub::{Hub, Repo};
use tensorferry_store::{Folder, SubFolder};

use super::{Location, model_name};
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
            let (folder, notices) = (sub_folder(repo, path), Vec::from_iter(notices));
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
            folder: sub_folder(repo, prefix),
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

fn sub_folder(top: Repo, prefix: &str) -> Arc<dyn Folder> {
    if prefix.is_empty() {
        return Arc::new(top);
    }
    Arc::new(SubFolder::new(Arc::new(top), prefix))
}
