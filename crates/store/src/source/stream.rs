//! Random access to bytes that can only be produced in order, by spilling them to a temporary file.

use std::collections::VecDeque;
use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::{Error, FileSource, MemorySource, Result, Source};

/// Streams up to this size are held in memory.
const SMALL_BYTES: u64 = 1 << 16;
/// Enough for every thread to be on a stream of its own.
const KEPT_STREAMS: usize = 32;
/// Beyond this on disk, only the two newest streams are kept.
const KEPT_BYTES: u64 = 1 << 30;

/// The streams unpacked last, in the whole process. Dropping one deletes its file.
static RECENT: Mutex<VecDeque<Arc<dyn Source>>> = Mutex::new(VecDeque::new());
/// The file of the streams that stay unpacked. They share one, since there may be thousands.
static SPILL_FILE: Mutex<Weak<Mutex<File>>> = Mutex::new(Weak::new());

type Open = dyn Fn() -> Result<Box<dyn Read>> + Send + Sync;

/// A [`Source`] over a stream, such as a deflated zip entry.
///
/// The first read unpacks it into the temporary folder. Only the streams read last stay unpacked,
/// so neither memory nor disk grows with the size of the model. The exception is a stream that
/// readers keep coming back to for small parts: it stays on disk for as long as it exists.
pub struct StreamSource {
    name: String,
    size: u64,
    open: Box<Open>,
    packed: Option<(Arc<dyn Source>, Range<u64>)>,
    state: Mutex<State>,
    bytes_read: AtomicU64,
}

#[derive(Default)]
struct State {
    recent: Option<Weak<dyn Source>>,
    shelved: Option<Arc<dyn Source>>,
    bytes_unpacked: u64,
}

impl StreamSource {
    /// A source of `size` bytes, which each call of `open` yields from the start. A stream of
    /// another length is an error when read.
    pub fn new(
        name: impl Into<String>,
        size: u64,
        open: impl Fn() -> Result<Box<dyn Read>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            size,
            open: Box::new(open),
            packed: None,
            state: Mutex::default(),
            bytes_read: AtomicU64::new(0),
        }
    }

    /// Says which bytes the stream is made from, so that their source hears of planned reads.
    #[doc(hidden)]
    #[must_use]
    pub fn packed_in(mut self, source: Arc<dyn Source>, range: Range<u64>) -> Self {
        self.packed = Some((source, range));
        self
    }

    fn unpacked(&self) -> Result<Arc<dyn Source>> {
        let mut state = lock(&self.state);
        if let Some(source) = &state.shelved {
            return Ok(source.clone());
        }
        if let Some(source) = state.recent.as_ref().and_then(Weak::upgrade) {
            return Ok(source);
        }
        // A second pass over a model reads what it unpacks. Views that interleave do not.
        let wasted = state.bytes_unpacked.saturating_sub(self.bytes_read.load(Ordering::Relaxed));
        if wasted > self.size {
            return Ok(state.shelved.insert(self.shelve()?).clone());
        }
        let source: Arc<dyn Source> = if self.size <= SMALL_BYTES {
            Arc::new(MemorySource::new(&self.name, self.unpack(Vec::new())?))
        } else {
            Arc::new(FileSource::new(self.name.clone(), self.unpack(temporary_file()?)?)?)
        };
        state.recent = Some(Arc::downgrade(&source));
        state.bytes_unpacked += self.size;
        remember(source.clone());
        Ok(source)
    }

    fn shelve(&self) -> Result<Arc<dyn Source>> {
        // Unpacked apart first, because the stream may itself be read from the spill file.
        let mut unpacked = self.unpack(temporary_file()?)?;
        unpacked.rewind()?;
        let mut shared = lock(&SPILL_FILE);
        let file = match shared.upgrade() {
            Some(file) => file,
            None => Arc::new(Mutex::new(temporary_file()?)),
        };
        *shared = Arc::downgrade(&file);
        let mut end = lock(&file);
        let start = end.seek(SeekFrom::End(0))?;
        io::copy(&mut unpacked, &mut *end)?;
        drop(end);
        Ok(Arc::new(Shelved { name: self.name.clone(), file, start, size: self.size }))
    }

    fn unpack<W: Write>(&self, mut out: W) -> Result<W> {
        let stream = (self.open)()?.take(self.size.saturating_add(1));
        let capacity = self.size.clamp(1, 1 << 18) as usize;
        if io::copy(&mut io::BufReader::with_capacity(capacity, stream), &mut out)? != self.size {
            return Err(Error::malformed(format!(
                "packed data does not unpack to its stated {} bytes",
                self.size
            )));
        }
        Ok(out)
    }
}

/// Keeps `source` unpacked, in place of the streams that were unpacked longest ago.
fn remember(source: Arc<dyn Source>) {
    let mut recent = lock(&RECENT);
    recent.push_back(source);
    while recent.len() > KEPT_STREAMS
        || recent.len() > 2 && recent.iter().map(|kept| kept.size()).sum::<u64>() > KEPT_BYTES
    {
        recent.pop_front();
    }
}

fn temporary_file() -> Result<File> {
    tempfile::tempfile().map_err(|error| {
        Error::from(error)
            .in_file(std::env::temp_dir().display())
            .with_help("set TMPDIR to another folder")
    })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Source for StreamSource {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let unpacked = self.unpacked().map_err(|error| error.in_file(&self.name))?;
        self.bytes_read.fetch_add(buffer.len() as u64, Ordering::Relaxed);
        unpacked.read_at(offset, buffer)
    }

    fn plan_reads(&self, ranges: &[Range<u64>]) {
        if let Some((source, packed)) = &self.packed
            && !ranges.is_empty()
        {
            source.plan_reads(std::slice::from_ref(packed));
        }
    }

    fn confirm(&self) -> Result<()> {
        match &self.packed {
            Some((source, _)) => source.confirm(),
            None => Ok(()),
        }
    }
}

impl Drop for StreamSource {
    fn drop(&mut self) {
        if let Some(mine) = &lock(&self.state).recent {
            lock(&RECENT).retain(|kept| !std::ptr::addr_eq(Arc::as_ptr(kept), mine.as_ptr()));
        }
    }
}

/// One stream's part of the spill file.
struct Shelved {
    name: String,
    file: Arc<Mutex<File>>,
    start: u64,
    size: u64,
}

impl Source for Shelved {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        <dyn Source>::check_range(self, offset, buffer.len() as u64)?;
        let mut file = lock(&self.file);
        file.seek(SeekFrom::Start(self.start + offset))?;
        Ok(file.read_exact(buffer)?)
    }
}

impl fmt::Debug for StreamSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamSource")
            .field("name", &self.name)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Layout, Tensor};

    const STREAMS: usize = 3 * KEPT_STREAMS;
    const VIEWS: usize = 20;

    /// The first view of each stream, then the second of each, and so on; and a count of unpackings.
    fn interleaved_views() -> Result<(Vec<Tensor>, Arc<AtomicU64>)> {
        let count = Arc::new(AtomicU64::new(0));
        let mut streams: Vec<Arc<dyn Source>> = Vec::new();
        for number in 0..STREAMS {
            let count = count.clone();
            streams.push(Arc::new(StreamSource::new("archive", VIEWS as u64, move || {
                count.fetch_add(1, Ordering::Relaxed);
                let bytes = Vec::from_iter((0..VIEWS).map(|view| (number + view) as u8));
                Ok(Box::new(io::Cursor::new(bytes)))
            })));
        }
        let mut views = Vec::new();
        for view in 0..VIEWS as u64 {
            for stream in &streams {
                views.push(Tensor::from_source(stream.clone(), view, DType::U8, &[1])?);
            }
        }
        Ok((views, count))
    }

    /// One test, because the streams that are kept are those of the whole process.
    #[test]
    fn views_that_interleave_do_not_unpack_their_streams_again_and_again() -> Result<()> {
        let (views, count) = interleaved_views()?;
        for (index, view) in views.iter().enumerate() {
            assert_eq!(view.to_bytes()?, [(index % STREAMS + index / STREAMS) as u8]);
        }
        assert!(count.load(Ordering::Relaxed) <= 3 * STREAMS as u64);

        // The writer takes them in the order of their sources.
        let (views, count) = interleaved_views()?;
        let (mut layout, folder) = (Layout::new(), tempfile::tempdir()?);
        for view in views {
            layout.push_tensor("view", view)?;
        }
        let mut files = crate::FileSet::new();
        files.push(folder.path().join("out"), layout);
        crate::Writer::new().threads(1).write(&files)?;
        assert_eq!(count.load(Ordering::Relaxed), STREAMS as u64);
        Ok(())
    }
}
