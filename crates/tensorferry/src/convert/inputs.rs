//! From the options to what a recipe is given.

use indexmap::IndexMap;
use tensorferry_remap::{Input, InputKind, Inputs};

use super::{ConvertOptions, choose};
use crate::{Checkpoint, Error, Model, Notice, Recipe, Result, TensorStore};

/// A recipe's further inputs, by name.
pub(super) type Further = IndexMap<String, (Input<'static>, Option<Checkpoint>)>;

pub(super) fn open_further(
    model: &Model,
    recipe: Option<&Recipe>,
    options: &ConvertOptions,
    notices: &mut Vec<Notice>,
) -> Result<Further> {
    let mut further = Further::new();
    for (name, path) in &options.with {
        let declared = recipe
            .and_then(|recipe| recipe.inputs().find(|spec| spec.name == *name))
            .map(|spec| spec.kind);
        // An input that the recipe does not declare is left for it to refuse.
        let (mut input, checkpoint) =
            match declared.or((name == "config").then_some(InputKind::Json)) {
                Some(kind) => model.opener.open_input(path, kind)?,
                None => (Input::new(name), None),
            };
        if let Some(checkpoint) = &checkpoint {
            input.root.clone_from(&checkpoint.root);
            notices.extend(checkpoint.notices.iter().cloned().map(|mut notice| {
                notice.message = format!("in `{name}`: {}", notice.message);
                notice
            }));
        }
        if further.insert(name.clone(), (input, checkpoint)).is_some() {
            return Err(Error::invalid(format!("the input `{name}` is given twice")));
        }
    }
    Ok(further)
}

pub(super) fn gather<'a>(
    main: Input<'a>,
    further: &'a Further,
    options: &ConvertOptions,
) -> Inputs<'a> {
    let mut inputs = Inputs::new(main)
        .allow_incomplete(options.allow_incomplete)
        .allow_overflow(options.allow_overflow);
    for (name, (input, checkpoint)) in further {
        let mut input: Input<'a> = input.clone();
        input.store = checkpoint.as_ref().map(|checkpoint| checkpoint as &dyn TensorStore);
        inputs = inputs.with(name, input);
    }
    inputs = options.set.iter().fold(inputs, |inputs, (name, value)| inputs.set(name, value));
    options.dtype.iter().fold(inputs, |inputs, name| inputs.dtype(choose::dtype_name(name)))
}
