use serde_json::{Value as Json, json};
use tensorferry_steps::{adapter_alone, is_adapter, low_rank_changes, merge_adapter};
use tensorferry_store::DType::{BF16, F32};
use tensorferry_store::{Model, Tensor, TensorStore};

use crate::{assert_refused, floats, model, model_with, names, noise, values};

/// An adapter of rank 1 whose scale is 2, unless `settings` say otherwise.
pub(crate) fn adapter(settings: Json, tensors: &[(&str, Tensor)]) -> Model {
    let mut config = json!({"peft_type": "LORA", "r": 1, "lora_alpha": 2});
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let names: Vec<_> =
        tensors.iter().map(|(name, _)| format!("base_model.model.{name}")).collect();
    let named: Vec<_> = names.iter().zip(tensors).map(|(n, (_, t))| (&**n, t.clone())).collect();
    model_with("adapter_config.json", &config, &named)
}

fn square() -> Model {
    model(json!({}), &[("model.fc.weight", floats(&[0.0; 4], &[2, 2]))])
}

fn pair() -> [(&'static str, Tensor); 2] {
    [
        ("model.fc.lora_A.weight", floats(&[1.0, 2.0], &[1, 2])),
        ("model.fc.lora_B.weight", floats(&[1.0, 10.0], &[2, 1])),
    ]
}

/// Bases with adapters that between them take every path.
pub(crate) fn samples() -> Vec<(Model, Model)> {
    let tensors = |shapes: &[(&'static str, &[usize])]| -> Vec<_> {
        shapes.iter().map(|(name, shape)| (*name, noise(F32, shape))).collect()
    };
    let base = model(
        json!({"architectures": ["XForCausalLM"], "vocab_size": 9}),
        &tensors(&[
            ("embed_tokens.weight", &[9, 35]),
            ("fc.weight", &[7, 35]),
            ("fc.bias", &[7]),
            ("experts.down_proj", &[2, 5, 19]),
            ("experts.0.gate_proj.weight", &[3, 19]),
            ("experts.0.up_proj.weight", &[3, 19]),
        ]),
    );
    let dora = adapter(
        json!({"r": 3, "use_dora": true, "alpha_pattern": {"f.": 5}}),
        &tensors(&[
            ("embed_tokens.base_layer.weight", &[11, 35]),
            ("embed_tokens.lora_embedding_A", &[3, 11]),
            ("embed_tokens.lora_embedding_B", &[35, 3]),
            ("embed_tokens.lora_magnitude_vector", &[35]),
            ("fc.lora_A.weight", &[3, 35]),
            ("fc.lora_B.weight", &[7, 3]),
            ("fc.lora_B.bias", &[7]),
            ("fc.lora_magnitude_vector", &[7]),
        ]),
    );
    let experts = adapter(
        json!({
            "target_parameters": ["experts.down_proj", "gate_up_proj"],
            "trainable_token_indices": [8, 0],
        }),
        &tensors(&[
            ("embed_tokens.token_adapter.trainable_tokens_delta", &[2, 35]),
            ("experts.lora_A.weight", &[2, 19]),
            ("experts.lora_B.weight", &[5, 2]),
            ("experts.base_layer.lora_A.weight", &[1, 19]),
            ("experts.base_layer.lora_B.weight", &[6, 1]),
        ]),
    );
    vec![(base.clone(), dora), (base, experts)]
}

#[test]
fn the_product_is_scaled_and_turned_as_the_config_says() {
    for (settings, weight, expected) in [
        (json!({}), 1.0, [2.0, 4.0, 20.0, 40.0]),
        (json!({}), -0.5, [-1.0, -2.0, -10.0, -20.0]),
        (json!({"fan_in_fan_out": true}), 1.0, [2.0, 20.0, 4.0, 40.0]),
        (json!({"alpha_pattern": {"c": 9, "f.": 1, "fc": 7}}), 1.0, [1.0, 2.0, 10.0, 20.0]),
    ] {
        let merged = merge_adapter(square(), &adapter(settings, &pair()), weight).unwrap();
        assert_eq!(values(&merged, "model.fc.weight"), expected);
    }
}

#[test]
fn two_adapters_are_rounded_once() {
    let one = Tensor::from_bytes([0x80, 0x3f], BF16, &[1, 1]).unwrap();
    // Each adds three eighths of the step from 1 to the next bf16.
    let small = adapter(
        json!({}),
        &[
            ("fc.lora_A.weight", floats(&[3.0 / 2048.0], &[1, 1])),
            ("fc.lora_B.weight", floats(&[1.0], &[1, 1])),
        ],
    );
    let once = merge_adapter(model(json!({}), &[("fc.weight", one)]), &small, 1.0).unwrap();
    assert_eq!(values(&once.clone().rounded(None).unwrap(), "fc.weight"), [1.0]);
    let twice = merge_adapter(once, &small, 1.0).unwrap().rounded(None).unwrap();
    assert_eq!(twice.tensors.tensor("fc.weight").unwrap().dtype(), BF16);
    assert_eq!(values(&twice, "fc.weight"), [1.0 + 1.0 / 128.0]);
}

#[test]
fn a_tie_is_undone_only_if_its_sides_come_to_differ() {
    let [(base, apart), (_, together)] = &samples()[..] else { unreachable!() };
    let untied = merge_adapter(base.clone(), apart, 1.0).unwrap();
    let config = untied.config().unwrap().unwrap();
    assert_eq!(
        (&config["tie_word_embeddings"], &config["vocab_size"]),
        (&json!(false), &json!(11))
    );
    let grown = values(apart, "base_model.model.embed_tokens.base_layer.weight");
    assert_eq!(values(&untied, "lm_head.weight"), grown);

    let tied = merge_adapter(base.clone(), together, 1.0).unwrap();
    assert_eq!(names(&tied), names(base));
    assert_eq!(tied.config().unwrap(), base.config().unwrap());
}

#[test]
fn what_is_not_known_or_does_not_fit_is_refused_by_name() {
    for (settings, cause) in [
        (json!({"peft_type": "IA3"}), "IA3"),
        (json!({"use_qalora": true}), "`use_qalora`"),
        (json!({"layer_replication": [[0, 1]]}), "`layer_replication`"),
        (json!({"next_years_variant": 2}), "`next_years_variant`"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "pissa"),
        (json!({"rank_pattern": {"(?!x)": 1}}), "`(?!x)`"),
        (json!({"r": 8}), "its rank is 1"),
        (json!({"use_dora": true}), "lora_magnitude_vector"),
    ] {
        assert_refused(merge_adapter(square(), &adapter(settings, &pair()), 1.0), cause);
    }
    for (extra, shape, cause) in [
        ("model.other.lora_A.weight", &[1, 2][..], "`model.other` lacks"),
        ("model.fc.lora_E", &[1, 1], "lora_E"),
        ("model.layers.9.norm.weight", &[2], "the base has no `model.layers.9.norm.weight`"),
        ("model.fc.base_layer.weight", &[3, 2], "[3, 2]"),
    ] {
        let tensors = [&pair()[..], &[(extra, noise(F32, shape))]].concat();
        assert_refused(merge_adapter(square(), &adapter(json!({}), &tensors), 1.0), cause);
    }
}

#[test]
fn a_name_without_its_containers_must_be_unique() {
    let zeros = floats(&[0.0; 4], &[2, 2]);
    let bare = model(json!({}), &[("fc.weight", zeros.clone())]);
    assert_eq!(
        names(&merge_adapter(bare, &adapter(json!({}), &pair()), 1.0).unwrap()),
        ["fc.weight"]
    );
    let two = [("language_model.fc.weight", zeros.clone()), ("vision_model.fc.weight", zeros)];
    assert_refused(
        merge_adapter(model(json!({}), &two), &adapter(json!({}), &pair()), 1.0),
        "any of",
    );
}

#[test]
fn only_products_are_handed_on() {
    let with_whole = |values| {
        let whole = ("model.fc.base_layer.weight", floats(values, &[2, 2]));
        low_rank_changes(&square(), &adapter(json!({}), &[&pair()[..], &[whole]].concat()))
    };
    assert_eq!(with_whole(&[0.0; 4]).unwrap().changes[0].scale, 2.0);
    assert_refused(with_whole(&[0.0, 0.0, 0.0, 1.0]), "model.fc.weight");
}

#[test]
fn an_adapter_alone_names_its_base() {
    let alone = adapter(json!({"base_model_name_or_path": "owner/name"}), &pair());
    assert!(is_adapter(&alone).unwrap());
    assert!(adapter_alone(&alone).help().unwrap().contains("base = hf://owner/name"));
    let merged = model_with("adapter_config.json", &json!({}), &[("fc.weight", noise(F32, &[2]))]);
    assert!(!is_adapter(&merged).unwrap());
}
