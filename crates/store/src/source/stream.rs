//! Random access to bytes that can only be produced in order, by spilling them to a temporary file.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::{Error, FileSource, MemorySource, Result, Source};

/// Streams up to this size are held in memory.
const SMALL_BYTES: u64 = 1 << 16;
/// Enough for every thread to be on a stream of its own.
const KEPT_STREAMS: usize = 32;
/// Beyond this on disk, only the two newest streams are kept.
const KEPT_BYTES: u64 = 1 << 30;

/// The streams unpacked last, in the whole process. Dropping one deletes its file.
static RECENT: Mutex<VecDeque<Arc<dyn Source>>> = Mutex::new(VecDeque::new());

type Open = dyn Fn() -> Result<Box<dyn Read>> + Send + Sync;

/// A [`Source`] over a stream, such as a deflated zip entry.
///
/// The first read unpacks it into the temporary folder. Only the streams read last stay unpacked, so
/// neither memory nor disk grows with the size of the model.
pub struct StreamSource {
    name: String,
    size: u64,
    open: Box<Open>,
    unpacked: Mutex<Option<Weak<dyn Source>>>,
}

impl StreamSource {
    /// A source of `size` bytes, which each call of `open` yields from the start. A stream of another
    /// length is an error when read.
    pub fn new(
        name: impl Into<String>,
        size: u64,
        open: impl Fn() -> Result<Box<dyn Read>> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), size, open: Box::new(open), unpacked: Mutex::new(None) }
    }

    fn unpacked(&self) -> Result<Arc<dyn Source>> {
        let mut slot = self.unpacked.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(source) = slot.as_ref().and_then(Weak::upgrade) {
            return Ok(source);
        }
        let source: Arc<dyn Source> = if self.size <= SMALL_BYTES {
            Arc::new(MemorySource::new(&self.name, self.unpack(Vec::new())?))
        } else {
            let file = tempfile::tempfile().map_err(|error| {
                Error::from(error)
                    .in_file(std::env::temp_dir().display())
                    .with_help("set TMPDIR to another folder")
            })?;
            Arc::new(FileSource::new(self.name.clone(), self.unpack(file)?)?)
        };
        *slot = Some(Arc::downgrade(&source));

        let mut recent = RECENT.lock().unwrap_or_else(PoisonError::into_inner);
        recent.push_back(source.clone());
        while recent.len() > KEPT_STREAMS
            || recent.len() > 2 && recent.iter().map(|kept| kept.size()).sum::<u64>() > KEPT_BYTES
        {
            recent.pop_front();
        }
        Ok(source)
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

impl Source for StreamSource {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.unpacked().map_err(|error| error.in_file(&self.name))?.read_at(offset, buffer)
    }
}

impl Drop for StreamSource {
    fn drop(&mut self) {
        if let Ok(Some(mine)) = self.unpacked.get_mut()
            && let Ok(mut recent) = RECENT.lock()
        {
            recent.retain(|kept| !std::ptr::addr_eq(Arc::as_ptr(kept), mine.as_ptr()));
        }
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
