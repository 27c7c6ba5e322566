use tensorferry_quant::store::{DType, ErrorKind, Result, Tensor};
use tensorferry_quant::{ENCODABLE, MXFP4, Q8_K, ggml_type, needs_imatrix};

use crate::{dtype, words};

fn encode(values: &[f32], dtype: DType) -> Result<Vec<u8>> {
    Tensor::from_vec(values.to_vec(), &[values.len()])?.cast(dtype)?.to_bytes()
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:08x}", crc32fast::hash(bytes))
}

pub(crate) fn samples() -> Vec<f32> {
    include_bytes!("../fixtures/values.f32")
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(f32::from_le_bytes)
        .collect()
}

fn encodable() -> Vec<DType> {
    ENCODABLE.iter().copied().filter(|&dtype| !needs_imatrix(dtype)).collect()
}

#[test]
fn encodes_as_ggml_does() {
    let table: Vec<_> = include_str!("../fixtures/encoded.txt").lines().map(words).collect();
    let samples = samples();
    assert_eq!(samples.len(), 768 * (table.len() - 1));
    for (row, values) in table[1..].iter().zip(samples.chunks(768)) {
        for (name, expected) in table[0].iter().zip(row).skip(1) {
            // There ggml's exponent wraps around, and it writes zeros with a huge scale.
            if (row[0], *name) == ("subnormal", "mxfp4") {
                continue;
            }
            assert_eq!(
                checksum(&encode(values, dtype(name)).unwrap()),
                *expected,
                "{} as {name}",
                row[0]
            );
        }
    }
}

#[test]
fn decodes_noise_as_the_gguf_package_does() {
    const VALUES: usize = 1 << 18;
    let states = std::iter::successors(Some(1u32), |n| {
        Some(n.wrapping_mul(1664525).wrapping_add(1013904223))
    });
    let noise: Vec<_> = states.skip(1).take(2 * VALUES).map(|state| (state >> 24) as u8).collect();
    for line in include_str!("../fixtures/decoded.txt").lines() {
        let [name, number, expected] = words(line)[..] else { panic!("{line}") };
        let dtype = dtype(name);
        assert_eq!(ggml_type(dtype), number.parse().ok());
        let blocks = noise[..VALUES / dtype.block_len() * dtype.block_bytes()].to_vec();
        let values = Tensor::from_bytes(blocks, dtype, &[VALUES]).unwrap().to_vec::<f32>().unwrap();
        let bytes: Vec<_> = values
            .iter()
            .map(|x| if x.is_nan() { 0x7fc0_0000 } else { x.to_bits() }.to_le_bytes())
            .collect();
        assert_eq!(checksum(bytes.as_flattened()), expected, "{name}");
    }
}

#[test]
fn a_block_does_not_depend_on_its_neighbours() {
    let values: Vec<_> = samples().chunks(256).step_by(4).flatten().copied().collect();
    for dtype in encodable() {
        let one_by_one =
            values.chunks(dtype.block_len()).flat_map(|block| encode(block, dtype).unwrap());
        assert!(one_by_one.eq(encode(&values, dtype).unwrap()), "{dtype}");
    }
}

#[test]
fn a_value_too_large_for_the_scales_is_refused() {
    // MXFP4's scale has the range of an f32.
    for dtype in encodable().into_iter().filter(|&dtype| dtype != MXFP4) {
        for huge in [1e9, -1e9, 1e11, 1e13, -1e15, 1e20, -1e30, f32::MAX, f32::MIN] {
            for rest in [0.0, 1.0, huge, -huge] {
                let mut values = [rest; 256];
                values[200] = huge;
                let refusal = encode(&values, dtype).err().map(|error| error.kind());
                assert_eq!(refusal, Some(ErrorKind::OutOfRange), "{huge} among {rest} as {dtype}");
            }
        }
    }
}

#[test]
fn a_type_without_a_codec_is_only_copied() {
    let tensor = Tensor::from_bytes([7; 292], Q8_K, &[256]).unwrap();
    assert_eq!(tensor.to_bytes().unwrap(), [7; 292]);
    assert_eq!(tensor.cast(DType::F32).unwrap_err().kind(), ErrorKind::Unsupported);
}
