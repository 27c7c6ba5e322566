//! Which pieces to evict, so that the spool stays bounded.
//!
//! A piece moves through three queues. Each has its own room, so that fetching ahead cannot push out
//! a tensor that is half read, and neither can push out a small one that is read again and again.

use std::collections::BTreeSet;
use std::ops::Range;

use super::spool::PAGE;
use super::{FileId, READ_AHEAD};

/// The room for started pieces, beyond that for two of the largest tensor.
const STARTED_ROOM: u64 = 192 << 20;
const SPENT_ROOM: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Queue {
    /// Fetched ahead, and not yet touched.
    Ahead,
    /// Partly read, or read and not yet hashed, or passed over by the readers.
    Started,
    /// No longer needed, as far as is known.
    Spent,
}

/// Where a piece is shelved.
#[derive(Clone, Copy, Debug)]
pub(super) struct Label {
    pub(super) queue: Queue,
    since: u64,
    room: u64,
}

/// A piece's file and start.
pub(super) type Key = (FileId, u64);

#[derive(Default)]
pub(super) struct Queues {
    /// For each queue, its pieces, the longest unused first.
    pieces: [BTreeSet<(u64, Key)>; 3],
    used: [u64; 3],
    /// The bytes that have been read, which serve as a clock.
    pub(super) clock: u64,
    pub(super) largest_tensor: u64,
}

impl Queues {
    pub(super) fn used(&self, queue: Queue) -> u64 {
        self.used[queue as usize]
    }

    pub(super) fn put(&mut self, key: Key, queue: Queue, piece: &Range<u64>) -> Label {
        let room = (piece.end - piece.start).next_multiple_of(PAGE as u64);
        self.pieces[queue as usize].insert((self.clock, key));
        self.used[queue as usize] += room;
        Label { queue, since: self.clock, room }
    }

    pub(super) fn take(&mut self, key: Key, label: Label) {
        self.pieces[label.queue as usize].remove(&(label.since, key));
        self.used[label.queue as usize] -= label.room;
    }

    /// The piece that must leave `queue` now, if any.
    pub(super) fn surplus(&self, queue: Queue) -> Option<Key> {
        let &(since, key) = self.pieces[queue as usize].first()?;
        let room = match queue {
            // A piece that nobody comes for must not hold up fetching ahead for ever.
            Queue::Ahead if self.clock - since > 2 * READ_AHEAD => 0,
            Queue::Ahead => READ_AHEAD,
            // Threads that finish one transposed tensor and begin the next have two under way.
            Queue::Started => STARTED_ROOM.saturating_add(self.largest_tensor.saturating_mul(2)),
            Queue::Spent => SPENT_ROOM,
        };
        if self.used(queue) > room { Some(key) } else { None }
    }
}
