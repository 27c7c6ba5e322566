//! Unpacking, merging and averaging, on models made in memory. The interop tests hold the same
//! steps to the libraries whose files they read.

mod adapter_files;
mod adapters;
mod average;
mod comfyui;
mod damage;
mod follow;
mod quantised;
mod requantise;

use serde_json::Value as Json;
use tensorferry_store::{
    Checkpoint, DType, Files, Flaw, Model, Result, Tensor, TensorMap, TensorStore,
};

/// A model whose one file is `file`.
fn model_with(file: &str, json: &Json, tensors: &[(&str, Tensor)]) -> Model {
    let mut map = TensorMap::new();
    for (name, tensor) in tensors {
        map.insert(*name, tensor.clone()).unwrap();
    }
    let mut files = Files::none("folder");
    files.write(file, json.to_string());
    Model::new("model", Checkpoint::new("test", "", map), files)
}

fn model(config: Json, tensors: &[(&str, Tensor)]) -> Model {
    model_with("config.json", &config, tensors)
}

fn floats(values: &[f32], shape: &[usize]) -> Tensor {
    Tensor::from_vec(values.to_vec(), shape).unwrap()
}

/// A tensor of arbitrary but finite values.
fn noise(dtype: DType, shape: &[usize]) -> Tensor {
    let len: usize = shape.iter().product();
    let wave = |at: usize| ((at * at + len) as f32).sin();
    if dtype.is_float() && dtype.block_bytes() > 1 {
        let values = floats(&(0..len).map(wave).collect::<Vec<_>>(), shape);
        return Tensor::from_bytes(values.cast(dtype).unwrap().to_bytes().unwrap(), dtype, shape)
            .unwrap();
    }
    let bytes: Vec<_> = (0..len * dtype.block_bytes()).map(|at| (wave(at) * 126.0) as u8).collect();
    Tensor::from_bytes(bytes, dtype, shape).unwrap()
}

fn values(model: &Model, name: &str) -> Vec<f32> {
    model.tensors.tensor(name).unwrap().to_vec().unwrap()
}

fn names(model: &Model) -> Vec<&str> {
    model.tensors.names().collect()
}

/// The model's flaws, each with its code.
fn flaws(model: &Model) -> Vec<(Flaw, &str)> {
    model.notices.iter().filter_map(|notice| Some((notice.flaw()?, notice.code()))).collect()
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let Err(error) = result else { panic!("it was not refused for {cause}") };
    assert!(error.to_string().contains(cause), "{error}");
}
