//! Tensors that are read whole and kept for a while, because any part costs as much to read as all.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use tensorferry_store::{DType, Identity, Operation, Result, Tensor, Tile};

/// A layer has up to three stacks of experts, whose tensors take turns in its file.
const HELD: usize = 3;

/// The values of the tensors that were last read, the latest first.
#[derive(Default)]
pub(crate) struct Held(Mutex<VecDeque<Entry>>);

struct Entry {
    key: Identity,
    /// A key is valid only while its tensor lives.
    _tensor: Tensor,
    values: Tensor,
}

impl Held {
    /// The values of `tensor`, as one of the tensors that take turns in this memory.
    pub(crate) fn hold(self: &Arc<Self>, tensor: &Tensor) -> Result<Tensor> {
        let inputs = vec![tensor.cast(DType::F32)?];
        Tensor::computed(DType::F32, tensor.shape(), inputs, FromHeld(self.clone()))
    }

    fn values(&self, tensor: &Tensor) -> Result<Tensor> {
        let key = tensor.identity();
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let place = entries.iter().position(|entry| entry.key == key);
        let entry = match place.and_then(|place| entries.remove(place)) {
            Some(entry) => entry,
            None => {
                entries.truncate(HELD - 1);
                let values = Tensor::from_vec(tensor.to_vec::<f32>()?, tensor.shape())?;
                Entry { key, _tensor: tensor.clone(), values }
            }
        };
        let values = entry.values.clone();
        entries.push_front(entry);
        Ok(values)
    }
}

struct FromHeld(Arc<Held>);

impl Operation for FromHeld {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        self.0.values(&inputs[0])?.region(tile.region)?.read_bytes_into(tile.bytes)
    }
}
