//! Writes a small quantised GGUF file, then reads a tensor of it back as `f32`.
//!
//! Run it as `cargo run --example read_and_write -- demo.gguf`. It needs no crate but `tensorferry-gguf`.

#![allow(clippy::print_stdout, reason = "an example shows its results")]

use tensorferry_gguf::{self as gguf, Result, Tensor, TensorMap, TensorStore, quant};

fn main() -> Result<()> {
    let path = std::env::args_os()
        .nth(1)
        .map_or_else(|| std::env::temp_dir().join("demo.gguf"), Into::into);

    let values: Vec<f32> = (0..4 * 64).map(|i| (i as f32 / 10.0).sin()).collect();
    let mut model = TensorMap::new();
    model.metadata_mut().insert("general.architecture", "demo");
    model.metadata_mut().insert("demo.embedding_length", 64u32);
    model.insert("token_embd.weight", Tensor::from_vec(values, &[4, 64])?.cast(quant::Q8_0)?)?;
    model.insert("output_norm.weight", Tensor::full(1.0f32, &[64])?)?;
    for notice in gguf::save(&model, &path)? {
        println!("note: {notice}");
    }

    // Only the header is read here, however large the file is.
    let file = gguf::open(&path)?;
    for (key, value) in file.metadata().iter() {
        println!("{key} = {value}");
    }
    for (name, tensor) in file.entries()? {
        println!("{name}: {} {:?}", tensor.dtype(), tensor.shape());
    }

    // This reads and decodes one row; without the slice it would be the whole tensor.
    let row: Vec<f32> = file.tensor("token_embd.weight")?.slice(0, 1..2)?.to_vec()?;
    println!("row 1 begins {:?}", &row[..4]);
    Ok(())
}
