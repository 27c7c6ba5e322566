//! The options, resolved once: parsed into types, and checked against each other.
//!
//! Nothing here looks at the model, so a mistake in the options is found before any work.

use std::path::Path;
use std::sync::Arc;

use tensorferry_quant::Imatrix;
use tensorferry_steps::Adapter;
use tensorferry_store::text::count;
use tensorferry_target::{ImatrixFile, Request, Target};

use super::{ConvertOptions, RecipeChoice, identity, same};
use crate::{Error, Format, Limits, Model, Opener, Recipe, Result};

/// What a conversion is to do, wherever its result goes.
#[derive(Clone)]
pub(super) struct Job<'a> {
    /// For the options that need no resolving.
    pub(super) options: &'a ConvertOptions,
    /// For adapters, and whatever else the options name.
    pub(super) opener: Opener,
    /// The recipes that the user named, in the order and the direction in which they run.
    pub(super) recipes: Vec<Recipe>,
    /// Whether the dtype is `same`.
    pub(super) keeps_scheme: bool,
    /// The adapters to merge and their scales, unless they are all those that the options name. One
    /// model of a pipeline has its shares of them.
    pub(super) shares: Option<Vec<(Adapter, f64)>>,
    /// What the target is asked, but for the dtype.
    request: Request,
}

impl<'a> Job<'a> {
    pub(super) fn resolve(options: &'a ConvertOptions, limits: &Limits) -> Result<Self> {
        let opener = options.opener.for_further_inputs(limits);
        let (mut recipes, chooses_recipe) = options.recipe.flatten()?;
        if options.reverse {
            recipes = recipes.iter().rev().map(Recipe::reverse).collect::<Result<_>>()?;
        }
        let mut request = Request::default();
        request.has_several_dtypes = options.dtype.as_ref().is_some_and(|all| all.contains(','));
        if let Some(path) = &options.imatrix {
            request.imatrix = Some(Arc::new(read_imatrix(path, &opener)?));
        }
        if let Some(path) = &options.types_from {
            request.types_from = Some(Arc::new(open_gguf(path, &opener)?));
        }
        request.name.clone_from(&options.name);
        request.is_sharded = options.max_shard_size.is_some();
        request.group_size = options.group_size;
        request.tensor_types.clone_from(&options.tensor_types);
        request.target_size = options.target_size;
        request.mmproj = options.mmproj;
        request.chooses_recipe = chooses_recipe;
        request.keeps_names = matches!(options.recipe, RecipeChoice::None);
        request.set.clone_from(&options.set);
        request.metadata.clone_from(&options.metadata);
        request.lora_scale = options.lora_scale;
        request.allow_overflow = options.allow_overflow;
        request.allowed.incomplete = options.allow_incomplete;
        request.allowed.inexact = options.allow_inexact;
        request.workers = options.writer.workers().clone();
        let mut job = Self { options, opener, recipes, keeps_scheme: false, shares: None, request };
        job.check()?;
        if same::is_asked_for(options) {
            same::check_options(options)?;
            job.keep_scheme();
        }
        Ok(job)
    }

    /// Makes it a copy, in which the input keeps its scheme and its layout.
    pub(super) fn keep_scheme(&mut self) {
        (self.keeps_scheme, self.request.chooses_recipe) = (true, false);
    }

    /// The same job with these adapters, at these scales.
    pub(super) fn with_adapters(&self, adapters: Vec<(Adapter, f64)>) -> Self {
        Self { shares: Some(adapters), ..self.clone() }
    }

    /// Gives it an importance matrix that is in no file.
    pub(super) fn use_matrix(&mut self, matrix: Arc<ImatrixFile>) {
        self.request.imatrix = Some(matrix);
    }

    /// What is asked of any target, without a dtype.
    pub(super) fn request(&self) -> &Request {
        &self.request
    }

    /// One request for each version of the model that `target` is to make.
    pub(super) fn requests(&self, target: &dyn Target) -> Result<Vec<Request>> {
        let Some(typed) = self.options.dtype.as_ref().filter(|_| !self.keeps_scheme) else {
            return Ok(vec![self.request.clone()]);
        };
        let mut requests: Vec<Request> = Vec::new();
        for name in typed.split(',') {
            let mut request = self.request.clone();
            request.dtype = Some(crate::targets::dtype(target, name)?.to_owned());
            if requests.iter().any(|earlier| earlier.dtype == request.dtype) {
                return Err(Error::invalid(format!(
                    "`options.dtype = {typed}` has `{}` twice",
                    name.trim()
                )));
            }
            requests.push(request);
        }
        Ok(requests)
    }

    fn check(&self) -> Result<()> {
        let options = self.options;
        let refuse = |message: &str, help: &str| Err(Error::invalid(message).with_help(help));
        let choosers = [
            ("`options.target_size`", options.target_size.is_some()),
            ("`options.types_from`", options.types_from.is_some()),
            ("`options.dtype`", options.dtype.is_some()),
        ];
        if let [(first, _), (second, _), ..] =
            Vec::from_iter(choosers.into_iter().filter(|it| it.1))[..]
        {
            let help = "leave out one of them; `options.tensor_types` fixes some tensors' types";
            return refuse(&format!("{first} and {second} both choose the types"), help);
        }
        if options.imatrix.is_some() && options.calibrate.is_some() {
            return refuse(
                "`options.calibrate` makes a matrix, and `options.imatrix` gives one",
                "leave out one of them",
            );
        }
        options.name.as_deref().map_or(Ok(()), identity::check_name)?;
        if options.lora_scale != 1.0 && options.lora.is_empty() && options.base.is_none() {
            return refuse(
                "`options.lora_scale` has no adapter to weigh",
                "name one with `options.lora`",
            );
        }
        let (scales, adapters) = (options.lora_scales.len(), options.lora.len());
        if scales != 0 && scales != adapters {
            let message =
                format!("there are {} for {}", count(scales, "scale"), count(adapters, "adapter"));
            return refuse(
                &message,
                "give one scale for all of `options.lora`, or one for each, in order",
            );
        }
        if !options.lora_scales.iter().all(|scale| scale.is_finite()) {
            return refuse("an adapter's scale is not a number", "give one such as 0.5");
        }
        if !options.average_weights.is_empty() && options.average.is_empty() {
            return refuse(
                "`options.average_weights` has no mean to weigh",
                "name more checkpoints with `options.average`",
            );
        }
        if options.base.is_some() && !options.lora.is_empty() {
            let help = "give the base as the input, and each adapter with `options.lora`";
            return refuse("`options.base` is for one adapter, which is the input", help);
        }
        if options.keep_values && options.max_shard_size.is_some() {
            let help = "leave out `options.keep_values` or `options.max_shard_size`";
            return refuse("shards have no place for values that are not tensors", help);
        }
        let ends_in_projector = self.recipes.last().is_some_and(Recipe::is_projector);
        if options.mmproj && !self.request.chooses_recipe && !ends_in_projector {
            let message =
                "`options.mmproj` chooses a projector's recipe, and `options.recipe` another";
            return refuse(message, "leave out one of them");
        }
        Ok(())
    }
}

fn open_gguf(path: &Path, opener: &Opener) -> Result<Model> {
    let model = opener.open(path)?;
    if Format::of(&model) != Some(Format::Gguf) {
        let error =
            Error::invalid("`options.types_from` copies the types of a GGUF, and this is none");
        return Err(error
            .in_file(model.path())
            .with_help("name one .gguf file, or the first of its parts"));
    }
    Ok(model)
}

/// Reads either of llama-imatrix's forms, whatever the file is called.
fn read_imatrix(path: &Path, opener: &Opener) -> Result<ImatrixFile> {
    let (source, limits) = (opener.open_file(path)?, opener.limits());
    let path = source.name().to_owned();
    let entries = match Format::detect(&source)? {
        Some(_) => Imatrix::from_store(&opener.open_source(source)?, limits),
        None => Imatrix::from_dat(source, limits),
    };
    Ok(ImatrixFile { entries: entries.map_err(|error| error.in_file(&path))?, path })
}
