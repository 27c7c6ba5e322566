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
//! numpy has no bfloat16, so Paddle stores it as `uint16`. As in `paddle.load`, such an array is read as
//! [`DType::BF16`] if the file's content or its name shows that it is Paddle's, and so a [`DType::U16`] tensor
//! cannot be written.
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

/// The endings that Paddle's files have.
const ENDINGS: [&str; 3] = [".pdparams", ".pdopt", ".pdtensor"];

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
    let is_named_paddles = ENDINGS.iter().any(|ending| source.name().ends_with(ending));
    let mut paddle = Paddle::new(is_named_paddles);
    let mut checkpoint = pickle.checkpoint("paddle", &mut paddle, source.size(), options)?;
    let is_paddles = is_named_paddles || paddle.left_its_mark;
    if paddle.saw_u16 && is_paddles && !is_named_paddles {
        // The mark may come after the first array.
        checkpoint = pickle.checkpoint("paddle", &mut Paddle::new(true), source.size(), options)?;
    }
    if !paddle.left_its_mark {
        checkpoint.variant = "plain pickle".into();
        if paddle.saw_u16 {
            checkpoint.notices.extend(uint16_notice(&checkpoint, is_paddles));
        }
    }
    checkpoint.notices.extend(pickle.trailing_notice());
    let limits = options.limits.clone();
    checkpoint.values.read_with(move || {
        let pickle = Pickle::read(source.clone(), 0..source.size(), &limits)?;
        pickle.root().to_plain(&mut Paddle::new(is_paddles))
    });
    Ok(checkpoint)
}

/// Says how uint16 was read, in a file of which only the name can tell whether Paddle wrote it.
fn uint16_notice(checkpoint: &Checkpoint, is_paddles: bool) -> Option<Notice> {
    let dtype = if is_paddles { DType::BF16 } else { DType::U16 };
    let arrays = checkpoint.tensors.iter().filter(|(_, tensor)| tensor.dtype() == dtype);
    let names = text::list(arrays.map(|(name, _)| name));
    if names.is_empty() {
        return None;
    }
    Some(if is_paddles {
        Notice::note(format!("read uint16 arrays as bf16, as `paddle.load` does: {names}"))
            .with_code("uint16-as-bf16")
    } else {
        let hint = "if they are Paddle's bf16, end the file's name in .pdparams";
        Notice::note(format!("read uint16 arrays as integers: {names}; {hint}"))
            .with_code("uint16-as-integers")
    })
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
