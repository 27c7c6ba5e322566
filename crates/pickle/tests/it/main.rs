//! The pickle machine, through its public API.

mod arrays;
mod hostile;
mod oracle;
mod plain;
mod tree;

use std::sync::Arc;

use tensorferry_pickle::Pickle;
use tensorferry_store::{Checkpoint, MemorySource, ReadOptions, Result, Source, TensorStore};

fn source(bytes: &[u8]) -> Arc<dyn Source> {
    Arc::new(MemorySource::new("test.pkl", bytes.to_vec()))
}

fn read_with(bytes: &[u8], options: &ReadOptions) -> Result<Checkpoint> {
    let size = bytes.len() as u64;
    Pickle::read(source(bytes), 0..size, &options.limits)?.checkpoint(
        "pickle",
        &mut (),
        size,
        options,
    )
}

/// Makes a pickle of `opcodes`, in which each `@` is a new array of one byte.
fn pickle(opcodes: &str) -> Vec<u8> {
    const ARRAY: &str =
        "cnumpy.core.numeric\n_frombuffer\n(C\x01xcnumpy\ndtype\n(Vu1\ntR(I1\ntVC\ntR";
    (opcodes.replace('@', ARRAY) + ".").chars().map(|latin1| latin1 as u8).collect()
}

fn read(opcodes: &str) -> Result<Checkpoint> {
    read_with(&pickle(opcodes), &ReadOptions::default())
}

fn names(checkpoint: &Checkpoint) -> Vec<&str> {
    checkpoint.names().collect()
}
