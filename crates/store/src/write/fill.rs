//! Filling one file from its layout, on several threads.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

use super::layout::{Layout, Placed};
use super::{at, os};
use crate::tensor::runs;
use crate::{Error, Region, Result, scratch};

/// Elements in a tile that is read in order, so that it stays in the second-level cache.
const TILE_ELEMENTS: usize = 1 << 18;
/// Bytes in a tile that is only passed through, and so needs no second buffer.
const VERBATIM_TILE_BYTES: usize = 1 << 20;
/// Bytes in a tile under a transpose, where a smaller one would mean short reads or short writes.
const TRANSPOSED_TILE_BYTES: usize = 8 << 20;
/// Bytes in one kernel copy, between two looks at the cancel flag.
const COPY_BYTES: usize = 16 << 20;
/// A longer write makes the kernel find and clear huge pages while it holds the file's lock.
const LONG_WRITE_STEP: usize = 256 << 10;
const PAGE_BYTES: u64 = 4096;

/// `advance` is told of the bytes written, and stops the work by failing.
pub(super) fn fill(
    file: &File,
    path: &Path,
    layout: &Layout,
    threads: usize,
    advance: &(dyn Fn(u64) -> Result<()> + Sync),
) -> Result<()> {
    let output = Output { file, path };
    layout.literals.iter().try_for_each(|(offset, bytes)| output.write(bytes, *offset))?;

    let crcs: Vec<AtomicU32> = layout.tensors.iter().map(|_| AtomicU32::new(0)).collect();
    let jobs = std::iter::zip(&layout.tensors, &crcs)
        .flat_map(|(placed, crc)| tiles(placed).map(move |tile| (placed, crc, tile)));
    let threads = threads.min(layout.size().div_ceil(TILE_ELEMENTS as u64) as usize);
    run_in_parallel(jobs, threads, |(placed, crc, tile)| {
        advance(output.write_tile(placed, &tile, crc).map_err(|error| placed.blame(error))?)
    })?;

    for (placed, crc) in layout.tensors.iter().zip(crcs) {
        let crc = crc.into_inner().to_le_bytes();
        placed.crc_offsets.iter().try_for_each(|&offset| output.write(&crc, offset))?;
    }
    Ok(())
}

/// Of several failures, returns the earliest job's, so that the error does not depend on timing.
fn run_in_parallel<J>(
    jobs: impl Iterator<Item = J> + Send,
    threads: usize,
    run: impl Fn(J) -> Result<()> + Sync,
) -> Result<()> {
    let state = Mutex::new((jobs.enumerate(), None::<(usize, Error)>));
    let lock = || state.lock().unwrap_or_else(PoisonError::into_inner);
    let next = || match &mut *lock() {
        (jobs, None) => jobs.next(),
        _ => None,
    };
    let work = || {
        while let Some((number, job)) = next() {
            if let Err(error) = run(job) {
                let failure = &mut lock().1;
                if failure.as_ref().is_none_or(|(first, _)| number < *first) {
                    *failure = Some((number, error));
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // If the system has no more threads to give, the others do the work.
            let _ = std::thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    lock().1.take().map_or(Ok(()), |(_, error)| Err(error))
}

fn tiles(placed: &Placed) -> impl Iterator<Item = Region> + Send + use<> {
    let (tensor, dtype) = (&placed.tensor, placed.tensor.dtype());
    let whole: Region = tensor.units().into_iter().map(|extent| 0..extent).collect();
    tensor.tiles(if kernel_copy(placed, &whole, placed.offset).is_some() {
        COPY_BYTES / dtype.block_bytes()
    } else if tensor.verbatim(&whole).is_some() {
        VERBATIM_TILE_BYTES / dtype.block_bytes()
    } else if tensor.transposed_axis().is_some() {
        TRANSPOSED_TILE_BYTES / dtype.block_bytes().max(4 * dtype.block_len())
    } else {
        TILE_ELEMENTS / dtype.block_len()
    })
}

/// The bytes for the kernel to copy to `offset`, if `region` is unchanged and lies alike within its pages on
/// both sides. Otherwise the kernel can neither share blocks nor move whole pages, and it takes twice as long
/// as reading on one thread while another writes.
fn kernel_copy<'a>(
    placed: &'a Placed,
    region: &Region,
    offset: u64,
) -> Option<(&'a File, Range<u64>)> {
    let (source, range) =
        placed.tensor.verbatim(region).filter(|_| placed.crc_offsets.is_empty())?;
    (range.start % PAGE_BYTES == offset % PAGE_BYTES).then_some((source.as_file()?, range))
}

struct Output<'a> {
    file: &'a File,
    path: &'a Path,
}

impl Output<'_> {
    fn write(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let step =
            if bytes.len() > VERBATIM_TILE_BYTES { LONG_WRITE_STEP } else { VERBATIM_TILE_BYTES };
        let mut pieces = bytes.chunks(step).zip((offset..).step_by(step));
        pieces
            .try_for_each(|(piece, offset)| os::write_all_at(self.file, piece, offset))
            .map_err(at(self.path))
    }

    /// Returns the number of bytes written.
    fn write_tile(&self, placed: &Placed, tile: &Region, crc: &AtomicU32) -> Result<u64> {
        let (tensor, unit) = (&placed.tensor, placed.tensor.dtype().block_bytes());
        let len = tile.iter().map(|range| range.len()).product::<usize>() * unit;
        let mut places =
            runs(tile, &tensor.units()).map(|run| run.start * unit..run.end * unit).peekable();
        if let Some(place) = places.peek().filter(|place| place.len() == len)
            && let offset = placed.offset + place.start as u64
            && let Some((from, range)) = kernel_copy(placed, tile, offset)
            && os::copy_range(from, range, self.file, offset)
        {
            return Ok(len as u64);
        }

        let mut buffer = scratch::take(len);
        tensor.read_units(tile, &mut buffer)?;
        let mut rest = &buffer[..];
        for place in places {
            let bytes;
            (bytes, rest) = rest.split_at(place.len());
            self.write(bytes, placed.offset + place.start as u64)?;
            if !placed.crc_offsets.is_empty() {
                crc.fetch_xor(
                    crc_share(bytes, tensor.byte_len() - place.end as u64),
                    Ordering::Relaxed,
                );
            }
        }
        Ok(len as u64)
    }
}

/// A CRC is linear, so that of the whole is the XOR of each part's, shifted past the bytes that follow it.
/// That lets tiles finish in any order.
fn crc_share(bytes: &[u8], following: u64) -> u32 {
    let mut share = crc32fast::Hasher::new();
    share.update(bytes);
    share.combine(&crc32fast::Hasher::new_with_initial_len(0, following));
    share.finalize()
}
