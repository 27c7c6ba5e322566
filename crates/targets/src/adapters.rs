//! What the targets that write adapters have in common.

use tensorferry_steps::Adapter;
use tensorferry_store::{DType, Error, ErrorKind, Result};

use crate::{Request, Target};

/// The way out for an adapter that a runtime cannot load.
pub const MERGE_INSTEAD: &str =
    "merge it instead: give its base as the input, and pass it with `options.lora`";

/// The dtype that is asked for an adapter's matrices. It refuses the options that mean nothing for one.
pub fn dtype(target: &dyn Target, request: &Request) -> Result<Option<DType>> {
    let runtime = target.name();
    let projector = Some("`options.mmproj`").filter(|_| request.mmproj);
    if let Some(option) = request.quantiser_option().or(projector) {
        let error = Error::invalid(format!("{option} is not for an adapter for {runtime}"));
        return Err(error.with_help(MERGE_INSTEAD));
    }
    match request.dtype.as_deref() {
        None => Ok(None),
        Some(name @ ("f32" | "f16" | "bf16")) if !request.has_several_dtypes => {
            name.parse().map(Some)
        }
        _ => {
            Err(Error::invalid(format!("an adapter for {runtime} has one dtype: f32, f16 or bf16"))
                .with_help(
                    "leave out `options.dtype`, and any type at the end of the output's name; the adapter fits its base in any quantisation",
                ))
        }
    }
}

/// `error` with its way out, if it says that `adapter` does what cannot be written.
pub fn merge_instead(error: Error, adapter: &Adapter) -> Error {
    let error = error.in_file(adapter.source.path());
    if error.kind() == ErrorKind::Unsupported { error.with_help(MERGE_INSTEAD) } else { error }
}
