//! The files that hold a model's external data.
//!
//! The model names them, and any bytes pass for a tensor. So a model from a stranger could have any file
//! that it may reach copied into the output, and it may reach only those in its own folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use tensorferry_store::Limits;
use tensorferry_store::text::{printable, refuse_lfs_pointer};

use crate::proto::External;
use crate::{Error, Folder, Result, Source};

/// No Git LFS pointer is longer.
const POINTER_BYTES: u64 = 1024;

/// The opened files, by their paths from the model's folder.
#[derive(Default)]
pub(crate) struct ExternalFiles(BTreeMap<String, Arc<dyn Source>>);

impl ExternalFiles {
    /// Opens each file that `entries` name, once.
    pub(crate) fn open<'a>(
        entries: impl Iterator<Item = &'a External>,
        beside: Option<(&dyn Folder, &str)>,
    ) -> Result<Self> {
        let locations: BTreeSet<String> = entries.map(location).collect::<Result<_>>()?;
        let Some(first) = locations.first() else { return Ok(Self::default()) };
        let Some((folder, model)) = beside else {
            let message = format!("it has weights in other files, such as `{}`", printable(first));
            return Err(Error::unsupported(message).with_help("open it from its folder"));
        };
        let prefix = match model.rfind('/') {
            Some(slash) => &model[..=slash],
            None => "",
        };
        let paths: Vec<String> = locations.iter().map(|name| format!("{prefix}{name}")).collect();
        folder.will_open(&Vec::from_iter(paths.iter().map(String::as_str)));

        let mut files = Self::default();
        for (location, path) in locations.into_iter().zip(paths) {
            let file = folder.require(&path)?;
            refuse_links_out(folder, model, &path)?;
            // A small tensor would fit in a pointer, and be read from its text.
            if file.size() <= POINTER_BYTES {
                refuse_lfs_pointer(&file.read_vec(0, file.size(), &Limits::default())?)
                    .map_err(|error| error.in_file(file.name()))?;
            }
            files.0.insert(location, file);
        }
        Ok(files)
    }

    /// The file of one of the entries that were opened.
    pub(crate) fn get(&self, entry: &External) -> Result<Arc<dyn Source>> {
        let file = self.0.get(&location(entry)?);
        file.cloned().ok_or_else(|| Error::not_found("its external data was not opened"))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn total_size(&self) -> u64 {
        self.0.values().map(|file| file.size()).fold(0, u64::saturating_add)
    }
}

/// The entry's path without its `.` parts, if it stays inside the folder.
fn location(entry: &External) -> Result<String> {
    if entry.location.is_empty() {
        return Err(Error::malformed("a tensor's external data has no location"));
    }
    <dyn Folder>::check_path(&entry.location).map_err(|error| {
        error.with_help("save the model again, with its external data in its own folder")
    })?;
    let parts: Vec<&str> = entry.location.split('/').filter(|part| *part != ".").collect();
    Ok(parts.join("/"))
}

/// Fails if `folder` is on disk and `path` leads out of the model's part of it through a symbolic link.
///
/// In a Hugging Face cache the model and its data are both links into one folder of blobs, so a file
/// that really lies beside the real model passes too.
fn refuse_links_out(folder: &dyn Folder, model: &str, path: &str) -> Result<()> {
    let top = Path::new(folder.name());
    if !top.is_dir() {
        // The name of a folder on disk may have lost bytes on its way to text.
        if folder.name().contains(char::REPLACEMENT_CHARACTER) {
            let message = "its folder's path is not UTF-8, so its external data cannot be checked";
            return Err(Error::unsupported(message).with_help("run from inside that folder"));
        }
        return Ok(());
    }
    let model = top.join(model);
    let home = model.parent().unwrap_or(top).canonicalize()?;
    let data = top.join(path).canonicalize()?;
    let is_beside_model = model.canonicalize().is_ok_and(|real| real.parent() == data.parent());
    if data.starts_with(home) || is_beside_model {
        return Ok(());
    }
    Err(Error::malformed(format!("`{}` is a link that leads outside its folder", printable(path)))
        .with_help("if it is the model's data, put the file itself in place of the link"))
}
