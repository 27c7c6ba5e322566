//! Telling that two handles stand for the same values, without reading them.

use std::any::{Any, TypeId};
use std::sync::Arc;

use super::{Node, Tensor};
use crate::DType;

/// See [`Tensor::identity`]. Keys are comparable only while their tensors are alive.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    dtype: DType,
    shape: Box<[usize]>,
    origin: Origin,
    inputs: Box<[Identity]>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Origin {
    Stored(Box<[u64]>),
    Slice {
        axis: usize,
        start: usize,
    },
    Permute(Box<[usize]>),
    Reshape,
    Concat {
        axis: usize,
    },
    Bitcast,
    Computed(TypeId, String),
    /// Equal only to clones of this very handle.
    Handle(usize),
}

impl Tensor {
    /// A key that is equal for tied tensors: the same view of the same storage, cast or not.
    pub fn identity(&self) -> Identity {
        let (origin, inputs) = match self.origin() {
            Some(origin) => (origin, self.inputs()),
            None => (Origin::Handle(Arc::as_ptr(&self.0).addr()), &[][..]),
        };
        let inputs = inputs.iter().map(Self::identity).collect();
        Identity { dtype: self.dtype(), shape: self.0.shape.clone(), origin, inputs }
    }

    fn origin(&self) -> Option<Origin> {
        Some(match &self.0.node {
            // Empty tensors of one file may all have one offset, and are not tied by that.
            Node::Stored(_) if self.element_count() == 0 => return None,
            Node::Stored(stored) => Origin::Stored(stored.key(&self.units())),
            &Node::Slice { axis, start, .. } => Origin::Slice { axis, start },
            Node::Permute { axes, .. } => Origin::Permute(axes.clone()),
            Node::Reshape { .. } => Origin::Reshape,
            &Node::Concat { axis, .. } => Origin::Concat { axis },
            Node::Bitcast { .. } => Origin::Bitcast,
            Node::Computed(computed) => {
                let operation: &dyn Any = &*computed.operation;
                Origin::Computed(operation.type_id(), computed.operation.key()?)
            }
            Node::Unreadable(_) => return None,
        })
    }
}
