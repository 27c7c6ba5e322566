//! Byte strings as parts of a source, in each of the ways that pickles spell them.

use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::sync::Arc;

use tensorferry_store::{Error, MemorySource, Result, Source, SourceReader, StreamSource};

use crate::Node;
use crate::arena::{StringKind, Value};

type Place = (Arc<dyn Source>, Range<u64>);

impl Node<'_> {
    /// Where the content of a `bytes`, a `bytearray` or a Python 2 `str` can be read.
    pub fn as_bytes(self) -> Result<Option<Place>> {
        self.bytes_of_len(None)
    }

    /// Before protocol 3, bytes are spelt as text, whose length only a reading tells. `expected` saves that
    /// reading; if it is wrong, the error comes when the bytes are read.
    pub(crate) fn bytes_of_len(self, expected: Option<u64>) -> Result<Option<Place>> {
        let (pickle, mut string) = (self.pickle, self);
        for wrapper in ["builtins.bytearray", "builtins.bytes", "_codecs.encode"] {
            if string.callable() == Some(wrapper) {
                if string
                    .arg(1)
                    .is_some_and(|codec| !matches!(codec.as_str(), Some("latin1" | "latin-1")))
                {
                    return Ok(None);
                }
                let Some(inner) = string.arg(0) else {
                    return Ok(Some((pickle.source.clone(), 0..0)));
                };
                string = inner;
            }
        }
        if let Some(source) = pickle.decoded.borrow().get(&string.id) {
            return Ok(Some((source.clone(), 0..source.size())));
        }
        if matches!(string.value(), Value::String(..) | Value::StringInFile(StringKind::Unicode, _))
        {
            // Should decoding fail, the next reference finds nothing instead of paying for it again.
            pickle.decoded.borrow_mut().insert(string.id, Arc::new(MemorySource::new("", [])));
        }
        let source: Arc<dyn Source> = match string.value() {
            Value::StringInFile(StringKind::Unicode, index) => Arc::new(decode_lazily(
                pickle.source.clone(),
                pickle.ranges[index as usize].clone(),
                expected,
            )?),
            Value::StringInFile(_, index) => {
                return Ok(Some((pickle.source.clone(), pickle.ranges[index as usize].clone())));
            }
            Value::String(kind, span) => {
                let (held, mut bytes) = (&pickle.heap[span.range()], Vec::new());
                match kind {
                    StringKind::Unicode => _ = Latin1::new(held).read_to_end(&mut bytes)?,
                    _ => bytes.extend(held),
                }
                Arc::new(MemorySource::new(pickle.source.name(), bytes))
            }
            _ => return Ok(None),
        };
        pickle.decoded.borrow_mut().insert(string.id, source.clone());
        let size = source.size();
        Ok(Some((source, 0..size)))
    }
}

fn decode_lazily(
    source: Arc<dyn Source>,
    text: Range<u64>,
    expected: Option<u64>,
) -> Result<StreamSource> {
    let (name, text_len) = (source.name().to_owned(), text.end - text.start);
    let packed = (source.clone(), text.clone());
    let open = move || {
        source.will_read(text.clone());
        Latin1::new(SourceReader::new(source.clone(), text.start).take(text_len))
    };
    let size = match expected {
        Some(size) if (text_len.div_ceil(2)..=text_len).contains(&size) => size,
        _ => io::copy(&mut open(), &mut io::sink())?,
    };
    Ok(StreamSource::new(name, size, move || Ok(Box::new(open()))).packed_in(packed.0, packed.1))
}

/// Yields a byte for each character of UTF-8 text. All must be below U+0100.
struct Latin1<R> {
    text: R,
    previous: u8,
}

impl<R> Latin1<R> {
    fn new(text: R) -> Self {
        Self { text, previous: 0 }
    }
}

impl<R: BufRead> Read for Latin1<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let is_lead = |byte: u8| byte & 0xfe == 0xc2;
        loop {
            let text = self.text.fill_buf()?;
            let (mut previous, mut written) = (self.previous, 0);
            let mut invalid = text.is_empty() && is_lead(previous);
            let taken = text.len().min(out.len());
            // Weights look random, so a branch on the byte would be mispredicted half of the time.
            for &byte in &text[..taken] {
                let (continues, leads) = (byte & 0xc0 == 0x80, byte >= 0xc0);
                invalid |= (continues != is_lead(previous)) | (leads & !is_lead(byte));
                out[written] = byte | ((previous << 6) * u8::from(continues));
                written += usize::from(!leads);
                previous = byte;
            }
            if invalid {
                return Err(Error::malformed("text that stands for bytes is not latin-1").into());
            }
            self.previous = previous;
            self.text.consume(taken);
            if written > 0 || taken == 0 {
                return Ok(written);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(text: &[u8], step: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        Latin1::new(io::BufReader::with_capacity(step, text)).read_to_end(&mut bytes).map(|_| bytes)
    }

    #[test]
    fn decodes_every_byte_wherever_the_buffer_ends() {
        let bytes: Vec<u8> = (0..=255).chain((0..=255).rev()).collect();
        let text: String = bytes.iter().copied().map(char::from).collect();
        for step in [1, 2, 3, 4096] {
            assert_eq!(decode(text.as_bytes(), step).unwrap(), bytes);
        }
    }

    #[test]
    fn refuses_what_is_not_latin1() {
        for text in [
            "Ā".as_bytes(),
            "€".as_bytes(),
            b"\xc3",
            b"\xc3a",
            b"a\x80",
            b"\xc0\x80",
            b"\xc3\xc3\x80",
        ] {
            assert!(decode(text, 8).is_err(), "{text:?}");
        }
    }
}
