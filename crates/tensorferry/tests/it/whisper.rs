//! Whisper, for whisper.cpp.

use serde_json::{Map, json};
use tensorferry::{DType, Format, Report, Result, TensorStore};

use crate::{Scratch, model, values};

const ENGLISH_TOKENS: usize = 50256;

/// An English-only model of one layer in each tower, in the folder `m`.
fn whisper() -> Scratch {
    let mut lines = "model.encoder.conv1.weight 32 80 3, model.encoder.conv1.bias 32
        model.encoder.conv2.weight 32 32 3, model.encoder.conv2.bias 32
        model.decoder.embed_tokens.weight 51864 32\n"
        .to_owned();
    let mut add = |name: String, rows: usize, columns: &str| {
        lines += &format!("{name}.weight {rows} {columns}\n");
        if !name.ends_with("k_proj") && !name.ends_with("positions") {
            lines += &format!("{name}.bias {rows}\n");
        }
    };
    for (tower, kinds) in [("encoder", &["self"][..]), ("decoder", &["self", "encoder"])] {
        let layer = format!("model.{tower}.layers.0");
        add(format!("model.{tower}.embed_positions"), 6, "32");
        add(format!("model.{tower}.layer_norm"), 32, "");
        add(format!("{layer}.fc1"), 128, "32");
        add(format!("{layer}.fc2"), 32, "128");
        add(format!("{layer}.final_layer_norm"), 32, "");
        for kind in kinds {
            add(format!("{layer}.{kind}_attn_layer_norm"), 32, "");
            for part in ["q", "k", "v", "out"] {
                add(format!("{layer}.{kind}_attn.{part}_proj"), 32, "32");
            }
        }
    }
    let scratch = Scratch::new();
    let config = json!({
        "model_type": "whisper", "vocab_size": 51864, "d_model": 32,
        "encoder_layers": 1, "encoder_attention_heads": 1, "max_source_positions": 6,
        "decoder_layers": 1, "decoder_attention_heads": 2, "max_target_positions": 6,
    });
    scratch.write("m/config.json", config.to_string());
    scratch.save(&model(1, &lines), "m/model.safetensors");
    scratch
}

fn write_vocabulary(scratch: &Scratch, name: &str, size: usize) {
    let ids: Map<_, _> = (0..size).map(|id| (format!("Ġ{id}"), id.into())).collect();
    scratch.write(name, json!(ids).to_string());
}

fn to_ggml(scratch: &Scratch, input: &str, output: &str, dtype: &str) -> Result<Report> {
    scratch.convert(input, output, |options| {
        options.format = Some(Format::Ggml);
        options.dtype = Some(dtype.into());
    })
}

#[test]
fn each_tensor_has_the_type_that_whisper_cpp_expects() -> Result<()> {
    let scratch = whisper();
    write_vocabulary(&scratch, "m/vocab.json", ENGLISH_TOKENS);
    to_ggml(&scratch, "m", "f16.bin", "f16")?;
    to_ggml(&scratch, "f16.bin", "q8_0.bin", "q8_0")?;

    let file = scratch.open("q8_0.bin");
    let dtype = |name| file.tensor(name).unwrap().dtype();
    assert_eq!(dtype("decoder.blocks.0.cross_attn.key.weight").name(), "q8_0");
    assert_eq!(dtype("encoder.conv1.weight"), DType::F16);
    assert_eq!(dtype("decoder.positional_embedding"), DType::F32);
    assert_eq!(file.tensor("encoder.conv2.bias")?.shape(), [32, 1]);
    let key = |name| file.metadata().get(name).unwrap();
    assert_eq!(key("general.file_type").as_integer(), Some(7u32));
    assert_eq!(key("whisper.n_text_head").as_integer(), Some(2u32));
    assert_eq!(key("tokenizer.ggml.tokens").as_array().unwrap().len(), ENGLISH_TOKENS);
    // As in the mel_filters.npz of OpenAI's package.
    assert_eq!(values(&file, "mel_filters")[1], 0.024_862_595);

    let mixed = scratch.convert("f16.bin", "mixed.ggml", |options| {
        options.tensor_types = vec![("*.mlp.0.weight".into(), "q4_0".into())];
    });
    assert!(mixed.unwrap_err().message().contains("expects `encoder.blocks.0.mlp.0.weight`"));
    Ok(())
}

#[test]
fn what_whisper_cpp_could_not_run_is_refused() {
    let scratch = whisper();
    let refusal = |dtype| to_ggml(&scratch, "m", "out.bin", dtype).unwrap_err().to_string();
    assert!(refusal("f16").contains("no vocabulary"));
    write_vocabulary(&scratch, "m/vocab.json", 100);
    assert!(refusal("f16").contains("100 tokens"));
    write_vocabulary(&scratch, "m/vocab.json", ENGLISH_TOKENS);
    assert!(refusal("bf16").contains("has no bf16"));
    assert!(refusal("q4_k_m").contains("blocks of 256"));
}
