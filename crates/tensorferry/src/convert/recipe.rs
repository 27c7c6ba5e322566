//! Bringing a recipe together with its inputs, and running it.

use indexmap::IndexMap;
use tensorferry_remap::{Input, InputKind, Inputs, Plan, RuleBuilder};
use tensorferry_store::Folder;

use super::choose;
use super::request::{Precision, Request};
use crate::builtins::mix;
use crate::open::pipeline::within;
use crate::{Checkpoint, Error, Model, Notice, Recipe, Result, TensorStore};

/// A prepared model, the recipe for it if there is one, and that recipe's further inputs.
pub(super) struct Job<'a> {
    pub(super) request: &'a Request<'a>,
    pub(super) model: Model,
    pub(super) recipe: Option<Recipe>,
    /// By name. A checkpoint is apart from its input, because that will borrow it.
    further: IndexMap<String, (Input<'static>, Option<Checkpoint>)>,
}

impl<'a> Job<'a> {
    /// Chooses the recipe, and opens what it needs. What is to be said joins the model's notices.
    pub(super) fn new(model: Model, request: &'a Request<'a>) -> Result<Self> {
        let mut job =
            Self { request, model, recipe: request.recipe.clone(), further: IndexMap::new() };
        let mut notices = Vec::new();
        if request.is_automatic {
            job.recipe = choose::automatic(&job.model, &job.inputs(), request, &mut notices)?;
        }
        job.open_further_inputs(&mut notices)?;
        if job.is_way_back() {
            // The config is made from the metadata, so the edits have to come first.
            let metadata = job.model.contents.checkpoint.tensors.metadata_mut();
            for edit in &request.options.metadata {
                edit.apply(metadata, true, &mut notices)?;
            }
        }
        job.model.contents.checkpoint.notices.extend(notices);
        job.open_sub_folders()?;
        Ok(job)
    }

    /// Whether a recipe is to turn a GGUF into something else.
    pub(super) fn is_way_back(&self) -> bool {
        let leaves_gguf = |recipe: &Recipe| recipe.format() != Some("gguf");
        self.model.checkpoint().format == "gguf" && self.recipe.as_ref().is_some_and(leaves_gguf)
    }

    /// Runs the recipe. No tensor is read.
    pub(super) fn run(&self, precision: Option<&Precision>) -> Result<Plan> {
        let mut inputs = self.inputs();
        if let Some(precision) = precision {
            inputs = inputs.dtype(&precision.name);
        }
        match &self.recipe {
            Some(recipe) => recipe.apply(&inputs, &self.request.builtins),
            None => self.keep_everything(&inputs),
        }
    }

    /// The files of the input called `name`; `input` is the main one.
    pub(super) fn folder(&self, name: &str) -> Option<&dyn Folder> {
        match self.further.get(name) {
            Some((input, _)) => input.folder.as_deref(),
            None if name == "input" => self.model.own_folder(),
            None => None,
        }
    }

    /// The weights of the further input called `name`.
    pub(super) fn checkpoint(&self, name: &str) -> Option<&Checkpoint> {
        self.further.get(name)?.1.as_ref()
    }

    fn inputs(&self) -> Inputs<'_> {
        let options = self.request.options;
        let mut inputs = Inputs::new(self.model.as_input())
            .allow_incomplete(options.allow_incomplete)
            .allow_overflow(options.allow_overflow)
            .limits(self.model.limits().clone());
        for (name, (input, checkpoint)) in &self.further {
            let mut input: Input<'_> = input.clone();
            input.store = checkpoint.as_ref().map(|checkpoint| checkpoint as &dyn TensorStore);
            inputs = inputs.with(name, input);
        }
        for (name, value) in &options.set {
            if !self.request.spent.contains(&name.as_str()) {
                inputs = inputs.set(name, value);
            }
        }
        inputs
    }

    fn open_further_inputs(&mut self, notices: &mut Vec<Notice>) -> Result<()> {
        for (name, path) in &self.request.options.with {
            if self.request.spent.contains(&name.as_str()) {
                continue;
            }
            let mut declared = self.recipe.iter().flat_map(Recipe::inputs);
            let kind = declared.find(|spec| spec.name == *name).map(|spec| spec.kind);
            let (mut input, checkpoint) = match kind {
                // The model has it by now, with the changes that the steps made.
                Some(InputKind::Json) | None if name == "config" => {
                    let config = self.model.contents.files().open("config.json")?;
                    (config.into_iter().fold(Input::new(name), Input::with_file), None)
                }
                Some(kind) => self.model.opener.open_input(path, kind)?,
                // It is left for the recipe to refuse.
                None => (Input::new(name), None),
            };
            if let Some(checkpoint) = &checkpoint {
                input.root.clone_from(&checkpoint.root);
                notices.extend(within(name, &checkpoint.notices));
            }
            if self.further.insert(name.clone(), (input, checkpoint)).is_some() {
                return Err(Error::invalid(format!("the input `{name}` is given twice")));
            }
        }
        Ok(())
    }

    fn open_sub_folders(&mut self) -> Result<()> {
        let Some(recipe) = &self.recipe else { return Ok(()) };
        for name in recipe.sub_folders(&self.inputs(), &self.request.builtins)? {
            if let Some(inner) = self.model.open_sub_folder(&name)? {
                self.model.adopt(&inner)?;
            }
        }
        Ok(())
    }

    /// Runs the recipe that changes no name, so that dtypes are chosen in one place.
    fn keep_everything(&self, inputs: &Inputs<'_>) -> Result<Plan> {
        let (request, options) = (self.request, self.request.options);
        let has_inputs = self.further.keys().any(|name| name != "config");
        if options.reverse || has_inputs || !options.set.is_empty() {
            let message =
                "`--reverse`, `--with` and `--set` are for a recipe, and this conversion has none";
            let help = "name one with `--recipe`; `tensorferry recipes` lists them";
            return Err(Error::invalid(message).with_help(help));
        }
        let mut builtins = request.builtins.clone();
        if request.is_automatic
            && request.format()?.is_ggml_family()
            && mix::is_for_llama_cpp(&self.model)
        {
            builtins = mix::with_halves_for_llama_cpp(builtins);
        }
        Recipe::builder().rule(RuleBuilder::new("*").optional()).build()?.apply(inputs, &builtins)
    }
}
