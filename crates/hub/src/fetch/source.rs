//! A remote file as a [`Source`], and the guesses at what is worth fetching for an unplanned read.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tensorferry_store::{Result, Source};

use super::file::FileState;
use super::spool::PAGE;
use super::whole::WholeFile;
use super::{CONNECTIONS, Fetcher, FileId};
use crate::http::HostedFile;
use crate::lock;

/// Announced ranges that are remembered: more than there are tensors being read at once.
const HINTS: usize = 256;
/// The least that is fetched at the start of a file, where formats are told apart.
const FIRST_FETCH: u64 = 16 << 10;
/// The least that is fetched elsewhere. A reader that steps over tensors does this once for each.
const LEAST_FETCH: u64 = 1 << 10;
/// The most that is fetched only because the reads so far have followed one another.
const LONGEST_GUESS: u64 = 128 << 20;
/// A longer header is not fetched before its reader has held it to a limit.
const LONGEST_HEADER: u64 = 8 << 20;
/// What is fetched at each end of a zip archive: its pickle comes first, and its directory last.
const ZIP_END: u64 = 128 << 10;
/// A tensor of up to this many bytes is fetched whole, wherever it is first read.
const SMALL_TENSOR: u64 = 256 << 10;

pub(crate) struct RemoteSource {
    id: FileId,
    file: Arc<HostedFile>,
    fetcher: Arc<Fetcher>,
    /// The latest first.
    hints: Mutex<VecDeque<Hint>>,
    /// The latest guesses that followed one another.
    streak: Mutex<Range<u64>>,
    whole: WholeFile,
}

impl RemoteSource {
    pub(crate) fn new(file: HostedFile, fetcher: Arc<Fetcher>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, file) = (NEXT_ID.fetch_add(1, Relaxed), Arc::new(file));
        lock(&fetcher.schedule).files.insert(id, FileState::new(file.clone()));
        Self {
            id,
            whole: WholeFile::new(file.clone(), fetcher.spool.clone()),
            file,
            fetcher,
            hints: Mutex::default(),
            streak: Mutex::default(),
        }
    }

    /// Fetches what a format will read to open the file, as far as its first bytes tell.
    pub(crate) fn fetch_header(&self) -> Result<()> {
        let (size, mut start) = (self.file.size, [0; 9]);
        if size < start.len() as u64 {
            return Ok(());
        }
        self.read(0, &mut start)?;
        let (front, back) = match start {
            [b'P', b'K', 3, 4, ..] => (ZIP_END, ZIP_END),
            // Safetensors: a length, and then that much JSON.
            [len @ .., b'{'] => (u64::from_le_bytes(len).min(LONGEST_HEADER) + 8, 0),
            _ => (FIRST_FETCH, 0),
        };
        self.fetch(0..front.min(size))?;
        self.fetch(size.saturating_sub(back)..size)
    }

    /// Brings `range` into the spool, to stay until it is read.
    fn fetch(&self, range: Range<u64>) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        self.will_read(range.clone());
        let mut buffer = vec![0; PAGE];
        for offset in range.clone().step_by(PAGE) {
            self.read(offset, &mut buffer[..PAGE.min((range.end - offset) as usize)])?;
        }
        lock(&self.fetcher.schedule).file(self.id)?.unread.insert(range);
        Ok(())
    }

    fn ignores_ranges(&self) -> bool {
        self.file.ignores_ranges.load(Relaxed)
    }

    fn read(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let end = offset + buffer.len() as u64;
        while !buffer.is_empty() {
            if self.ignores_ranges() {
                return self.whole.read_at(offset, buffer);
            }
            match self.fetcher.read_some(self.id, offset, buffer, &|| self.guess(offset..end)) {
                Ok(len) => {
                    offset += len as u64;
                    buffer = &mut buffer[len..];
                }
                Err(_) if self.ignores_ranges() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Where the bytes end that are worth fetching for a `read` that nothing had planned.
    fn guess(&self, read: Range<u64>) -> u64 {
        let least = if read.start == 0 { FIRST_FETCH } else { LEAST_FETCH };
        let mut end = read.end.max(read.start + least);
        if let Some(hint) = lock(&self.hints).iter_mut().find(|it| it.range.contains(&read.start))
            && hint.is_read_whole(read.start)
        {
            end = end.max(hint.range.end);
        }
        // While reads follow one another, as in a long header or a loop over small tensors, each
        // guess is as long as all before it.
        let mut streak = lock(&self.streak);
        if (streak.end..streak.end + FIRST_FETCH).contains(&read.start) {
            end = end.max(read.start + LONGEST_GUESS.min(streak.end - streak.start));
        } else {
            streak.start = read.start;
        }
        streak.end = end;
        end
    }
}

/// The bytes of a tensor that is being read.
struct Hint {
    range: Range<u64>,
    /// The start, and where reads have found nothing fetched. Several threads may take turns.
    misses: VecDeque<u64>,
}

impl Hint {
    /// Whether a read at `offset` is one of many that cover the tensor. Those of a sample lie far apart.
    fn is_read_whole(&mut self, offset: u64) -> bool {
        let len = self.range.end - self.range.start;
        let is_near = self.misses.iter().any(|miss| miss.abs_diff(offset) <= len / 64);
        self.misses.push_front(offset);
        self.misses.truncate(2 * CONNECTIONS);
        len <= SMALL_TENSOR || is_near
    }
}

impl Source for RemoteSource {
    fn name(&self) -> &str {
        &self.file.name
    }

    fn size(&self) -> u64 {
        self.file.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        <dyn Source>::check_range(self, offset, buffer.len() as u64)?;
        self.read(offset, buffer).map_err(|error| error.in_file(self.name()))
    }

    fn will_read(&self, range: Range<u64>) {
        let mut hints = lock(&self.hints);
        if hints.iter().any(|hint| hint.range == range) {
            return;
        }
        hints.push_front(Hint { range: range.clone(), misses: [range.start].into() });
        hints.truncate(HINTS);
        // A guess locks the hints while the schedule is locked.
        drop(hints);
        let len = range.end.min(self.file.size).saturating_sub(range.start);
        let queues = &mut lock(&self.fetcher.schedule).queues;
        queues.largest_tensor = queues.largest_tensor.max(len);
    }

    fn plan_reads(&self, ranges: &[Range<u64>]) {
        if !self.ignores_ranges() {
            lock(&self.fetcher.schedule).plan(self.id, ranges);
        }
    }

    fn confirm(&self) -> Result<()> {
        let result = if self.ignores_ranges() {
            self.whole.confirm()
        } else {
            self.fetcher.confirm(self.id)
        };
        result.map_err(|error| error.in_file(self.name()))
    }
}

impl Drop for RemoteSource {
    fn drop(&mut self) {
        self.file.is_closed.store(true, Relaxed);
        lock(&self.fetcher.schedule).close(self.id);
    }
}
