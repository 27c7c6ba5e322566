//! Which tensors a record can hold.

use tensorferry_store::{DType, Error, Result};

use crate::container::CURRENT_BLOCKS;
use crate::quant;

/// `GGML_MAX_DIMS`.
pub(crate) const MAX_RANK: usize = 4;
/// Higher numbers meant other types in these files than they do in GGUF.
const LAST_TYPE: u32 = 15;

/// The dtype that `number` stands for in a file with this edition of the block layouts.
pub(crate) fn dtype(number: u32, blocks: u32) -> Result<DType> {
    let obsolete = |what: String| {
        Error::unsupported(what)
            .with_help("convert the model again from an f16 file or its original weights")
    };
    let dtype = match number {
        4 => return Err(obsolete("its type is q4_2 or GPTQ, which are obsolete".to_owned())),
        5 => return Err(obsolete("its type is q4_3, which is obsolete".to_owned())),
        _ => quant::from_ggml_type(number).filter(|_| number <= LAST_TYPE),
    };
    let dtype = dtype.ok_or_else(|| Error::malformed(format!("its type {number} is unknown")))?;
    if !has_current_layout(dtype, blocks) {
        return Err(obsolete(format!(
            "its {dtype} blocks have an obsolete layout, from before ggjt version 3 (May 2023)"
        )));
    }
    Ok(dtype)
}

/// Edition 1 reordered the bits of the 4- and 5-bit types; edition 2 halved the scales of the 4- and 8-bit.
fn has_current_layout(dtype: DType, blocks: u32) -> bool {
    !dtype.is_quantised()
        || blocks == CURRENT_BLOCKS
        || (blocks == 1 && [quant::Q5_0, quant::Q5_1].contains(&dtype))
}

pub(crate) fn type_number(dtype: DType, blocks: u32) -> Option<u32> {
    quant::ggml_type(dtype)
        .filter(|&number| number <= LAST_TYPE && has_current_layout(dtype, blocks))
}

/// The file type (`ggml_ftype`) of a model whose matrices have the type of this number.
pub(crate) fn file_type(type_number: u32) -> Option<u32> {
    match type_number {
        // f32, f16, q4_0 and q4_1, and then q2_k to q6_k.
        0..=3 | 10..=14 => Some(type_number),
        // q5_0, q5_1 and q8_0.
        6 => Some(8),
        7 => Some(9),
        8 => Some(7),
        _ => None,
    }
}
