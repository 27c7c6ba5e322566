//! The files beside the weights: gathering them for an output folder, and keeping the config true.

use std::path::Path;

use indexmap::IndexSet;
use serde_json::Value as Json;
use tensorferry_store::text::list;
use tensorferry_store::{Folder, Layout, LocalFolder};

use tensorferry_target::card::{self, Card, hub_id, last_part};

use super::carried;
use crate::open::folder::{WEIGHTS_KEY, is_training_state, is_weights};
use crate::{DType, Error, ErrorKind, Model, Notice, Opener, Result};

const DTYPE_NAMES: [(DType, &str); 4] = [
    (DType::F16, "float16"),
    (DType::BF16, "bfloat16"),
    (DType::F32, "float32"),
    (DType::F64, "float64"),
];

/// The files that go into an output folder with `model`, by their paths there. The user is told
/// what stays behind, but for the sub-folders that are `converted`.
pub(super) fn gather(
    model: &Model,
    sub_folders: &[String],
    converted: &[&str],
    opener: &Opener,
    notices: &mut Vec<Notice>,
) -> Result<Vec<(String, Layout)>> {
    let folder: &dyn Folder = &model.files;
    let mut paths: IndexSet<String> = model.files.replaced().map(str::to_owned).collect();
    paths.extend(carried::at_top(model)?);
    for under in sub_folders {
        paths.extend(carried::in_sub_folder(folder, under)?);
    }

    if let Some(recipe) = &model.hints.renamed_by
        && paths.contains("config.json")
    {
        let message = format!(
            "config.json is the input's, and may not fit the names that `{recipe}` gives the tensors; \
             give the right one with `options.with = config=FILE`, or say in the recipe \
             `carry = false` to leave it out, or `carry = true` if it fits"
        );
        notices.push(Notice::warning(message).with_code("config-of-input"));
    }

    let mut left = Vec::new();
    for name in folder.list("")? {
        if name.starts_with('.') || paths.contains(&name) {
            continue;
        }
        if converted.is_empty() && carried::is_further_weights(model, &name, opener)? {
            let message =
                format!("copied {name} as it is, since the main weights lack its tensors");
            notices.push(Notice::note(message).with_code("further-weights"));
            paths.insert(name);
        } else if !is_weights(&name) || is_training_state(&name) || !converted.is_empty() {
            // Other weights are spoken of when the folder is opened.
            left.push(name);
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

    let mut files = Vec::new();
    for path in paths {
        if folder.links_outside(&path) {
            let message = format!(
                "{path} is a link to a file of another name outside the folder, which is never \
                 copied; if it is the model's, put the file itself there"
            );
            notices.push(Notice::incomplete(message).with_code("link-outside"));
            continue;
        }
        let mut layout = Layout::from_source(folder.require(&path)?)?;
        layout.set_private(model.files.is_private(&path));
        files.push((path, layout));
    }
    Ok(files)
}

/// Keeps the config true to the new weights: their `dtype`, and the name of their file.
pub(super) fn update_config(model: &mut Model, dtype: Option<DType>) -> Result<()> {
    let named = DTYPE_NAMES.iter().find(|(known, _)| Some(*known) == dtype);
    edit_if_sound(model, "config.json", |config| {
        if let Some(keys) = config.as_object_mut() {
            keys.shift_remove(WEIGHTS_KEY);
        }
        if let Some((_, name)) = named {
            set_dtype(config, name);
        }
    })
}

/// Cuts down the paths that the libraries note when they save a model, and set anew when they load it.
pub(super) fn drop_local_paths(model: &mut Model) -> Result<()> {
    let is_absolute = |text: &&str| {
        text.starts_with(['/', '\\', '~']) || matches!(text.get(1..3), Some(":\\" | ":/"))
    };
    for file in ["config.json", "model_index.json", "tokenizer_config.json"] {
        edit_if_sound(model, file, |json| {
            let Some(keys) = json.as_object_mut() else { return };
            keys.retain(|key, value| {
                let Some(path) = value.as_str().filter(is_absolute) else { return true };
                // Some recipes know a model by its name.
                if key.trim_start_matches('_') == "name_or_path" {
                    *value = hub_id(path).unwrap_or(last_part(path).to_owned()).into();
                }
                // A model's own code may read any other key of its config.
                !(file == "tokenizer_config.json" && key.ends_with("_file"))
            });
        })?;
    }
    Ok(())
}

/// Leaves the model's card out if `output` has another, which may be somebody's work.
pub(super) fn spare_card(model: &mut Model, output: &Path) -> Result<Option<Notice>> {
    let path = output.join(card::FILE);
    let Some(new) = model.files.open(card::FILE)?.filter(|_| !card::may_replace(&path)) else {
        return Ok(None);
    };
    let old = std::fs::read(&path).map_err(|error| Error::from(error).in_file(path.display()))?;
    if old == new.read_vec(0, new.size(), &model.limits)? {
        return Ok(None);
    }
    let licence = |folder: &dyn Folder| {
        Card::read(folder, &model.limits).unwrap_or_default().words(&card::LICENCE[..1])
    };
    let (stated, right) = (licence(&LocalFolder::new(output)), licence(&model.files));
    if !stated.is_empty() && !right.is_empty() && stated != right {
        let message = format!(
            "it states the licence {}, and the new model has {}",
            list(stated),
            list(right)
        );
        let error = Error::new(ErrorKind::Exists, message).in_file(path.display());
        return Err(error.with_help("remove it, or write to an empty folder"));
    }
    model.files.remove(card::FILE);
    let message =
        format!("{} is not the new model's card, and stays; remove it to get that", path.display());
    Ok(Some(Notice::warning(message).with_code("card-kept")))
}

fn edit_if_sound(model: &mut Model, path: &str, change: impl FnOnce(&mut Json)) -> Result<()> {
    // Editing it would make a copy of what `gather` refuses.
    if model.files.links_outside(path) {
        return Ok(());
    }
    match model.edit_json(path, change) {
        // No loader reads it either, so it is carried as it is.
        Err(error) if matches!(error.kind(), ErrorKind::Malformed | ErrorKind::Truncated) => Ok(()),
        other => other,
    }
}

/// Fails if `output` has files of some earlier model that a loader would take for the new one's.
pub(super) fn refuse_leftovers(output: &Path, written: &[(String, Layout)]) -> Result<()> {
    if written.is_empty() {
        return Ok(());
    }
    let folder = LocalFolder::new(output);
    let mut old = folder.list("")?;
    old.retain(|name| carried::is_loaded(name));
    old.extend(carried::in_sub_folder(&folder, "additional_chat_templates")?);
    old.retain(|name| !written.iter().any(|(new, _)| new == name));
    if old.is_empty() {
        return Ok(());
    }
    let message = format!("loaders would take these old files for the new model's: {}", list(old));
    let error = Error::new(ErrorKind::Exists, message).in_file(output.display());
    Err(error.with_help("remove them, or write to an empty folder"))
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
