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
//! The reports serialise to the JSON that the command line prints. An error or a notice names an
//! option by its place in [`ConvertOptions`], as in `options.dtype = f16` or `options.writer.overwrite`.
#![forbid(unsafe_code)]

mod compare;
mod convert;
mod format;
mod open;
mod reach;
pub mod targets;

pub use compare::{diff, inspect};
pub use convert::{
    Conversion, ConvertOptions, Distance, Divergence, PlannedFile, PlannedOutput, PlannedTensor,
    RecipeChoice, Report, convert, save, transform, verify,
};
pub use format::Format;
pub use open::{Opener, open};
pub use tensorferry_compare::{
    AdapterInfo, DTypeTotal, Diff, DiffOptions, Fault, Finding, InferOptions, Inference,
    InspectOptions, Inspection, KeyDiff, Overview, Stats, TensorDiff, TensorInfo, TokenizerInfo,
    TypeTotal, Verdict, infer,
};
pub use tensorferry_llama_cpp::builtins;
pub use tensorferry_quant as quant;
pub use tensorferry_remap as remap;
pub use tensorferry_remap::{Builtins, Inputs, NameFilter, Recipe};
#[cfg(feature = "safetensors")]
pub use tensorferry_safetensors as safetensors;
pub use tensorferry_steps as steps;
pub use tensorferry_store as store;
pub use tensorferry_store::{
    Array, Checkpoint, DType, Error, ErrorKind, Limit, Limits, Metadata, Model, Notice, NoticeKind,
    Operation, Result, Source, Tensor, TensorMap, TensorStore, Tile, Value, Workers, Writer,
};
pub use tensorferry_target::MetadataEdit;

/// Runs the README's Rust.
#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;
