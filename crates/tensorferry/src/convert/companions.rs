//! The files beside the weights: carrying them along, and keeping the config's dtype true.

use std::path::Path;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use serde_json::Value as Json;
use tensorferry_store::text::list;
use tensorferry_store::{Files, Folder, Layout, LocalFolder, MemorySource, Source, json};

use crate::open::folder::{WEIGHTS_KEY, is_training_state, is_weights};
use crate::{DType, ErrorKind, Limits, Notice, Result};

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

/// The files for an output folder, by their relative paths. Later ones replace earlier ones.
pub(super) struct Companions<'a> {
    files: IndexMap<String, Arc<dyn Source>>,
    limits: &'a Limits,
}

impl<'a> Companions<'a> {
    pub(super) fn new(limits: &'a Limits) -> Self {
        Self { files: IndexMap::new(), limits }
    }

    /// Takes what a model's folder has beside its weights.
    pub(super) fn carry(&mut self, files: &Files, notices: &mut Vec<Notice>) -> Result<()> {
        for path in files.replaced() {
            self.carry_file(files, path)?;
        }
        let sub_folders = sub_folders_to_carry(files, self.limits)?;
        self.carry_with(files, &sub_folders, &[], notices)
    }

    /// Takes the companions at the top of `folder`, and all that is in `sub_folders`. The user is
    /// told what stays behind, but for the sub-folders that are `converted`.
    pub(super) fn carry_with(
        &mut self,
        folder: &dyn Folder,
        sub_folders: &[String],
        converted: &[&str],
        notices: &mut Vec<Notice>,
    ) -> Result<()> {
        let mut left = Vec::new();
        for name in folder.list("")? {
            // Other weights are spoken of when the folder is opened.
            let is_spoken_of =
                is_weights(&name) && !is_training_state(&name) && converted.is_empty();
            if name.starts_with('.') || is_spoken_of || self.files.contains_key(&name) {
                continue;
            }
            if is_companion(&name) {
                self.carry_file(folder, &name)?;
            } else {
                left.push(name);
            }
        }
        for under in sub_folders {
            for name in folder.list(under)? {
                self.carry_file(folder, &format!("{under}/{name}"))?;
            }
        }
        for name in folder.sub_folders()? {
            let is_taken = sub_folders.contains(&name) || converted.contains(&name.as_str());
            if !is_taken && !name.starts_with('.') {
                left.push(name + "/");
            }
        }
        if !left.is_empty() {
            let message = format!("not carried along: {}", list(left));
            notices.push(Notice::note(message).with_code("not-carried"));
        }
        Ok(())
    }

    fn carry_file(&mut self, folder: &dyn Folder, path: &str) -> Result<()> {
        self.files.insert(path.to_owned(), folder.require(path)?);
        Ok(())
    }

    /// Keeps the config true to the new weights: their `dtype`, and the name of their file. One
    /// that is true already is not rewritten.
    pub(super) fn update_config(&mut self, dtype: Option<DType>) -> Result<()> {
        let Some(config) = self.files.get_mut("config.json") else { return Ok(()) };
        let named = DTYPE_NAMES.iter().find(|(known, _)| Some(*known) == dtype);
        let edited = json::edit(&**config, self.limits, |config| {
            if let Some(keys) = config.as_object_mut() {
                keys.shift_remove(WEIGHTS_KEY);
            }
            if let Some((_, name)) = named {
                set_dtype(config, name);
            }
        });
        match edited {
            Ok(Some(text)) => *config = Arc::new(MemorySource::new("config.json", text)),
            Ok(None) => {}
            // No loader reads it either, so it is carried as it is.
            Err(error) if matches!(error.kind(), ErrorKind::Malformed | ErrorKind::Truncated) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub(super) fn into_layouts(self) -> Result<Vec<(String, Layout)>> {
        self.files.into_iter().map(|(path, file)| Ok((path, Layout::from_source(file)?))).collect()
    }
}

fn is_companion(name: &str) -> bool {
    !is_weights(name)
        && (CARRIED.iter().any(|ending| name.ends_with(ending))
            || ["LICENSE", "NOTICE", "tokenizer"].iter().any(|start| name.starts_with(start)))
}

/// A sentence-transformers model lists its further layers, each of which is a sub-folder.
fn sub_folders_to_carry(folder: &dyn Folder, limits: &Limits) -> Result<Vec<String>> {
    let modules = match folder.open("modules.json")? {
        Some(file) => json::read_tree(&*file, limits)?,
        None => Json::Null,
    };
    let mut paths = IndexSet::new();
    for module in modules.as_array().into_iter().flatten() {
        // A sub-folder may be spelled in many ways, and `.` is the folder itself.
        let parts = module["path"].as_str().unwrap_or_default().split('/');
        paths.insert(parts.filter(|part| *part != ".").collect::<Vec<_>>().join("/"));
    }
    paths.insert("additional_chat_templates".to_owned());
    Ok(paths.into_iter().filter(|path| !path.is_empty()).collect())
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
    if old.is_empty() || written.is_empty() {
        return Ok(None);
    }
    let message =
        format!("the output folder keeps files that may be another model's: {}", list(old));
    Ok(Some(Notice::warning(message).with_code("leftover-files")))
}

/// A multimodal config states a dtype for each of its models.
fn set_dtype(config: &mut Json, name: &str) {
    for (key, value) in config.as_object_mut().into_iter().flatten() {
        let is_float = DTYPE_NAMES.iter().any(|(_, known)| value == known);
        if is_float && (key == "dtype" || key == "torch_dtype") {
            *value = name.into();
        } else {
            set_dtype(value, name);
        }
    }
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
        let limits = Limits::default();
        let mut companions = Companions::new(&limits);
        companions
            .carry(&Files::new(Arc::new(LocalFolder::new(root.path()))), &mut Vec::new())
            .unwrap();
        assert!(companions.files.keys().eq(["modules.json", "pool/config.json"]));
    }
}
