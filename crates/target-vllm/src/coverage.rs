//! Refusing to call a model quantised when the recipes know too few of its layers.

use tensorferry_store::text::folded_list;
use tensorferry_store::{Error, Model, Result};
use tensorferry_target::Request;
use tensorferry_target::packing::{FLOATS, LINEAR, PLAIN};

use crate::modules::is_number;

/// Fails if no weight may be quantised, or if all are to be and most of those in the numbered
/// layers have no mark.
pub(crate) fn check(model: &Model, request: &Request) -> Result<()> {
    let (mut linear, mut unmarked, mut names) = (0u128, 0u128, Vec::new());
    for (name, tensor) in model.tensors.iter().filter(|(_, tensor)| tensor.shape().len() > 1) {
        if model.has_mark(name, PLAIN) {
            continue;
        } else if model.has_mark(name, LINEAR) {
            linear += u128::from(tensor.element_count());
        } else if name.split('.').any(is_number) {
            unmarked += u128::from(tensor.element_count());
            names.push(name);
        }
    }

    let is_float = |dtype: &str| FLOATS.iter().any(|float| float.name() == dtype);
    let is_for_all =
        request.target_size.is_some() || request.dtype.as_deref().is_some_and(|it| !is_float(it));
    // A recipe that is for no runtime gets the general advice.
    let has_marks = model.hints.marks.contains_key(LINEAR);
    let error = if linear == 0 && has_marks && request.quantises() {
        let config = model.config()?.unwrap_or_default();
        let kind = config["model_type"].as_str().unwrap_or("model");
        let help = "if vLLM's loader for it is like Llama's, `options.set = is_known=true` goes by \
                    the layers' names";
        Error::unsupported(format!(
            "no recipe knows which layers of this {kind} vLLM takes quantised"
        ))
        .with_help(help)
    } else if linear > 0 && unmarked > linear && is_for_all {
        let message = format!(
            "most of the model would stay plain, as no recipe says that vLLM takes these quantised: {}",
            folded_list(names)
        );
        Error::unsupported(message).with_help(
            "add them to `linear_names` in a recipe that extends `vllm`, or quantise the others \
             with `options.tensor_types` alone",
        )
    } else {
        return Ok(());
    };
    Err(error.in_file(model.path()))
}
