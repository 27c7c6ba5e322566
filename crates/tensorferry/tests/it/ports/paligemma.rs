//! The recipe `paligemma`.

use serde_json::json;
use tensorferry::{TensorStore, Value};

use super::sentencepiece;
use crate::{Scratch, model, values};

/// Each `module extents` as its weight and its bias.
fn with_biases(prefix: &str, modules: &str) -> String {
    let both = |module: &str| {
        let (name, shape) = module.split_once(' ').unwrap();
        format!(
            "{prefix}{name}.weight {shape}, {prefix}{name}.bias {},",
            shape.split(' ').next().unwrap()
        )
    };
    modules.split(", ").map(both).collect()
}

fn decoder(prefix: &str, vocab: usize, norms: &[&str]) -> String {
    let projections = ["q", "k", "v", "o"]
        .map(|name| format!("self_attn.{name}_proj"))
        .into_iter()
        .chain(["gate", "up", "down"].map(|name| format!("mlp.{name}_proj")));
    let layer = projections
        .map(|name| format!("{name}.weight 4 4"))
        .chain(norms.iter().map(|norm| format!("{norm}_layernorm.weight 4")));
    layer.map(|line| format!("{prefix}layers.#.{line},")).collect::<String>()
        + &format!("{prefix}embed_tokens.weight {vocab} 4, {prefix}norm.weight 4,")
}

#[test]
fn paligemma_gives_two_files_from_bf16_for_either_text_model() {
    for (architecture, norms) in [
        ("gemma", &["input", "post_attention"][..]),
        ("gemma2", &["input", "post_attention", "pre_feedforward", "post_feedforward"]),
    ] {
        let (scratch, tower) = (Scratch::new(), "vision_tower.vision_model.");
        let vocab = sentencepiece(&scratch, "pali");
        let block = "self_attn.q_proj 2 2, self_attn.k_proj 2 2, self_attn.v_proj 2 2, self_attn.out_proj 2 2, layer_norm1 2, layer_norm2 2, mlp.fc1 3 2, mlp.fc2 2 3";
        let weights = model(
            2,
            &[
                with_biases(&format!("{tower}encoder.layers.#."), block),
                with_biases(tower, "embeddings.patch_embedding 2 3 2 2, post_layernorm 2"),
                format!(
                    "{tower}embeddings.position_embedding.weight 4 2, {}",
                    with_biases("", "multi_modal_projector.linear 4 2")
                ),
                decoder("language_model.model.", vocab, norms),
            ]
            .concat(),
        );
        scratch.save(&weights, "f32.pt");
        scratch.convert("f32.pt", "pali/", |options| options.dtype = Some("bf16".into())).unwrap();
        let sizes = |width, ffn| json!({"hidden_size": width, "intermediate_size": ffn, "num_attention_heads": 1, "num_hidden_layers": 2});
        let mut config = json!({"model_type": "paligemma", "projection_dim": 4, "text_config": sizes(4, 4), "vision_config": sizes(2, 3)});
        for (key, value) in [
            ("model_type", json!(architecture)),
            ("head_dim", json!(4)),
            ("num_key_value_heads", json!(1)),
        ] {
            config["text_config"][key] = value;
        }
        (config["vision_config"]["image_size"], config["vision_config"]["patch_size"]) =
            (json!(4), json!(2));
        scratch.write("pali/config.json", config.to_string());
        // As transformers 5 saves it. The top-level width is the same for every model.
        config["text_config"]["use_bidirectional_attention"] = json!(true);
        config["hidden_size"] = json!(2048);
        scratch.write("pali/config.json", config.to_string());
        scratch.convert("pali", "out/", scratch.recipe("paligemma", &[])).unwrap();

        let (source, text, vision) = (
            scratch.open("pali"),
            scratch.open("out/pali-text-model-f16.gguf"),
            scratch.open("out/pali-mmproj-f16.gguf"),
        );
        assert_eq!(text.metadata().get("general.architecture"), Some(&architecture.into()));
        assert_eq!(
            text.metadata().get("tokenizer.ggml.add_space_prefix"),
            Some(&Value::Bool(false))
        );
        assert_eq!(
            values(&text, "output_norm.weight")[0],
            values(&source, "language_model.model.norm.weight")[0] + 1.0
        );
        assert_eq!(text.metadata().get(&format!("{architecture}.attention.causal")), None);
        assert_eq!(vision.metadata().get("clip.embeddings_scale"), Some(&Value::F32(0.5)));
        let last = values(&source, &format!("{tower}encoder.layers.1.mlp.fc1.weight"));
        assert!(
            [1, 2]
                .iter()
                .all(|block| values(&vision, &format!("v.blk.{block}.ffn_down.weight")) == last)
        );
    }
}
