//! A model's files at one commit.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tensorferry_store::text::{count, list};
use tensorferry_store::{Error, FileSource, Folder, LocalFolder, Notice, Result, Source, Workers};

use crate::cache::Cache;
use crate::fetch::{CONNECTIONS, Fetcher, RemoteSource};
use crate::http::HostedFile;
use crate::listing::Listing;
use crate::settings::Settings;
use crate::{Address, lock};

const GO_ONLINE: &str = "unset `HF_HUB_OFFLINE`, or download the model first";

/// A model's files at one commit; see [`Hub::repo`](crate::Hub::repo). Cloning it is cheap.
#[derive(Clone)]
pub struct Repo(Arc<Inner>);

struct Inner {
    name: String,
    commit: String,
    files: Files,
}

enum Files {
    Offline(Offline),
    Online(Online),
}

struct Offline {
    snapshot: PathBuf,
    folder: LocalFolder,
    /// The files that the model has and the cache lacks, if the cache knows.
    missing: Option<BTreeSet<String>>,
}

struct Online {
    fetcher: Arc<Fetcher>,
    cache: Option<Cache>,
    /// `org/name`.
    repo: String,
    paths: BTreeSet<String>,
    /// A file that is opened twice is fetched once.
    opened: Mutex<HashMap<String, Opened>>,
}

#[derive(Clone)]
enum Opened {
    Cached(Arc<FileSource>),
    Remote(Arc<RemoteSource>),
}

impl Repo {
    /// The hash of the commit that every file comes from.
    pub fn commit(&self) -> &str {
        &self.0.commit
    }

    /// A warning if, offline, the cache may have only some of the files in the sub-folder `under`
    /// (`""` for the top). Those that it knows of are listed as they are online, and opening one is
    /// an error, so that no result lacks a file in silence.
    pub fn incompleteness(&self, under: &str) -> Option<Notice> {
        let Files::Offline(offline) = &self.0.files else { return None };
        let Some(missing) = &offline.missing else {
            let message = format!(
                "offline, {} is read, and the cache does not record whether the model has more \
                 files; `hf download` fetches them all",
                offline.snapshot.join(under).display()
            );
            return Some(Notice::warning(message).with_code("hub-cache-unlisted"));
        };
        let missing = below(missing.iter().map(String::as_str), under);
        let missing: Vec<&str> = missing.filter(|it| !it.starts_with('.')).collect();
        if missing.is_empty() {
            return None;
        }
        let message = format!(
            "offline, and the cache lacks {} of the repository: {}",
            count(missing.len(), "file"),
            list(missing)
        );
        Some(Notice::warning(message).with_code("hub-cache-incomplete"))
    }

    /// The paths of the files that, offline, the cache is known to lack.
    pub fn missing(&self) -> impl Iterator<Item = &str> {
        let is_offline = matches!(self.0.files, Files::Offline(_));
        is_offline.then(|| self.listed()).into_iter().flatten()
    }

    pub(crate) fn remote(address: &Address, fetcher: &Arc<Fetcher>) -> Result<Self> {
        let (client, own_address) = (fetcher.client.clone(), address.clone());
        let fetch = move || Listing::fetch(&client, &own_address);
        let Listing { commit, paths } = fetcher.client.retrier.cancellable(fetch)?;
        let files = Files::Online(Online {
            fetcher: fetcher.clone(),
            cache: Cache::of(address, &fetcher.client.settings),
            repo: address.repo.clone(),
            paths,
            opened: Mutex::default(),
        });
        Ok(Self(Arc::new(Inner { name: address.top().to_string(), commit, files })))
    }

    pub(crate) fn cached(address: &Address, settings: &Settings) -> Result<Self> {
        let absent = || {
            Error::not_found("the model is not in the Hugging Face cache, and offline mode is on")
                .with_help(GO_ONLINE)
        };
        let cache = Cache::of(address, settings).ok_or_else(absent)?;
        let commit = cache.commit(address.revision()).ok_or_else(absent)?;
        let snapshot = cache.snapshot(&commit);
        let mut missing = cache.all_paths(&commit);
        if let Some(paths) = &mut missing {
            paths.retain(|path| !snapshot.join(path).is_file());
        }
        let folder = LocalFolder::new(&snapshot);
        let files = Files::Offline(Offline { snapshot, folder, missing });
        // The name explains why a file that the Hub has may be reported missing.
        Ok(Self(Arc::new(Inner { name: format!("{} (offline)", address.top()), commit, files })))
    }

    /// The paths that only the repository's list tells of: all of them, or offline, the missing.
    fn listed(&self) -> impl Iterator<Item = &str> {
        let paths = match &self.0.files {
            Files::Offline(offline) => offline.missing.as_ref(),
            Files::Online(online) => Some(&online.paths),
        };
        paths.into_iter().flatten().map(String::as_str)
    }

    fn open_offline(&self, offline: &Offline, path: &str) -> Result<Option<Arc<dyn Source>>> {
        // To say that there is no such file would give another result than online, in silence.
        if offline.missing.as_ref().is_some_and(|missing| missing.contains(path)) {
            let message = format!("the model has `{path}`, but the cache lacks it");
            let snapshot = offline.snapshot.display();
            let help = format!("{GO_ONLINE}; or give {snapshot} to take only what is there");
            return Err(Error::not_found(message).in_file(self.name()).with_help(help));
        }
        // A sub-folder is no file, offline as online.
        if offline.snapshot.join(path).is_dir() {
            return Ok(None);
        }
        offline.folder.open(path)
    }

    fn open_online(&self, online: &Online, path: &str) -> Result<Option<Opened>> {
        if !online.paths.contains(path) {
            return Ok(None);
        }
        if let Some(opened) = lock(&online.opened).get(path) {
            return Ok(Some(opened.clone()));
        }
        let opened = self.find(online, path)?;
        Ok(Some(lock(&online.opened).entry(path.to_owned()).or_insert(opened).clone()))
    }

    /// Looks for a listed file in the cache, and then on the server.
    fn find(&self, online: &Online, path: &str) -> Result<Opened> {
        if let Some(cache) = &online.cache
            && let file = cache.snapshot(self.commit()).join(path)
            && file.is_file()
        {
            return Ok(Opened::Cached(Arc::new(FileSource::open(file)?)));
        }
        let (client, name) = (&online.fetcher.client, format!("{}/{path}", self.name()));
        let file = HostedFile::find(client, name.clone(), &online.repo, self.commit(), path)
            .map_err(|error| error.in_file(name))?;
        if let (Some(cache), Some(etag)) = (&online.cache, &file.etag)
            && let Some(blob) = cache.blob(etag, file.size)
        {
            return Ok(Opened::Cached(Arc::new(FileSource::open(blob)?)));
        }
        Ok(Opened::Remote(Arc::new(RemoteSource::new(file, online.fetcher.clone()))))
    }
}

/// The paths anywhere below the folder `under`, relative to it.
fn below<'a>(paths: impl Iterator<Item = &'a str>, under: &str) -> impl Iterator<Item = &'a str> {
    let prefix = if under.is_empty() { String::new() } else { format!("{under}/") };
    paths.filter_map(move |path| path.strip_prefix(&prefix))
}

impl Folder for Repo {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn list(&self, under: &str) -> Result<Vec<String>> {
        if !under.is_empty() {
            <dyn Folder>::check_path(under).map_err(|error| error.in_file(self.name()))?;
        }
        let listed = below(self.listed(), under).filter(|name| !name.contains('/'));
        let mut names: BTreeSet<String> = listed.map(str::to_owned).collect();
        if let Files::Offline(offline) = &self.0.files {
            names.extend(offline.folder.list(under)?);
        }
        Ok(names.into_iter().collect())
    }

    fn sub_folders(&self) -> Result<Vec<String>> {
        let tops = self.listed().filter_map(|path| Some(path.split_once('/')?.0));
        let mut names: BTreeSet<String> = tops.map(str::to_owned).collect();
        if let Files::Offline(offline) = &self.0.files {
            names.extend(offline.folder.sub_folders()?);
        }
        Ok(names.into_iter().collect())
    }

    fn open(&self, path: &str) -> Result<Option<Arc<dyn Source>>> {
        <dyn Folder>::check_path(path).map_err(|error| error.in_file(self.name()))?;
        let online = match &self.0.files {
            Files::Offline(offline) => return self.open_offline(offline, path),
            Files::Online(online) => online,
        };
        Ok(match self.open_online(online, path)? {
            Some(Opened::Cached(source)) => Some(source),
            Some(Opened::Remote(source)) => Some(source),
            None => None,
        })
    }

    fn will_open(&self, paths: &[&str]) {
        let Files::Online(online) = &self.0.files else { return };
        // A failure ends this early, and shows again when the file is opened.
        let _ = Workers::new().threads(CONNECTIONS).map(paths, |path| {
            <dyn Folder>::check_path(path)?;
            match self.open_online(online, path)? {
                Some(Opened::Remote(source)) => source.fetch_header(),
                _ => Ok(()),
            }
        });
    }
}

impl fmt::Debug for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Repo({:?} at {})", self.name(), self.commit())
    }
}
