//! Laying out a file by one header's description.

use tensorferry_store::{
    Array, DType, Error, Layout, Metadata, Notice, Result, Tensor, TensorStore, Value, text,
};

use crate::container::{BLOCKS_FACTOR, CURRENT_BLOCKS};
use crate::header::{
    ARCHITECTURE, BLOCKS_EDITION, FILE_TYPE, MAX_STRING, MERGES, SCORES, TOKENS, uncounted_tokens,
};
use crate::{Container, Field, Header, record};

struct Encoder<'a> {
    layout: Layout,
    header: &'a Header<'a>,
    store: &'a dyn TensorStore,
    metadata: &'a Metadata,
    tokens: Vec<&'a [u8]>,
    /// Whether the number of tokens has been written.
    counted: bool,
    /// The edition of the block layouts that the file will claim.
    blocks: u32,
    /// The metadata keys that have been written.
    written: Vec<&'a str>,
}

pub(crate) fn file(store: &dyn TensorStore, header: &Header) -> Result<Layout> {
    let metadata = store.metadata();
    require_keys(metadata, header)?;
    let mut entries = store.entries()?;
    entries.retain(|(name, _)| !header.fields.contains(&Field::Matrix(name)));
    if let Some((key, _, stated)) =
        header.layers(metadata).find(|layers| entries.is_empty() && layers.2 > 0)
    {
        return Err(Error::invalid(format!(
            "there is no tensor, so a `{key}` of {stated} would look truncated"
        ))
        .with_help(format!("for a vocabulary alone, add `options.metadata = {key}:u32=0`")));
    }

    let version = header.container.latest_version();
    let marks_blocks = header.container == Container::Ggml
        && header.fields.iter().any(|it| matches!(it, Field::FileType | Field::FileTypeOf(_)))
        && entries.iter().any(|(_, tensor)| tensor.dtype().is_quantised());
    let mut encoder = Encoder {
        layout: Layout::from_bytes(header.container.magic()),
        header,
        store,
        metadata,
        tokens: strings(metadata, TOKENS)?,
        counted: false,
        blocks: if marks_blocks {
            CURRENT_BLOCKS
        } else {
            version.map_or(0, |version| version - 1)
        },
        written: Vec::new(),
    };
    if let Some(version) = version {
        encoder.u32(version);
    }
    header.fields.iter().try_for_each(|&field| encoder.field(field))?;
    for (name, tensor) in &entries {
        encoder.record(name, tensor).map_err(|error| error.in_tensor(name))?;
    }
    Ok(encoder.finish(&entries))
}

/// Fails with every key that the header needs and the metadata lacks.
fn require_keys(metadata: &Metadata, header: &Header) -> Result<()> {
    let vocab_size = header.fields.iter().find_map(|field| match *field {
        Field::VocabSize(key) => Some(key),
        _ => None,
    });
    let no_vocabulary = vocab_size.and_then(|key| metadata.get(key)?.as_integer()) == Some(0u32);
    let needed = header.fields.iter().filter_map(|field| match *field {
        Field::U32(key) | Field::Bool(key) | Field::Layers { key, .. } => Some((key, "u32")),
        Field::F32(key) => Some((key, "f32")),
        Field::FileType => Some((FILE_TYPE, "u32")),
        Field::Tokens | Field::ScoredTokens if !no_vocabulary => Some((TOKENS, "[string]")),
        Field::Merges { .. } => Some((MERGES, "[string]")),
        _ => None,
    });
    let missing: Vec<_> = needed.filter(|(key, _)| metadata.get(key).is_none()).collect();
    if missing.is_empty() {
        return Ok(());
    }

    let (arrays, numbers): (Vec<_>, Vec<_>) =
        missing.iter().partition(|(_, kind)| kind.starts_with('['));
    let mut help = Vec::new();
    if !numbers.is_empty() {
        let options: Vec<_> = numbers
            .iter()
            .map(|(key, kind)| format!("`options.metadata = {key}:{kind}=VALUE`"))
            .collect();
        help.push(format!("supply them with {}", options.join(", ")));
    }
    if !arrays.is_empty() {
        help.push("a vocabulary comes from a recipe, or from a GGUF or GGML input".to_owned());
    }
    if let (Some(key), [(TOKENS, _)]) = (vocab_size, &arrays[..]) {
        help.push(format!("to write none, add `options.metadata = {key}:u32=0`"));
    }
    let keys = missing.iter().map(|(key, _)| *key).collect::<Vec<_>>().join(", ");
    Err(Error::invalid(format!(
        "GGML's {} header needs metadata that is missing: {keys}",
        header.architecture
    ))
    .with_help(help.join("\n")))
}

impl<'a> Encoder<'a> {
    fn field(&mut self, field: Field<'a>) -> Result<()> {
        match field {
            Field::U32(key) | Field::Layers { key, .. } => {
                let number = self.integer(key, u32::MAX)?;
                self.u32(number);
            }
            Field::Bool(key) => {
                let number = self.integer(key, 1)?;
                self.u32(number);
            }
            Field::F32(key) => {
                let number = self.take(key).and_then(Value::as_f64);
                let number = number.ok_or_else(|| wrong_type(self.metadata, key, "a number"))?;
                self.layout.push_bytes(&(number as f32).to_le_bytes());
            }
            Field::FileType if self.header.container == Container::Ggml => {
                let number = self.integer(FILE_TYPE, BLOCKS_FACTOR - 1)?;
                self.u32(self.blocks * BLOCKS_FACTOR + number);
            }
            Field::FileType => self.field(Field::U32(FILE_TYPE))?,
            Field::FileTypeOf(name) => {
                self.file_type_of(name).map_err(|error| error.in_tensor(name))?
            }
            Field::VocabSize(key) => {
                if self.metadata.get(key).is_some() {
                    let stated = self.integer(key, u32::MAX)?;
                    agree(TOKENS, self.tokens.len(), stated as usize, &format!("`{key}`"))?;
                }
                self.field(Field::TokenCount)?;
            }
            Field::TokenCount => {
                self.counted = true;
                self.extent(self.tokens.len())?;
            }
            Field::Tokens => self.vocabulary(false)?,
            Field::ScoredTokens => self.vocabulary(self.header.container != Container::Ggml)?,
            Field::Merges { base_tokens } => self.merges(base_tokens as usize)?,
            Field::Matrix(name) => self.matrix(name).map_err(|error| error.in_tensor(name))?,
        }
        Ok(())
    }

    fn file_type_of(&mut self, name: &str) -> Result<()> {
        let dtype = self.store.tensor(name)?.dtype();
        let number = record::type_number(dtype, self.blocks).and_then(record::file_type);
        let number = number.ok_or_else(|| self.no_such_dtype(dtype))?;
        let edition = if self.header.container == Container::Ggml { self.blocks } else { 0 };
        self.written.extend([FILE_TYPE, BLOCKS_EDITION]);
        self.u32(edition * BLOCKS_FACTOR + number);

        // What the program expects in f32 is not a matrix to it.
        let mut others = self.store.entries()?;
        others
            .retain(|(_, it)| it.shape().len() == 2 && ![dtype, DType::F32].contains(&it.dtype()));
        if !others.is_empty() {
            let names = text::folded_list(others.iter().map(|entry| entry.0));
            let message =
                format!("the program will not load matrices that are not {dtype}: {names}");
            self.layout.push_notice(Notice::inexact(message).with_code("mixed-matrices"));
        }
        Ok(())
    }

    fn vocabulary(&mut self, scored: bool) -> Result<()> {
        if !self.counted {
            return Err(uncounted_tokens());
        }
        self.written.push(TOKENS);
        let scores = if scored { self.scores()? } else { Vec::new() };
        for index in 0..self.tokens.len() {
            self.string(self.tokens[index])?;
            if let Some(score) = scores.get(index) {
                self.layout.push_bytes(&score.to_le_bytes());
            }
        }
        Ok(())
    }

    fn scores(&mut self) -> Result<Vec<f32>> {
        let scores = match self.take(SCORES) {
            Some(Value::Array(Array::F32(scores))) => scores.to_vec(),
            Some(_) => return Err(wrong_type(self.metadata, SCORES, "an array of f32")),
            None if self.tokens.is_empty() => Vec::new(),
            None => {
                let notice = Notice::inexact(format!(
                    "there is no {SCORES}, so each score is 0 and text is cut into other tokens"
                ));
                self.layout.push_notice(notice.with_code("scores-missing"));
                vec![0.0; self.tokens.len()]
            }
        };
        agree(SCORES, scores.len(), self.tokens.len(), "the vocabulary")?;
        Ok(scores)
    }

    fn merges(&mut self, base_tokens: usize) -> Result<()> {
        self.written.push(MERGES);
        let merges = strings(self.metadata, MERGES)?;
        let reason = format!("having {base_tokens} and one for each of {} merges", merges.len());
        agree(TOKENS, self.tokens.len(), base_tokens.saturating_add(merges.len()), &reason)?;
        for merge in merges {
            let halves: Vec<_> = merge.split(|&byte| byte == b' ').collect();
            if halves.len() != 2 {
                let merge = String::from_utf8_lossy(merge);
                return Err(Error::invalid(format!(
                    "the merge `{merge}` is not two tokens and a space"
                )));
            }
            halves.into_iter().try_for_each(|half| self.string(half))?;
        }
        Ok(())
    }

    fn matrix(&mut self, name: &str) -> Result<()> {
        let tensor = self.store.tensor(name)?;
        if tensor.dtype() != DType::F32 || tensor.shape().len() != 2 {
            return Err(Error::invalid(format!(
                "the header needs an f32 matrix, but it is a {tensor:?}"
            )));
        }
        tensor.shape().iter().try_for_each(|&extent| self.extent(extent))?;
        self.layout.push_tensor(name, tensor).map(drop)
    }

    fn record(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let mut shape = tensor.shape().to_vec();
        shape.retain(|&extent| extent != 1 || !self.header.squeezes);
        if shape.len() > record::MAX_RANK {
            return Err(Error::unsupported(format!(
                "GGML holds at most 4 axes, but its shape is {shape:?}"
            ))
            .with_help("reshape it in a recipe, or leave it out with `options.filter.exclude`"));
        }
        if !(1..=MAX_STRING).contains(&name.len()) {
            return Err(Error::unsupported(format!("GGML holds no name of {} bytes", name.len()))
                .with_help("give it another with `options.filter.rename`"));
        }
        self.extent(shape.len())?;
        self.extent(name.len())?;
        match (self.header.only_dtype, record::type_number(tensor.dtype(), self.blocks)) {
            (Some(only), _) if only == tensor.dtype() => {}
            (None, Some(number)) => self.u32(number),
            _ => return Err(self.no_such_dtype(tensor.dtype())),
        }
        shape.iter().rev().try_for_each(|&extent| self.extent(extent))?;
        self.layout.push_bytes(name.as_bytes());
        self.layout.pad_to(self.header.container.alignment());
        self.layout.push_tensor(name, tensor.clone()).map(drop)
    }

    fn no_such_dtype(&self, dtype: DType) -> Error {
        let error = Error::unsupported(format!(
            "a GGML file of {} holds no {dtype}",
            self.header.architecture
        ));
        if dtype.is_float() || dtype.is_quantised() {
            error.with_help(format!(
                "cast it with `options.dtype = {}`",
                self.header.only_dtype.unwrap_or(DType::F16)
            ))
        } else {
            error.with_help("leave the tensor out with `options.filter.exclude`")
        }
    }

    fn finish(mut self, entries: &[(&str, Tensor)]) -> Layout {
        let names: Vec<&str> = entries.iter().map(|entry| entry.0).collect();
        let mut notices =
            self.header.missing_layers(self.metadata, &names, "the model may not load");

        let squeezed = entries
            .iter()
            .filter(|(_, tensor)| self.header.squeezes && tensor.shape().contains(&1));
        let squeezed: Vec<&str> = squeezed.map(|entry| entry.0).collect();
        if !squeezed.is_empty() {
            let message = format!("left out the axes of size 1 of {}", text::list(squeezed));
            notices.push(Notice::note(message).with_code("axes-squeezed"));
        }
        if self.metadata.get(ARCHITECTURE).and_then(Value::as_str) == Some(self.header.architecture)
        {
            self.written.push(ARCHITECTURE);
        }
        // safetensors' mark of the framework says nothing about the model.
        self.written.push("format");
        let lost: Vec<&str> = self
            .metadata
            .iter()
            .map(|entry| entry.0)
            .filter(|key| !self.written.contains(key))
            .collect();
        if !lost.is_empty() {
            let (count, keys) = (text::count(lost.len(), "metadata key"), text::list(lost));
            let message = format!("the GGML header has no place for {count}: {keys}");
            notices.push(Notice::note(message).with_code("metadata-left-out"));
        }
        notices.into_iter().for_each(|notice| self.layout.push_notice(notice));
        self.layout
    }

    fn take(&mut self, key: &'a str) -> Option<&'a Value> {
        self.written.push(key);
        self.metadata.get(key)
    }

    fn integer(&mut self, key: &'a str, most: u32) -> Result<u32> {
        let number =
            self.take(key).and_then(|value| value.as_bool().map(u32::from).or(value.as_integer()));
        (number.filter(|&number| number <= most))
            .ok_or_else(|| wrong_type(self.metadata, key, &format!("an integer from 0 to {most}")))
    }

    fn u32(&mut self, number: u32) {
        self.layout.push_bytes(&number.to_le_bytes());
    }

    /// A length, which ggml's programs read as signed.
    fn extent(&mut self, extent: usize) -> Result<()> {
        let extent = i32::try_from(extent).map_err(|_| {
            Error::unsupported(format!("GGML's 32-bit lengths cannot hold {extent}"))
        })?;
        self.layout.push_bytes(&extent.to_le_bytes());
        Ok(())
    }

    fn string(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.len() > MAX_STRING {
            return Err(Error::unsupported(format!(
                "GGML holds no token of {} bytes",
                bytes.len()
            )));
        }
        self.extent(bytes.len())?;
        self.layout.push_bytes(bytes);
        Ok(())
    }
}

/// The strings under `key`; none if it is missing.
fn strings<'a>(metadata: &'a Metadata, key: &str) -> Result<Vec<&'a [u8]>> {
    match metadata.get(key) {
        None => Ok(Vec::new()),
        Some(Value::Array(Array::String(items))) => {
            Ok(items.iter().map(String::as_bytes).collect())
        }
        Some(Value::Array(Array::Bytes(items))) => Ok(items.iter().map(Vec::as_slice).collect()),
        Some(_) => Err(wrong_type(metadata, key, "an array of strings")),
    }
}

fn agree(key: &str, found: usize, expected: usize, reason: &str) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    Err(Error::invalid(format!("`{key}` has {found} items, but {reason} calls for {expected}"))
        .with_help("check that the vocabulary and the configuration are the same model's"))
}

fn wrong_type(metadata: &Metadata, key: &str, wanted: &str) -> Error {
    let found = metadata.get(key).map_or("missing", Value::type_name);
    let value = metadata.get(key).filter(|value| value.as_f64().is_some());
    let value = value.map(|value| format!(" {value}")).unwrap_or_default();
    Error::invalid(format!("`{key}` must be {wanted}, but is the {found}{value}"))
        .with_help("set a number and its type with `options.metadata = KEY:u32=VALUE`")
}
