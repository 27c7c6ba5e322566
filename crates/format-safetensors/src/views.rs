//! Tensors from and to the `safetensors` package, for programs that use that.

use std::borrow::Cow;

use safetensors::{Dtype, SafeTensors, View};

use crate::header::{from_dtype, to_dtype};
use crate::{Error, Result, Tensor, TensorMap};

/// Copies one of the `safetensors` package's tensors, or anything else that is its [`View`].
pub fn from_view(view: &impl View) -> Result<Tensor> {
    let Some(dtype) = from_dtype(view.dtype()) else {
        return Err(Error::unsupported(format!("the dtype {} is not supported", view.dtype())));
    };
    Tensor::from_bytes(view.data().into_owned(), dtype, view.shape())
}

/// Copies the tensors of a parsed file, in the file's order. [`SafeTensors`] does not give its
/// metadata away; [`read`](crate::read) has that, and copies nothing.
pub fn from_safetensors(file: &SafeTensors<'_>) -> Result<TensorMap> {
    let mut views = file.tensors();
    views.sort_by_key(|(name, view)| (view.data().as_ptr(), view.data_len(), name.clone()));
    let mut tensors = TensorMap::new();
    for (name, view) in views {
        let tensor = from_view(&view).map_err(|error| error.in_tensor(&name))?;
        tensors.insert(name, tensor)?;
    }
    Ok(tensors)
}

/// A tensor as a [`View`], which `safetensors::serialize` and its like take.
///
/// A view has no way to report an error, so a lazy tensor is read now. One that is in memory is
/// borrowed.
pub fn to_view(tensor: &Tensor) -> Result<impl View + '_> {
    let dtype = to_dtype(tensor.dtype())?;
    let data = match tensor.as_bytes() {
        Some(bytes) => Cow::Borrowed(bytes),
        None => Cow::Owned(tensor.to_bytes()?),
    };
    Ok(Loaded { dtype, shape: tensor.shape(), data })
}

struct Loaded<'a> {
    dtype: Dtype,
    shape: &'a [usize],
    data: Cow<'a, [u8]>,
}

impl View for Loaded<'_> {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.data)
    }

    fn data_len(&self) -> usize {
        self.data.len()
    }
}
