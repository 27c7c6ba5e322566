//! PyTorch checkpoints, read and written without Python and without running their code.
//!
//! ```
//! use tensorferry_torch::{Tensor, TensorMap, TensorStore};
//!
//! let mut weights = TensorMap::new();
//! weights.insert("fc.bias", Tensor::from_vec(vec![0.5f32, -1.0], &[2])?)?;
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.pt");
//! tensorferry_torch::save(&weights, &path)?;
//!
//! let checkpoint = tensorferry_torch::open(&path)?;
//! assert_eq!(checkpoint.tensor("fc.bias")?.to_vec::<f32>()?, [0.5, -1.0]);
//! # Ok::<(), tensorferry_torch::Error>(())
//! ```
//!
//! It reads what `torch.save` writes, in the zip format and the older one, TorchScript archives,
//! and tensors in a plain pickle. Nested containers flatten with dots; see [`ReadOptions::root`].
//! A module gives the names of its `state_dict()`, without what a class adds to that in code. A
//! distributed tensor gives the part that the file has, marked as incomplete. Sparse, nested, quantised
//! and meta tensors, and subclasses that only wrap others, are listed but
//! [unreadable](Tensor::unreadable).
//!
//! It writes the zip format, which `torch.load` accepts with `weights_only=True` and `mmap=True`.

#![forbid(unsafe_code)]

mod archive;
mod carry;
mod dialect;
mod distributed;
mod dtype;
mod legacy;
mod module;
mod read;
mod script;
mod storage;
mod storages;
mod tensor;
mod write;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use tensorferry_archive::Extent;
pub use tensorferry_store as store;
pub use tensorferry_store::{
    Array, Checkpoint, DType, Error, ErrorKind, Layout, Metadata, Notice, ReadOptions, Result,
    Source, Tensor, TensorMap, TensorStore, Value,
};
use tensorferry_store::{Callable, FileSource, Folder, Limits, PlainFile, VisitEntry, shards};

/// Whether `source` is a torch file, whole or not. It is also true of other zip and tar archives,
/// for which [`read()`] says what they are.
pub fn sniff(source: &Arc<dyn Source>) -> Result<bool> {
    Ok(read::kind(&Extent::whole(source))?.is_some())
}

/// Opens a file with the default options.
pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    read(Arc::new(FileSource::open(path)?), &ReadOptions::default())
}

/// Reads the names, dtypes and shapes. The tensors read their data from `source` when asked.
pub fn read(source: Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    read::checkpoint(&source, options).map_err(|error| error.in_file(source.name()))
}

/// Reads the file in `range` of `source` as a tree of data. It need not have tensors.
#[doc(hidden)]
pub fn read_plain(
    source: Arc<dyn Source>,
    range: Range<u64>,
    limits: &Limits,
) -> Result<PlainFile> {
    let len = range.end.saturating_sub(range.start);
    source.check_range(range.start, len)?;
    read::plain(&Extent { source, start: range.start, len }, limits)
}

/// Visits each entry of the dicts that the pickled object has under the names `tables`, in that
/// order, and gives the callables. Unlike [`read_plain`], it never holds more than one as data.
#[doc(hidden)]
pub fn read_tables(
    source: Arc<dyn Source>,
    limits: &Limits,
    tables: &[&str],
    visit: &mut VisitEntry<'_>,
) -> Result<Vec<Callable>> {
    read::tables(&Extent::whole(&source), limits, tables, visit)
        .map_err(|error| error.in_file(source.name()))
}

/// Reads the shards in `folder` that `index`, a `pytorch_model.bin.index.json`, names.
pub fn read_sharded(
    index: &dyn Source,
    folder: &dyn Folder,
    options: &ReadOptions,
) -> Result<Checkpoint> {
    shards::read_index(index, folder, &options.limits, |shard| read(shard, options))
}

/// Plans a state dict in the zip format. Tied tensors share one storage. Does no I/O.
pub fn layout(store: &dyn TensorStore) -> Result<Layout> {
    write::layout(store, None)
}

/// Like [`layout`], with the state dict under `key`. Dots in it nest.
pub fn layout_under(store: &dyn TensorStore, key: &str) -> Result<Layout> {
    write::layout(store, Some(key))
}

/// Like [`layout_under`], for tensors that came from `source`, whose `_metadata` they keep. With
/// `keep_values`, they take the place of the weights in a copy of its whole file.
#[doc(hidden)]
pub fn layout_like(
    store: &dyn TensorStore,
    key: Option<&str>,
    source: &Checkpoint,
    keep_values: bool,
) -> Result<Layout> {
    if keep_values {
        return carry::with_values(store, key, source);
    }
    carry::with_versions(store, key, source)
}

/// Writes `store` to `path`, whole or not at all, replacing a file that exists.
pub fn save(store: &dyn TensorStore, path: impl AsRef<Path>) -> Result<Vec<Notice>> {
    layout(store)?.save(path)
}
