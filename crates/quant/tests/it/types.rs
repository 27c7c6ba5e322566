use tensorferry_quant::store::{DType, Tensor};
use tensorferry_quant::{IQ2_XXS, from_big_endian, from_ggml_type, ggml_type};

use crate::dtype;

#[test]
fn numbers_and_dtypes_match_one_to_one() {
    let retired = [4, 5, 31, 32, 33, 36, 37, 38];
    for id in 0..64 {
        let known = id < 44 && !retired.contains(&id);
        assert_eq!(from_ggml_type(id).and_then(ggml_type), known.then_some(id));
    }
    assert_eq!(from_ggml_type(30), Some(DType::BF16));
    assert_eq!(ggml_type(DType::U8), None);
}

#[test]
fn big_endian_blocks_have_their_wide_fields_swapped() {
    for (names, at, order) in [
        ("f32 i32", 0, &[3, 2, 1, 0][..]),
        ("bf16 q1_0 q2_0 q4_0 q8_0 iq4_nl", 0, &[1, 0]),
        ("q4_1 q4_k q5_k iq4_xs", 0, &[1, 0, 3, 2]),
        ("q5_0", 0, &[1, 0, 5, 4, 3, 2]),
        ("q5_1", 0, &[1, 0, 3, 2, 7, 6, 5, 4]),
        ("q2_k", 80, &[81, 80, 83, 82]),
        ("q3_k", 108, &[109, 108]),
        ("q6_k", 208, &[209, 208]),
        ("tq1_0", 52, &[53, 52]),
        ("tq2_0", 64, &[65, 64]),
        ("i8 mxfp4 nvfp4", 0, &[]),
    ] {
        for dtype in names.split(' ').map(dtype) {
            let mut block: Vec<u8> = (0..dtype.block_bytes() as u8).collect();
            let stored =
                Tensor::from_bytes(block.repeat(3), dtype, &[3, dtype.block_len()]).unwrap();
            block[at..][..order.len()].copy_from_slice(order);
            assert_eq!(
                from_big_endian(&stored).unwrap().to_bytes().unwrap(),
                block.repeat(3),
                "{dtype}"
            );
        }
    }
}

#[test]
fn an_undefined_byte_order_is_never_guessed() {
    let tensor = from_big_endian(&Tensor::zeros(IQ2_XXS, &[256]).unwrap()).unwrap();
    assert!(tensor.check_readable().unwrap_err().message().contains("big-endian iq2_xxs"));
}
