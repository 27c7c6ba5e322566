//! The `*.index.json` of a Hugging Face folder, which safetensors and torch shards share.

use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize};

use crate::text::{count, list};
use crate::{
    Checkpoint, Error, Folder, Layout, Limit, Limits, Notice, Result, Source, TensorMap, TensorStore,
};

#[derive(Deserialize)]
struct Index {
    weight_map: Pairs,
}

/// An object's entries with its repeated keys, which a map would hide.
struct Pairs(Vec<(String, String)>);

impl<'de> Deserialize<'de> for Pairs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Pairs {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from tensor names to files")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(pair) = map.next_entry()? {
            self.0.push(pair);
        }
        Ok(self)
    }
}

/// Reads the shards that `index` names in `folder`, each with `read`, as one checkpoint.
///
/// A tensor that is not where the index says is an error. One that a shard holds and the index omits is
/// kept, with a warning.
pub fn read_index(
    index: &dyn Source,
    folder: &dyn Folder,
    limits: &Limits,
    read: impl Fn(Arc<dyn Source>) -> Result<Checkpoint>,
) -> Result<Checkpoint> {
    let pairs = crate::json::read::<Index>(index, limits)?.weight_map.0;
    join(&pairs, folder, limits, read).map_err(|error| error.in_file(index.name()))
}

fn join(
    pairs: &[(String, String)],
    folder: &dyn Folder,
    limits: &Limits,
    read: impl Fn(Arc<dyn Source>) -> Result<Checkpoint>,
) -> Result<Checkpoint> {
    let mut homes = IndexMap::new();
    for (name, file) in pairs {
        if homes.insert(name.as_str(), file.as_str()).is_some() {
            return Err(Error::malformed("duplicate name: the index lists it twice").in_tensor(name));
        }
    }
    let files: std::collections::BTreeSet<&str> = homes.values().copied().collect();
    let mut whole: Option<Checkpoint> = None;
    let (mut unlisted, mut stale) = (Vec::new(), Vec::new());
    for &file in &files {
        let shard = read(folder.require(file)?)?;
        let whole = whole.get_or_insert_with(|| Checkpoint::new(shard.format, "", TensorMap::new()));
        for (name, tensor) in shard.tensors.iter() {
            match homes.get(name) {
                Some(&home) if home != file => {
                    stale.push(format!("{name} in {file}"));
                    continue;
                }
                Some(_) => {}
                None => unlisted.push(name.to_owned()),
            }
            whole.tensors.insert(name, tensor.clone())?;
        }
        limits.check(Limit::Tensors, whole.tensors.len() as u64)?;
        whole.tensors.metadata_mut().extend(shard.metadata().iter().map(|(key, value)| (key, value.clone())));
        whole.notices.extend(shard.notices);
        whole.checksums.extend(shard.checksums);
        whole.callables.extend(shard.callables);
    }
    let mut whole = whole.ok_or_else(|| Error::malformed("the index lists no tensors"))?;
    if let Some((name, file)) = homes.iter().find(|(name, _)| whole.get(name).is_none()) {
        return Err(Error::malformed(format!("the index puts it in {file}, where it is missing"))
            .in_tensor(name)
            .with_help("the index and the shards may be of different versions; download them together"));
    }
    whole.callables.sort_by(|a, b| a.name.cmp(&b.name));
    whole.callables.dedup();
    whole.variant = count(files.len(), "shard");
    for (names, what) in [
        (unlisted, "kept tensors that the index does not list"),
        (stale, "ignored copies of tensors that the index puts in another shard"),
    ] {
        if !names.is_empty() {
            whole.notices.push(Notice::warning(format!("{what}: {}", list(names))));
        }
    }
    Ok(whole)
}

/// The index of `shards`, each given with its file's name.
pub fn index_layout<'a>(shards: impl IntoIterator<Item = (&'a str, &'a TensorMap)>) -> Result<Layout> {
    #[derive(Default, Serialize)]
    struct Written<'a> {
        metadata: Totals,
        weight_map: std::collections::BTreeMap<&'a str, &'a str>,
    }
    #[derive(Default, Serialize)]
    struct Totals {
        total_size: u64,
    }

    let mut index = Written::default();
    for (file, shard) in shards {
        for (name, tensor) in shard.iter() {
            index.metadata.total_size = index.metadata.total_size.saturating_add(tensor.byte_len());
            index.weight_map.insert(name, file);
        }
    }
    let text = serde_json::to_string_pretty(&index).map_err(|error| Error::invalid(error.to_string()))?;
    Ok(Layout::from_bytes(text + "\n"))
}
