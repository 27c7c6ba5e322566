//! Local files, read by position so that one that shrinks is an error and not a signal.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use crate::{Error, ErrorKind, Result, Source};

/// A [`Source`] over a local file.
#[derive(Debug)]
pub struct FileSource {
    name: String,
    file: File,
    size: u64,
    modified: Option<SystemTime>,
}

impl FileSource {
    /// Opens a regular file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let open = || {
            // Asked before opening, because opening a named pipe blocks.
            let found = path.metadata()?;
            if found.is_dir() {
                return Err(Error::invalid("it is a folder, where a file is needed"));
            }
            if !found.is_file() {
                return Err(Error::invalid("it is not a regular file").with_help(
                    "checkpoints are read by position, so save a stream to a file first",
                ));
            }
            Self::new(path.display().to_string(), File::open(path)?)
        };
        open().map_err(|error| error.in_file(path.display()))
    }

    pub(super) fn new(name: String, file: File) -> Result<Self> {
        let found = file.metadata()?;
        Ok(Self { name, file, size: found.len(), modified: found.modified().ok() })
    }
}

impl Source for FileSource {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        <dyn Source>::check_range(self, offset, buffer.len() as u64)?;
        read_exact_at(&self.file, buffer, offset).map_err(|error| {
            match error.kind() {
                io::ErrorKind::UnexpectedEof => {
                    Error::truncated("it shrank while it was being read")
                        .with_help("wait for whatever is writing it, then try again")
                }
                _ => error.into(),
            }
            .in_file(&self.name)
        })
    }

    fn confirm(&self) -> Result<()> {
        let now = self.file.metadata().map_err(|error| Error::from(error).in_file(&self.name))?;
        if now.len() == self.size && now.modified().ok() == self.modified {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Io, "it changed while it was being read")
            .in_file(&self.name)
            .with_help("wait for whatever is writing it, then try again"))
    }

    fn as_file(&self) -> Option<&File> {
        Some(&self.file)
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < buffer.len() {
        match std::os::windows::fs::FileExt::seek_read(
            file,
            &mut buffer[done..],
            offset + done as u64,
        )? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => done += read,
        }
    }
    Ok(())
}
