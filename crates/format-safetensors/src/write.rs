//! Laying a file out.

use std::cmp::Reverse;

use safetensors::tensor::TensorInfo;
use serde::Serializer as _;
use serde::ser::SerializeMap as _;

use crate::header::{METADATA_KEY, to_dtype};
use crate::store::text::list;
use crate::store::{Layout, Metadata, Notice};
use crate::{Error, Result, Tensor, TensorStore, Value};

/// The largest header that the reference implementation loads.
const MAX_HEADER_BYTES: usize = 100_000_000;

/// Plans a file. The same store always gives the same bytes.
///
/// Tensors keep their order, except that those with larger elements go first where that is needed to align
/// each one. Metadata is stored as text, without its arrays, and gains `format = "pt"` if it has no `format`,
/// because transformers requires that.
pub fn layout(store: &dyn TensorStore) -> Result<Layout> {
    let mut tensors = store.entries()?;
    if !are_aligned(&tensors) {
        tensors.sort_by_key(|(_, tensor)| Reverse(alignment(tensor)));
    }
    let mut layout = Layout::new();
    let header = header(&tensors, &text_metadata(store.metadata(), &mut layout))?;
    layout.push_bytes(&(header.len() as u64).to_le_bytes());
    layout.push_bytes(&header);
    for (name, tensor) in tensors {
        layout.push_tensor(name, tensor)?;
    }
    Ok(layout)
}

fn alignment(tensor: &Tensor) -> u64 {
    let dtype = tensor.dtype();
    if dtype.block_len() == 1 { dtype.block_bytes() as u64 } else { 1 }
}

fn are_aligned(tensors: &[(&str, Tensor)]) -> bool {
    let mut offset = 0u64;
    for (_, tensor) in tensors {
        if !offset.is_multiple_of(alignment(tensor)) {
            return false;
        }
        offset = offset.saturating_add(tensor.byte_len());
    }
    true
}

/// The package's `Metadata` would write the keys in a different order on every run.
fn header(tensors: &[(&str, Tensor)], metadata: &impl serde::Serialize) -> Result<Vec<u8>> {
    let failed = |error: serde_json::Error| Error::invalid(error.to_string());
    let mut serializer = serde_json::Serializer::new(Vec::new());
    let mut map = serializer.serialize_map(None).map_err(failed)?;
    map.serialize_entry(METADATA_KEY, metadata).map_err(failed)?;
    let mut end = 0;
    for (name, tensor) in tensors {
        let info = describe(name, tensor, end).map_err(|error| error.in_tensor(name))?;
        map.serialize_entry(name, &info).map_err(failed)?;
        end = info.data_offsets.1;
    }
    map.end().map_err(failed)?;

    let mut header = serializer.into_inner();
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() > MAX_HEADER_BYTES {
        let message = "the header would be over the 100 MB that safetensors allows";
        let help = "use `options.max_shard_size`, or drop some of the metadata";
        return Err(Error::unsupported(message).with_help(help));
    }
    Ok(header)
}

fn describe(name: &str, tensor: &Tensor, start: usize) -> Result<TensorInfo> {
    if name == METADATA_KEY {
        let error = Error::unsupported("safetensors reserves that name");
        return Err(error.with_help("use `options.filter.rename`"));
    }
    tensor.check_readable()?;
    let dtype = to_dtype(tensor.dtype())?;
    let Ok(end) = usize::try_from(start as u128 + u128::from(tensor.byte_len())) else {
        let error = Error::unsupported("it ends beyond what this machine can address");
        return Err(error.with_help("use `options.max_shard_size`"));
    };
    Ok(TensorInfo { dtype, shape: tensor.shape().into(), data_offsets: (start, end) })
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
                if value.as_str().is_none() {
                    untyped.push(key);
                }
                map.insert(key.to_owned(), value.to_string().into());
            }
        }
    }
    map.entry("format").or_insert("pt".into());
    if !untyped.is_empty() {
        layout.push_notice(
            Notice::note(format!(
                "safetensors metadata is text, so these lose their type: {}",
                list(untyped)
            ))
            .with_code("metadata-retyped"),
        );
    }
    if !lost.is_empty() {
        layout.push_notice(
            Notice::warning(format!(
                "safetensors cannot hold this metadata, so it is left out: {}",
                list(lost)
            ))
            .with_code("metadata-left-out"),
        );
    }
    map
}
