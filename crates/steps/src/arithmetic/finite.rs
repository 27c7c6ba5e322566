//! Values that fail when they are read, unless they are finite.

use tensorferry_store::{DType, Error, Operation, Result, Tensor, Tile};

/// The trained values `tensor`, which the adapter at `path` calls `name`.
pub(crate) fn finite(tensor: &Tensor, path: &str, name: &str) -> Result<Tensor> {
    // Narrowing these would cost more than the check is worth.
    if tensor.dtype() == DType::F64 {
        return Ok(tensor.clone());
    }
    let operation = Finite { path: path.into(), name: name.into() };
    Tensor::computed(DType::F32, tensor.shape(), vec![tensor.cast(DType::F32)?], operation)
}

struct Finite {
    path: Box<str>,
    name: Box<str>,
}

impl Operation for Finite {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let region = tile.region;
        tile.fill_as(|values: &mut [f32]| {
            super::read_into(&inputs[0], region, values)?;
            // Without an early exit, this is vectorised.
            if values.iter().fold(true, |all, value| all & value.is_finite()) {
                return Ok(());
            }
            let error = Error::malformed("the adapter has NaN or infinite values here");
            Err(error.in_file(&self.path).in_tensor(&self.name).with_help(
                "its training diverged, or overflowed in half precision; use an earlier checkpoint",
            ))
        })
    }
}
