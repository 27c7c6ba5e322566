//! Laying a file out.

use std::cmp::Reverse;

use serde::Serializer as _;
use serde::ser::SerializeMap as _;

use crate::header::{DTYPES, Entry, METADATA_KEY};
use crate::store::text::list;
use crate::store::{Layout, Metadata, Notice};
use crate::{DType, Error, Result, TensorStore, Value};

/// The largest header that the reference implementation loads.
const MAX_HEADER_BYTES: usize = 100_000_000;

/// Plans a file. The same store always gives the same bytes.
///
/// Tensors keep their order, except that those with larger elements go first where that is needed to align
/// each one. Metadata is stored as text, without its arrays, and gains `format = "pt"` if it has no `format`,
/// because transformers requires that.
pub fn layout(store: &dyn TensorStore) -> Result<Layout> {
    let mut tensors = store.entries()?;
    let alignment = |dtype: DType| if dtype.block_len() == 1 { dtype.block_bytes() } else { 1 };
    let aligned = tensors.iter().try_fold(0u64, |offset, (_, tensor)| {
        offset
            .is_multiple_of(alignment(tensor.dtype()) as u64)
            .then(|| offset.saturating_add(tensor.byte_len()))
    });
    if aligned.is_none() {
        tensors.sort_by_key(|(_, tensor)| Reverse(alignment(tensor.dtype())));
    }

    let mut layout = Layout::new();
    let failed = |error: serde_json::Error| Error::invalid(error.to_string());
    let mut serializer = serde_json::Serializer::new(Vec::new());
    let mut map = serializer.serialize_map(None).map_err(failed)?;
    map.serialize_entry(METADATA_KEY, &text_metadata(store.metadata(), &mut layout))
        .map_err(failed)?;
    let mut end = 0u64;
    for (name, tensor) in &tensors {
        if *name == METADATA_KEY {
            return Err(Error::unsupported("safetensors reserves that name")
                .in_tensor(name)
                .with_help("use `--rename`"));
        }
        let dtype = tensor
            .check_readable()
            .and_then(|()| dtype_name(tensor.dtype()))
            .map_err(|e| e.in_tensor(name))?;
        let data_offsets = (end, end.saturating_add(tensor.byte_len()));
        map.serialize_entry(
            name,
            &Entry { dtype: dtype.into(), shape: tensor.shape().into(), data_offsets },
        )
        .map_err(failed)?;
        end = data_offsets.1;
    }
    map.end().map_err(failed)?;
    let mut header = serializer.into_inner();
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() > MAX_HEADER_BYTES {
        return Err(Error::unsupported(
            "the header would be over the 100 MB that safetensors allows",
        )
        .with_help("use `--max-shard-size`, or `--drop-meta`"));
    }

    layout.push_bytes(&(header.len() as u64).to_le_bytes());
    layout.push_bytes(&header);
    for (name, tensor) in tensors {
        layout.push_tensor(name, tensor)?;
    }
    Ok(layout)
}

fn dtype_name(dtype: DType) -> Result<&'static str> {
    DTYPES.iter().find(|&&(_, known)| known == dtype).map(|&(name, _)| name).ok_or_else(|| {
        Error::unsupported(format!("safetensors has no {dtype}")).with_help(
            if dtype.is_quantised() {
                "dequantise it with `--dtype f16`, `--dtype bf16` or `--dtype f32`"
            } else {
                "leave the tensor out with `--exclude`, or write torch"
            },
        )
    })
}

fn text_metadata(
    metadata: &Metadata,
    layout: &mut Layout,
) -> serde_json::Map<String, serde_json::Value> {
    let mut map = serde_json::Map::new();
    let (mut lost, mut untyped) = (Vec::new(), Vec::new());
    for (key, value) in metadata.iter() {
        match value {
            Value::Array(_) | Value::Bytes(_) => lost.push(key),
            _ => {
                untyped.extend(value.as_str().is_none().then_some(key));
                map.insert(key.to_owned(), value.to_string().into());
            }
        }
    }
    map.entry("format").or_insert("pt".into());
    if !untyped.is_empty() {
        layout.push_notice(Notice::note(format!(
            "safetensors metadata is text, so these lose their type: {}",
            list(untyped)
        )));
    }
    if !lost.is_empty() {
        layout.push_notice(Notice::warning(format!(
            "safetensors cannot hold this metadata, so it is left out: {}",
            list(lost)
        )));
    }
    map
}
