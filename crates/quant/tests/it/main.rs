//! The crate against what ggml, llama-quantize and the `gguf` package gave, as `fixtures/` records it.

mod codecs;
mod imatrix;
mod mixes;
mod scaled;
mod types;
mod weighted;

use tensorferry_quant::from_ggml_type;
use tensorferry_quant::store::DType;

fn dtype(name: &str) -> DType {
    (0..64).filter_map(from_ggml_type).find(|dtype| dtype.name() == name).unwrap()
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}
