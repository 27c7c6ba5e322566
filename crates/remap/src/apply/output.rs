//! From the tensors that a section's rules made to a whole [`Model`].

use std::collections::HashSet;

use tensorferry_store::{Files, Folder, Model, Notice, Result, TensorMap, TensorStore};

use super::metadata::{self, MetadataAndFiles};
use super::scope::Scope;
use super::{OutputTensor, dtypes, sub_folders};
use crate::expr::Val;
use crate::inputs::MAIN;
use crate::pattern::Pattern;

/// The section's output, and after it one for each sub-folder that it has tensors for.
pub(super) fn assemble(
    mut made: Vec<OutputTensor>,
    scope: &Scope<'_>,
    notices: &mut Vec<Notice>,
) -> Result<Vec<Model>> {
    let input = scope.inputs.main.model();
    let mut model = match input {
        Some(input) => input.successor(),
        None => Model::from_store(&scope.inputs.main.name, &TensorMap::new())?,
    };
    let MetadataAndFiles { metadata, files } = metadata::gather(scope, notices)?;
    *model.tensors.metadata_mut() = metadata;
    if let Some(carried) = carried_files(scope) {
        model.files = carried;
    }
    let writes_config = files.iter().any(|(path, _)| path == "config.json");
    if !writes_config {
        model.hints.renamed_by = renamed_by(&made, scope);
    }
    for (path, content) in files {
        model.files.write(&path, content);
    }

    let default = dtypes::default(scope)?;
    dtypes::fix_by_policy(&mut made, scope, notices)?;
    dtypes::tell_of_rounding(&made, default.as_deref(), scope.inputs, notices);
    for OutputTensor { name, tensor, mut origin, natural, fixed } in made {
        if let Some(input) = input {
            let own_steps = origin.steps;
            origin = input.trace(&origin.sources);
            origin.steps.extend(own_steps);
        }
        model.tensors.insert(&name, tensor.clone())?;
        model.set_origin(&name, origin);
        model.set(&name, tensor, natural);
        if let Some(dtype) = fixed {
            model.fix_dtype(&name, dtype);
        }
    }
    model.hints.dtype = default.or_else(|| input?.hints.dtype.clone());
    add_hints(&mut model, scope)?;
    add_marks(&mut model, scope)?;

    let mut outputs = Vec::new();
    for folder in sub_folders(scope)? {
        outputs.extend(split_off(&mut model, folder)?);
    }
    outputs.insert(0, model);
    Ok(outputs)
}

/// The recipe, this or an earlier one, whose new names the input's config only happens to go with.
fn renamed_by(made: &[OutputTensor], scope: &Scope<'_>) -> Option<String> {
    if scope.section.carry.is_some() || scope.inputs.further.contains_key("config") {
        return None;
    }
    let input = scope.inputs.main.model()?;
    if made.iter().any(|tensor| input.get(&tensor.name).is_none()) {
        return Some(scope.recipe.name().to_owned());
    }
    input.hints.renamed_by.clone()
}

/// The files of the input that `carry` names.
fn carried_files(scope: &Scope<'_>) -> Option<Files> {
    let name = match &scope.section.carry {
        Some(chosen) => chosen.as_deref()?,
        None => MAIN,
    };
    let input = scope.inputs.get(name)?;
    match input.model() {
        Some(model) if name == MAIN => Some(model.files.own()),
        _ => input.folder.clone().map(Files::new),
    }
}

fn add_hints(model: &mut Model, scope: &Scope<'_>) -> Result<()> {
    let (section, hints) = (scope.section, &mut model.hints);
    hints.format = section.to.map(str::to_owned);
    if let Some(template) = &section.template
        && let Some(store) = scope.inputs.store(&template.input)
    {
        hints.wrap = store.as_model().and_then(|it| it.checkpoint().root.clone());
        if template.compare {
            hints.reference = Some((template.input.clone(), TensorMap::from_store(store)?));
        }
    }
    if let Some(key) = &section.wrap {
        hints.wrap = Some(scope.text(key)?);
    }
    if let Some(text) = &section.file {
        let name = scope.text(text)?;
        if name.contains('/') || <dyn Folder>::check_path(&name).is_err() {
            let message = format!("`{name}` is not a plain file name");
            return Err(text.place.error(message, "leave the folder to the output's path"));
        }
        hints.file = Some(name);
    }
    Ok(())
}

fn add_marks(model: &mut Model, scope: &Scope<'_>) -> Result<()> {
    for (mark, list) in &scope.section.marks {
        let parse = |list: &Val| -> Result<Vec<Pattern>> {
            list.as_list()?.iter().map(|pattern| Pattern::parse(pattern.as_text()?)).collect()
        };
        let mut marked = HashSet::new();
        for pattern in scope.eval_nullable(list, parse)?.unwrap_or_default() {
            for (name, _) in &model.tensors {
                if pattern.matches(name, &scope.inputs.limits)?.is_some() {
                    marked.insert(name.to_owned());
                }
            }
        }
        model.hints.marks.insert(mark.clone(), marked);
    }
    Ok(())
}

/// Moves the tensors called `folder/name` into an output of their own, if there are any.
fn split_off(main: &mut Model, folder: String) -> Result<Option<Model>> {
    let prefix = format!("{folder}/");
    let mut inner = main.successor();
    for (path, tensor) in &main.tensors {
        if let Some(name) = path.strip_prefix(&prefix) {
            inner.insert_from(name, tensor, main, path)?;
        }
    }
    if inner.tensors.is_empty() {
        return Ok(None);
    }
    main.tensors.retain(|name, _| !name.starts_with(&prefix));
    inner.hints.format.clone_from(&main.hints.format);
    inner.hints.dtype.clone_from(&main.hints.dtype);
    inner.hints.folder = Some(folder);
    Ok(Some(inner))
}
