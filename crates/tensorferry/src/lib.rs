//! Opens, converts, quantises and compares model weights in safetensors, PyTorch, Paddle, GGUF and GGML
//! files, in fixed memory and without running a pickle's code.
//!
//! ```
//! use tensorferry::{ConvertOptions, DType, Tensor, TensorMap, TensorStore};
//!
//! # let folder = tempfile::tempdir()?;
//! # let (input, output) = (folder.path().join("model.pt"), folder.path().join("model.safetensors"));
//! # let mut model = TensorMap::new();
//! # model.insert("fc.weight", Tensor::from_vec(vec![1.0f32, 2.0], &[1, 2])?)?;
//! # tensorferry::save(&model, &input)?;
//! let mut options = ConvertOptions::default();
//! options.dtype = Some("f16".into());
//! let report = tensorferry::convert(&input, &output, &options)?;
//! assert_eq!(report.tensor_count(), 1);
//!
//! let weight = tensorferry::open(&output)?.tensor("fc.weight")?;
//! assert_eq!(weight.dtype(), DType::F16);
//! assert_eq!(weight.to_vec::<f32>()?, [1.0, 2.0]);
//! # Ok::<(), tensorferry::Error>(())
//! ```
//!
//! Each format is a feature, on by default, and a crate that can be used alone. The feature `hub` adds
//! `hf://` addresses, and `mmap` adds mapped files, which [`Opener::open_source`] opens.
//!
//! The reports serialise to the JSON that the command line prints. Where an error's help
//! names a flag, the field of [`ConvertOptions`] or the method of [`Opener`] or [`Writer`] has the like name.
#![forbid(unsafe_code)]

mod builtins;
mod compare;
mod convert;
mod format;
mod inspect;
mod numbers;
mod open;
mod quantise;
mod report;

pub use builtins::builtins;
pub use compare::{
    Diff, DiffOptions, Finding, InferOptions, Inference, KeyDiff, TensorDiff, diff, infer,
    infer_with,
};
pub use convert::{
    Conversion, ConvertOptions, Distance, MetadataEdit, PlannedFile, PlannedOutput, PlannedTensor,
    RecipeChoice, Report, convert, save,
};
pub use format::Format;
pub use inspect::{DTypeTotal, InspectOptions, Inspection, Stats, TensorInfo, inspect};
pub use open::{Model, Opener, open};
pub use tensorferry_quant as quant;
pub use tensorferry_remap as remap;
pub use tensorferry_remap::{Builtins, Inputs, NameFilter, Recipe};
#[cfg(feature = "safetensors")]
pub use tensorferry_safetensors as safetensors;
pub use tensorferry_store as store;
pub use tensorferry_store::{
    Array, Checkpoint, DType, Error, ErrorKind, Limit, Limits, Metadata, Notice, NoticeKind,
    Result, Source, Tensor, TensorMap, TensorStore, Value, Workers, Writer,
};

/// Runs the README's Rust.
#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;
