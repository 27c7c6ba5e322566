//! The cast and transpose kernels on one core, beside the `half` crate.
#![allow(missing_docs, reason = "criterion's macros make public items")]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use half::slice::HalfFloatSliceExt;
use tensorferry_store::{DType, Tensor};

const SIDE: usize = 512;

fn kernels(criterion: &mut Criterion) {
    let values: Vec<f32> = (0..SIDE * SIDE).map(|index| (index as f32).sin()).collect();
    let stored = |dtype| {
        let bytes = Tensor::from_vec(values.clone(), &[SIDE, SIDE])
            .and_then(|tensor| tensor.cast(dtype)?.to_bytes());
        Tensor::from_bytes(bytes.unwrap(), dtype, &[SIDE, SIDE]).unwrap()
    };
    let mut group = criterion.benchmark_group("kernels");
    group.throughput(Throughput::Elements(values.len() as u64));
    let mut read = |name: String, tensor: Tensor| {
        let mut bytes = vec![0; tensor.byte_len() as usize];
        group.bench_function(name, |bencher| {
            bencher.iter(|| tensor.read_bytes_into(&mut bytes).unwrap())
        });
    };
    for (from, to) in [
        (DType::BF16, DType::F16),
        (DType::F32, DType::F16),
        (DType::F32, DType::BF16),
        (DType::F16, DType::F32),
    ] {
        read(format!("{from} to {to}"), stored(from).cast(to).unwrap());
    }
    for dtype in [DType::F16, DType::F32] {
        read(format!("transpose {dtype}"), stored(dtype).permute(&[1, 0]).unwrap());
    }
    let (mut halves, mut brains) =
        (vec![half::f16::ZERO; values.len()], vec![half::bf16::ZERO; values.len()]);
    group.bench_function("half: f32 to f16", |bencher| {
        bencher.iter(|| halves.convert_from_f32_slice(&values))
    });
    group.bench_function("half: f32 to bf16", |bencher| {
        bencher.iter(|| brains.convert_from_f32_slice(&values))
    });
}

criterion_group!(benches, kernels);
criterion_main!(benches);
