//! Bringing two files of one family to one layout, so that they can be compared.

use tensorferry_remap::Builtins;
use tensorferry_steps as steps;
use tensorferry_store::{Files, Metadata, Model, Notice, Result};
use tensorferry_target::{Request, Target, dequantize_with};

use crate::{ComfyUi, family, single_file};

/// Both models in diffusers' layout, if they are of one family and do not have the same names and
/// shapes as they are. A model that its recipe refuses is left for the comparison to describe.
pub fn in_one_layout(a: &Model, b: &Model) -> Option<[Model; 2]> {
    if family(a)?.name() != family(b)?.name() || outline(a).ok()? == outline(b).ok()? {
        return None;
    }
    let are_folders = [a, b].map(|model| family::of_single_file(model).is_none());
    if are_folders == [true, true] {
        return None;
    }
    Some([in_diffusers_layout(a, "A").ok()?, in_diffusers_layout(b, "B").ok()?])
}

/// The weights' names and shapes, sorted.
fn outline(model: &Model) -> Result<Vec<(String, Vec<usize>)>> {
    let mut model = model.clone();
    family::keep_own_files(&mut model);
    let plain = dequantize_with(model, steps::dequantize)?;
    let entries = plain.tensors.iter();
    let mut outline: Vec<_> =
        entries.map(|(name, it)| (name.to_owned(), it.shape().to_vec())).collect();
    outline.sort_unstable();
    Ok(outline)
}

/// `side` is its letter.
fn in_diffusers_layout(model: &Model, side: &str) -> Result<Model> {
    let Some(found) = family::of_single_file(model) else {
        let mut model = model.clone();
        *model.tensors.metadata_mut() = Metadata::new();
        return Ok(model);
    };
    let request = Request::default();
    let bare = single_file::unwrap(ComfyUi.dequantize(model.clone(), &request)?, found.prefix)?;
    let plan = found.recipe.run(&request.inputs(&bare), &Builtins::new())?;
    let mut converted = plan.into_model()?;

    // The header and the config belong to a layout, so only the weights are compared.
    *converted.tensors.metadata_mut() = Metadata::new();
    converted.files = Files::none(model.path());
    converted.notices.retain(|notice| !notice.code().starts_with("check:"));
    let message = format!("{side} is compared under diffusers' names, without its metadata");
    converted.notify(Notice::note(message).with_code("compared-in-layout"));
    Ok(converted)
}
