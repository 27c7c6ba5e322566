//! A transformers folder to GGUF and back. The interop tests run every architecture in llama.cpp.

use serde_json::json;
use tensorferry::{DType, DiffOptions, Format, RecipeChoice, TensorMap, TensorStore, Value, quant};

use crate::{Scratch, random, values};

/// The sample, in the folder `hf`, with these changes to its config.
fn llama(changes: serde_json::Value) -> Scratch {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "hf");
    let mut config = scratch.json("hf/config.json");
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    scratch.write("hf/config.json", config.to_string());
    scratch
}

#[test]
fn there_and_back_gives_the_same_tensors_and_vocabulary() {
    let scratch = llama(json!({}));
    assert_eq!(scratch.convert("hf", "m.gguf", |_| {}).unwrap().recipe.as_deref(), Some("llama"));
    let gguf = scratch.open("m.gguf");
    let query = values(&scratch.open("hf"), "model.layers.1.self_attn.q_proj.weight");
    assert_eq!(values(&gguf, "blk.1.attn_q.weight")[32..64], query[4 * 32..5 * 32]);
    assert_eq!(gguf.metadata().get("general.file_type"), Some(&Value::U32(32)));

    scratch.convert("m.gguf", "back/", |_| {}).unwrap();
    assert!(
        tensorferry::diff(&scratch.open("hf"), &scratch.open("back"), &DiffOptions::default())
            .unwrap()
            .same
    );
    let config = scratch.json("back/config.json");
    assert_eq!(
        (&config["num_key_value_heads"], &config["torch_dtype"]),
        (&json!(2), &json!("bfloat16"))
    );
}

#[test]
fn torch_weights_with_a_tied_head_give_the_same_file() {
    let scratch = llama(json!({}));
    scratch.convert("hf", "first.gguf", |options| options.dtype = Some("q4_0".into())).unwrap();
    let mut weights = TensorMap::from_store(&scratch.open("hf")).unwrap();
    weights.insert("lm_head.weight", weights.tensor("model.embed_tokens.weight").unwrap()).unwrap();
    scratch.save(&weights, "hf/pytorch_model.bin");
    std::fs::remove_file(scratch.path("hf/model.safetensors")).unwrap();
    scratch.convert("hf", "second.gguf", |options| options.dtype = Some("q4_0".into())).unwrap();
    assert_eq!(
        std::fs::read(scratch.path("first.gguf")).unwrap(),
        std::fs::read(scratch.path("second.gguf")).unwrap()
    );
}

#[test]
fn llama_3_rope_settings_become_factors_and_are_recovered() {
    let rope = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192});
    let scratch =
        llama(json!({"rope_parameters": null, "rope_theta": 500000.0, "rope_scaling": rope}));
    scratch.convert("hf", "m.gguf", |_| {}).unwrap();
    let factors = values(&scratch.open("m.gguf"), "rope_freqs.weight");
    assert!(
        factors
            .iter()
            .zip([1.0, 1.0, 2.6945, 8.0])
            .all(|(found, wanted)| (found - wanted).abs() < 1e-3),
        "{factors:?}"
    );
    scratch.convert("m.gguf", "back/", |_| {}).unwrap();
    assert_eq!(scratch.json("back/config.json")["rope_scaling"], rope);
}

#[test]
fn a_gguf_is_requantised_by_llama_cpps_rules() {
    let scratch = llama(json!({}));
    scratch.convert("hf", "m.gguf", |options| options.dtype = Some("f32".into())).unwrap();
    for (name, matrix, file_type) in [("q8_0", quant::Q8_0, 7), ("f16", DType::F16, 1)] {
        scratch.convert("m.gguf", "out.gguf", |options| options.dtype = Some(name.into())).unwrap();
        let out = scratch.open("out.gguf");
        assert_eq!(
            ["blk.0.ffn_up.weight", "output_norm.weight"]
                .map(|name| out.tensor(name).unwrap().dtype()),
            [matrix, DType::F32]
        );
        assert_eq!(out.metadata().get("general.file_type"), Some(&Value::U32(file_type)));
    }
}

#[test]
fn a_model_that_would_run_wrongly_is_refused_with_the_reason() {
    for (changes, reason) in [
        (json!({"num_hidden_layers": 3}), "model.layers.2.mlp.down_proj.weight"),
        (json!({"tie_word_embeddings": false}), "lm_head.weight"),
        (json!({"vocab_size": 300}), "it is [272, 32], but should be [300, 32]"),
        (json!({"quantization_config": {"quant_method": "novel"}}), "novel"),
        (json!({"hidden_act": "relu"}), "the config has relu"),
        (json!({"is_causal": false}), "attends in both directions"),
        (json!({"model_type": "olmo", "hidden_size": null}), "hidden_size` is missing"),
        (json!({"model_type": "unheard_of"}), "`unheard_of` to GGUF"),
    ] {
        let scratch = llama(changes);
        let error = scratch.convert("hf", "m.gguf", |_| {}).unwrap_err();
        assert!(error.message().contains(reason), "{error}");
        assert_eq!(scratch.list(""), ["hf"]);
    }
}

#[test]
fn recipe_none_keeps_the_names() {
    let scratch = llama(json!({"model_type": "mamba"}));
    scratch
        .convert("hf", "out/", |options| {
            (options.recipe, options.format) = (RecipeChoice::None, Some(Format::Gguf))
        })
        .unwrap();
    assert!(scratch.open("out/model.gguf").names().eq(scratch.open("hf").names()));
}

#[test]
fn whole_numbers_written_as_floats_give_the_same_file() {
    let [plain, floats] =
        [json!({}), json!({"vocab_size": 272.0, "num_hidden_layers": 2.0, "head_dim": 8.0})].map(
            |changes| {
                let scratch = llama(changes);
                scratch.convert("hf", "m.gguf", |_| {}).unwrap();
                std::fs::read(scratch.path("m.gguf")).unwrap()
            },
        );
    assert_eq!(plain, floats);
}

/// The sample as `m.gguf`, with these edits of its metadata.
fn gguf_with(edits: &[&str]) -> Scratch {
    let scratch = llama(json!({}));
    let edits = edits.iter().map(|edit| edit.parse().unwrap()).collect();
    scratch.convert("hf", "m.gguf", |options| options.metadata = edits).unwrap();
    scratch
}

#[test]
fn what_llama_cpp_would_apply_comes_back_in_the_config() {
    let linear = json!({"rope_type": "linear", "factor": 4.0});
    for (edits, key, value) in [
        (&["llama.rope.scale_linear:f32=4"][..], "rope_scaling", &linear),
        (&["llama.rope.scaling.factor:f32=4"], "rope_scaling", &linear),
        (
            &["llama.rope.scaling.factor:f32=4", "llama.rope.scaling.type=none"],
            "rope_scaling",
            &json!(null),
        ),
        (
            &["tokenizer.ggml.eot_token_id:u32=5", "tokenizer.ggml.eom_token_id:u32=6"],
            "eos_token_id",
            &json!([1, 5, 6]),
        ),
    ] {
        let scratch = gguf_with(edits);
        scratch.convert("m.gguf", "back/", |_| {}).unwrap();
        assert_eq!(&scratch.json("back/config.json")[key], value, "{edits:?}");
    }
    let error = gguf_with(&["llama.rope.dimension_count=4"])
        .convert("m.gguf", "back/", |_| {})
        .unwrap_err();
    assert!(error.message().contains("rotates 4 values of each head"), "{error}");
}

#[test]
fn each_way_out_of_an_unnamed_pre_tokenizer_works() {
    let scratch = gguf_with(&["tokenizer.ggml.pre=default"]);
    let error = scratch.convert("m.gguf", "back/", |_| {}).unwrap_err();
    for (name, value, files) in [("writes_tokenizer", "false", 2), ("pre", "gpt-2", 5)] {
        assert!(error.help().unwrap().contains(&format!("options.set = {name}=")));
        scratch
            .convert("m.gguf", "back/", |options| options.set = vec![(name.into(), value.into())])
            .unwrap();
        assert_eq!(scratch.list("back").len(), files);
    }
}

#[test]
fn gemma_refuses_a_head_that_is_not_its_embeddings() {
    let scratch = llama(json!({"model_type": "gemma", "hidden_act": "gelu"}));
    let mut weights = TensorMap::from_store(&scratch.open("hf")).unwrap();
    let embedding = weights.tensor("model.embed_tokens.weight").unwrap();
    for (head, is_refused) in [(embedding, false), (random("head", &[272, 32]), true)] {
        weights.set("lm_head.weight", head);
        scratch.save(&weights, "hf/model.safetensors");
        let error = scratch.convert("hf", "m.gguf", |_| {}).err();
        assert_eq!(error.map(|it| it.message().contains("differs")), is_refused.then_some(true));
    }
}

#[test]
fn sentence_transformers_layers_that_llama_cpp_lacks_are_refused() {
    for (file, content, cause) in [
        ("1_Pooling/config.json", json!({"pooling_mode_cls_token": true}), None),
        (
            "1_Pooling/config.json",
            json!({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": true}),
            Some("pooling"),
        ),
        (
            "modules.json",
            json!([{"path": "1_Dense", "type": "pylate.models.Dense.Dense"}]),
            Some("Dense"),
        ),
    ] {
        let scratch = llama(json!({}));
        scratch.write(&format!("hf/{file}"), content.to_string());
        let result = scratch.convert("hf", "m.gguf", |_| {});
        match cause {
            Some(words) => assert!(result.unwrap_err().message().contains(words), "{content}"),
            None => assert_eq!(result.unwrap().notices, []),
        }
    }
}
