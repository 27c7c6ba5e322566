//! One model's folder in the Hugging Face cache, which is only ever read.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Deserialize;
use serde::de::IgnoredAny;
use tensorferry_store::json;

use crate::Address;
use crate::settings::Settings;

pub(crate) struct Cache(PathBuf);

impl Cache {
    pub(crate) fn of(address: &Address, settings: &Settings) -> Option<Self> {
        Some(Self(
            settings.cache.as_ref()?.join(format!("models--{}", address.repo.replace('/', "--"))),
        ))
    }

    /// The commit that `revision` stood for when last downloaded, if any of its files are here.
    pub(crate) fn commit(&self, revision: &str) -> Option<String> {
        let recorded = std::fs::read_to_string(self.0.join("refs").join(revision));
        let commit = recorded.as_deref().unwrap_or(revision).trim().to_owned();
        Some(commit).filter(|commit| is_hash(commit) && self.snapshot(commit).is_dir())
    }

    /// The paths of all the model's files, here or not, if `hf download` has recorded them.
    pub(crate) fn all_paths(&self, commit: &str) -> Option<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Tree {
            format_version: u32,
            files: BTreeMap<String, IgnoredAny>,
        }

        let text = std::fs::read_to_string(self.0.join(format!("trees/{commit}.json"))).ok()?;
        let tree = json::parse::<Tree>(&text).ok().filter(|tree| tree.format_version == 1)?;
        Some(tree.files.into_keys().collect())
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.0.join("snapshots").join(commit)
    }

    /// The same content, downloaded for another commit.
    pub(crate) fn blob(&self, etag: &str, size: u64) -> Option<PathBuf> {
        let path = self.0.join("blobs").join(etag);
        if is_hash(etag) && path.metadata().ok()?.len() == size { Some(path) } else { None }
    }
}

/// Whether `text` is a SHA-1 or a SHA-256, and so safe in a path or a URL.
pub(crate) fn is_hash(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
