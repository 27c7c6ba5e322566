//! numpy's `.npz` and `.npy` files, which JAX and MLX also use, read and written without Python.
//!
//! ```
//! use tensorferry_npz::{Tensor, TensorMap, TensorStore};
//!
//! let mut weights = TensorMap::new();
//! weights.insert("fc/bias", Tensor::from_vec(vec![0.5f32, -1.0], &[2])?)?;
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.npz");
//! tensorferry_npz::save(&weights, &path)?;
//!
//! let checkpoint = tensorferry_npz::open(&path)?;
//! assert_eq!(checkpoint.tensor("fc/bias")?.to_vec::<f32>()?, [0.5, -1.0]);
//! # Ok::<(), tensorferry_npz::Error>(())
//! ```
//!
//! A `.npy` file is a short header and one array, and a `.npz` file is a zip archive of them. The
//! functions here read either, and write an archive; those in [`npy`] write a lone array.
//!
//! Arrays may be deflated, in Fortran order, and in either byte order. Those of Python objects,
//! strings, dates or records are listed but [unreadable](Tensor::unreadable): nothing is ever
//! unpickled. numpy has no bfloat16, so JAX and MLX store it as two bytes without a type (`V2`),
//! and such arrays are read and written as [`DType::BF16`].
//!
//! The format is the one that numpy documents in `numpy.lib.format`.

#![forbid(unsafe_code)]

mod array;
mod header;
mod literal;
pub mod npy;
mod npz;

use std::path::Path;
use std::sync::Arc;

pub use tensorferry_store as store;
use tensorferry_store::FileSource;
pub use tensorferry_store::{
    Array, Checkpoint, DType, Error, ErrorKind, Layout, Metadata, Notice, ReadOptions, Result,
    Source, Tensor, TensorMap, TensorStore, Value,
};

/// Whether `source` is a `.npy` file or a zip archive that begins with one, whole or not.
pub fn sniff(source: &Arc<dyn Source>) -> Result<bool> {
    Ok(npy::sniff(source)? || npz::sniff(source)?)
}

/// Opens a file with the default options.
pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    read(Arc::new(FileSource::open(path)?), &ReadOptions::default())
}

/// Reads the names, dtypes and shapes. The tensors read their data from `source` when asked.
pub fn read(source: Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    if npy::sniff(&source)? {
        return npy::read(source, options);
    }
    npz::read(&source, options).map_err(|error| error.in_file(source.name()))
}

/// Plans an archive like that of `numpy.savez`. Does no I/O.
pub fn layout(store: &dyn TensorStore) -> Result<Layout> {
    npz::layout(store)
}

/// Writes `store` to `path`, whole or not at all, replacing a file that exists.
pub fn save(store: &dyn TensorStore, path: impl AsRef<Path>) -> Result<Vec<Notice>> {
    layout(store)?.save(path)
}
