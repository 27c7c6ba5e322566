//! Running a conversion's recipes, one after another.
//!
//! The user's own come first. Then, unless they named only those, come the built-in ones: one out of
//! the layout of the runtime that the input was for, and one into the target's. A GGUF that goes to
//! another runtime has both.
//!
//! Variables and further inputs are given once for the whole chain. Each recipe takes those that it
//! declares, and the last takes whatever no other did, so that it refuses a mistyped one.

use tensorferry_remap::{Input, InputKind, Plan};
use tensorferry_steps::Adapter;
use tensorferry_store::Folder;
use tensorferry_target::{Request, Target};

use super::adapters;
use super::job::Job;
use crate::{Error, Model, Recipe, Result, targets};

/// One model on its way through the steps and the recipes.
#[derive(Clone)]
pub(super) struct Chain<'a> {
    pub(super) job: &'a Job<'a>,
    pub(super) target: &'a dyn Target,
    /// What the target will be asked.
    pub(super) request: Request,
    /// The adapter that is the conversion's input, where the model is its base.
    pub(super) adapter: Option<&'a Model>,
    /// Whether the output can hold a whole model: its config and tokenizer too.
    pub(super) wants_whole_model: bool,
    /// The adapters that fit only after the next recipe, which is a reverse one, and their scales.
    pub(super) unmerged: Vec<(Adapter, f64)>,
    /// Whether adapters or a mean change a base that was quantised.
    pub(super) changes_codes: bool,
    /// Whether one was merged that has the layout of the base's runtime, and so was trained in that.
    pub(super) has_native_adapter: bool,
    done: Vec<Recipe>,
}

impl<'a> Chain<'a> {
    pub(super) fn new(job: &'a Job<'a>, target: &'a dyn Target, request: Request) -> Self {
        Self {
            job,
            target,
            request,
            adapter: None,
            wants_whole_model: false,
            unmerged: Vec::new(),
            changes_codes: false,
            has_native_adapter: false,
            done: Vec::new(),
        }
    }

    /// Whether the first recipe to see the model is a built-in one that is chosen for it.
    pub(super) fn chooses_first_recipe(&self) -> bool {
        self.request.chooses_recipe && self.job.recipes.is_empty()
    }

    /// Runs a recipe that others will follow.
    pub(super) fn run_early(&mut self, recipe: &Recipe, model: Model) -> Result<Model> {
        self.run_one(recipe, model, false)?.into_model()
    }

    /// Runs all the recipes. The last may make several models.
    pub(super) fn run(&mut self, mut model: Model) -> Result<Vec<Model>> {
        let job = self.job;
        if !self.request.chooses_recipe
            && let Some((last, earlier)) = job.recipes.split_last()
        {
            for recipe in earlier {
                model = self.run_early(recipe, model)?;
            }
            return Ok(self.run_one(last, model, true)?.outputs);
        }
        for recipe in &job.recipes {
            model = self.run_early(recipe, model)?;
        }
        if self.request.chooses_recipe {
            if let Some(recipe) = self.reverse_recipe(&model)? {
                if !self.target.needs_architecture() {
                    return Ok(self.run_one(&recipe, model, true)?.outputs);
                }
                model = self.run_early(&recipe, model)?;
            }
            if let Some(recipe) = self.target.recipe(&mut model, &self.request)? {
                return Ok(self.run_one(&recipe, model, true)?.outputs);
            }
        }
        self.check_nothing_is_left()?;
        Ok(vec![model])
    }

    /// The recipe out of another runtime's layout, if the model has one and the output needs that.
    pub(super) fn reverse_recipe(&self, model: &Model) -> Result<Option<Recipe>> {
        if self.target.takes_as_it_is(model) {
            return Ok(None);
        }
        let Some(runtime) = runtime_of(model) else { return Ok(None) };
        let is_needed = self.job.options.reverse || self.target.needs_architecture();
        if !is_needed && !runtime.is_reversed_for(self.wants_whole_model) {
            return Ok(None);
        }
        runtime.reverse_recipe(model, &self.request)
    }

    fn run_one(&mut self, recipe: &Recipe, mut model: Model, is_last: bool) -> Result<Plan> {
        if let Some(runtime) = runtime_of(&model)
            && recipe.format() != Some(runtime.format())
        {
            // The recipe makes a config from the metadata, so the user's changes have to come first.
            self.request.edit_metadata(&mut model, runtime.key_types())?;
            self.request.metadata.retain(|edit| !edit.removes());
            model = runtime.prepare_for(recipe, model)?;
        }
        let further = self.open_further_inputs(recipe, &mut model, is_last)?;
        for name in recipe.sub_folders(&self.request.inputs(&model), &self.job.options.builtins)? {
            if let Some(inner) = self.job.opener.open_sub_folder(&model, &name)? {
                model.adopt(&inner)?;
            }
        }

        let mut inputs = self.request.inputs(&model);
        for (name, input, weights) in &further {
            let mut input: Input<'_> = input.clone();
            if let Some(weights) = weights {
                input = input.with_store(weights);
            }
            inputs = inputs.with(*name, input);
        }
        for (name, value) in &self.request.set {
            if self.is_for(recipe, is_last, |recipe| recipe.has_variable(name)) {
                inputs = inputs.set(name, value);
            }
        }
        let mut plan = recipe.run(&inputs, &self.job.options.builtins)?;
        if self.has_native_adapter {
            let flaw = adapters::trained_on_another(&plan.notices);
            self.request
                .allowed
                .check(flaw.as_slice())
                .map_err(|error| error.in_file(model.path()))?;
        }
        for (adapter, scale) in std::mem::take(&mut self.unmerged) {
            plan.outputs[0] =
                adapters::merge_one(plan.outputs[0].clone(), &adapter, scale, self.job)?;
        }
        self.done.push(recipe.clone());
        Ok(plan)
    }

    /// Whether `recipe` gets a variable or an input, given which recipes declare that.
    fn is_for(&self, recipe: &Recipe, is_last: bool, declares: impl Fn(&Recipe) -> bool) -> bool {
        declares(recipe) || (is_last && !self.done.iter().any(declares))
    }

    /// Each one's name, and its weights apart from it, since it will borrow them.
    fn open_further_inputs(
        &self,
        recipe: &Recipe,
        model: &mut Model,
        is_last: bool,
    ) -> Result<Vec<(&'a str, Input<'static>, Option<Model>)>> {
        let mut further: Vec<(&str, _, _)> = Vec::new();
        for (name, path) in &self.job.options.with {
            if further.iter().any(|(earlier, ..)| earlier == name) {
                return Err(Error::invalid(format!("the input `{name}` is given twice")));
            }
            let (input, weights) = match kind_of_input(recipe, name) {
                // The model has it by now, with the changes that the steps made.
                Some(InputKind::Json) | None if name == "config" => {
                    let config = model.files.open("config.json")?;
                    (config.into_iter().fold(Input::new(name), Input::with_file), None)
                }
                Some(kind) => self.job.opener.open_input(path, kind)?,
                None if self.is_for(recipe, is_last, |it| kind_of_input(it, name).is_some()) => {
                    (Input::new(name), None)
                }
                None => continue,
            };
            if let Some(weights) = &weights {
                model.adopt_notices(name, weights);
            }
            further.push((name, input, weights));
        }
        Ok(further)
    }

    /// With no recipe at the end to refuse them, options for a recipe would be lost in silence.
    fn check_nothing_is_left(&self) -> Result<()> {
        let options = self.job.options;
        let is_set = |name: &str| self.done.iter().any(|recipe| recipe.has_variable(name));
        let is_read = |name: &str| {
            name == "config" || self.done.iter().any(|it| kind_of_input(it, name).is_some())
        };
        if (!options.reverse || !self.done.is_empty())
            && options.set.iter().all(|(name, _)| is_set(name))
            && options.with.iter().all(|(name, _)| is_read(name))
        {
            return Ok(());
        }
        let message = "`options.reverse`, `options.with` and `options.set` are for a recipe, and this conversion has none that takes them";
        Err(Error::invalid(message).with_help("name one with `options.recipe`"))
    }
}

/// The runtime whose own layout the model has, if it has not that of transformers.
pub(super) fn runtime_of(model: &Model) -> Option<&'static dyn Target> {
    targets::ALL.iter().copied().find(|target| target.has_layout_of(model))
}

fn kind_of_input(recipe: &Recipe, name: &str) -> Option<InputKind> {
    Some(recipe.inputs().find(|spec| spec.name == name)?.kind)
}
