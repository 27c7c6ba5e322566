//! Comparing two models: how they differ, why, and the recipe from one to the other.

mod diff;
mod drafts;
mod explain;
mod infer;
mod keys;
mod matcher;
mod measure;
mod relation;
mod rules;

pub(crate) use diff::distance;
pub use diff::{Diff, DiffOptions, TensorDiff, diff};
pub use explain::Finding;
pub use infer::{Inference, infer};
pub use keys::KeyDiff;
