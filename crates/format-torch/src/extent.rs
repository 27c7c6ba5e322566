//! A run of bytes whose start is known only after reading the header in front of it.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tensorferry_store::{Result, Source};

/// `len` bytes at `start` in `source`.
#[derive(Clone)]
pub(crate) struct Extent {
    pub(crate) source: Arc<dyn Source>,
    pub(crate) start: u64,
    pub(crate) len: u64,
}

impl Extent {
    /// The `len` bytes of `file` at the offset that `locate` finds, by reading and checking their header.
    ///
    /// A local file is asked at once, so that the kernel can copy from it. Any other is asked when the bytes
    /// are first read, so that opening does not cost a round trip for each tensor.
    pub(crate) fn behind_header<L>(file: &Arc<dyn Source>, len: u64, locate: L) -> Result<Self>
    where
        L: Fn(&dyn Source) -> Result<u64> + Send + Sync + 'static,
    {
        if file.as_file().is_some() || file.as_bytes().is_some() {
            return Ok(Self { source: file.clone(), start: locate(&**file)?, len });
        }
        let deferred = Deferred { file: file.clone(), len, locate, start: OnceLock::new() };
        Ok(Self { source: Arc::new(deferred), start: 0, len })
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.start..self.start + self.len
    }
}

struct Deferred<L> {
    file: Arc<dyn Source>,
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
        // A failure shows in the read that follows.
        if let Ok(start) = self.start() {
            self.file.will_read(start + range.start.min(self.len)..start + range.end.min(self.len));
        }
    }
}
