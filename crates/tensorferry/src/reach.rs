//! The runtimes that a folder's model can be converted for, as far as its config tells.

use tensorferry_compare::Overview;

use crate::Model;
use crate::targets::{self, Diffusers, Request, Target, Transformers};

/// A recipe that takes any model, as vLLM's does, says by this variable whether it knows one.
const IS_KNOWN: &str = "is_known";

/// Fills in the targets of `overview`, which is that of `model`. No conversion is planned, since
/// that takes seconds for a large model.
pub(crate) fn add_targets(overview: &mut Overview, model: &Model) {
    for &target in targets::ALL {
        let mut model = match target.component(model) {
            Ok(component) => component.unwrap_or(model).clone(),
            Err(_) => continue,
        };
        let needs_no_recipe = if target.name() == Transformers.name() {
            overview.architecture.is_some()
        } else if target.name() == Diffusers.name() && !model.components.is_empty() {
            true
        } else {
            target.has_layout_of(&model)
        };
        if needs_no_recipe || knows(target, &mut model) {
            overview.targets.push(target.name());
        }
        overview.projector |= model.notices.iter().any(|notice| notice.code() == "has-projector");
    }
}

fn knows(target: &dyn Target, model: &mut Model) -> bool {
    let request = Request::default();
    match target.recipe(model, &request) {
        Ok(Some(recipe)) => {
            matches!(recipe.flag(IS_KNOWN, &request.inputs(model)), Ok(None | Some(true)))
        }
        // The others would write any tensors as they are, though their runtimes could not run them.
        Ok(None) => target.name() == Diffusers.name(),
        Err(_) => false,
    }
}
