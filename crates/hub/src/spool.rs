//! Where fetched bytes wait to be read: one temporary file of equal slots, shared by all remote files.
//!
//! A piece whose every byte has been read is *spent*, and is the first to give up its slot. So the file stays
//! small while tensors are read in order, and grows only for bytes that are still to be read.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, OnceLock};

use tensorferry_store::{Error, Result};

/// The bytes in a slot.
pub(crate) const PIECE: usize = 256 << 10;
/// Spent pieces stay until there are this many slots, since headers and small tensors are often read twice.
const FEWEST_SLOTS: u64 = 128;
/// Slots for unspent pieces, beyond those for the announced ranges.
const SPARE_SLOTS: u64 = 1024;

#[derive(Default)]
pub(crate) struct Spool {
    pub(crate) state: Mutex<State>,
    /// Signalled when a piece arrives or a claim ends.
    pub(crate) changed: Condvar,
}

/// A file's number, and the offset in it at which a piece or a claim *ends*.
type Key = (u64, u64);

/// How a claim failed, for each thread that waits on it.
pub(crate) type Failure = Arc<OnceLock<Error>>;

#[derive(Default)]
pub(crate) struct State {
    disk: Option<File>,
    pieces: BTreeMap<Key, Piece>,
    /// The ranges that are being fetched: what is left of each starts at the given offset.
    claims: BTreeMap<Key, (u64, Failure)>,
    /// The first is the next to give up its slot.
    by_worth: BTreeSet<(Worth, Key)>,
    slots: u64,
    free_slots: Vec<u64>,
    largest_announced: u64,
    clock: u64,
}

struct Piece {
    start: u64,
    slot: u64,
    unread: u64,
    last_used: u64,
}

/// Whether a piece is unspent, and when it was last used.
type Worth = (bool, u64);

impl Piece {
    fn worth(&self) -> Worth {
        (self.unread > 0, self.last_used)
    }
}

/// What is known of one byte of a file.
pub(crate) enum Status {
    /// It is in the piece that ends here.
    Held(u64),
    /// It is in the claim that ends here.
    Claimed(u64, Failure),
    /// Nothing in this range around it is held or claimed.
    Absent(Range<u64>),
}

impl State {
    pub(crate) fn status(&self, file: u64, offset: u64) -> Status {
        let (after, before) = ((file, offset + 1)..=(file, u64::MAX), (file, 0)..=(file, offset));
        let mut gap = 0..u64::MAX;
        if let Some((&(_, end), piece)) = self.pieces.range(after.clone()).next() {
            if piece.start <= offset {
                return Status::Held(end);
            }
            gap.end = piece.start;
        }
        if let Some((&(_, end), (start, failure))) = self.claims.range(after).next() {
            if *start <= offset {
                return Status::Claimed(end, failure.clone());
            }
            gap.end = gap.end.min(*start);
        }
        let last_piece = self.pieces.range(before.clone()).next_back().map(|(key, _)| key.1);
        let last_claim = self.claims.range(before).next_back().map(|(key, _)| key.1);
        gap.start = last_piece.max(last_claim).unwrap_or(0);
        Status::Absent(gap)
    }

    /// The length of the piece that ends at `offset`, or 0.
    pub(crate) fn piece_before(&self, file: u64, offset: u64) -> u64 {
        self.pieces.get(&(file, offset)).map_or(0, |piece| offset - piece.start)
    }

    pub(crate) fn announce(&mut self, len: u64) {
        self.largest_announced = self.largest_announced.max(len);
    }

    /// Reserves an absent range for one download.
    pub(crate) fn claim(&mut self, file: u64, range: &Range<u64>) -> Failure {
        self.claims
            .entry((file, range.end))
            .insert_entry((range.start, Failure::default()))
            .get()
            .1
            .clone()
    }

    /// Gives up what is left of a claim, unless it is complete and its place has been claimed anew.
    pub(crate) fn release(&mut self, file: u64, end: u64, failure: &Failure) {
        if self.claims.get(&(file, end)).is_some_and(|claim| Arc::ptr_eq(&claim.1, failure)) {
            self.claims.remove(&(file, end));
        }
    }

    /// Stores the next bytes of the claim that ends at `claim_end`. Returns whether it wants more.
    pub(crate) fn deliver(&mut self, file: u64, claim_end: u64, bytes: &[u8]) -> Result<bool> {
        let Some((start, failure)) = self.claims.remove(&(file, claim_end)) else {
            return Ok(false);
        };
        let slot = self.take_slot();
        if let Err(error) = self.disk_at(slot, 0).and_then(|disk| disk.write_all(bytes)) {
            self.free_slots.push(slot);
            self.claims.insert((file, claim_end), (start, failure));
            return Err(disk_error(error));
        }
        self.clock += 1;
        let piece = Piece { start, slot, unread: bytes.len() as u64, last_used: self.clock };
        let end = start + piece.unread;
        self.insert((file, end), piece);
        if end < claim_end {
            self.claims.insert((file, claim_end), (end, failure));
        }
        Ok(end < claim_end)
    }

    /// Copies from `offset` of the piece that ends at `end`, and returns how many bytes that gave.
    pub(crate) fn read(
        &mut self,
        file: u64,
        end: u64,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<usize> {
        let Some(mut piece) = self.remove((file, end)) else { return Ok(0) };
        let len = buffer.len().min((end - offset) as usize);
        let (slot, within) = (piece.slot, offset - piece.start);
        self.clock += 1;
        (piece.unread, piece.last_used) = (piece.unread.saturating_sub(len as u64), self.clock);
        self.insert((file, end), piece);
        self.disk_at(slot, within)
            .and_then(|disk| disk.read_exact(&mut buffer[..len]))
            .map_err(disk_error)?;
        Ok(len)
    }

    /// Frees a file's slots, and makes its downloads stop.
    pub(crate) fn forget(&mut self, file: u64) {
        self.claims.retain(|key, _| key.0 != file);
        while let Some((&key, _)) = self.pieces.range((file, 0)..=(file, u64::MAX)).next() {
            let slot = self.remove(key).map(|piece| piece.slot);
            self.free_slots.extend(slot);
        }
    }

    fn take_slot(&mut self) -> u64 {
        if let Some(slot) = self.free_slots.pop() {
            return slot;
        }
        // Threads that finish one tensor and begin the next have two under way.
        let most = SPARE_SLOTS + self.largest_announced / PIECE as u64 * 2;
        if let Some(&((unspent, _), key)) = self.by_worth.first()
            && self.slots >= if unspent { most } else { FEWEST_SLOTS }
            && let Some(piece) = self.remove(key)
        {
            return piece.slot;
        }
        self.slots += 1;
        self.slots - 1
    }

    fn insert(&mut self, key: Key, piece: Piece) {
        self.by_worth.insert((piece.worth(), key));
        self.pieces.insert(key, piece);
    }

    fn remove(&mut self, key: Key) -> Option<Piece> {
        let piece = self.pieces.remove(&key)?;
        self.by_worth.remove(&(piece.worth(), key));
        Some(piece)
    }

    fn disk_at(&mut self, slot: u64, within: u64) -> io::Result<&mut File> {
        let disk = match &mut self.disk {
            Some(disk) => disk,
            none => none.insert(tempfile::tempfile()?),
        };
        disk.seek(SeekFrom::Start(slot * PIECE as u64 + within))?;
        Ok(disk)
    }
}

pub(crate) fn disk_error(error: io::Error) -> Error {
    Error::new(
        tensorferry_store::ErrorKind::Io,
        format!("the download's temporary file failed: {error}"),
    )
    .with_help("point `TMPDIR` at a folder with room")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Delivers `count` pieces of one byte, reading each if `spend`.
    fn stream(count: u64, spend: bool) -> State {
        let mut state = State::default();
        state.claim(0, &(0..count));
        for offset in 0..count {
            assert_eq!(state.deliver(0, count, &[offset as u8]).unwrap(), offset + 1 < count);
            if spend {
                let mut byte = [0];
                state.read(0, offset + 1, offset, &mut byte).unwrap();
                assert_eq!(byte, [offset as u8]);
            }
        }
        state
    }

    #[test]
    fn reading_in_order_takes_few_slots() {
        assert_eq!(stream(1000, true).slots, FEWEST_SLOTS);
    }

    #[test]
    fn unread_pieces_are_kept_up_to_the_bound_and_then_the_oldest_go() {
        let mut state = stream(SPARE_SLOTS + 10, false);
        assert_eq!(state.slots, SPARE_SLOTS);
        assert!(matches!(state.status(0, 3), Status::Absent(gap) if gap == (0..10)));
        assert!(matches!(state.status(0, 10), Status::Held(11)));
        state.forget(0);
        assert_eq!(state.free_slots.len() as u64, SPARE_SLOTS);
    }
}
