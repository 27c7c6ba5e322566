//! Mapped files, for callers who want borrowed slices.
#![allow(unsafe_code, reason = "mapping a file is unsafe")]

use std::fs::File;
use std::path::Path;

use memmap2::Mmap;

use crate::{Error, MemorySource, Result, Source};

/// A [`Source`] over a mapped file, from which [`Tensor::as_slice`](crate::Tensor::as_slice) can borrow.
#[derive(Debug)]
pub struct MappedSource(MemorySource<Mmap>);

impl MappedSource {
    /// Maps a file.
    ///
    /// # Safety
    /// Nothing may change the file while the source or a tensor from it is alive. If it shrinks, the
    /// process is killed by `SIGBUS`. [`FileSource`](crate::FileSource) has no such condition.
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().display().to_string();
        // SAFETY: the caller promises that the file does not change.
        let map = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
        let map = map.map_err(|error| Error::from(error).in_file(&name))?;
        Ok(Self(MemorySource::new(name, map)))
    }
}

impl Source for MappedSource {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.0.read_at(offset, buffer)
    }

    fn as_bytes(&self) -> Option<&[u8]> {
        self.0.as_bytes()
    }
}
