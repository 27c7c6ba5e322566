//! The native half of the Python package. The half that users see is in `python/tensorferry`.
//!
//! Anything that may take long runs on a [`worker`] thread, so that Python keeps its own threads
//! and its Ctrl-C.

mod buffer;
mod model;
mod tensor;
mod worker;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    use crate::worker;
    #[pymodule_export]
    use crate::{model::Model, tensor::Tensor};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the command, and gives its exit status.
    #[pyfunction]
    fn main(py: Python<'_>, args: Vec<OsString>) -> u8 {
        py.detach(|| tensorferry_cli::main(args))
    }

    /// Runs a command on files, or on a `model`, and gives its report as JSON.
    #[pyfunction]
    fn call(
        py: Python<'_>,
        args: Vec<OsString>,
        model: Option<PyRef<'_, Model>>,
    ) -> PyResult<String> {
        let input = model.map(|model| model.0.clone());
        worker::run(py, move |opener, control| {
            Ok(tensorferry_cli::call(args, input, opener, control)?.to_string())
        })
    }
}

/// The exception for an error.
fn raise(error: tensorferry::Error) -> PyErr {
    let error = tensorferry_cli::Spelling::Keywords.error(error);
    let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref());
    let errno = cause.and_then(std::io::Error::raw_os_error);
    let (kind, text) = (error.kind().name(), error.to_string());
    let details = (text, kind, error.file(), error.tensor(), error.help(), errno);
    Python::attach(|py| {
        let module = py.import("tensorferry._errors");
        match module.and_then(|module| module.call_method1("make_error", details)) {
            Ok(exception) => PyErr::from_value(exception),
            Err(failure) => failure,
        }
    })
}
