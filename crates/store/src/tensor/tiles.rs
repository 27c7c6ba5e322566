//! How a tensor is cut up for streaming.
//!
//! Usually a tile is a run of whole rows, which is one read and one write. Under a transpose that
//! would take a few bytes from every row of the source, so the tile is made nearer to a square,
//! and both its reads and its writes stay long.

use std::ops::Range;

use super::computed::Computed;
use super::regions::{Region, unravel};
use super::{Node, Tensor, reshape};

/// Under a transpose, a tile spans at least this much of the axis that is contiguous in the source.
const MIN_RUN: usize = 512;

impl Tensor {
    /// Cuts the tensor into regions of about `elements` each that are cheap to read: consecutive
    /// runs, or near-square tiles when it is transposed. Together they cover it once.
    pub fn regions(&self, elements: usize) -> impl Iterator<Item = Region> + Send + use<> {
        let tensor = self.clone();
        self.tiles(elements / self.dtype().block_len()).map(move |tile| tensor.in_elements(&tile))
    }

    /// [`regions`](Self::regions), counted in units.
    pub(crate) fn tiles(&self, budget: usize) -> impl Iterator<Item = Region> + Send + use<> {
        self.tiles_within(super::regions::whole(&self.units()), budget)
    }

    /// The tiles of one part of the tensor.
    pub(crate) fn tiles_within(
        &self,
        part: Region,
        budget: usize,
    ) -> impl Iterator<Item = Region> + Send + use<> {
        let extents = super::regions::extents(&part);
        let steps = self.tile_shape(&extents, budget);
        let counts: Vec<usize> =
            extents.iter().zip(&steps).map(|(extent, step)| extent.div_ceil(*step)).collect();
        (0..counts.iter().product()).map(move |number| {
            let mut tile = part.clone();
            for (axis, index) in unravel(number, &counts).into_iter().enumerate() {
                let start = part[axis].start + index * steps[axis];
                tile[axis] = start..part[axis].end.min(start + steps[axis]);
            }
            tile
        })
    }

    fn tile_shape(&self, extents: &[usize], budget: usize) -> Vec<usize> {
        let mut tile = vec![1; extents.len()];
        if let Some(axis) = self.transposed_axis() {
            let run = MIN_RUN.min(budget.isqrt());
            let whole_rows = budget / extents[axis + 1..].iter().product::<usize>().max(1);
            // Whole rows make one long write, which is worth reads of half the length.
            let most = if whole_rows >= run / 2 { run.min(whole_rows) } else { run };
            tile[axis] = even_step(extents[axis], most);
        }
        // The rest of the budget goes to the innermost axes, as long as they can be had whole.
        for axis in (0..extents.len()).rev() {
            let other_axes = tile.iter().product::<usize>() / tile[axis];
            tile[axis] = tile[axis].max(even_step(extents[axis], budget / other_axes));
            if tile[axis] < extents[axis] {
                break;
            }
        }
        for (axis, step) in tile.iter_mut().enumerate() {
            *step = step.next_multiple_of(self.grain(axis).div_ceil(self.unit_len(axis)));
        }
        tile
    }

    /// The axis along which the source is contiguous, if that is not the innermost one.
    pub(crate) fn transposed_axis(&self) -> Option<usize> {
        let axis = self.contiguous_axis()?;
        self.shape()[axis + 1..].iter().any(|&extent| extent > 1).then_some(axis)
    }

    pub(super) fn contiguous_axis(&self) -> Option<usize> {
        match &self.0.node {
            Node::Stored(stored) => stored.contiguous_axis(&self.units()),
            Node::Permute { input, axes } => {
                let axis = input.contiguous_axis()?;
                axes.iter().position(|&from| from == axis)
            }
            Node::Reshape { input } => reshape::moved_axis(input, self, input.contiguous_axis()?),
            Node::Concat { index, .. } => index.contiguous_axis,
            _ => self.main_input()?.contiguous_axis(),
        }
    }

    /// A tensor of the same bytes in which a transpose that was flattened shows again, so that it
    /// can be tiled as one. `None` if there is no such transpose.
    pub(crate) fn unflattened(&self) -> Option<Self> {
        match &self.0.node {
            Node::Reshape { input } if input.transposed_axis().is_some() => Some(input.clone()),
            Node::Computed(computed) if computed.operation.is_elementwise() => {
                let input = computed.inputs.first()?.unflattened()?;
                let operation = computed.operation.clone();
                let node = Node::Computed(Computed { inputs: [input.clone()].into(), operation });
                // This fails if the old rows are not whole blocks of the new dtype.
                Self::new(self.dtype(), input.shape(), node).ok()
            }
            _ => None,
        }
    }

    /// The tensors that this one is stacked from along its first axis, each with its rows here.
    pub(crate) fn stacked_parts(&self) -> Option<Vec<(Range<usize>, &Self)>> {
        let [rows, _, ..] = self.shape() else { return None };
        match &self.0.node {
            Node::Concat { parts, axis: 0, .. } => {
                let mut end = 0;
                let mut placed = Vec::new();
                for part in parts {
                    placed.push((end..end + part.shape()[0], part));
                    end += part.shape()[0];
                }
                Some(placed)
            }
            Node::Permute { axes, .. } if axes[0] != 0 => None,
            _ => {
                let input = self.inputs().first()?;
                if input.shape().first() == Some(rows) { input.stacked_parts() } else { None }
            }
        }
    }
}

/// A step of at most `most` that cuts `extent` into nearly equal parts.
fn even_step(extent: usize, most: usize) -> usize {
    let parts = extent.div_ceil(most.max(1)).max(1);
    extent.div_ceil(parts).max(1)
}
