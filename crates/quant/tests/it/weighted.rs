use tensorferry_quant::store::{DType, ErrorKind, Tensor};
use tensorferry_quant::{
    ENCODABLE, Importance, Q4_K, encode_weighted, needs_imatrix, uses_importance,
};

use crate::codecs::samples;

/// The types to which importance makes a difference.
fn searched() -> impl Iterator<Item = DType> {
    ENCODABLE.iter().copied().filter(|&dtype| uses_importance(dtype))
}

/// Every eighth column, from `first`, matters a hundred times more than the others.
fn energies(first: usize) -> Vec<f32> {
    (0..256).map(|column| if column % 8 == first { 100.0 } else { 1.0 }).collect()
}

fn encode(values: &[f32], dtype: DType, energies: &[f32]) -> Tensor {
    let tensor = Tensor::from_vec(values.to_vec(), &[values.len() / 256, 256]).unwrap();
    encode_weighted(&tensor, dtype, &Importance::new(energies, 256)).unwrap()
}

/// The weighted squared error, as a share of the weighted squares.
fn error(values: &[f32], encoded: &Tensor, energies: &[f32]) -> f64 {
    let (mut noise, mut signal) = (0.0, 1e-300);
    for (at, decoded) in encoded.to_vec::<f32>().unwrap().into_iter().enumerate() {
        let (value, energy) = (f64::from(values[at]), f64::from(energies[at % 256]));
        noise += energy * (f64::from(decoded) - value).powi(2);
        signal += energy * value * value;
    }
    noise / signal
}

#[test]
fn normal_values_lose_little_more_than_their_bits_demand() {
    let (values, alike) = (&samples()[..768], [1.0; 256]);
    for dtype in searched() {
        let bits = 8.0 * dtype.block_bytes() as f64 / dtype.block_len() as f64;
        // No code can do better than 4^-bits, and these spend up to a bit on scales.
        let ratio = error(values, &encode(values, dtype, &alike), &alike) * 4f64.powf(bits);
        assert!((0.8..5.0).contains(&ratio), "{dtype}: {ratio}");
    }
}

#[test]
fn important_columns_lose_less() {
    let (values, energies) = (&samples()[..768], energies(3));
    for dtype in searched() {
        let weighted = error(values, &encode(values, dtype, &energies), &energies);
        let blind = error(values, &encode(values, dtype, &[1.0; 256]), &energies);
        assert!(weighted < 0.85 * blind, "{dtype}: {weighted} against {blind}");
    }
}

#[test]
fn odd_values_are_never_much_worse_than_zeros() {
    let (samples, energies) = (samples(), energies(0));
    for (kind, values) in samples.chunks(768).enumerate() {
        for dtype in searched() {
            let error = error(&values[..256], &encode(&values[..256], dtype, &energies), &energies);
            assert!(error < 1.1, "{dtype} on the samples of kind {kind}: {error}");
        }
    }
}

#[test]
fn each_expert_has_its_own_importance_in_any_region() {
    let values = &samples()[..2048];
    let stack = Tensor::from_vec(values.to_vec(), &[2, 2, 512]).unwrap();
    let energies = [energies(0), energies(1), energies(2), energies(3)].concat();
    for dtype in searched().filter(|&dtype| !needs_imatrix(dtype)) {
        let encoded = encode_weighted(&stack, dtype, &Importance::new(&*energies, 512)).unwrap();
        let whole = encoded.to_bytes().unwrap();
        for (at, expected) in whole.chunks(whole.len() / 8).enumerate() {
            let (expert, row, half) = (at / 4, at / 2 % 2, at % 2);
            let region = [expert..expert + 1, row..row + 1, 256 * half..256 * (half + 1)];
            assert_eq!(*encoded.read_region_bytes(&region).unwrap(), *expected, "{dtype}");
            let energies = &energies[512 * expert + 256 * half..][..256];
            let alone = encode(&values[256 * at..][..256], dtype, energies);
            assert_eq!(alone.to_bytes().unwrap(), expected, "{dtype}");
        }
    }
}

#[test]
fn what_cannot_be_stored_is_refused() {
    for dtype in searched() {
        for bad in [f32::NAN, f32::INFINITY, 1e9, -1e9, 1e20, f32::MIN] {
            let mut values = [1.0; 256];
            values[200] = bad;
            let refusal = encode(&values, dtype, &energies(0)).to_bytes().unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::OutOfRange, "{bad} as {dtype}");
        }
    }
    let tensor = Tensor::zeros(DType::F32, &[2, 512]).unwrap();
    assert!(encode_weighted(&tensor, Q4_K, &Importance::alike(256)).is_err());
}

#[test]
fn a_matrix_of_zeros_counts_columns_alike() {
    let values = &samples()[..256];
    let [zeros, ones] = [0.0, 1.0].map(|energy| encode(values, Q4_K, &[energy; 256]).to_bytes());
    assert_eq!(zeros.unwrap(), ones.unwrap());
}
