//! One array as a tensor, and the other way round.

use tensorferry_archive::Extent;
use tensorferry_store::{DType, Error, Notice, Result, Tensor, TensorMap, TensorStore, text};

use crate::header::{self, Header};

/// numpy has no bf16, and saves JAX's and MLX's as untyped pairs of bytes.
fn types() -> impl Iterator<Item = (&'static str, DType)> {
    DType::NUMPY_CODES.into_iter().chain([("V2", DType::BF16)])
}

/// The arrays that have been read so far.
#[derive(Default)]
pub(crate) struct Arrays {
    tensors: TensorMap,
    /// The names of those with bytes after their data.
    overlong: Vec<String>,
}

impl Arrays {
    /// Adds the array in `file`, which begins with `header`.
    pub(crate) fn push(&mut self, name: &str, header: Header, file: &Extent) -> Result<()> {
        let Header { descr, fortran_order, mut shape, len: offset } = header;
        let descr = descr.as_deref();
        let code = descr.map(|descr| descr.trim_start_matches(['<', '>', '|', '=']));
        let Some((_, dtype)) = types().find(|row| Some(row.0) == code) else {
            let tensor = Tensor::unreadable(DType::U8, &shape, why_unreadable(code))?;
            return self.tensors.insert(name, tensor);
        };
        let end = Tensor::zeros(dtype, &shape)?.byte_len().saturating_add(offset);
        if end > file.len {
            let found = file.len;
            return Err(Error::truncated(format!("the array has {found} bytes, but needs {end}")));
        }
        if end < file.len {
            self.overlong.push(name.to_owned());
        }

        let mut axes: Vec<usize> = (0..shape.len()).collect();
        if fortran_order {
            shape.reverse();
            axes.reverse();
        }
        let stored = Tensor::from_source(file.source.clone(), file.start + offset, dtype, &shape)?;
        let mut tensor = stored.permute(&axes)?;
        if descr.is_some_and(|descr| descr.starts_with('>')) {
            tensor = tensor.swap_bytes()?;
        }
        self.tensors.insert(name, tensor)
    }

    pub(crate) fn finish(self) -> (TensorMap, Vec<Notice>) {
        let mut notices = Vec::new();
        if !self.overlong.is_empty() {
            let names = text::list(self.overlong);
            let message =
                format!("bytes follow the array, which are further arrays or show damage: {names}");
            notices.push(Notice::incomplete(message).with_code("trailing-bytes"));
        }
        if let Some(names) = bf16_names(self.tensors.iter()) {
            let message = format!("read untyped pairs of bytes as bf16, as MLX does: {names}");
            notices.push(Notice::note(message).with_code("void-as-bf16"));
        }
        (self.tensors, notices)
    }
}

fn why_unreadable(code: Option<&str>) -> String {
    match code {
        Some(code) if code.starts_with('O') => {
            "it is an array of Python objects, which is a pickle and is never unpickled".into()
        }
        Some(code) => format!("it is a numpy array of type `{code}`, which no tensor format has"),
        None => "it is a numpy array of records, which no tensor format has".into(),
    }
}

fn bf16_names<'a>(tensors: impl Iterator<Item = (&'a str, &'a Tensor)>) -> Option<String> {
    let bf16 = tensors.filter(|(_, tensor)| tensor.dtype() == DType::BF16);
    let names = text::folded_list(bf16.map(|(name, _)| name));
    if names.is_empty() { None } else { Some(names) }
}

/// What goes in front of the tensor's bytes.
pub(crate) fn header_of(tensor: &Tensor) -> Result<Vec<u8>> {
    tensor.check_readable()?;
    let dtype = tensor.dtype();
    let Some((code, _)) = types().find(|row| row.1 == dtype) else {
        let help = match dtype.is_float() || dtype.is_quantised() {
            true => "convert it with `options.dtype = f32` or `f16`",
            false => "leave it out with `options.filter.exclude`",
        };
        return Err(Error::unsupported(format!("numpy has no {dtype}")).with_help(help));
    };
    let order = if dtype.block_bytes() == 1 { '|' } else { '<' };
    Ok(header::encode(&format!("{order}{code}"), tensor.shape()))
}

/// What the user should know of writing `tensors`, which are those of `store`.
pub(crate) fn write_notices(store: &dyn TensorStore, tensors: &[(&str, Tensor)]) -> Vec<Notice> {
    let mut notices = Vec::from_iter(store.metadata().left_out_notice());
    if let Some(names) = bf16_names(tensors.iter().map(|(name, tensor)| (*name, tensor))) {
        let message = format!(
            "numpy has no bf16, and will load untyped pairs of bytes for {names}; MLX reads them, \
             and so does `.view(ml_dtypes.bfloat16)`; `options.dtype = f32` suits every reader"
        );
        notices.push(Notice::warning(message).with_code("bf16-as-void"));
    }
    notices
}
