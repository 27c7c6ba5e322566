//! The recipe `internvl`.

use serde_json::{Value as Json, json};
use tensorferry::{DType, Report, Result, TensorMap};

use super::{assert_refused, dispensable, real};
use crate::{Scratch, says, values};

const LANGUAGE_MODELS: [&str; 7] =
    ["qwen2", "qwen3", "llama", "phi3", "internlm2", "qwen3_moe", "gpt_oss"];

/// The folder `own`, and the reference `hf`, which has no weights.
fn internvl(language: &str) -> (Scratch, TensorMap) {
    let (scratch, source) =
        (Scratch::new(), real(&format!("internvl-{}", language.replace('_', "-"))));
    scratch.save(&source, "own/model.safetensors");
    let mut text = json!({
        "model_type": language, "vocab_size": 512, "hidden_size": 32, "intermediate_size": 48,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": false,
    });
    match language {
        "qwen3_moe" => (text["num_experts"], text["moe_intermediate_size"]) = (json!(3), json!(12)),
        "gpt_oss" => text["num_local_experts"] = json!(3),
        _ => {}
    }
    let is_large = ["llama", "qwen3_moe"].contains(&language);
    let norm = if is_large { "rms_norm" } else { "layer_norm" };
    let own = json!({
        "model_type": "internvl_chat", "ps_version": "v2", "llm_config": text,
        "vision_config": {"num_hidden_layers": 2, "norm_type": norm, "qkv_bias": !is_large, "qk_normalization": is_large},
    });
    let reference = json!({
        "dtype": "float16", "tie_word_embeddings": false, "text_config": text,
        "vision_config": {"num_hidden_layers": 2, "norm_type": norm, "attention_bias": !is_large, "use_qk_norm": is_large},
    });
    scratch.write("own/config.json", own.to_string());
    scratch.write("hf/config.json", reference.to_string());
    scratch.write("hf/processor_config.json", "{}");
    (scratch, source)
}

fn alone(scratch: &Scratch) -> Result<Report> {
    scratch.convert("own", "out/", scratch.recipe("internvl", &[]))
}

fn with_reference(scratch: &Scratch) -> Result<Report> {
    scratch.convert("own", "out/", scratch.recipe("internvl", &[("reference", "hf")]))
}

fn edit(scratch: &Scratch, folder: &str, path: &str, value: Json) {
    let file = format!("{folder}/config.json");
    let mut config = scratch.json(&file);
    *path.split('.').fold(&mut config, |table, key| &mut table[key]) = value;
    scratch.write(&file, config.to_string());
}

#[test]
fn alone_it_splits_qkv_keeps_the_qk_norms_and_says_what_it_lacks() {
    let (scratch, source) = internvl("llama");
    assert!(says(&alone(&scratch).unwrap(), "only the weights"));
    assert_eq!(scratch.list("out"), ["model.safetensors"]);
    let out = |name| {
        values(&scratch.open("out"), &format!("vision_tower.encoder.layer.1.attention.{name}"))
    };
    let own = |name| values(&source, &format!("vision_model.encoder.layers.1.attn.{name}"));
    assert_eq!(out("k_proj.weight"), own("qkv.weight")[256..512]);
    assert_eq!(out("k_norm.weight"), own("k_norm.weight"));
}

#[test]
fn no_tensor_may_be_missing_with_any_language_model() {
    for language in LANGUAGE_MODELS {
        let (scratch, source) = internvl(language);
        let spare = dispensable(&scratch, (&source, "own/model.safetensors"), || alone(&scratch));
        assert_eq!(spare, [""; 0], "{language}");
    }
}

#[test]
fn internlm2s_wqkv_is_split_by_its_groups_of_heads() {
    let (scratch, source) = internvl("internlm2");
    with_reference(&scratch).unwrap();
    let fused = values(&source, "language_model.model.layers.0.attention.wqkv.weight");
    let heads: Vec<&[f32]> = fused.chunks(8 * 32).collect();
    for (part, own_heads) in [("q", &[0, 1, 4, 5][..]), ("k", &[2, 6]), ("v", &[3, 7])] {
        let name = format!("language_model.model.layers.0.self_attn.{part}_proj.weight");
        let wanted: Vec<f32> = own_heads.iter().flat_map(|&head| heads[head].to_vec()).collect();
        assert_eq!(values(&scratch.open("out"), &name), wanted);
    }
}

#[test]
fn a_reference_gives_the_dtype_and_files_and_its_weights_are_the_template() {
    let (scratch, _) = internvl("qwen3_moe");
    assert!(with_reference(&scratch).unwrap().distance.is_none());
    assert_eq!(scratch.list("out"), ["config.json", "model.safetensors", "processor_config.json"]);
    let mut reference = TensorMap::from_store(&scratch.open("out")).unwrap();
    let head = reference.remove("language_model.lm_head.weight").unwrap();
    assert_eq!(head.dtype(), DType::F16);

    scratch.save(&reference, "hf/model.safetensors");
    assert_refused(with_reference(&scratch), "template:\n  language_model.lm_head.weight");
    edit(&scratch, "hf", "tie_word_embeddings", json!(true));
    assert_refused(with_reference(&scratch), "a head of its own");

    reference.insert("language_model.lm_head.weight", head.affine(1.0, 0.5).unwrap()).unwrap();
    scratch.save_over(&reference, "hf/model.safetensors");
    assert_eq!(with_reference(&scratch).unwrap().distance.unwrap().total_l2, 64.0);
}

#[test]
fn what_transformers_would_compute_otherwise_is_refused() {
    for (folder, key, value, reason) in [
        ("own", "ps_version", json!("v1"), "by columns"),
        ("own", "select_layer", json!(-4), "from layer -4"),
        ("hf", "vision_config.use_qk_norm", json!(false), "does not use them"),
        ("hf", "vision_config.use_mean_pooling", json!(false), "ends with a norm"),
        ("hf", "vision_config.intermediate_size", json!(7), "be [7, _]"),
        ("hf", "text_config.num_experts", json!(4), "experts.3.up_proj"),
        ("hf", "text_config.mlp_only_layers", json!([1]), "layers.1.mlp.up_proj"),
        ("hf", "text_config.vocab_size", json!(9), "be [9, 32]"),
    ] {
        let (scratch, _) = internvl("qwen3_moe");
        edit(&scratch, folder, key, value);
        assert_refused(with_reference(&scratch), reason);
    }
}
