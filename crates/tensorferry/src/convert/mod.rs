//! Converting: from an opened model to a set of files.
//!
//! All of a conversion is planned from headers before any of it is written. The stages, in order:
//!
//! 1. [`request`] resolves the options.
//! 2. [`prepare`] runs the steps: it averages, unpacks and merges.
//! 3. [`recipe`] runs the recipe that the user named or that [`choose`] finds, once for each dtype.
//! 4. [`finish`] completes each output's metadata and dtypes.
//! 5. [`draft`] gathers the files: the weights by [`destination`], and the [`companions`].
//!
//! Then the [`Writer`] carries the plan out, and only that reads the tensors.

mod adapter;
pub(crate) mod audit;
mod choose;
mod companions;
mod describe;
mod destination;
mod draft;
mod finish;
mod key_types;
mod metadata;
mod options;
mod pipeline;
mod prepare;
mod recipe;
mod report;
mod request;

use std::path::Path;

pub use metadata::MetadataEdit;
pub use options::{ConvertOptions, RecipeChoice};
pub use report::{Distance, PlannedFile, PlannedOutput, PlannedTensor, Report};
use tensorferry_store::Checksum;

use self::draft::{Comparison, Draft};
use self::recipe::Job;
use self::request::Request;
use crate::{ErrorKind, Format, Model, Result, TensorStore, Writer, compare};

/// Converts a file, a folder or an address. An `output` that ends in `/` is a folder. Like the command, and
/// unlike [`save`], it replaces nothing unless the options' [`Writer`] may overwrite.
pub fn convert(
    input: impl AsRef<Path>,
    output: impl AsRef<Path>,
    options: &ConvertOptions,
) -> Result<Report> {
    Conversion::plan(&crate::open(input)?, output, options)?.write()
}

/// Writes any store in the format that the path's extension names, replacing a file that exists.
pub fn save(store: &dyn TensorStore, path: impl AsRef<Path>) -> Result<Report> {
    let options = ConvertOptions {
        recipe: RecipeChoice::None,
        writer: Writer::new().overwrite(true),
        ..ConvertOptions::default()
    };
    Conversion::plan(&Model::from_store("store", store)?, path, &options)?.write()
}

/// A conversion that has been planned from headers and found complete, and is yet to be written.
#[derive(Debug)]
pub struct Conversion {
    draft: Draft,
    writer: Writer,
}

impl Conversion {
    /// Works out every output tensor and file. Nothing is written.
    pub fn plan(model: &Model, output: impl AsRef<Path>, options: &ConvertOptions) -> Result<Self> {
        let request = Request::resolve(options, output.as_ref(), &model.opener)?;
        let mut draft = Draft::new(model);
        if model.components.is_empty() {
            plan_model(model, &request, &mut draft)?;
        } else {
            pipeline::plan(model, &request, &mut draft)?;
        }
        draft.conclude(&request);
        Ok(Self { draft, writer: options.writer.clone() })
    }

    /// The plan.
    pub fn report(&self) -> &Report {
        &self.draft.report
    }

    /// Writes the files, all of them or none.
    pub fn write(self) -> Result<Report> {
        let Draft { files, mut report, comparison, checksums } = self.draft;
        let workers = self.writer.workers();
        workers.map(&checksums, Checksum::verify)?;
        if let Some(Comparison { name, output, reference }) = comparison {
            let (total_l2, average_l2) = compare::distance(&output, &reference, workers)?;
            report.distance = Some(Distance { reference: name, total_l2, average_l2 });
        }
        self.writer.write(&files).map_err(|error| match error.kind() {
            ErrorKind::Cancelled => error,
            _ => error.in_file(&report.input),
        })?;
        report.written = true;
        Ok(report)
    }
}

fn plan_model(model: &Model, request: &Request<'_>, draft: &mut Draft) -> Result<()> {
    if let Some(base) = &request.options.base
        && request.format()? == Format::Gguf
    {
        let (job, plan) = adapter::plan(model, base, request)?;
        return draft.add(plan, &job);
    }
    let mut request = request.clone();
    let model = prepare::prepare(model, &mut request)?;
    let job = Job::new(model, &request)?;
    for precision in &request.precisions {
        draft.add(job.run(precision.as_ref())?, &job)?;
    }
    Ok(())
}
