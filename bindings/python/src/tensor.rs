//! A lazy tensor.

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use tensorferry::Result;

use crate::buffer::{Blank, Lent};
use crate::{raise, worker};

/// The methods that give another tensor read nothing.
#[pyclass(frozen, module = "tensorferry._native")]
pub(crate) struct Tensor(pub(crate) tensorferry::Tensor);

#[pymethods]
impl Tensor {
    /// A tensor on little-endian, row-major bytes, which are not copied.
    #[new]
    fn new(bytes: &Bound<'_, PyAny>, dtype: &str, shape: Vec<usize>) -> PyResult<Self> {
        let dtype = dtype.parse().map_err(raise)?;
        wrap(tensorferry::Tensor::from_bytes(Lent::new(bytes)?, dtype, &shape))
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.0.shape().to_vec()
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.byte_len()
    }

    #[getter]
    fn is_quantised(&self) -> bool {
        self.0.dtype().is_quantised()
    }

    fn cast(&self, dtype: &str) -> PyResult<Self> {
        wrap(dtype.parse().and_then(|dtype| self.0.cast(dtype)))
    }

    fn reshape(&self, shape: Vec<usize>) -> PyResult<Self> {
        wrap(self.0.reshape(&shape))
    }

    /// `count` places along an axis, `step` apart, from `start` on.
    fn slice(&self, axis: usize, start: usize, count: usize, step: usize) -> PyResult<Self> {
        if step == 1 || count < 2 {
            return wrap(self.0.slice(axis, start..start + count));
        }
        wrap(strided(&self.0, axis, start, count, step))
    }

    fn read(&self, py: Python<'_>) -> PyResult<Py<PyByteArray>> {
        let tensor = self.0.clone();
        tensor.check_readable().map_err(raise)?;
        let mut blank = Blank::new(py, isize::try_from(tensor.byte_len())?.cast_unsigned())?;
        let filled = worker::run(py, move |_, _| {
            tensor.read_bytes_into(blank.bytes())?;
            Ok(blank)
        })?;
        Ok(filled.into_array())
    }
}

fn wrap(tensor: Result<tensorferry::Tensor>) -> PyResult<Tensor> {
    tensor.map(Tensor).map_err(raise)
}

/// Folds the axis into groups of `step` and takes the first of each. The last group may be cut
/// short by the end of the axis, so its one place is joined on.
fn strided(
    tensor: &tensorferry::Tensor,
    axis: usize,
    start: usize,
    count: usize,
    step: usize,
) -> Result<tensorferry::Tensor> {
    let last = start + (count - 1) * step;
    let mut shape = tensor.shape().to_vec();
    shape.splice(axis..=axis, [count - 1, step]);
    let firsts = tensor.slice(axis, start..last)?.reshape(&shape)?.slice(axis + 1, 0..1)?;
    shape.remove(axis + 1);
    tensorferry::Tensor::concat(
        &[firsts.reshape(&shape)?, tensor.slice(axis, last..last + 1)?],
        axis,
    )
}
