//! Reads the weights of an [ONNX](https://github.com/onnx/onnx) model, lazily. It writes nothing.
//!
//! ```
//! use tensorferry_onnx::TensorStore;
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/torchscript.onnx");
//! let model = tensorferry_onnx::open(path)?;
//!
//! // The file calls this weight `onnx::MatMul_` and a number, and stores it as [in, out].
//! let weight = model.tensor("blocks.0.up.weight")?;
//! assert_eq!(weight.shape(), [6, 4]);
//! # Ok::<(), tensorferry_onnx::Error>(())
//! ```
//!
//! # What is listed
//!
//! The initializers and the nodes' tensors, such as a `Constant`'s, of the main graph, its subgraphs and
//! the model's functions. Strings, sparse tensors and integers of under 8 bits are listed as
//! [unreadable](Tensor::unreadable). A quantised model's codes, scales and zero points are listed as they are.
//!
//! An exported graph also has thousands of small constants, such as shapes and axes. They are left out
//! with a notice, unless the [root](ReadOptions::root) is `.`.
//!
//! # Names
//!
//! torch's exporters drop the name of a weight that they transpose or fold. Where the graph shows which
//! layer the weight belongs to, it is listed as `LAYER.weight`, with a notice. A `MatMul`'s weight is then
//! transposed back to torch's `[out, in]`. A batch norm stays folded into its convolution.
//!
//! # Metadata
//!
//! The model's own fields are under `onnx.`, as in `onnx.producer_name` and `onnx.opset.ai.onnx`.
//! Its `metadata_props` keep their keys.
#![forbid(unsafe_code)]

mod constants;
mod data;
mod external;
mod graph;
mod listing;
mod names;
mod notices;
mod proto;
mod sniff;

use std::path::Path;
use std::sync::Arc;

pub use sniff::sniff;
pub use tensorferry_store as store;
pub use tensorferry_store::{
    Array, Checkpoint, DType, Error, ErrorKind, Folder, Metadata, Notice, ReadOptions, Result,
    Source, Tensor, TensorMap, TensorStore, Value,
};
use tensorferry_store::{FileSource, LocalFolder};

/// Opens a file, with the external data beside it. The tensors are read when they are asked for.
pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    let path = path.as_ref();
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    let source = Arc::new(FileSource::open(path)?);
    read(source, Some((&LocalFolder::containing(path), &file_name)), &ReadOptions::default())
}

/// Reads a model's graph, and steps over its tensors' data.
///
/// `beside` is a folder and the model's path in it. External data is taken only from the model's own
/// folder and those below it. Without `beside`, a model that has external data is an error.
pub fn read(
    source: Arc<dyn Source>,
    beside: Option<(&dyn Folder, &str)>,
    options: &ReadOptions,
) -> Result<Checkpoint> {
    listing::checkpoint(&source, beside, options).map_err(|error| error.in_file(source.name()))
}
