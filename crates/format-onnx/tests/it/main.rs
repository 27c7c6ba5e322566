//! The public API, against the files of the onnx package and of torch, and against odd and damaged ones.

mod build;
mod damaged;
mod data;
mod external;
mod listing;
mod names;

use std::path::PathBuf;
use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};
use tensorferry_onnx::store::MemorySource;
use tensorferry_onnx::{Checkpoint, ReadOptions, Result, Source, TensorStore};

fn fixture(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/fixtures", name].iter().collect()
}

fn fixture_bytes(name: &str) -> Vec<u8> {
    std::fs::read(fixture(name)).unwrap()
}

fn source(bytes: &[u8]) -> Arc<dyn Source> {
    Arc::new(MemorySource::new("test.onnx", bytes.to_vec()))
}

fn read(bytes: &[u8]) -> Result<Checkpoint> {
    read_with(bytes, &ReadOptions::default())
}

fn read_with(bytes: &[u8], options: &ReadOptions) -> Result<Checkpoint> {
    tensorferry_onnx::read(source(bytes), None, options)
}

fn sorted_names(model: &Checkpoint) -> Vec<&str> {
    let mut names = Vec::from_iter(model.names());
    names.sort_unstable();
    names
}

fn values(model: &Checkpoint, name: &str) -> Vec<f32> {
    model.tensor(name).unwrap().to_vec().unwrap()
}

/// The message of the notice with this code, which must be there.
fn notice<'a>(model: &'a Checkpoint, code: &str) -> &'a str {
    let found = model.notices.iter().find(|notice| notice.code() == code);
    &found.unwrap_or_else(|| panic!("no {code} in {:?}", model.notices)).message
}

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() }
}
