//! Finding that the parts of a fused tensor have changed places, as when q, k, v became k, q, v.
//!
//! The parts may be of any sizes, so the order is read from the values. A few values at each index
//! of an axis stand for that index. From the start of B, the longest run of indexes that A has too
//! is one part, and the next part starts where it ends.

use std::ops::Range;

use crate::numbers::real;
use tensorferry_store::{Error, Result, Tensor};

/// The values that stand for one index.
const WIDTH: usize = 32;
/// Bounds the memory for those. A longer axis is a vocabulary's, which nobody fuses.
const LONGEST_AXIS: usize = 1 << 17;
/// More parts than this in a group are a shuffle, which a list of ranges would not explain.
const MOST_PARTS: usize = 8;
/// Bounds the search, as comparisons for each index. It is enough for q, k and v in 256 heads.
const EFFORT: usize = 1024;

/// An axis is cut into equal groups, such as heads, and the same parts change places in each.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Reorder {
    pub(super) axis: usize,
    pub(super) groups: usize,
    /// Ranges of a group in A, in the order in which B has them.
    pub(super) parts: Vec<Range<usize>>,
}

impl Reorder {
    /// The reorder of the first or the last axis that a few values of each index suggest. Two
    /// indexes match if their relative error is within `tolerance`.
    pub(super) fn find(a: &Tensor, b: &Tensor, tolerance: f32) -> Result<Option<Self>> {
        if a.shape() != b.shape() || a.shape().is_empty() || a.element_count() == 0 {
            return Ok(None);
        }
        let mut axes = vec![0, a.shape().len() - 1];
        axes.dedup();
        for axis in axes {
            let (Some(a), Some(b)) = (Strip::read(a, axis)?, Strip::read(b, axis)?) else {
                continue;
            };
            let Some(origins) = origins(&a, &b, tolerance) else { continue };
            let group = &origins[..period(&origins)];
            let runs = group.chunk_by(|index, next| index + 1 == *next);
            let parts: Vec<_> = runs.map(|run| run[0]..run[0] + run.len()).collect();
            if (2..=MOST_PARTS).contains(&parts.len()) {
                return Ok(Some(Self { axis, groups: origins.len() / group.len(), parts }));
            }
        }
        Ok(None)
    }

    pub(super) fn apply(&self, tensor: &Tensor) -> Result<Tensor> {
        let mut grouped = tensor.shape().to_vec();
        if self.axis >= grouped.len() {
            return Err(Error::invalid("there is no axis to reorder"));
        }
        grouped[self.axis] /= self.groups;
        grouped.insert(self.axis, self.groups);
        let grouped = tensor.reshape(&grouped)?;
        let mut parts = Vec::new();
        for part in &self.parts {
            parts.push(grouped.slice(self.axis + 1, part.clone())?);
        }
        Tensor::concat(&parts, self.axis + 1)?.reshape(tensor.shape())
    }
}

/// The first few values at each index of an axis.
struct Strip {
    values: Vec<f32>,
    width: usize,
}

impl Strip {
    fn read(tensor: &Tensor, axis: usize) -> Result<Option<Self>> {
        let len = tensor.shape()[axis];
        let Some(values) = real(tensor) else { return Ok(None) };
        if len > LONGEST_AXIS || values.shape() != tensor.shape() {
            return Ok(None);
        }
        let others = tensor.element_count() as usize / len;
        let width = others.min(WIDTH);
        let strip = if axis == 0 {
            values.reshape(&[len, others])?.slice(1, 0..width)?
        } else {
            values.reshape(&[others, len])?.slice(0, 0..width)?.permute(&[1, 0])?
        };
        Ok(Some(Self { values: strip.to_vec()?, width }))
    }

    fn len(&self) -> usize {
        self.values.len() / self.width
    }

    fn at(&self, index: usize) -> &[f32] {
        &self.values[index * self.width..][..self.width]
    }
}

/// For each index of `b`, the index of `a` that it is, if every one is used once.
fn origins(a: &Strip, b: &Strip, tolerance: f32) -> Option<Vec<usize>> {
    let len = a.len();
    let (mut origins, mut used) = (Vec::new(), vec![false; len]);
    let mut comparisons = 0;
    while origins.len() < len {
        let mut longest = 0..0;
        for start in 0..len {
            let matches = |&(from, to): &(usize, usize)| {
                !used[from] && is_close(a.at(from), b.at(to), tolerance)
            };
            let run = (start..len).zip(origins.len()..len).take_while(matches).count();
            if run > longest.len() {
                longest = start..start + run;
            }
            comparisons += run + 1;
            if comparisons > EFFORT * len {
                return None;
            }
        }
        if longest.is_empty() {
            return None;
        }
        used[longest.clone()].fill(true);
        origins.extend(longest);
    }
    Some(origins)
}

fn is_close(a: &[f32], b: &[f32], tolerance: f32) -> bool {
    if tolerance == 0.0 {
        return a == b;
    }
    let error: f32 = a.iter().zip(b).map(|(x, y)| (x - y) * (x - y)).sum();
    let norm: f32 = b.iter().map(|y| y * y).sum();
    error <= tolerance * tolerance * norm
}

/// The length of the shortest group that every other group repeats.
fn period(origins: &[usize]) -> usize {
    let len = origins.len();
    let repeats =
        |period: usize| (period..len).all(|at| origins[at] == origins[at - period] + period);
    (1..len).find(|&period| len.is_multiple_of(period) && repeats(period)).unwrap_or(len)
}
