//! `--imatrix`, `--tensor-type` and `--target-size`, which have the last word on an output's dtypes.

use tensorferry_remap::Output;

use super::recipe::Job;
use super::request::{Precision, Request};
use crate::{Error, Format, Notice, Opener, Result};

/// What is opened once, for all the outputs of a conversion.
pub(super) struct Quantiser;

impl Quantiser {
    pub(super) fn new(request: &Request<'_>, opener: &Opener) -> Result<Self> {
        let options = request.options;
        if let Some(path) = &options.imatrix {
            opener.open_file(path)?;
        }
        if options.imatrix.is_some()
            || options.target_size.is_some()
            || !options.tensor_types.is_empty()
        {
            return Err(Error::unsupported("this build cannot weigh or override a mix"));
        }
        Ok(Self)
    }

    pub(super) fn apply(
        &self,
        _output: &mut Output,
        _format: Format,
        _precision: Option<&Precision>,
        _job: &Job<'_>,
        _notices: &mut Vec<Notice>,
    ) -> Result<()> {
        Ok(())
    }
}
