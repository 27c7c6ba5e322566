//! The decisions about all of a Hub's files: what to request next, and what to evict.
//!
//! Nothing here waits, or touches the network. It is the state behind the fetcher's one lock.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use tensorferry_store::{Error, Result};

use super::checksum::Checksum;
use super::eviction::{Key, Queue, Queues};
use super::file::{Content, Failure, FileState, Hash, Piece, REQUEST};
use super::spool::Spooled;
use super::{CONNECTIONS, FileId, READ_AHEAD, copy_of};
use crate::http::HostedFile;

/// This much is fetched ahead of a reader even when other readers have used up [`READ_AHEAD`].
const LEAST_AHEAD: u64 = 32 << 20;

/// Pieces that follow one another in a file, to be downloaded together.
pub(super) struct Request {
    pub(super) id: FileId,
    pub(super) hosted: Arc<HostedFile>,
    pub(super) pieces: Vec<Range<u64>>,
    pub(super) failure: Failure,
}

/// The piece at which a file's hash waits, and the checksum to feed it to.
pub(super) struct HashJob {
    pub(super) checksum: Box<Checksum>,
    pub(super) range: Range<u64>,
    pub(super) bytes: Arc<Spooled>,
    pub(super) is_last: bool,
}

#[derive(Default)]
pub(super) struct Schedule {
    pub(super) files: HashMap<FileId, FileState>,
    pub(super) queues: Queues,
    pub(super) keeps_all: bool,
    /// The planned files, in the order in which they will be read.
    order: Vec<FileId>,
    /// Where a reader last entered a piece, or waited for one.
    pub(super) focus: (FileId, u64),
    /// How many are under way.
    pub(super) requests: usize,
    /// A planned file that was corrupt. The rest of the plan is not worth hours of reading.
    spoiled: Option<Error>,
}

impl Schedule {
    pub(super) fn file(&mut self, id: FileId) -> Result<&mut FileState> {
        self.files.get_mut(&id).ok_or_else(|| Error::invalid("the file was closed"))
    }

    pub(super) fn plan(&mut self, id: FileId, ranges: &[Range<u64>]) {
        let Ok(file) = self.file(id) else { return };
        for range in ranges {
            file.plan(range);
        }
        if self.order.last() != Some(&id) {
            self.order.retain(|&other| other != id);
            self.order.push(id);
        }
        self.spoiled = None;
    }

    pub(super) fn close(&mut self, id: FileId) {
        self.order.retain(|&other| other != id);
        let Some(file) = self.files.remove(&id) else { return };
        for (start, piece) in file.pieces {
            if let Content::Held(_, label) = piece.content {
                self.queues.take((id, start), label);
            }
        }
    }

    /// Makes every further read of the file fail, and of the plan that it is part of.
    pub(super) fn condemn(&mut self, id: FileId, error: Error) {
        let Some(file) = self.files.get_mut(&id) else { return };
        let error = error.in_file(&file.hosted.name);
        if self.order.contains(&id) {
            self.spoiled = Some(copy_of(&error));
        }
        file.hash = Hash::Failed(error);
    }

    /// Fails if the file has been condemned.
    pub(super) fn check(&mut self, id: FileId) -> Result<()> {
        if let Hash::Failed(error) = &self.file(id)?.hash {
            return Err(copy_of(error));
        }
        match &self.spoiled {
            Some(error) if self.order.contains(&id) => Err(copy_of(error)),
            _ => Ok(()),
        }
    }

    /// A request that starts with the unasked byte at `offset`.
    pub(super) fn request(&mut self, id: FileId, offset: u64) -> Option<Request> {
        let (file, failure) = (self.files.get_mut(&id)?, Failure::default());
        file.has_failed = false;
        self.requests += 1;
        let pieces = file.claim(offset, &failure);
        Some(Request { id, hosted: file.hosted.clone(), pieces, failure })
    }

    /// The next request ahead of the readers, if there is a connection and room for one.
    pub(super) fn request_ahead(&mut self) -> Option<Request> {
        if self.requests >= CONNECTIONS || self.spoiled.is_some() {
            return None;
        }
        let (id, offset) = self.next_unasked()?;
        let is_near = id == self.focus.0 && offset < self.focus.1 + LEAST_AHEAD;
        let promised = self.queues.used(Queue::Ahead) + (self.requests as u64 + 1) * REQUEST;
        if is_near || self.keeps_all || promised <= READ_AHEAD {
            return self.request(id, offset);
        }
        None
    }

    /// The first wanted byte after the focus, in its file or in one that is planned after it.
    fn next_unasked(&mut self) -> Option<(FileId, u64)> {
        let (focused, mut from) = self.focus;
        let ids = match self.order.iter().position(|&id| id == focused) {
            Some(place) => &self.order[place..],
            None => &[focused],
        };
        for id in ids {
            let file = self.files.get_mut(id).filter(|file| !file.has_failed)?;
            file.settle_plan();
            // The hash needs what the readers have stepped over.
            if file.awaits_hash() && from < file.hashed + READ_AHEAD {
                from = from.min(file.hashed);
            }
            if let Some(offset) = file.next_unasked(from) {
                return Some((*id, offset));
            }
            from = 0;
        }
        None
    }

    /// Takes in a piece that has arrived.
    pub(super) fn deliver(&mut self, id: FileId, range: Range<u64>, bytes: Spooled) {
        let Some(file) = self.files.get_mut(&id) else { return };
        let label = self.queues.put((id, range.start), Queue::Ahead, &range);
        let content = Content::Held(Arc::new(bytes), label);
        file.pieces.insert(range.start, Piece { range: range.clone(), content });
        self.requeue((id, range.start), None);
        self.trim();
    }

    /// Notes that `range`, in the piece that starts at `start`, is being read. Returns whether that
    /// moved the focus.
    pub(super) fn note_read(&mut self, id: FileId, start: u64, range: Range<u64>) -> bool {
        let Some(file) = self.files.get_mut(&id) else { return false };
        self.queues.clock += range.end - range.start;
        file.unread.remove(range.clone());
        let was_on = self.requeue((id, start), Some(Queue::Started));
        let enters = range.start == start || was_on == Some(Queue::Ahead);
        if enters {
            self.focus = (id, range.start);
        }
        self.trim();
        enters
    }

    /// The next step of the file's hash, if its piece is here and no other thread is at it.
    pub(super) fn start_hashing(&mut self, id: FileId) -> Option<HashJob> {
        let file = self.files.get_mut(&id)?;
        let Piece { range, content: Content::Held(bytes, _) } = file.pieces.get(&file.hashed)?
        else {
            return None;
        };
        match std::mem::replace(&mut file.hash, Hash::Busy) {
            Hash::Idle(checksum) => {
                let is_last = range.end == file.hosted.size;
                Some(HashJob { checksum, range: range.clone(), bytes: bytes.clone(), is_last })
            }
            other => {
                file.hash = other;
                None
            }
        }
    }

    pub(super) fn finish_hashing(&mut self, id: FileId, job: HashJob) {
        // The file may have been closed or condemned meanwhile.
        if let Some(file) = self.files.get_mut(&id)
            && matches!(file.hash, Hash::Busy)
        {
            file.hash = if job.is_last { Hash::Settled } else { Hash::Idle(job.checksum) };
            file.hashed = job.range.end;
            self.requeue((id, job.range.start), None);
        }
    }

    /// Marks a piece as just used, and returns the queue that it was on. If it is still needed it
    /// moves to `if_needed`, or stays.
    fn requeue(&mut self, key: Key, if_needed: Option<Queue>) -> Option<Queue> {
        let file = self.files.get_mut(&key.0)?;
        let range = file.pieces.get(&key.1)?.range.clone();
        let is_needed = file.needs(&range);
        let Content::Held(_, label) = &mut file.pieces.get_mut(&key.1)?.content else {
            return None;
        };
        let old = label.queue;
        let new = if is_needed { if_needed.unwrap_or(old) } else { Queue::Spent };
        self.queues.take(key, *label);
        *label = self.queues.put(key, new, &range);
        Some(old)
    }

    /// Brings each queue within its room.
    fn trim(&mut self) {
        if self.keeps_all {
            return;
        }
        while let Some(key) = self.queues.surplus(Queue::Ahead) {
            self.requeue(key, Some(Queue::Started));
        }
        while let Some(key) = self.queues.surplus(Queue::Spent) {
            // A later plan may have made it needed again.
            let file = &self.files[&key.0];
            if file.needs(&file.pieces[&key.1].range) {
                self.requeue(key, Some(Queue::Started));
            } else {
                self.evict(key);
            }
        }
        while let Some(key) = self.queues.surplus(Queue::Started) {
            self.evict(key);
        }
    }

    fn evict(&mut self, key: Key) {
        if let Some(file) = self.files.get_mut(&key.0)
            && let Some(Piece { range, content: Content::Held(_, label) }) =
                file.pieces.remove(&key.1)
        {
            self.queues.take(key, label);
            file.unread.remove(range);
        }
    }
}

#[cfg(test)]
mod tests;
