//! Checking a CRC-32 with the bytes that are read anyway.
//!
//! Threads read a tensor in tiles, in any order, and under a transpose in short runs. The CRC of
//! two neighbouring runs can be made from theirs, so each read is hashed as it passes and joined to
//! its neighbours. The read that closes the last gap fails if the whole is wrong.
//!
//! Bytes that no tensor wants still count towards the CRC. The writer asks for those with
//! [`Source::check`].

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crc32fast::Hasher;

use crate::{Error, Result, Source, scratch};

/// Bytes that are read at once only to be hashed, so that they stay in the second-level cache.
const STEP: u64 = 256 << 10;

/// A [`Source`] with the offsets of another, of which one range has a stated CRC-32.
#[doc(hidden)]
#[derive(Debug)]
pub struct CheckedSource {
    inner: Arc<dyn Source>,
    range: Range<u64>,
    crc32: u32,
    label: Box<str>,
    /// Once this is set, reads pass through.
    is_sound: AtomicBool,
    hashed: Mutex<Runs>,
}

impl CheckedSource {
    /// States that `range` of `inner` has this CRC-32. An error calls those bytes `label`.
    pub fn new(inner: Arc<dyn Source>, range: Range<u64>, crc32: u32, label: &str) -> Self {
        let (is_sound, hashed) = (AtomicBool::new(range.is_empty()), Mutex::default());
        Self { inner, range, crc32, label: label.into(), is_sound, hashed }
    }

    /// The error for bytes that do not have their stated CRC-32.
    pub fn mismatch(label: &str) -> Error {
        Error::malformed(format!("`{label}` is damaged: its CRC-32 does not match"))
            .with_help("fetch the file again; if it was edited in place, load it and save it again")
    }

    fn is_sound(&self) -> bool {
        self.is_sound.load(Ordering::Relaxed)
    }

    fn hashed(&self) -> MutexGuard<'_, Runs> {
        self.hashed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes in `bytes`, which were read at `offset` and lie in the checked range.
    fn hash(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        // Nearly always all of them are new, so they are hashed before the lock is taken.
        let (read, crc_of_all) = (offset..offset + bytes.len() as u64, crc32fast::hash(bytes));
        let mut hashed = self.hashed();
        if self.is_sound() {
            return Ok(());
        }
        for gap in hashed.gaps(read.clone()) {
            let new = &bytes[(gap.start - offset) as usize..(gap.end - offset) as usize];
            let crc = if gap == read { crc_of_all } else { crc32fast::hash(new) };
            hashed.insert(gap, crc);
        }
        self.judge(&mut hashed)
    }

    /// Fails if all is hashed and wrong. That state stays, so every later read fails too.
    fn judge(&self, hashed: &mut Runs) -> Result<()> {
        match hashed.crc_of(&self.range) {
            Some(crc) if crc != self.crc32 => Err(Self::mismatch(&self.label).in_file(self.name())),
            Some(_) => {
                self.is_sound.store(true, Ordering::Relaxed);
                *hashed = Runs::default();
                Ok(())
            }
            None => Ok(()),
        }
    }
}

impl Source for CheckedSource {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn size(&self) -> u64 {
        self.inner.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.inner.read_at(offset, buffer)?;
        if self.is_sound() || !self.range.contains(&offset) {
            return Ok(());
        }
        // A parser's buffer may reach past the end.
        let len = (self.range.end - offset).min(buffer.len() as u64);
        self.hash(offset, &buffer[..len as usize])
    }

    fn will_read(&self, range: Range<u64>) {
        self.inner.will_read(range);
    }

    fn plan_reads(&self, ranges: &[Range<u64>]) {
        self.inner.plan_reads(ranges);
    }

    fn confirm(&self) -> Result<()> {
        self.judge(&mut self.hashed())?;
        self.inner.confirm()
    }

    fn checked_range(&self) -> Option<Range<u64>> {
        Some(self.range.clone())
    }

    fn check(&self, range: Range<u64>) -> Result<()> {
        for start in range.clone().step_by(STEP as usize) {
            if self.is_sound() {
                return Ok(());
            }
            let gaps = self.hashed().gaps(start..range.end.min(start + STEP));
            // One read over many short gaps is cheaper than one for each.
            if let (Some(first), Some(last)) = (gaps.first(), gaps.last()) {
                self.will_read(range.clone());
                self.read_at(first.start, &mut scratch::take((last.end - first.start) as usize))?;
            }
        }
        self.judge(&mut self.hashed())
    }

    fn as_bytes(&self) -> Option<&[u8]> {
        self.inner.as_bytes()
    }
}

/// The runs of bytes that have been hashed, by their starts. No two touch.
#[derive(Debug, Default)]
struct Runs(BTreeMap<u64, Run>);

#[derive(Clone, Copy, Debug)]
struct Run {
    end: u64,
    crc: u32,
}

impl Runs {
    /// The parts of `range` that are in no run, in order.
    fn gaps(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let (mut gaps, mut end) = (Vec::new(), range.end);
        for (&start, run) in self.0.range(..range.end).rev() {
            if run.end <= range.start {
                break;
            }
            if run.end < end {
                gaps.push(run.end..end);
            }
            end = start;
        }
        if range.start < end {
            gaps.push(range.start..end);
        }
        gaps.reverse();
        gaps
    }

    /// Adds bytes that were in a gap.
    fn insert(&mut self, range: Range<u64>, crc: u32) {
        let mut new = Run { end: range.end, crc };
        if let Some(next) = self.0.remove(&range.end) {
            new.append(next);
        }
        match self.0.range_mut(..range.start).next_back() {
            Some((_, before)) if before.end == range.start => before.append(new),
            _ => _ = self.0.insert(range.start, new),
        }
    }

    /// The CRC of `range`, if that is one run.
    fn crc_of(&self, range: &Range<u64>) -> Option<u32> {
        let (&start, run) = self.0.first_key_value()?;
        if (start..run.end) == *range { Some(run.crc) } else { None }
    }
}

impl Run {
    /// `next` starts where this ends.
    fn append(&mut self, next: Self) {
        let mut crc = Hasher::new_with_initial(self.crc);
        crc.combine(&Hasher::new_with_initial_len(next.crc, next.end - self.end));
        *self = Self { end: next.end, crc: crc.finalize() };
    }
}
