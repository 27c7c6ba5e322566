//! The projector that goes beside a language model.

use tensorferry_llama_cpp::LlamaCpp;
use tensorferry_store::{DType, Model};
use tensorferry_target::{Request, Target};

/// The code of llama.cpp's note that the model has a projector, which the output lacks.
pub(crate) const LEFT_OUT: &str = "has-projector";

/// The request for `model`'s projector, if a recipe makes one. `request` is then the language model's.
pub(crate) fn split_off(model: &Model, request: &mut Request) -> Option<Request> {
    if !request.chooses_recipe {
        return None;
    }
    let mut projector = request.clone();
    projector.mmproj = true;
    // Whatever is wrong with the model is told when it is converted.
    let recipe = LlamaCpp.recipe(&mut model.clone(), &projector).ok()??;
    let language_recipe = LlamaCpp.recipe(&mut model.clone(), request).ok()??;

    // A recipe refuses a variable that it lacks, and a mistyped one must reach one of them.
    projector.set.retain(|(name, _)| recipe.has_variable(name));
    request
        .set
        .retain(|(name, _)| language_recipe.has_variable(name) || !recipe.has_variable(name));
    request.has_projector = true;

    // A projector is small and suffers from few bits, so it is not quantised.
    projector.dtype.take_if(|name| !name.parse().is_ok_and(DType::is_plain_float));
    projector.imatrix = None;
    projector.types_from = None;
    projector.target_size = None;
    projector.tensor_types.clear();
    projector.metadata.clear();
    Some(projector)
}

/// The name of its file. Both requests give the same, so it has no dtype in it.
pub(crate) fn file_name(request: &Request) -> String {
    let name = request.name.as_deref().unwrap_or("model");
    format!("mmproj-{}.gguf", Vec::from_iter(name.split_whitespace()).join("-"))
}
