//! Comparing two models, A and B: how they differ, why, and the recipe from one to the other.
//!
//! Both jobs ask where each tensor of B comes from, and names cannot be trusted to say. So the
//! [`matcher`] pairs tensors by their values, and gives each pair a [`relation`]: which piece,
//! which [`movement`] of the elements, and which scale and offset turn one into the other.
//! [`explain`] puts those in words for `diff`, and [`mod@infer`] writes them as a recipe's rules.

mod diff;
mod entry;
mod explain;
mod infer;
mod keys;
mod matcher;
mod measure;
mod movement;
mod relation;
mod reorder;
mod sample;
mod unpack;

pub(crate) use diff::distance;
pub use diff::{Diff, DiffOptions, TensorDiff, diff};
pub use explain::Finding;
pub use infer::{InferOptions, Inference, infer, infer_with};
pub use keys::KeyDiff;
