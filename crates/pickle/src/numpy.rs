//! numpy arrays, as numpy 1 and 2 pickle them.

use tensorferry_store::{DType, Error, Plain, Result, Tensor};

use crate::Node;
use crate::node::signed;

/// The types that JAX and others add to numpy, which are pickled by their class.
const EXTENSION_TYPES: [(&str, DType); 3] = [
    ("ml_dtypes.bfloat16", DType::BF16),
    ("ml_dtypes.float8_e4m3fn", DType::F8E4M3),
    ("ml_dtypes.float8_e5m2", DType::F8E5M2),
];

struct Parts<'a> {
    shape: Vec<usize>,
    dtype: Node<'a>,
    data: Node<'a>,
    order: Order,
}

enum Order {
    C,
    Fortran,
    /// The array is this transpose of the C-order array that `shape` describes.
    Permuted(Vec<usize>),
}

impl<'a> Node<'a> {
    /// The tensor, if this is a numpy array. One of strings, dates or records is
    /// [unreadable](Tensor::unreadable); one of Python objects is no tensor.
    pub fn as_array(self) -> Result<Option<Tensor>> {
        let parts = match self.numpy_function() {
            Some("multiarray._reconstruct") if self.object_array_items().is_some() => {
                return Ok(None);
            }
            Some("multiarray._reconstruct") => self.reconstruct_parts(),
            Some("numeric._frombuffer") => self.frombuffer_parts(),
            _ if self.callable() == Some("numpy.ma.core._mareconstruct") => {
                let shape = self.reconstruct_parts().map(|parts| parts.shape).unwrap_or_default();
                return Tensor::unreadable(DType::U8, &shape, "it is a masked numpy array")
                    .map(Some);
            }
            _ => return Ok(None),
        };
        parts
            .ok_or_else(|| Error::malformed("a numpy array's description is damaged"))?
            .tensor()
            .map(Some)
    }

    /// The flat list in an array of Python objects.
    pub(crate) fn object_array_items(self) -> Option<Self> {
        self.numpy_function().filter(|&name| name == "multiarray._reconstruct")?;
        let parts = self.reconstruct_parts()?;
        type_code(parts.dtype)?.starts_with('O').then_some(parts.data)
    }

    /// A numpy scalar as Python's own number or string, if it is one of those kinds.
    pub(crate) fn numpy_scalar(self) -> Result<Option<Plain>> {
        let (Some("multiarray.scalar"), Some(dtype), Some(data)) =
            (self.numpy_function(), self.arg(0), self.arg(1))
        else {
            return Ok(None);
        };
        if let Some(number) = self.numpy_integer()? {
            return Ok(Some(Plain::Int(number)));
        }
        if let Some(text) = self.numpy_text()? {
            return Ok(Some(Plain::Text(text.into())));
        }
        let scalar = Parts { shape: Vec::new(), dtype, data, order: Order::C }.tensor()?;
        Ok(match scalar.dtype() {
            DType::Bool => Some(Plain::Bool(scalar.to_bytes()? != [0])),
            dtype if dtype.is_float() => Some(Plain::Float(scalar.to_vec::<f64>()?[0])),
            _ => None,
        })
    }

    /// The value of a numpy integer scalar.
    pub(crate) fn numpy_integer(self) -> Result<Option<i128>> {
        let (Some("multiarray.scalar"), Some(dtype), Some(data)) =
            (self.numpy_function(), self.arg(0), self.arg(1))
        else {
            return Ok(None);
        };
        let Some(code) = type_code(dtype).filter(|code| code.starts_with(['i', 'u'])) else {
            return Ok(None);
        };
        let bytes =
            Parts { shape: Vec::new(), dtype, data, order: Order::C }.tensor()?.to_bytes()?;
        let sign_room: &[u8] = if code.starts_with('u') { &[0] } else { &[] };
        Ok(Some(signed(&[&bytes, sign_room].concat())))
    }

    /// The value of a numpy string scalar, which is UTF-32.
    pub(crate) fn numpy_text(self) -> Result<Option<String>> {
        let is_text = self.numpy_function() == Some("multiarray.scalar")
            && self.arg(0).and_then(type_code).is_some_and(|code| code.starts_with('U'));
        let (true, Some(data)) = (is_text, self.arg(1)) else { return Ok(None) };
        let Some((source, range)) = data.as_bytes()? else { return Ok(None) };
        let bytes = source.read_vec(range.start, range.end - range.start, &self.pickle.limits)?;
        self.pickle.spend(bytes.len() / 16)?;
        Ok(bytes
            .as_chunks()
            .0
            .iter()
            .map(|&unit| char::from_u32(u32::from_le_bytes(unit)))
            .collect())
    }

    /// The callable's name inside numpy's core, which numpy 2 renamed.
    pub(crate) fn numpy_function(self) -> Option<&'a str> {
        let name = self.callable()?;
        name.strip_prefix("numpy.core.").or_else(|| name.strip_prefix("numpy._core."))
    }

    fn reconstruct_parts(self) -> Option<Parts<'a>> {
        let state = self.state()?;
        // The oldest pickles have no version number in front.
        let first = usize::from(state.item_ids().len() > 4);
        let flag = state.item(first + 2)?;
        let fortran = flag.as_bool().or_else(|| Some(flag.as_int::<i64>()? != 0))?;
        Some(Parts {
            shape: state.item(first)?.as_sizes()?,
            dtype: state.item(first + 1)?,
            data: state.item(first + 3)?,
            order: if fortran { Order::Fortran } else { Order::C },
        })
    }

    fn frombuffer_parts(self) -> Option<Parts<'a>> {
        let order = match self.arg(3)?.as_str()? {
            "C" => Order::C,
            "F" => Order::Fortran,
            "K" => Order::Permuted(self.arg(4)?.as_sizes()?),
            _ => return None,
        };
        Some(Parts {
            data: self.arg(0)?,
            dtype: self.arg(1)?,
            shape: self.arg(2)?.as_sizes()?,
            order,
        })
    }
}

fn type_code(dtype: Node<'_>) -> Option<&str> {
    let code = dtype.arg(0).filter(|_| dtype.callable() == Some("numpy.dtype"))?;
    code.as_str().or_else(|| code.as_global())
}

impl Parts<'_> {
    fn tensor(mut self) -> Result<Tensor> {
        let code = type_code(self.dtype).unwrap_or("unknown");
        let Some(&(_, dtype)) =
            DType::NUMPY_CODES.iter().chain(&EXTENSION_TYPES).find(|row| row.0 == code)
        else {
            let reason =
                format!("it is a numpy array of type `{code}`, which no tensor format has");
            return Tensor::unreadable(DType::U8, &self.shape, reason);
        };
        let needed = Tensor::zeros(dtype, &self.shape)?.byte_len();
        let (source, range) = (self.data.bytes_of_len(Some(needed))?)
            .ok_or_else(|| Error::malformed("a numpy array's data is not a byte string"))?;
        let found = range.end - range.start;
        if found != needed {
            let shape = &self.shape;
            return Err(Error::malformed(format!(
                "{dtype} {shape:?} takes {needed} bytes, but has {found}"
            )));
        }
        let axes = match self.order {
            Order::C => (0..self.shape.len()).collect(),
            Order::Fortran => {
                self.shape.reverse();
                (0..self.shape.len()).rev().collect()
            }
            Order::Permuted(axes) => axes,
        };
        let tensor =
            Tensor::from_source(source, range.start, dtype, &self.shape)?.permute(&axes)?;
        let byte_order = self.dtype.state().and_then(|state| state.item(1)?.as_str());
        if byte_order == Some(">") { tensor.swap_bytes() } else { Ok(tensor) }
    }
}
