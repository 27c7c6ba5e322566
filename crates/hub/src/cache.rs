//! One model's folder in the Hugging Face cache, which is only ever read.

use std::path::PathBuf;

use crate::Address;
use crate::settings::Settings;

pub(crate) struct Cache(PathBuf);

impl Cache {
    pub(crate) fn of(address: &Address, settings: &Settings) -> Option<Self> {
        Some(Self(
            settings.cache.as_ref()?.join(format!("models--{}", address.repo.replace('/', "--"))),
        ))
    }

    /// The commit that `revision` stood for when it was last downloaded, if any of its files are here.
    pub(crate) fn commit(&self, revision: &str) -> Option<String> {
        let recorded = std::fs::read_to_string(self.0.join("refs").join(revision));
        let commit = recorded.as_deref().map_or(revision, str::trim);
        (is_hash(commit) && self.snapshot(commit).is_dir()).then(|| commit.to_owned())
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.0.join("snapshots").join(commit)
    }

    /// The same content, downloaded for another commit.
    pub(crate) fn blob(&self, etag: &str, size: u64) -> Option<PathBuf> {
        let path = is_hash(etag).then(|| self.0.join("blobs").join(etag))?;
        (path.metadata().ok()?.len() == size).then_some(path)
    }
}

/// Whether `text` is a SHA-1 or a SHA-256, and so safe in a path or a URL.
pub(crate) fn is_hash(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
