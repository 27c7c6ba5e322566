//! Read and write GGUF, the model format of [ggml] and llama.cpp.
//!
//! ```
//! use tensorferry_gguf::{self as gguf, Tensor, TensorMap, TensorStore, quant};
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.gguf");
//!
//! let mut model = TensorMap::new();
//! model.metadata_mut().insert("general.architecture", "demo");
//! model.metadata_mut().insert("demo.block_count", 1u32); // llama.cpp insists on a key's type
//! model.insert("output.weight", Tensor::full(127.0f32, &[2, 32])?.cast(quant::Q8_0)?)?;
//! gguf::save(&model, &path)?;
//!
//! // Opening reads the header alone. A tensor is read, and decoded, when its values are asked for.
//! let weight = gguf::open(&path)?.tensor("output.weight")?;
//! assert_eq!((weight.dtype(), weight.shape()), (quant::Q8_0, &[2, 32][..]));
//! assert_eq!(weight.to_vec::<f32>()?, [127.0; 64]);
//! # Ok::<(), gguf::Error>(())
//! ```
//!
//! Versions 2 and 3 are read, in either byte order, whole or split. Version 3 is written, little-endian.
//! Copying a file keeps its tensors' bytes, its alignment, and the order and types of its metadata.
//!
//! Shapes are row-major, so they are the reverse of what ggml prints. A string that is not UTF-8 is a
//! [`Value::Bytes`], and an array with one such string is a [`Array::Bytes`].
//!
//! The format allows more than ggml loads: names of 64 bytes or more, over four axes, empty tensors, nested
//! arrays, and an alignment that is no power of two. These are written as they are, with a warning.
//!
//! [ggml]: https://github.com/ggml-org/ggml

#![forbid(unsafe_code)]

mod caveats;
mod decode;
mod encode;
mod read;
mod spec;
mod split;
mod write;

use std::path::Path;
use std::sync::Arc;

pub use tensorferry_quant as quant;
pub use tensorferry_store as store;
pub use tensorferry_store::{
    Array, Checkpoint, DType, Error, ErrorKind, Layout, Metadata, Notice, ReadOptions, Result,
    Source, Tensor, TensorMap, TensorStore, Value,
};
use tensorferry_store::{FileSource, Folder, LocalFolder};

/// Whether `source` begins as a GGUF file does, of any version.
pub fn sniff(source: &Arc<dyn Source>) -> Result<bool> {
    let mut magic = [0; 4];
    if source.size() >= 4 {
        source.read_at(0, &mut magic)?;
    }
    Ok(magic == spec::MAGIC)
}

/// Opens a file. The first part of a split set stands for the whole set.
pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    let path = path.as_ref();
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    let source = Arc::new(FileSource::open(path)?);
    read_in(source, &LocalFolder::containing(path), &file_name, &ReadOptions::default())
}

/// Reads the header of a whole file. One part of a split set is an error; see [`read_in`].
pub fn read(source: Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    split::read_set(&source, None, options).map_err(|error| error.in_file(source.name()))
}

/// Like [`read`], for the file at the path `file_name` in `folder`. If it is the first part of a split set,
/// the others are read from beside it. The `split.*` keys are checked and left out of the metadata.
pub fn read_in(
    source: Arc<dyn Source>,
    folder: &dyn Folder,
    file_name: &str,
    options: &ReadOptions,
) -> Result<Checkpoint> {
    split::read_set(&source, Some((folder, file_name)), options)
        .map_err(|error| error.in_file(source.name()))
}

/// Plans a file, reading no tensor. Data is aligned to the `general.alignment` key, or else to 32 bytes.
pub fn layout(store: &dyn TensorStore) -> Result<Layout> {
    write::whole(store)
}

/// Plans a split set whose parts hold at most `max_bytes` of tensor data each, or one larger tensor.
///
/// Part `i` must be saved under the name that [`store::shards::part_name`] gives it. If everything fits in
/// one part, that is a plain file and takes the plain name. The first part has the metadata and the notices.
pub fn layout_split(store: &dyn TensorStore, max_bytes: u64) -> Result<Vec<Layout>> {
    write::parts(store, max_bytes)
}

/// Writes a file, replacing one that exists, and returns what the user should know about it.
pub fn save(store: &dyn TensorStore, path: impl AsRef<Path>) -> Result<Vec<Notice>> {
    layout(store)?.save(path)
}
