//! The recipe language, through the public API.

mod captures;
mod completeness;
mod expressions;
mod files;
mod filter;
mod findings;
mod functions;
mod interface;
mod keys;
mod layering;
mod mistakes;
mod operations;
mod reversing;
mod transforms;

use tensorferry_remap::store::{Result, Tensor, TensorMap, TensorStore};
use tensorferry_remap::{Builtins, Inputs, Plan, Recipe};

/// Tensors that count up from 0, each going on from the last.
fn model(tensors: &[(&str, &[usize])]) -> TensorMap {
    let (mut model, mut counter) = (TensorMap::new(), (0..).map(|n| n as f32));
    for (name, shape) in tensors {
        let values = counter.by_ref().take(shape.iter().product()).collect();
        model.insert(*name, Tensor::from_vec::<f32>(values, shape).unwrap()).unwrap();
    }
    model
}

fn recipe(body: &str) -> Result<Recipe> {
    format!("format = 1\n{body}").parse()
}

fn plan(body: &str, inputs: &Inputs<'_>) -> Result<Plan> {
    recipe(body)?.apply(inputs, &Builtins::new())
}

fn run(body: &str, model: &TensorMap) -> Result<TensorMap> {
    Ok(plan(body, &Inputs::new(model))?.outputs.remove(0).tensors)
}

fn values(model: &TensorMap, name: &str) -> Vec<f32> {
    model.tensor(name).unwrap().to_vec().unwrap()
}

fn names(model: &TensorMap) -> Vec<&str> {
    model.names().collect()
}
