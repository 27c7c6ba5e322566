//! `(code - zero) * scale` or `code * scale + bias`, with those numbers for each block of the codes.
//!
//! A whole tensor, a row, a group of columns and a square are all blocks, so this one operation
//! serves every scheme.

use std::ops::Range;

use fearless_simd::{Level, dispatch};
use tensorferry_quant::scaled::Offset;
use tensorferry_store::{Buffer, DType, Error, Operation, Result, Tensor, Tile};

/// A grid of scales, with as many axes as the codes that it is for.
pub(crate) struct Scales {
    scales: Tensor,
    block: Vec<usize>,
    /// The zero points or the biases.
    offsets: Option<(Offset, Tensor)>,
    groups: Option<Tensor>,
}

impl Scales {
    /// A scale for each block of this shape. The last block along an axis may be short.
    pub(crate) fn new(scales: Tensor, block: &[usize]) -> Self {
        Self { scales, block: block.to_vec(), offsets: None, groups: None }
    }

    /// Scales that are broadcast: along each axis there is one, or one for each index of `shape`.
    /// Axes that they lack are the last.
    pub(crate) fn broadcast(scales: &Tensor, shape: &[usize]) -> Result<Self> {
        let mut grid = scales.shape().to_vec();
        while grid.last() == Some(&1) {
            grid.pop();
        }
        grid.resize(shape.len().max(grid.len()), 1);
        let mut block = Vec::new();
        for (&count, &extent) in grid.iter().zip(shape) {
            block.push(if count == 1 { extent.max(1) } else { 1 });
        }
        Ok(Self::new(scales.reshape(&grid)?, &block))
    }

    /// Adds a zero point for each scale.
    pub(crate) fn with_zeros(self, zeros: Option<Tensor>) -> Self {
        Self { offsets: zeros.map(|zeros| (Offset::ZeroPoint, zeros)), ..self }
    }

    /// Adds a bias for each scale.
    pub(crate) fn with_biases(self, biases: Tensor) -> Self {
        Self { offsets: Some((Offset::Bias, biases)), ..self }
    }

    /// Adds a list of each column's group, for columns that are not grouped with their neighbours.
    pub(crate) fn with_groups(self, groups: Option<Tensor>) -> Self {
        Self { groups, ..self }
    }

    /// The shape of the codes that share a scale.
    pub(crate) fn block(&self) -> &[usize] {
        &self.block
    }

    /// Whether the grid has one scale for each block of `shape`.
    pub(crate) fn fit(&self, shape: &[usize]) -> bool {
        let grid = self.scales.shape();
        if shape.is_empty() || grid.len() != shape.len() || self.block.len() != shape.len() {
            return false;
        }
        let by_position = shape.len() - usize::from(self.groups.is_some());
        !self.block.contains(&0)
            && (0..by_position).all(|axis| shape[axis].div_ceil(self.block[axis]) == grid[axis])
    }

    /// The values of `codes`.
    pub(crate) fn apply(self, codes: &Tensor) -> Result<Tensor> {
        let (shape, grid) = (codes.shape(), self.scales.shape());
        if !self.fit(shape) {
            return Err(Error::malformed(format!(
                "scales of shape {grid:?} do not fit a weight of {shape:?} in blocks of {:?}",
                self.block
            )));
        }
        let mut inputs = vec![codes.cast(DType::F32)?, self.scales.cast(DType::F32)?];
        let mut offset = Offset::None;
        if let Some((kind, offsets)) = &self.offsets {
            if offsets.shape() != grid {
                let what = if *kind == Offset::Bias { "biases" } else { "zero points" };
                return Err(Error::malformed(format!(
                    "{what} of shape {:?} do not fit scales of {grid:?}",
                    offsets.shape()
                )));
            }
            offset = *kind;
            inputs.push(offsets.cast(DType::F32)?);
        }
        if let Some(groups) = &self.groups {
            if groups.shape() != &shape[shape.len() - 1..] || !groups.dtype().is_integer() {
                return Err(Error::malformed(format!(
                    "a g_idx of {} {:?} does not fit a weight of {shape:?}",
                    groups.dtype(),
                    groups.shape()
                )));
            }
            inputs.push(groups.clone());
        }
        let operation = Scale { block: self.block, offset, has_groups: self.groups.is_some() };
        Tensor::computed(DType::F32, shape, inputs, operation)
    }
}

/// Its inputs are the codes, the scales, and those of the offsets and the groups that it has.
struct Scale {
    block: Vec<usize>,
    offset: Offset,
    has_groups: bool,
}

impl Operation for Scale {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let (region, last) = (tile.region, tile.region.len() - 1);
        let mut cells = Vec::new();
        for (range, &block) in region.iter().zip(&self.block) {
            cells.push(range.start / block..range.end.div_ceil(block));
        }
        let columns = if self.has_groups {
            cells[last] = 0..inputs[1].shape()[last];
            Columns::listed(&inputs[inputs.len() - 1], &region[last], cells[last].end)?
        } else {
            Columns::InBlocks { start: region[last].start, block: self.block[last] }
        };
        let scales = inputs[1].read_region::<f32>(&cells)?;
        let offsets = match self.offset {
            Offset::None => None,
            _ => Some(inputs[2].read_region(&cells)?),
        };

        let (width, grid_width) = (region[last].len(), cells[last].len());
        let (mut row_scales, mut row_offsets) = (Buffer::new(width), Buffer::new(width));
        tile.fill_as(|values: &mut [f32]| {
            super::read_into(&inputs[0], region, values)?;
            let mut spread_row = None;
            for (index, row) in values.chunks_exact_mut(width).enumerate() {
                let grid_row = self.grid_row(index, &region[..last], &cells[..last]);
                if spread_row != Some(grid_row) {
                    let at = grid_row * grid_width..(grid_row + 1) * grid_width;
                    columns.spread(&scales[at.clone()], &mut row_scales);
                    if let Some(offsets) = &offsets {
                        columns.spread(&offsets[at], &mut row_offsets);
                    }
                    spread_row = Some(grid_row);
                }
                if self.offset == Offset::ZeroPoint {
                    combine(row, &row_offsets, |code, zero| code - zero);
                }
                combine(row, &row_scales, |code, scale| code * scale);
                if self.offset == Offset::Bias {
                    combine(row, &row_offsets, |scaled, bias| scaled + bias);
                }
            }
            Ok(())
        })
    }
}

impl Scale {
    /// Which row of the grid's `cells` is for the row `index` of `region`. Both lack the last axis.
    fn grid_row(&self, mut index: usize, region: &[Range<usize>], cells: &[Range<usize>]) -> usize {
        let (mut row, mut stride) = (0, 1);
        for axis in (0..region.len()).rev() {
            let at = region[axis].start + index % region[axis].len();
            index /= region[axis].len();
            row += (at / self.block[axis] - cells[axis].start) * stride;
            stride *= cells[axis].len();
        }
        row
    }
}

/// Which cell of a row of the grid each column of a tile takes.
enum Columns {
    InBlocks { start: usize, block: usize },
    Listed(Vec<usize>),
}

impl Columns {
    fn listed(groups: &Tensor, columns: &Range<usize>, count: usize) -> Result<Self> {
        let groups = groups.cast(DType::F64)?.read_region::<f64>(std::slice::from_ref(columns))?;
        if let Some(group) = groups.iter().find(|&&group| group < 0.0 || group >= count as f64) {
            return Err(Error::malformed(format!(
                "its g_idx names the group {group}, but there are scales for {count} groups"
            )));
        }
        Ok(Self::Listed(groups.iter().map(|&group| group as usize).collect()))
    }

    /// Gives each column the value of its cell.
    fn spread(&self, cells: &[f32], columns: &mut [f32]) {
        match self {
            Self::InBlocks { start, block } => {
                let first_len = columns.len().min(block - start % block);
                let (first, rest) = columns.split_at_mut(first_len);
                first.fill(cells[0]);
                for (run, &cell) in rest.chunks_mut(*block).zip(&cells[1..]) {
                    run.fill(cell);
                }
            }
            Self::Listed(groups) => {
                for (column, &group) in columns.iter_mut().zip(groups) {
                    *column = cells[group];
                }
            }
        }
    }
}

fn combine(values: &mut [f32], others: &[f32], operation: impl Fn(f32, f32) -> f32) {
    dispatch!(Level::new(), _simd => {
        for (value, &other) in values.iter_mut().zip(others) {
            *value = operation(*value, other);
        }
    });
}
