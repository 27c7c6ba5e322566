//! Models written as text, for the targets of the steps, which read configs and shapes.
//!
//! The first line is a JSON file. Each further line is a tensor: `NAME DTYPE EXTENT...` with
//! arbitrary values, or `NAME = TEXT` for bytes. `KEY : TEXT` is metadata.

use std::sync::Arc;

use tensorferry_store::{Checkpoint, DType, Tensor, TensorMap};
use tensorferry_store::{Files, Model};

use crate::{MemoryFolder, limits};

const MAX_ELEMENTS: usize = 1 << 12;

/// The model that `text` describes, with its first line in the file `file`. Bad lines are skipped.
pub fn model(file: &'static str, text: &str) -> Model {
    let (json, lines) = text.split_once('\n').unwrap_or((text, ""));
    let mut tensors = TensorMap::new();
    for (name, rest) in lines.lines().filter_map(|line| line.split_once(' ')) {
        if let Some(value) = rest.strip_prefix(": ") {
            tensors.metadata_mut().insert(name, value);
        } else if let Some(tensor) = tensor(rest) {
            tensors.set(name, tensor);
        }
    }
    let files = Files::new(Arc::new(MemoryFolder::new([(file, json.as_bytes())])));
    let mut model = Model::new("input", Checkpoint::new("text", "", tensors), files);
    model.limits = limits();
    model
}

fn tensor(text: &str) -> Option<Tensor> {
    if let Some(bytes) = text.strip_prefix("= ") {
        return Tensor::from_vec(bytes.as_bytes().to_vec(), &[bytes.len()]).ok();
    }
    let mut words = text.split(' ');
    let name = words.next()?;
    let dtype = DTYPES.into_iter().find(|dtype| dtype.name() == name)?;
    let shape: Vec<usize> = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
    let len = shape.iter().try_fold(1usize, |len, &extent| len.checked_mul(extent))?;
    if len > MAX_ELEMENTS {
        return None;
    }
    // Small numbers are valid as groups and as shapes.
    let width = dtype.block_bytes();
    let byte = |at: usize| if at.is_multiple_of(width) { (at / width % 2 * 8) as u8 } else { 0 };
    Tensor::from_bytes((0..len * width).map(byte).collect::<Vec<_>>(), dtype, &shape).ok()
}

const DTYPES: [DType; 10] = {
    use DType::*;
    [U8, I8, I32, I64, F16, BF16, F32, F64, F8E4M3, F8E8M0]
};
