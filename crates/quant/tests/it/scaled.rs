//! Codes with their scales beside them. The interop tests have MLX, compressed-tensors and
//! comfy-kitchen decode the same.

use tensorferry_quant::Importance;
use tensorferry_quant::scaled::{Block, Codes, Format, Offset, Scale, quantise, round_trip};
use tensorferry_quant::store::{DType, ErrorKind, Tensor};

fn integers(bits: u8, block: Block, offset: Offset) -> Format {
    Format { codes: Codes::Integer(bits), block, scale: Scale::Float(DType::BF16), offset }
}

/// Each format, with the most error that it may leave of bell-shaped values.
fn formats() -> [(Format, f32); 11] {
    [
        (integers(2, Block::Group(32), Offset::Bias), 0.34),
        (integers(4, Block::Group(64), Offset::Bias), 0.088),
        (integers(4, Block::Group(128), Offset::None), 0.105),
        (integers(4, Block::Group(128), Offset::ZeroPoint), 0.1),
        (integers(8, Block::Row, Offset::None), 0.008),
        (Format { codes: Codes::I8, ..Format::fp8(Block::Tensor, DType::F32) }, 0.01),
        (Format::fp8(Block::Row, DType::F32), 0.028),
        (Format::fp8(Block::Tile([128, 128]), DType::BF16), 0.028),
        (Format::NVFP4, 0.088),
        (Format::MXFP4, 0.118),
        (Format::MXFP8, 0.028),
    ]
}

fn bell(shape: &[usize]) -> Tensor {
    let mut state = 1u64;
    let mut uniform = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 24) as f32 - 0.5
    };
    let values = (0..shape.iter().product()).map(|_| (0..6).map(|_| uniform()).sum::<f32>() / 30.0);
    Tensor::from_vec(values.collect(), shape).unwrap()
}

/// The norm of the error over that of the values, with each column weighed.
fn error(tensor: &Tensor, format: Format, importance: Option<&Importance>, weights: &[f32]) -> f32 {
    let (values, found) =
        (tensor.to_vec::<f32>().unwrap(), round_trip(tensor, format, importance).unwrap());
    let (mut noise, mut signal) = (0.0, 0.0);
    for ((value, found), weight) in values.iter().zip(found).zip(weights.iter().cycle()) {
        (noise, signal) =
            (noise + weight * (found - value).powi(2), signal + weight * value * value);
    }
    (noise / signal).sqrt()
}

#[test]
fn each_format_leaves_the_error_that_its_bits_allow() {
    for (format, most) in formats() {
        let found = error(&bell(&[130, 256]), format, None, &[1.0]);
        assert!(found < most && found > most / 2.0, "{format:?}: {found}");
    }
}

#[test]
fn importance_moves_the_error_to_the_other_columns() {
    let weights: Vec<f32> =
        (0..256).map(|column| if column % 16 == 5 { 1000.0 } else { 1.0 }).collect();
    let (tensor, importance) = (bell(&[32, 256]), Importance::new(&*weights, 256));
    for format in [integers(3, Block::Group(64), Offset::Bias), Format::NVFP4] {
        let [with, without] =
            [Some(&importance), None].map(|it| error(&tensor, format, it, &weights));
        assert!(with < 0.7 * without, "{format:?}: {with} against {without}");
    }
}

#[test]
fn any_region_has_the_bytes_of_the_whole() {
    let tensor = bell(&[2, 300, 384]);
    for (format, _) in formats().into_iter().filter(|(format, _)| format.block != Block::Tensor) {
        let [whole, again] = [(); 2].map(|()| quantise(&tensor, format, None, None).unwrap());
        let pairs = [(whole.codes, again.codes), (whole.scales, again.scales)];
        for (whole, again) in pairs.into_iter().chain(whole.offsets.zip(again.offsets)) {
            let (rows, columns) = (whole.shape()[1], whole.shape()[2]);
            let region = [1..2, rows / 2..rows, columns / 3..columns];
            let stored =
                Tensor::from_bytes(whole.to_bytes().unwrap(), whole.dtype(), whole.shape())
                    .unwrap();
            let [expected, found] =
                [stored, again].map(|it| it.region(&region).unwrap().to_bytes().unwrap());
            assert!(expected == found, "{format:?}");
        }
    }
}

#[test]
fn zeros_stay_zeros_and_nan_is_refused() {
    for (format, _) in formats() {
        let zeros = Tensor::zeros(DType::F32, &[2, 128]).unwrap();
        assert!(
            round_trip(&zeros, format, None).unwrap().iter().all(|it| it.abs() < 1e-20),
            "{format:?}"
        );
        let mut values = vec![0.5; 256];
        values[200] = f32::NAN;
        let damaged = round_trip(&Tensor::from_vec(values, &[2, 128]).unwrap(), format, None);
        assert_eq!(damaged.unwrap_err().kind(), ErrorKind::OutOfRange, "{format:?}");
    }
}

#[test]
fn mxfp4_is_quantised_again_without_loss() {
    let once = round_trip(&bell(&[8, 256]), Format::MXFP4, None).unwrap();
    let twice =
        round_trip(&Tensor::from_vec(once.clone(), &[8, 256]).unwrap(), Format::MXFP4, None);
    assert_eq!(twice.unwrap(), once);
}
