use serde_json::{Value as Json, json};
use tensorferry_steps::{Adapter, adapter_alone, is_adapter, merge_adapter, merge_wrapped};
use tensorferry_store::DType::{BF16, F16, F32};
use tensorferry_store::Flaw::{Incomplete, Inexact};
use tensorferry_store::{Folder, Model, Tensor, TensorStore};

use crate::{assert_refused, flaws, floats, model, model_with, names, noise, values};

/// An adapter of rank 1 whose scale is 2, unless `settings` say otherwise.
pub(crate) fn adapter(settings: Json, tensors: &[(&str, Tensor)]) -> Model {
    let mut config = json!({"peft_type": "LORA", "r": 1, "lora_alpha": 2});
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let names: Vec<_> =
        tensors.iter().map(|(name, _)| format!("base_model.model.{name}")).collect();
    let named: Vec<_> = names.iter().zip(tensors).map(|(n, (_, t))| (&**n, t.clone())).collect();
    model_with("adapter_config.json", &config, &named)
}

pub(crate) fn square() -> Model {
    model(json!({}), &[("model.fc.weight", floats(&[0.0; 4], &[2, 2]))])
}

pub(crate) fn pair() -> [(&'static str, Tensor); 2] {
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
        ("model.fc.9.norm.weight", &[2], "the base has no `model.fc.9.norm.weight`"),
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
        Adapter::read(&adapter(json!({}), &[&pair()[..], &[whole]].concat()))?.products(&square())
    };
    assert_eq!(with_whole(&[0.0; 4]).unwrap()[0].scale, 2.0);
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

/// `pair`, and these tensors too.
pub(crate) fn pair_and(more: &[(&'static str, Tensor)]) -> Vec<(&'static str, Tensor)> {
    [&pair()[..], more].concat()
}

/// A base for `pair`, with three tokens, and these tensors too.
pub(crate) fn language_model(config: Json, more: &[(&'static str, Tensor)]) -> Model {
    let mut all = json!({"architectures": ["XForCausalLM"], "model_type": "x", "vocab_size": 3});
    all.as_object_mut().unwrap().extend(config.as_object().unwrap().clone());
    let own = [("model.fc.weight", floats(&[0.0; 4], &[2, 2])), (EMBEDDING, table(1.0))];
    model(all, &[&own[..], more].concat())
}

const EMBEDDING: &str = "model.embed_tokens.weight";

fn table(value: f32) -> Tensor {
    floats(&[value; 6], &[3, 2])
}

/// Adds 2 to each value of the embedding, which peft saves too.
fn on_embedding(saved: Tensor) -> Model {
    let a = ("model.embed_tokens.lora_embedding_A", floats(&[1.0; 3], &[1, 3]));
    let b = ("model.embed_tokens.lora_embedding_B", floats(&[1.0; 2], &[2, 1]));
    adapter(json!({}), &[a, b, ("model.embed_tokens.base_layer.weight", saved)])
}

#[test]
fn an_unknown_setting_is_a_flaw_unless_it_is_surely_a_remark() {
    for (settings, is_flaw) in [
        (json!({"unsloth_training_method": "qlora", "_note": 1}), false),
        (json!({"peft_version": "0.22.1", "trained_by": "me"}), false),
        (json!({"next_years_variant": false}), false),
        (json!({"peft_version": "0.22.0", "use_mora": true}), true),
        (json!({"peft_version": "0.23.0", "next_years_variant": 2}), true),
        (json!({"next_years_variant": 2}), true),
    ] {
        let merged = merge_adapter(square(), &adapter(settings.clone(), &pair()), 1.0).unwrap();
        assert_eq!(flaws(&merged) == [(Inexact, "adapter-unknown-setting")], is_flaw, "{settings}");
    }
}

#[test]
fn adalora_has_singular_values_and_its_first_rank() {
    let tensors = [
        ("model.fc.lora_A", floats(&[1.0, 2.0], &[1, 2])),
        ("model.fc.lora_B", floats(&[1.0, 10.0], &[2, 1])),
        ("model.fc.lora_E", floats(&[3.0], &[1, 1])),
        ("model.pruned.lora_A", floats(&[], &[0, 2])),
        ("model.pruned.lora_B", floats(&[], &[2, 0])),
        ("model.pruned.lora_E", floats(&[], &[0, 1])),
    ];
    let pruned = json!({"model.fc.lora_E": [false, true, false, false]});
    let settings = json!({"peft_type": "ADALORA", "init_r": 4, "rank_pattern": pruned});
    let merged = merge_adapter(square(), &adapter(settings, &tensors), 1.0).unwrap();
    for (found, wanted) in values(&merged, "model.fc.weight").iter().zip([1.5, 3.0, 15.0, 30.0]) {
        assert!((found / wanted - 1.0).abs() < 1e-5, "{found}");
    }
}

#[test]
fn values_that_are_not_finite_cannot_be_read() {
    let base = language_model(json!({}), &[("model.norm.weight", noise(F32, &[2]))]);
    for (name, shape, changed) in [
        ("model.fc.lora_A.weight", &[1, 2][..], "model.fc.weight"),
        ("model.fc.lora_B.weight", &[2, 1], "model.fc.weight"),
        ("model.norm.weight", &[2], "model.norm.weight"),
        ("model.embed_tokens.trainable_tokens_delta", &[1, 2], EMBEDDING),
    ] {
        for value in [f32::NAN, f32::NEG_INFINITY] {
            let mut diverged = adapter(json!({"trainable_token_indices": [1]}), &pair());
            diverged.tensors.set(&format!("base_model.model.{name}"), floats(&[1.0, value], shape));
            let merged = merge_adapter(base.clone(), &diverged, 1.0).unwrap();
            assert_refused(merged.tensor(changed).unwrap().to_bytes(), "NaN or infinite");
        }
    }
    assert_refused(
        merge_adapter(base, &adapter(json!({"lora_alpha": 1e300}), &pair()), 1.0),
        "weighed",
    );
}

#[test]
fn a_head_is_tied_by_its_values_whatever_the_config_says() {
    for (config, head) in [(json!({"tie_word_embeddings": true}), 7.0), (json!({}), 1.0)] {
        let base = language_model(config, &[("lm_head.weight", table(head))]);
        let merged = merge_adapter(base, &on_embedding(table(1.0)), 1.0).unwrap();
        assert_eq!(values(&merged, EMBEDDING), [3.0; 6]);
        assert_eq!(values(&merged, "lm_head.weight"), [head; 6]);
        assert_eq!(merged.config().unwrap().unwrap()["tie_word_embeddings"], false);
    }
}

#[test]
fn only_the_embeddings_tokens_reach_a_tied_head_that_has_none() {
    let embedding =
        ("model.embed_tokens.token_adapter.trainable_tokens_delta", floats(&[5.0; 2], &[1, 2]));
    let head = ("lm_head.token_adapter.trainable_tokens_delta", floats(&[6.0; 2], &[1, 2]));
    let merged = |tensors: &[(&'static str, Tensor)]| {
        let settings = json!({"trainable_token_indices": {"embed_tokens": [0], "lm_head": [2]}});
        merge_adapter(language_model(json!({}), &[]), &adapter(settings, tensors), 1.0).unwrap()
    };
    let (first, last) = ([5.0, 5.0, 1.0, 1.0, 1.0, 1.0], [1.0, 1.0, 1.0, 1.0, 6.0, 6.0]);
    for both in [[embedding.clone(), head.clone()], [head.clone(), embedding.clone()]] {
        let both = merged(&both);
        assert_eq!([values(&both, EMBEDDING), values(&both, "lm_head.weight")], [first, last]);
    }
    let only_head = merged(&[head]);
    assert_eq!(
        [values(&only_head, EMBEDDING), values(&only_head, "lm_head.weight")],
        [[1.0; 6], last]
    );
    let tied = merged(&[embedding]);
    assert_eq!(
        (values(&tied, EMBEDDING), tied.get("lm_head.weight").is_none()),
        (first.into(), true)
    );
}

#[test]
fn a_later_adapter_does_not_undo_an_earlier_one_in_silence() {
    let base = language_model(json!({"tie_word_embeddings": false}), &[]);
    let once = merge_adapter(base, &on_embedding(table(1.0)), 1.0).unwrap();
    for (saved, sum, is_flaw) in [(1.0, 5.0, false), (3.0, 5.0, false), (9.0, 11.0, true)] {
        let twice = merge_adapter(once.clone(), &on_embedding(table(saved)), 1.0).unwrap();
        assert_eq!(values(&twice, EMBEDDING), [sum; 6]);
        assert_eq!(flaws(&twice) == [(Incomplete, "adapter-overwrites")], is_flaw);
    }
}

#[test]
fn a_frozen_layer_may_have_been_rounded_as_it_was_loaded() {
    let frozen = floats(&[1e-7, 0.1, 0.2, 0.3, 0.4, 0.5], &[3, 2]);
    let mut base = language_model(json!({"tie_word_embeddings": false}), &[]);
    base.tensors.set(EMBEDDING, frozen.clone());
    for dtype in [F16, BF16] {
        let adapter = Adapter::read(&on_embedding(frozen.cast(dtype).unwrap())).unwrap();
        assert_eq!(adapter.products(&base).unwrap().len(), 1);
    }
}

#[test]
fn a_square_layer_has_its_inputs_first_if_its_namesakes_biases_say_so() {
    let settings = json!({"fan_in_fan_out": false});
    let on_square = pair().map(|(name, tensor)| (name.replace("fc", "c_proj"), tensor));
    let on_square = on_square.each_ref().map(|(name, tensor)| (name.as_str(), tensor.clone()));
    for (fused, expected) in [([2, 6], [2.0, 20.0, 4.0, 40.0]), ([6, 2], [2.0, 4.0, 20.0, 40.0])] {
        let tensors = [
            ("model.c_attn.weight", noise(F32, &fused)),
            ("model.c_attn.bias", noise(F32, &[6])),
            ("model.c_proj.weight", floats(&[0.0; 4], &[2, 2])),
        ];
        let base = model(json!({"model_type": "new"}), &tensors);
        let merged = merge_adapter(base, &adapter(settings.clone(), &on_square), 1.0).unwrap();
        assert_eq!(values(&merged, "model.c_proj.weight"), expected);
    }
}

#[test]
fn square_experts_go_by_the_other_stack_or_else_by_what_is_known() {
    let down = [
        ("experts.lora_A.weight", floats(&[1.0, 2.0, 0.0, 0.0], &[2, 2])),
        ("experts.lora_B.weight", floats(&[1.0, 0.0, 10.0, 0.0], &[2, 2])),
    ];
    let up = [
        ("experts.base_layer.lora_A.weight", noise(F32, &[2, 2])),
        ("experts.base_layer.lora_B.weight", noise(F32, &[4, 2])),
    ];
    let (plain, turned) = ([2.0, 4.0, 20.0, 40.0], [2.0, 20.0, 4.0, 40.0]);
    for (model_type, release, has_up, expected) in [
        ("new", "0.22.0", false, plain),
        ("new", "0.22.0", true, turned),
        ("new", "0.18.1", false, turned),
        ("gpt_oss", "0.22.0", false, turned),
        ("gpt_oss", "0.19.0", false, plain),
    ] {
        let stacks = [
            ("experts.down_proj", floats(&[0.0; 8], &[2, 2, 2])),
            ("experts.gate_up_proj", noise(F32, &[2, 2, 4])),
        ];
        let count = 1 + usize::from(has_up);
        let targets = &["down_proj", "gate_up_proj"][..count];
        let settings = json!({"peft_version": release, "target_parameters": targets});
        let adapter = adapter(settings, &[down.clone(), up.clone()][..count].concat());
        let merged =
            merge_adapter(model(json!({"model_type": model_type}), &stacks), &adapter, 1.0);
        assert_eq!(
            values(&merged.unwrap(), "experts.down_proj")[..4],
            expected,
            "{model_type} {release}"
        );
    }
}

#[test]
fn a_tower_that_the_base_lacks_is_a_flaw_if_it_was_trained() {
    for (value, is_flaw) in [(0.0, false), (0.5, true)] {
        let tower = [
            ("model.visual.fc.lora_A.weight", noise(F32, &[1, 2])),
            ("model.visual.fc.lora_B.weight", floats(&[0.0, value], &[2, 1])),
        ];
        let merged = merge_adapter(square(), &adapter(json!({}), &pair_and(&tower)), 1.0).unwrap();
        assert_eq!(values(&merged, "model.fc.weight"), [2.0, 4.0, 20.0, 40.0]);
        assert_eq!(flaws(&merged) == [(Incomplete, "adapter-part-left-out")], is_flaw);
    }
    let twin = [
        ("vision_model.fc.lora_A.weight", noise(F32, &[1, 2])),
        ("vision_model.fc.lora_B.weight", noise(F32, &[2, 1])),
    ];
    assert_refused(
        merge_adapter(square(), &adapter(json!({}), &pair_and(&twin)), 1.0),
        "two of its layers",
    );
}

#[test]
fn a_wrapped_model_is_merged_by_the_settings_beside_it() {
    let tensors = [
        ("base_model.model.model.fc.base_layer.weight", floats(&[1.0; 4], &[2, 2])),
        ("base_model.model.model.fc.lora_A.mine.weight", floats(&[1.0, 2.0], &[1, 2])),
        ("base_model.model.model.fc.lora_B.mine.weight", floats(&[1.0, 10.0], &[2, 1])),
        ("base_model.model.model.norm.original_module.weight", floats(&[1.0], &[1])),
        ("base_model.model.model.norm.modules_to_save.mine.weight", floats(&[8.0], &[1])),
    ];
    let wrapped = model(json!({}), &tensors);
    assert_refused(merge_wrapped(wrapped.clone()), "alpha is unknown");
    for (file, settings) in [
        ("lora_train_meta.json", json!({"r": 1, "lora_alpha": 2, "task_type": "CAUSAL_LM"})),
        (
            "adapter_config.json",
            json!({"peft_type": "LORA", "r": 1, "lora_alpha": 2, "init_lora_weights": "pissa"}),
        ),
    ] {
        let mut wrapped = wrapped.clone();
        wrapped.files.write(file, settings.to_string());
        let merged = merge_wrapped(wrapped).unwrap();
        assert_eq!(names(&merged), ["model.fc.weight", "model.norm.weight"]);
        assert_eq!(values(&merged, "model.fc.weight"), [3.0, 5.0, 21.0, 41.0]);
        assert_eq!(values(&merged, "model.norm.weight"), [8.0]);
        assert_eq!(
            (merged.files.list("").unwrap(), flaws(&merged)),
            (vec!["config.json".into()], vec![])
        );
    }

    // An adapter has no weights for its layers, or else no name of its own in its tensors' names.
    for kept in [model(json!({}), &tensors[1..]), on_embedding(table(1.0))] {
        assert_eq!(names(&merge_wrapped(kept.clone()).unwrap()), names(&kept));
    }
}
