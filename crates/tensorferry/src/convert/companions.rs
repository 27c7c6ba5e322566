//! The files beside the weights: carrying them along, and keeping the config's dtype true.

use std::path::Path;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use serde_json::Value as Json;
use tensorferry_store::text::list;
use tensorferry_store::{Folder, Layout, LocalFolder, MemorySource, Source, json};

use crate::open::folder::{is_training_state, is_weights};
use crate::{DType, Limits, Notice, Result};

/// The endings of configs, tokenizers, templates, model code and documents.
const CARRIED: [&str; 12] = [
    ".json",
    ".txt",
    ".model",
    ".jinja",
    ".tiktoken",
    ".spm",
    ".vocab",
    ".codes",
    ".py",
    ".md",
    ".yaml",
    ".yml",
];
const DTYPE_NAMES: [(DType, &str); 4] = [
    (DType::F16, "float16"),
    (DType::BF16, "bfloat16"),
    (DType::F32, "float32"),
    (DType::F64, "float64"),
];

/// The files for an output folder, by their relative paths. `made` win over those `carried` from a folder.
pub(super) fn gather(
    carried: Option<&dyn Folder>,
    made: Vec<(String, Vec<u8>)>,
    dtype: Option<DType>,
    limits: &Limits,
    notices: &mut Vec<Notice>,
) -> Result<Vec<(String, Layout)>> {
    let mut files: IndexMap<String, Arc<dyn Source>> = IndexMap::new();
    if let Some(folder) = carried {
        for path in paths_to_carry(folder, limits, notices)? {
            files.insert(path.clone(), folder.require(&path)?);
        }
    }
    for (name, bytes) in made {
        files.insert(name.clone(), Arc::new(MemorySource::new(name, bytes)));
    }
    if let Some((_, name)) = DTYPE_NAMES.iter().find(|(known, _)| Some(*known) == dtype)
        && let Some(config) = files.get_mut("config.json")
    {
        let old = config.read_text(limits)?;
        let new = with_dtype(&old, name);
        if new != old {
            *config = Arc::new(MemorySource::new("config.json", new));
        }
    }
    files.into_iter().map(|(path, source)| Ok((path, Layout::from_source(source)?))).collect()
}

fn is_companion(name: &str) -> bool {
    !is_weights(name)
        && (CARRIED.iter().any(|ending| name.ends_with(ending))
            || ["LICENSE", "NOTICE", "tokenizer"].iter().any(|start| name.starts_with(start)))
}

fn paths_to_carry(
    folder: &dyn Folder,
    limits: &Limits,
    notices: &mut Vec<Notice>,
) -> Result<Vec<String>> {
    // Other weights are spoken of when the folder is opened.
    let others = folder
        .list("")?
        .into_iter()
        .filter(|name| (!is_weights(name) || is_training_state(name)) && !name.starts_with('.'));
    let (mut paths, mut left): (Vec<String>, Vec<String>) =
        others.partition(|name| is_companion(name));

    // A sentence-transformers model lists its further layers, each of which is a sub-folder.
    let modules: Option<Json> =
        folder.open("modules.json")?.map(|file| json::read(&*file, limits)).transpose()?;
    let modules = modules
        .iter()
        .filter_map(Json::as_array)
        .flatten()
        .filter_map(|module| module["path"].as_str());
    // `.` is the folder itself, whose weights stay behind; a sub-folder may be spelled in many ways.
    let plain =
        |path: &str| path.split('/').filter(|part| *part != ".").collect::<Vec<_>>().join("/");
    let carried: IndexSet<String> =
        modules.chain(["additional_chat_templates"]).map(plain).collect();
    for under in carried.iter().filter(|path| !path.is_empty()) {
        paths.extend(folder.list(under)?.into_iter().map(|name| format!("{under}/{name}")));
    }
    let sub_folders = folder
        .sub_folders()?
        .into_iter()
        .filter(|name| !name.starts_with('.') && !carried.contains(name.as_str()));
    left.extend(sub_folders.map(|name| name + "/"));
    if !left.is_empty() {
        notices.push(Notice::note(format!("not carried along: {}", list(left))));
    }
    Ok(paths)
}

/// A warning if `output` has a config or tokenizer that would be taken for part of the new model.
pub(super) fn leftovers(output: &Path, written: &[(String, Layout)]) -> Result<Option<Notice>> {
    let mut old = LocalFolder::new(output).list("")?;
    let is_loaded = |name: &str| {
        ["config", "token", "vocab", "merges", "template", "spiece"]
            .iter()
            .any(|word| name.contains(word))
    };
    old.retain(|name| {
        is_companion(name) && is_loaded(name) && !written.iter().any(|(new, _)| new == name)
    });
    let mixes = !old.is_empty() && !written.is_empty();
    Ok(mixes.then(|| {
        Notice::warning(format!(
            "the output folder keeps files that may be another model's: {}",
            list(old)
        ))
    }))
}

/// Edits the text and not the parsed JSON, so that all else stays as its author wrote it.
fn with_dtype(config: &str, name: &str) -> String {
    let mut pieces: Vec<&str> = config.split('"').collect();
    for at in 2..pieces.len() {
        let is_dtype =
            ["torch_dtype", "dtype"].contains(&pieces[at - 2]) && pieces[at - 1].trim() == ":";
        if is_dtype && DTYPE_NAMES.iter().any(|(_, known)| *known == pieces[at]) {
            pieces[at] = name;
        }
    }
    pieces.join("\"")
}

#[cfg(test)]
mod tests {
    use tensorferry_store::LocalFolder;

    use super::*;

    #[test]
    fn modules_cannot_carry_the_old_weights_or_a_file_twice() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir(root.path().join("pool")).unwrap();
        let modules = r#"[{"path": "."}, {"path": "pool"}, {"path": "./pool"}]"#;
        for name in ["modules.json", "model.safetensors", "pool/config.json"] {
            std::fs::write(root.path().join(name), modules).unwrap();
        }
        let paths =
            paths_to_carry(&LocalFolder::new(root.path()), &Limits::default(), &mut Vec::new());
        assert_eq!(paths.unwrap(), ["modules.json", "pool/config.json"]);
    }
}
