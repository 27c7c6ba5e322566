//! The dtype `same`: the output keeps the input's scheme, and the bytes of all that did not change.
//!
//! Such a conversion is a copy, with no recipe and no target of its own. Only the steps that change
//! weights see them dequantised.

use tensorferry_steps as steps;
use tensorferry_target::Target;

use super::chain::Chain;
use super::{ConvertOptions, RecipeChoice};
use crate::{Error, Format, Model, Result};

/// What `options.dtype` says for it.
pub(super) const SAME: &str = "same";

/// Whether `options` ask for it.
pub(super) fn is_asked_for(options: &ConvertOptions) -> bool {
    options.dtype.as_ref().is_some_and(|dtype| dtype.trim().eq_ignore_ascii_case(SAME))
}

/// Whether they ask for it where a runtime would keep the dtypes of `model` anyway, and has a layout
/// to give it.
pub(super) fn is_needless(model: &Model, options: &ConvertOptions) -> bool {
    let converts =
        |target: &dyn Target| !target.schemes().is_empty() && !target.has_layout_of(model);
    is_asked_for(options)
        && options.base.is_none()
        && options.target.is_some_and(converts)
        && !steps::has_codes(model)
}

/// Whether they ask for nothing but a runtime that runs `model` as it is quantised.
pub(super) fn is_implied(model: &Model, options: &ConvertOptions) -> bool {
    let Some(target) = options.target else { return false };
    let is_copy =
        options.dtype.is_none() && !changes_weights(options) && check_options(options).is_ok();
    let method = || steps::quantisation_method(model).ok().flatten();
    is_copy && method().is_some_and(|method| target.schemes().contains(&&*method))
}

pub(super) fn changes_weights(options: &ConvertOptions) -> bool {
    !options.lora.is_empty() || options.base.is_some() || !options.average.is_empty()
}

/// Refuses the options that would choose types or layouts too.
pub(super) fn check_options(options: &ConvertOptions) -> Result<()> {
    let has_recipe = !matches!(options.recipe, RecipeChoice::Automatic | RecipeChoice::None);
    let conflicts = [
        ("`options.dequantize`", options.dequantize),
        ("`options.recipe`", has_recipe || options.reverse),
        ("`options.mmproj`", options.mmproj),
        ("`options.group_size`", options.group_size.is_some()),
        ("`options.imatrix`", options.imatrix.is_some()),
        ("`options.calibrate`", options.calibrate.is_some()),
        ("`options.tensor_types`", !options.tensor_types.is_empty()),
        ("`options.types_from`", options.types_from.is_some()),
        ("`options.target_size`", options.target_size.is_some()),
    ];
    match conflicts.into_iter().find(|(_, is_given)| *is_given) {
        Some((option, _)) => Err(Error::invalid(format!(
            "`options.dtype = same` keeps the input's types and layout, and {option} would change them"
        ))
        .with_help("leave out one of them")),
        None => Ok(()),
    }
}

/// The step that fails unless the output can be what `model` is.
pub(super) fn check_output(model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    if !chain.job.keeps_scheme {
        return Ok(model);
    }
    let method = steps::quantisation_method(&model)?;
    let is_gguf = Format::of(&model) == Some(Format::Gguf);
    let runs_it = |target: &dyn Target| match &method {
        Some(method) => target.schemes().contains(&&**method),
        None => target.has_layout_of(&model) || !target.needs_architecture(),
    };
    let output = match chain.job.options.target {
        Some(target) if !runs_it(target) => target.name(),
        _ if is_gguf != (chain.request.format == Format::Gguf.name()) => &chain.request.format,
        _ => return Ok(model),
    };
    let own = method.unwrap_or_else(|| model.checkpoint().format.to_string());
    let error = Error::invalid(format!(
        "`options.dtype = same` would keep it {own}, which an output for {output} cannot be"
    ));
    Err(error
        .in_file(model.path())
        .with_help("name one of the output's own dtypes, or write what the input is"))
}
