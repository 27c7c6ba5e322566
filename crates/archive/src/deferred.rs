//! Bytes whose start is known only after reading the header in front of them.
//!
//! A local file is asked for all its headers at once, so that the kernel can copy from it. On a
//! server that would cost a round trip for each tensor. There, the bytes are given an offset in a
//! stand-in for the file, in which each run begins where its header really does. The stand-in reads
//! a header when the bytes behind it are first read, and has the file's own order.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tensorferry_store::{Result, Source};

use crate::Extent;

/// A header and the bytes behind it.
#[derive(Clone, Debug)]
pub struct Room {
    /// From the header to whatever comes next in the file.
    pub range: Range<u64>,
    /// The number of bytes behind the header.
    pub len: u64,
}

/// Reads and checks a room's header, and returns the offset of the bytes behind it. It is told the
/// room's index too.
pub trait Locate: Fn(&dyn Source, usize, &Room) -> Result<u64> + Send + Sync + 'static {}

impl<L: Fn(&dyn Source, usize, &Room) -> Result<u64> + Send + Sync + 'static> Locate for L {}

/// The bytes in each of `rooms`, which are in the order of `file` and do not overlap.
pub fn behind_headers(
    file: &Arc<dyn Source>,
    rooms: Vec<Room>,
    locate: impl Locate,
) -> Result<Vec<Extent>> {
    let mut extents = Vec::with_capacity(rooms.len());
    if file.as_file().is_some() || file.as_bytes().is_some() {
        for (index, room) in rooms.iter().enumerate() {
            let start = locate(&**file, index, room)?;
            extents.push(Extent { source: file.clone(), start, len: room.len });
        }
        return Ok(extents);
    }
    let starts = vec![OnceLock::new(); rooms.len()];
    let stand_in = Arc::new(StandIn { file: file.clone(), rooms, starts, locate });
    for room in &stand_in.rooms {
        extents.push(Extent { source: stand_in.clone(), start: room.range.start, len: room.len });
    }
    Ok(extents)
}

struct StandIn<L> {
    file: Arc<dyn Source>,
    rooms: Vec<Room>,
    /// Where each room's bytes really start.
    starts: Vec<OnceLock<u64>>,
    locate: L,
}

impl<L: Locate> StandIn<L> {
    fn room_at(&self, offset: u64) -> Option<(usize, &Room)> {
        let index = self.rooms.partition_point(|room| room.range.start <= offset).checked_sub(1)?;
        Some((index, &self.rooms[index]))
    }

    fn start(&self, index: usize) -> Result<u64> {
        if let Some(&start) = self.starts[index].get() {
            return Ok(start);
        }
        let start = (self.locate)(&*self.file, index, &self.rooms[index])
            .map_err(|error| error.in_file(self.file.name()))?;
        Ok(*self.starts[index].get_or_init(|| start))
    }

    /// The part of the file that holds `range`, however long the header turns out to be.
    fn cover(&self, range: &Range<u64>) -> Range<u64> {
        let Some((_, room)) = self.room_at(range.start) else { return 0..0 };
        let slack = room.range.end - room.range.start - room.len;
        range.start..range.end.saturating_add(slack).min(room.range.end).max(range.start)
    }
}

impl<L: Locate> Source for StandIn<L> {
    fn name(&self) -> &str {
        self.file.name()
    }

    fn size(&self) -> u64 {
        self.file.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        <dyn Source>::check_range(self, offset, buffer.len() as u64)?;
        let mut filled = 0;
        if let Some((index, room)) = self.room_at(offset) {
            let skipped = offset - room.range.start;
            filled = room.len.saturating_sub(skipped).min(buffer.len() as u64) as usize;
            if filled > 0 {
                self.file.read_at(self.start(index)? + skipped, &mut buffer[..filled])?;
            }
        }
        // Only a parser's buffer reaches past its extent, and it makes no use of what is there.
        buffer[filled..].fill(0);
        Ok(())
    }

    fn will_read(&self, range: Range<u64>) {
        self.file.will_read(self.cover(&range));
    }

    fn plan_reads(&self, ranges: &[Range<u64>]) {
        let mut wanted = Vec::new();
        for range in ranges {
            let Some((_, room)) = self.room_at(range.start) else { continue };
            let header = room.range.start..room.range.end - room.len;
            wanted.extend([header, self.cover(range)]);
        }
        wanted.sort_by_key(|range| range.start);
        wanted.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        self.file.plan_reads(&wanted);
    }

    fn confirm(&self) -> Result<()> {
        self.file.confirm()
    }
}
