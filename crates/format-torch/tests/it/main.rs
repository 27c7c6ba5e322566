//! Files that torch wrote, damaged copies of them, and files of our own.

mod damage;
mod reading;
mod writing;

use std::sync::Arc;

use tensorferry_torch::store::MemorySource;
use tensorferry_torch::{Checkpoint, DType, ReadOptions, Result, TensorStore};

/// Each readable fixture, and the file in which torch listed its tensors.
const FIXTURES: [(&str, &str); 12] = [
    ("dtypes.pt", "dtypes"),
    ("views.pt", "views"),
    ("views-legacy.pt", "views"),
    ("views-legacy-4.pt", "views"),
    ("views-deflated.pt", "views"),
    ("module.pt", "module"),
    ("module-legacy.pt", "module"),
    ("script.pt", "script"),
    ("training.pt", "linear"),
    ("training-big-endian.pt", "linear"),
    ("plain-2.pkl", "linear"),
    ("plain-4.pkl", "linear"),
];

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn read_with(bytes: &[u8], options: &ReadOptions) -> Result<Checkpoint> {
    tensorferry_torch::read(Arc::new(MemorySource::new("test.pt", bytes.to_vec())), options)
}

fn read(bytes: &[u8]) -> Result<Checkpoint> {
    read_with(bytes, &ReadOptions::default())
}

/// The tensors as `make.py` lists them.
fn listing(store: &dyn TensorStore) -> Result<String> {
    let mut lines = String::new();
    for (name, tensor) in store.entries()? {
        let hex: String = tensor.to_bytes()?.iter().map(|byte| format!("{byte:02x}")).collect();
        lines += &format!("{name} {} {:?} {hex}.\n", torch_name(tensor.dtype()), tensor.shape());
    }
    Ok(lines)
}

fn torch_name(dtype: DType) -> String {
    match (dtype, dtype.name().split_at(1)) {
        (DType::BF16, _) => "bfloat16".into(),
        (DType::F8E4M3, _) => "float8_e4m3fn".into(),
        (DType::F8E8M0, _) => "float8_e8m0fnu".into(),
        (_, ("f", rest)) => format!("float{rest}"),
        (_, ("i", rest)) => format!("int{rest}"),
        (_, ("u", rest)) => format!("uint{rest}"),
        (_, ("c", rest)) => format!("complex{rest}"),
        _ => dtype.to_string(),
    }
}

fn expected(name: &str) -> String {
    String::from_utf8(fixture(&format!("{name}.txt"))).unwrap()
}

fn positions(bytes: &[u8], wanted: &[u8]) -> Vec<usize> {
    (0..bytes.len()).filter(|&at| bytes[at..].starts_with(wanted)).collect()
}
