use serde_json::json;
use tensorferry_steps::adapter::{Adapter, Factors, follow, merge_adapter};
use tensorferry_store::DType::F32;
use tensorferry_store::{Model, Result, Tensor, TensorMap, TensorStore};

use crate::adapters::adapter;
use crate::{assert_refused, model, noise};

/// Makes one tensor of `q`, `k` and `v`, which are 12 by 8. The adapter leaves `v` alone.
type Conversion = fn(Tensor, Tensor, Tensor) -> Result<Tensor>;

fn base_and_adapter() -> (Model, Model) {
    let base = ["q.weight", "k.weight", "v.weight"].map(|name| (name, noise(F32, &[12, 8])));
    let pairs = [
        ("q.lora_A.weight", noise(F32, &[3, 8])),
        ("q.lora_B.weight", noise(F32, &[12, 3])),
        ("k.lora_A.weight", noise(F32, &[2, 8])),
        ("k.lora_B.weight", noise(F32, &[12, 2])),
    ];
    (model(json!({}), &base), adapter(json!({"r": 3, "rank_pattern": {"k": 2}}), &pairs))
}

fn run(conversion: Conversion, tensors: &TensorMap) -> Result<Tensor> {
    let [q, k, v] = ["q.weight", "k.weight", "v.weight"].map(|name| tensors.tensor(name).unwrap());
    conversion(q, k, v)
}

fn followed(conversion: Conversion) -> Result<Vec<Factors>> {
    let (base, adapter) = base_and_adapter();
    let convert = |probe: Model| Ok(model(json!({}), &[("out", run(conversion, &probe.tensors)?)]));
    let changes = Adapter::read(&adapter)?.products(&base)?;
    follow(&base, &changes, convert, |rank| 1.0 / rank as f64)
}

fn rope(matrix: Tensor) -> Result<Tensor> {
    matrix.reshape(&[2, 2, 3, 8])?.permute(&[0, 2, 1, 3])?.reshape(&[12, 8])
}

#[test]
fn the_factors_add_what_converting_the_merged_model_does() {
    let conversions: [Conversion; 6] = [
        |q, k, v| Tensor::concat(&[v.affine(1.0, -1.0)?, q, k], 0),
        |q, k, v| Tensor::concat(&[v, rope(q)?.affine(0.3, 0.0)?, rope(k)?], 0),
        |q, k, v| Tensor::concat(&[q, v, rope(k)?], 1),
        |q, k, _| Tensor::concat(&[rope(q)?, k], 0)?.permute(&[1, 0]),
        |q, k, _| Tensor::concat(&[q, k], 1)?.reshape(&[24, 8]),
        |q, k, v| Tensor::concat(&[k, v, q], 0)?.reshape(&[3, 12, 8]),
    ];
    let (base, adapter) = base_and_adapter();
    let merged = merge_adapter(base.clone(), &adapter, 1.0).unwrap();
    for (case, conversion) in conversions.into_iter().enumerate() {
        let [before, after] = [&base, &merged]
            .map(|model| run(conversion, &model.tensors).unwrap().to_vec::<f32>().unwrap());
        let Factors { left, right, .. } = &followed(conversion).unwrap()[0];
        let (&[.., rows, rank], &[.., columns]) = (left.shape(), right.shape()) else { panic!() };
        let [left, right] = [left, right].map(|factor| factor.to_vec::<f32>().unwrap());
        for (at, (before, after)) in before.into_iter().zip(after).enumerate() {
            let (row, column) = (at / columns, at % columns);
            let right = &right[row / rows * rank * columns..];
            let term = |k: usize| left[row * rank + k] * right[k * columns + column];
            let change = (0..rank).map(term).sum::<f32>() / rank as f32;
            assert!((before + change - after).abs() < 1e-5, "case {case} at {at}");
        }
    }
}

#[test]
fn what_is_no_movement_of_rows_and_columns_is_refused() {
    let cases: [(Conversion, &str); 5] = [
        (|q, k, _| Tensor::concat(&[q, k], 0)?.reshape(&[16, 12]), "cannot follow"),
        (|q, k, _| Tensor::concat(&[q.affine(1.0, 1.0)?, k], 0), "cannot follow"),
        (|q, k, _| Tensor::concat(&[q, k], 0)?.reshape(&[192]), "does not keep"),
        (|q, k, _| Tensor::concat(&[q.slice(0, 0..6)?, k], 0), "does not keep"),
        (|q, _, _| Ok(q), "k.weight"),
    ];
    for (conversion, cause) in cases {
        assert_refused(followed(conversion), cause);
    }
}
