//! The core, through its public API.

mod casts;
mod checked;
mod sources;
mod views;
mod writer;

use std::sync::Arc;

use tensorferry_store::{DType, FileSource, Tensor};

/// 0, 1, 2, … as a tensor in a file, which is read otherwise than one in memory.
fn counting_in_file(shape: &[usize]) -> (tempfile::NamedTempFile, Tensor) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let values = (0..shape.iter().product()).flat_map(|index: usize| (index as f32).to_le_bytes());
    std::fs::write(&file, [7].into_iter().chain(values).collect::<Vec<u8>>()).unwrap();
    let tensor =
        Tensor::from_source(Arc::new(FileSource::open(&file).unwrap()), 1, DType::F32, shape)
            .unwrap();
    (file, tensor)
}
