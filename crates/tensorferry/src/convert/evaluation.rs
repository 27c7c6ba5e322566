//! Calibrating before a conversion is written, and measuring after.
//!
//! Both run llama.cpp on the *reference*: the same model as an unquantised GGUF, in a temporary
//! folder. Until the importance matrix is made, a stand-in with the same tensors takes its place. So
//! the plan is whole, and what would be refused is refused before the long part begins.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tensorferry_llama_cpp::programs::{Program, Scratch};
use tensorferry_quant::Imatrix;
use tensorferry_store::{FileSet, Layout};
use tensorferry_target::ImatrixFile;

use super::destination::Destination;
use super::job::Job;
use super::{Conversion, ConvertOptions, Divergence, PlannedFile, Report};
use crate::{Error, ErrorKind, Format, Model, Result};

/// What is to be run, and on what.
#[derive(Debug)]
pub(super) struct Evaluation {
    model: Model,
    output: PathBuf,
    options: ConvertOptions,
    /// llama-imatrix, and where its matrix is kept.
    calibration: Option<(Program, PathBuf)>,
    measurement: Option<Program>,
}

impl Evaluation {
    /// Finds the programs and reads the texts, if the options name any.
    pub(super) fn plan(
        model: &Model,
        job: &Job<'_>,
        destination: &Destination,
    ) -> Result<Option<Self>> {
        let options = job.options;
        if options.calibrate.is_none() && options.measure.is_none() {
            return Ok(None);
        }
        if options.mmproj || options.part.is_some() || !model.components.is_empty() {
            let error = Error::invalid(
                "`options.calibrate` and `options.measure` are for a whole language model",
            );
            return Err(error.with_help(
                "for parts, calibrate once and give each the matrix with `options.imatrix`",
            ));
        }
        let text = |path: &Path| job.opener.open_file(path)?.read_text(&model.limits);
        let (mut calibration, mut measurement) = (None, None);
        if let Some(path) = &options.calibrate {
            let kept = match destination.file() {
                Some(file) => file.with_extension("imatrix.gguf"),
                None => destination.path.join("imatrix.gguf"),
            };
            calibration = Some((Program::imatrix(&path.to_string_lossy(), &text(path)?)?, kept));
        }
        if let Some(path) = &options.measure {
            measurement = Some(Program::perplexity(&path.to_string_lossy(), &text(path)?)?);
        }
        let mut output = destination.path.clone();
        if destination.is_folder {
            output.push("");
        }
        Ok(Some(Self {
            model: model.clone(),
            output,
            options: options.clone(),
            calibration,
            measurement,
        }))
    }

    /// A matrix in which all columns count alike, if one is to be made.
    pub(super) fn stand_in(&self) -> Result<Option<Arc<ImatrixFile>>> {
        // This also finds out whether llama.cpp can run the model at all.
        let reference = self.plan_reference(Path::new("reference.gguf"))?.into_report();
        let Some((_, kept)) = &self.calibration else { return Ok(None) };
        let tensors = reference.outputs.iter().flat_map(|output| &output.tensors);
        let measured =
            tensors.filter(|it| it.name.starts_with("blk.") || it.name == "output.weight");
        let entries = Imatrix::alike(measured.map(|it| (&*it.name, &*it.shape)));
        Ok(Some(Arc::new(ImatrixFile { path: kept.display().to_string(), entries })))
    }

    /// Fails unless what `report` plans can be calibrated and measured.
    pub(super) fn check(&self, report: &mut Report) -> Result<()> {
        let is_model = report.outputs.iter().any(|it| it.is_language_model);
        if self.measurement.is_some() && !is_model {
            let error = Error::invalid(
                "`options.measure` runs llama.cpp, which needs the output to be a model in GGUF",
            );
            return Err(error.with_help("end the output in .gguf, or leave the option out"));
        }
        if self.calibration.is_some() {
            let has = |code: &str| report.notices.iter().any(|notice| notice.code() == code);
            // Whoever gives a size cannot know that the model fits in it at 8 bits.
            if has("imatrix-unused") && !has("target-size-types") {
                let error =
                    Error::invalid("`options.calibrate` would change nothing in this dtype");
                return Err(error.with_help("leave it out, or choose a dtype of under 8 bits"));
            }
            // These will be known once the matrix is.
            report.notices.retain(|it| {
                !it.code().starts_with("imatrix-") && it.code() != "target-size-types"
            });
        }
        Ok(())
    }

    /// Makes the matrix, writes what `planned` stands for, and measures it.
    pub(super) fn carry_out(self, mut planned: Conversion) -> Result<Report> {
        let writer = &self.options.writer;
        let kept = self.calibration.as_ref().map(|(_, kept)| kept);
        let paths = planned.report().files.iter().map(|file| PathBuf::from(&file.path));
        let old = paths.chain(kept.cloned()).find(|path| path.exists());
        if let Some(old) = old.filter(|_| !writer.overwrites()) {
            let error = Error::new(ErrorKind::Exists, "it exists already").in_file(old.display());
            return Err(error.with_help("pass `options.writer.overwrite`; a matrix that was made before goes with `options.imatrix`"));
        }
        let absolute = std::path::absolute(&self.output)?;
        let parent = absolute.ancestors().find(|folder| folder.is_dir()).unwrap_or(&absolute);
        let scratch = Scratch::new(parent, writer.workers())?;
        self.plan_reference(&scratch.reference())?.write()?;

        let mut matrix = None;
        if let Some((program, kept)) = &self.calibration {
            let layout =
                Layout::from_source(self.options.opener.open_file(&scratch.calibrate(program)?)?)?;
            matrix = Some(PlannedFile {
                path: kept.display().to_string(),
                bytes: layout.size(),
                replaces: kept.exists(),
            });
            let mut files = FileSet::new();
            files.push(kept, layout);
            writer.write(&files)?;
            let options = ConvertOptions {
                imatrix: Some(kept.clone()),
                calibrate: None,
                ..self.options.clone()
            };
            planned = Conversion::plan(&self.model, &self.output, &options)?;
        }
        let card = planned.draft.card.take();
        let mut report = planned.write_weights()?;
        report.files.extend(matrix);
        for output in report.outputs.iter_mut().filter(|output| output.is_language_model) {
            let Some(program) = &self.measurement else { break };
            let found = scratch.measure(program, Path::new(&output.path))?;
            let text = program.text_name().to_owned();
            output.divergence = Some(Divergence {
                text,
                mean_kld: found.mean_kld,
                same_top_token: found.same_top_token,
            });
        }
        if let Some(card) = card {
            card.write(&mut report, writer)?;
        }
        Ok(report)
    }

    fn plan_reference(&self, path: &Path) -> Result<Conversion> {
        let options = &self.options;
        let plain = ConvertOptions {
            format: Some(Format::Gguf),
            target: None,
            dtype: None,
            group_size: None,
            imatrix: None,
            calibrate: None,
            measure: None,
            tensor_types: Vec::new(),
            types_from: None,
            target_size: None,
            max_shard_size: None,
            writer: options.writer.clone().sync(false),
            ..options.clone()
        };
        Conversion::plan(&self.model, path, &plain)
    }
}
