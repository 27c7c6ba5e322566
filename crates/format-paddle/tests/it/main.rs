//! Files that Paddle 2.6 and 3 wrote, and files of our own.

mod reading;
mod writing;

use std::sync::Arc;

use tensorferry_paddle::store::{MemorySource, Source};
use tensorferry_paddle::{Checkpoint, ReadOptions, Result};

fn source(bytes: &[u8]) -> Arc<dyn Source> {
    Arc::new(MemorySource::new("test.pdparams", bytes.to_vec()))
}

fn read(bytes: &[u8]) -> Result<Checkpoint> {
    tensorferry_paddle::read(source(bytes), &ReadOptions::default())
}
