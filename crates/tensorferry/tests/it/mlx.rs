//! The target for MLX. `tests/interop/test_mlx.py` runs its folders in mlx-lm.

use serde_json::{Value as Json, json};
use tensorferry::targets::Mlx;
use tensorferry::{
    ConvertOptions, DType, DiffOptions, InspectOptions, Report, Result, TensorMap, TensorStore,
};

use crate::{Scratch, has_code, model, random, says};

const QWEN3_MOE: &str = "model.embed_tokens.weight 96 128, lm_head.weight 96 128
    model.norm.weight 128, model.layers.#.input_layernorm.weight 128
    model.layers.#.post_attention_layernorm.weight 128
    model.layers.#.self_attn.q_proj.weight 128 128, model.layers.#.self_attn.o_proj.weight 128 128
    model.layers.#.self_attn.k_proj.weight 64 128, model.layers.#.self_attn.v_proj.weight 64 128
    model.layers.#.self_attn.q_norm.weight 32, model.layers.#.self_attn.k_norm.weight 32
    model.layers.#.mlp.gate.weight 2 128
    model.layers.#.mlp.experts.0.gate_proj.weight 96 128, model.layers.#.mlp.experts.1.gate_proj.weight 96 128
    model.layers.#.mlp.experts.0.up_proj.weight 96 128, model.layers.#.mlp.experts.1.up_proj.weight 96 128
    model.layers.#.mlp.experts.0.down_proj.weight 128 96, model.layers.#.mlp.experts.1.down_proj.weight 128 96";
const Q: &str = "model.layers.0.self_attn.q_proj";

/// A Qwen3-MoE in `model/`, with `settings` on top of its config.
fn scratch_with(settings: Json, edit: impl FnOnce(&mut TensorMap)) -> Scratch {
    let mut config = json!({
        "model_type": "qwen3_moe", "vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 2,
        "num_experts_per_tok": 2, "moe_intermediate_size": 96,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    });
    let Json::Object(settings) = settings else { panic!("the settings are a table") };
    config.as_object_mut().unwrap().extend(settings);
    let (scratch, mut tensors) = (Scratch::new(), model(2, QWEN3_MOE));
    edit(&mut tensors);
    scratch.write("model/config.json", config.to_string());
    scratch.save(&tensors, "model/model.safetensors");
    scratch
}

fn scratch() -> Scratch {
    scratch_with(json!({}), |_| {})
}

fn to_mlx(
    scratch: &Scratch,
    dtype: Option<&str>,
    edit: impl FnOnce(&mut ConvertOptions),
) -> Result<Report> {
    scratch.convert("model", "mlx/", |options| {
        options.target = Some(&Mlx);
        options.dtype = dtype.map(str::to_owned);
        edit(options);
    })
}

fn stored(scratch: &Scratch, name: &str) -> Option<(DType, Vec<usize>)> {
    scratch.open("mlx").get(name).map(|tensor| (tensor.dtype(), tensor.shape().to_vec()))
}

fn edit_config(scratch: &Scratch, edit: impl FnOnce(&mut Json)) {
    let mut config = scratch.json("mlx/config.json");
    edit(&mut config);
    scratch.write("mlx/config.json", config.to_string());
}

/// The error of the folder's `q_proj`, relative to the original's norm.
fn error(scratch: &Scratch) -> f64 {
    let (model, mlx) = (scratch.open("model"), scratch.open("mlx"));
    let diff = tensorferry::diff(&model, &mlx, &DiffOptions::default()).unwrap();
    assert!(diff.only_in_a.is_empty() && diff.only_in_b.is_empty(), "{:?}", diff.notices);
    let name = format!("{Q}.weight");
    let norm = crate::values(&model, &name).iter().map(|x| x * x).sum::<f32>().sqrt();
    diff.tensors.iter().find(|it| it.name == name).unwrap().l2.unwrap() / f64::from(norm)
}

#[test]
fn each_type_has_its_tensors_and_its_entry() {
    let scratch = scratch();
    for (dtype, mode, bits, group, most) in [
        ("int2", "affine", 2, 64, 0.3),
        ("int3", "affine", 3, 64, 0.15),
        ("int4", "affine", 4, 64, 0.07),
        ("int5", "affine", 5, 64, 0.035),
        ("int6", "affine", 6, 64, 0.018),
        ("int8", "affine", 8, 64, 0.007),
        ("mxfp4", "mxfp4", 4, 32, 0.15),
        ("nvfp4", "nvfp4", 4, 16, 0.12),
        ("mxfp8", "mxfp8", 8, 32, 0.03),
    ] {
        to_mlx(&scratch, Some(dtype), |_| {}).unwrap();
        let part = |name: &str| stored(&scratch, &format!("{Q}.{name}"));
        let scales =
            (if mode == "affine" { DType::BF16 } else { DType::U8 }, vec![128, 128 / group]);
        assert_eq!(part("weight"), Some((DType::U32, vec![128, 4 * bits])), "{dtype}");
        assert_eq!(part("scales").as_ref(), Some(&scales));
        assert_eq!(part("biases"), Some(scales).filter(|_| mode == "affine"));
        assert_eq!(stored(&scratch, "model.norm.weight"), Some((DType::BF16, vec![128])));

        let config = scratch.json("mlx/config.json");
        let mut expected = json!({"group_size": group, "bits": bits, "mode": mode});
        for layer in (0..2).filter(|_| dtype != "int8") {
            expected[format!("model.layers.{layer}.mlp.gate")] =
                json!({"group_size": 64, "bits": 8, "mode": "affine"});
        }
        assert_eq!([&config["quantization"], &config["quantization_config"]], [&expected; 2]);
        assert!(error(&scratch) < most, "{dtype} is off by {}", error(&scratch));
    }
}

#[test]
fn rows_that_are_not_whole_groups_stay_plain() {
    let (scratch, down) = (scratch(), "model.layers.0.mlp.switch_mlp.down_proj.weight");
    assert!(has_code(&to_mlx(&scratch, Some("int4"), |_| {}).unwrap(), "uneven-rows"));
    assert_eq!(stored(&scratch, down), Some((DType::BF16, vec![2, 128, 96])));
    to_mlx(&scratch, Some("int4"), |options| options.group_size = Some(32)).unwrap();
    assert_eq!(stored(&scratch, down), Some((DType::U32, vec![2, 128, 12])));
}

#[test]
fn the_config_has_the_keys_that_mlx_lm_requires() {
    let scratch = scratch();
    to_mlx(&scratch, None, |_| {}).unwrap();
    let config = scratch.json("mlx/config.json");
    for (key, value) in [
        ("rope_theta", json!(500.0)),
        ("num_experts", json!(2)),
        ("head_dim", json!(32)),
        ("norm_topk_prob", json!(false)),
        ("mlp_only_layers", json!([])),
        ("tie_word_embeddings", json!(false)),
        ("quantization", Json::Null),
    ] {
        assert_eq!(config[key], value, "{key}");
    }
    assert_eq!(scratch.open("mlx").metadata().get("format"), Some(&"mlx".into()));
}

#[test]
fn patterns_choose_types() {
    let scratch = scratch();
    let types =
        [("*.0.*.q_proj.weight", "int3"), ("*.q_proj.weight", "mxfp8"), ("lm_head.*", "bf16")];
    to_mlx(&scratch, Some("int4"), |options| {
        options.tensor_types = types.map(|(names, to)| (names.to_owned(), to.to_owned())).to_vec();
    })
    .unwrap();
    let entries = &scratch.json("mlx/config.json")["quantization"];
    assert_eq!([&entries["bits"], &entries[Q]["bits"]], [4, 3]);
    assert_eq!(entries["model.layers.1.self_attn.q_proj"]["mode"], "mxfp8");
    assert_eq!(stored(&scratch, "lm_head.weight"), Some((DType::BF16, vec![96, 128])));
}

#[test]
fn a_target_size_is_nearly_filled_or_refused() {
    let scratch = scratch();
    for size in [140_000, 200_000] {
        to_mlx(&scratch, None, |options| options.target_size = Some(size)).unwrap();
        let written = scratch.path("mlx/model.safetensors").metadata().unwrap().len();
        assert!((size * 9 / 10..=size).contains(&written), "{written} bytes for {size}");
        assert!(error(&scratch) < 0.3);
    }
    assert!(to_mlx(&scratch, None, |options| options.target_size = Some(40_000)).is_err());
}

#[test]
fn the_bytes_do_not_depend_on_the_threads() {
    let scratch = scratch();
    let files = [1, 2, 5].map(|threads| {
        to_mlx(&scratch, Some("int3"), |options| {
            options.writer = options.writer.clone().threads(threads);
        })
        .unwrap();
        std::fs::read(scratch.path("mlx/model.safetensors")).unwrap()
    });
    assert!(files[0] == files[1] && files[0] == files[2]);
}

#[test]
fn a_head_that_is_stored_twice_is_tied_only_if_it_is_the_same() {
    for is_same in [true, false] {
        let scratch = scratch_with(json!({"tie_word_embeddings": true}), |tensors| {
            if is_same {
                tensors.retain(|name, _| name != "lm_head.weight");
                let copy = random("model.embed_tokens.weight", &[96, 128]);
                tensors.insert("lm_head.weight", copy).unwrap();
            }
        });
        to_mlx(&scratch, None, |_| {}).unwrap();
        assert_eq!(stored(&scratch, "lm_head.weight").is_none(), is_same);
        assert_eq!(scratch.json("mlx/config.json")["tie_word_embeddings"], is_same);
    }
}

#[test]
fn settings_that_mlx_lm_ignores_are_inexact() {
    for (settings, words) in [
        (json!({"rope_scaling": {"type": "yarn", "factor": 4.0}}), "no `yarn` rope"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"hidden_act": "gelu"}), "with silu"),
        (json!({"use_sliding_window": true, "sliding_window": 128}), "beyond 128 tokens"),
        (json!({"is_causal": false}), "both directions"),
    ] {
        let scratch = scratch_with(settings, |_| {});
        let error = to_mlx(&scratch, None, |_| {}).unwrap_err();
        assert!(error.message().contains(words), "{error}");
        assert!(!scratch.path("mlx").exists());
        assert!(says(&to_mlx(&scratch, None, |it| it.allow_inexact = true).unwrap(), words));
    }
}

#[test]
fn what_mlx_lm_could_not_load_is_refused() {
    let with = |name: &str| {
        scratch_with(json!({}), |tensors| tensors.insert(name, random(name, &[128])).unwrap())
    };
    let lacking =
        scratch_with(json!({}), |it| it.retain(|name, _| !name.contains("1.self_attn.v_")));
    let configured = |settings| scratch_with(settings, |_| {});
    for (scratch, words) in [
        (with("model.layers.0.stray"), "model.layers.0.stray"),
        (with("model.layers.2.input_layernorm.weight"), "model.layers.2.input_layernorm"),
        (with("model.layers.0.self_attn.q_proj.bias"), "have biases"),
        (lacking, "model.layers.1.self_attn.v_proj.weight"),
        (configured(json!({"head_dim": 64})), "mis-shaped"),
        (configured(json!({"model_type": "bloom"})), "mlx-lm may lack it"),
        (configured(json!({"architectures": ["Qwen3MoeForSequenceClassification"]})), "next token"),
    ] {
        let error = to_mlx(&scratch, Some("int4"), |_| {}).unwrap_err();
        assert!(error.message().contains(words), "{error}");
    }
    let error = to_mlx(&scratch(), Some("int4"), |it| it.group_size = Some(48)).unwrap_err();
    assert!(error.to_string().contains("128"), "{error}");
}

#[test]
fn an_adapter_that_was_trained_under_a_misread_config_is_inexact() {
    let scratch = crate::adapters::base_and_adapter();
    let mlx = |options: &mut ConvertOptions| options.target = tensorferry::targets::named("mlx");
    scratch.convert("base", "mlx/", mlx).unwrap();
    let as_mlxs = |options: &mut ConvertOptions| {
        mlx(options);
        options.base = Some(scratch.path("base"));
    };
    scratch.convert("adapter", "native/", as_mlxs).unwrap();
    let merge =
        |adapter| scratch.convert("mlx", "out/", |it| it.lora = vec![scratch.path(adapter)]);
    merge("native").unwrap();

    let mut config = scratch.json("mlx/config.json");
    config["rope_theta"] = Json::Null;
    config["rope_parameters"] = json!({"rope_type": "default", "rope_theta": 5e5});
    scratch.write("mlx/config.json", config.to_string());
    assert!(crate::has_code(&merge("adapter").unwrap(), "check:misread"));
    assert!(merge("native").unwrap_err().message().contains("was trained on it"));
}

#[test]
fn a_quantised_folder_needs_a_dtype_to_come_back() {
    let scratch = scratch();
    to_mlx(&scratch, Some("int4"), |_| {}).unwrap();
    let error = scratch.convert("mlx", "back/", |_| {}).unwrap_err();
    assert!(error.help().unwrap().contains("options.dtype = bf16"), "{error}");
    scratch.convert("mlx", "copy/", scratch.recipe("none", &[])).unwrap();
    assert_eq!(scratch.json("copy/config.json")["quantization"]["bits"], 4);
}

#[test]
fn a_layer_without_an_entry_is_inferred_or_refused() {
    // 8 bits in groups of 64 are as many as 4 in groups of 128.
    for (group_size, is_known) in [(64, true), (128, false)] {
        let scratch = scratch();
        to_mlx(&scratch, Some("int4"), |options| options.group_size = Some(group_size)).unwrap();
        edit_config(&scratch, |it| {
            it["quantization"] = json!({"bits": 4, "group_size": group_size})
        });
        match scratch.convert("mlx", "back/", |options| options.dtype = Some("f32".into())) {
            Ok(_) => assert!(is_known),
            Err(error) => assert!(!is_known && error.message().contains("mlp.gate"), "{error}"),
        }
    }
}

#[test]
fn a_tower_in_mlxs_layout_is_not_lost_in_silence() {
    let scratch = scratch();
    to_mlx(&scratch, None, |_| {}).unwrap();
    // As mlx-vlm saves it.
    let (mlx, mut tensors) =
        (scratch.open("mlx"), model(1, "vision_tower.patch_embed.weight 8 2 2 3"));
    for (name, tensor) in &mlx.tensors {
        tensors.insert(format!("language_model.{name}"), tensor.clone()).unwrap();
    }
    tensors.metadata_mut().insert("format", "mlx");
    let text = scratch.json("mlx/config.json");
    let config = json!({"model_type": "qwen3_vl_moe", "text_config": text, "vision_config": {}});
    scratch.write("vlm/config.json", config.to_string());
    scratch.save(&tensors, "vlm/model.safetensors");

    let error = scratch.convert("vlm", "back/", |_| {}).unwrap_err();
    assert!(error.message().contains("vision_tower"), "{error}");
    scratch.convert("vlm", "back/", |options| options.allow_incomplete = true).unwrap();
    let (model, back) = (scratch.open("model"), scratch.open("back"));
    let mut options = DiffOptions::default();
    options.atol = Some(0.0);
    assert!(tensorferry::diff(&model, &back, &options).unwrap().same);
    assert_eq!(scratch.json("back/config.json")["model_type"], "qwen3_moe");
    let inspection =
        tensorferry::inspect(&scratch.open("vlm"), &InspectOptions::default()).unwrap();
    assert!(inspection.notices.iter().any(|notice| notice.code() == "layout-kept"));
}

#[test]
fn inspect_gives_the_models_tensors_and_the_stored_size() {
    let scratch = scratch();
    to_mlx(&scratch, Some("int4"), |_| {}).unwrap();
    let [model, mlx, file] = ["model", "mlx", "mlx/model.safetensors"]
        .map(|path| tensorferry::inspect(&scratch.open(path), &InspectOptions::default()).unwrap());
    assert_eq!((mlx.parameters, mlx.tensors.len()), (model.parameters, model.tensors.len()));
    assert_eq!((mlx.bytes, mlx.quantisation.as_deref()), (file.bytes, Some("mlx (4-bit)")));
    assert!(file.tensors.iter().any(|tensor| tensor.name.ends_with("switch_mlp.up_proj.scales")));
}
