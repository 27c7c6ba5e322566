//! Reading and validating a header.

use std::sync::Arc;

use crate::header::{Entry, Header};
use crate::store::text::size;
use crate::store::{Limit, Notice, Source};
use crate::{Checkpoint, DType, Error, ReadOptions, Result, Tensor, TensorMap};

/// Whether `source` begins as a safetensors file does. It may still be truncated or damaged.
pub fn sniff(source: &Arc<dyn Source>) -> Result<bool> {
    let mut head = [0; 64];
    let head = &mut head[..source.size().min(64) as usize];
    source.read_at(0, head)?;
    // The first bytes are a length, and so can spell any other format's magic. Its upper half cannot.
    let [_, _, _, _, 0, 0, 0, 0, json @ ..] = head else { return Ok(false) };
    let Some(inside) = json.trim_ascii_start().strip_prefix(b"{") else { return Ok(false) };
    Ok(matches!(inside.trim_ascii_start(), [] | [b'"' | b'}', ..]))
}

/// Reads a header, and checks that its tensors neither overlap nor reach past the end.
pub fn read(source: Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    read_header(&source, options).map_err(|error| error.in_file(source.name()))
}

fn read_header(source: &Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    options.require_no_root()?;
    let mut length = [0; 8];
    source.read_at(0, &mut length)?;
    let length = u64::from_le_bytes(length);
    if length > 0 && source.size() > 64 && !sniff(source)? {
        return Err(Error::malformed("it is not a safetensors file"));
    }
    let Header { metadata, mut entries } =
        serde_json::from_slice(&source.read_vec(8, length, &options.limits)?).map_err(|error| {
            Error::malformed(format!("the header is damaged: {error}"))
                .with_help("fetch the file again")
        })?;
    options.limits.check(Limit::Tensors, entries.len() as u64)?;

    let data_start = 8 + length;
    source.check_range(
        data_start,
        entries.iter().map(|(_, entry)| entry.data_offsets.1).max().unwrap_or(0),
    )?;
    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    let mut tensors = TensorMap::new();
    let (mut end, mut unclaimed) = (0, source.size() - data_start);
    for (name, entry) in entries {
        let (start, stop) = entry.data_offsets;
        let tensor = match stop.checked_sub(start) {
            None => Err(Error::malformed("its data ends before it starts")),
            Some(1..) if start < end => Err(Error::malformed("its data overlaps another tensor's")),
            Some(len) => tensor(source, data_start + start, len, &entry),
        };
        let tensor = tensor.map_err(|error| error.in_tensor(&name))?;
        tensors.insert(name, tensor)?;
        (end, unclaimed) = (end.max(stop), unclaimed - (stop - start));
    }
    for (key, value) in metadata.into_iter().flatten() {
        // The format has strings only, but home-made writers put numbers there too.
        tensors
            .metadata_mut()
            .insert(key, value.as_str().map_or_else(|| value.to_string(), str::to_owned));
    }

    let mut checkpoint = Checkpoint::new("safetensors", "", tensors);
    let (name, trailing) = (source.name(), source.size() - data_start - end);
    if trailing > 0 {
        // A download that was resumed too early looks so, and has its later values out of place.
        let message = format!(
            "{name} is {} longer than its header says, so it is probably damaged; fetch it again",
            size(trailing)
        );
        checkpoint.notices.push(Notice::inexact(message).with_code("unclaimed-bytes"));
    } else if unclaimed > 0 {
        let message = format!("{name} has {} that belong to no tensor", size(unclaimed));
        checkpoint.notices.push(Notice::warning(message).with_code("unclaimed-bytes"));
    }
    Ok(checkpoint)
}

fn tensor(source: &Arc<dyn Source>, offset: u64, len: u64, entry: &Entry) -> Result<Tensor> {
    let Entry { dtype: name, shape, .. } = entry;
    let known = entry.known_dtype();
    let Some(dtype) =
        known.filter(|dtype| shape.last().unwrap_or(&1).is_multiple_of(dtype.block_len()))
    else {
        return Tensor::unreadable(
            DType::U8,
            shape,
            format!("the dtype {name} with the shape {shape:?} is not supported"),
        );
    };
    let needed = Tensor::zeros(dtype, shape)?.byte_len();
    if needed != len {
        return Err(Error::malformed(format!(
            "{dtype} {shape:?} takes {needed} bytes, but the header gives it {len}"
        )));
    }
    Tensor::from_source(source.clone(), offset, dtype, shape)
}
