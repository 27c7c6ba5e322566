//! A cursor over a source, for parsers.

use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::sync::Arc;

use crate::Source;

/// A buffered [`Read`] and [`Seek`] over a [`Source`].
///
/// It reads a little after a seek and more as reading goes on, so that skipping tensor data is cheap and a
/// long header takes few reads.
#[derive(Debug)]
pub struct SourceReader {
    source: Arc<dyn Source>,
    position: u64,
    buffer: Vec<u8>,
    buffer_start: u64,
}

impl SourceReader {
    /// A cursor at `position`.
    pub fn new(source: Arc<dyn Source>, position: u64) -> Self {
        Self { source, position, buffer: Vec::new(), buffer_start: 0 }
    }

    /// The source.
    pub fn source(&self) -> &Arc<dyn Source> {
        &self.source
    }

    /// The offset of the next byte.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The bytes from here to the end of the source.
    pub fn remaining(&self) -> u64 {
        self.source.size().saturating_sub(self.position)
    }

    #[cold]
    fn refill(&mut self) -> io::Result<()> {
        let follows_on = self.position == self.buffer_start + self.buffer.len() as u64;
        let wanted = if follows_on { self.buffer.len() * 4 } else { 0 }.clamp(1 << 10, 1 << 18);
        self.buffer.resize(self.remaining().min(wanted as u64) as usize, 0);
        self.buffer_start = self.position;
        if !self.buffer.is_empty() {
            self.source
                .read_at(self.position, &mut self.buffer)
                .inspect_err(|_| self.buffer.clear())?;
        }
        Ok(())
    }
}

impl BufRead for SourceReader {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position.wrapping_sub(self.buffer_start) >= self.buffer.len() as u64 {
            self.refill()?;
        }
        Ok(&self.buffer[(self.position - self.buffer_start) as usize..])
    }

    #[inline]
    fn consume(&mut self, amount: usize) {
        self.position += amount as u64;
    }
}

impl Read for SourceReader {
    #[inline]
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let read = self.fill_buf()?.read(out)?;
        self.consume(read);
        Ok(read)
    }
}

impl Seek for SourceReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(delta) => self.source.size().checked_add_signed(delta),
            SeekFrom::Current(delta) => self.position.checked_add_signed(delta),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
