//! Where each of a model's tensors came from, for `--dry-run` and the report.

use std::sync::Arc;

use super::Model;
use crate::{DType, Result, Tensor};

/// How a tensor was made.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The tensors on disk that it is made from. Those of a recipe's further input are written
    /// `input:name`.
    pub sources: Vec<String>,
    /// What was done to them, in words.
    pub steps: Vec<String>,
}

/// What a model knows of a tensor besides its values.
#[derive(Clone, Debug, Default)]
pub(super) struct Record {
    /// `None` while the tensor is its own source.
    pub(super) origin: Option<Origin>,
    /// The dtype that it had before arithmetic widened it.
    pub(super) dtype: Option<DType>,
    /// The dtype that a recipe insists on.
    pub(super) fixed: Option<DType>,
}

impl Model {
    /// What the tensors called `names` were made from, and how.
    pub fn trace<S: AsRef<str>>(&self, names: &[S]) -> Origin {
        let mut origin = Origin { sources: Vec::with_capacity(names.len()), steps: Vec::new() };
        for name in names.iter().map(AsRef::as_ref) {
            let Some(Record { origin: Some(earlier), .. }) = self.records.get(name) else {
                origin.sources.push(name.to_owned());
                continue;
            };
            origin.sources.extend_from_slice(&earlier.sources);
            if !origin.steps.ends_with(&earlier.steps) {
                origin.steps.extend_from_slice(&earlier.steps);
            }
        }
        origin
    }

    /// Records that `step` made the tensor `name` from `sources`, which earlier steps may have made.
    pub fn record<S: AsRef<str>>(&mut self, name: &str, sources: &[S], step: impl Into<String>) {
        let mut origin = self.trace(sources);
        // A plain push would make room for four, in each of many tensors.
        origin.steps.reserve_exact(1);
        origin.steps.push(step.into());
        self.set_origin(name, origin);
    }

    /// Records all of how the tensor `name` was made.
    pub fn set_origin(&mut self, name: &str, origin: Origin) {
        self.record_mut(name).origin = Some(origin);
    }

    /// Appends `tensor`, which takes the origin and the dtype of the one that `from` calls `old`.
    pub fn insert_from(
        &mut self,
        name: &str,
        tensor: &Tensor,
        from: &Self,
        old: &str,
    ) -> Result<()> {
        self.tensors.insert(name, tensor.clone())?;
        if let Some(record) = from.records.get(old) {
            *self.record_mut(name) = record.clone();
        }
        Ok(())
    }

    /// Takes out its tensors, as a model of their own, for a step that then puts each back or
    /// makes others from them. The metadata stays.
    #[must_use]
    pub fn take_tensors(&mut self) -> Self {
        let mut old = self.successor();
        std::mem::swap(&mut old.tensors, &mut self.tensors);
        std::mem::swap(&mut old.records, &mut self.records);
        *self.tensors.metadata_mut() = crate::TensorStore::metadata(&old).clone();
        old
    }

    pub(super) fn record_mut(&mut self, name: &str) -> &mut Record {
        Arc::make_mut(&mut self.records).entry(name.into()).or_default()
    }
}
