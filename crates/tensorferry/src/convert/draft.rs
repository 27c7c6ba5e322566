//! Gathering the files and the report of a conversion, one output after another.

use std::collections::HashSet;
use std::path::Path;

use tensorferry_remap::{Output, Plan};
use tensorferry_store::text::{count, list};
use tensorferry_store::{Checksum, FileSet, Layout};

use super::companions::Companions;
use super::destination::{Destination, Weights};
use super::finish::finish;
use super::recipe::Job;
use super::request::{Precision, Request};
use super::{PlannedFile, PlannedOutput, PlannedTensor, Report, audit, companions};
use crate::open::folder::{is_weights, library_stem, without_variant};
use crate::{Error, Format, Model, Notice, Result, TensorMap};

/// The codes with which a reader speaks of what `--keep-values` keeps after all.
const VALUES_LEFT_OUT: [&str; 3] = ["outside-root", "plain-values-left-out", "inside-objects"];

/// What a conversion will write, and what it will say.
#[derive(Debug)]
pub(super) struct Draft {
    pub(super) files: FileSet,
    pub(super) report: Report,
    pub(super) comparison: Option<Comparison>,
    /// The input's, where new ones in the output would hide its damage.
    pub(super) checksums: Vec<Checksum>,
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
        Self { files: FileSet::new(), report, comparison: None, checksums: Vec::new() }
    }

    /// Adds what one run of the job's recipe gave.
    pub(super) fn add(&mut self, plan: Plan, job: &Job<'_>) -> Result<()> {
        let destination = &job.request.destination;
        if plan.outputs.len() > 1 && !destination.is_folder {
            let error = Error::invalid(format!("the recipe writes {} files", plan.outputs.len()));
            let help = "give a folder as the output, ending in /";
            return Err(error.in_file(destination.path.display()).with_help(help));
        }
        self.report.recipe = job.recipe.as_ref().map(|recipe| recipe.name().to_owned());
        self.report.dropped = plan.dropped;
        self.report.notices.extend_from_slice(&job.model.checkpoint().notices);
        self.report.notices.extend(plan.notices);

        for mut output in plan.outputs {
            let format = job.request.format_for(output.format.as_deref())?;
            finish(&mut output, format, job, &mut self.report.notices)?;
            let destination = match &output.folder {
                Some(name) => &destination.join(name),
                None => destination,
            };
            self.add_weights(&output, format, destination, job)?;
            self.add_companions(&mut output, destination, job)?;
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
    pub(super) fn conclude(&mut self, request: &Request<'_>) {
        let report = &mut self.report;
        for (path, layout) in self.files.iter() {
            let (bytes, replaces) = (layout.size(), path.exists());
            report.files.push(PlannedFile { path: path.display().to_string(), bytes, replaces });
        }
        if let Some((part, parts)) = request.options.part {
            let files = count(report.files.len(), "file");
            let message = format!("part {part} of {parts} has {files}; the model needs every part");
            report.notices.push(Notice::note(message).with_code("part"));
            if report.files.iter().any(|file| file.replaces) {
                let message = "this part's files exist; until every part has run, new shards may \
                               read as one model with old ones";
                report.notices.push(Notice::warning(message).with_code("part-replaces"));
            }
        }
        if request.options.keep_values {
            report.notices.retain(|notice| !VALUES_LEFT_OUT.contains(&notice.code()));
        }
        let mut said = HashSet::new();
        report.notices.retain(|notice| said.insert(notice.clone()));
    }

    fn add_weights(
        &mut self,
        output: &Output,
        format: Format,
        destination: &Destination,
        job: &Job<'_>,
    ) -> Result<()> {
        // A vocabulary alone becomes a tokenizer's files.
        if output.tensors.is_empty() && destination.is_folder && !output.files.is_empty() {
            return Ok(());
        }
        let notices = &mut self.report.notices;
        let name = name_in_folder(output, format, job, notices)?;
        let wrap = job.request.options.wrap.as_deref().or(output.wrap.as_deref());
        let weights = Weights {
            tensors: &output.tensors,
            format,
            wrap: wrap.filter(|_| format.nests()),
            source: job.model.checkpoint(),
        };
        let path = destination.add(&weights, &name, &mut self.files, notices)?;
        self.report.outputs.push(planned(output, &path, format, &job.model));

        if format == Format::Torch {
            self.checksums.extend_from_slice(&job.model.checkpoint().checksums);
        }
        if let Some(name) = &output.compare_with
            && let Some(reference) = job.checkpoint(name)
            && destination.is_first_share()
        {
            let (output, reference) = (output.tensors.clone(), reference.tensors.clone());
            self.comparison = Some(Comparison { name: name.clone(), output, reference });
        }
        Ok(())
    }

    fn add_companions(
        &mut self,
        output: &mut Output,
        destination: &Destination,
        job: &Job<'_>,
    ) -> Result<()> {
        let (model, notices) = (&job.model, &mut self.report.notices);
        if !destination.is_folder {
            if !output.files.is_empty() {
                let names = list(output.files.iter().map(|(name, _)| name));
                let message = format!(
                    "only the weights are written; an output ending in / also gets {names}"
                );
                notices.push(Notice::note(message).with_code("only-weights"));
            }
            return Ok(());
        }

        let mut files = Companions::new(model.limits());
        if let Some(input) = &output.carry {
            if let Some(folder) = job.folder(input) {
                files.carry(folder, notices)?;
            } else if job.request.config().is_some() {
                files.carry_file(model.contents.files(), "config.json")?;
            }
        }
        files.insert(std::mem::take(&mut output.files));
        let may_have_cast = output.dtype.is_some() || job.recipe.is_some();
        files.update_config(audit::main_dtype(&output.tensors).filter(|_| may_have_cast))?;
        let files = files.into_layouts()?;
        notices.extend(companions::leftovers(&destination.path, &files)?);
        self.add_files(destination, files);
        Ok(())
    }
}

/// What the weights are called, should the output be a folder.
fn name_in_folder(
    output: &Output,
    format: Format,
    job: &Job<'_>,
    notices: &mut Vec<Notice>,
) -> Result<String> {
    let prefix = if job.request.options.mmproj { "mmproj-" } else { "" };
    let usual = format.name_in_folder();
    if job.request.has_several_precisions()
        && let Some(precision) = &output.dtype
    {
        let name = match &output.file {
            Some(file) => file.rsplit_once('.').map_or(file.as_str(), |(stem, _)| stem),
            None => &job.model.name,
        };
        let stem = Precision::split_off(name).map_or(name, |(stem, _)| stem);
        let extension = if format == Format::Gguf { "gguf" } else { "bin" };
        return Ok(format!("{prefix}{stem}-{}.{extension}", precision.to_uppercase()));
    }
    if let Some(file) = &output.file {
        return Ok(file.clone());
    }
    let (Some(folder), None, true) =
        (job.folder("input"), &job.recipe, job.request.destination.is_folder)
    else {
        return Ok(format!("{prefix}{usual}"));
    };

    let name = match (library_stem(folder)?, format) {
        (Some(stem), Format::Safetensors) => format!("{stem}.safetensors"),
        (Some(stem), Format::Torch) => format!("{stem}.bin"),
        _ => usual.to_owned(),
    };
    let mut weights = folder.list("")?;
    weights.retain(|name| is_weights(name));
    if let Some(variant) = weights.iter().find(|name| without_variant(name).is_some()) {
        let message = format!(
            "the output is {name}, not a variant like {variant}: load it without `variant=`"
        );
        notices.push(Notice::note(message).with_code("variant-name"));
    }
    Ok(name)
}

fn planned(output: &Output, path: &Path, format: Format, model: &Model) -> PlannedOutput {
    let mut tensors = Vec::with_capacity(output.tensors.len());
    for ((name, tensor), by_recipe) in output.tensors.iter().zip(&output.origins) {
        let mut origin = model.contents.trace(&by_recipe.sources);
        origin.steps.extend_from_slice(&by_recipe.steps);
        tensors.push(PlannedTensor {
            name: name.to_owned(),
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            bytes: tensor.byte_len(),
            sources: origin.sources,
            steps: origin.steps,
        });
    }
    let main_dtype = || Some(audit::main_dtype(&output.tensors)?.name().to_owned());
    let dtype = output.dtype.clone().or_else(main_dtype);
    PlannedOutput { path: path.display().to_string(), format, dtype, tensors }
}
