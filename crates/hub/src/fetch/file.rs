//! What is known of one remote file: which bytes are wanted, on their way, or here.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rangemap::RangeSet;
use tensorferry_store::{Error, Result};

use super::checksum::{Checksum, corrupt, is_nearly_all};
use super::eviction::Label;
use super::spool::Spooled;
use crate::http::HostedFile;

/// The most that one request asks for. At 20 MB/s it takes six round trips of 75 ms.
pub(super) const REQUEST: u64 = 8 << 20;
/// The most in a piece.
const PIECE: u64 = 1 << 20;
/// Downloading this many unwanted bytes takes far less time than another request.
const CHEAP_GAP: u64 = 64 << 10;

/// How a request failed, for each thread that waits on it.
pub(super) type Failure = Arc<OnceLock<Error>>;

/// A run of bytes that arrives, is kept and is evicted as one.
pub(super) struct Piece {
    pub(super) range: Range<u64>,
    pub(super) content: Content,
}

pub(super) enum Content {
    Coming(Failure),
    Held(Arc<Spooled>, Label),
}

/// What is remembered of a piece for good. If it is fetched again it has the same bounds and must
/// have the same CRC, so the bytes that are hashed are the bytes that were read.
struct Receipt {
    len: u32,
    crc: u32,
}

pub(super) struct FileState {
    pub(super) hosted: Arc<HostedFile>,
    /// By their starts. They never overlap.
    pub(super) pieces: BTreeMap<u64, Piece>,
    receipts: BTreeMap<u64, Receipt>,
    /// The bytes that a reader is still expected to read.
    pub(super) unread: RangeSet<u64>,
    /// The bytes that are still to be requested.
    pub(super) unasked: RangeSet<u64>,
    /// The bytes that were ever planned or fetched.
    covered: RangeSet<u64>,
    /// Whether its last request failed. Nothing is fetched ahead until a reader tries again.
    pub(super) has_failed: bool,
    pub(super) hash: Hash,
    /// The hash has got this far.
    pub(super) hashed: u64,
    /// Whether all of the file is to be fetched and hashed.
    is_checked: bool,
    /// Whether more has been planned since `is_checked` was decided.
    has_new_plan: bool,
}

pub(super) enum Hash {
    /// It waits for the next piece.
    Idle(Box<Checksum>),
    /// A thread has taken the checksum, and is feeding it.
    Busy,
    /// It was right, or there is none.
    Settled,
    /// The file's bytes cannot be trusted.
    Failed(Error),
}

impl FileState {
    pub(super) fn new(hosted: Arc<HostedFile>) -> Self {
        let hash = match Checksum::of(&hosted) {
            Some(checksum) if hosted.size > 0 => Hash::Idle(Box::new(checksum)),
            _ => Hash::Settled,
        };
        Self {
            hosted,
            pieces: BTreeMap::new(),
            receipts: BTreeMap::new(),
            unread: RangeSet::new(),
            unasked: RangeSet::new(),
            covered: RangeSet::new(),
            has_failed: false,
            hash,
            hashed: 0,
            is_checked: false,
            has_new_plan: false,
        }
    }

    pub(super) fn piece_at(&self, offset: u64) -> Option<&Piece> {
        let (_, piece) = self.pieces.range(..=offset).next_back()?;
        Some(piece).filter(|piece| piece.range.contains(&offset))
    }

    /// Where the first piece after `offset` starts, or else where the file ends.
    fn next_piece(&self, offset: u64) -> u64 {
        match self.pieces.range(offset..).next() {
            Some((&start, _)) => start,
            None => self.hosted.size,
        }
    }

    /// Expects `range` to be read.
    pub(super) fn plan(&mut self, range: &Range<u64>) {
        let range = range.start..range.end.min(self.hosted.size);
        if !range.is_empty() {
            self.unread.insert(range.clone());
            self.unasked.insert(range.clone());
            self.covered.insert(range);
            self.has_new_plan = true;
        }
    }

    /// Expects `range`, which starts in no piece, to be read as far as the next one.
    pub(super) fn guess(&mut self, range: Range<u64>) {
        let range = range.start..range.end.min(self.next_piece(range.start));
        self.unread.insert(range.clone());
        self.unasked.insert(range);
    }

    /// Takes in what has been planned. That waits for the first read, as a plan may come in parts.
    pub(super) fn settle_plan(&mut self) {
        if std::mem::take(&mut self.has_new_plan) && !self.is_checked {
            self.check_if_nearly_all();
        }
    }

    /// If nearly all of the file is planned or fetched, wants the rest too.
    pub(super) fn check_if_nearly_all(&mut self) {
        let size = self.hosted.size;
        if !matches!(self.hash, Hash::Idle(_) | Hash::Busy) {
            return;
        }
        let missing = self.covered.gaps(&(0..size)).map(|gap| gap.end - gap.start).sum();
        if is_nearly_all(size, missing) {
            self.is_checked = true;
            self.unasked.insert(self.hashed..size);
        }
    }

    /// Whether the file is to be checked, and has not been yet.
    pub(super) fn awaits_hash(&self) -> bool {
        self.is_checked && matches!(self.hash, Hash::Idle(_) | Hash::Busy)
    }

    /// Whether a reader or the hash has yet to use some of `range`.
    pub(super) fn needs(&self, range: &Range<u64>) -> bool {
        self.unread.overlaps(range) || self.awaits_hash() && self.hashed < range.end
    }

    /// The first byte from `offset` on that is wanted, and neither here nor on its way.
    pub(super) fn next_unasked(&mut self, offset: u64) -> Option<u64> {
        loop {
            let start = self.unasked.overlapping(offset..u64::MAX).next()?.start.max(offset);
            match self.piece_at(start) {
                Some(piece) => self.unasked.remove(piece.range.clone()),
                None => return Some(start),
            }
        }
    }

    /// Marks one request's worth of pieces as coming, from the unasked byte at `offset` on.
    pub(super) fn claim(&mut self, offset: u64, failure: &Failure) -> Vec<Range<u64>> {
        let limit = self.next_piece(offset).min(offset + REQUEST);
        let mut end = offset + 1;
        for wanted in self.unasked.overlapping(offset..limit) {
            if wanted.start > end + CHEAP_GAP {
                break;
            }
            end = wanted.end.min(limit);
        }

        let (mut ranges, mut at) = (Vec::new(), offset);
        while at < end {
            let range = self.bounds_of_piece(at, end);
            at = range.end;
            self.unasked.remove(range.clone());
            let content = Content::Coming(failure.clone());
            self.pieces.insert(range.start, Piece { range: range.clone(), content });
            ranges.push(range);
        }
        ranges
    }

    /// The piece for `offset`: the one that it was in before, or a new one that ends by `end`.
    fn bounds_of_piece(&self, offset: u64, end: u64) -> Range<u64> {
        if let Some((&start, receipt)) = self.receipts.range(..=offset).next_back()
            && offset < start + u64::from(receipt.len)
        {
            return start..start + u64::from(receipt.len);
        }
        let end = end.min(offset + PIECE);
        match self.receipts.range(offset..end).next() {
            Some((&next, _)) => offset..next,
            None => offset..end,
        }
    }

    /// Records that a piece has arrived. Fails if it came before with other bytes.
    pub(super) fn receive(&mut self, range: &Range<u64>, crc: u32) -> Result<()> {
        let len = (range.end - range.start) as u32;
        if self.receipts.entry(range.start).or_insert(Receipt { len, crc }).crc != crc {
            return Err(corrupt(&format!("two downloads of the bytes {range:?} differ")));
        }
        self.covered.insert(range.clone());
        Ok(())
    }

    /// Gives up what has not arrived of a request.
    pub(super) fn release(&mut self, ranges: &[Range<u64>], failure: &Failure) {
        for range in ranges {
            if let Some(Piece { content: Content::Coming(own), .. }) = self.pieces.get(&range.start)
                && Arc::ptr_eq(own, failure)
            {
                self.pieces.remove(&range.start);
                self.unasked.insert(range.clone());
            }
        }
        self.has_failed = true;
    }
}
