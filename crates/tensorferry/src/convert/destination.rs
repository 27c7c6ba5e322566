//! The files that an output becomes: their names, their shards, and the old ones that they supersede.

use std::path::{Path, PathBuf, is_separator};

use tensorferry_store::text::list;
use tensorferry_store::{FileSet, Folder, Layout, LocalFolder, shards};

use crate::open::folder::whole_name;
use crate::{Error, Format, Notice, Result, TensorMap};

pub(super) struct Destination {
    pub(super) path: PathBuf,
    pub(super) is_folder: bool,
}

/// One checkpoint to lay out.
pub(super) struct Weights<'a> {
    pub(super) tensors: &'a TensorMap,
    pub(super) format: Format,
    /// The recipe's name for the file.
    pub(super) file: Option<&'a str>,
    pub(super) wrap: Option<&'a str>,
    pub(super) max_shard_size: Option<u64>,
}

impl Destination {
    pub(super) fn new(path: &Path) -> Result<Self> {
        let text = path.to_string_lossy();
        if text.is_empty() || text.contains("://") {
            return Err(Error::invalid(format!("the output `{text}` is not a local path")));
        }
        Ok(Self { path: path.to_owned(), is_folder: text.ends_with(is_separator) || path.is_dir() })
    }

    /// Adds the checkpoint's files to `set`, and returns the one to open it by.
    pub(super) fn add(
        &self,
        weights: &Weights<'_>,
        set: &mut FileSet,
        notices: &mut Vec<Notice>,
    ) -> Result<PathBuf> {
        let whole = if self.is_folder {
            self.path.join(weights.file.unwrap_or(weights.format.name_in_folder()))
        } else {
            self.path.clone()
        };
        let name = whole.file_name().unwrap_or_default().to_string_lossy();
        let mut files = lay_out(weights, &name).map_err(|error| error.in_file(whole.display()))?;
        notices.extend(files.iter().flat_map(|(_, layout)| layout.notices()).cloned());

        if self.is_folder
            || files.len() > 1
            || whole.with_file_name(format!("{name}.index.json")).exists()
        {
            let mut existing = LocalFolder::containing(&whole).list("")?;
            existing.retain(|old| !files.iter().any(|(new, _)| new == old));
            // An index goes before its shards, so that what is left never looks whole.
            existing.sort_by_key(|old| !old.ends_with(".index.json"));
            existing
                .iter()
                .filter(|old| whole_name(old) == name)
                .for_each(|old| set.supersede(whole.with_file_name(old)));
            let rivals = [Format::Safetensors, Format::Torch].map(Format::name_in_folder);
            existing.retain(|old| {
                whole_name(old) != name
                    && rivals.contains(&&*whole_name(old))
                    && rivals.contains(&&*name)
            });
            if !existing.is_empty() {
                notices.push(Notice::warning(format!(
                    "the folder keeps its other weights, and loaders prefer safetensors: {}",
                    list(existing)
                )));
            }
        }
        let (index_name, index) = files.remove(0);
        if files.is_empty() {
            set.push(&whole, index);
            return Ok(whole);
        }
        files.into_iter().for_each(|(name, layout)| set.push(whole.with_file_name(name), layout));
        set.push_index(whole.with_file_name(&index_name), index);
        Ok(whole.with_file_name(index_name))
    }
}

/// The files by name. The first is the one to open.
fn lay_out(weights: &Weights<'_>, name: &str) -> Result<Vec<(String, Layout)>> {
    let Weights { tensors, format, wrap, .. } = *weights;
    let Some(max_bytes) = weights.max_shard_size else {
        return Ok(vec![(name.to_owned(), format.layout(tensors, wrap)?)]);
    };
    let part_name = |index: usize, count: usize| {
        if count == 1 { name.to_owned() } else { shards::part_name(name, index, count) }
    };
    match format {
        #[cfg(feature = "gguf")]
        Format::Gguf => {
            let parts = tensorferry_gguf::layout_split(tensors, max_bytes)?;
            let count = parts.len();
            Ok(parts
                .into_iter()
                .enumerate()
                .map(|(index, part)| (part_name(index, count), part))
                .collect())
        }
        Format::Ggml => Err(Error::unsupported("a GGML file cannot be split")
            .with_help("leave out `--max-shard-size`")),
        _ => {
            let parts = shards::split(tensors, max_bytes)?;
            let names: Vec<String> =
                (0..parts.len()).map(|index| part_name(index, parts.len())).collect();
            let mut files = Vec::new();
            if parts.len() > 1 && wrap.is_some() {
                return Err(Error::unsupported("shards cannot be under a wrapper key")
                    .with_help("leave out `--max-shard-size` or `--wrap`"));
            }
            if parts.len() > 1 {
                files.push((
                    format!("{name}.index.json"),
                    shards::index_layout(names.iter().map(String::as_str).zip(&parts))?,
                ));
            }
            for (name, part) in names.into_iter().zip(&parts) {
                files.push((name, format.layout(part, wrap)?));
            }
            Ok(files)
        }
    }
}
