//! The `*.index.json` of a Hugging Face folder, which safetensors and torch shards share.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize};

use crate::text::list;
use crate::{
    Checkpoint, Error, Folder, Layout, Limit, Limits, Notice, Result, Source, TensorMap,
    TensorStore,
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
        while let Some((name, mut file)) = map.next_entry::<String, String>()? {
            // Otherwise one shard would be read once for each spelling of its path.
            if file.contains("./") {
                file = file.split('/').filter(|part| *part != ".").collect::<Vec<_>>().join("/");
            }
            self.0.push((name, file));
        }
        Ok(self)
    }
}

/// The files that `index` names.
#[doc(hidden)]
pub fn files_in_index(index: &dyn Source, limits: &Limits) -> Result<BTreeSet<String>> {
    let pairs = crate::json::read::<Index>(index, limits)?.weight_map.0;
    Ok(pairs.into_iter().map(|(_, file)| file).collect())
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
    read_listed(&pairs, folder, limits, read).map_err(|error| error.in_file(index.name()))
}

fn read_listed(
    pairs: &[(String, String)],
    folder: &dyn Folder,
    limits: &Limits,
    read: impl Fn(Arc<dyn Source>) -> Result<Checkpoint>,
) -> Result<Checkpoint> {
    let mut homes = IndexMap::new();
    for (name, file) in pairs {
        if homes.insert(name.as_str(), file.as_str()).is_some() {
            return Err(
                Error::malformed("duplicate name: the index lists it twice").in_tensor(name)
            );
        }
    }
    let files: BTreeSet<&str> = homes.values().copied().collect();
    folder.will_open(&Vec::from_iter(files.iter().copied()));
    let (mut unlisted, mut stale) = (Vec::new(), Vec::new());
    let shards = files.into_iter().map(|file| {
        let mut shard = read(folder.require(file)?)?;
        shard.tensors.retain(|name, _| match homes.get(name) {
            Some(&home) if home != file => {
                stale.push(format!("{name} in {file}"));
                false
            }
            home => {
                if home.is_none() {
                    unlisted.push(name.to_owned());
                }
                true
            }
        });
        limits.check(Limit::Tensors, stale.len() as u64)?;
        Ok(shard)
    });
    let mut whole = super::join(shards, limits)?;
    if let Some((name, file)) = homes.iter().find(|(name, _)| whole.get(name).is_none()) {
        return Err(Error::malformed(format!("the index puts it in {file}, where it is missing"))
            .in_tensor(name)
            .with_help(
                "the index and the shards may be of different versions; download them together",
            ));
    }
    for (names, code, what) in [
        (unlisted, "not-in-index", "kept tensors that the index does not list"),
        (
            stale,
            "copy-in-other-shard",
            "ignored copies of tensors that the index puts in another shard",
        ),
    ] {
        if !names.is_empty() {
            whole.notices.push(Notice::warning(format!("{what}: {}", list(names))).with_code(code));
        }
    }
    Ok(whole)
}

/// The index of `shards`, each given with its file's name.
pub fn index_layout<'a>(
    shards: impl IntoIterator<Item = (&'a str, &'a TensorMap)>,
) -> Result<Layout> {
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
    let text =
        serde_json::to_string_pretty(&index).map_err(|error| Error::invalid(error.to_string()))?;
    Ok(Layout::from_bytes(text + "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_path_are_one_shard() {
        let text = r#"{"weight_map": {"a": "x/s", "b": "./x/././s", "c": "../s"}}"#;
        let pairs = crate::json::parse::<Index>(text).unwrap().weight_map.0;
        assert_eq!(pairs.iter().map(|(_, file)| file).collect::<Vec<_>>(), ["x/s", "x/s", "../s"]);
    }
}
