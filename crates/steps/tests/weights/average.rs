use serde_json::json;
use tensorferry_steps::average;
use tensorferry_store::DType::{BF16, F32};
use tensorferry_store::{Flaw, Model, Tensor, TensorStore};

use crate::{assert_refused, flaws, floats, model, noise, values};

fn checkpoint(weight: f32, steps: i64) -> Model {
    let weight = floats(&[weight, 0.1, f32::MAX], &[3]);
    let steps = Tensor::from_vec(vec![steps], &[]).unwrap();
    model(json!({}), &[("w", weight.clone()), ("tied", weight), ("steps", steps)])
}

#[test]
fn the_mean_keeps_what_is_frozen_and_what_is_tied() {
    let mean = average([1.0, 2.0, 6.0].map(|weight| checkpoint(weight, 7)).into()).unwrap();
    assert_eq!(values(&mean, "w"), [3.0, 0.1, f32::MAX]);
    let tensor = |name| mean.tensors.tensor(name).unwrap();
    assert_eq!(tensor("w").identity(), tensor("tied").identity());
    assert_eq!(tensor("steps").to_vec::<i64>().unwrap(), [7]);
}

#[test]
fn integers_that_differ_cannot_be_read() {
    let mean = average(vec![checkpoint(1.0, 7), checkpoint(1.0, 8)]).unwrap();
    assert_refused(mean.tensors.tensor("steps").unwrap().to_bytes(), "differs");
}

#[test]
fn names_and_shapes_must_agree_and_the_first_gives_the_dtype() {
    let one = |name, dtype, len| model(json!({}), &[(name, noise(dtype, &[len]))]);
    let mean = average(vec![one("w", BF16, 3), one("w", F32, 3)]).unwrap();
    assert_eq!(mean.dtype_of("w"), Some(BF16));
    assert_refused(average(vec![one("w", F32, 3), one("v", F32, 3)]), "lacks w");
    assert_refused(average(vec![one("w", F32, 3), checkpoint(1.0, 7)]), "tied");
    assert_refused(average(vec![one("w", F32, 3), one("w", F32, 4)]), "f32 [4]");
}

#[test]
fn a_mean_of_adapters_matrices_is_a_flaw() {
    for name in ["fc.lora_A.weight", "fc.lora_down.weight", "blk.0.fc.weight.lora_b"] {
        let one = |value| model(json!({}), &[(name, floats(&[value], &[1, 1]))]);
        let mean = average(vec![one(1.0), one(-1.0)]).unwrap();
        assert_eq!(flaws(&mean), [(Flaw::Inexact, "mean-of-adapters")]);
        assert_eq!(flaws(&average(vec![one(1.0), one(1.0)]).unwrap()), []);
    }
}
