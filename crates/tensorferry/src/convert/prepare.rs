//! From the model as it was opened to the one that the recipe is given.
//!
//! The steps themselves are in `tensorferry_steps`. This module decides which of them a conversion
//! needs, and in what order.

use std::path::Path;
use std::sync::Arc;

use tensorferry_remap::InputKind;
use tensorferry_steps as steps;
use tensorferry_store::text::count;
use tensorferry_store::{Folder, MemorySource};

use super::request::Request;
use crate::{DType, Error, Format, Inputs, Model, Notice, Recipe, Result, TensorStore, Value};

/// The recipe that brings Meta's and Mistral's own layout to that of transformers.
const FROM_META: &str = "meta";
/// Its further input, and its variables for what `params.json` may not say.
const FOR_META: [&str; 3] = ["tokenizer", "context", "rope_factor"];

/// Runs the steps that are asked for or implied, and then the filter.
pub(super) fn prepare(model: &Model, request: &mut Request<'_>) -> Result<Model> {
    let (options, format) = (request.options, request.format().ok());
    // A recipe's outputs may each have a format of their own, so none need be known yet.
    let is_for_ggml = format.is_some_and(Format::is_ggml_family);
    let opener = &model.opener;
    let (mut model, adapters) = match &options.base {
        Some(base) => (opener.open(base)?, vec![model.clone()]),
        None => (model.clone(), open_all(model, &options.lora)?),
    };
    use_given_config(&mut model, request)?;

    if !options.average.is_empty() {
        let others = open_all(&model, &options.average)?.into_iter().map(|other| other.contents);
        model = model.then(|first| steps::average([first].into_iter().chain(others).collect()))?;
    }
    if format == Some(Format::Gguf) && request.is_automatic {
        model = leave_metas_layout(model, request)?;
    }
    if options.dequantize {
        model = model.then(steps::dequantize)?;
    }
    for adapter in &adapters {
        let merge = |base| steps::merge_adapter(base, &adapter.contents, options.lora_scale);
        model = model.then(merge)?;
    }
    if (is_for_ggml || options.dtype.is_some()) && is_packed(&mut model)? {
        // The built-in recipes for GGUF repack MXFP4, which loses nothing.
        let repacks = is_for_ggml && !matches!(options.recipe, super::RecipeChoice::None);
        model =
            model.then(if repacks { steps::dequantize_except_mxfp4 } else { steps::dequantize })?;
    }
    if options.dtype.is_some() {
        model.contents.undo_rounding();
    }
    if !is_for_ggml {
        restore_comfyui_shapes(&mut model, options.dtype.is_some())?;
    }
    filter(model, request)
}

/// Applies `--include`, `--exclude` and `--rename`.
pub(super) fn filter(mut model: Model, request: &Request<'_>) -> Result<Model> {
    if request.options.filter.is_empty() {
        return Ok(model);
    }
    let filtered = request.options.filter.apply(&model, model.limits());
    let (tensors, notices) = filtered.map_err(|error| error.in_file(model.path()))?;
    model.contents.checkpoint.tensors = tensors;
    model.contents.checkpoint.notices.extend(notices);
    Ok(model)
}

fn open_all(beside: &Model, paths: &[impl AsRef<Path>]) -> Result<Vec<Model>> {
    paths.iter().map(|path| beside.opener.open(path)).collect()
}

/// Puts `--with config=` in the place of the model's own, for everything that reads a config.
pub(super) fn use_given_config(model: &mut Model, request: &Request<'_>) -> Result<()> {
    if let Some(path) = request.config() {
        let (input, _) = model.opener.open_input(path, InputKind::Json)?;
        if let Some(file) = input.file {
            model.contents.set_config_file(file);
        }
    }
    Ok(())
}

/// Whether a quantiser has packed its weights, so that a cast would treat codes as numbers.
fn is_packed(model: &mut Model) -> Result<bool> {
    // A GGUF's types speak for themselves, whatever config lies beside it.
    if model.format().is_some_and(Format::is_ggml_family) {
        return Ok(false);
    }
    match model.contents.config() {
        Ok(_) => Ok(steps::quantisation(&model.contents)?.is_some()),
        Err(error) => {
            let cause = error.message();
            let message = format!("taken for unquantised, as config.json is unreadable: {cause}");
            model.contents.notify(Notice::warning(message).with_code("config-unreadable"));
            Ok(false)
        }
    }
}

/// The recipes for GGUF read the layout of transformers, so Meta's is brought to that first.
fn leave_metas_layout(mut model: Model, request: &mut Request<'_>) -> Result<Model> {
    if model.contents.files().open("params.json")?.is_none() {
        return Ok(model);
    }
    let (recipe, options) = (Recipe::built_in(FROM_META)?, request.options);
    let mut inputs = Inputs::new(model.as_input()).limits(model.limits().clone());
    if !recipe.detects(&inputs)? {
        return Ok(model);
    }
    request.spent = &FOR_META;
    for (name, value) in options.set.iter().filter(|(name, _)| FOR_META.contains(&name.as_str())) {
        inputs = inputs.set(name, value);
    }
    for (name, path) in options.with.iter().filter(|(name, _)| FOR_META.contains(&name.as_str())) {
        inputs = inputs.with(name, model.opener.open_input(path, InputKind::File)?.0);
    }
    let mut plan = recipe.apply(&inputs, &options.builtins)?;
    let output = plan.outputs.swap_remove(0);

    let contents = &mut model.contents;
    for (name, origin) in output.tensors.names().zip(&output.origins) {
        contents.record(name, &origin.sources, format!("the recipe `{FROM_META}`"));
    }
    for (name, bytes) in output.files {
        contents.files_mut().replace(&name, Arc::new(MemorySource::new(&name, bytes)));
    }
    contents.checkpoint.tensors = output.tensors;
    contents.checkpoint.notices.extend(plan.notices);
    model.is_folder = true;
    use_given_config(&mut model, request)?;
    Ok(model)
}

/// ComfyUI-GGUF stores some tensors as rows of 256, and their true shapes as metadata.
fn restore_comfyui_shapes(model: &mut Model, may_decode: bool) -> Result<()> {
    const PREFIX: &str = "comfy.gguf.orig_shape.";
    let mut shapes = Vec::new();
    for (key, value) in model.metadata().iter() {
        if let Some(name) = key.strip_prefix(PREFIX) {
            shapes.push((key.to_owned(), name.to_owned(), value.clone()));
        }
    }

    let (path, contents) = (model.path().to_owned(), &mut model.contents);
    let mut restored = 0;
    for (key, name, shape) in shapes {
        let Some(mut tensor) = contents.tensors().get(&name) else { continue };
        if tensor.dtype().is_quantised() {
            if !may_decode {
                // Writing it fails later, and asks for a dtype.
                continue;
            }
            tensor = tensor.cast(DType::F32)?;
        }
        let reshaped = match sizes(&shape) {
            Some(shape) => tensor.reshape(&shape),
            None => Err(Error::malformed(format!("`{key}` is not a shape"))),
        };
        let reshaped = reshaped.map_err(|error| error.in_tensor(&name).in_file(&path))?;
        contents.checkpoint.tensors.set(&name, reshaped);
        contents.checkpoint.tensors.metadata_mut().remove(&key);
        contents.record(&name, &[&name], "reshape as ComfyUI's metadata says");
        restored += 1;
    }
    if restored > 0 {
        let tensors = count(restored, "tensor");
        let message = format!("gave {tensors} the shape that ComfyUI's metadata states");
        contents.notify(Notice::note(message).with_code("shapes-restored"));
    }
    Ok(())
}

fn sizes(value: &Value) -> Option<Vec<usize>> {
    value.as_array()?.iter().map(|size| size.as_integer()).collect()
}
