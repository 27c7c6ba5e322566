//! Laying out a file, or the parts of a set.

use tensorferry_store::{
    Error, Layout, Metadata, Notice, Result, Tensor, TensorStore, Value, shards, text,
};

use crate::{caveats, encode, quant, spec};

/// What all the parts of a set have in common.
struct Settings {
    metadata: Metadata,
    alignment: u32,
    notices: Vec<Notice>,
}

pub(crate) fn whole(store: &dyn TensorStore) -> Result<Layout> {
    let entries = store.entries()?;
    file(Settings::new(store.metadata(), &entries), &entries)
}

pub(crate) fn parts(store: &dyn TensorStore, max_bytes: u64) -> Result<Vec<Layout>> {
    let parts = shards::split(store, max_bytes)?;
    if parts.len() == 1 {
        return Ok(vec![whole(store)?]);
    }
    let entries = store.entries()?;
    let (Ok(count), Ok(tensors)) = (u16::try_from(parts.len()), i32::try_from(entries.len()))
    else {
        return Err(Error::invalid(format!(
            "{} parts are more than a GGUF set can have",
            parts.len()
        ))
        .with_help("raise `options.max_shard_size`"));
    };
    let first = Settings::new(store.metadata(), &entries);
    let alignment = first.alignment;
    let later = std::iter::repeat_with(|| {
        let stated = (alignment != spec::DEFAULT_ALIGNMENT).then_some((spec::ALIGNMENT, alignment));
        Settings { metadata: stated.into_iter().collect(), alignment, notices: Vec::new() }
    });
    let lay_out = |((index, part), mut settings): ((u16, _), Settings)| {
        // llama.cpp insists on these integer types.
        settings.metadata.insert(spec::SPLIT_INDEX, index);
        settings.metadata.insert(spec::SPLIT_COUNT, count);
        settings.metadata.insert(spec::SPLIT_TENSORS, tensors);
        file(settings, &TensorStore::entries(part)?)
    };
    (0..count).zip(&parts).zip(std::iter::once(first).chain(later)).map(lay_out).collect()
}

impl Settings {
    /// Mends the keys that describe the file itself, since a reader would act on them.
    fn new(metadata: &Metadata, entries: &[(&str, Tensor)]) -> Self {
        let mut this = Self {
            metadata: metadata.clone(),
            alignment: spec::DEFAULT_ALIGNMENT,
            notices: Vec::new(),
        };
        let mut stale = spec::SPLIT_KEYS.to_vec();
        stale.retain(|key| this.metadata.remove(key).is_some());
        if !stale.is_empty() {
            let keys = text::list(stale);
            this.notices.push(
                Notice::note(format!("left out {keys}, which described another file"))
                    .with_code("split-keys-left-out"),
            );
        }
        if let Some(value) = metadata.get(spec::ALIGNMENT) {
            this.align_to(value);
        }
        this.notices.extend(caveats::find(&this.metadata, entries, this.alignment));
        this
    }

    fn align_to(&mut self, value: &Value) {
        let key = spec::ALIGNMENT;
        // It is text if it has passed through a format whose metadata is all text.
        let number = value.as_integer().or_else(|| value.as_str()?.parse().ok());
        let Some(alignment) = number.filter(|&alignment: &u32| alignment > 0) else {
            self.metadata.remove(key);
            self.notices.push(
                Notice::warning(format!("left out {key}, since `{value}` is no alignment"))
                    .with_code("metadata-left-out"),
            );
            return;
        };
        self.alignment = alignment;
        if self.metadata.insert(key, alignment) != Some(alignment.into()) {
            self.notices.push(
                Notice::note(format!("wrote {key} as a u32, which GGUF requires"))
                    .with_code("metadata-retyped"),
            );
        }
    }
}

fn file(settings: Settings, entries: &[(&str, Tensor)]) -> Result<Layout> {
    let Settings { metadata, alignment, notices } = settings;
    // A header that grew as it went would hold a vocabulary twice while it moved.
    let values: usize = metadata.iter().map(|(_, value)| encode::estimate(value)).sum();
    let mut header = Vec::with_capacity(values + entries.len() * encode::ENTRY_BYTES);
    header.extend(spec::MAGIC);
    header.extend(spec::VERSION.to_le_bytes());
    header.extend((entries.len() as u64).to_le_bytes());
    header.extend((metadata.len() as u64).to_le_bytes());
    for (key, value) in metadata.iter() {
        encode::string(&mut header, key.as_bytes());
        encode::value(&mut header, value)?;
    }
    let mut offset = 0u64;
    for (name, tensor) in entries {
        encode::string(&mut header, name.as_bytes());
        header.extend((tensor.shape().len() as u32).to_le_bytes());
        header
            .extend(tensor.shape().iter().rev().flat_map(|&extent| (extent as u64).to_le_bytes()));
        header.extend(type_number(tensor).map_err(|error| error.in_tensor(name))?.to_le_bytes());
        header.extend(offset.to_le_bytes());
        // A sum that saturates is refused by `push_tensor`.
        offset = offset.saturating_add(tensor.byte_len().next_multiple_of(alignment.into()));
    }

    let mut layout = Layout::from_bytes(header);
    // Padding before no data is only a custom, so it must not make a small file huge.
    if !entries.is_empty() || alignment <= 1 << 16 {
        layout.pad_to(alignment);
    }
    for (name, tensor) in entries {
        layout.push_tensor(name, tensor.clone())?;
        layout.pad_to(alignment);
    }
    notices.into_iter().for_each(|notice| layout.push_notice(notice));
    Ok(layout)
}

fn type_number(tensor: &Tensor) -> Result<u32> {
    let dtype = tensor.dtype();
    quant::ggml_type(dtype).ok_or_else(|| {
        Error::unsupported(format!("GGUF has no {dtype} type")).with_help(
            if dtype.is_float() || dtype.is_quantised() {
                "cast it with `options.dtype = f16`, `bf16` or `f32`"
            } else {
                "leave the tensor out with `options.filter.exclude`"
            },
        )
    })
}
