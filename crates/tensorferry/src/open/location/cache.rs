//! A model's folder in the Hub's cache, `models--org--name`, which keeps its files in a snapshot.

use std::path::{Path, PathBuf};

use tensorferry_store::text::list;
use tensorferry_store::{Folder, Limits, LocalFolder};

use crate::{Error, Result};

const SNAPSHOTS: &str = "snapshots";
/// The file that holds the commit which `main` stood for when it was downloaded.
const MAIN: &str = "refs/main";

/// The snapshot to read, if `path` is such a folder or its `snapshots`: that of `main`, or else the
/// only one.
pub(super) fn snapshot(path: &Path) -> Result<Option<PathBuf>> {
    let has_cache_name = |folder: &Path| {
        folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with("models--"))
    };
    // The path may be `.`, or a link to the folder or from a cache to another disk.
    let is_cached = |folder: &&Path| {
        let real = folder.canonicalize().unwrap_or_default();
        (has_cache_name(folder) || has_cache_name(&real)) && folder.join(SNAPSHOTS).is_dir()
    };
    let top = if path.ends_with(SNAPSHOTS) { path.parent() } else { Some(path) };
    let Some(top) = top.filter(is_cached) else { return Ok(None) };
    let commit = commit(top).map_err(|error| error.in_file(path.display()))?;
    Ok(Some(top.join(SNAPSHOTS).join(commit)))
}

fn commit(top: &Path) -> Result<String> {
    let commits = LocalFolder::new(top.join(SNAPSHOTS)).sub_folders()?;
    if commits.is_empty() {
        let error = Error::not_found("the cache has no snapshot of this model");
        return Err(error.with_help("download the model again"));
    }
    let problem = match LocalFolder::new(top).open(MAIN)? {
        Some(file) => {
            let main = file.read_text(&Limits::default())?;
            if let Some(commit) = commits.iter().find(|commit| *commit == main.trim()) {
                return Ok(commit.clone());
            }
            format!("the cache has no snapshot of the commit in {MAIN}")
        }
        None if commits.len() == 1 => return Ok(commits[0].clone()),
        None => format!("the cache has several snapshots of this model, and no {MAIN}"),
    };
    let paths = list(commits.iter().map(|commit| format!("{SNAPSHOTS}/{commit}")));
    Err(Error::invalid(problem).with_help(format!("name one of the folders in it: {paths}")))
}
