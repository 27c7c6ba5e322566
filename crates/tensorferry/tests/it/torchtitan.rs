//! torchtitan's names, beside the config of transformers.

use serde_json::json;
use tensorferry::{RecipeChoice, Result, Tensor, TensorMap, TensorStore};

use crate::{Scratch, model, values};

const COMMON: &str = "tok_embeddings.weight 12 8, norm.weight 8, output.weight 12 8, freqs_cis 4 2
    layers.#.attention_norm.weight 8, layers.#.ffn_norm.weight 8, layers.#.attention.wo.weight 8 16
    layers.#.attention.wq.weight 16 8, layers.#.attention.wk.weight 8 8
    layers.#.attention.wv.weight 8 8";
const DENSE: &str = "layers.#.feed_forward.w1.weight 6 8, layers.#.feed_forward.w2.weight 8 6
    layers.#.feed_forward.w3.weight 6 8";
const QWEN_EXPERTS: &str = "layers.#.attention.q_norm.weight 4, layers.#.attention.k_norm.weight 4
    layers.#.moe.router.gate.weight 2 8, layers.#.moe.experts.w1 2 6 8
    layers.#.moe.experts.w2 2 8 6, layers.#.moe.experts.w3 2 6 8";

fn save(scratch: &Scratch, weights: &TensorMap, model_type: &str) {
    let config = json!({
        "architectures": ["Any"], "model_type": model_type, "hidden_size": 8, "vocab_size": 12,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4,
        "intermediate_size": 6,
    });
    scratch.write("m/config.json", config.to_string());
    scratch.save(weights, "m/step.pt");
}

fn rows(store: &dyn TensorStore, name: &str, rows: &[usize]) -> Vec<f32> {
    let all = values(store, name);
    rows.iter().flat_map(|row| all[row * 8..][..8].to_vec()).collect()
}

#[test]
fn a_llamas_folder_gets_transformers_names_and_its_order_of_rows() -> Result<()> {
    let (scratch, weights) = (Scratch::new(), model(2, &format!("{COMMON}, {DENSE}")));
    save(&scratch, &weights, "llama");
    scratch.convert("m", "out/", |_| ())?;
    let out = scratch.open("out");
    assert_eq!(
        (out.names().count(), scratch.json("out/config.json")),
        (21, scratch.json("m/config.json"))
    );
    assert_eq!(
        values(&out, "model.layers.1.self_attn.k_proj.weight"),
        rows(&weights, "layers.1.attention.wk.weight", &[0, 2, 1, 3, 4, 6, 5, 7])
    );
    assert_eq!(
        values(&out, "model.layers.1.mlp.up_proj.weight"),
        values(&weights, "layers.1.feed_forward.w3.weight")
    );

    // Later versions call the head otherwise, and may hold each key head's three in one matrix.
    let (mut apart, mut fused) = (TensorMap::new(), TensorMap::new());
    for (name, tensor) in &weights {
        let name = name.replace("output.", "lm_head.");
        if !["wq", "wk", "wv"].iter().any(|part| name.contains(part)) {
            fused.insert(&name, tensor.clone())?;
            apart.insert(name, tensor.clone())?;
        } else {
            apart.insert(name.replace("attention.", "attention.qkv_linear."), tensor.clone())?;
        }
    }
    for layer in 0..2 {
        let by_key_head = |part: &str, rows: usize| {
            weights
                .tensor(&format!("layers.{layer}.attention.{part}.weight"))?
                .reshape(&[2, rows, 8])
        };
        let parts = [by_key_head("wq", 8)?, by_key_head("wk", 4)?, by_key_head("wv", 4)?];
        let name = format!("layers.{layer}.attention.qkv_linear.wqkv.weight");
        fused.insert(name, Tensor::concat(&parts, 1)?.reshape(&[32, 8])?)?;
    }
    for later in [apart, fused] {
        save(&scratch, &later, "llama");
        scratch.convert("m", "later/", |_| ())?;
        let found = scratch.open("later");
        assert!(out.names().all(|name| values(&found, name) == values(&out, name)));
    }
    Ok(())
}

#[test]
fn qwen3s_rows_keep_their_order_and_its_experts_come_apart() -> Result<()> {
    let (scratch, mut weights) = (Scratch::new(), model(2, &format!("{COMMON}, {QWEN_EXPERTS}")));
    weights.insert("layers.1.moe.expert_bias", Tensor::full(0f32, &[2])?)?;
    save(&scratch, &weights, "qwen3_moe");
    scratch.convert("m", "out/", |_| ())?;
    let out = scratch.open("out");
    assert_eq!(
        values(&out, "model.layers.0.self_attn.q_proj.weight"),
        values(&weights, "layers.0.attention.wq.weight")
    );
    assert_eq!(
        values(&out, "model.layers.0.mlp.experts.1.gate_proj.weight"),
        values(&weights, "layers.0.moe.experts.w1")[48..]
    );

    weights.set("layers.1.moe.expert_bias", Tensor::from_vec(vec![0.0f32, 0.1], &[2])?);
    save(&scratch, &weights, "qwen3_moe");
    let error = scratch.convert("m", "out/", |_| ()).unwrap_err();
    assert!(error.message().contains("load-balancing"), "{error}");
    Ok(())
}

#[test]
fn an_unknown_family_is_refused_unless_its_names_are_to_stay() -> Result<()> {
    let (scratch, weights) = (Scratch::new(), model(2, &format!("{COMMON}, {DENSE}")));
    save(&scratch, &weights, "deepseek_v3");
    let error = scratch.convert("m", "out/", |_| ()).unwrap_err();
    assert!(error.message().contains("`deepseek_v3` is not known"), "{error}");
    scratch.convert("m", "out/", |options| options.recipe = RecipeChoice::None)?;
    scratch.convert("m", "out.safetensors", |_| ())?;
    for output in ["out", "out.safetensors"] {
        assert!(scratch.open(output).names().eq(weights.names()));
    }
    Ok(())
}
