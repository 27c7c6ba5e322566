//! What a recipe gives.

use tensorferry_store::{Error, Model, Notice, Result};

/// The checked result of a recipe. No tensor has been read yet.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The models that it makes: at least one. Each has its input's notices, and those below.
    pub outputs: Vec<Model>,
    /// The source tensors that a rule drops. Those of a further input are written `input:name`.
    pub dropped: Vec<String>,
    /// What was dropped, overridden or missing.
    pub notices: Vec<Notice>,
}

impl Plan {
    /// The one model that most recipes make. It is an error if this one makes several.
    pub fn into_model(self) -> Result<Model> {
        match <[Model; 1]>::try_from(self.outputs) {
            Ok([model]) => Ok(model),
            Err(outputs) => {
                let name = outputs.first().and_then(|output| output.recipes.last());
                let error = Error::invalid(format!("it makes {} models, not one", outputs.len()));
                let help = "write them to a folder, and go on with the one that you want";
                Err(error.in_file(name.map_or("recipe", String::as_str)).with_help(help))
            }
        }
    }
}
