//! Protobuf's [wire format](https://protobuf.dev/programming-guides/encoding/), read by position.
//!
//! A message is a range of the file, and so is a field that has a length. Nothing inside such a field is
//! read until it is asked for. The protobuf libraries instead load a whole message, weights and all.

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use byteorder::{LittleEndian, ReadBytesExt};
use tensorferry_store::SourceReader;

use crate::{Error, Result, Source};

/// How one number is written.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Encoding {
    Varint,
    Fixed32,
    Fixed64,
}

pub(crate) enum Payload {
    Varint(u64),
    Fixed32(u64),
    Fixed64(u64),
    /// A string, a message, or packed numbers.
    Bytes(Range<u64>),
}

pub(crate) struct Field {
    pub(crate) number: u64,
    pub(crate) payload: Payload,
    /// From its tag to the end of its payload.
    pub(crate) span: Range<u64>,
}

impl Field {
    pub(crate) fn bytes(&self) -> Result<Range<u64>> {
        match &self.payload {
            Payload::Bytes(range) => Ok(range.clone()),
            _ => Err(self.wrong_type()),
        }
    }

    /// The bits of its one number.
    pub(crate) fn scalar(&self, encoding: Encoding) -> Result<u64> {
        match (&self.payload, encoding) {
            (Payload::Varint(bits), Encoding::Varint)
            | (Payload::Fixed32(bits), Encoding::Fixed32)
            | (Payload::Fixed64(bits), Encoding::Fixed64) => Ok(*bits),
            _ => Err(self.wrong_type()),
        }
    }

    pub(crate) fn varint(&self) -> Result<u64> {
        self.scalar(Encoding::Varint)
    }

    fn wrong_type(&self) -> Error {
        damaged(self.span.start, "a field has the wrong type")
    }
}

pub(crate) struct Reader(SourceReader);

impl Reader {
    pub(crate) fn new(source: Arc<dyn Source>, position: u64) -> Self {
        Self(SourceReader::new(source, position))
    }

    /// Takes the first field off `rest`, which is what remains of a message.
    pub(crate) fn next_field(&mut self, rest: &mut Range<u64>) -> Result<Option<Field>> {
        if rest.is_empty() {
            return Ok(None);
        }
        let start = rest.start;
        let tag = self.next_number(rest, Encoding::Varint)?;
        let payload = match (tag >> 3, tag & 7) {
            (1.., 0) => Payload::Varint(self.next_number(rest, Encoding::Varint)?),
            (1.., 1) => Payload::Fixed64(self.next_number(rest, Encoding::Fixed64)?),
            (1.., 2) => {
                let len = self.next_number(rest, Encoding::Varint)?;
                Payload::Bytes(self.take(rest, len)?)
            }
            (1.., 5) => Payload::Fixed32(self.next_number(rest, Encoding::Fixed32)?),
            _ => return Err(damaged(start, "no field begins like this")),
        };
        Ok(Some(Field { number: tag >> 3, payload, span: start..rest.start }))
    }

    /// Takes the first number off `rest`, and gives its bits.
    pub(crate) fn next_number(&mut self, rest: &mut Range<u64>, encoding: Encoding) -> Result<u64> {
        self.0.seek(SeekFrom::Start(rest.start))?;
        let bits = match encoding {
            Encoding::Varint => self.varint()?,
            Encoding::Fixed32 => self.0.read_u32::<LittleEndian>()?.into(),
            Encoding::Fixed64 => self.0.read_u64::<LittleEndian>()?,
        };
        self.take(rest, self.0.position() - rest.start)?;
        Ok(bits)
    }

    /// The bytes of a field. The caller has held their length to a limit.
    pub(crate) fn load(&mut self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.0.seek(SeekFrom::Start(range.start))?;
        (&mut self.0).take(range.end - range.start).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn varint(&mut self) -> Result<u64> {
        let (start, mut value) = (self.0.position(), 0);
        for index in 0..10 {
            let byte = self.0.read_u8()?;
            value |= u64::from(byte & 0x7f) << (7 * index);
            if byte & 0x80 == 0 {
                return Ok(value);
            }
        }
        Err(damaged(start, "a number is longer than 10 bytes"))
    }

    fn take(&self, rest: &mut Range<u64>, len: u64) -> Result<Range<u64>> {
        let (start, source) = (rest.start, self.0.source());
        if len > rest.end - start {
            if rest.end == source.size() {
                source.check_range(start, len)?;
            }
            return Err(damaged(start, "a field runs past the end of its message"));
        }
        rest.start += len;
        Ok(start..rest.start)
    }
}

pub(crate) fn damaged(position: u64, cause: &str) -> Error {
    Error::malformed(format!("it is damaged at byte {position}: {cause}"))
        .with_help("fetch the file again")
}
