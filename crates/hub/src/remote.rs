//! A remote file as a [`Source`]: which bytes to fetch for a read, and waiting for them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use tensorferry_store::{Error, ErrorKind, Result, Source};

use crate::client::POLL;
use crate::download::{Download, HostedFile};
use crate::lock;
use crate::spool::{Failure, PIECE, Spool, State, Status};
use crate::whole::WholeFile;

/// An announced range is fetched in requests of this size.
const WINDOW: u64 = 16 << 20;
/// Windows that are fetched, in parallel, beyond the one being read.
const WINDOWS_AHEAD: u64 = 2;
/// Announced ranges that are remembered: more than there are tensors being read at once.
const HINTS: usize = 256;
/// The least that an unannounced read fetches at the start of a file, where formats are told apart.
const FIRST_FETCH: u64 = 16 << 10;
/// The least that it fetches elsewhere. A reader that steps over tensors does this once for each.
const LEAST_FETCH: u64 = 1 << 10;

pub(crate) struct RemoteSource {
    name: String,
    /// Its number in the spool.
    id: u64,
    file: Arc<HostedFile>,
    spool: Arc<Spool>,
    /// The latest first.
    hints: Mutex<VecDeque<Hint>>,
    whole: Mutex<WholeFile>,
}

struct Hint {
    range: Range<u64>,
    /// Fetching ahead has got this far. It never goes back, since those bytes may be spent and gone.
    ahead: u64,
}

impl RemoteSource {
    pub(crate) fn new(name: String, file: HostedFile, spool: Arc<Spool>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Self {
            name,
            id,
            file: Arc::new(file),
            spool,
            hints: Mutex::default(),
            whole: Mutex::default(),
        }
    }

    fn read(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            if self.file.ignores_ranges.load(Relaxed) {
                return lock(&self.whole).read(&self.file, offset, buffer);
            }
            let len = self.read_some(offset, buffer)?;
            offset += len as u64;
            buffer = &mut buffer[len..];
        }
        Ok(())
    }

    /// Reads some bytes, or waits a little for them and returns 0.
    fn read_some(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        self.file.client.check_cancel()?;
        let mut state = lock(&self.spool.state);
        let (window, ahead) = self.windows(offset).unzip();
        self.fetch_absent(&mut state, ahead.unwrap_or_default())?;
        let failure = match state.status(self.id, offset) {
            Status::Held(end) => return state.read(self.id, end, offset, buffer),
            Status::Claimed(_, failure) => failure,
            Status::Absent(gap) => {
                let wanted = window.unwrap_or_else(|| {
                    // While a header is read on and on, each request is twice the last.
                    let least = if offset == 0 { FIRST_FETCH } else { LEAST_FETCH };
                    let len =
                        least.max(2 * state.piece_before(self.id, offset)).max(buffer.len() as u64);
                    offset..self.file.size.min(offset + len.min(WINDOW))
                });
                self.fetch(&mut state, gap.start.max(wanted.start)..gap.end.min(wanted.end))?
            }
        };
        let (state, _) =
            self.spool.changed.wait_timeout(state, POLL).unwrap_or_else(PoisonError::into_inner);
        match failure.get() {
            Some(_) if matches!(state.status(self.id, offset), Status::Held(_)) => Ok(0),
            Some(error) if !self.file.ignores_ranges.load(Relaxed) => Err(copy_of(error)),
            _ => Ok(0),
        }
    }

    /// If `offset` was announced: its window, and what is newly due to be fetched beyond that.
    fn windows(&self, offset: u64) -> Option<(Range<u64>, Range<u64>)> {
        let mut hints = lock(&self.hints);
        let hint = hints.iter_mut().find(|hint| hint.range.contains(&offset))?;
        let start = offset - (offset - hint.range.start) % WINDOW;
        let end = hint.range.end.min(start + WINDOW);
        let ahead = hint.ahead.max(end)..hint.range.end.min(end + WINDOWS_AHEAD * WINDOW);
        hint.ahead = hint.ahead.max(ahead.end);
        Some((start..end, ahead))
    }

    fn fetch_absent(&self, state: &mut State, mut range: Range<u64>) -> Result<()> {
        while !range.is_empty() {
            range.start = match state.status(self.id, range.start) {
                Status::Held(end) | Status::Claimed(end, _) => end,
                Status::Absent(gap) => {
                    let end = gap.end.min(range.end).min(range.start + WINDOW);
                    self.fetch(state, range.start..end)?;
                    end
                }
            };
        }
        Ok(())
    }

    /// Claims an absent range, and downloads it on a thread of its own.
    fn fetch(&self, state: &mut State, range: Range<u64>) -> Result<Failure> {
        let (id, end, failure) = (self.id, range.end, state.claim(self.id, &range));
        let (file, spool, outcome) = (self.file.clone(), self.spool.clone(), failure.clone());
        let work = move || {
            let download = std::panic::AssertUnwindSafe(|| download(file, range, &spool, id));
            // Readers would wait for ever on a claim that a panic had left behind.
            let result = std::panic::catch_unwind(download).unwrap_or_else(|_| {
                Err(Error::new(ErrorKind::Io, "the download failed unexpectedly"))
            });
            if let Err(error) = result {
                let mut state = lock(&spool.state);
                outcome.get_or_init(|| error);
                state.release(id, end, &outcome);
                spool.changed.notify_all();
            }
        };
        std::thread::Builder::new()
            .spawn(work)
            .inspect_err(|_| state.release(id, end, &failure))?;
        Ok(failure)
    }
}

fn download(file: Arc<HostedFile>, range: Range<u64>, spool: &Spool, id: u64) -> Result<()> {
    let mut download = Download::of_range(file, range.clone());
    let mut buffer = vec![0; PIECE.min((range.end - range.start) as usize)];
    for start in range.clone().step_by(PIECE) {
        let piece = &mut buffer[..PIECE.min((range.end - start) as usize)];
        download.fill(piece)?;
        let wants_more = lock(&spool.state).deliver(id, range.end, piece)?;
        spool.changed.notify_all();
        if !wants_more {
            break;
        }
    }
    Ok(())
}

fn copy_of(error: &Error) -> Error {
    let copy = Error::new(error.kind(), error.message());
    error.help().into_iter().fold(copy, Error::with_help)
}

impl Source for RemoteSource {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.file.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        <dyn Source>::check_range(self, offset, buffer.len() as u64)?;
        self.read(offset, buffer).map_err(|error| error.in_file(&self.name))
    }

    fn will_read(&self, range: Range<u64>) {
        let range = range.start..range.end.min(self.file.size);
        lock(&self.spool.state).announce(range.end.saturating_sub(range.start));
        let mut hints = lock(&self.hints);
        let known =
            hints.iter().position(|hint| hint.range == range).and_then(|index| hints.remove(index));
        hints.push_front(known.unwrap_or(Hint { range, ahead: 0 }));
        hints.truncate(HINTS);
    }
}

impl Drop for RemoteSource {
    fn drop(&mut self) {
        lock(&self.spool.state).forget(self.id);
    }
}
