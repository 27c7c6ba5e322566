//! Checkpoints in several files.

#[cfg(feature = "json")]
mod index;

#[cfg(feature = "json")]
pub use index::{files_in_index, index_layout, read_index};

use crate::{Checkpoint, Error, Limit, Limits, Result, TensorMap, TensorStore};

/// One checkpoint of all the shards' tensors. A name in two of them is an error.
#[doc(hidden)]
pub fn join(
    shards: impl IntoIterator<Item = Result<Checkpoint>>,
    limits: &Limits,
) -> Result<Checkpoint> {
    let mut shards = shards.into_iter();
    let mut whole = shards.next().ok_or_else(|| Error::malformed("there are no shards"))??;
    let mut count = 1;
    for shard in shards {
        let shard = shard?;
        shard
            .tensors
            .iter()
            .try_for_each(|(name, tensor)| whole.tensors.insert(name, tensor.clone()))?;
        limits.check(Limit::Tensors, whole.tensors.len() as u64)?;
        whole
            .tensors
            .metadata_mut()
            .extend(shard.metadata().iter().map(|(key, value)| (key, value.clone())));
        whole.notices.extend(shard.notices);
        whole.checksums.extend(shard.checksums);
        whole.callables.extend(shard.callables);
        count += 1;
    }
    whole.callables.sort_by(|a, b| a.name.cmp(&b.name));
    whole.callables.dedup();
    whole.outline.clear();
    whole.variant = crate::text::count(count, "shard");
    Ok(whole)
}

/// Divides a store, in order, into parts of at most `max_bytes` of tensor data. A larger tensor gets a part
/// to itself. There is always at least one part, and each has all the metadata.
pub fn split(store: &dyn TensorStore, max_bytes: u64) -> Result<Vec<TensorMap>> {
    let mut empty = TensorMap::new();
    *empty.metadata_mut() = store.metadata().clone();
    let (mut parts, mut part, mut bytes) = (Vec::new(), empty.clone(), 0u64);
    for (name, tensor) in store.entries()? {
        if !part.is_empty() && bytes.saturating_add(tensor.byte_len()) > max_bytes {
            parts.push(std::mem::replace(&mut part, empty.clone()));
            bytes = 0;
        }
        bytes += tensor.byte_len();
        part.insert(name, tensor)?;
    }
    parts.push(part);
    Ok(parts)
}

/// The name of part `index` (from 0) of `count`: `model.gguf` gives `model-00001-of-00003.gguf`.
pub fn part_name(whole: &str, index: usize, count: usize) -> String {
    let (stem, extension) = whole.split_at(whole.rfind('.').unwrap_or(whole.len()));
    format!("{stem}-{:05}-of-{count:05}{extension}", index + 1)
}

/// The inverse of [`part_name`]: the whole's name, the index from 0, and the count.
#[doc(hidden)]
pub fn parse_part_name(name: &str) -> Option<(String, usize, usize)> {
    let (head, tail) = name.rsplit_once("-of-")?;
    let (stem, number) = head.rsplit_once('-')?;
    let (count, extension) = tail.split_at(tail.find('.').unwrap_or(tail.len()));
    let (index, count) = (number.parse::<usize>().ok()?.checked_sub(1)?, count.parse().ok()?);
    let whole = format!("{stem}{extension}");
    (index < count && part_name(&whole, index, count) == name).then_some((whole, index, count))
}

/// The name of the checkpoint that a file is, is a part of, or is the index of.
#[doc(hidden)]
pub fn whole_name(name: &str) -> String {
    match parse_part_name(name) {
        Some((whole, ..)) => whole,
        None => name.trim_end_matches(".index.json").to_owned(),
    }
}
