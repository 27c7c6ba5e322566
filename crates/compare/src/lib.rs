//! Comparing two models, A and B: how they differ, why, and the recipe from one to the other.
//!
//! Both jobs ask where each tensor of B comes from, and names cannot be trusted to say. So the
//! `matcher` pairs tensors by their values, and gives each pair a `relation`: which piece,
//! which `movement` of the elements, and which scale and offset turn one into the other.
//! `explain` puts those in words for [`diff()`], and [`infer()`] writes them as a recipe's rules.
//!
//! [`verify()`] asks less: the two have one layout, and should differ by rounding alone.
//! [`inspect()`] describes one model, and reads values in the same way.

#![forbid(unsafe_code)]

mod adapter_info;
mod dequantize;
mod diff;
mod entry;
mod explain;
mod infer;
mod inspect;
mod keys;
mod matcher;
mod measure;
mod movement;
mod numbers;
mod overview;
mod relation;
mod reorder;
mod sample;
mod verify;

pub use adapter_info::AdapterInfo;
pub use diff::{Diff, DiffOptions, TensorDiff, diff, distance};
pub use explain::Finding;
pub use infer::{InferOptions, Inference, infer};
pub use inspect::{DTypeTotal, InspectOptions, Inspection, Stats, TensorInfo, inspect};
pub use keys::KeyDiff;
pub use overview::{Overview, TokenizerInfo};
pub use verify::{
    Fault, Sides, Stored, TypeTotal, Verdict, Views, conflicting_settings, lone_names, verify,
};
