//! Elements a second on one thread for each encoder and decoder, from and to `f32` in memory.
#![allow(missing_docs, reason = "criterion's macro defines a public function")]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use tensorferry_quant::from_ggml_type;
use tensorferry_quant::store::{DType, Tensor};

const SHAPE: [usize; 2] = [32, 2048];

/// Roughly normal, like trained weights.
fn weights() -> Vec<f32> {
    let mut state = 1u32;
    let mut uniform = || {
        state = state.wrapping_mul(1664525).wrapping_add(1013904223);
        state.cast_signed() as f32 / i32::MAX as f32
    };
    (0..SHAPE[0] * SHAPE[1]).map(|_| (0..6).map(|_| uniform()).sum::<f32>() * 0.02).collect()
}

fn codecs(criterion: &mut Criterion) {
    let weights = weights();
    let plain = Tensor::from_vec(weights.clone(), &SHAPE).unwrap();
    let mut group = criterion.benchmark_group("codecs");
    group.throughput(Throughput::Elements(plain.element_count()));
    for dtype in (0..64).filter_map(from_ggml_type).filter(|dtype| dtype.is_quantised()) {
        // A type without an encoder decodes these arbitrary bytes.
        let len = weights.len() / dtype.block_len() * dtype.block_bytes();
        let mut blocks: Vec<_> =
            weights[..].iter().cycle().take(len).map(|x| (x.to_bits() >> 8) as u8).collect();
        if let Ok(encoded) = plain.cast(dtype) {
            group.bench_function(format!("encode/{dtype}"), |run| {
                run.iter(|| encoded.read_bytes_into(&mut blocks).unwrap());
            });
        }
        if let Ok(decoded) = Tensor::from_bytes(blocks, dtype, &SHAPE).unwrap().cast(DType::F32) {
            let mut values = weights.clone();
            group.bench_function(format!("decode/{dtype}"), |run| {
                run.iter(|| decoded.read_into(&mut values).unwrap());
            });
        }
    }
}

criterion_group!(benches, codecs);
criterion_main!(benches);
