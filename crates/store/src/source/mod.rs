//! Where bytes come from.

mod checked;
mod file;
mod folder;
#[cfg(feature = "mmap")]
mod mapped;
mod reader;
mod stream;

use std::fmt;
use std::fs::File;
use std::ops::Range;

pub use checked::CheckedSource;
pub use file::FileSource;
pub(crate) use folder::is_absence;
pub use folder::{Folder, LocalFolder, SubFolder};
#[cfg(feature = "mmap")]
pub use mapped::MappedSource;
pub use reader::SourceReader;
pub use stream::StreamSource;

use crate::{Error, Limit, Limits, Result};

/// Bytes that many threads can read at any offset. Implement it to make tensors of your own lazy.
pub trait Source: Send + Sync {
    /// What errors call it: a path or an address.
    fn name(&self) -> &str;

    /// The size in bytes.
    fn size(&self) -> u64;

    /// Fills all of `buffer` from `offset`, or fails.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;

    /// Says that the next reads lie in `range`, and that most of it is wanted sooner or later. It is
    /// called often and must be cheap. A remote source uses it to fetch ahead.
    fn will_read(&self, _range: Range<u64>) {}

    /// Says, before any of it is read, all that a piece of work will read: sorted ranges, which a
    /// few threads then go through from front to back. Sources are told in the order of reading.
    fn plan_reads(&self, _ranges: &[Range<u64>]) {}

    /// Fails if the bytes that were read turn out not to be the right ones, because the file was
    /// changed or its hash differs. It is called once all is read, and before an output appears.
    fn confirm(&self) -> Result<()> {
        Ok(())
    }

    /// The bytes that one checksum covers, all of which must pass before any is known to be right.
    #[doc(hidden)]
    fn checked_range(&self) -> Option<Range<u64>> {
        None
    }

    /// Reads what has not passed yet of `range`, which lies in the checked range. Like any read, it
    /// fails if that completes a checksum that is wrong.
    #[doc(hidden)]
    fn check(&self, _range: Range<u64>) -> Result<()> {
        Ok(())
    }

    /// The file that holds exactly these bytes, which lets the kernel copy them.
    fn as_file(&self) -> Option<&File> {
        None
    }

    /// All the bytes, if they are in memory.
    fn as_bytes(&self) -> Option<&[u8]> {
        None
    }
}

impl dyn Source + '_ {
    /// Fails as truncated unless `len` bytes at `offset` are inside the source.
    pub fn check_range(&self, offset: u64, len: u64) -> Result<()> {
        let (end, size) = (u128::from(offset) + u128::from(len), self.size());
        if end <= size.into() {
            return Ok(());
        }
        Err(Error::truncated(format_args!("it has {size} bytes, but needs at least {end}"))
            .in_file(self.name()))
    }

    /// Reads `len` bytes at `offset`. They must exist and be within [`Limit::HeaderBytes`].
    pub fn read_vec(&self, offset: u64, len: u64, limits: &Limits) -> Result<Vec<u8>> {
        self.check_range(offset, len)?;
        limits.check(Limit::HeaderBytes, len).map_err(|error| error.in_file(self.name()))?;
        let mut bytes = crate::tensor::zeroed(len)?;
        self.will_read(offset..offset + len);
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads all of a text file, in UTF-8 or UTF-16, without its byte-order mark.
    pub fn read_text(&self, limits: &Limits) -> Result<String> {
        crate::text::decode(self.read_vec(0, self.size(), limits)?)
            .map_err(|error| error.in_file(self.name()))
    }
}

impl fmt::Debug for dyn Source + '_ {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({:?})", self.name())
    }
}

/// A [`Source`] over bytes in memory.
#[derive(Clone, Debug)]
pub struct MemorySource<B = Vec<u8>> {
    name: String,
    bytes: B,
}

impl<B: AsRef<[u8]> + Send + Sync> MemorySource<B> {
    /// Wraps `bytes`; errors call them `name`.
    pub fn new(name: impl Into<String>, bytes: B) -> Self {
        Self { name: name.into(), bytes }
    }
}

impl<B: AsRef<[u8]> + Send + Sync> Source for MemorySource<B> {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.bytes.as_ref().len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        <dyn Source>::check_range(self, offset, buffer.len() as u64)?;
        buffer.copy_from_slice(&self.bytes.as_ref()[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn as_bytes(&self) -> Option<&[u8]> {
        Some(self.bytes.as_ref())
    }
}
