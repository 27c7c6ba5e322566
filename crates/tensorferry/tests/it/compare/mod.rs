//! The commands that compare two models, and what their tests share.

mod diff;
mod infer;
mod reads;

use tensorferry::remap::Inputs;
use tensorferry::{Diff, DiffOptions, Model, Recipe, Tensor, TensorMap};

use crate::Scratch;

fn in_memory(store: &TensorMap) -> Model {
    Model::from_store("model", store).unwrap()
}

fn apply(recipe: &Recipe, store: &TensorMap) -> TensorMap {
    recipe.apply(&Inputs::new(store), &tensorferry::builtins()).unwrap().outputs.remove(0).tensors
}

fn diff(a: &TensorMap, b: &TensorMap, atol: Option<f64>) -> Diff {
    let mut options = DiffOptions::default();
    options.atol = atol;
    tensorferry::diff(&in_memory(a), &in_memory(b), &options).unwrap()
}

fn store(tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>) -> TensorMap {
    let mut store = TensorMap::new();
    for (name, tensor) in tensors {
        store.insert(name, tensor).unwrap();
    }
    store
}

fn renamed(source: &TensorMap, rename: impl Fn(&str) -> String) -> TensorMap {
    store(source.iter().map(|(name, tensor)| (rename(name), tensor.clone())))
}

/// With ones in every tensor whose name has `word`, as in a model that is yet to be trained.
fn with_ones(source: &TensorMap, word: &str) -> TensorMap {
    let mut fresh = source.clone();
    for (_, tensor) in fresh.iter_mut().filter(|(name, _)| name.contains(word)) {
        *tensor = Tensor::full(1f32, tensor.shape()).unwrap();
    }
    fresh
}

/// The sample in `base`, and in `longer` with a longer context.
fn two_contexts() -> Scratch {
    let scratch = Scratch::new();
    ["base", "longer"].iter().for_each(|folder| scratch.copy("samples/tiny-llama", folder));
    let mut config = scratch.json("base/config.json");
    (config["max_position_embeddings"], config["transformers_version"]) =
        (32768.into(), "9".into());
    scratch.write("longer/config.json", config.to_string());
    scratch
}
