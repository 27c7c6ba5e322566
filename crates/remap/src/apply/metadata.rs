//! What an output has besides its tensors: metadata and files.

use serde_json::Value as Json;
use tensorferry_store::text::list;
use tensorferry_store::{Error, Folder, Metadata, Notice, Result};

use super::scope::Scope;
use crate::recipe::section::MetadataValue;

pub(super) struct MetadataAndFiles {
    pub(super) metadata: Metadata,
    pub(super) files: Vec<(String, Vec<u8>)>,
}

pub(super) fn gather(scope: &Scope<'_>, notices: &mut Vec<Notice>) -> Result<MetadataAndFiles> {
    let (section, mut own, mut files) = (scope.section, Metadata::new(), Vec::new());
    if scope.inputs.only_tensors {
        return Ok(MetadataAndFiles { metadata: own, files });
    }
    for entry in section.metadata.values() {
        if !scope.holds(&entry.when)? {
            continue;
        }
        let value = match &entry.value {
            MetadataValue::Text(text) => Some(scope.text(text)?.into()),
            MetadataValue::Typed(kind, expr) if entry.optional => {
                scope.eval_nullable(expr, |value| value.to_typed(kind))?
            }
            MetadataValue::Typed(kind, expr) => {
                Some(scope.eval_as(expr, |value| value.to_typed(kind))?)
            }
        };
        let key = scope.text(&entry.key)?;
        own.extend(value.map(|value| (key, value)));
    }
    for name in section.builtins.keys() {
        let Some(built) = scope.take_built(name)? else { continue };
        for (key, value) in built.metadata.iter() {
            if own.get(key).is_none() {
                own.insert(key, value.clone());
            }
        }
        files.extend(built.files);
        notices.extend(built.notices);
    }
    for (name, file) in &section.files {
        if scope.holds(&file.when)? {
            let mut json = scope.eval_as(&file.json, |value| {
                if value.is_null() { Err(value.is_not("JSON")) } else { Ok(value.to_json()) }
            })?;
            for (path, expr) in &file.set {
                scope.eval_as(expr, |value| {
                    if value.is_null() { Ok(()) } else { set(&mut json, path, value.to_json()) }
                })?;
            }
            files.retain(|(other, _)| other != name);
            files.push((name.clone(), format!("{json:#}\n").into_bytes()));
        }
    }
    files.iter().try_for_each(|(name, _)| {
        <dyn Folder>::check_path(name).map_err(|error| error.in_file(scope.recipe.name()))
    })?;

    let mut metadata =
        scope.inputs.main.store.map(|store| store.metadata().clone()).unwrap_or_default();
    if section.keep_metadata == Some(false) {
        // `format` only tells transformers that a safetensors file is for torch.
        let lost: Vec<&str> =
            metadata.iter().map(|(key, _)| key).filter(|key| *key != "format").collect();
        if !lost.is_empty() {
            let fate =
                if scope.has_read("metadata") { "read, but not copied" } else { "not copied" };
            notices.push(
                Notice::note(format!("the input's metadata is {fate}: {}", list(lost)))
                    .with_code("metadata-not-copied"),
            );
        }
        metadata = Metadata::new();
    }
    metadata.extend(own.iter().map(|(key, value)| (key, value.clone())));
    Ok(MetadataAndFiles { metadata, files })
}

fn set(json: &mut Json, path: &str, value: Json) -> Result<()> {
    let mut place = json;
    for key in path.splitn(32, '.') {
        if !place.is_object() && !place.is_null() {
            return Err(Error::invalid(format!(
                "`{path}` leads through {place}, which is not a table"
            )));
        }
        place = &mut place[key];
    }
    *place = value;
    Ok(())
}
