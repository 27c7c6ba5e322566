//! Python pickles, read without running their code, and the tensors in them.
//!
//! This crate is what `tensorferry-torch` and `tensorferry-paddle` share; to open a file, use one of those.
//! Its own API may change in any release.
//!
//! [`Pickle::read`] understands protocols 0 to 5. It imports and calls nothing: a call is kept as a value
//! that names its callable and its arguments. Long strings stay in the file until a tensor is read.
//! [`Pickle::checkpoint`] then flattens the values to named tensors. It knows dicts, lists, tuples and
//! numpy arrays, and asks a [`Dialect`] about everything a framework adds. [`Pickler`] writes.
//!
//! ```
//! use std::sync::Arc;
//! use tensorferry_pickle::{Pickle, Pickler};
//! use tensorferry_store::{MemorySource, Metadata, ReadOptions, Source, Tensor, TensorStore};
//!
//! let bias = Tensor::from_vec(vec![1.0f32, 2.0], &[2])?;
//! let mut pickler = Pickler::new(4);
//! pickler.dict_under(Some("model.fc"), |pickler| pickler.str("bias")?.array("bias", &bias))?;
//! let bytes = pickler.finish(&Metadata::new()).to_bytes()?;
//!
//! let file: Arc<dyn Source> = Arc::new(MemorySource::new("example", bytes));
//! let options = ReadOptions::default();
//! let pickle = Pickle::read(file.clone(), 0..file.size(), &options.limits)?;
//! let checkpoint = pickle.checkpoint("pickle", &mut (), file.size(), &options)?;
//! assert_eq!(checkpoint.root.as_deref(), Some("model"));
//! assert_eq!(checkpoint.tensor("fc.bias")?.to_vec::<f32>()?, [1.0, 2.0]);
//! # Ok::<(), tensorferry_store::Error>(())
//! ```
//!
//! The opcodes are those that Python's `pickletools` module documents.

#![forbid(unsafe_code)]

mod arena;
mod bytes;
mod callables;
mod copy;
mod describe;
mod machine;
mod node;
mod numpy;
mod opcode;
mod pickler;
mod plain;
mod tree;

pub use arena::Pickle;
pub use copy::Replacements;
pub use node::Node;
pub use pickler::Pickler;
pub use tree::{Dialect, Frame, Reading};
