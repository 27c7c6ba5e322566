//! The order in which a set of files is filled in.
//!
//! Every offset in the output is known beforehand, so the order is free, and we take that of the
//! source. Each input file is then read from front to back: neighbouring tensors share a request,
//! a download can be hashed as it passes, and what one read brings serves every output that wants
//! it while it is still at hand.

use std::iter::Peekable;
use std::ops::Range;

use super::layout::Placed;
use crate::tensor::{Check, Reads, volume, whole};
use crate::{Region, Tensor};

/// Elements in a tile that is read in order, so that it stays in the second-level cache.
const TILE_ELEMENTS: usize = 1 << 18;
/// Bytes in a tile that is only passed through, and so needs no second buffer.
pub(super) const VERBATIM_TILE_BYTES: usize = 1 << 20;
/// Bytes in a tile under a transpose, where a smaller one would mean short reads or short writes.
const TRANSPOSED_TILE_BYTES: usize = 8 << 20;
/// Bytes in a tensor that is a single tile, however it is read.
const SMALL_TENSOR_BYTES: u64 = 16 << 10;
/// Bytes in one kernel copy, between two looks at the cancel flag.
const COPY_BYTES: usize = 16 << 20;
/// Pieces that start at one byte of a source are compared for equality in batches of this many.
const BATCH: usize = 64;

/// A tensor's place in one of the files.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    /// The number of the file in its set.
    pub(super) file: usize,
    /// The number of the tensor in the whole set.
    pub(super) number: usize,
    pub(super) placed: &'a Placed,
}

/// What a thread does next.
pub(super) enum Work<'a> {
    Write(Job<'a>),
    Check(Check<'a>),
}

/// A tile to compute once, and the places to write it.
pub(super) struct Job<'a> {
    position: (usize, u64),
    pub(super) tensor: Tensor,
    pub(super) tile: Region,
    pub(super) targets: Vec<Target<'a>>,
}

/// An output tensor, or the rows of one that come from a single tensor of a stack.
pub(super) struct Piece<'a> {
    position: (usize, u64),
    target: Target<'a>,
    rows: Option<Range<usize>>,
}

/// The pieces of all the targets, in the order of their sources.
pub(super) fn pieces<'a>(
    targets: impl Iterator<Item = Target<'a>>,
    reads: &Reads,
) -> Vec<Piece<'a>> {
    let mut pieces = Vec::new();
    for target in targets {
        let tensor = &target.placed.tensor;
        let Some(parts) = tensor.stacked_parts() else {
            pieces.push(Piece { position: reads.position(tensor), target, rows: None });
            continue;
        };
        for (rows, part) in parts {
            pieces.push(Piece { position: reads.position(part), target, rows: Some(rows) });
        }
    }
    pieces.sort_by_key(|piece| piece.position);
    pieces
}

/// The pieces' jobs and, each in its turn, the reads that only a checksum needs. Were those left
/// to the end, a download would have to fetch them again.
pub(super) fn work<'a>(
    pieces: &'a [Piece<'a>],
    reads: &'a Reads,
) -> impl Iterator<Item = Work<'a>> + Send {
    let (mut jobs, mut checks) = (jobs(pieces).peekable(), reads.checks_of_unread().peekable());
    std::iter::from_fn(move || {
        let is_due =
            |check: &Check<'_>| jobs.peek().is_none_or(|job| check.position <= job.position);
        match checks.next_if(is_due) {
            Some(check) => Some(Work::Check(check)),
            None => jobs.next().map(Work::Write),
        }
    })
}

/// Cuts the pieces into jobs, as they are asked for.
fn jobs<'a>(pieces: &'a [Piece<'a>]) -> impl Iterator<Item = Job<'a>> + Send {
    let same_start = pieces.chunk_by(|a, b| a.position == b.position);
    same_start.flat_map(|pieces| pieces.chunks(BATCH)).flat_map(Abreast::new)
}

/// Pieces that are made from the same bytes, whose tiles take turns so that they read them together.
struct Abreast<'a> {
    streams: Vec<Stream<'a>>,
}

/// The tiles of a piece, and of all those that are equal to it.
struct Stream<'a> {
    piece: &'a Piece<'a>,
    tensor: Tensor,
    targets: Vec<Target<'a>>,
    tiles: Peekable<Box<dyn Iterator<Item = Region> + Send>>,
    /// The units of its part of the tensor, and of the tiles that have been given out.
    units: usize,
    units_done: usize,
}

impl<'a> Abreast<'a> {
    fn new(pieces: &'a [Piece<'a>]) -> Self {
        let mut streams: Vec<Stream<'a>> = Vec::new();
        for piece in pieces {
            match streams.iter_mut().find(|stream| are_equal(stream.piece, piece)) {
                Some(stream) => stream.targets.push(piece.target),
                None => streams.push(Stream::new(piece)),
            }
        }
        Self { streams }
    }
}

impl<'a> Iterator for Abreast<'a> {
    type Item = Job<'a>;

    fn next(&mut self) -> Option<Job<'a>> {
        self.streams.retain_mut(|stream| stream.tiles.peek().is_some());
        // By share and not by size: a tile of scales is for as many rows as many tiles of codes.
        let ends = self.streams.iter_mut().map(|stream| (stream.share_after_next(), stream));
        let (_, stream) = ends.min_by(|(a, _), (b, _)| a.total_cmp(b))?;
        let tile = stream.tiles.next()?;
        stream.units_done += volume(&tile);
        let (tensor, targets) = (stream.tensor.clone(), stream.targets.clone());
        Some(Job { position: stream.piece.position, tensor, tile, targets })
    }
}

impl<'a> Stream<'a> {
    fn new(piece: &'a Piece<'a>) -> Self {
        let placed = piece.target.placed;
        let tensor = match piece.rows {
            None => placed.tensor.unflattened().unwrap_or_else(|| placed.tensor.clone()),
            Some(_) => placed.tensor.clone(),
        };
        let mut part = whole(&tensor.units());
        if let Some(rows) = &piece.rows {
            part[0] = rows.clone();
        }
        let units = volume(&part);
        // Cutting up a small tensor would cost more than writing it, and give one tile.
        let tiles: Box<dyn Iterator<Item = Region> + Send> =
            if (1..=SMALL_TENSOR_BYTES).contains(&tensor.byte_len()) {
                Box::new(std::iter::once(part))
            } else {
                let budget = tile_budget(&tensor, &part, placed);
                Box::new(tensor.tiles_within(part, budget))
            };
        let targets = vec![piece.target];
        Self { piece, tensor, targets, tiles: tiles.peekable(), units, units_done: 0 }
    }

    fn share_after_next(&mut self) -> f64 {
        let next = self.tiles.peek().map_or(0, |tile| volume(tile));
        (self.units_done + next) as f64 / self.units as f64
    }
}

fn are_equal(a: &Piece<'_>, b: &Piece<'_>) -> bool {
    let (first, second) = (&a.target.placed.tensor, &b.target.placed.tensor);
    // A plain copy has no work to share, and each place decides for itself how it is copied.
    a.rows == b.rows
        && first.dtype() == second.dtype()
        && first.verbatim(&whole(&first.units())).is_none()
        && first.identity() == second.identity()
}

/// The units in one tile of `part`.
fn tile_budget(tensor: &Tensor, part: &Region, placed: &Placed) -> usize {
    let dtype = tensor.dtype();
    if super::fill::kernel_copy(tensor, part, placed).is_some() {
        COPY_BYTES / dtype.block_bytes()
    } else if tensor.verbatim(part).is_some() {
        VERBATIM_TILE_BYTES / dtype.block_bytes()
    } else if tensor.transposed_axis().is_some() {
        // On the way, a narrow or quantised tile may be held as `f32`.
        TRANSPOSED_TILE_BYTES / dtype.block_bytes().max(4 * dtype.block_len())
    } else {
        TILE_ELEMENTS / dtype.block_len()
    }
}
