//! The leaves of the graph: strided bytes in a source.

use std::ops::Range;
use std::sync::Arc;

use super::gather::{self, Axis};
use super::regions::{extents, row_major};
use crate::{Error, Result, Source, scratch};

/// Reading through a gap of this many bytes costs about as much as one more read.
const CHEAP_GAP: usize = 1024;
/// A contiguous run of this many bytes is worth a read of its own.
const LONG_RUN: usize = 16 << 10;
/// Bytes staged at once before they are rearranged: they should stay in the second-level cache.
const STAGE: usize = 256 << 10;

#[derive(Clone)]
pub(super) struct Stored {
    pub(super) source: Arc<dyn Source>,
    pub(super) offset: u64,
    /// In bytes.
    pub(super) strides: Box<[usize]>,
}

impl Stored {
    pub(super) fn new(
        source: Arc<dyn Source>,
        offset: u64,
        units: &[usize],
        strides: &[usize],
        unit: usize,
    ) -> Result<Self> {
        if strides.len() != units.len() {
            return Err(Error::malformed(format!(
                "{} strides for {} axes",
                strides.len(),
                units.len()
            )));
        }
        // A stride that is never stepped along can be anything, so it is forgotten.
        let empty = units.contains(&0);
        let strides: Box<[usize]> = std::iter::zip(units, strides)
            .map(
                |(&extent, stride)| {
                    if empty || extent == 1 { 0 } else { stride.saturating_mul(unit) }
                },
            )
            .collect();
        let stored = Self { source, offset, strides };
        stored.source.check_range(offset, stored.span(units, unit))?;
        Ok(stored)
    }

    /// Bytes from the first unit to the end of the last.
    fn span(&self, units: &[usize], unit: usize) -> u64 {
        if units.contains(&0) {
            return 0;
        }
        let reach = |(extent, stride): (&usize, &usize)| {
            (*extent as u64 - 1).saturating_mul(*stride as u64)
        };
        units.iter().zip(&self.strides).map(reach).fold(unit as u64, u64::saturating_add)
    }

    /// The bytes of the source that all the units lie in.
    pub(super) fn range(&self, units: &[usize], unit: usize) -> Range<u64> {
        self.offset..self.offset + self.span(units, unit)
    }

    pub(super) fn key(&self, units: &[usize]) -> Box<[u64]> {
        let strides = self
            .strides
            .iter()
            .zip(units)
            .filter(|(_, extent)| **extent > 1)
            .map(|(s, _)| *s as u64);
        [Arc::as_ptr(&self.source).addr() as u64, self.offset].into_iter().chain(strides).collect()
    }

    pub(super) fn contiguous_axis(&self, units: &[usize]) -> Option<usize> {
        (0..units.len())
            .filter(|&a| units[a] > 1 && self.strides[a] > 0)
            .min_by_key(|&a| self.strides[a])
    }

    /// The offset in the source of the first unit of `region`.
    fn start(&self, region: &[Range<usize>]) -> u64 {
        let steps = region.iter().zip(&self.strides);
        self.offset + steps.map(|(range, stride)| (range.start * stride) as u64).sum::<u64>()
    }

    /// Where `region` is in the source, if it lies there exactly as it would be read.
    pub(super) fn verbatim(&self, region: &[Range<usize>], unit: usize) -> Option<Range<u64>> {
        let mut run = unit;
        for (range, &stride) in region.iter().zip(&self.strides).rev() {
            if range.len() != 1 && stride != run {
                return None;
            }
            run *= range.len();
        }
        let start = self.start(region);
        Some(start..start + run as u64)
    }

    pub(super) fn read(
        &self,
        region: &[Range<usize>],
        unit: usize,
        output: &mut [u8],
    ) -> Result<()> {
        if let Some(range) = self.verbatim(region, unit) {
            return self.source.read_at(range.start, output);
        }
        let (start, lens) = (self.start(region), extents(region));
        let mut axes = gather::axes(&lens, &self.strides, &row_major(&lens, unit));
        let run = gather::simplify(&mut axes, unit);
        if let Some(bytes) = self.source.as_bytes() {
            gather::copy(bytes.get(start as usize..).unwrap_or_default(), output, axes, run);
            Ok(())
        } else if run >= LONG_RUN {
            gather::for_each_offset(&axes, (0, 0), &mut |from, to| {
                self.source.read_at(start + from as u64, &mut output[to..to + run])
            })
        } else {
            axes.sort_by_key(|axis| std::cmp::Reverse(axis.from));
            self.read_staged(start, &axes, run, output)
        }
    }

    /// Reads in the source's order, with as few reads as pay, and rearranges in memory. `axes` are sorted
    /// from the largest source stride down.
    fn read_staged(&self, start: u64, axes: &[Axis], run: usize, output: &mut [u8]) -> Result<()> {
        let (mut outer, mut span) = (axes.len(), run);
        while outer > 0 && axes[outer - 1].from <= span + CHEAP_GAP {
            outer -= 1;
            span += (axes[outer].len - 1) * axes[outer].from;
        }
        let staged_bytes =
            axes[..outer].iter().fold(span, |bytes, axis| bytes.saturating_mul(axis.len));
        if staged_bytes > STAGE
            && let Some(widest) = axes.iter().position(|axis| axis.len > 1)
        {
            let axis = axes[widest];
            let fitting = (axis.len / staged_bytes.div_ceil(STAGE)).max(1);
            let step = if fitting > 32 { fitting / 32 * 32 } else { fitting };
            let mut part = axes.to_vec();
            return (0..axis.len).step_by(step).try_for_each(|first| {
                part[widest].len = step.min(axis.len - first);
                self.read_staged(
                    start + (first * axis.from) as u64,
                    &part,
                    run,
                    &mut output[first * axis.to..],
                )
            });
        }

        let mut staged = scratch::take(staged_bytes);
        let lens: Vec<usize> = axes[..outer].iter().map(|axis| axis.len).collect();
        let places = row_major(&lens, span);
        let (mut reads, mut moves) = (axes[..outer].to_vec(), axes.to_vec());
        for (axis, &place) in places.iter().enumerate() {
            (reads[axis].to, moves[axis].from) = (place, place);
        }
        gather::for_each_offset(&reads, (0, 0), &mut |from, to| {
            self.source.read_at(start + from as u64, &mut staged[to..to + span])
        })?;
        moves.sort_by_key(|axis| std::cmp::Reverse(axis.to));
        gather::copy(&staged, output, moves, run);
        Ok(())
    }
}
