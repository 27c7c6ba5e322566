//! Operations that move elements without changing them.

use std::ops::Range;

use super::stored::Stored;
use super::{Node, PartIndex, Tensor, reshape, units};
use crate::{DType, Error, Result};

impl Tensor {
    /// The indexes `range` of one axis.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        if self
            .shape()
            .get(axis)
            .is_none_or(|&extent| range.start > range.end || range.end > extent)
        {
            return Err(Error::invalid(format!(
                "{range:?} of axis {axis} is outside the shape {:?}",
                self.shape()
            )));
        }
        let block = self.unit_len(axis);
        if !range.start.is_multiple_of(block) || !range.end.is_multiple_of(block) {
            return Err(self.breaks_blocks("slice"));
        }
        if range.len() == self.shape()[axis] {
            return Ok(self.clone());
        }
        let (mut shape, start) = (self.shape().to_vec(), range.start / block);
        shape[axis] = range.len();
        let node = match &self.0.node {
            Node::Stored(stored) => {
                let skipped =
                    if shape.contains(&0) { 0 } else { (start * stored.strides[axis]) as u64 };
                Node::Stored(Stored { offset: stored.offset + skipped, ..stored.clone() })
            }
            _ => Node::Slice { input: self.clone(), axis, start },
        };
        Self::new(self.dtype(), &shape, node)
    }

    /// A [`slice`](Self::slice) of every axis at once.
    pub fn region(&self, region: &[Range<usize>]) -> Result<Self> {
        if region.len() != self.shape().len() {
            return Err(Error::invalid(format!(
                "{region:?} is not a region of the shape {:?}",
                self.shape()
            )));
        }
        region
            .iter()
            .enumerate()
            .try_fold(self.clone(), |view, (axis, range)| view.slice(axis, range.clone()))
    }

    /// Reorders the axes: axis `i` of the result is axis `axes[i]` of this tensor.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        let rank = self.shape().len();
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            return Err(Error::invalid(format!(
                "{axes:?} is not an order of the axes of {:?}",
                self.shape()
            )));
        }
        if axes.is_sorted() {
            return Ok(self.clone());
        }
        if self.dtype().block_len() > 1 && axes[rank - 1] != rank - 1 {
            return Err(self.breaks_blocks("transpose"));
        }
        let pick = |items: &[usize]| axes.iter().map(|&axis| items[axis]).collect::<Box<[usize]>>();
        let node = match &self.0.node {
            Node::Stored(stored) => {
                Node::Stored(Stored { strides: pick(&stored.strides), ..stored.clone() })
            }
            _ => Node::Permute { input: self.clone(), axes: axes.into() },
        };
        Self::new(self.dtype(), &pick(self.shape()), node)
    }

    /// The same elements, in row-major order, under another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        if shape == self.shape() {
            return Ok(self.clone());
        }
        let elements =
            shape.iter().fold(1u64, |product, &extent| product.saturating_mul(extent as u64));
        if elements != self.element_count() {
            return Err(Error::invalid(format!(
                "the shape {:?} cannot become {shape:?}",
                self.shape()
            )));
        }
        if !shape.last().unwrap_or(&1).is_multiple_of(self.dtype().block_len()) {
            return Err(self.breaks_blocks("reshape"));
        }
        let folded = match &self.0.node {
            Node::Stored(stored) => {
                reshape::fold(stored, &self.units(), &units(self.dtype(), shape))
            }
            Node::Reshape { input } => return input.reshape(shape),
            _ => None,
        };
        Self::new(
            self.dtype(),
            shape,
            folded.map_or_else(|| Node::Reshape { input: self.clone() }, Node::Stored),
        )
    }

    /// Joins tensors of one dtype along `axis`. Their other extents must agree.
    pub fn concat(parts: &[Self], axis: usize) -> Result<Self> {
        let first = parts.first().ok_or_else(|| Error::invalid("there are no tensors to join"))?;
        let mut shape = first.shape().to_vec();
        if axis >= shape.len() {
            return Err(Error::invalid(format!("the shape {shape:?} has no axis {axis}")));
        }
        let mut ends = vec![shape[axis] / first.unit_len(axis)];
        for part in &parts[1..] {
            let agrees = part.shape().len() == shape.len()
                && (0..shape.len())
                    .all(|other| other == axis || part.shape()[other] == shape[other]);
            if !agrees || part.dtype() != first.dtype() {
                let show = |tensor: &Self| format!("{} {:?}", tensor.dtype(), tensor.shape());
                let (first, part) = (show(first), show(part));
                return Err(Error::invalid(format!(
                    "{first} and {part} cannot be joined along axis {axis}"
                )));
            }
            shape[axis] = shape[axis].saturating_add(part.shape()[axis]);
            ends.push(shape[axis] / first.unit_len(axis));
        }
        let contiguous_axis = parts.iter().filter_map(Self::contiguous_axis).min();
        let index = Box::new(PartIndex { ends: ends.into(), contiguous_axis });
        Self::new(first.dtype(), &shape, Node::Concat { parts: parts.into(), axis, index })
    }

    /// The same bytes as a plain dtype whose size divides this one's. A smaller one lengthens the
    /// last axis.
    pub fn bitcast(&self, dtype: DType) -> Result<Self> {
        let (old, new) = (self.dtype().block_bytes(), dtype.block_bytes());
        if dtype.block_len() > 1 || !old.is_multiple_of(new) {
            return Err(Error::invalid(format!("{} cannot be viewed as {dtype}", self.dtype())));
        }
        let mut shape = self.units();
        match shape.last_mut() {
            Some(last) => *last *= old / new,
            None if old > new => return self.reshape(&[1])?.bitcast(dtype),
            None => {}
        }
        Self::new(dtype, &shape, Node::Bitcast { input: self.clone() })
    }

    fn breaks_blocks(&self, operation: &str) -> Error {
        Error::unsupported(format!("this {operation} would break up its {} blocks", self.dtype()))
            .with_help("cast it to a floating dtype first")
    }
}
