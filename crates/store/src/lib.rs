//! The core of tensorferry: lazy tensors, the [`TensorStore`] trait, and the one [`Writer`].
//!
//! A conversion is planned from headers alone and then streamed. A format's reader gives a [`Checkpoint`]
//! of [`Tensor`] handles, which hold no data. Slicing, permuting, joining and casting make new handles. A
//! format's encoder turns a store into a [`Layout`], in which every offset is known, and the [`Writer`]
//! fills it in: tile by tile, or by a kernel copy where that is faster.
//!
//! ```
//! use tensorferry_store::{DType, Tensor, TensorMap, TensorStore};
//!
//! let weight = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3])?;
//! let mut store = TensorMap::new();
//! store.insert("fc.weight", weight.permute(&[1, 0])?.cast(DType::F16)?)?;
//!
//! // Nothing has been computed until here.
//! assert_eq!(store.tensor("fc.weight")?.to_vec::<f32>()?, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
//! # Ok::<(), tensorferry_store::Error>(())
//! ```
//!
//! Shapes are row-major and bytes are little-endian everywhere.

mod cast;
mod checkpoint;
mod dtype;
mod element;
mod error;
#[cfg(feature = "json")]
pub mod json;
mod limits;
mod metadata;
mod model;
mod notice;
mod plain;
mod scratch;
#[cfg(feature = "json")]
mod serialise;
pub mod shards;
mod source;
mod store;
mod tensor;
#[doc(hidden)]
pub mod text;
mod workers;
mod write;

pub use checkpoint::{Callable, Checkpoint, Checksum, Outline, ReadOptions};
pub use dtype::{BlockType, DType};
pub use element::{Element, Scalar};
pub use error::{Error, ErrorKind, Result};
pub use half;
pub use limits::{Limit, Limits};
pub use metadata::{Array, Metadata, Value};
pub use model::{Files, Model, Origin, OutputHints};
pub use notice::{Allowed, Flaw, Notice, NoticeKind};
pub use plain::PlainValues;
#[doc(hidden)]
pub use plain::{Plain, PlainFile, PlainObject, VisitEntry};
pub use scratch::Buffer;
#[doc(hidden)]
pub use source::CheckedSource;
#[cfg(feature = "mmap")]
pub use source::MappedSource;
pub use source::{
    FileSource, Folder, LocalFolder, MemorySource, Source, SourceReader, StreamSource, SubFolder,
};
pub use store::{TensorMap, TensorStore};
pub use tensor::{Identity, Operation, Region, Tensor, Tile};
#[doc(hidden)]
pub use tensor::{Reads, confirm_reads};
pub use workers::Workers;
pub use write::{FileSet, Layout, Writer};
