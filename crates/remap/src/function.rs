//! Functions that a rule applies to each element.

use tensorferry_store::{DType, Operation, Result, Tensor, Tile};

type Named = (&'static str, fn(f64) -> f64);

/// Each function beside its inverse.
const PAIRS: [[Named; 2]; 5] = [
    [("exp", f64::exp), ("log", f64::ln)],
    [("softplus", softplus), ("inverse-softplus", |y| y + (-(-y).exp_m1()).ln())],
    [("sigmoid", |x| 1.0 / (1.0 + (-x).exp())), ("logit", |y| (y / (1.0 - y)).ln())],
    [("tanh", f64::tanh), ("atanh", f64::atanh)],
    [("reciprocal", f64::recip), ("reciprocal", f64::recip)],
];

/// `log(1 + exp(x))`, in a form that does not overflow.
fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Function {
    forward: Named,
    backward: Named,
}

impl Function {
    pub(crate) fn names() -> Vec<&'static str> {
        let mut names: Vec<_> = PAIRS.as_flattened().iter().map(|(name, _)| *name).collect();
        names.dedup();
        names
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        let all = PAIRS.into_iter().map(|[forward, backward]| Self { forward, backward });
        all.flat_map(|function| [function, function.inverse()]).find(|f| f.name() == name)
    }

    pub(crate) fn name(self) -> &'static str {
        self.forward.0
    }

    pub(crate) fn inverse(self) -> Self {
        Self { forward: self.backward, backward: self.forward }
    }

    /// It is computed in `f64`, and gives `f32` unless the tensor is `f64`.
    pub(crate) fn apply(self, tensor: &Tensor) -> Result<Tensor> {
        let dtype = tensor.widened()?.dtype();
        Tensor::computed(DType::F64, tensor.shape(), vec![tensor.clone()], self)?.cast(dtype)
    }
}

impl Operation for Function {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let input = inputs[0].read_region::<f64>(tile.region)?;
        tile.fill_as(|output: &mut [f64]| {
            for (y, &x) in output.iter_mut().zip(&*input) {
                *y = (self.forward.1)(x);
            }
            Ok(())
        })
    }

    fn key(&self) -> Option<String> {
        Some(self.name().to_owned())
    }
}
