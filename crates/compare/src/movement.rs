//! The ways in which converters move a tensor's elements about, and cut tensors up.

use std::ops::Range;

use super::reorder::Reorder;
use tensorferry_store::{Result, Tensor};

/// A way of moving a tensor's elements.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Movement {
    None,
    Reshape(Vec<usize>),
    Permute(Vec<usize>),
    /// In each head, the rows' two halves are interleaved, or with `undo` the reverse.
    Rope {
        heads: usize,
        undo: bool,
    },
    /// Each head's q, k and v rows become all of q, then k, then v, as from GPT-NeoX; or with
    /// `undo` the reverse.
    GatherQkv {
        heads: usize,
        undo: bool,
    },
    Reorder(Reorder),
}

impl Movement {
    /// Those that turn the shape `from` into `to`, simplest first. There are too many reorders to
    /// list, so [`Reorder::find`] reads one from the values.
    pub(super) fn candidates(from: &[usize], to: &[usize]) -> Vec<Self> {
        let mut found = vec![if from == to { Self::None } else { Self::Reshape(to.to_vec()) }];
        found.extend(permutations(from, to).into_iter().map(Self::Permute));
        if from != to || from.is_empty() {
            return found;
        }
        let rows = from[0];
        for heads in 1..=(rows / 4).min(1024) {
            if rows.is_multiple_of(2 * heads) {
                found.extend([false, true].map(|undo| Self::Rope { heads, undo }));
            }
        }
        for heads in 2..=(rows / 12).min(256) {
            if rows.is_multiple_of(3 * heads) {
                found.extend([false, true].map(|undo| Self::GatherQkv { heads, undo }));
            }
        }
        found
    }

    pub(super) fn is_transpose(&self) -> bool {
        matches!(self, Self::Permute(order) if order.len() == 2)
    }

    /// What a bias undergoes when its weight undergoes this.
    pub(super) fn for_bias(&self) -> Self {
        match self {
            Self::Rope { .. } | Self::GatherQkv { .. } => self.clone(),
            Self::Reorder(reorder) => Self::Reorder(Reorder { axis: 0, ..reorder.clone() }),
            Self::None | Self::Reshape(_) | Self::Permute(_) => Self::None,
        }
    }

    pub(super) fn apply(&self, tensor: &Tensor) -> Result<Tensor> {
        let shape = tensor.shape();
        let rows = shape.first().copied().unwrap_or(1);
        let row_len = shape.iter().skip(1).product();
        match self {
            Self::None => Ok(tensor.clone()),
            Self::Reshape(shape) => tensor.reshape(shape),
            Self::Permute(order) => tensor.permute(order),
            &Self::Rope { heads, undo } => {
                let half = rows / heads / 2;
                let [outer, inner] = if undo { [half, 2] } else { [2, half] };
                let split = tensor.reshape(&[heads, outer, inner, row_len])?;
                split.permute(&[0, 2, 1, 3])?.reshape(shape)
            }
            &Self::GatherQkv { heads, undo } => {
                let [outer, inner] = if undo { [3, heads] } else { [heads, 3] };
                let split = tensor.reshape(&[outer, inner, rows * row_len / heads / 3])?;
                split.permute(&[1, 0, 2])?.reshape(shape)
            }
            Self::Reorder(reorder) => reorder.apply(tensor),
        }
    }
}

/// The orders of up to four axes that turn `from` into `to`, other than the one they have.
fn permutations(from: &[usize], to: &[usize]) -> Vec<Vec<usize>> {
    if from.len() != to.len() || from.len() > 4 {
        return Vec::new();
    }
    let mut orders = vec![Vec::new()];
    for &extent in to {
        let mut longer = Vec::new();
        for order in &orders {
            for (axis, &offered) in from.iter().enumerate() {
                if offered == extent && !order.contains(&axis) {
                    longer.push([&order[..], &[axis]].concat());
                }
            }
        }
        orders = longer;
    }
    orders.retain(|order| !order.is_sorted());
    orders
}

/// A part of a tensor.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Piece {
    pub(super) axis: usize,
    pub(super) range: Range<usize>,
    /// The piece is one index of the first axis, without that axis.
    pub(super) unstacked: bool,
}

impl Piece {
    /// One of the tensors in a stack.
    pub(super) fn of_stack(index: usize) -> Self {
        Self { axis: 0, range: index..index.saturating_add(1), unstacked: true }
    }

    /// The places where a tensor shaped `part`, or its transpose, may lie in one shaped `whole`.
    pub(super) fn candidates(whole: &[usize], part: &[usize]) -> Vec<Self> {
        let mut found = Self::places(whole, part);
        if let [rows, columns] = *part
            && rows != columns
        {
            found.extend(Self::places(whole, &[columns, rows]));
        }
        found
    }

    /// In a stack, or at multiples of its length from either end, which covers equal parts and
    /// grouped-query attention's.
    fn places(whole: &[usize], part: &[usize]) -> Vec<Self> {
        const MOST: usize = 512;
        if whole.get(1..) == Some(part) {
            return (0..whole[0].min(MOST)).map(Self::of_stack).collect();
        }
        if whole.len() != part.len() {
            return Vec::new();
        }
        let mut differing = (0..whole.len()).filter(|&axis| whole[axis] != part[axis]);
        let (Some(axis), None) = (differing.next(), differing.next()) else { return Vec::new() };
        let (total, len) = (whole[axis], part[axis]);
        let fitting = total.checked_div(len).unwrap_or(0).min(MOST);
        let mut starts: Vec<usize> = (0..fitting).map(|nth| nth * len).collect();
        if !total.is_multiple_of(len) {
            starts.extend((1..=fitting).map(|nth| total - nth * len));
        }
        let piece = |start| Self { axis, range: start..start + len, unstacked: false };
        starts.into_iter().map(piece).collect()
    }

    pub(super) fn cut_from(&self, tensor: &Tensor) -> Result<Tensor> {
        let piece = tensor.slice(self.axis, self.range.clone())?;
        if self.unstacked { piece.reshape(&tensor.shape()[1..]) } else { Ok(piece) }
    }
}
