//! Boxes of indexes, and how a tensor is cut into them for streaming.

use std::ops::Range;

use super::{Node, Tensor};

/// A box in a tensor: a range of indexes for each axis.
pub type Region = Vec<Range<usize>>;

/// Under a transpose, a tile spans at least this much of the axis that is contiguous in the source.
const MIN_RUN: usize = 512;

impl Tensor {
    /// Cuts the tensor into regions of about `elements` each that are cheap to read: consecutive runs, or
    /// near-square tiles when it is transposed. Together they cover it once.
    pub fn regions(&self, elements: usize) -> impl Iterator<Item = Region> + Send + use<> {
        let block = self.dtype().block_len();
        self.tiles(elements / block).map(move |mut region| {
            if let Some(last) = region.last_mut() {
                *last = last.start * block..last.end * block;
            }
            region
        })
    }

    /// [`regions`](Self::regions) in units.
    pub(crate) fn tiles(&self, budget: usize) -> impl Iterator<Item = Region> + Send + use<> {
        let units = self.units();
        let mut tile = vec![1; units.len()];
        if let Some(axis) = self.transposed_axis() {
            // Whole rows make one long write, which is worth reads of half the length.
            let (run, whole_rows) = (
                MIN_RUN.min(budget.isqrt()),
                budget / units[axis + 1..].iter().product::<usize>().max(1),
            );
            tile[axis] = even_step(
                units[axis],
                if whole_rows >= run / 2 { run.min(whole_rows) } else { run },
            );
        }
        for axis in (0..units.len()).rev() {
            tile[axis] = tile[axis].max(even_step(
                units[axis],
                budget / (tile.iter().product::<usize>() / tile[axis]),
            ));
            if tile[axis] < units[axis] {
                break;
            }
        }
        let counts: Vec<usize> =
            units.iter().zip(&tile).map(|(extent, step)| extent.div_ceil(*step)).collect();
        (0..counts.iter().product()).map(move |flat| {
            let index = unravel(flat, &counts);
            (0..units.len())
                .map(|a| index[a] * tile[a]..units[a].min((index[a] + 1) * tile[a]))
                .collect()
        })
    }

    /// The axis along which the source is contiguous, if that is not the innermost one.
    pub(crate) fn transposed_axis(&self) -> Option<usize> {
        self.contiguous_axis()
            .filter(|&axis| self.shape()[axis + 1..].iter().any(|&extent| extent > 1))
    }

    fn contiguous_axis(&self) -> Option<usize> {
        match &self.0.node {
            Node::Stored(stored) => stored.contiguous_axis(&self.units()),
            Node::Permute { input, axes } => {
                input.contiguous_axis().and_then(|axis| axes.iter().position(|&from| from == axis))
            }
            Node::Reshape { input } => {
                super::reshape::moved_axis(input, self, input.contiguous_axis()?)
            }
            _ => self.inputs().iter().filter_map(Self::contiguous_axis).min(),
        }
    }
}

/// A step of at most `most` that cuts `extent` into nearly equal parts.
fn even_step(extent: usize, most: usize) -> usize {
    extent.div_ceil(extent.div_ceil(most.max(1)).max(1)).max(1)
}

pub(super) fn whole(extents: &[usize]) -> Region {
    extents.iter().map(|&extent| 0..extent).collect()
}

pub(super) fn extents(region: &[Range<usize>]) -> Vec<usize> {
    region.iter().map(Range::len).collect()
}

pub(super) fn volume(region: &[Range<usize>]) -> usize {
    region.iter().map(Range::len).product()
}

pub(super) fn row_major(extents: &[usize], innermost: usize) -> Vec<usize> {
    let mut strides = vec![innermost; extents.len()];
    for axis in (1..extents.len()).rev() {
        strides[axis - 1] = strides[axis] * extents[axis];
    }
    strides
}

pub(super) fn unravel(mut flat: usize, extents: &[usize]) -> Vec<usize> {
    let mut index = vec![0; extents.len()];
    for (position, &extent) in index.iter_mut().zip(extents).rev() {
        (flat, *position) = (flat / extent, flat % extent);
    }
    index
}

/// The row-major positions that `region` covers in an array of `extents`, as the longest possible runs.
pub(crate) fn runs(
    region: &[Range<usize>],
    extents: &[usize],
) -> impl Iterator<Item = Range<usize>> + use<> {
    let strides = row_major(extents, 1);
    let outer = (0..region.len()).rfind(|&axis| region[axis].len() != extents[axis]).unwrap_or(0);
    let (counts, len) = (self::extents(&region[..outer]), volume(&region[outer..]));
    let first: usize =
        region.iter().zip(&strides).map(|(range, stride)| range.start * stride).sum();
    (0..counts.iter().product()).map(move |mut rest: usize| {
        let mut start = first;
        for (count, stride) in counts.iter().zip(&strides).rev() {
            start += rest % count * stride;
            rest /= count;
        }
        start..start + len
    })
}
