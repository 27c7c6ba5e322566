//! A model's files at one commit.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex};

use serde::Deserialize;
use tensorferry_store::{Error, FileSource, Folder, LocalFolder, Result, Source, json};

use crate::cache::{Cache, is_hash};
use crate::client::Client;
use crate::download::HostedFile;
use crate::remote::RemoteSource;
use crate::settings::Settings;
use crate::spool::Spool;
use crate::{Address, lock, url};

/// A model's files at one commit; see [`Hub::repo`](crate::Hub::repo). Cloning it is cheap.
#[derive(Clone)]
pub struct Repo(Arc<Inner>);

struct Inner {
    name: String,
    commit: String,
    files: Files,
}

enum Files {
    Cached(LocalFolder),
    Online(Online),
}

struct Online {
    client: Arc<Client>,
    spool: Arc<Spool>,
    cache: Option<Cache>,
    /// `org/name`.
    repo: String,
    paths: BTreeSet<String>,
    /// A file that is opened twice is fetched once.
    opened: Mutex<HashMap<String, Arc<dyn Source>>>,
}

/// The Hub's answer to `/api/models/{repo}/revision/{revision}`.
#[derive(Deserialize)]
struct ModelInfo {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Repo {
    /// The hash of the commit that every file comes from.
    pub fn commit(&self) -> &str {
        &self.0.commit
    }

    pub(crate) fn remote(
        address: &Address,
        client: &Arc<Client>,
        spool: &Arc<Spool>,
    ) -> Result<Self> {
        let path =
            format!("api/models/{}/revision/{}", address.repo, url::escape(address.revision()));
        let info =
            json::parse::<ModelInfo>(&client.text(&path)?).ok().filter(|info| is_hash(&info.sha));
        let info = info.ok_or_else(|| {
            Error::malformed("the server's answer does not describe a model")
                .with_help("check `HF_ENDPOINT`, and whether a proxy or a login page is in the way")
        })?;
        let files = Files::Online(Online {
            client: client.clone(),
            spool: spool.clone(),
            cache: Cache::of(address, &client.settings),
            repo: address.repo.clone(),
            paths: info.siblings.into_iter().map(|sibling| sibling.rfilename).collect(),
            opened: Mutex::default(),
        });
        Ok(Self(Arc::new(Inner { name: address.top().to_string(), commit: info.sha, files })))
    }

    pub(crate) fn cached(address: &Address, settings: &Settings) -> Result<Self> {
        let found = Cache::of(address, settings)
            .and_then(|cache| Some((cache.commit(address.revision())?, cache)));
        let (commit, cache) = found.ok_or_else(|| {
            Error::not_found("the model is not in the Hugging Face cache, and offline mode is on")
                .with_help("unset `HF_HUB_OFFLINE`, or download the model first")
        })?;
        let files = Files::Cached(LocalFolder::new(cache.snapshot(&commit)));
        // The name explains why a file that the Hub has may be reported missing.
        Ok(Self(Arc::new(Inner { name: format!("{} (offline)", address.top()), commit, files })))
    }

    fn open_listed(&self, online: &Online, path: &str) -> Result<Arc<dyn Source>> {
        let (commit, cache) = (self.commit(), online.cache.as_ref());
        if let Some(file) =
            cache.map(|cache| cache.snapshot(commit).join(path)).filter(|file| file.is_file())
        {
            return Ok(Arc::new(FileSource::open(file)?));
        }
        let name = format!("{}/{path}", self.name());
        let file = HostedFile::find(&online.client, &online.repo, commit, path)
            .map_err(|error| error.in_file(&name))?;
        Ok(match cache.and_then(|cache| cache.blob(file.etag.as_ref()?, file.size)) {
            Some(blob) => Arc::new(FileSource::open(blob)?),
            None => Arc::new(RemoteSource::new(name, file, online.spool.clone())),
        })
    }
}

impl Folder for Repo {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn list(&self, under: &str) -> Result<Vec<String>> {
        let paths = match &self.0.files {
            Files::Cached(folder) => return folder.list(under),
            Files::Online(online) => &online.paths,
        };
        let mut prefix = under.to_owned();
        if !under.is_empty() {
            <dyn Folder>::check_path(under).map_err(|error| error.in_file(self.name()))?;
            prefix.push('/');
        }
        let names = paths.iter().filter_map(|path| path.strip_prefix(&prefix));
        Ok(names.filter(|name| !name.contains('/')).map(str::to_owned).collect())
    }

    fn sub_folders(&self) -> Result<Vec<String>> {
        let paths = match &self.0.files {
            Files::Cached(folder) => return folder.sub_folders(),
            Files::Online(online) => &online.paths,
        };
        let mut tops: Vec<String> =
            paths.iter().filter_map(|path| Some(path.split_once('/')?.0.to_owned())).collect();
        tops.sort();
        tops.dedup();
        Ok(tops)
    }

    fn open(&self, path: &str) -> Result<Option<Arc<dyn Source>>> {
        <dyn Folder>::check_path(path).map_err(|error| error.in_file(self.name()))?;
        let online = match &self.0.files {
            // A sub-folder is no file, offline as online.
            Files::Cached(folder) if !folder.list(path)?.is_empty() => return Ok(None),
            Files::Cached(folder) => return folder.open(path),
            Files::Online(online) if !online.paths.contains(path) => return Ok(None),
            Files::Online(online) => online,
        };
        if let Some(source) = lock(&online.opened).get(path) {
            return Ok(Some(source.clone()));
        }
        let source = self.open_listed(online, path)?;
        Ok(Some(lock(&online.opened).entry(path.to_owned()).or_insert(source).clone()))
    }
}

impl fmt::Debug for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Repo({:?} at {})", self.name(), self.commit())
    }
}
