//! Merging adapters into a base that is a GGUF.

use serde_json::json;
use tensorferry::{DType, Model, Report, Result, TensorStore, Value};

use crate::adapters::{add_to_adapter, base_and_adapter, edit_json};
use crate::{Scratch, values};

const Q: &str = "blk.1.attn_q.weight";

/// The base also as `base.gguf`, with a key that no recipe writes.
fn with_gguf(dtype: &str) -> Scratch {
    let scratch = base_and_adapter();
    scratch.convert("base", "base.gguf", |options| options.dtype = Some(dtype.into())).unwrap();
    edit_gguf(&scratch, |model| drop(model.tensors.metadata_mut().insert("mine", 7u32)));
    scratch
}

fn edit_gguf(scratch: &Scratch, edit: impl FnOnce(&mut Model)) {
    let mut model = scratch.open("base.gguf");
    edit(&mut model);
    scratch.save(&model.tensors, "base.gguf");
}

fn merge(
    scratch: &Scratch,
    [base, adapter, output]: [&str; 3],
    dtype: Option<&str>,
) -> Result<Report> {
    scratch.convert(base, output, |options| {
        options.lora = adapter.split(' ').map(|name| scratch.path(name)).collect();
        (options.lora_scale, options.dtype) = (0.5, dtype.map(str::to_owned));
    })
}

#[track_caller]
fn assert_alike(found: &Model, wanted: &Model) {
    assert_eq!(found.tensors.len(), wanted.tensors.len());
    for name in wanted.names() {
        let (found, wanted) = (values(found, name), values(wanted, name));
        let is_near = found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 1e-5);
        assert!(found.len() == wanted.len() && is_near, "{name}");
    }
}

/// The metadata, but for the name and the parent, which a merged model has of its own.
fn settings(model: &Model) -> Vec<(String, Value)> {
    let is_identity = |key: &str| key == "general.name" || key.starts_with("general.base_model");
    let kept = model.metadata().iter().filter(|(key, _)| !is_identity(key));
    kept.map(|(key, value)| (key.to_owned(), value.clone())).collect()
}

/// Merges into the GGUF and into the folder, which must agree, and gives the first.
#[track_caller]
fn merged_alike(scratch: &Scratch) -> Model {
    for [output, wanted] in [["out/", "wanted/"], ["out.gguf", "wanted.gguf"]] {
        merge(scratch, ["base", "adapter", wanted], Some("f32")).unwrap();
        merge(scratch, ["base.gguf", "adapter", output], Some("f32")).unwrap();
        assert_alike(&scratch.open(output), &scratch.open(wanted));
    }
    let merged = scratch.open("out.gguf");
    assert!(merged.metadata().get("mine").is_some());
    merged
}

#[test]
fn products_follow_the_recipe_and_the_rest_goes_there_and_back() {
    let scratch = with_gguf("f32");
    assert_eq!(settings(&merged_alike(&scratch)), settings(&scratch.open("base.gguf")));

    edit_json(&scratch, "adapter/adapter_config.json", |config| config["use_dora"] = json!(true));
    add_to_adapter(
        &scratch,
        "model.layers.#.self_attn.q_proj.lora_magnitude_vector 32, \
         model.layers.#.self_attn.k_proj.lora_magnitude_vector 16, model.norm.weight 32",
    );
    assert_eq!(settings(&merged_alike(&scratch)), settings(&scratch.open("base.gguf")));
}

#[test]
fn new_tokens_and_templates_reach_the_metadata_and_a_head_is_untied() {
    let scratch = with_gguf("f32");
    let size = scratch.json("base/config.json")["vocab_size"].as_u64().unwrap();
    let rows = size + 1;
    add_to_adapter(
        &scratch,
        &format!(
            "model.embed_tokens.base_layer.weight {rows} 32, model.embed_tokens.lora_embedding_A 2 {rows}, \
             model.embed_tokens.lora_embedding_B 32 2"
        ),
    );
    let mut tokenizer = scratch.json("base/tokenizer.json");
    let mut token = tokenizer["added_tokens"][0].clone();
    (token["id"], token["content"]) = (json!(size), json!("<|turn|>"));
    tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    scratch.write("adapter/tokenizer.json", tokenizer.to_string());
    let config = json!({"eos_token": "<|turn|>", "chat_template": "new"});
    scratch.write("adapter/tokenizer_config.json", config.to_string());

    let (merged, wanted) = (merged_alike(&scratch), scratch.open("wanted.gguf"));
    assert!(merged.get("output.weight").is_some());
    assert_eq!(
        merged.metadata().get("tokenizer.ggml.eos_token_id").unwrap().as_integer(),
        Some(size)
    );
    for key in ["tokenizer.ggml.tokens", "tokenizer.chat_template", "llama.vocab_size"] {
        assert_eq!(merged.metadata().get(key).unwrap(), wanted.metadata().get(key).unwrap());
    }
}

#[test]
fn a_quantised_base_keeps_its_bytes_but_where_it_changes() {
    let scratch = with_gguf("q4_0");
    // A tokenizer that cannot be converted back is no obstacle.
    edit_gguf(&scratch, |it| drop(it.tensors.metadata_mut().insert("tokenizer.ggml.pre", "new")));
    merge(&scratch, ["base.gguf", "adapter", "out.gguf"], None).unwrap();
    let (base, merged) = (scratch.open("base.gguf"), scratch.open("out.gguf"));
    assert_eq!(settings(&merged), settings(&base));
    assert!(merged.names().eq(base.names()));
    for (name, old) in &base.tensors {
        let new = merged.tensor(name).unwrap();
        if name.contains("attn_q") || name.contains("attn_k") {
            assert_eq!(new.dtype(), DType::F16);
        } else {
            assert!(
                new.dtype() == old.dtype() && new.to_bytes().unwrap() == old.to_bytes().unwrap()
            );
        }
    }
    let slightly = |dtype: &str| {
        scratch.convert("base.gguf", "again.gguf", |options| {
            options.lora = vec![scratch.path("adapter")];
            (options.lora_scale, options.dtype) = (2e-4, Some(dtype.to_owned()));
        })
    };
    let error = slightly("q4_0").unwrap_err();
    assert!(error.message().contains("survives rounding"), "{error}");
    merge(&scratch, ["base.gguf", "adapter", "finer.gguf"], Some("q8_0")).unwrap();
}

#[test]
fn a_gguf_adapter_merges_into_a_base_of_its_architecture() {
    let scratch = with_gguf("f32");
    scratch.convert("adapter", "lora.gguf", |it| it.base = Some(scratch.path("base"))).unwrap();
    for [output, wanted] in [["out/", "wanted/"], ["out.gguf", "wanted.gguf"]] {
        merge(&scratch, ["base", "adapter adapter adapter", wanted], Some("f32")).unwrap();
        merge(&scratch, ["base.gguf", "adapter lora.gguf adapter", output], Some("f32")).unwrap();
        assert_alike(&scratch.open(output), &scratch.open(wanted));
    }
    assert_ne!(values(&scratch.open("out.gguf"), Q), values(&scratch.open("base.gguf"), Q));

    merge(&scratch, ["base", "adapter lora.gguf adapter", "out/"], Some("f32")).unwrap();
    assert_alike(&scratch.open("out"), &scratch.open("wanted"));

    let refusal =
        |base| merge(&scratch, [base, "lora.gguf", "no.gguf"], None).unwrap_err().to_string();
    edit_gguf(&scratch, |it| {
        drop(it.tensors.metadata_mut().insert("general.architecture", "qwen2"))
    });
    assert!(refusal("base.gguf").contains("`general.architecture` is llama"));
}

#[test]
fn a_base_with_something_folded_into_its_weights_takes_only_its_own_adapters() {
    let scratch = with_gguf("f32");
    edit_gguf(&scratch, |it| drop(it.tensors.metadata_mut().insert("transformers.folded", "gain")));
    for output in ["out.gguf", "out/"] {
        let error = merge(&scratch, ["base.gguf", "adapter", output], None).unwrap_err();
        assert!(error.message().contains("gain folded in"), "{error}");
    }
    scratch.convert("adapter", "lora.gguf", |it| it.base = Some(scratch.path("base"))).unwrap();
    merge(&scratch, ["base.gguf", "lora.gguf", "out/"], None).unwrap();
}

#[test]
fn a_weights_scale_is_multiplied_in_before_anything_is_added() {
    let scratch = with_gguf("f32");
    scratch.convert("adapter", "lora.gguf", |it| it.base = Some(scratch.path("base"))).unwrap();
    merge(&scratch, ["base.gguf", "adapter", "wanted.gguf"], None).unwrap();
    std::fs::copy(scratch.path("base.gguf"), scratch.path("plain.gguf")).unwrap();
    edit_gguf(&scratch, |it| {
        it.tensors.set(Q, it.tensor(Q).unwrap().affine(4.0, 0.0).unwrap());
        it.tensors
            .set(&Q.replace("weight", "scale"), tensorferry::Tensor::full(0.25f32, &[1]).unwrap());
    });
    for adapter in ["adapter", "lora.gguf"] {
        merge(&scratch, ["base.gguf", adapter, "out.gguf"], None).unwrap();
        assert_alike(&scratch.open("out.gguf"), &scratch.open("wanted.gguf"));
    }
    scratch
        .convert("plain.gguf", "mean.gguf", |it| it.average = vec![scratch.path("base.gguf")])
        .unwrap();
    assert_eq!(values(&scratch.open("mean.gguf"), Q), values(&scratch.open("plain.gguf"), Q));
}
