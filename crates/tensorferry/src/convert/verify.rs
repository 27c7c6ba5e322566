//! Verifying a conversion: making the source into what the result should be, and comparing the two.

use tensorferry_compare::{Sides, Stored, Verdict, Views, lone_names};
use tensorferry_steps::{Adapter, has_codes};
use tensorferry_store::Folder;
use tensorferry_store::text::list;
use tensorferry_target::{Request, Target};

use super::chain::{Chain, runtime_of};
use super::job::Job;
use super::{adapters, pipeline};
use crate::targets::{self, Diffusers, LlamaCpp, Transformers, Vllm, WhisperCpp};
use crate::{ConvertOptions, Error, Format, Model, Result, TensorStore};

const SCHEDULER: &str = "scheduler/scheduler_config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";

/// The dtype that the recipes are told of, and the layout in which the models are compared.
type Attempt = (Option<&'static str>, Layout);

/// A dtype may change what a recipe writes, and another tool may lay a model out in another way
/// that the runtime reads.
const OTHER_LAYOUTS: [Attempt; 2] = [(Some("f32"), Layout::AsItIs), (Some("f32"), Layout::Usual)];

/// Whether `result` is `source`, converted: each tensor within what its type explains, and with the
/// same settings, tokenizer and chat template. Any tool may have made it.
///
/// `options` say how the one was to be made from the other, such as with which adapters and recipes.
/// The runtime and the types are those that `result` has.
pub fn verify(source: &Model, result: &Model, options: &ConvertOptions) -> Result<Verdict> {
    let mut options = options.clone();
    options.mmproj |=
        result.metadata().get("general.architecture").is_some_and(|it| it.as_str() == Some("clip"));
    if let Some(base) = options.base.take_if(|_| Adapter::read(result).is_err()) {
        // The runtime takes no adapters, so this one was merged.
        options.lora.push(source.path().into());
        return verify(&options.opener.open(base)?, result, &options);
    }
    let job = Job::resolve(&options, &source.limits)?;
    if source.components.is_empty() && result.components.is_empty() {
        return verify_model(source, result, &job);
    }
    let names = |model: &Model| list(model.components.iter().map(|it| &it.name));
    if names(source) != names(result) {
        let pipeline = if source.components.is_empty() { result } else { source };
        let error = Error::invalid("a pipeline is verified only against one with the same models");
        return Err(error
            .in_file(pipeline.path())
            .with_help(format!("name one of the folders in it: {}", names(pipeline))));
    }
    let mut whole = source.clone();
    let mut shares = pipeline::share_out(&adapters::all(None, &job)?, &mut whole)?;
    job.request().accept(whole)?;
    let mut verdicts = Vec::new();
    for (source, result) in source.components.iter().zip(&result.components) {
        let job = job.with_adapters(shares.remove(&source.name).unwrap_or_default());
        verdicts.push((&*source.name, verify_model(source, result, &job)?));
    }
    let [source, result] =
        [source, result].map(|it| with_config_from(it.successor(), it, SCHEDULER));
    verdicts.push(("scheduler", verify_model(&source?, &result?, &job.with_adapters(Vec::new()))?));
    Ok(Verdict::of_components(verdicts))
}

/// `model` with the file at `path` in `holder` as its config, so that it is compared like one.
fn with_config_from(mut model: Model, holder: &Model, path: &str) -> Result<Model> {
    if let Some(file) = holder.files.own().open(path)? {
        model.files.replace("config.json", file);
    }
    Ok(model)
}

fn verify_model(source: &Model, result: &Model, job: &Job<'_>) -> Result<Verdict> {
    let options = job.options;
    let target = options.target.unwrap_or_else(|| runtime_for(result, options));
    let (found, stored) = Stored::unpack(result)?;
    let has_config = result.own_config().is_ok_and(|config| config.is_some());

    let convert = |(dtype, layout): Attempt, job: &Job<'_>| {
        layout.of_source(expect(source, target, dtype, has_config, job)?, target)
    };
    let (mut attempt, mut found) = ((None, Layout::AsItIs), found);
    let mut expected = convert(attempt, job)?;
    if lone_names(&expected, &found).next().is_some() {
        for other in OTHER_LAYOUTS {
            if let (Ok(a), Ok(b)) =
                (convert(other, job), other.1.of_result(&found, target, options))
                && lone_names(&a, &b).next().is_none()
            {
                (attempt, expected, found) = (other, a, b);
                break;
            }
        }
    }
    let mut unmerged = Vec::new();
    let all = adapters::all(None, job)?;
    for index in 0..all.len() {
        let mut others = all.clone();
        let name = others.remove(index).0.source.name;
        // A model that has its head from an adapter is none without that.
        unmerged.extend(convert(attempt, &job.with_adapters(others)).map(|it| (name, it)));
    }
    if options.base.is_some() {
        expected = with_config_from(expected.clone(), &expected, ADAPTER_CONFIG)?;
        found = with_config_from(found, result, ADAPTER_CONFIG)?;
    }

    let are_in_metadata = matches!(Format::of(result), Some(Format::Gguf | Format::Ggml));
    let other_form = |model: &Model| other_form(model.clone(), are_in_metadata);
    let sides = Sides {
        expected: &expected,
        unmerged: &unmerged,
        source_has_codes: has_codes(source),
        found: &found,
        stored: &stored,
    };
    tensorferry_compare::verify(
        sides,
        Views { are_in_metadata, other_form: &other_form },
        options.writer.workers(),
    )
}

/// The runtime that `result` is for.
fn runtime_for(result: &Model, options: &ConvertOptions) -> &'static dyn Target {
    if options.base.is_some()
        && let Ok(Adapter { runtime: Some(name), is_for_pipeline, .. }) = Adapter::read(result)
    {
        let is_comfyuis = result.names().any(|name| name.starts_with("diffusion_model."));
        return match targets::named(name) {
            Some(runtime) if is_comfyuis || !is_for_pipeline => runtime,
            _ => &Diffusers,
        };
    }
    match runtime_of(result) {
        Some(runtime) => runtime,
        None if Format::of(result) == Some(Format::Ggml) => &WhisperCpp,
        None if matches!(result.own_config(), Ok(Some(config)) if config["_class_name"].is_string()) => {
            &Diffusers
        }
        None => &Transformers,
    }
}

/// What converting `source` gives before it is rounded.
fn expect(
    source: &Model,
    target: &dyn Target,
    dtype: Option<&str>,
    wants_whole_model: bool,
    job: &Job<'_>,
) -> Result<Model> {
    let mut request = job.request().clone();
    // This also has a quantised source unpacked, where the runtime could copy it.
    let is_plain = target.name() == Transformers.name();
    request.dtype = dtype.or(Some("f32").filter(|_| is_plain)).map(str::to_owned);
    let mut chain = Chain::new(job, target, request);
    chain.wants_whole_model = wants_whole_model;
    if let Some(adapter) = super::as_adapter(source, &chain)? {
        return Ok(adapter);
    }
    let model = super::prepare(source, &mut chain)?;
    let mut outputs = chain.run(model)?;
    if outputs.iter().skip(1).any(|output| output.hints.folder.is_none()) {
        let error =
            Error::unsupported("the recipe makes several models, and only one can be verified");
        return Err(error.with_help("convert it again, and compare each file with `diff`"));
    }
    let mut model = outputs.remove(0);
    chain.request.edit_metadata(&mut model, target.key_types())?;
    Ok(model)
}

/// A model's settings as a GGUF's metadata, or if it has them so, as a config.
pub(super) fn other_form(model: Model, is_reverse: bool) -> Result<Model> {
    let options =
        ConvertOptions { allow_incomplete: true, allow_inexact: true, ..ConvertOptions::default() };
    let job = Job::resolve(&options, &model.limits)?;
    let mut chain = Chain::new(&job, &LlamaCpp, job.request().clone());
    if !is_reverse {
        return Ok(chain.run(model)?.remove(0));
    }
    // What a recipe has just made has the runtime's layout too, though it is in no such file yet.
    let runtime = runtime_of(&model).unwrap_or(&LlamaCpp);
    let recipe = runtime.reverse_recipe(&model, &chain.request)?;
    chain.run_early(&recipe.ok_or_else(|| Error::invalid("it names no architecture"))?, model)
}

#[derive(Clone, Copy)]
enum Layout {
    AsItIs,
    /// As the built-in recipes write it; in transformers' layout, with the experts apart.
    Usual,
}

impl Layout {
    fn of_source(self, expected: Model, target: &dyn Target) -> Result<Model> {
        match self {
            Self::Usual if target.name() == Transformers.name() => with_experts_apart(expected),
            _ => Ok(expected),
        }
    }

    fn of_result(
        self,
        found: &Model,
        target: &dyn Target,
        options: &ConvertOptions,
    ) -> Result<Model> {
        if matches!(self, Self::AsItIs) || target.name() == Transformers.name() {
            return self.of_source(found.clone(), target);
        }
        let mut request = Request::default();
        (request.allowed.incomplete, request.allowed.inexact) = (true, true);
        let run = |recipe: Option<crate::Recipe>, model: Model| match recipe {
            Some(recipe) => {
                let model = target.prepare_for(&recipe, model)?;
                recipe.run(&request.inputs(&model), &options.builtins)?.into_model()
            }
            None => Ok(model),
        };
        let mut plain = run(target.reverse_recipe(found, &request)?, found.clone())?;
        let mut usual = run(target.recipe(&mut plain, &request)?, plain)?;
        // The settings are to be the file's own, and not what the recipes make of them.
        *usual.tensors.metadata_mut() = found.metadata().clone();
        usual.files = found.files.clone();
        Ok(usual)
    }
}

fn with_experts_apart(mut model: Model) -> Result<Model> {
    let mut request = Request::default();
    request.dtype = Some("fp8".to_owned());
    match Vllm.recipe(&mut model, &request)? {
        Some(recipe) => recipe.run(&request.inputs(&model), &crate::builtins())?.into_model(),
        None => Ok(model),
    }
}
