//! Decode and encode ggml's quantised block types, bit for bit.
//!
//! Each type is a [`DType`](store::DType) that carries its codec, so quantising is a cast and dequantising is
//! a read. Both are lazy, and run in fixed memory when a tensor is written.
//!
//! ```
//! use tensorferry_quant::store::{Tensor, TensorMap};
//! use tensorferry_quant::{Mix, Q4_K, Q6_K};
//!
//! let values: Vec<f32> = (0..512).map(|n| (n as f32).sin()).collect();
//! let weight = Tensor::from_vec(values.clone(), &[2, 256])?;
//!
//! let quantised = weight.cast(Q4_K)?;
//! assert_eq!(quantised.byte_len(), 2 * 144);
//! let restored = quantised.to_vec::<f32>()?;
//! assert!(restored.iter().zip(&values).all(|(a, b)| (a - b).abs() < 0.1));
//!
//! // A mix chooses a type for each tensor of a model, as llama-quantize does.
//! let mut model = TensorMap::new();
//! model.insert("blk.0.attn_q.weight", weight.clone())?;
//! model.insert("output_norm.weight", Tensor::full(1f32, &[256])?)?;
//! model.insert("output.weight", weight)?;
//! let choice = "q4_k_m".parse::<Mix>()?.choose(&model, false)?;
//! assert_eq!(choice.dtypes, [Some(Q4_K), None, Some(Q6_K)]);
//! # Ok::<(), tensorferry_quant::store::Error>(())
//! ```
//!
//! Decoding gives the bits that the `gguf` Python package gives. A cast to a `Q` type gives those
//! of llama-quantize b9222 on x86-64 without an importance matrix. The `IQ` types, and encoding
//! with an importance matrix, which [`encode_weighted`] does, have searches of their own. The
//! widest vector instructions that the processor has are chosen at run time, and all give the same
//! bytes.
//!
//! The formats, the mixes and the searches behind those casts are the work of the authors of
//! [ggml and llama.cpp](https://github.com/ggml-org/llama.cpp).
#![forbid(unsafe_code)]

mod bits;
mod cpu;
mod decode;
mod encode;
mod endian;
mod half;
mod imatrix;
mod importance;
mod mix;
pub mod scaled;
mod types;
mod weighted;

pub use endian::from_big_endian;
pub use imatrix::Imatrix;
pub use importance::Importance;
pub use mix::{DTypeChoice, Mix};
#[doc(hidden)]
pub use mix::{fitting_type, is_quantisable, requantised};
pub use tensorferry_store as store;
pub use types::*;
pub use weighted::{encode_weighted, uses_importance};
