//! The temporary file in which the fetched bytes of all remote files wait to be read.
//!
//! It is made of equal pages, and grows only when none is free.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::{Arc, Mutex};

use tensorferry_store::{Error, ErrorKind, Result};

use crate::lock;

/// The bytes in a page.
pub(super) const PAGE: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Spool {
    /// Made when it is first needed.
    file: Option<File>,
    pages: u64,
    free_pages: Vec<u64>,
}

impl Spool {
    fn at(&mut self, page: u64, within: usize) -> io::Result<&mut File> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        file.seek(SeekFrom::Start(page * PAGE as u64 + within as u64))?;
        Ok(file)
    }
}

/// Some bytes in the spool. Dropping it frees their pages.
pub(super) struct Spooled {
    spool: Arc<Mutex<Spool>>,
    pages: Vec<u64>,
}

impl Spooled {
    pub(super) fn new(spool: Arc<Mutex<Spool>>) -> Self {
        Self { spool, pages: Vec::new() }
    }

    /// Appends a page's worth of bytes, or fewer if they are the last.
    pub(super) fn push(&mut self, bytes: &[u8]) -> Result<()> {
        let mut spool = lock(&self.spool);
        let page = spool.free_pages.pop().unwrap_or(spool.pages);
        spool.at(page, 0).and_then(|file| file.write_all(bytes)).map_err(disk_error)?;
        spool.pages = spool.pages.max(page + 1);
        self.pages.push(page);
        Ok(())
    }

    /// Fills `buffer` with bytes that were pushed.
    pub(super) fn read_at(&self, mut offset: usize, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let (page, within) = (self.pages[offset / PAGE], offset % PAGE);
            let part;
            (part, buffer) = buffer.split_at_mut(buffer.len().min(PAGE - within));
            let mut spool = lock(&self.spool);
            spool.at(page, within).and_then(|file| file.read_exact(part)).map_err(disk_error)?;
            offset += part.len();
        }
        Ok(())
    }
}

impl Drop for Spooled {
    fn drop(&mut self) {
        lock(&self.spool).free_pages.append(&mut self.pages);
    }
}

fn disk_error(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("the download's temporary file failed: {error}"))
        .with_help("point `TMPDIR` at a folder with room")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_pages_are_used_again() {
        let spool = Arc::<Mutex<Spool>>::default();
        for round in 0..5 {
            let (mut bytes, mut read) = (Spooled::new(spool.clone()), [0; 3]);
            bytes.push(&vec![round; PAGE]).unwrap();
            bytes.push(&[7, 8]).unwrap();
            bytes.read_at(PAGE - 1, &mut read).unwrap();
            assert_eq!(read, [round, 7, 8]);
        }
        assert_eq!(lock(&spool).pages, 2);
    }
}
