//! The built-in recipes from a base's layout to that of an adapter, and back.
//!
//! Every runtime's recipes start from transformers' layout, so a route has one leg, or two if the base
//! and the adapter are for different runtimes.

use tensorferry_remap::{Builtins, Inputs};
use tensorferry_steps::adapter::{Recipes, Scope};
use tensorferry_target::Request;

use super::chain::runtime_of;
use crate::{Error, Model, Recipe, Result, targets};

/// The variable with which a reverse recipe leaves the tokenizer out.
const WRITES_TOKENIZER: &str = "writes_tokenizer";

pub(super) struct Route<'a> {
    legs: Vec<Leg>,
    request: Request,
    builtins: &'a Builtins,
}

struct Leg {
    there: Recipe,
    back: Recipe,
}

impl<'a> Route<'a> {
    /// From `base` to the layout of `runtime`, or else of transformers. There is none if `base` has
    /// that, or has kept the names that it had there.
    pub(super) fn new(
        base: &Model,
        runtime: Option<&str>,
        builtins: &'a Builtins,
    ) -> Result<Option<Self>> {
        let own = runtime_of(base);
        if own.map(|own| own.name()) == runtime {
            return Ok(None);
        }
        let mut request = Request::default();
        request.chooses_recipe = true;
        // The base is as exact as it is, whatever the recipes say of its runtime.
        request.allowed.inexact = true;
        request.allowed.incomplete = true;
        let mut route = Self { legs: Vec::new(), request, builtins };
        if let Some(own) = own
            && let Some(there) = own.reverse_recipe(base, &route.request)?
        {
            // What comes back may look like another kind of model, as a reranker does.
            route.legs.push(Leg { back: Recipe::built_in(there.name())?, there });
        }
        if let Some(target) = targets::ALL.iter().find(|target| Some(target.name()) == runtime) {
            let mut plain = route.reverse(base, Scope::Tensors)?;
            if let Some(there) = target.recipe(&mut plain, &route.request)? {
                route.legs.push(Leg { back: there.reverse()?, there });
            }
        }
        Ok(Some(route).filter(|route| !route.legs.is_empty()))
    }

    /// The recipe's output as one model, with those of its sub-folders in it.
    fn run(&self, recipe: &Recipe, inputs: &Inputs<'_>) -> Result<Model> {
        let mut outputs = recipe.run(inputs, self.builtins)?.outputs;
        let mut model = outputs.remove(0);
        for mut inner in outputs {
            inner.name = inner.hints.folder.take().unwrap_or(inner.name);
            inner.notices.clear();
            model.adopt(&inner)?;
        }
        Ok(model)
    }

    /// A recipe may look tokens up even for its tensors, so the tokenizer is converted if it can be.
    fn run_for(&self, recipe: &Recipe, model: &Model, scope: Scope) -> Result<Model> {
        let inputs = self.request.inputs(model);
        let whole = self.run(recipe, &inputs);
        if whole.is_ok() || scope == Scope::Whole {
            return whole;
        }
        match recipe.has_variable(WRITES_TOKENIZER) {
            true => self.run(recipe, &inputs.set(WRITES_TOKENIZER, "false")),
            false => self.run(recipe, &inputs.only_tensors(true)).or(whole),
        }
    }
}

impl Recipes for Route<'_> {
    fn reverse(&self, base: &Model, scope: Scope) -> Result<Model> {
        let mut model = base.clone();
        for leg in &self.legs {
            model = self.run_for(&leg.there, &model, scope).map_err(|error| {
                let message =
                    format!("to take this adapter it must be converted back: {}", error.message());
                let help = "merge into the model that it was made from";
                Error::new(error.kind(), message).in_file(base.path()).with_help(help)
            })?;
        }
        Ok(model)
    }

    fn forward(&self, plain: &Model, scope: Scope) -> Result<Model> {
        let mut model = plain.clone();
        for leg in self.legs.iter().rev() {
            let converted = match leg.back.is_reversed() {
                true => self.run_for(&leg.back, &model, scope),
                false => {
                    let inputs = self.request.inputs(&model).only_tensors(scope == Scope::Tensors);
                    self.run(&leg.back, &inputs)
                }
            };
            let help = "merge the adapter into a folder, ending in /, and convert that";
            model = converted.map_err(|error| error.with_help(help))?;
        }
        Ok(model)
    }
}
