//! Read and write the `ggml`, `ggmf` and `ggjt` model files that [ggml] programs used before GGUF.
//!
//! ```
//! use tensorferry_ggml::{self as ggml, Tensor, TensorMap, TensorStore};
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.bin");
//!
//! let mut model = TensorMap::new();
//! model.metadata_mut().extend([
//!     ("llama.embedding_length", 2u32),
//!     ("llama.multiple_of", 256),
//!     ("llama.attention.head_count", 1),
//!     ("llama.block_count", 1),
//!     ("llama.rope.dimension_count", 2),
//!     ("general.file_type", 0),
//! ]);
//! model.metadata_mut().insert("tokenizer.ggml.tokens", vec!["a".to_owned(), "b".to_owned()]);
//! model.insert("layers.0.ffn_norm.weight", Tensor::from_vec(vec![1.0f32, 2.0], &[2])?)?;
//! ggml::save(&model, &path)?;
//!
//! let file = ggml::open(&path)?;
//! assert_eq!(file.variant, "ggjt version 3, llama");
//! assert_eq!(file.tensor("layers.0.ffn_norm.weight")?.to_vec::<f32>()?, [1.0, 2.0]);
//! # Ok::<(), ggml::Error>(())
//! ```
//!
//! Each file is a magic number, a header and tensor records up to its end. The header differs from model to
//! model, and nothing in the file names the model. A [`Header`] says which metadata key goes where. Three are
//! built in, [`Header::LLAMA`], [`Header::WHISPER`] and [`Header::EVA02_CLIP`], and another takes a
//! few lines.
//!
//! Quantised blocks changed their layout twice in May 2023. A tensor in an older layout is refused by name.
//! Tensor names and tokens are carried as they are, not translated to or from GGUF's conventions.
//!
//! # Files that were cut short
//!
//! A cut inside the header or a record is an error. But the format has no tensor count, index or checksum,
//! so a file cut exactly between two records is well formed. That is caught where the header states a number
//! of layers ([`Field::Layers`]): it is an error if no tensor is left, and a warning if a layer is missing
//! or the last has fewer tensors than the one before. The loss of tensors that follow the last layer, or of
//! the end of a model's only layer, cannot be detected.
//!
//! [ggml]: https://github.com/ggml-org/ggml

#![forbid(unsafe_code)]

mod container;
mod header;
mod models;
mod read;
mod record;
mod write;

use std::path::Path;
use std::sync::Arc;

pub use container::Container;
pub use header::{Field, Header};
pub use tensorferry_quant as quant;
pub use tensorferry_store as store;
use tensorferry_store::FileSource;
pub use tensorferry_store::{
    Array, Checkpoint, DType, Error, ErrorKind, Layout, Metadata, Notice, ReadOptions, Result,
    Source, Tensor, TensorMap, TensorStore, Value,
};

/// Whether `source` begins with the magic number of a [`Container`].
pub fn sniff(source: &Arc<dyn Source>) -> Result<bool> {
    Ok(source.size() >= 4 && Container::of(&**source)?.is_some())
}

/// Opens a file; see [`read`].
pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    read(Arc::new(FileSource::open(path)?), &ReadOptions::default())
}

/// Reads the header and the place of each tensor, by whichever built-in [`Header`] leads exactly to the end
/// of the file. The key `general.architecture` says which that was.
pub fn read(source: Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    models::read_any(&source, options).map_err(|error| error.in_file(source.name()))
}

/// Like [`read`], for a file that is known to have this header, in any [`Container`].
pub fn read_with(
    source: Arc<dyn Source>,
    header: &Header,
    options: &ReadOptions,
) -> Result<Checkpoint> {
    read::file(&source, header, options).map_err(|failure| failure.error.in_file(source.name()))
}

/// Plans a file, reading no tensor. It has the built-in [`Header`] that the key `general.architecture`
/// names, or else LLaMA's. An error lists all the keys that the header needs and the metadata lacks.
pub fn layout(store: &dyn TensorStore) -> Result<Layout> {
    layout_with(store, models::for_metadata(store.metadata()))
}

/// Like [`layout`], with this header.
pub fn layout_with(store: &dyn TensorStore, header: &Header) -> Result<Layout> {
    write::file(store, header)
}

/// Writes a file, replacing one that exists, and returns what the user should know about it.
pub fn save(store: &dyn TensorStore, path: impl AsRef<Path>) -> Result<Vec<Notice>> {
    layout(store)?.save(path)
}
