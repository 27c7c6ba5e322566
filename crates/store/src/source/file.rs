//! Local files, read by position so that one that shrinks is an error and not a signal.
//!
//! A checkpoint may have more ranks than a process may have open files. So once half of that
//! allowance is in use, a further file is closed again, and is opened for each read.

use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use crate::{Error, ErrorKind, Result, Source};

/// The sources that keep their file open, in the whole process.
static KEPT_OPEN: AtomicU64 = AtomicU64::new(0);

/// A [`Source`] over a local file.
#[derive(Debug)]
pub struct FileSource {
    name: String,
    handle: Handle,
    size: u64,
    modified: Option<SystemTime>,
}

#[derive(Debug)]
enum Handle {
    Open(File),
    Closed(PathBuf),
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
            let (name, file) = (path.display().to_string(), File::open(path)?);
            if KEPT_OPEN.load(Ordering::Relaxed) < open_file_limit() / 2 {
                return Self::new(name, file);
            }
            Ok(Self::describe(name, Handle::Closed(std::path::absolute(path)?), &found))
        };
        open().map_err(|error| error.in_file(path.display()))
    }

    pub(super) fn new(name: String, file: File) -> Result<Self> {
        let found = file.metadata()?;
        KEPT_OPEN.fetch_add(1, Ordering::Relaxed);
        Ok(Self::describe(name, Handle::Open(file), &found))
    }

    fn describe(name: String, handle: Handle, found: &Metadata) -> Self {
        Self { name, handle, size: found.len(), modified: found.modified().ok() }
    }

    fn check_unchanged(&self, now: &Metadata) -> Result<()> {
        if now.len() == self.size && now.modified().ok() == self.modified {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Io, "it changed while it was being read")
            .with_help("wait for whatever is writing it, then try again"))
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let read = match &self.handle {
            Handle::Open(file) => read_exact_at(file, buffer, offset),
            Handle::Closed(path) => {
                // The path may lead to another file by now.
                let file = File::open(path)?;
                self.check_unchanged(&file.metadata()?)?;
                read_exact_at(&file, buffer, offset)
            }
        };
        read.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Error::truncated("it shrank while it was being read")
                .with_help("wait for whatever is writing it, then try again"),
            _ => error.into(),
        })
    }
}

impl Drop for FileSource {
    fn drop(&mut self) {
        if let Handle::Open(_) = self.handle {
            KEPT_OPEN.fetch_sub(1, Ordering::Relaxed);
        }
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
        self.read(offset, buffer).map_err(|error| error.in_file(&self.name))
    }

    fn confirm(&self) -> Result<()> {
        let now = match &self.handle {
            Handle::Open(file) => file.metadata(),
            Handle::Closed(path) => path.metadata(),
        };
        let checked = now.map_err(Error::from).and_then(|now| self.check_unchanged(&now));
        checked.map_err(|error| error.in_file(&self.name))
    }

    fn as_file(&self) -> Option<&File> {
        if let Handle::Open(file) = &self.handle { Some(file) } else { None }
    }
}

#[cfg(unix)]
fn open_file_limit() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX)
}

#[cfg(not(unix))]
fn open_file_limit() -> u64 {
    u64::MAX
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
