//! An opened model.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tensorferry::store::{Folder, text};
use tensorferry::{Limits, NoticeKind, TensorMap, TensorStore, Value};
use tensorferry_cli::Spelling;

use crate::tensor::Tensor;
use crate::{raise, worker};

#[pyclass(frozen, module = "tensorferry._native")]
pub(crate) struct Model(pub(crate) tensorferry::Model);

#[pymethods]
impl Model {
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        root: Option<String>,
        changed_limits: Vec<(String, u64)>,
    ) -> PyResult<Self> {
        worker::run(py, move |mut opener, _| {
            let mut limits = Limits::default();
            for (name, value) in changed_limits {
                limits = limits.with(name.parse()?, value);
            }
            if let Some(root) = root {
                opener = opener.with_root(root);
            }
            opener.with_limits(limits).open(path).map(Self)
        })
    }

    #[staticmethod]
    fn from_tensors(tensors: Vec<(String, PyRef<'_, Tensor>)>) -> PyResult<Self> {
        let mut store = TensorMap::new();
        for (name, tensor) in tensors {
            store.insert(name, tensor.0.clone()).map_err(raise)?;
        }
        tensorferry::Model::from_store("tensors", &store).map(Self).map_err(raise)
    }

    /// The model after the steps and recipes that the arguments of a `convert` name.
    fn transform(&self, py: Python<'_>, args: Vec<OsString>) -> PyResult<Self> {
        let model = self.0.clone();
        worker::run(py, move |opener, _| tensorferry_cli::transform(args, &model, opener).map(Self))
    }

    /// The text of its own `config.json`.
    fn config(&self, py: Python<'_>) -> PyResult<Option<String>> {
        let (files, limits) = (self.0.files.own(), self.0.limits.clone());
        worker::run(py, move |_, _| {
            files.open("config.json")?.map(|it| it.read_text(&limits)).transpose()
        })
    }

    #[getter]
    fn format(&self) -> &str {
        self.0.checkpoint().format
    }

    fn names(&self) -> Vec<&str> {
        self.0.names().collect()
    }

    fn get(&self, name: &str) -> Option<Tensor> {
        self.0.get(name).map(Tensor)
    }

    /// The name of the tensor that `name` was probably meant to be.
    fn closest(&self, name: &str) -> Option<String> {
        text::closest(name, self.0.names()).map(str::to_owned)
    }

    /// Each one's kind, code and message.
    fn notices(&self) -> Vec<(&str, &str, String)> {
        let mut notices = Vec::new();
        for notice in &self.0.notices {
            let kind = if notice.kind == NoticeKind::Note { "note" } else { "warning" };
            notices.push((kind, notice.code(), Spelling::Keywords.text(&notice.message)));
        }
        notices
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let metadata = PyDict::new(py);
        for (key, value) in self.0.metadata().iter() {
            metadata.set_item(key, to_python(py, value)?)?;
        }
        Ok(metadata)
    }
}

fn to_python(py: Python<'_>, value: &Value) -> PyResult<Py<PyAny>> {
    match value {
        Value::Bool(flag) => flag.into_py_any(py),
        Value::F32(number) => number.into_py_any(py),
        Value::F64(number) => number.into_py_any(py),
        Value::Bytes(bytes) => bytes[..].into_py_any(py),
        Value::Array(items) => {
            let items = items.iter().map(|item| to_python(py, &item));
            items.collect::<PyResult<Vec<_>>>()?.into_py_any(py)
        }
        _ => match value.as_integer::<i128>() {
            Some(number) => number.into_py_any(py),
            None => value.to_string().into_py_any(py),
        },
    }
}
