//! Implements `TensorStore` for a type of one's own, runs a recipe on it, and saves the result.
//!
//! `cargo run --example own_store`

use tensorferry::{Inputs, Metadata, Recipe, Result, Tensor, TensorStore};

/// A network as some program holds it: each layer's weights as `[inputs, outputs]`.
struct Network {
    layers: Vec<(String, Tensor)>,
    metadata: Metadata,
}

impl TensorStore for Network {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        Box::new(self.layers.iter().map(|(name, _)| name.as_str()))
    }

    // A tensor is a cheap handle. For data that is not in memory, see `Tensor::from_source`.
    fn get(&self, name: &str) -> Option<Tensor> {
        self.layers.iter().find(|(known, _)| known == name).map(|(_, tensor)| tensor.clone())
    }
}

const RECIPE: &str = r#"
format = 1

[tensors]
"dense_{i}/kernel" = { to = "layers.{i}.weight", transpose = true }
"#;

fn main() -> Result<()> {
    let network = Network {
        layers: vec![
            (
                "dense_0/kernel".into(),
                Tensor::from_vec(vec![1f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3])?,
            ),
            ("dense_1/kernel".into(), Tensor::from_vec(vec![7f32, 8.0, 9.0], &[3, 1])?),
        ],
        metadata: Metadata::new(),
    };
    let plan = RECIPE
        .parse::<Recipe>()?
        .apply(&Inputs::new(&network).dtype("f16"), &tensorferry::builtins())?;

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("network.safetensors");
    tensorferry::save(&plan.outputs[0].tensors, &path)?;

    let first = tensorferry::open(&path)?.tensor("layers.0.weight")?;
    assert_eq!(first.to_vec::<f32>()?, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    Ok(())
}
