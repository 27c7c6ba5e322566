//! The entry point.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tensorferry_store::{Notice, Result};

use crate::fetch::Fetcher;
use crate::settings::Settings;
use crate::{Address, Repo, lock};

/// A connection to the Hugging Face Hub, or to a mirror of it.
///
/// Proxies come from `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`, and may be HTTP or
/// SOCKS. Certificates are the system's, or those of `SSL_CERT_FILE` and `SSL_CERT_DIR`.
#[derive(Default)]
pub struct Hub {
    settings: Settings,
    fetcher: OnceLock<Arc<Fetcher>>,
    /// By name and revision.
    repos: Mutex<HashMap<(String, String), Repo>>,
}

impl Hub {
    /// The public Hub, with no token and no cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// The Hub as `huggingface_hub` would see it: by `HF_ENDPOINT`, `HF_TOKEN` or the token that
    /// logging in saved, `HF_HOME`, `HF_HUB_CACHE`, `HF_HUB_OFFLINE`, `HF_HUB_DOWNLOAD_TIMEOUT` and
    /// their relatives.
    pub fn from_env() -> Self {
        let home = std::env::home_dir();
        let settings = Settings::from_variables(|name| std::env::var_os(name), home.as_deref());
        Self { settings, ..Self::default() }
    }

    /// Uses the Hub at this URL.
    #[must_use]
    pub fn with_endpoint(self, url: impl Into<String>) -> Self {
        self.with(|settings| settings.endpoint = url.into())
    }

    /// Sends this access token to the endpoint.
    #[must_use]
    pub fn with_token(self, token: impl Into<String>) -> Self {
        self.with(|settings| settings.token = Some(token.into()))
    }

    /// Looks for files in this Hugging Face cache: the folder that holds `models--org--name`.
    #[must_use]
    pub fn with_cache(self, folder: impl Into<PathBuf>) -> Self {
        self.with(|settings| settings.cache = Some(folder.into()))
    }

    /// Whether to make no request. A model then consists of whichever of its files are in the
    /// cache; see [`Repo::incompleteness`].
    #[must_use]
    pub fn with_offline(self, offline: bool) -> Self {
        self.with(|settings| settings.offline = offline)
    }

    /// Waits this long before the first retry, and twice as long before each next, up to sixteen
    /// times as long. With the usual half a second, an outage of ten minutes is waited out.
    #[must_use]
    pub fn with_backoff(self, first_wait: Duration) -> Self {
        self.with(|settings| settings.backoff = first_wait)
    }

    /// Whether to keep every downloaded byte for as long as its file is open, so that reading in
    /// any order, and many times, downloads nothing twice. The temporary folder then needs room for
    /// all that is read.
    #[must_use]
    pub fn keep_downloads(self, keep: bool) -> Self {
        self.with(|settings| settings.keeps_downloads = keep)
    }

    /// Calls `listener`, from any thread, when an outage or a rate limit starts to be waited out,
    /// and when an outage ends.
    #[must_use]
    pub fn on_notice(self, listener: impl Fn(&Notice) + Send + Sync + 'static) -> Self {
        self.with(|settings| settings.listener = Some(Arc::new(listener)))
    }

    /// Makes reads and waits fail as cancelled soon after `flag` is set.
    #[must_use]
    pub fn cancel_on(self, flag: Arc<AtomicBool>) -> Self {
        self.with(|settings| settings.cancel = flag)
    }

    /// Starts afresh, since what was learnt under other settings may not hold.
    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        Self { settings: self.settings, ..Self::default() }
    }

    /// Parses an [`Address`], which may also be the URL of a page at this Hub's endpoint.
    pub fn address(&self, text: &str) -> Result<Address> {
        Address::parse(text, Some(&self.settings.endpoint))
    }

    /// The top of the model that `address` names, whatever its [`path`](Address::path).
    ///
    /// The revision is looked up once, and stands for that commit as long as this `Hub` lives.
    pub fn repo(&self, address: &Address) -> Result<Repo> {
        let key = (address.repo.clone(), address.revision().to_owned());
        let mut repos = lock(&self.repos);
        if let Some(repo) = repos.get(&key) {
            return Ok(repo.clone());
        }
        let repo = if self.settings.offline {
            Repo::cached(address, &self.settings)
        } else {
            Repo::remote(address, self.fetcher.get_or_init(|| Fetcher::new(self.settings.clone())))
        };
        let repo = repo.map_err(|error| error.in_file(address.top()))?;
        Ok(repos.entry(key).or_insert(repo).clone())
    }

    /// The bytes downloaded so far, not counting HTTP's own.
    pub fn transferred(&self) -> u64 {
        match self.fetcher.get() {
            Some(fetcher) => fetcher.client.transferred(),
            None => 0,
        }
    }
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { endpoint, cache, offline, .. } = &self.settings;
        f.debug_struct("Hub")
            .field("endpoint", endpoint)
            .field("cache", cache)
            .field("offline", offline)
            .finish_non_exhaustive()
    }
}
