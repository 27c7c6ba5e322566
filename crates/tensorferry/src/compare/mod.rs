//! Comparing two models: how they differ, why, and the recipe from one to the other.

mod diff;
mod drafts;
mod infer;
mod keys;
mod matcher;
mod measure;
mod relation;
mod rules;

pub(crate) use diff::distance;
pub use diff::{Diff, DiffOptions, Finding, TensorDiff, diff};
pub use infer::{Inference, infer};
pub use keys::KeyDiff;
