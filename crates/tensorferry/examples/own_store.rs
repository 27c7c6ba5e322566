//! Implements `TensorStore` for a type of one's own, runs a recipe on it, and saves the result.
//!
//! `cargo run --example own_store`

use tensorferry::remap::Inputs;
use tensorferry::{Metadata, Recipe, Result, Tensor, TensorStore};

/// A network as some program holds it: each layer's weights as `[inputs, outputs]`.
struct Network {
    names: Vec<String>,
    layers: Vec<([usize; 2], Vec<f32>)>,
    metadata: Metadata,
}

impl TensorStore for Network {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        Box::new(self.names.iter().map(String::as_str))
    }

    fn get(&self, name: &str) -> Option<Tensor> {
        let (shape, values) = &self.layers[self.names.iter().position(|known| known == name)?];
        Tensor::from_vec(values.clone(), shape).ok()
    }
}

const RECIPE: &str = r#"
format = 1

[tensors]
"dense_{i}/kernel" = { to = "layers.{i}.weight", transpose = true }
"#;

fn main() -> Result<()> {
    let network = Network {
        names: vec!["dense_0/kernel".into(), "dense_1/kernel".into()],
        layers: vec![([2, 3], vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0]), ([3, 1], vec![7.0, 8.0, 9.0])],
        metadata: Metadata::new(),
    };
    let plan =
        RECIPE.parse::<Recipe>()?.apply(&Inputs::new(&network).dtype("f16"), &tensorferry::builtins())?;

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("network.safetensors");
    tensorferry::save(&plan.outputs[0].tensors, &path)?;

    let first = tensorferry::open(&path)?.tensor("layers.0.weight")?;
    assert_eq!(first.to_vec::<f32>()?, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    Ok(())
}
