//! What holds for every scheme and every kind of adapter.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tensorferry_steps::{Adapter, dequantize, merge_adapter};
use tensorferry_store::DType::*;
use tensorferry_store::{DType, Model, Tensor};

use crate::{adapters, names, noise, quantised};

#[test]
fn the_bytes_do_not_depend_on_the_tiles() {
    let mut results: Vec<_> = quantised::samples().into_iter().map(dequantize).collect();
    for (base, adapter) in adapters::samples() {
        results.push(merge_adapter(base, &adapter, 1.0));
    }
    for result in results {
        for (name, tensor) in &result.unwrap().tensors {
            let whole = tensor.to_bytes().unwrap();
            let whole = Tensor::from_bytes(whole, tensor.dtype(), tensor.shape()).unwrap();
            for region in [1, 7, 23, 100].into_iter().flat_map(|size| tensor.regions(size)) {
                let bytes = |tensor: &Tensor| tensor.region(&region).unwrap().to_bytes().unwrap();
                assert_eq!(bytes(tensor), bytes(&whole), "{name} {region:?}");
            }
        }
    }
}

/// Gives one tensor another dtype, and another shape unless there is none.
fn damage(model: &mut Model, which: Index, dtype: DType, shape: Option<&[usize]>) {
    let name = which.get(&names(model)).to_string();
    let (_, old) = model.tensors.iter().find(|(other, _)| *other == name).unwrap();
    let new = noise(dtype, shape.unwrap_or(old.shape()));
    model.tensors.set(&name, new);
}

fn read_all(result: tensorferry_store::Result<Model>) {
    for (_, tensor) in result.iter().flat_map(|model| model.tensors.iter()) {
        let _ = tensor.to_bytes();
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_dtype_or_shape_makes_a_panic(
        which: Index,
        dtype in select(&[Bool, U8, I8, I32, I64, F16, F32, F64, F8E4M3, F8E8M0, C64][..]),
        shape in prop::option::of(prop::collection::vec(select(&[0, 1, 2, 3, 7, 35][..]), 0..3)),
    ) {
        for mut model in quantised::samples() {
            damage(&mut model, which, dtype, shape.as_deref());
            read_all(dequantize(model));
        }
        for (base, adapter) in adapters::samples() {
            let (mut bad_base, mut bad_adapter) = (base.clone(), adapter.clone());
            damage(&mut bad_base, which, dtype, shape.as_deref());
            damage(&mut bad_adapter, which, dtype, shape.as_deref());
            let _ = Adapter::read(&bad_adapter).and_then(|adapter| adapter.products(&base));
            read_all(merge_adapter(base, &bad_adapter, 1.0));
            read_all(merge_adapter(bad_base, &adapter, 1.0));
        }
    }
}
