//! Python's memory, for threads that do not hold the interpreter's lock.
#![allow(unsafe_code, reason = "Rust cannot see who else uses a Python buffer")]

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

/// The bytes of an array that is being saved.
pub(crate) struct Lent(PyBuffer<u8>);

impl Lent {
    pub(crate) fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let buffer = PyBuffer::get(object)?;
        if !buffer.is_c_contiguous() {
            return Err(PyValueError::new_err("the bytes are not contiguous"));
        }
        Ok(Self(buffer))
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        if self.0.len_bytes() == 0 {
            return &[];
        }
        // SAFETY: the buffer is contiguous, and stays in place until it is released. As with any
        // function that lets other threads run, the caller must not change it meanwhile.
        unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), self.0.len_bytes()) }
    }
}

/// A new `bytearray`, which Python code does not see until it has been filled.
pub(crate) struct Blank {
    array: Py<PyByteArray>,
    buffer: PyBuffer<u8>,
}

impl Blank {
    pub(crate) fn new(py: Python<'_>, len: usize) -> PyResult<Self> {
        let array = PyByteArray::new_with(py, len, |_| Ok(()))?;
        Ok(Self { buffer: PyBuffer::get(&array)?, array: array.unbind() })
    }

    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        if self.buffer.len_bytes() == 0 {
            return &mut [];
        }
        // SAFETY: nothing else refers to the array, and a `bytearray` is contiguous and writable.
        unsafe {
            std::slice::from_raw_parts_mut(self.buffer.buf_ptr().cast(), self.buffer.len_bytes())
        }
    }

    pub(crate) fn into_array(self) -> Py<PyByteArray> {
        self.array
    }
}
