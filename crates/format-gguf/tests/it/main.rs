//! The public API, against the `gguf` package's files and against damaged ones.

mod damaged;
mod round_trip;
mod split;
mod written;

use std::sync::Arc;

use tensorferry_gguf::store::{Limits, MemorySource};
use tensorferry_gguf::{Checkpoint, DType, ReadOptions, Result, Tensor, TensorMap, TensorStore};

const LITTLE: &[u8] = include_bytes!("../fixtures/little.gguf");
const BIG: &[u8] = include_bytes!("../fixtures/big.gguf");

fn read(bytes: &[u8]) -> Result<Checkpoint> {
    read_within(bytes, Limits::default())
}

fn read_within(bytes: &[u8], limits: Limits) -> Result<Checkpoint> {
    let source = Arc::new(MemorySource::new("test.gguf", bytes.to_vec()));
    tensorferry_gguf::read(source, &ReadOptions::default().with_limits(limits))
}

fn encode(store: &dyn TensorStore) -> Vec<u8> {
    tensorferry_gguf::layout(store).unwrap().to_bytes().unwrap()
}

fn contents(store: &dyn TensorStore) -> Vec<(&str, DType, Vec<usize>, Vec<u8>)> {
    let entries = store.entries().unwrap().into_iter();
    entries.map(|(name, t)| (name, t.dtype(), t.shape().to_vec(), t.to_bytes().unwrap())).collect()
}

/// `count` tensors of 32 bytes, called `t0`, `t1` and so on.
fn model(count: u16) -> TensorMap {
    let mut model = TensorMap::new();
    model.metadata_mut().insert("general.architecture", "demo");
    for index in 0..count {
        model.insert(format!("t{index}"), Tensor::full(f32::from(index), &[8]).unwrap()).unwrap();
    }
    model
}
