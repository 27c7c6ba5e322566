//! Converting: from an opened model to a set of files.
//!
//! All of a conversion is planned before any of it is written. The stages, in order:
//!
//! 1. [`job`] resolves the options, and [`destination`] the output's path.
//! 2. [`steps`] averages, dequantises, merges and filters.
//! 3. [`chain`] runs the recipes, once for each dtype.
//! 4. The [`Target`] gives each output its types, and the metadata that goes with them.
//! 5. [`draft`] gathers the files: the weights, and their [`companions`].
//!
//! Then the [`Writer`] carries the plan out, with an [`evaluation`] around it if one is asked for.

mod adapters;
mod audit;
mod carried;
mod chain;
mod companions;
mod destination;
mod draft;
mod evaluation;
mod identity;
mod job;
mod mean;
mod options;
mod parts;
mod pipeline;
mod report;
mod route;
mod same;
mod set_card;
mod steps;
mod survival;
mod verify;

use std::path::Path;

pub use options::{ConvertOptions, RecipeChoice};
pub use report::{Distance, Divergence, PlannedFile, PlannedOutput, PlannedTensor, Report};
use tensorferry_target::{Target, Transformers};
pub use verify::verify;

use self::chain::Chain;
use self::destination::Destination;
use self::draft::{Comparison, Draft};
use self::evaluation::Evaluation;
use self::job::Job;
use crate::{Error, ErrorKind, Format, Model, Recipe, Result, TensorStore, Writer, targets};

/// Converts a file, a folder or an address. An `output` that ends in `/` is a folder. Like the command, and
/// unlike [`save`], it replaces nothing unless the options' [`Writer`] may overwrite.
pub fn convert(
    input: impl AsRef<Path>,
    output: impl AsRef<Path>,
    options: &ConvertOptions,
) -> Result<Report> {
    Conversion::plan(&options.opener.open(input)?, output, options)?.write()
}

/// Writes any store in the format that the path's extension names, replacing a file that exists. A
/// [`Model`] that goes into a folder takes its config and tokenizer along.
pub fn save(store: &dyn TensorStore, path: impl AsRef<Path>) -> Result<Report> {
    let options = ConvertOptions {
        recipe: RecipeChoice::None,
        writer: Writer::new().overwrite(true),
        ..ConvertOptions::default()
    };
    Conversion::plan(&Model::from_store("store", store)?, path, &options)?.write()
}

/// The model after the steps and recipes that `options` name, with nothing written and no tensor
/// read. It is at full precision, unless the options have a floating `dtype`.
///
/// A built-in recipe is chosen only for the options' `target`, or to `reverse` one.
pub fn transform(model: &Model, options: &ConvertOptions) -> Result<Model> {
    let job = Job::resolve(options, &model.limits)?;
    let target = options.target.unwrap_or(&Transformers);
    let [request] = &job.requests(&Transformers)?[..] else {
        return Err(Error::invalid("a model in memory has one dtype"));
    };
    let mut chain = Chain::new(&job, target, request.clone());
    let model = prepare(model, &mut chain)?;
    let Ok([model]) = <[Model; 1]>::try_from(chain.run(model)?) else {
        let error = Error::invalid("the recipe makes several models");
        return Err(error.with_help("write them to a folder"));
    };
    let model = request.accept(model)?;
    match &request.dtype {
        Some(name) => model.rounded(Some(name.parse()?)),
        None => Ok(model),
    }
}

/// A conversion that has been planned and found complete, and is yet to be written.
#[derive(Debug)]
pub struct Conversion {
    draft: Draft,
    writer: Writer,
    evaluation: Option<Evaluation>,
}

impl Conversion {
    /// Works out every output tensor and file. Nothing is written.
    pub fn plan(model: &Model, output: impl AsRef<Path>, options: &ConvertOptions) -> Result<Self> {
        let mut job = Job::resolve(options, &model.limits)?;
        if same::is_needless(model, options) {
            return Self::plan(model, output, &ConvertOptions { dtype: None, ..options.clone() });
        }
        if same::is_implied(model, options) {
            job.keep_scheme();
        }
        let destination = Destination::new(output.as_ref(), &job)?;
        let evaluation = Evaluation::plan(model, &job, &destination)?;
        if let Some(evaluation) = &evaluation
            && let Some(matrix) = evaluation.stand_in()?
        {
            job.use_matrix(matrix);
        }
        let mut draft = Draft::new(model);
        if model.components.is_empty() {
            plan_model(model, &job, &destination, &mut draft)?;
        } else {
            pipeline::plan(model, &job, &destination, &mut draft)?;
        }
        draft.conclude(options)?;
        if let Some(evaluation) = &evaluation {
            evaluation.check(&mut draft.report)?;
        }
        let allowed = job.request().allowed.check(&draft.report.notices);
        allowed.map_err(|error| error.in_file(model.path()))?;
        Ok(Self { draft, writer: options.writer.clone(), evaluation })
    }

    /// The plan.
    pub fn report(&self) -> &Report {
        &self.draft.report
    }

    /// The plan, which is not going to be written.
    pub fn into_report(self) -> Report {
        self.draft.report
    }

    /// Writes the files, all of them or none. An importance matrix that it makes comes before them,
    /// and a card with their divergences after.
    pub fn write(mut self) -> Result<Report> {
        match self.evaluation.take() {
            Some(evaluation) => evaluation.carry_out(self),
            None => self.write_weights(),
        }
    }

    fn write_weights(self) -> Result<Report> {
        let Draft { files, mut other_shards, mut report, comparison, .. } = self.draft;
        other_shards.check()?;
        let workers = self.writer.workers();
        if let Some(Comparison { name, output, reference }) = comparison {
            let (total_l2, average_l2) =
                tensorferry_compare::distance(&output, &reference, workers)?;
            report.distance = Some(Distance { reference: name, total_l2, average_l2 });
        }
        self.writer.write(&files).map_err(|error| match error.kind() {
            ErrorKind::Cancelled => error,
            _ => error.in_file(&report.input),
        })?;
        other_shards.check()?;
        report.written = true;
        Ok(report)
    }
}

fn plan_model(
    model: &Model,
    job: &Job<'_>,
    destination: &Destination,
    draft: &mut Draft,
) -> Result<()> {
    // A recipe's outputs may each have a format of their own, so none need be known yet.
    let of_recipe = job.recipes.last().and_then(Recipe::format).or(model.hints.format.as_deref());
    let of_copy = Format::of(model)
        .filter(|it| job.keeps_scheme && destination.is_folder && *it == Format::Gguf);
    let of_recipe = of_recipe.or(of_copy.map(Format::name));
    let target: &dyn Target = match destination.target(job, of_recipe) {
        Ok((_, usual)) if is_copy(model, usual, job, destination) => usual,
        Ok((format, usual)) if job.request().chooses_recipe && job.options.target.is_none() => {
            let mut all = targets::ALL.iter().copied();
            all.find(|target| target.claims(model, format.name())).unwrap_or(usual)
        }
        Ok((_, target)) => target,
        Err(_) if !job.request().chooses_recipe => &Transformers,
        Err(error) => return Err(error),
    };
    let mut requests = job.requests(target)?;
    if let [request] = &mut requests[..]
        && request.dtype.is_none()
        && request.target_size.is_none()
        && request.types_from.is_none()
        && !job.keeps_scheme
    {
        request.dtype = destination.promised_dtype(model, target).map(str::to_owned);
    }
    let mut chain = Chain::new(job, target, requests[0].clone());
    if let Ok((format, _)) = destination.target(job, of_recipe) {
        chain.request.format = format.name().to_owned();
    }
    chain.wants_whole_model = destination.is_folder;
    if let Some(adapter) = as_adapter(model, &chain)? {
        return draft.add(vec![adapter], None, &chain.request, job, destination);
    }

    let mut prepared = prepare(model, &mut chain)?;
    prepared.hints.format = prepared.hints.format.or(of_copy.map(|it| it.name().to_owned()));
    adapters::check_destination(&prepared, &chain, destination)?;
    for request in requests.into_iter().flat_map(|request| target.outputs(&prepared, request)) {
        let mut chain = chain.clone();
        chain.request = request;
        let outputs = chain.run(prepared.clone())?;
        draft.add(
            outputs,
            survival::Changed::of(model, &chain),
            &chain.request,
            job,
            destination,
        )?;
    }
    Ok(())
}

/// Whether `target` can take the model as it is, and no type is to change.
fn is_copy(model: &Model, target: &dyn Target, job: &Job<'_>, destination: &Destination) -> bool {
    target.takes_as_it_is(model)
        && job.options.dtype.is_none()
        && job.request().quantiser_option().is_none()
        && destination.promised_dtype(model, target).is_none()
}

/// Runs the steps on the input or, where that is an adapter with a base, on the base.
fn prepare<'a>(input: &'a Model, chain: &mut Chain<'a>) -> Result<Model> {
    let Some(base) = &chain.job.options.base else { return steps::run(input.clone(), chain) };
    chain.adapter = Some(input);
    steps::run(chain.job.opener.open(base)?, chain)
}

/// The input as an adapter of the target's own, if it is an adapter with a base and there are such.
fn as_adapter(input: &Model, chain: &Chain<'_>) -> Result<Option<Model>> {
    let options = chain.job.options;
    let Some(path) =
        options.base.as_ref().filter(|_| chain.target.has_adapters() && !chain.job.keeps_scheme)
    else {
        return Ok(None);
    };
    if !options.average.is_empty() || options.max_shard_size.is_some() {
        let error =
            Error::invalid("`options.average` and `options.max_shard_size` are not for an adapter");
        return Err(
            error.with_help("merge it instead, with its base as the input and `options.lora`")
        );
    }
    let mut exact = chain.clone();
    exact.request.dtype = Some("f32".to_owned());
    let adapter = tensorferry_steps::Adapter::read(&options.filter.apply(input.clone())?)?;
    let base = steps::prepare_base(chain.job.opener.open(path)?, &mut exact)?;
    let base = adapters::in_layout_of(&adapter, base, chain)?;
    let remap =
        |base| match <[Model; 1]>::try_from(exact.clone().run(base)?) {
            Ok([model]) => Ok(model),
            Err(_) => Err(Error::invalid("the recipe makes several models of the base")
                .in_file(path.display())),
        };

    chain.target.adapter(&adapter, &base, &remap, &chain.request).map(Some)
}
