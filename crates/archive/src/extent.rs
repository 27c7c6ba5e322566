//! A run of bytes, whose start may be known only after reading the header in front of it.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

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

    /// The `len` bytes of `file` at the offset that `locate` finds, by reading and checking their
    /// header. The header and the bytes lie in `room`.
    ///
    /// A local file is asked at once, so that the kernel can copy from it. Any other is asked when
    /// the bytes are first read, so that opening does not cost a round trip for each tensor.
    pub fn behind_header(
        file: &Arc<dyn Source>,
        room: Range<u64>,
        len: u64,
        locate: impl Fn(&dyn Source) -> Result<u64> + Send + Sync + 'static,
    ) -> Result<Self> {
        if file.as_file().is_some() || file.as_bytes().is_some() {
            return Ok(Self { source: file.clone(), start: locate(&**file)?, len });
        }
        let deferred = Deferred { file: file.clone(), room, len, locate, start: OnceLock::new() };
        Ok(Self { source: Arc::new(deferred), start: 0, len })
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

/// Bytes that have not been located yet.
struct Deferred<L> {
    file: Arc<dyn Source>,
    room: Range<u64>,
    len: u64,
    locate: L,
    start: OnceLock<u64>,
}

impl<L: Fn(&dyn Source) -> Result<u64>> Deferred<L> {
    fn start(&self) -> Result<u64> {
        if let Some(&start) = self.start.get() {
            return Ok(start);
        }
        let start = (self.locate)(&*self.file).map_err(|error| error.in_file(self.file.name()))?;
        Ok(*self.start.get_or_init(|| start))
    }
}

impl<L: Fn(&dyn Source) -> Result<u64> + Send + Sync> Source for Deferred<L> {
    fn name(&self) -> &str {
        self.file.name()
    }

    fn size(&self) -> u64 {
        self.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        <dyn Source>::check_range(self, offset, buffer.len() as u64)?;
        self.file.read_at(self.start()? + offset, buffer)
    }

    fn will_read(&self, range: Range<u64>) {
        // The header can come in the same request as all that is behind it.
        if range == (0..self.len) {
            return self.file.will_read(self.room.clone());
        }
        // A failure shows in the read that follows.
        if let Ok(start) = self.start() {
            self.file.will_read(start + range.start.min(self.len)..start + range.end.min(self.len));
        }
    }
}
