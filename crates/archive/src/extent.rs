//! A run of bytes in a source.

use std::ops::Range;
use std::sync::Arc;

use tensorferry_store::{Limits, Result, Source, SourceReader};

/// `len` bytes at `start` in `source`.
#[derive(Clone, Debug)]
pub struct Extent {
    /// Where the bytes are.
    pub source: Arc<dyn Source>,
    /// The offset of the first.
    pub start: u64,
    /// Their number.
    pub len: u64,
}

impl Extent {
    /// All of `source`.
    pub fn whole(source: &Arc<dyn Source>) -> Self {
        Self { source: source.clone(), start: 0, len: source.size() }
    }

    /// Its place in the source.
    pub fn range(&self) -> Range<u64> {
        self.start..self.start + self.len
    }

    /// All the bytes, if the limits allow so many in memory.
    pub fn read(&self, limits: &Limits) -> Result<Vec<u8>> {
        self.source.read_vec(self.start, self.len, limits)
    }

    /// A cursor to which the extent is a whole file.
    pub fn reader(&self) -> SourceReader {
        SourceReader::new(Arc::new(Window(self.clone())), 0)
    }
}

/// An extent as a source of its own.
struct Window(Extent);

impl Source for Window {
    fn name(&self) -> &str {
        self.0.source.name()
    }

    fn size(&self) -> u64 {
        self.0.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        <dyn Source>::check_range(self, offset, buffer.len() as u64)?;
        self.0.source.read_at(self.0.start + offset, buffer)
    }
}
