//! Reads and writes Hugging Face's [safetensors](https://github.com/huggingface/safetensors) format: every
//! dtype, the metadata, and sharded folders, in fixed memory.
//!
//! ```
//! use tensorferry_safetensors::{Tensor, TensorMap, TensorStore};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.safetensors");
//! let mut model = TensorMap::new();
//! model.insert("fc.bias", Tensor::from_vec(vec![0.5f32, -1.0], &[2])?)?;
//! tensorferry_safetensors::save(&model, &path)?;
//!
//! let model = tensorferry_safetensors::open(&path)?;
//! assert_eq!(model.tensor("fc.bias")?.to_vec::<f32>()?, [0.5, -1.0]);
//! # Ok::<(), tensorferry_safetensors::Error>(())
//! ```
#![forbid(unsafe_code)]

mod header;
mod read;
mod views;
mod write;

use std::path::Path;
use std::sync::Arc;

pub use read::{read, sniff};
/// The version of the package that [`from_view`] and [`to_view`] are for.
pub use safetensors;
use store::{FileSource, Folder};
pub use tensorferry_store as store;
pub use tensorferry_store::{
    Array, Checkpoint, DType, Error, ErrorKind, Layout, Metadata, Notice, ReadOptions, Result,
    Source, Tensor, TensorMap, TensorStore, Value,
};
pub use views::{from_safetensors, from_view, to_view};
pub use write::layout;

/// Opens a file. Only its header is read.
pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    read(Arc::new(FileSource::open(path)?), &ReadOptions::default())
}

/// Reads the shards in `folder` that `index`, a `model.safetensors.index.json`, names.
pub fn read_sharded(
    index: &dyn Source,
    folder: &dyn Folder,
    options: &ReadOptions,
) -> Result<Checkpoint> {
    store::shards::read_index(index, folder, &options.limits, |shard| read(shard, options))
}

/// Writes a file, replacing one that exists, and says what it could not hold.
pub fn save(store: &dyn TensorStore, path: impl AsRef<Path>) -> Result<Vec<Notice>> {
    layout(store)?.save(path)
}
