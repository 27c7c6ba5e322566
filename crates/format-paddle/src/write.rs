//! Writing what `paddle.save` writes with protocol 4, which needs no slices for large arrays.

use tensorferry_pickle::Pickler;
use tensorferry_store::{DType, Error, Layout, Result, Tensor, TensorStore};

use crate::{NAME_TABLE, SLICE_TABLE};

pub(crate) fn layout(store: &dyn TensorStore, key: Option<&str>) -> Result<Layout> {
    let entries = store.entries()?;
    let mut keys =
        key.into_iter().flat_map(|key| key.split('.')).chain(entries.iter().map(|entry| entry.0));
    if let Some(reserved) = keys.find(|name| [NAME_TABLE, SLICE_TABLE].contains(name)) {
        return Err(Error::unsupported(format!("Paddle keeps the name `{reserved}` for itself"))
            .with_help("choose another, for a tensor with `options.filter.rename`"));
    }
    let mut pickler = Pickler::new(4);
    pickler.dict_under(key, |dict| {
        for (name, tensor) in &entries {
            let array = as_array(tensor).map_err(|error| error.in_tensor(name))?;
            match key {
                None => dict.str(name)?.array(name, &array)?,
                Some(_) => dict.str(name)?.tuple(|pair| pair.str(name)?.array(name, &array))?,
            };
        }
        if key.is_some() {
            return Ok(dict);
        }
        dict.str(NAME_TABLE)?.dict_under(None, |table| {
            entries.iter().try_fold(table, |table, (name, _)| table.str(name)?.str(name))
        })
    })?;
    Ok(pickler.finish(store.metadata()))
}

/// The array that Paddle loads as this tensor.
fn as_array(tensor: &Tensor) -> Result<Tensor> {
    use DType::*;
    tensor.check_readable()?;
    let cause = match tensor.dtype() {
        Bool | U8 | I8 | I16 | I32 | I64 | F16 | F32 | F64 | C64 | C128 => {
            return Ok(tensor.clone());
        }
        BF16 => return tensor.bitcast(U16),
        U16 => "Paddle would load u16 as bf16".into(),
        dtype => format!("a Paddle file cannot hold {dtype}"),
    };
    Err(Error::unsupported(cause).with_help(
        if tensor.dtype().is_float() || tensor.dtype().is_quantised() {
            "convert it with `options.dtype = f32`, `f16` or `bf16`"
        } else {
            "leave it out with `options.filter.exclude`"
        },
    ))
}
