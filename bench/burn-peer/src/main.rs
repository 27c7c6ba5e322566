//! Converts a bf16 torch file to safetensors, one tensor in memory at a time.

use std::borrow::Cow;

use pytorch_reader::{PytorchReader, Tensor};
use safetensors::{Dtype, View};

struct Lazy<'a>(&'a Tensor);

impl View for Lazy<'_> {
    fn dtype(&self) -> Dtype {
        Dtype::BF16
    }

    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        self.0.read().expect("the benchmark's input is whole").into()
    }

    fn data_len(&self) -> usize {
        self.0.byte_len()
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, input, output] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: burn-peer INPUT OUTPUT".into());
    };
    let reader = PytorchReader::new(input)?;
    let tensors = reader.tensors().iter().map(|(name, tensor)| (name, Lazy(tensor)));
    Ok(safetensors::serialize_to_file(tensors, None, output.as_ref())?)
}
