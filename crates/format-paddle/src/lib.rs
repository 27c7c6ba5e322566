//! PaddlePaddle checkpoints (`.pdparams`, `.pdopt`, `.pdtensor`), read and written without Python.
//!
//! ```
//! use tensorferry_paddle::{Tensor, TensorMap, TensorStore};
//!
//! let mut weights = TensorMap::new();
//! weights.insert("fc.bias", Tensor::from_vec(vec![0.5f32, -1.0], &[2])?)?;
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.pdparams");
//! tensorferry_paddle::save(&weights, &path)?;
//!
//! let checkpoint = tensorferry_paddle::open(&path)?;
//! assert_eq!(checkpoint.tensor("fc.bias")?.to_vec::<f32>()?, [0.5, -1.0]);
//! # Ok::<(), tensorferry_paddle::Error>(())
//! ```
//!
//! Such a file is a pickle of numpy arrays, so any other pickle of numpy arrays opens too. None of its code
//! is run, and opening reads no array data. Nested containers flatten with dots; see [`ReadOptions::root`].
//!
//! numpy has no bfloat16, so Paddle stores it as `uint16`. As in `paddle.load`, every `uint16` array is
//! read as [`DType::BF16`], and so a [`DType::U16`] tensor cannot be written.
//!
//! Files that are no pickles are not read: `.pdiparams`, and those saved with `use_binary_format=True`.

#![forbid(unsafe_code)]

mod dialect;
mod write;

use std::path::Path;
use std::sync::Arc;

use tensorferry_pickle::Pickle;
pub use tensorferry_store as store;
pub use tensorferry_store::{
    Array, Checkpoint, DType, Error, ErrorKind, Layout, Metadata, Notice, ReadOptions, Result,
    Source, Tensor, TensorMap, TensorStore, Value,
};
use tensorferry_store::{FileSource, Limits, text};

use crate::dialect::Paddle;

/// Maps each key of a state dict to the name of its parameter.
const NAME_TABLE: &str = "StructuredToParameterName@@";
/// Says how to join the slices of arrays that were too large for protocols 2 and 3.
const SLICE_TABLE: &str = "UnpackBigParamInfor@@";

/// Whether `source` is a pickle, whole or not, other than torch's non-zip format.
pub fn sniff(source: &Arc<dyn Source>) -> Result<bool> {
    // That format is a series of pickles, of which the first is a number.
    let opens_a_series = || {
        Pickle::read(source.clone(), 0..64, &Limits::default()).is_ok_and(|first| {
            first.root().as_int::<i128>().is_some_and(|number| number > u64::MAX.into())
        })
    };
    Ok(Pickle::sniff(source)? && !opens_a_series())
}

/// Opens a file with the default options.
pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    read(Arc::new(FileSource::open(path)?), &ReadOptions::default())
}

/// Reads the names, dtypes and shapes. The tensors read their data from `source` when asked.
pub fn read(source: Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    if source.size() > 0 && !sniff(&source)? {
        return Err(Error::malformed("it is not a Paddle checkpoint, which is a single pickle")
            .in_file(source.name()));
    }
    let pickle = Pickle::read(source.clone(), 0..source.size(), &options.limits)?;
    let mut paddle = Paddle::default();
    let mut checkpoint = pickle.checkpoint("paddle", &mut paddle, source.size(), options)?;
    if !paddle.left_its_mark {
        checkpoint.variant = "plain pickle".into();
        let guessed = checkpoint
            .tensors
            .iter()
            .filter(|(_, tensor)| paddle.saw_u16 && tensor.dtype() == DType::BF16);
        let names = text::list(guessed.map(|(name, _)| name));
        if !names.is_empty() {
            let message = format!(
                "read uint16 arrays as bf16, as Paddle does, though nothing shows that Paddle \
                 wrote them: {names}"
            );
            checkpoint.notices.push(Notice::warning(message).with_code("uint16-as-bf16"));
        }
    }
    checkpoint.notices.extend(pickle.trailing_notice());
    let limits = options.limits.clone();
    checkpoint.values.read_with(move || {
        let pickle = Pickle::read(source.clone(), 0..source.size(), &limits)?;
        pickle.root().to_plain(&mut Paddle::default())
    });
    Ok(checkpoint)
}

/// Plans a state dict for `paddle.load`, in Paddle 2.6 or later. Does no I/O.
pub fn layout(store: &dyn TensorStore) -> Result<Layout> {
    write::layout(store, None)
}

/// Like [`layout`], with the state dict under `key`. Dots in it nest.
pub fn layout_under(store: &dyn TensorStore, key: &str) -> Result<Layout> {
    write::layout(store, Some(key))
}

/// Writes `store` to `path`, whole or not at all, replacing a file that exists.
pub fn save(store: &dyn TensorStore, path: impl AsRef<Path>) -> Result<Vec<Notice>> {
    layout(store)?.save(path)
}
