//! Reading remote files at the speed of the link, in bounded space.
//!
//! Each request costs a round trip, and one connection seldom fills a link. So readers never touch
//! the network. They take *pieces* of up to 1 MiB from the [`spool`], a temporary file, and a
//! thread for each request puts them there:
//!
//! 1. A plan says which bytes of which files will be read. For a read outside any plan, the
//!    [`source`] makes a guess, which is then treated alike.
//! 2. Whenever a reader enters a new piece or a request ends, the [`schedule`] is asked for more
//!    requests. They cover the next wanted bytes after that reader, and run on into the next file.
//! 3. The thread that brings the piece at which a file's [`checksum`] waits feeds it that piece,
//!    and all that have arrived behind it.
//! 4. Pieces that have been read and hashed leave the spool, as [`eviction`] decides.
//!
//! A plan is only advice. Reads in any other order give the same bytes, and the file is still
//! checked, but pieces that were evicted too soon are downloaded again.

mod checksum;
mod eviction;
mod file;
mod schedule;
mod source;
mod spool;
mod whole;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use tensorferry_store::{Error, ErrorKind, Result};

use self::file::{Content, Failure, Hash, Piece};
use self::schedule::{HashJob, Request, Schedule};
pub(crate) use self::source::RemoteSource;
use self::spool::{PAGE, Spool, Spooled};
use crate::http::{Client, Download, POLL};
use crate::lock;
use crate::settings::Settings;

/// The requests that run ahead of the readers at once. As many again may run for waiting readers.
pub(crate) const CONNECTIONS: usize = 16;
/// The most that is fetched and not yet touched: a request for each connection, twice over, so that
/// one round is read while the next arrives.
const READ_AHEAD: u64 = 256 << 20;
/// Readers wait if they get this far ahead of a hash that is being taken.
const HASH_LAG: u64 = 64 << 20;

/// Tells the files of a fetcher apart.
type FileId = u64;
type Locked<'a> = MutexGuard<'a, Schedule>;

/// The downloads of one Hub.
pub(crate) struct Fetcher {
    pub(crate) client: Arc<Client>,
    spool: Arc<Mutex<Spool>>,
    schedule: Mutex<Schedule>,
    /// Signalled when a piece arrives or is hashed, and when a request ends.
    changed: Condvar,
}

impl Fetcher {
    pub(crate) fn new(settings: Settings) -> Arc<Self> {
        let mut schedule = Schedule::default();
        schedule.keeps_all = settings.keeps_downloads;
        Arc::new(Self {
            client: Arc::new(Client::new(settings)),
            spool: Arc::default(),
            schedule: Mutex::new(schedule),
            changed: Condvar::new(),
        })
    }

    /// Fills the start of `buffer` from one piece, and returns how many bytes that gave. If they
    /// were not expected, `guess` says where the range that is worth fetching ends.
    fn read_some(
        self: &Arc<Self>,
        id: FileId,
        offset: u64,
        buffer: &mut [u8],
        guess: &dyn Fn() -> u64,
    ) -> Result<usize> {
        let (mut schedule, mut awaited) = (lock(&self.schedule), Failure::default());
        let (piece, bytes) = loop {
            self.client.retrier.check_cancel()?;
            schedule.check(id)?;
            let file = schedule.file(id)?;
            // Whoever reads a file to its end learns whether it was sound.
            let is_last = offset + buffer.len() as u64 == file.hosted.size;
            let awaits_hash =
                matches!(file.hash, Hash::Busy) && (is_last || offset > file.hashed + HASH_LAG);
            if let Some(Piece { range, content: Content::Held(bytes, _) }) = file.piece_at(offset)
                && !awaits_hash
            {
                break (range.clone(), bytes.clone());
            }
            schedule = self.wait_for(schedule, id, offset, &mut awaited, guess)?;
        };
        let end = piece.end.min(offset + buffer.len() as u64);
        if schedule.note_read(id, piece.start, offset..end) {
            self.fetch_ahead(&mut schedule);
        }
        drop(schedule);

        let len = (end - offset) as usize;
        bytes.read_at((offset - piece.start) as usize, &mut buffer[..len])?;
        Ok(len)
    }

    /// If nearly all of the file was read, finishes its hash, and fails if that is wrong.
    fn confirm(self: &Arc<Self>, id: FileId) -> Result<()> {
        let (mut schedule, mut awaited) = (lock(&self.schedule), Failure::default());
        schedule.file(id)?.check_if_nearly_all();
        loop {
            self.client.retrier.check_cancel()?;
            schedule.check(id)?;
            let file = schedule.file(id)?;
            if !file.awaits_hash() {
                return Ok(());
            }
            let (offset, size) = (file.hashed, file.hosted.size);
            schedule = self.wait_for(schedule, id, offset, &mut awaited, &|| size)?;
        }
    }

    /// Sees to it that the byte at `offset` is on its way, and waits a little. `awaited` is the
    /// request that the caller has been waiting for.
    fn wait_for<'a>(
        self: &'a Arc<Self>,
        mut schedule: Locked<'a>,
        id: FileId,
        offset: u64,
        awaited: &mut Failure,
        guess: &dyn Fn() -> u64,
    ) -> Result<Locked<'a>> {
        if let Some(error) = awaited.get() {
            return Err(copy_of(error));
        }
        schedule.focus = (id, offset);
        let has_connection = schedule.requests < 2 * CONNECTIONS;
        let file = schedule.file(id)?;
        match file.piece_at(offset) {
            Some(Piece { content: Content::Coming(failure), .. }) => *awaited = failure.clone(),
            None if has_connection => {
                file.settle_plan();
                if !file.unasked.contains(&offset) {
                    file.guess(offset..guess());
                }
                if let Some(request) = schedule.request(id, offset) {
                    *awaited = request.failure.clone();
                    self.start(&mut schedule, request);
                }
            }
            _ => {}
        }
        self.fetch_ahead(&mut schedule);
        let woken = self.changed.wait_timeout(schedule, POLL);
        Ok(woken.unwrap_or_else(PoisonError::into_inner).0)
    }

    fn fetch_ahead(self: &Arc<Self>, schedule: &mut Schedule) {
        while let Some(request) = schedule.request_ahead() {
            self.start(schedule, request);
        }
    }

    /// Carries out `request` on a thread of its own.
    fn start(self: &Arc<Self>, schedule: &mut Schedule, request: Request) {
        let request = Arc::new(request);
        let (fetcher, own) = (self.clone(), request.clone());
        let spawned = std::thread::Builder::new().spawn(move || {
            // Readers would wait for ever on pieces that a panic had left behind.
            let result = catch_unwind(AssertUnwindSafe(|| fetcher.download(&own)));
            let panicked = |_| Err(Error::new(ErrorKind::Io, "the download failed unexpectedly"));
            let mut schedule = lock(&fetcher.schedule);
            fetcher.finish(&mut schedule, &own, result.unwrap_or_else(panicked));
            fetcher.fetch_ahead(&mut schedule);
        });
        if let Err(error) = spawned {
            self.finish(schedule, &request, Err(error.into()));
        }
    }

    fn finish(&self, schedule: &mut Schedule, request: &Request, result: Result<()>) {
        schedule.requests -= 1;
        if let Err(error) = result
            && let Ok(file) = schedule.file(request.id)
        {
            request.failure.get_or_init(|| error);
            file.release(&request.pieces, &request.failure);
        }
        self.changed.notify_all();
    }

    fn download(&self, request: &Request) -> Result<()> {
        let Request { id, hosted, pieces, .. } = request;
        let (Some(first), Some(last)) = (pieces.first(), pieces.last()) else { return Ok(()) };
        let mut download = Download::of_range(hosted.clone(), first.start..last.end);
        let mut buffer = vec![0; PAGE];
        for piece in pieces {
            let (mut bytes, mut crc) = (Spooled::new(self.spool.clone()), crc32fast::Hasher::new());
            for page in pages(piece) {
                let page = &mut buffer[..page.len()];
                download.fill(page)?;
                crc.update(page);
                bytes.push(page)?;
            }
            let mut schedule = lock(&self.schedule);
            if let Err(error) = schedule.file(*id)?.receive(piece, crc.finalize()) {
                schedule.condemn(*id, error);
                return schedule.check(*id);
            }
            schedule.deliver(*id, piece.clone(), bytes);
            self.changed.notify_all();
            self.hash(schedule, *id, &mut buffer);
        }
        Ok(())
    }

    /// Takes the file's hash as far as its pieces reach, unless another thread is doing so.
    fn hash<'a>(&'a self, mut schedule: Locked<'a>, id: FileId, buffer: &mut [u8]) {
        while let Some(mut job) = schedule.start_hashing(id) {
            drop(schedule);
            let result = feed(&mut job, buffer);
            schedule = lock(&self.schedule);
            match result {
                Ok(()) => schedule.finish_hashing(id, job),
                Err(error) => schedule.condemn(id, error),
            }
            self.changed.notify_all();
        }
    }
}

/// Feeds the checksum its piece, and verifies it if that is the last.
fn feed(job: &mut HashJob, buffer: &mut [u8]) -> Result<()> {
    for page in pages(&job.range) {
        job.bytes.read_at(page.start, &mut buffer[..page.len()])?;
        job.checksum.update(&buffer[..page.len()]);
    }
    if job.is_last { job.checksum.verify() } else { Ok(()) }
}

/// A piece's pages, counted from its start.
fn pages(piece: &Range<u64>) -> impl Iterator<Item = Range<usize>> + use<> {
    let len = (piece.end - piece.start) as usize;
    (0..len).step_by(PAGE).map(move |start| start..len.min(start + PAGE))
}

/// The same error for another thread.
fn copy_of(error: &Error) -> Error {
    let mut copy = Error::new(error.kind(), error.message());
    if let Some(file) = error.file() {
        copy = copy.in_file(file);
    }
    if let Some(help) = error.help() {
        copy = copy.with_help(help);
    }
    copy
}
