//! The one node that changes values.
//!
//! A computed tensor has input tensors and an [`Operation`]. Whoever reads it asks for a region,
//! and the operation fills that from regions of its inputs. Nothing is kept between two reads, so
//! memory depends on the size of a region and not on that of the tensor. A cast, a block scale, an
//! adapter's `W + s·BA` and a mean are all such nodes.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use super::{Node, Tensor};
use crate::{DType, Element, Result, scratch};

/// How the values of a [computed](Tensor::computed) tensor come about. With one of your own, any
/// arithmetic is as lazy as a cast, and is written on all cores in fixed memory.
///
/// ```
/// use tensorferry_store::{DType, Operation, Result, Tensor, Tile};
///
/// /// Sets the small weights to zero.
/// struct Prune(f32);
///
/// impl Operation for Prune {
///     fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
///         let weights = inputs[0].read_region::<f32>(tile.region)?;
///         tile.fill_as(|pruned: &mut [f32]| {
///             for (pruned, &weight) in pruned.iter_mut().zip(weights.iter()) {
///                 *pruned = if weight.abs() < self.0 { 0.0 } else { weight };
///             }
///             Ok(())
///         })
///     }
/// }
///
/// let weight = Tensor::from_vec(vec![0.5f32, -0.01, 2.0], &[3])?;
/// let pruned = Tensor::computed(DType::F32, &[3], vec![weight], Prune(0.1))?;
/// assert_eq!(pruned.to_vec::<f32>()?, [0.5, 0.0, 2.0]);
/// # Ok::<(), tensorferry_store::Error>(())
/// ```
pub trait Operation: Any + Send + Sync {
    /// Fills all of `tile`, which is never empty. It is called from many threads at once.
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()>;

    /// Along `axis`, a tile starts at a multiple of this, and ends at one or at the tensor's edge.
    /// A region that does not is widened for the operation and then cropped.
    fn grain(&self, _axis: usize) -> usize {
        1
    }

    /// Whether each value depends only on the same place of a single input, whatever its shape.
    fn is_elementwise(&self) -> bool {
        false
    }

    /// Something that is equal for two operations of this type only if they compute the same.
    /// With it, equal work that was planned twice is done once.
    fn key(&self) -> Option<String> {
        None
    }
}

/// The part of a computed tensor that an [`Operation`] is to fill.
#[derive(Debug)]
pub struct Tile<'a> {
    /// Counted in elements, also for a quantised dtype, of which it holds whole blocks.
    pub region: &'a [Range<usize>],
    /// The region's little-endian, row-major bytes. Their content is arbitrary at first.
    pub bytes: &'a mut [u8],
}

impl Tile<'_> {
    /// Has `fill` write the tile as numbers. `T` must be the tensor's dtype.
    pub fn fill_as<T: Element>(self, fill: impl FnOnce(&mut [T]) -> Result<()>) -> Result<()> {
        if let Ok(values) = bytemuck::try_cast_slice_mut(self.bytes) {
            fill(values)?;
            crate::element::swap_if_big_endian(values);
            return Ok(());
        }
        let mut aligned = scratch::take(self.bytes.len());
        Tile { region: self.region, bytes: &mut aligned }.fill_as(fill)?;
        self.bytes.copy_from_slice(&aligned);
        Ok(())
    }
}

#[derive(Clone)]
pub(super) struct Computed {
    pub(super) inputs: Box<[Tensor]>,
    pub(super) operation: Arc<dyn Operation>,
}

impl Tensor {
    /// A lazy tensor that `operation` computes from `inputs`.
    ///
    /// Put the largest input first, as a view with this tensor's axes in this tensor's order.
    /// Tiles are then shaped, and work is ordered, so as to read that one well.
    pub fn computed(
        dtype: DType,
        shape: &[usize],
        inputs: Vec<Self>,
        operation: impl Operation,
    ) -> Result<Self> {
        let computed = Computed { inputs: inputs.into(), operation: Arc::new(operation) };
        Self::new(dtype, shape, Node::Computed(computed))
    }

    /// The operation that computes this tensor, if it is a `T`.
    pub fn operation<T: Operation>(&self) -> Option<&T> {
        let Node::Computed(computed) = &self.0.node else { return None };
        let operation: &dyn Any = &*computed.operation;
        operation.downcast_ref()
    }

    /// The first input of a computed tensor, if that has as many axes.
    pub(super) fn main_input(&self) -> Option<&Self> {
        self.inputs().first().filter(|input| input.shape().len() == self.shape().len())
    }

    /// The step along `axis`, in elements, at which no operation has to widen a region.
    pub(super) fn grain(&self, axis: usize) -> usize {
        let Node::Computed(computed) = &self.0.node else { return 1 };
        let own = computed.operation.grain(axis).max(1);
        match self.main_input() {
            Some(input) if input.shape()[axis] == self.shape()[axis] => own.max(input.grain(axis)),
            _ => own,
        }
    }
}
