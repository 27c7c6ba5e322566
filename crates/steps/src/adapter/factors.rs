//! An adapter's matrices in the layout that a recipe gives its base, to be written in another dialect.

use std::collections::HashMap;

use tensorferry_store::{DType, Error, Identity, Model, Result, Tensor, TensorMap, TensorStore};

use super::products::products;
use super::{Adapter, follow};

/// `left @ right`, times its reader's scale, to add to a converted matrix, or to each of a stack.
#[derive(Debug)]
#[non_exhaustive]
pub struct Factors {
    /// The converted tensor.
    pub tensor: String,
    /// A row for each of the matrix's, and a column for each rank.
    pub left: Tensor,
    /// A row for each rank, and a column for each of the matrix's. A convolution's has the kernel's
    /// axes after those.
    pub right: Tensor,
    /// For DoRA: the axis of the matrix's outputs, and the length that each must then be given.
    pub magnitudes: Option<(usize, Tensor)>,
    /// The adapter's tensors that they come from.
    pub sources: Vec<String>,
}

impl Factors {
    /// The rank of their product, at most.
    pub fn rank(&self) -> usize {
        self.left.shape().last().copied().unwrap_or(0)
    }

    /// `left` and `right`, with zeros added up to a larger `rank`.
    pub fn padded(&self, rank: usize) -> Result<[Tensor; 2]> {
        let pad = |tensor: &Tensor, axis: usize| {
            let mut shape = tensor.shape().to_vec();
            shape[axis] = rank.saturating_sub(shape[axis]);
            match shape[axis] {
                0 => Ok(tensor.clone()),
                _ => Tensor::concat(&[tensor.clone(), Tensor::zeros(DType::F32, &shape)?], axis),
            }
        };
        let axes = self.left.shape().len();
        Ok([pad(&self.left, axes - 1)?, pad(&self.right, axes - 2)?])
    }
}

impl Adapter {
    /// What it adds, times `scale`, to the tensors that `convert` makes from those of `base`. If it does
    /// anything else to them, that is an error of the kind
    /// [`Unsupported`](tensorferry_store::ErrorKind::Unsupported).
    ///
    /// `convert` is as for [`follow()`].
    pub fn factors(
        &self,
        base: &Model,
        scale: f64,
        mut convert: impl FnMut(Model) -> Result<Model>,
    ) -> Result<Vec<Factors>> {
        let converted = convert(base.clone())?.tensors;
        let renamed = lone_names(&converted);
        let (mut all, mut moved) = (Vec::new(), Vec::new());
        for mut change in products(self, base.clone())? {
            change.scale *= scale;
            if !(change.scale as f32).is_finite() {
                let scale = change.scale;
                return Err(Error::invalid(format!("an adapter cannot be weighed by {scale}")));
            }
            // A tensor that is only renamed needs no following, which DoRA and kernels cannot bear.
            let weight = base.tensor(&change.tensor)?;
            match renamed.get(&weight.identity()).copied().flatten() {
                Some(name) if change.expert.is_none() => {
                    let rank = &change.right.shape()[..1];
                    all.push(Factors {
                        tensor: name.to_owned(),
                        left: change.left.affine(change.scale, 0.0)?,
                        right: change.right.reshape(&[rank, &weight.shape()[1..]].concat())?,
                        magnitudes: change.magnitudes,
                        sources: change.sources,
                    });
                }
                _ if change.magnitudes.is_none() => moved.push(change),
                _ => {
                    let message = "DoRA's magnitudes cannot follow what the recipe does to it";
                    return Err(Error::unsupported(message).in_tensor(&change.tensor));
                }
            }
        }
        if !moved.is_empty() {
            all.extend(follow(base, &moved, convert, |_| 1.0)?);
        }
        Ok(all)
    }
}

/// The name of each tensor, unless it has several.
fn lone_names(tensors: &TensorMap) -> HashMap<Identity, Option<&str>> {
    let mut names = HashMap::new();
    for (name, tensor) in tensors {
        names.entry(tensor.identity()).and_modify(|it| *it = None).or_insert(Some(name));
    }
    names
}
