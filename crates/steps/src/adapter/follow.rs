//! Taking an adapter through its base's conversion without multiplying it out.
//!
//! Say that a recipe fuses `q` and `v`, of two rows each, and on the way swaps the rows of `q` and
//! halves them. The adapter adds `Lq Rq` to one and `Lv Rv` to the other, each of rank 1:
//!
//! ```text
//! fused        gains           =  left          @  right
//! q[1] / 2     Lq[1] / 2 * Rq     Lq[1] / 2  0
//! q[0] / 2     Lq[0] / 2 * Rq     Lq[0] / 2  0     Rq
//! v[0]         Lv[0] * Rv         0      Lv[0]     Rv
//! v[1]         Lv[1] * Rv         0      Lv[1]
//! ```
//!
//! What the recipe does to the rows of a matrix is done to the rows of its `L`, and likewise for
//! columns and `R`. The part of the output that comes from one changed matrix is a *block*; here
//! there are two. Blocks that share an output get their factors side by side, with zeros where they
//! do not reach, and so their ranks add.
//!
//! No recipe is asked what it does. [`probe`] converts a `q` that holds its own row numbers, and
//! one that holds ones. The first output row then reads 0.5 in both, so it was row 1, times 0.5.
//! That finds the blocks of anything that permutes, scales, transposes, splits, fuses and stacks.

use std::collections::HashSet;
use std::ops::Range;

use tensorferry_store::{DType, Error, Model, Result, Tensor};

use super::probe::{self, Cell, Probed, lost};
use super::{Change, Factors};
use crate::arithmetic::{Pick, Picks, pick_rows, transposed};

/// What `changes` to the tensors of `base` add to those that `convert` makes from them.
///
/// `convert` must keep `f32`, and may leave out tensors that no changed one goes into.
/// `scale_of_rank` gives the scale that the factors' reader will apply.
pub fn follow(
    base: &Model,
    changes: &[Change],
    convert: impl FnMut(Model) -> Result<Model>,
    scale_of_rank: impl Fn(usize) -> f64,
) -> Result<Vec<Factors>> {
    let mut follower = Follower { changes, found: vec![0; changes.len()], lists: HashSet::new() };
    let mut all = Vec::new();
    for (name, probed) in probe::probe(base, changes, convert)? {
        let factors = follower.factors(&name, &probed, &scale_of_rank);
        all.extend(factors.map_err(|error| error.in_tensor(&name))?);
    }
    for (change, &found) in changes.iter().zip(&follower.found) {
        if found < change.left.shape()[0].saturating_mul(change.right.shape()[1]) {
            let error = Error::unsupported("the recipe does not keep all of it as a matrix");
            return Err(error.in_tensor(&change.tensor));
        }
    }
    Ok(all)
}

struct Follower<'a> {
    changes: &'a [Change],
    /// For each change, the converted values that have been traced to it.
    found: Vec<usize>,
    /// Every layer moves its rows alike, and so shares one list.
    lists: HashSet<Picks>,
}

/// The part of a converted matrix that one change reaches.
struct Block {
    change: usize,
    /// Whether its rows were the change's columns.
    is_transposed: bool,
    rows: Picks,
    columns: Picks,
}

/// One matrix of a converted tensor.
struct Matrix<'a> {
    probed: &'a Probed,
    /// Its place in a stack, if it is in one.
    index: Option<usize>,
    shape: [usize; 2],
}

impl Follower<'_> {
    fn factors(
        &mut self,
        name: &str,
        probed: &Probed,
        scale_of_rank: impl Fn(usize) -> f64,
    ) -> Result<Option<Factors>> {
        if probed.shape().contains(&0) {
            return Ok(None);
        }
        let (indexes, shape): (Vec<_>, _) = match *probed.shape() {
            [rows, columns] => (vec![None], [rows, columns]),
            [count, rows, columns] => ((0..count).map(Some).collect(), [rows, columns]),
            _ => return Ok(None),
        };
        let mut stack = Vec::new();
        for index in indexes {
            stack.push(self.blocks(&Matrix { probed, index, shape })?);
        }
        let Some(rank @ 1..) = stack.iter().map(|blocks| self.rank(blocks)).max() else {
            return Ok(None);
        };

        let (mut lefts, mut rights, mut sources) = (Vec::new(), Vec::new(), Vec::new());
        for blocks in &stack {
            let [left, right] = self.side_by_side(blocks, shape, rank, scale_of_rank(rank))?;
            lefts.push(left);
            rights.push(right);
            sources.extend(blocks.iter().flat_map(|block| &self.changes[block.change].sources));
        }
        let stacked = |matrices: &[Tensor]| {
            let outer = &probed.shape()[..probed.shape().len() - 2];
            Tensor::concat(matrices, 0)?.reshape(&[outer, matrices[0].shape()].concat())
        };
        let mut seen = HashSet::new();
        let sources = sources.into_iter().filter(|source| seen.insert(*source)).cloned().collect();
        let (left, right) = (stacked(&lefts)?, stacked(&rights)?);
        Ok(Some(Factors { tensor: name.to_owned(), left, right, magnitudes: None, sources }))
    }

    fn rank(&self, blocks: &[Block]) -> usize {
        blocks.iter().map(|block| self.changes[block.change].left.shape()[1]).sum()
    }

    /// One matrix's two factors, padded to `rank`, for a reader that multiplies them by `scale`.
    fn side_by_side(
        &self,
        blocks: &[Block],
        shape: [usize; 2],
        rank: usize,
        scale: f64,
    ) -> Result<[Tensor; 2]> {
        let (mut lefts, mut rights) = (Vec::new(), Vec::new());
        for block in blocks {
            let change = &self.changes[block.change];
            let mut factors = [change.left.clone(), transposed(&change.right)?];
            if block.is_transposed {
                factors.reverse();
            }
            let left = pick_rows(&factors[0], &block.rows)?;
            // Where the reader's scale is the adapter's, the values keep their bits.
            let rest = change.scale / scale;
            lefts.push(if rest as f32 == 1.0 { left } else { left.affine(rest, 0.0)? });
            rights.push(pick_rows(&factors[1], &block.columns)?);
        }
        let padding = rank - self.rank(blocks);
        if padding > 0 {
            lefts.push(Tensor::zeros(DType::F32, &[shape[0], padding])?);
            rights.push(Tensor::zeros(DType::F32, &[shape[1], padding])?);
        }
        Ok([Tensor::concat(&lefts, 1)?, transposed(&Tensor::concat(&rights, 1)?)?])
    }

    /// The blocks that touch the first row or column. One that does not is missed in `found`.
    fn blocks(&mut self, matrix: &Matrix<'_>) -> Result<Vec<Block>> {
        let (down, across) = (matrix.column(0)?, matrix.row(0)?);
        let down = down.into_iter().enumerate().map(|(row, cell)| ([row, 0], cell));
        let across = across.into_iter().enumerate().map(|(column, cell)| ([0, column], cell));
        let mut blocks: Vec<Block> = Vec::new();
        for (place, cell) in down.chain(across) {
            if let Some(cell) = cell
                && !blocks.iter().any(|block| block.change == cell.change)
            {
                blocks.push(self.block(matrix, place, cell)?);
            }
        }
        // Each block is known from one row and one column, so other rows must bear it out.
        for row in [matrix.shape[0] / 2, matrix.shape[0] - 1] {
            for (column, cell) in matrix.row(row)?.into_iter().enumerate() {
                if !are_alike(cell, blocks.iter().find_map(|block| block.cell(row, column))) {
                    return Err(lost());
                }
            }
        }
        Ok(blocks)
    }

    /// The block that has `corner` at `place`.
    fn block(&mut self, matrix: &Matrix<'_>, place: [usize; 2], corner: Cell) -> Result<Block> {
        let [mut down, mut across] = [matrix.column(place[1])?, matrix.row(place[0])?];
        for cell in down.iter_mut().chain(&mut across) {
            cell.take_if(|cell| cell.change != corner.change);
        }
        let is_transposed = down.iter().flatten().any(|cell| cell.column != corner.column)
            || across.iter().flatten().any(|cell| cell.row != corner.row);
        let turned = |cell: &Cell| {
            if is_transposed { [cell.column, cell.row] } else { [cell.row, cell.column] }
        };
        let mut list = |cells: &[Option<Cell>], axis: usize, divisor: f32| {
            if cells.iter().flatten().any(|it| turned(it)[1 - axis] != turned(&corner)[1 - axis]) {
                return Err(lost());
            }
            let pick = |cell: Cell| Pick::new(turned(&cell)[axis], cell.factor / divisor);
            let list: Picks = cells.iter().map(|cell| cell.map(pick)).collect();
            self.lists.insert(list.clone());
            Ok(self.lists.get(&list).cloned().unwrap_or(list))
        };
        let (rows, columns) = (list(&down, 0, 1.0)?, list(&across, 1, corner.factor)?);
        let values = rows.iter().flatten().count() * columns.iter().flatten().count();
        *self.found.get_mut(corner.change).ok_or_else(lost)? += values;
        Ok(Block { change: corner.change, is_transposed, rows, columns })
    }
}

impl Block {
    /// What it says that a place of its matrix holds.
    fn cell(&self, row: usize, column: usize) -> Option<Cell> {
        let (down, across) = (self.rows[row]?, self.columns[column]?);
        let (row, column) =
            if self.is_transposed { (across.row, down.row) } else { (down.row, across.row) };
        Some(Cell { change: self.change, row, column, factor: down.factor() * across.factor() })
    }
}

fn are_alike(found: Option<Cell>, expected: Option<Cell>) -> bool {
    let (Some(found), Some(expected)) = (found, expected) else { return found == expected };
    let is_close = (found.factor / expected.factor - 1.0).abs() < 4.0 * f32::EPSILON;
    is_close && found == Cell { factor: found.factor, ..expected }
}

impl Matrix<'_> {
    fn row(&self, row: usize) -> Result<Vec<Option<Cell>>> {
        self.cells([row..row + 1, 0..self.shape[1]])
    }

    fn column(&self, column: usize) -> Result<Vec<Option<Cell>>> {
        self.cells([0..self.shape[0], column..column + 1])
    }

    fn cells(&self, region: [Range<usize>; 2]) -> Result<Vec<Option<Cell>>> {
        let in_stack = self.index.map(|index| index..index + 1);
        self.probed.cells(&Vec::from_iter(in_stack.into_iter().chain(region)))
    }
}
