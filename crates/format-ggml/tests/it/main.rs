//! The public API, against files that are built here byte by byte.

mod reading;
mod writing;

use std::sync::Arc;

use tensorferry_ggml::store::{Limits, MemorySource};
use tensorferry_ggml::{Checkpoint, ReadOptions, Result};

fn read(bytes: &[u8]) -> Result<Checkpoint> {
    read_within(bytes, Limits::default())
}

fn read_within(bytes: &[u8], limits: Limits) -> Result<Checkpoint> {
    let options = ReadOptions::default().with_limits(limits);
    tensorferry_ggml::read(Arc::new(MemorySource::new("test.bin", bytes.to_vec())), &options)
}

/// A file under construction, with the offsets at which its header and its records end.
#[derive(Default)]
struct Sample {
    bytes: Vec<u8>,
    boundaries: Vec<usize>,
    padded: bool,
}

impl Sample {
    fn numbers(&mut self, numbers: &[u32]) {
        self.bytes.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
    }

    fn string(&mut self, bytes: &[u8]) {
        self.numbers(&[bytes.len() as u32]);
        self.bytes.extend(bytes);
    }

    /// `extents` are innermost first, as the file has them.
    fn record(mut self, name: &str, dtype: Option<u32>, extents: &[u32], data: &[u8]) -> Self {
        self.boundaries.push(self.bytes.len());
        self.numbers(&[extents.len() as u32, name.len() as u32]);
        self.numbers(dtype.as_slice());
        self.numbers(extents);
        self.bytes.extend(name.as_bytes());
        if self.padded {
            self.bytes.resize(self.bytes.len().next_multiple_of(32), 0);
        }
        self.bytes.extend(data);
        self
    }
}

/// Two layers of two tensors. Version 0 is for the unversioned container.
fn llama(magic: &[u8; 4], version: u32) -> Sample {
    let mut file = Sample { padded: magic == b"ggjt", ..Sample::default() };
    file.numbers(&[u32::from_be_bytes(*magic)]);
    file.numbers((version > 0).then_some(version).as_slice());
    file.numbers(&[2, 3, 256, 1, 2, 4, 1]);
    for token in [&b"a"[..], b"\xff"] {
        file.string(token);
        file.numbers((version > 0).then_some((-1.5f32).to_bits()).as_slice());
    }
    file = file.record("tok_embeddings.weight", Some(1), &[3, 2], &[0, 0x3c].repeat(6));
    for name in ["layers.0.a", "layers.0.b", "layers.1.a", "layers.1.b"] {
        file = file.record(name, Some(0), &[1], &2.5f32.to_le_bytes());
    }
    file
}

/// One merge, and one layer in each tower.
fn eva() -> Sample {
    let mut file = Sample::default();
    file.numbers(&[
        0x6767_6d66,
        1,
        16,
        224,
        1,
        24,
        8,
        4,
        77,
        515,
        32,
        2,
        1,
        1,
        0,
        2.5f32.to_bits(),
    ]);
    (0..515).for_each(|token| file.string(token.to_string().as_bytes()));
    ["é", "b</w>"].iter().for_each(|half| file.string(half.as_bytes()));
    file.record("logit_scale", None, &[], &[0, 0x3c])
        .record("visual.blocks.0.w", None, &[3, 2], &[0, 0x40].repeat(6))
        .record("text.transformer.resblocks.0.w", None, &[2], &[0; 4])
}
