//! Gathering the files and the report of a conversion, one output after another.

use std::collections::HashSet;
use std::path::Path;

use indexmap::IndexMap;
use tensorferry_target::card::last_part;

use tensorferry_store::text::{count, list};
use tensorferry_store::{FileSet, Folder, Layout};
use tensorferry_target::Request;

use super::destination::{Destination, Weights};
use super::job::Job;
use super::parts::OtherShards;
use super::set_card::SetCard;
use super::{ConvertOptions, PlannedFile, PlannedOutput, PlannedTensor, Report, audit};
use super::{carried, companions, survival};
use crate::open::folder::{is_weights, library_stem, without_variant};
use crate::{Error, Format, Model, Notice, Result, TensorMap, TensorStore, targets};

/// What a conversion will write, and what it will say.
#[derive(Debug)]
pub(super) struct Draft {
    pub(super) files: FileSet,
    pub(super) other_shards: OtherShards,
    pub(super) report: Report,
    pub(super) comparison: Option<Comparison>,
    /// The card for a set of GGUFs, until it is among the files.
    pub(super) card: Option<SetCard>,
    /// What is said of one model in several dtypes, with the files that each notice is about.
    of_files: IndexMap<Notice, Vec<String>>,
}

/// An output whose distance from a reference is to be reported.
#[derive(Debug)]
pub(super) struct Comparison {
    /// The name of the recipe's input that is the reference.
    pub(super) name: String,
    pub(super) output: TensorMap,
    pub(super) reference: TensorMap,
}

impl Draft {
    pub(super) fn new(model: &Model) -> Self {
        let report = Report {
            input: model.path().to_owned(),
            recipe: None,
            written: false,
            outputs: Vec::new(),
            dropped: Vec::new(),
            files: Vec::new(),
            distance: None,
            notices: Vec::new(),
        };
        Self {
            files: FileSet::new(),
            other_shards: OtherShards::default(),
            report,
            comparison: None,
            card: None,
            of_files: IndexMap::new(),
        }
    }

    /// Has their targets finish the models that the recipes gave for one `request`, and adds them.
    /// `changed` is about the first of them.
    pub(super) fn add(
        &mut self,
        models: Vec<Model>,
        mut changed: Option<survival::Changed<'_>>,
        request: &Request,
        job: &Job<'_>,
        destination: &Destination,
    ) -> Result<()> {
        if models.len() > 1 && !destination.is_folder {
            let error = Error::invalid(format!("the recipe writes {} files", models.len()));
            let help = "give a folder as the output, ending in /";
            return Err(error.in_file(destination.path.display()).with_help(help));
        }
        for model in models {
            let destination = match &model.hints.folder {
                Some(name) => &destination.join(name),
                None => destination,
            };
            let weights = model
                .tensors
                .iter()
                .map(|(_, tensor)| tensor.element_count())
                .fold(0, u64::saturating_add);
            let before = changed.take().map(|changed| (changed, model.clone()));
            let (format, mut model) = finish(model, request, job, destination)?;
            if let Some((changed, exact)) = before {
                model.notices.extend(changed.survival(&exact, &model)?);
            }
            self.report.recipe = model.recipes.last().cloned();
            self.report.dropped.clone_from(&model.dropped);
            let is_in_set = request.has_several_dtypes;
            if !is_in_set {
                self.report.notices.extend_from_slice(&model.notices);
            }
            self.add_weights(&model, weights, format, destination)?;
            if let Some(output) = self.report.outputs.last() {
                for notice in model.notices.iter().filter(|_| is_in_set) {
                    self.of_files
                        .entry(notice.clone())
                        .or_default()
                        .push(last_part(&output.path).to_owned());
                }
                let is_listed =
                    (is_in_set || job.options.measure.is_some()) && output.is_language_model;
                if is_listed && destination.is_folder && destination.is_first_share() {
                    match SetCard::new(&model, &destination.path, job.options) {
                        Ok(card) => self.card = Some(card),
                        Err(notice) => self.report.notices.push(notice),
                    }
                }
            }
            self.add_companions(model, job, destination)?;
        }
        Ok(())
    }

    /// Adds files that are not weights, by their paths in `destination`.
    pub(super) fn add_files(&mut self, destination: &Destination, files: Vec<(String, Layout)>) {
        for (name, layout) in files {
            let path = destination.path.join(name);
            // Several outputs in one folder share their config.
            if destination.is_first_share() && !self.files.iter().any(|(known, _)| known == path) {
                self.files.push(path, layout);
            }
        }
    }

    /// Lists the files in the report, and says each notice once.
    pub(super) fn conclude(&mut self, options: &ConvertOptions) -> Result<()> {
        if let Some(card) = self.card.take_if(|_| options.measure.is_none()) {
            let (path, layout) = card.file(&self.report)?;
            self.files.push(path, layout);
        }
        let report = &mut self.report;
        for (mut notice, mut files) in self.of_files.drain(..) {
            files.dedup();
            if files.len() < report.outputs.len() {
                notice.message = format!("in {}: {}", list(files), notice.message);
            }
            report.notices.push(notice);
        }
        for (path, layout) in self.files.iter() {
            let (bytes, replaces) = (layout.size(), path.exists());
            report.files.push(PlannedFile { path: path.display().to_string(), bytes, replaces });
        }
        if let Some((part, parts)) = options.part {
            let files = count(report.files.len(), "file");
            let message = format!("part {part} of {parts} has {files}; the model needs every part");
            report.notices.push(Notice::note(message).with_code("part"));
        }

        let mut said = HashSet::new();
        report.notices.retain(|notice| said.insert(notice.clone()));
        Ok(())
    }

    fn add_weights(
        &mut self,
        model: &Model,
        values: u64,
        format: Format,
        destination: &Destination,
    ) -> Result<()> {
        // A vocabulary alone becomes a tokenizer's files.
        if model.tensors.is_empty()
            && destination.is_folder
            && model.files.replaced().next().is_some()
        {
            return Ok(());
        }
        let name = name_in_folder(model, format, destination, &mut self.report.notices)?;
        destination.refuse_rival(model, &name)?;
        let weights = Weights::of(model, format);
        let (path, bytes) = destination.add(&weights, &name, self)?;
        self.report.outputs.push(PlannedOutput { values, bytes, ..planned(model, &path, format) });

        if let Some((name, reference)) = model.hints.reference.clone()
            && destination.is_first_share()
        {
            self.comparison = Some(Comparison { name, output: model.tensors.clone(), reference });
        }
        Ok(())
    }

    fn add_companions(
        &mut self,
        mut model: Model,
        job: &Job<'_>,
        destination: &Destination,
    ) -> Result<()> {
        let notices = &mut self.report.notices;
        if !destination.is_folder {
            if !model.recipes.is_empty() && model.files.replaced().next().is_some() {
                let names = list(model.files.replaced());
                let message = format!(
                    "only the weights are written; an output ending in / also gets {names}"
                );
                notices.push(Notice::note(message).with_code("only-weights"));
            }
            return Ok(());
        }
        model.files = model.files.own();
        let may_have_cast = model.hints.dtype.is_some() || !model.recipes.is_empty();
        let dtype = model.main_dtype().filter(|_| may_have_cast);
        companions::update_config(&mut model, dtype)?;
        companions::drop_local_paths(&mut model)?;
        notices.extend(companions::spare_card(&mut model, &destination.path)?);
        let files =
            companions::gather(&model, &carried::sub_folders(&model)?, &[], &job.opener, notices)?;
        companions::refuse_leftovers(&destination.path, &files)?;
        self.add_files(destination, files);
        Ok(())
    }
}

/// The format that `model` is written in, and the model as its target wants it there.
fn finish(
    mut model: Model,
    request: &Request,
    job: &Job<'_>,
    destination: &Destination,
) -> Result<(Format, Model)> {
    let (mut format, target) = destination.target(job, model.hints.format.as_deref())?;
    if let Some(needed) = request.dtype.as_deref().and_then(|dtype| target.format_for(dtype))
        && destination.is_folder
        && job.options.format.is_none()
    {
        format = needed.parse()?;
    }
    check(&model, format, job.options)?;
    if job.options.wrap.is_some() {
        model.hints.wrap.clone_from(&job.options.wrap);
    }
    let mut request = request.clone();
    (request.format, request.is_folder) = (format.name().to_owned(), destination.is_folder);
    // Where the size decides, the recipe's default would only mislead.
    let default = model
        .hints
        .dtype
        .take()
        .filter(|_| request.target_size.is_none() && request.types_from.is_none());
    if let Some(name) = request.dtype.take().or(default) {
        request.dtype = Some(targets::dtype(target, &name)?.to_owned());
    }
    model.hints.dtype.clone_from(&request.dtype);

    let unfinished = model.successor();
    let size_of = |tensors: &TensorMap| {
        destination.size_of(&Weights { tensors, ..Weights::of(&unfinished, format) })
    };
    let mut model = target.finish(model, &request, &size_of)?;
    model.notices.extend(audit::untied(&model, format));
    if let Some(path) = destination.file() {
        audit::check_extension(path, format)?;
        let dtype = request.dtype.as_deref();
        model.notices.extend(audit::misleading_dtype(path, dtype, target));
    }
    Ok((format, model))
}

fn check(model: &Model, format: Format, options: &ConvertOptions) -> Result<()> {
    for (name, tensor) in &model.tensors {
        tensor.check_readable().map_err(|error| error.in_tensor(name).in_file(model.path()))?;
    }
    if model.tensors.is_empty()
        && !model.checkpoint().tensors.is_empty()
        && options.allow_incomplete
    {
        let error = Error::invalid("no tensor fits the recipe").in_file(model.path());
        return Err(error.with_help("leave out `options.allow_incomplete` to see why"));
    }
    if options.wrap.is_some() && !format.row().nests {
        let message =
            format!("{format} has no nesting, so `options.wrap` is for torch and paddle only");
        return Err(Error::invalid(message));
    }
    if options.keep_values && (format != Format::Torch || Format::of(model) != Some(format)) {
        return Err(Error::invalid("values can be kept only from torch to torch").with_help(
            "leave out `options.keep_values`, or for a torch input, pass `options.format = torch`",
        ));
    }
    Ok(())
}

/// What the weights are called, should the output be a folder.
fn name_in_folder(
    model: &Model,
    format: Format,
    destination: &Destination,
    notices: &mut Vec<Notice>,
) -> Result<String> {
    if let Some(file) = &model.hints.file {
        return Ok(file.clone());
    }
    let usual = format.row().name_in_folder;
    if !model.files.is_own_folder() || !model.recipes.is_empty() || !destination.is_folder {
        return Ok(usual.to_owned());
    }
    let name = match (library_stem(&model.files)?, format) {
        (Some(stem), Format::Safetensors) => format!("{stem}.safetensors"),
        (Some(stem), Format::Torch) => format!("{stem}.bin"),
        _ => usual.to_owned(),
    };
    let mut weights = model.files.list("")?;
    weights.retain(|name| is_weights(name));
    if let Some(variant) = weights.iter().find(|name| without_variant(name).is_some()) {
        let message = format!(
            "the output is {name}, not a variant like {variant}: load it without `variant=`"
        );
        notices.push(Notice::note(message).with_code("variant-name"));
    }
    Ok(name)
}

fn planned(model: &Model, path: &Path, format: Format) -> PlannedOutput {
    let mut tensors = Vec::with_capacity(model.tensors.len());
    for (name, tensor) in &model.tensors {
        let origin = model.trace(&[name]);
        tensors.push(PlannedTensor {
            name: name.to_owned(),
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            bytes: tensor.byte_len(),
            sources: origin.sources,
            steps: origin.steps,
        });
    }
    let main_dtype = || Some(model.main_dtype()?.name().to_owned());
    let dtype = model.hints.dtype.clone().or_else(main_dtype);
    let is_language_model = format == Format::Gguf && model.get("token_embd.weight").is_some();
    let path = path.display().to_string();
    PlannedOutput {
        path,
        format,
        dtype,
        values: 0,
        bytes: 0,
        divergence: None,
        tensors,
        is_language_model,
    }
}
