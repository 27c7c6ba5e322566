//! Numbers, strings and metadata values from a header of either byte order.

use std::io::Read;
use std::marker::PhantomData;
use std::sync::Arc;

use byteorder::{ByteOrder, ReadBytesExt};
use tensorferry_store::{
    Array, Error, Limit, Limits, Metadata, Result, Source, SourceReader, Value,
};

use crate::spec::tag;

/// The memory that headers have taken so far. The parts of a split set share one.
pub(crate) struct Budget<'a> {
    pub(crate) limits: &'a Limits,
    pub(crate) bytes: u64,
    pub(crate) tensors: u64,
}

pub(crate) struct Decoder<'a, 'b, Order> {
    reader: SourceReader,
    budget: &'a mut Budget<'b>,
    order: PhantomData<Order>,
}

impl<'a, 'b, Order: ByteOrder> Decoder<'a, 'b, Order> {
    pub(crate) fn new(source: Arc<dyn Source>, position: u64, budget: &'a mut Budget<'b>) -> Self {
        Self { reader: SourceReader::new(source, position), budget, order: PhantomData }
    }

    pub(crate) fn position(&self) -> u64 {
        self.reader.position()
    }

    pub(crate) fn u32(&mut self) -> Result<u32> {
        Ok(self.reader.read_u32::<Order>()?)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        Ok(self.reader.read_u64::<Order>()?)
    }

    /// Reads `count` items, each of which takes at least `stored` bytes of the file.
    pub(crate) fn repeat<T>(
        &mut self,
        count: u64,
        stored: u64,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = self.reserve(count, stored)?;
        for _ in 0..count {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Room for `count` items, once the file is known to be long enough and the limit high enough.
    fn reserve<T>(&mut self, count: u64, stored: u64) -> Result<Vec<T>> {
        self.reader.source().check_range(self.position(), count.saturating_mul(stored))?;
        self.budget.bytes =
            self.budget.bytes.saturating_add(count.saturating_mul(size_of::<T>() as u64));
        if self.budget.bytes > self.budget.limits.get(Limit::HeaderBytes) {
            self.budget.limits.check(Limit::HeaderBytes, self.budget.bytes)?;
        }
        let mut items = Vec::new();
        match usize::try_from(count) {
            Ok(count) if items.try_reserve_exact(count).is_ok() => Ok(items),
            _ => Err(Error::unsupported("there is not enough memory for the header")),
        }
    }

    pub(crate) fn tensor_count(&mut self) -> Result<u64> {
        let count = self.u64()?;
        self.budget.tensors = self.budget.tensors.saturating_add(count);
        self.budget.limits.check(Limit::Tensors, self.budget.tensors)?;
        Ok(count)
    }

    fn bytes(&mut self) -> Result<Vec<u8>> {
        let len = self.u64()?;
        let mut bytes = self.reserve(len, 1)?;
        bytes.resize(len as usize, 0);
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// A key or a tensor's name.
    pub(crate) fn name(&mut self) -> Result<String> {
        let start = self.position();
        String::from_utf8(self.bytes()?)
            .map_err(|_| Error::malformed(format!("the name at byte {start} is not UTF-8")))
    }

    pub(crate) fn metadata(&mut self, count: u64) -> Result<Metadata> {
        let pairs = self.repeat(count, 13, |this| {
            let (key, tag) = (this.name()?, this.u32()?);
            Ok((key, this.value(tag)?))
        })?;
        let mut metadata = Metadata::new();
        for (key, value) in pairs {
            if metadata.get(&key).is_some() {
                return Err(Error::malformed(format!(
                    "duplicate key: `{key}` is in the metadata twice"
                )));
            }
            metadata.insert(key, value);
        }
        Ok(metadata)
    }

    fn value(&mut self, tag: u32) -> Result<Value> {
        Ok(match tag {
            tag::U8 => self.reader.read_u8()?.into(),
            tag::I8 => self.reader.read_i8()?.into(),
            tag::U16 => self.reader.read_u16::<Order>()?.into(),
            tag::I16 => self.reader.read_i16::<Order>()?.into(),
            tag::U32 => self.u32()?.into(),
            tag::I32 => self.reader.read_i32::<Order>()?.into(),
            tag::U64 => self.u64()?.into(),
            tag::I64 => self.reader.read_i64::<Order>()?.into(),
            tag::F32 => self.reader.read_f32::<Order>()?.into(),
            tag::F64 => self.reader.read_f64::<Order>()?.into(),
            tag::BOOL => self.bool()?.into(),
            tag::STRING => String::from_utf8(self.bytes()?)
                .map_or_else(|error| Value::Bytes(error.into_bytes()), Value::String),
            tag::ARRAY => self.array(1)?.into(),
            _ => return Err(self.unknown_type(tag)),
        })
    }

    fn array(&mut self, depth: u64) -> Result<Array> {
        self.budget.limits.check(Limit::Depth, depth)?;
        let (tag, count) = (self.u32()?, self.u64()?);
        match tag {
            tag::ARRAY => Ok(self.repeat(count, 12, |this| this.array(depth + 1))?.into()),
            _ => self.flat_array(tag, count),
        }
    }

    fn flat_array(&mut self, tag: u32, count: u64) -> Result<Array> {
        match tag {
            tag::U8 => self.numbers(count, SourceReader::read_u8),
            tag::I8 => self.numbers(count, SourceReader::read_i8),
            tag::U16 => self.numbers(count, SourceReader::read_u16::<Order>),
            tag::I16 => self.numbers(count, SourceReader::read_i16::<Order>),
            tag::U32 => self.numbers(count, SourceReader::read_u32::<Order>),
            tag::I32 => self.numbers(count, SourceReader::read_i32::<Order>),
            tag::U64 => self.numbers(count, SourceReader::read_u64::<Order>),
            tag::I64 => self.numbers(count, SourceReader::read_i64::<Order>),
            tag::F32 => self.numbers(count, SourceReader::read_f32::<Order>),
            tag::F64 => self.numbers(count, SourceReader::read_f64::<Order>),
            tag::BOOL => Ok(self.repeat(count, 1, Self::bool)?.into()),
            tag::STRING => Ok(Array::from_byte_strings(self.repeat(count, 8, Self::bytes)?)),
            _ => Err(self.unknown_type(tag)),
        }
    }

    fn numbers<T>(
        &mut self,
        count: u64,
        read: impl Fn(&mut SourceReader) -> std::io::Result<T>,
    ) -> Result<Array>
    where
        Array: From<Vec<T>>,
    {
        Ok(self.repeat(count, size_of::<T>() as u64, |this| Ok(read(&mut this.reader)?))?.into())
    }

    fn bool(&mut self) -> Result<bool> {
        match self.reader.read_u8()? {
            byte @ (0 | 1) => Ok(byte == 1),
            byte => {
                Err(Error::malformed(format!("the bool at byte {} is {byte}", self.position() - 1)))
            }
        }
    }

    fn unknown_type(&self, tag: u32) -> Error {
        Error::malformed(format!(
            "the metadata has the unknown type {tag}, before byte {}",
            self.position()
        ))
    }
}
