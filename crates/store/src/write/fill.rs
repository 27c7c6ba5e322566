//! Filling the files of a set from their layouts, on several threads.
//!
//! Each thread computes a tile and writes it, so one computes while another writes.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::layout::{Layout, Placed};
use super::schedule::{self, Job, Target, VERBATIM_TILE_BYTES, Work};
use super::{at, os};
use crate::tensor::{Check, Reads, runs, volume};
use crate::{Region, Result, Tensor, Workers, scratch};

/// A longer write makes the kernel find and clear huge pages while it holds the file's lock.
const LONG_WRITE_STEP: usize = 256 << 10;
const PAGE_BYTES: u64 = 4096;
/// A model may have more shards than a process may have open files.
const OPEN_FILES: usize = 32;

/// A file of the right size under a temporary name, and what belongs in it.
pub(super) struct Blank<'a> {
    pub(super) temporary: &'a Path,
    /// What errors call it.
    pub(super) path: &'a Path,
    pub(super) layout: &'a Layout,
}

/// Writes every byte of `files`, and tells `advance` of the tensors' bytes as they are written.
pub(super) fn fill(
    files: &[Blank<'_>],
    checked_elsewhere: &[Tensor],
    workers: &Workers,
    advance: &(dyn Fn(u64) + Sync),
) -> Result<()> {
    let reads =
        Reads::with_checks(targets(files).map(|target| &target.placed.tensor), checked_elsewhere);
    reads.announce();
    let crcs = targets(files).map(|_| AtomicU32::new(0)).collect();
    let output = Output { files, open: Mutex::default(), crcs };

    let pieces = schedule::pieces(targets(files), &reads);
    workers.run(schedule::work(&pieces, &reads), |work| match work {
        Work::Check(check) => check.run(),
        Work::Write(job) => {
            advance(output.write_job(&job).map_err(|error| job.targets[0].placed.blame(error))?);
            Ok(())
        }
    })?;
    // An operation need not read all of its inputs, which only shows now.
    workers.run(reads.final_checks(), Check::run)?;
    reads.confirm()?;

    for (file, blank) in files.iter().enumerate() {
        for (offset, bytes) in &blank.layout.literals {
            output.write(file, bytes, *offset)?;
        }
    }
    for target in targets(files) {
        let own = output.crcs[target.number].load(Ordering::Relaxed);
        let mut crc = crc32fast::Hasher::new_with_initial(target.placed.crc_before);
        crc.combine(&crc32fast::Hasher::new_with_initial_len(own, target.placed.tensor.byte_len()));
        let crc = crc.finalize();
        for &offset in &target.placed.crc_offsets {
            output.write(target.file, &crc.to_le_bytes(), offset)?;
        }
    }
    Ok(())
}

fn targets<'a>(files: &'a [Blank<'a>]) -> impl Iterator<Item = Target<'a>> {
    let placed = files
        .iter()
        .enumerate()
        .flat_map(|(file, blank)| blank.layout.tensors.iter().map(move |placed| (file, placed)));
    placed.enumerate().map(|(number, (file, placed))| Target { file, number, placed })
}

/// A copy that the kernel can make.
pub(super) struct KernelCopy<'a> {
    from: &'a File,
    range: Range<u64>,
    offset: u64,
}

/// The copy that puts `region` in its place, if it is unchanged and lies alike within its pages on
/// both sides. Otherwise the kernel can neither share blocks nor move whole pages, and it takes
/// twice as long as reading on one thread while another writes.
pub(super) fn kernel_copy<'a>(
    tensor: &'a Tensor,
    region: &Region,
    placed: &Placed,
) -> Option<KernelCopy<'a>> {
    let (source, range) = tensor.verbatim(region)?;
    let place = runs(region, &tensor.units()).next()?;
    let offset = placed.offset + (place.start * tensor.dtype().block_bytes()) as u64;
    let is_one_run = place.len() == volume(region);
    let lies_alike = range.start % PAGE_BYTES == offset % PAGE_BYTES;
    if !is_one_run || !lies_alike || !placed.crc_offsets.is_empty() {
        return None;
    }
    Some(KernelCopy { from: source.as_file()?, range, offset })
}

struct Output<'a> {
    files: &'a [Blank<'a>],
    /// The files that were opened last, with their numbers.
    open: Mutex<VecDeque<(usize, Arc<File>)>>,
    /// For each target, the CRC-32 of the tiles that are done.
    crcs: Vec<AtomicU32>,
}

impl Output<'_> {
    /// Returns the number of bytes written.
    fn write_job(&self, job: &Job<'_>) -> Result<u64> {
        let Job { tensor, tile, targets, .. } = job;
        let unit = tensor.dtype().block_bytes();
        let len = volume(tile) * unit;
        if let [target] = &targets[..]
            && let Some(copy) = kernel_copy(tensor, tile, target.placed)
            && os::copy_range(copy.from, copy.range, &*self.file(target.file)?, copy.offset)
        {
            return Ok(len as u64);
        }

        let mut buffer = scratch::take(len);
        tensor.read_units(tile, &mut buffer)?;
        let mut rest = &buffer[..];
        for run in runs(tile, &tensor.units()) {
            let bytes;
            (bytes, rest) = rest.split_at(run.len() * unit);
            for target in targets {
                self.write(target.file, bytes, target.placed.offset + (run.start * unit) as u64)?;
                if !target.placed.crc_offsets.is_empty() {
                    let share = crc_share(bytes, tensor.byte_len() - (run.end * unit) as u64);
                    self.crcs[target.number].fetch_xor(share, Ordering::Relaxed);
                }
            }
        }
        Ok((len * targets.len()) as u64)
    }

    fn write(&self, number: usize, bytes: &[u8], mut offset: u64) -> Result<()> {
        let file = self.file(number)?;
        let is_long = bytes.len() > VERBATIM_TILE_BYTES;
        for piece in bytes.chunks(if is_long { LONG_WRITE_STEP } else { VERBATIM_TILE_BYTES }) {
            os::write_all_at(&file, piece, offset).map_err(at(self.files[number].path))?;
            offset += piece.len() as u64;
        }
        Ok(())
    }

    fn file(&self, number: usize) -> Result<Arc<File>> {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, file)) = open.iter().find(|(known, _)| *known == number) {
            return Ok(file.clone());
        }
        let blank = &self.files[number];
        let file = Arc::new(os::open_to_write(blank.temporary).map_err(at(blank.path))?);
        open.push_front((number, file.clone()));
        open.truncate(OPEN_FILES);
        Ok(file)
    }
}

/// A CRC is linear, so that of the whole is the XOR of each part's, shifted past the bytes that
/// follow it. That lets tiles finish in any order.
fn crc_share(bytes: &[u8], following: u64) -> u32 {
    let mut share = crc32fast::Hasher::new();
    share.update(bytes);
    share.combine(&crc32fast::Hasher::new_with_initial_len(0, following));
    share.finalize()
}
