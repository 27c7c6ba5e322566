//! What happens to an output between the recipe and the encoder: it is checked against its format,
//! its metadata is completed, and its last dtypes are chosen.

use tensorferry_remap::Output;

use super::destination::Weights;
use super::recipe::Job;
use super::request::Precision;
use super::{audit, describe};
use crate::builtins::mix;
use crate::quantise::Means;
use crate::{Error, Format, Notice, Result, TensorMap, TensorStore};

/// Readies `output` to be laid out as `format`.
pub(super) fn finish(
    output: &mut Output,
    format: Format,
    job: &Job<'_>,
    notices: &mut Vec<Notice>,
) -> Result<()> {
    let is_fitted = job.request.options.target_size.is_some();
    if is_fitted {
        // The recipe's default dtype is only where the fit starts from.
        output.dtype = None;
    }
    let precision = output.dtype.as_deref().map(Precision::new);
    check(output, format, precision.as_ref(), job)?;

    if mix::is_for_llama_cpp(&output.tensors) {
        let is_new = job.recipe.is_some()
            && format == Format::Gguf
            && output.tensors.metadata().get("general.file_type").is_none();
        if is_fitted {
            // The keys count towards the size, so they are there before their values are known.
            describe::file_type(&mut output.tensors, Some(&Precision::new("q8_0")));
        } else if is_new || precision.is_some() {
            describe::file_type(&mut output.tensors, precision.as_ref());
        }
        if is_new {
            describe::size_label(&mut output.tensors);
        }
    }
    for edit in &job.request.options.metadata {
        // On the way back the edits were made to the input too, and have been spoken of.
        let notices = if job.is_way_back() { &mut Vec::new() } else { &mut *notices };
        edit.apply(output.tensors.metadata_mut(), format.is_ggml_family(), notices)?;
    }
    notices.extend(audit::untied(&output.tensors, format));
    quantise(output, format, job, notices)?;
    if is_fitted && mix::is_for_llama_cpp(&output.tensors) {
        describe::file_type(&mut output.tensors, None);
    }

    if precision.is_some() {
        notices.extend(audit::unscaled_fp8(job.model.contents.tensors()));
    }
    notices.extend(audit::unquantised(&output.tensors, precision.as_ref()));
    notices.extend(audit::misleading_extension(format, job.request));
    notices.extend(audit::misleading_precision(&output.tensors, precision.as_ref(), job.request));
    Ok(())
}

fn quantise(
    output: &mut Output,
    format: Format,
    job: &Job<'_>,
    notices: &mut Vec<Notice>,
) -> Result<()> {
    let request = job.request;
    let Some(quantiser) = &request.quantiser else { return Ok(()) };
    if !format.is_ggml_family() {
        let message =
            format!("`--imatrix`, `--tensor-type` and `--target-size` are not for {format}");
        return Err(Error::unsupported(message).with_help("end the output in .gguf"));
    }
    let source = job.model.checkpoint();
    let size_of = |tensors: &TensorMap| {
        request.destination.size_of(&Weights { tensors, format, wrap: None, source })
    };
    let workers = request.options.writer.workers();
    quantiser.apply(
        output,
        &Means { size_of: &size_of, workers, limits: job.model.limits() },
        notices,
    )
}

fn check(
    output: &Output,
    format: Format,
    precision: Option<&Precision>,
    job: &Job<'_>,
) -> Result<()> {
    let (model, options) = (&job.model, job.request.options);
    for (name, tensor) in &output.tensors {
        tensor.check_readable().map_err(|error| error.in_tensor(name).in_file(model.path()))?;
    }
    if output.tensors.is_empty() && !model.contents.tensors().is_empty() && options.allow_incomplete
    {
        let error = Error::invalid("no tensor fits the recipe").in_file(model.path());
        return Err(error.with_help("leave out `--allow-incomplete` to see why"));
    }
    if !format.is_ggml_family() {
        let help = "end the output in .gguf or pass `--to gguf`, or else choose `--dtype f16`";
        if let Some(mix) = precision.and_then(|precision| precision.mix) {
            let message = format!("{format} has no {mix}; only GGUF and GGML are quantised");
            return Err(Error::unsupported(message).with_help(help));
        }
        if job.request.has_several_precisions() {
            let message = format!("several dtypes at once are for GGUF and GGML, not {format}");
            return Err(Error::unsupported(message).with_help("convert once for each"));
        }
    }
    if options.wrap.is_some() && !format.nests() {
        let message = format!("{format} has no nesting, so `--wrap` is for torch and paddle only");
        return Err(Error::invalid(message));
    }
    Ok(())
}
