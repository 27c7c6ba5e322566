//! Casts, plain and by blocks.

use tensorferry_store::{BlockType, DType, ErrorKind, Tensor};

/// Four values as four bytes.
static BYTES: BlockType = BlockType::new("bytes", 4, 4)
    .with_decoder(|bytes, values| {
        values.iter_mut().zip(bytes).for_each(|(value, &byte)| *value = byte.into())
    })
    .with_encoder(|values, bytes| {
        bytes.iter_mut().zip(values).for_each(|(byte, &value)| *byte = value as u8);
        values.iter().all(|&value| value < 256.0)
    });

fn row<T: tensorferry_store::Element>(values: &[T]) -> Tensor {
    Tensor::from_vec(values.to_vec(), &[values.len()]).unwrap()
}

#[test]
fn overflow_is_an_error_that_suggests_bf16_unless_allowed() {
    let error = row(&[1f32, -65520.0]).cast(DType::F16).unwrap().to_bytes().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfRange);
    assert!(error.help().unwrap().contains("bf16"));
    let allowed = row(&[-65520f32]).cast_allowing_overflow(DType::F16).unwrap();
    assert_eq!(allowed.to_vec::<f32>().unwrap(), [f32::NEG_INFINITY]);
    assert!(row(&[f32::MAX]).cast(DType::BF16).unwrap().to_bytes().is_err());
    assert!(row(&[1e300f64]).cast(DType::F32).unwrap().to_bytes().is_err());
}

#[test]
fn the_largest_values_and_infinities_are_no_overflow() {
    let values = row(&[65519.99f32, f32::INFINITY, f32::NAN])
        .cast(DType::F16)
        .unwrap()
        .to_vec::<f32>()
        .unwrap();
    assert_eq!(values[..2], [65504.0, f32::INFINITY]);
    assert!(values[2].is_nan());
}

#[test]
fn integers_are_read_only_as_themselves_unless_cast() {
    assert_eq!(row(&[-3i64]).to_vec::<i64>().unwrap(), [-3]);
    assert!(row(&[-3i64]).to_vec::<f32>().is_err() && row(&[1f32]).to_vec::<i32>().is_err());
    assert_eq!(row(&[-3i64]).cast(DType::F32).unwrap().to_vec::<f32>().unwrap(), [-3.0]);
}

#[test]
fn widening_in_place_overwrites_no_input_before_it_is_read() {
    // Values are converted 2048 at a time.
    for len in [4, 2044, 2048, 2052, 10_000] {
        let bytes: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
        let wanted: Vec<f32> = bytes.iter().map(|&byte| byte.into()).collect();
        let halves = row(&wanted).cast(DType::F16).unwrap().to_bytes().unwrap();
        let integers = bytes.iter().flat_map(|&byte| i32::from(byte).to_le_bytes()).collect();
        for (dtype, bytes) in [
            (DType::U8, bytes.clone()),
            (DType::Block(&BYTES), bytes),
            (DType::F16, halves),
            (DType::I32, integers),
        ] {
            let widened = Tensor::from_bytes(bytes, dtype, &[len]).unwrap().cast(DType::F32);
            assert_eq!(widened.unwrap().to_vec::<f32>().unwrap(), wanted, "{len} of {dtype}");
        }
    }
}

#[test]
fn a_region_may_cut_through_blocks_once_they_are_decoded() {
    let blocks =
        Tensor::from_bytes((0..16).collect::<Vec<u8>>(), DType::Block(&BYTES), &[2, 8]).unwrap();
    assert_eq!(blocks.slice(1, 3..6).unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(blocks.slice(1, 4..8).unwrap().to_bytes().unwrap(), [4, 5, 6, 7, 12, 13, 14, 15]);
    let cut = blocks.cast(DType::F32).unwrap().slice(1, 3..6).unwrap().permute(&[1, 0]).unwrap();
    assert_eq!(cut.to_vec::<f32>().unwrap(), [3.0, 11.0, 4.0, 12.0, 5.0, 13.0]);
}

#[test]
fn quantising_refuses_nan_and_what_the_type_cannot_hold() {
    let quantise =
        |last: f32| row(&[1.0, 2.0, 3.0, last]).cast(DType::Block(&BYTES)).unwrap().to_bytes();
    assert_eq!(quantise(4.0).unwrap(), [1, 2, 3, 4]);
    assert!(quantise(f32::NAN).unwrap_err().message().contains("NaN"));
    assert!(quantise(300.0).unwrap_err().message().contains("too large"));
    assert!(row(&[1f32; 3]).cast(DType::Block(&BYTES)).is_err());
}

#[test]
fn big_endian_complex_numbers_are_swapped_by_halves() {
    let bytes = [1f32, -2.0].map(f32::to_be_bytes).concat();
    let number = Tensor::from_bytes(bytes, DType::C64, &[]).unwrap().swap_bytes().unwrap();
    assert_eq!(number.bitcast(DType::F32).unwrap().to_vec::<f32>().unwrap(), [1.0, -2.0]);
}
