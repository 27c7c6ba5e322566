//! Tensors from big-endian files.

use tensorferry_store::{Result, Tensor};

/// The values of a tensor whose bytes came from a big-endian GGUF file. Reads nothing.
///
/// A quantised type has the fields swapped that llama.cpp's `gguf-convert-endian` swaps. One that it does not
/// convert, such as `iq2_xxs`, has no agreed big-endian form and gives a [`Tensor::unreadable`].
pub fn from_big_endian(tensor: &Tensor) -> Result<Tensor> {
    // The block's size, then the bytes of each number that is wider than one.
    macro_rules! swap {
        ($size:literal: $($field:expr),*) => {
            tensor.map_bytes(|bytes| {
                for block in bytes.as_chunks_mut::<$size>().0 {
                    $(block[$field].reverse();)*
                }
            })
        };
    }

    let dtype = tensor.dtype();
    match dtype.name() {
        _ if !dtype.is_quantised() => tensor.swap_bytes(),
        "mxfp4" | "nvfp4" => Ok(tensor.clone()),
        "q1_0" | "q2_0" | "q4_0" | "iq4_nl" => swap!(18: 0..2),
        "q4_1" => swap!(20: 0..2, 2..4),
        "q5_0" => swap!(22: 0..2, 2..6),
        "q5_1" => swap!(24: 0..2, 2..4, 4..8),
        "q8_0" => swap!(34: 0..2),
        "q2_k" => swap!(84: 80..82, 82..84),
        "q3_k" => swap!(110: 108..110),
        "q4_k" => swap!(144: 0..2, 2..4),
        "q5_k" => swap!(176: 0..2, 2..4),
        "q6_k" => swap!(210: 208..210),
        "iq4_xs" => swap!(136: 0..2, 2..4),
        "tq1_0" => swap!(54: 52..54),
        "tq2_0" => swap!(66: 64..66),
        _ => Tensor::unreadable(
            dtype,
            tensor.shape(),
            format!("big-endian {dtype} has no defined layout"),
        ),
    }
}
