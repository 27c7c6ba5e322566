//! Reading a file by one header's description.

use std::io::{Read, Seek, SeekFrom};
use std::sync::Arc;

use byteorder::{LittleEndian, ReadBytesExt};
use tensorferry_store::{
    Array, Checkpoint, DType, Error, Limit, Limits, ReadOptions, Result, Source, SourceReader,
    Tensor, TensorMap, TensorStore, Value,
};

use crate::container::BLOCKS_FACTOR;
use crate::header::{
    ARCHITECTURE, FILE_TYPE, MAX_STRING, MERGES, SCORES, TOKENS, uncounted_tokens,
};
use crate::{Container, Field, Header, record};

/// An error, and how far the header led before it.
pub(crate) struct Failure {
    pub(crate) error: Error,
    pub(crate) records: usize,
    pub(crate) position: u64,
}

struct Parser<'a> {
    reader: SourceReader,
    header: &'a Header<'a>,
    limits: &'a Limits,
    container: Container,
    /// The edition of the block layouts.
    blocks: u32,
    token_count: Option<u32>,
    records: usize,
    memory: u64,
    store: TensorMap,
}

pub(crate) fn file(
    source: &Arc<dyn Source>,
    header: &Header,
    options: &ReadOptions,
) -> Result<Checkpoint, Failure> {
    let mut parser = Parser {
        reader: SourceReader::new(source.clone(), 0),
        header,
        limits: &options.limits,
        container: header.container,
        blocks: 0,
        token_count: None,
        records: 0,
        memory: 0,
        store: TensorMap::new(),
    };
    options.require_no_root().and_then(|()| parser.file()).map_err(|error| Failure {
        error,
        records: parser.records,
        position: parser.reader.position(),
    })
}

impl Parser<'_> {
    fn file(&mut self) -> Result<Checkpoint> {
        let variant = format!("{}, {}", self.container()?, self.header.architecture);
        self.set(ARCHITECTURE, self.header.architecture);
        self.header.fields.iter().try_for_each(|&field| self.field(field))?;
        while self.reader.remaining() > 0 {
            self.record()?;
        }

        let metadata = self.store.metadata();
        if self.records == 0 && self.header.layers(metadata).any(|(_, _, stated)| stated > 0) {
            return Err(Error::truncated("its header states layers, but no tensor follows"));
        }
        let names: Vec<&str> = self.store.names().collect();
        let notices = self.header.missing_layers(metadata, &names, "the file may be truncated");
        let mut checkpoint = Checkpoint::new("ggml", variant, std::mem::take(&mut self.store));
        checkpoint.notices = notices;
        Ok(checkpoint)
    }

    /// Reads the magic number and the version, and describes them.
    fn container(&mut self) -> Result<String> {
        self.container = Container::of(&**self.reader.source())?.ok_or_else(|| {
            Error::malformed(
                "it is not a GGML file: its magic number is none of ggml, ggmf and ggjt",
            )
        })?;
        self.reader.seek(SeekFrom::Start(4))?;
        let name = self.container.name();
        let Some(latest) = self.container.latest_version() else {
            return Ok(format!("unversioned {name}"));
        };
        let version = self.u32()?;
        if !(1..=latest).contains(&version) {
            return Err(Error::unsupported(format!("{name} version {version} is unknown")));
        }
        self.blocks = version - 1;
        Ok(format!("{name} version {version}"))
    }

    fn field(&mut self, field: Field) -> Result<()> {
        match field {
            Field::U32(key) | Field::Layers { key, .. } => {
                let number = self.u32()?;
                self.set(key, number);
            }
            Field::F32(key) => {
                let number = self.reader.read_f32::<LittleEndian>()?;
                self.set(key, number);
            }
            Field::Bool(key) => match self.u32()? {
                number @ (0 | 1) => self.set(key, number == 1),
                number => {
                    return Err(Error::malformed(format!("`{key}` is {number}, and not 0 or 1")));
                }
            },
            Field::FileType | Field::FileTypeOf(_) => {
                let mut number = self.u32()?;
                if self.container == Container::Ggml {
                    (self.blocks, number) = (number / BLOCKS_FACTOR, number % BLOCKS_FACTOR);
                }
                self.set(FILE_TYPE, number);
            }
            Field::VocabSize(key) => {
                let count = self.u32()?;
                self.token_count = Some(count);
                self.set(key, count);
            }
            Field::TokenCount => self.token_count = Some(self.u32()?),
            Field::Tokens => self.tokens(false)?,
            Field::ScoredTokens => self.tokens(self.container != Container::Ggml)?,
            Field::Merges { base_tokens } => self.merges(base_tokens)?,
            Field::Matrix(name) => {
                let shape = [self.u32()? as usize, self.u32()? as usize];
                self.data(name, DType::F32, &shape).map_err(|error| error.in_tensor(name))?;
            }
        }
        Ok(())
    }

    fn tokens(&mut self, scored: bool) -> Result<()> {
        let (mut tokens, mut scores) = (Vec::new(), Vec::new());
        for _ in 0..self.token_count.ok_or_else(uncounted_tokens)? {
            tokens.push(self.string()?);
            if scored {
                scores.push(self.reader.read_f32::<LittleEndian>()?);
            }
        }
        self.set(TOKENS, Array::from_byte_strings(tokens));
        if scored {
            self.set(SCORES, scores);
        }
        Ok(())
    }

    fn merges(&mut self, base_tokens: u32) -> Result<()> {
        let tokens = self.token_count.ok_or_else(uncounted_tokens)?;
        let count = tokens.checked_sub(base_tokens).ok_or_else(|| {
            Error::malformed(format!(
                "the vocabulary has {tokens} tokens, and needs at least {base_tokens}"
            ))
        })?;
        let mut merges = Vec::new();
        for index in 0..count {
            let halves = [self.string()?, self.string()?];
            if halves.iter().any(|half| half.contains(&b' ')) {
                return Err(Error::malformed(format!("merge {index} has a space in it")));
            }
            merges.push(halves.join(&b' '));
        }
        self.set(MERGES, Array::from_byte_strings(merges));
        Ok(())
    }

    fn record(&mut self) -> Result<()> {
        let start = self.reader.position();
        let no_record = || Error::malformed(format!("there is no tensor's record at byte {start}"));
        let (rank, name_len) = (self.u32()? as usize, self.u32()?);
        if rank > record::MAX_RANK || name_len == 0 {
            return Err(no_record());
        }
        let dtype = match self.header.only_dtype {
            Some(dtype) => Ok(dtype),
            None => record::dtype(self.u32()?, self.blocks),
        };
        let mut shape = (0..rank).map(|_| Ok(self.u32()? as usize)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let name = String::from_utf8(self.bytes(name_len)?).map_err(|_| no_record())?;
        self.records += 1;

        let padded = self.reader.position().next_multiple_of(self.container.alignment().into());
        self.reader.seek(SeekFrom::Start(padded))?;
        dtype
            .and_then(|dtype| self.data(&name, dtype, &shape))
            .map_err(|error| error.in_tensor(&name))
    }

    /// Notes the tensor whose data is next, and steps over it.
    fn data(&mut self, name: &str, dtype: DType, shape: &[usize]) -> Result<()> {
        self.limits.check(Limit::Tensors, self.store.len() as u64 + 1)?;
        let start = self.reader.position();
        let tensor = Tensor::from_source(self.reader.source().clone(), start, dtype, shape)?;
        self.reader.seek(SeekFrom::Start(start + tensor.byte_len()))?;
        self.store.insert(name, tensor)
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.store.metadata_mut().insert(key, value);
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(self.reader.read_u32::<LittleEndian>()?)
    }

    fn string(&mut self) -> Result<Vec<u8>> {
        let len = self.u32()?;
        self.bytes(len)
    }

    fn bytes(&mut self, len: u32) -> Result<Vec<u8>> {
        let start = self.reader.position();
        if len as usize > MAX_STRING {
            return Err(Error::malformed(format!(
                "the name or token at byte {start} claims {len} bytes"
            )));
        }
        self.reader.source().check_range(start, len.into())?;
        self.memory += u64::from(len) + size_of::<String>() as u64;
        self.limits.check(Limit::HeaderBytes, self.memory)?;
        let mut bytes = vec![0; len as usize];
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}
