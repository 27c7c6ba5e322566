//! The dtype in which each of a model's tensors is written, and the one rounding to it.

use std::collections::HashMap;

use super::Model;
use crate::{DType, Result, Tensor, TensorStore};

impl Model {
    /// The dtype that the tensor `name` belongs in. That is its own, unless arithmetic has widened it.
    pub fn dtype_of(&self, name: &str) -> Option<DType> {
        let own = self.tensors.get(name)?.dtype();
        let is_wide = matches!(own, DType::F32 | DType::F64);
        Some(self.records.get(name).and_then(|it| it.dtype).filter(|_| is_wide).unwrap_or(own))
    }

    /// Replaces or appends a tensor, which may be wider than the `dtype` that it belongs in.
    pub fn set(&mut self, name: &str, tensor: Tensor, dtype: DType) {
        let is_widened = tensor.dtype() != dtype;
        if is_widened || self.records.contains_key(name) {
            self.record_mut(name).dtype = Some(dtype);
        }
        self.tensors.set(name, tensor);
    }

    /// The dtype that the tensor `name` must be written in, if a recipe has fixed one.
    pub fn fixed_dtype(&self, name: &str) -> Option<DType> {
        self.records.get(name)?.fixed
    }

    /// Has the tensor `name` written as `dtype`, whatever the other tensors are.
    pub fn fix_dtype(&mut self, name: &str, dtype: DType) {
        self.record_mut(name).fixed = Some(dtype);
    }

    /// The dtype for each tensor, where `wanted` has the one that is asked for, if any. A fixed
    /// dtype wins, and integers stay as they are.
    pub fn dtypes(&self, wanted: impl IntoIterator<Item = Option<DType>>) -> Vec<DType> {
        let mut dtypes = Vec::with_capacity(self.tensors.len());
        for ((name, tensor), wanted) in self.tensors.iter().zip(wanted) {
            let usual = self.dtype_of(name).unwrap_or(tensor.dtype());
            dtypes.push(match (self.fixed_dtype(name), wanted) {
                (Some(fixed), _) => fixed,
                (None, Some(wanted)) if usual.is_real() => wanted,
                _ if usual.is_plain_float() => usual,
                // What is computed from codes is seldom a code.
                _ => tensor.dtype(),
            });
        }
        dtypes
    }

    /// The floating or quantised dtype that most of its elements have.
    pub fn main_dtype(&self) -> Option<DType> {
        let mut elements = HashMap::new();
        for (_, tensor) in self.tensors.iter().filter(|(_, tensor)| tensor.dtype().is_real()) {
            let total: &mut u64 = elements.entry(tensor.dtype()).or_default();
            *total = total.saturating_add(tensor.element_count());
        }
        let (dtype, _) =
            elements.into_iter().max_by_key(|&(dtype, total)| (total, dtype.name()))?;
        Some(dtype)
    }

    /// The model as it would be written: in `dtype`, or else with each tensor in the dtype that it
    /// belongs in.
    pub fn rounded(self, dtype: Option<DType>) -> Result<Self> {
        let dtypes = self.dtypes(std::iter::repeat(dtype));
        self.encoded(&dtypes, |_, tensor, dtype| tensor.cast(dtype))
    }

    /// The model with each tensor in its one of `dtypes`, as `encode` gives it.
    pub fn encoded(
        mut self,
        dtypes: &[DType],
        encode: impl Fn(&str, &Tensor, DType) -> Result<Tensor>,
    ) -> Result<Self> {
        let exact = self.tensors.clone();
        for ((name, tensor), &dtype) in exact.iter().zip(dtypes) {
            let usual = self.dtype_of(name).unwrap_or(dtype);
            if dtype != usual {
                self.record(name, &[name], format!("{usual} to {dtype}"));
            }
            if dtype != tensor.dtype() || dtype != usual {
                let encoded = encode(name, tensor, dtype).map_err(|error| error.in_tensor(name))?;
                self.set(name, encoded, dtype);
            }
        }
        Ok(self)
    }
}
