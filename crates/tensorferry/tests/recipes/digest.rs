//! Short digests of what a conversion wrote. They do not depend on the order of tensors, metadata
//! keys or JSON keys, nor on how the tensors are sharded.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value as Json;
use tensorferry::{Tensor, TensorStore};

/// FNV-1a, because the standard library's hash may change from one release to the next.
fn digest(parts: impl IntoIterator<Item = Vec<u8>>) -> String {
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for part in parts {
        for byte in (part.len() as u64).to_le_bytes().into_iter().chain(part) {
            hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }
    format!("{hash:016x}")
}

/// Of the names, dtypes, shapes and bytes.
pub(crate) fn of_tensors(tensors: &BTreeMap<String, Tensor>) -> String {
    digest(tensors.iter().flat_map(|(name, tensor)| {
        let header = format!("{name} {} {:?}", tensor.dtype(), tensor.shape());
        [header.into_bytes(), tensor.to_bytes().unwrap()]
    }))
}

/// Of the keys, types and values in a file's metadata.
pub(crate) fn of_metadata(file: &Path) -> String {
    let model = tensorferry::open(file).unwrap();
    let mut parts = Vec::new();
    for (key, value) in model.metadata().iter().collect::<BTreeMap<_, _>>() {
        parts.push(format!("{key} {}", value.type_name()));
        match value.as_array() {
            Some(items) => parts.extend(items.iter().map(|item| item.to_string())),
            None => parts.push(value.to_string()),
        }
    }
    digest(parts.into_iter().map(String::into_bytes))
}

/// Of those JSON files in and below a folder whose paths `keep` takes.
pub(crate) fn of_json(folder: &Path, keep: impl Fn(&str) -> bool) -> String {
    let mut parts = Vec::new();
    for name in files(folder) {
        if name.ends_with(".json") && keep(&name) {
            let mut json: Json =
                serde_json::from_slice(&fs::read(folder.join(&name)).unwrap()).unwrap();
            json.sort_all_objects();
            parts.push(format!("{name} {json}").into_bytes());
        }
    }
    digest(parts)
}

/// The tensors of a file, or of a folder's checkpoints. The name of one in a sub-folder begins with
/// that folder's and a slash.
pub(crate) fn tensors(path: &Path) -> BTreeMap<String, Tensor> {
    if path.is_file() {
        return named(&tensorferry::open(path).unwrap());
    }
    let mut all = BTreeMap::new();
    for file in files(path).into_iter().filter(|file| is_checkpoint(file)) {
        let prefix = &file[..file.rfind('/').map_or(0, |slash| slash + 1)];
        for (name, tensor) in tensors(&path.join(&file)) {
            assert!(all.insert(format!("{prefix}{name}"), tensor).is_none(), "two have {name}");
        }
    }
    all
}

pub(crate) fn named(store: &dyn TensorStore) -> BTreeMap<String, Tensor> {
    store.names().map(|name| (name.to_owned(), store.tensor(name).unwrap())).collect()
}

pub(crate) fn is_checkpoint(file: &str) -> bool {
    [".safetensors", ".gguf", ".bin", ".pt", ".pdparams"].iter().any(|end| file.ends_with(end))
}

/// The files in and below a folder, sorted, with `/` in their paths.
pub(crate) fn files(folder: &Path) -> Vec<String> {
    let mut found = Vec::new();
    for entry in folder.read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            found.extend(files(&entry.path()).iter().map(|inner| format!("{name}/{inner}")));
        } else {
            found.push(name);
        }
    }
    found.sort();
    found
}
