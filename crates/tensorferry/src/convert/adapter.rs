//! `--base` to GGUF: an adapter for llama.cpp, named and laid out by its base's own recipe.

use std::path::Path;

use tensorferry_remap::Plan;

use super::recipe::Job;
use super::request::Request;
use crate::{Error, Model, Result};

/// The plan of the adapter's file, and the job that it stands for in the report.
pub(super) fn plan<'a>(
    adapter: &Model,
    _base: &Path,
    _request: &'a Request<'a>,
) -> Result<(Job<'a>, Plan)> {
    Err(Error::unsupported("this build cannot write an adapter").in_file(adapter.path()))
}
