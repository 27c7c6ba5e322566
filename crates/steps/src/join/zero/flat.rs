//! Cutting tensors off the front of vectors that were stored in several parts.

use std::collections::VecDeque;

use tensorferry_store::{DType, Result, Tensor};

use crate::join::folder::mismatch;
use crate::join::pieces::concat;

/// What is left of a vector.
pub(super) struct Flat {
    parts: VecDeque<Tensor>,
}

impl Flat {
    /// The elements of `parts`, end to end.
    pub(super) fn new(parts: &[Tensor]) -> Result<Self> {
        let flatten = |part: &Tensor| part.reshape(&[part.element_count() as usize]);
        Ok(Self { parts: parts.iter().map(flatten).collect::<Result<_>>()? })
    }

    pub(super) fn take_tensor(&mut self, shape: &[usize]) -> Result<Tensor> {
        let dtype = self.dtype();
        from_slices(&self.take(element_count(shape)?)?, dtype, shape)
    }

    /// Passes over `len` elements, or as many as there are.
    pub(super) fn skip(&mut self, len: usize) {
        // Running out is the only way to fail.
        drop(self.take(len));
    }

    /// Fails if more than `padding` elements are left, which belong to no parameter.
    pub(super) fn check_used_up(&self, padding: usize) -> Result<()> {
        let left = self.parts.iter().map(Tensor::element_count).fold(0, u64::saturating_add);
        if left > padding as u64 {
            return Err(mismatch(format!("the ranks have {left} values that no parameter takes")));
        }
        Ok(())
    }

    fn dtype(&self) -> DType {
        self.parts.front().map_or(DType::F32, Tensor::dtype)
    }

    /// The next `len` elements, as slices of the stored parts.
    fn take(&mut self, mut len: usize) -> Result<Vec<Tensor>> {
        let mut slices = Vec::new();
        while len > 0 {
            let Some(part) = self.parts.pop_front() else {
                return Err(mismatch("the ranks have too few values for it"));
            };
            let stored = part.shape()[0];
            let taken = stored.min(len);
            if taken > 0 {
                slices.push(part.slice(0, 0..taken)?);
            }
            if taken < stored {
                self.parts.push_front(part.slice(0, taken..stored)?);
            }
            len -= taken;
        }
        Ok(slices)
    }
}

/// The next tensor of which each rank has an equal share, with padding after its end.
pub(super) fn take_shares(ranks: &mut [Flat], shape: &[usize]) -> Result<Tensor> {
    let (mut needed, dtype) = (element_count(shape)?, ranks[0].dtype());
    let share = needed.div_ceil(ranks.len());
    let mut slices = Vec::new();
    for rank in ranks {
        let used = share.min(needed);
        slices.extend(rank.take(used)?);
        rank.take(share - used)?;
        needed -= used;
    }
    from_slices(&slices, dtype, shape)
}

/// Fails for a shape that is too large to address.
fn element_count(shape: &[usize]) -> Result<usize> {
    Ok(Tensor::zeros(DType::U8, shape)?.element_count() as usize)
}

fn from_slices(slices: &[Tensor], dtype: DType, shape: &[usize]) -> Result<Tensor> {
    if slices.is_empty() { Tensor::zeros(dtype, shape) } else { concat(slices, 0)?.reshape(shape) }
}
