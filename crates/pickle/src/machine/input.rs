//! The bytes of a pickle, and the escapes of its text protocol.

use std::io::{BufRead, Read};
use std::ops::Range;
use std::sync::Arc;

use tensorferry_store::{Error, Result, Source, SourceReader};

pub(super) struct Input {
    reader: SourceReader,
    end: u64,
}

impl Input {
    pub(super) fn new(source: Arc<dyn Source>, range: Range<u64>) -> Self {
        Self { end: range.end.min(source.size()), reader: SourceReader::new(source, range.start) }
    }

    pub(super) fn position(&self) -> u64 {
        self.reader.position()
    }

    fn remaining(&self) -> u64 {
        self.end.saturating_sub(self.position())
    }

    pub(super) fn require(&self, len: u64) -> Result<()> {
        if len <= self.remaining() { Ok(()) } else { Err(self.truncated()) }
    }

    #[cold]
    fn truncated(&self) -> Error {
        Error::truncated(format_args!("it ends inside a pickle, after {} bytes", self.end))
    }

    pub(super) fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.require(bytes.len() as u64)?;
        Ok(self.reader.read_exact(bytes)?)
    }

    pub(super) fn byte(&mut self) -> Result<u8> {
        self.require(1)?;
        let byte = self.reader.fill_buf()?.first().copied().ok_or_else(|| self.truncated())?;
        self.reader.consume(1);
        Ok(byte)
    }

    /// A little-endian unsigned number of `width` bytes.
    pub(super) fn number(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..width])?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Passes over `len` bytes without reading them.
    pub(super) fn skip(&mut self, len: u64) -> Result<Range<u64>> {
        self.require(len)?;
        let start = self.position();
        std::io::Seek::seek(&mut self.reader, std::io::SeekFrom::Start(start + len))?;
        Ok(start..start + len)
    }

    /// A line without its end. One of more than `longest` bytes is returned cut, but still too long.
    pub(super) fn line(&mut self, longest: u64) -> Result<Vec<u8>> {
        let (mut line, most) = (Vec::new(), self.remaining().min(longest.saturating_add(1)));
        (&mut self.reader).take(most).read_until(b'\n', &mut line)?;
        if line.pop_if(|last| *last == b'\n').is_none() && line.len() as u64 <= longest {
            return Err(self.truncated());
        }
        Ok(line)
    }
}

fn number_in(digits: &[u8], radix: u32) -> Option<u32> {
    digits
        .iter()
        .try_fold(0u32, |number, &digit| Some(number * radix + char::from(digit).to_digit(radix)?))
}

/// The bytes of a quoted Python 2 string literal.
pub(super) fn unquote(line: &[u8]) -> Option<Vec<u8>> {
    let ([b'\'', text @ .., b'\''] | [b'"', text @ .., b'"']) = line else { return None };
    let (mut text, mut bytes) = (text, Vec::new());
    while let Some(&first) = text.split_off_first() {
        if first != b'\\' {
            bytes.push(first);
            continue;
        }
        let octal = text.iter().take(3).take_while(|digit| matches!(digit, b'0'..=b'7')).count();
        if octal > 0 {
            bytes.push(number_in(text.split_off(..octal)?, 8)? as u8);
            continue;
        }
        match *text.split_off_first()? {
            b'x' => bytes.push(number_in(text.split_off(..2)?, 16)? as u8),
            letter => match b"\\'\"abfnrtv".iter().position(|&known| known == letter) {
                Some(index) => bytes.push(b"\\'\"\x07\x08\x0c\n\r\t\x0b"[index]),
                None => bytes.extend([b'\\', letter]),
            },
        }
    }
    Some(bytes)
}

/// The text of a line in Python's `raw-unicode-escape` encoding.
pub(super) fn unescape(mut line: &[u8]) -> Option<String> {
    let mut text = String::new();
    while let Some(&first) = line.split_off_first() {
        let escaped = if first == b'\\' { line.split_off_first() } else { None };
        match escaped {
            Some(letter @ (b'u' | b'U')) => {
                let code = number_in(line.split_off(..if *letter == b'u' { 4 } else { 8 })?, 16)?;
                text.push(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER));
            }
            _ => text.extend([first].iter().chain(escaped).copied().map(char::from)),
        }
    }
    Some(text)
}
