//! The built-ins that read a model's settings, through the recipes that call them.

use serde_json::{Value as Json, json};
use tensorferry::{Report, Result, TensorStore, Value};

use crate::{Scratch, has_code};

/// The sample Llama in `m`, with these keys in its config and these further files.
fn llama(config: Json, files: &[(&str, Json)]) -> Scratch {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "m");
    let mut merged = scratch.json("m/config.json");
    merged.as_object_mut().unwrap().extend(config.as_object().unwrap().clone());
    scratch.write("m/config.json", merged.to_string());
    for (name, content) in files {
        scratch.write(&format!("m/{name}"), content.to_string());
    }
    scratch
}

fn forward(scratch: &Scratch) -> Result<Report> {
    scratch.convert("m", "m.gguf", |_| {})
}

fn forward_inexactly(scratch: &Scratch) -> Result<Report> {
    scratch.convert("m", "m.gguf", |options| options.allow_inexact = true)
}

fn stored(scratch: &Scratch, key: &str) -> Option<Value> {
    scratch.open("m.gguf").metadata().get(key).cloned()
}

fn modules(classes: &[&str]) -> (&'static str, Json) {
    let module = |(n, class): (usize, &&str)| {
        let path = if n == 0 { String::new() } else { format!("{n}_{class}") };
        let class = format!("sentence_transformers.models.{class}");
        json!({"idx": n, "name": n.to_string(), "path": path, "type": class})
    };
    ("modules.json", classes.iter().enumerate().map(module).collect())
}

#[test]
fn each_spelling_of_a_pooling_mode_is_read_and_others_are_refused() {
    for (pooling, number) in [
        (json!({"pooling_mode_mean_tokens": true, "pooling_mode_cls_token": false}), Some(1)),
        (json!({"pooling_mode": "cls"}), Some(2)),
        (json!({"pooling_mode": ["lasttoken"]}), Some(3)),
        (json!({"pooling_mode": ["cls", "mean"]}), None),
        (json!({"pooling_mode_mean_tokens": true, "pooling_mode_max_tokens": true}), None),
    ] {
        let scratch = llama(json!({}), &[("1_Pooling/config.json", pooling.clone())]);
        assert_eq!(forward(&scratch).is_ok(), number.is_some(), "{pooling}");
        let report = forward_inexactly(&scratch).unwrap();
        assert_eq!(stored(&scratch, "llama.pooling_type"), number.map(Value::U32), "{pooling}");
        assert_eq!(has_code(&report, "check:pooling"), number.is_none(), "{pooling}");
    }
}

#[test]
fn what_llama_cpp_lacks_of_sentence_transformers_is_said() {
    let files = [
        modules(&["Transformer", "Pooling", "Dense", "LayerNorm"]),
        ("1_Pooling/config.json", json!({"pooling_mode": "mean", "include_prompt": false})),
        ("sentence_bert_config.json", json!({"do_lower_case": true})),
        ("config_sentence_transformers.json", json!({"prompts": {"query": "query: "}})),
    ];
    assert!(forward(&llama(json!({}), &files)).is_err());
    let report = forward_inexactly(&llama(json!({}), &files));
    let plain = forward(&llama(json!({}), &[]));
    for name in ["dense-layer", "other-modules", "lower-case", "pooled-prompt", "prompts"] {
        let code = format!("check:{name}");
        assert!(has_code(report.as_ref().unwrap(), &code), "{name}");
        assert!(!has_code(plain.as_ref().unwrap(), &code), "{name}");
    }
}

#[test]
fn the_modules_come_back_with_the_tokenizers_length() {
    let listed = modules(&["Transformer", "Pooling", "Normalize"]);
    let pooling = ("1_Pooling/config.json", json!({"pooling_mode": "lasttoken"}));
    let scratch = llama(json!({}), &[listed.clone(), pooling]);
    let mut tokenizer = scratch.json("m/tokenizer_config.json");
    tokenizer["model_max_length"] = json!(100);
    scratch.write("m/tokenizer_config.json", tokenizer.to_string());
    forward(&scratch).unwrap();
    scratch.convert("m.gguf", "back/", |_| {}).unwrap();
    assert_eq!(scratch.json("back/modules.json"), listed.1);
    assert_eq!(scratch.json("back/1_Pooling/config.json")["pooling_mode_lasttoken"], true);
    assert_eq!(scratch.json("back/sentence_bert_config.json")["max_seq_length"], 100);
}

#[test]
fn yarn_is_read_in_each_spelling_and_comes_back() {
    let yarn =
        json!({"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5, "rope_theta": 500});
    let old = json!({"type": "yarn", "factor": 4.0, "attention_factor": 1.5});
    for config in [
        json!({"rope_parameters": null, "rope_theta": 500, "rope_scaling": old}),
        json!({"rope_parameters": {"rope_theta": 500}, "rope_theta": 1, "rope_scaling": old}),
        json!({"rope_parameters": yarn, "rope_scaling": null}),
        json!({"rope_parameters": {"full_attention": yarn}}),
    ] {
        let scratch = llama(config.clone(), &[]);
        forward(&scratch).unwrap();
        assert_eq!(stored(&scratch, "llama.rope.freq_base"), Some(Value::F32(500.0)), "{config}");
        // 1.5 / (1 + 0.1 ln 4)
        let factor = stored(&scratch, "llama.rope.scaling.attn_factor").unwrap();
        assert!((factor.as_f64().unwrap() - 1.317_373).abs() < 1e-6, "{factor}");

        scratch.convert("m.gguf", "back/", |_| {}).unwrap();
        let back = scratch.json("back/config.json");
        assert_eq!(
            (&back["rope_theta"], &back["rope_scaling"]["factor"]),
            (&json!(500.0), &json!(4.0))
        );
        assert!((back["rope_scaling"]["attention_factor"].as_f64().unwrap() - 1.5).abs() < 1e-6);
    }
}

#[test]
fn rope_settings_that_mean_nothing_are_refused() {
    for (scaling, words) in [
        (json!("yarn"), "not a table"),
        (json!({"type": "yarn", "attention_factor": 1}), "`factor` is null"),
        (json!({"type": "yarn", "attention_factor": 1, "factor": 0}), "too small"),
    ] {
        let error = forward(&llama(json!({ "rope_scaling": scaling }), &[])).unwrap_err();
        assert!(error.message().contains(words), "{error}");
    }
}

#[test]
fn a_number_in_quotes_is_blamed_on_the_config() {
    let error = forward(&llama(json!({"num_hidden_layers": "2"}), &[])).unwrap_err();
    assert_eq!(error.message(), "config.json has numbers in quotes: `num_hidden_layers`");
}

#[test]
fn the_period_of_sliding_layers_is_read_in_each_spelling() {
    let period = |config: Json| -> Result<Option<Value>> {
        let scratch = llama(config, &[]);
        scratch.write("r.toml", "format = 1\nextends = 'llama'\nuse = 'gguf-sliding-layers'");
        let recipe = scratch.path("r.toml");
        scratch.convert("m", "m.gguf", scratch.recipe(recipe.to_str().unwrap(), &[]))?;
        Ok(stored(&scratch, "llama.attention.sliding_window_pattern"))
    };
    let (sliding, full) = ("sliding_attention", "full_attention");
    for (config, number) in [
        (json!({}), None),
        (json!({"sliding_window_pattern": 3}), Some(3)),
        (json!({"sliding_window_pattern": "LLLLG"}), Some(5)),
        (json!({"sliding_window_pattern": 3, "layer_types": [sliding, full]}), Some(2)),
        (json!({"layer_types": [sliding, sliding]}), None),
    ] {
        assert_eq!(period(config.clone()).unwrap(), number.map(Value::U32), "{config}");
    }
    let uneven = period(json!({"layer_types": [full, sliding]})).unwrap();
    assert_eq!(uneven, Some(vec![false, true].into()));
    let error = period(json!({"sliding_window_pattern": 0})).unwrap_err();
    assert!(error.message().contains("is 0"), "{error}");
}
