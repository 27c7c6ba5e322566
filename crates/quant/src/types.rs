//! ggml's tensor types, and the numbers that files know them by.

use tensorferry_store::{BlockType, DType};

use crate::{decode, encode};

const PLAIN: &[(u32, DType)] = &[
    (0, DType::F32),
    (1, DType::F16),
    (24, DType::I8),
    (25, DType::I16),
    (26, DType::I32),
    (27, DType::I64),
    (28, DType::F64),
    (30, DType::BF16),
    (43, DType::F8E4M3),
];

macro_rules! block_types {
    (@copy $name:ident $block:expr) => { $block };
    (@decode $name:ident $block:expr) => { $block.with_decoder(decode::$name) };
    (@weighted $name:ident $block:expr) => { $block.with_decoder(decode::$name) };
    (@both $name:ident $block:expr) => {
        $block.with_decoder(decode::$name).with_encoder(encode::$name)
    };
    (@copy) => { "It can only be copied." };
    (@decode) => { "It can be decoded, but not encoded." };
    (@weighted) => { "It can be decoded, and encoded only with an importance matrix." };
    (@both) => { "It can be decoded and encoded." };
    ($(
        $id:literal $constant:ident $name:ident $len:literal in $bytes:literal, $codec:ident: $doc:literal;
    )*) => {
        $(#[doc = concat!($doc, " A block holds ", $len, " values in ", $bytes, " bytes.")]
        #[doc = block_types!(@$codec)]
        pub const $constant: DType =
            DType::Block(&block_types!(@$codec $name BlockType::new(stringify!($name), $len, $bytes)));)*

        const BLOCKS: &[(u32, DType)] = &[$(($id, $constant)),*];
    };
}

block_types! {
    2 Q4_0 q4_0 32 in 18, both: "4 bits and a scale.";
    3 Q4_1 q4_1 32 in 20, both: "4 bits, a scale and a minimum.";
    6 Q5_0 q5_0 32 in 22, both: "5 bits and a scale.";
    7 Q5_1 q5_1 32 in 24, both: "5 bits, a scale and a minimum.";
    8 Q8_0 q8_0 32 in 34, both: "8 bits and a scale.";
    9 Q8_1 q8_1 32 in 36, copy: "8 bits, a scale and a sum, for activations.";
    10 Q2_K q2_k 256 in 84, both: "2 bits, with a scale and a minimum for each 16.";
    11 Q3_K q3_k 256 in 110, both: "3 bits, with a scale for each 16.";
    12 Q4_K q4_k 256 in 144, both: "4 bits, with a scale and a minimum for each 32.";
    13 Q5_K q5_k 256 in 176, both: "5 bits, with a scale and a minimum for each 32.";
    14 Q6_K q6_k 256 in 210, both: "6 bits, with a scale for each 16.";
    15 Q8_K q8_k 256 in 292, copy: "8 bits, a scale and sums, for activations.";
    16 IQ2_XXS iq2_xxs 256 in 66, weighted: "Signed points of a grid of 256, eight values each.";
    17 IQ2_XS iq2_xs 256 in 74, weighted: "Signed points of a grid of 512, eight values each.";
    18 IQ3_XXS iq3_xxs 256 in 98, weighted: "Signed points of a grid of 256, four values each.";
    19 IQ1_S iq1_s 256 in 50, weighted: "Points of a ternary grid, with a scale for each 32.";
    20 IQ4_NL iq4_nl 32 in 18, both: "16 unevenly spaced levels and a scale.";
    21 IQ3_S iq3_s 256 in 110, both: "Signed points of a grid of 512, four values each.";
    22 IQ2_S iq2_s 256 in 82, weighted: "Signed points of a grid of 1024, eight values each.";
    23 IQ4_XS iq4_xs 256 in 136, both: "16 unevenly spaced levels, with a scale for each 32.";
    29 IQ1_M iq1_m 256 in 56, weighted: "Points of a ternary grid, with a scale for each 16.";
    34 TQ1_0 tq1_0 256 in 54, both: "Ternary digits, five to a byte, and a scale.";
    35 TQ2_0 tq2_0 256 in 66, both: "Ternary digits, four to a byte, and a scale.";
    39 MXFP4 mxfp4 32 in 17, both: "4-bit floats and a power of two.";
    40 NVFP4 nvfp4 64 in 36, decode: "4-bit floats, with an 8-bit float scale for each 16.";
    41 Q1_0 q1_0 128 in 18, decode: "Signs and a scale.";
    42 Q2_0 q2_0 64 in 18, copy: "2 bits and a scale.";
}

/// The dtype, plain or quantised, that ggml numbers `id`. `None` if the number is unknown or retired.
pub fn from_ggml_type(id: u32) -> Option<DType> {
    PLAIN.iter().chain(BLOCKS).find(|entry| entry.0 == id).map(|entry| entry.1)
}

/// ggml's number for `dtype`, if ggml has the type.
pub fn ggml_type(dtype: DType) -> Option<u32> {
    PLAIN.iter().chain(BLOCKS).find(|entry| entry.1 == dtype).map(|entry| entry.0)
}

/// Whether `dtype` has so few bits that it is only ever encoded with an importance matrix.
#[doc(hidden)]
pub fn needs_imatrix(dtype: DType) -> bool {
    [IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS].contains(&dtype)
}

/// The quantised types that can be written, with an importance matrix if not without.
#[doc(hidden)]
pub const ENCODABLE: &[DType] = &[
    Q8_0, Q6_K, Q5_1, Q5_0, Q5_K, Q4_1, Q4_0, Q4_K, IQ4_NL, IQ4_XS, MXFP4, Q3_K, IQ3_S, IQ3_XXS,
    Q2_K, IQ2_S, IQ2_XS, IQ2_XXS, TQ2_0, IQ1_M, TQ1_0, IQ1_S,
];
