//! The steps that come before a recipe.
//!
//! What people have is often not a plain model: it is a trainer's shards, weights packed by a
//! quantiser, or an adapter. A step takes a [`Model`] and gives a [`Model`] that is nearer to a
//! plain one. It changes the tensors, the config and the files together, and it reads headers and
//! small tables only: the new tensors are lazy, like the old.
//!
//! So steps combine, and nothing after them has to know of them. A recipe permutes a merged weight
//! as it would any other, and `inspect` and `diff` can use the steps too.
//!
//! A step knows a library's conventions, such as peft's or GPTQ's, and never a file format.
//!
//! What a step computes stays `f32` until the model is written or [rounded].
//!
//! [`Model`]: tensorferry_store::Model
//! [rounded]: tensorferry_store::Model::rounded
#![forbid(unsafe_code)]

pub mod adapter;
mod arithmetic;
mod average;

#[doc(hidden)]
pub mod join;
mod quantised;
mod shapes;

pub use adapter::{Adapter, adapter_alone, is_adapter, merge_adapter, merge_wrapped};
pub use average::{average, weighted_average};

pub use quantised::{
    Codes, Requantised, Rounding, dequantize, dequantize_keeping_codes, has_codes, keeping_scheme,
    may_have_codes, quantisation, quantisation_method, rounding, scheme_of_codes, survival,
    unexplained_codes, unquantised,
};
pub use shapes::restore_shapes;

/// The schemes that a weight can be packed in, for the runtimes that read them.
pub mod schemes {
    pub use crate::quantised::{comfyui, compressed, mlx};
}
