//! Tensors from big-endian files.

use tensorferry_store::{Result, Tensor};

/// The values of a tensor whose bytes came from a big-endian GGUF file. Reads nothing.
///
/// A quantised type whose big-endian form llama.cpp does not define gives a [`Tensor::unreadable`].
pub fn from_big_endian(tensor: &Tensor) -> Result<Tensor> {
    let dtype = tensor.dtype();
    match dtype.name() {
        _ if !dtype.is_quantised() => tensor.swap_bytes(),
        "mxfp4" | "nvfp4" => Ok(tensor.clone()),
        "q4_0" => tensor.map_bytes(swap_halves::<18, 0, 1>),
        "q8_0" => tensor.map_bytes(swap_halves::<34, 0, 1>),
        "q4_k" => tensor.map_bytes(swap_halves::<144, 0, 2>),
        "q6_k" => tensor.map_bytes(swap_halves::<210, 208, 1>),
        _ => Tensor::unreadable(dtype, tensor.shape(), format!("big-endian {dtype} has no defined layout")),
    }
}

/// Swaps `COUNT` 16-bit fields from byte `AT` of each block.
fn swap_halves<const BLOCK: usize, const AT: usize, const COUNT: usize>(bytes: &mut [u8]) {
    for block in bytes.as_chunks_mut::<BLOCK>().0 {
        block[AT..][..2 * COUNT].chunks_exact_mut(2).for_each(<[u8]>::reverse);
    }
}
