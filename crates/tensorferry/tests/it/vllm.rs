//! Folders for vLLM: which layers are quantised, what the config says, and what is refused.

use std::fs;

use serde_json::{Value as Json, json};
use tensorferry::{ConvertOptions, DType, Report, Result, TensorMap, TensorStore, targets};

use crate::{Scratch, has_code, model, says, values};

const ATTENTION: &str = "model.embed_tokens.weight 64 128, model.norm.weight 128
    model.layers.#.self_attn.q_proj.weight 128 128, model.layers.#.self_attn.k_proj.weight 128 128
    model.layers.#.self_attn.v_proj.weight 128 128, model.layers.#.self_attn.o_proj.weight 128 128";
const EXPERTS: &str = "model.layers.#.mlp.gate.weight 2 128
    model.layers.#.mlp.experts.gate_up_proj 2 256 128, model.layers.#.mlp.experts.down_proj 2 128 128";

/// A model of two layers in `in`, whose config has these keys too.
fn with_model(model_type: &str, keys: Json, lines: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    let mut config = json!({"model_type": model_type, "hidden_size": 128, "num_hidden_layers": 2});
    config.as_object_mut().unwrap().extend(keys.as_object().cloned().unwrap_or_default());
    scratch.write("in/config.json", config.to_string());
    save_as(&scratch, &model(2, &lines.join("\n")), DType::BF16);
    scratch
}

fn save_as(scratch: &Scratch, tensors: &TensorMap, dtype: DType) {
    let mut tensors = tensors.clone();
    for (_, tensor) in tensors.iter_mut() {
        *tensor = tensor.cast(dtype).unwrap();
    }
    let _ = fs::remove_file(scratch.path("in/model.safetensors"));
    scratch.save(&tensors, "in/model.safetensors");
}

/// These models have only the layers that a test is about.
fn options(dtype: &str) -> impl FnOnce(&mut ConvertOptions) {
    move |options| {
        (options.target, options.dtype) = (targets::named("vllm"), Some(dtype.into()));
        options.allow_incomplete = true;
    }
}

fn convert_with(
    scratch: &Scratch,
    dtype: &str,
    edit: impl FnOnce(&mut ConvertOptions),
) -> Result<Report> {
    let _ = fs::remove_dir_all(scratch.path("out"));
    scratch.convert("in", "out/", |all| {
        options(dtype)(all);
        edit(all);
    })
}

fn convert(scratch: &Scratch, dtype: &str) -> Report {
    convert_with(scratch, dtype, |_| {}).unwrap()
}

fn types(pairs: &[(&str, &str)]) -> impl FnOnce(&mut ConvertOptions) {
    let pairs = pairs.iter().map(|&(pattern, dtype)| (pattern.into(), dtype.into())).collect();
    |options| options.tensor_types = pairs
}

/// The modules of the first layer that have scales.
fn quantised(scratch: &Scratch) -> String {
    let out = scratch.open("out");
    let modules = out.names().filter_map(|name| name.strip_suffix(".weight_scale"));
    let mut modules: Vec<_> = modules.filter_map(|it| it.strip_prefix("model.layers.0.")).collect();
    modules.sort_unstable();
    modules.join(" ")
}

fn settings(scratch: &Scratch) -> Json {
    scratch.json("out/config.json")["quantization_config"].take()
}

#[track_caller]
fn assert_refused(scratch: &Scratch, result: Result<Report>, words: &str) {
    let error = result.unwrap_err();
    assert!(error.message().contains(words), "{error}");
    assert!(!scratch.path("out").exists());
}

#[test]
fn towers_routers_and_prediction_layers_stay_plain() {
    let plain =
        "model.visual.blocks.#.mlp.up_proj.weight 128 128, mtp.layers.0.o_proj.weight 128 128
        model.layers.2.eh_proj.weight 128 256, model.layers.2.self_attn.o_proj.weight 128 128
        model.layers.#.self_attn.indexer.wk.weight 128 128, lm_head.weight 64 128";
    let scratch = with_model("deepseek_v3", json!({}), &[ATTENTION, EXPERTS, plain]);
    let report = convert(&scratch, "fp8");
    let out = scratch.open("out");
    assert_eq!(out.names().filter(|name| name.ends_with("_scale")).count(), 2 * (4 + 2 * 3));
    assert!(!has_code(&report, "transformers-misreads-experts"));

    let settings = settings(&scratch);
    assert_eq!(settings["config_groups"]["group_0"]["targets"], json!(["Linear"]));
    let mut ignore: Vec<String> = serde_json::from_value(settings["ignore"].clone()).unwrap();
    ignore.sort_unstable();
    let named = [r"(gate|router)$", r"eh_proj$", r"layers\.2(\..*)?$", r"mtp(\..*)?$"];
    let named = named.into_iter().chain([r"visual(\..*)?$", "wk$"]);
    let mut expected = vec!["lm_head".to_owned()];
    expected.extend(named.map(|it| format!(r"re:(.*\.)?{it}")));
    expected.push(r"re:\D*$".to_owned());
    assert_eq!(ignore, expected);
}

#[test]
fn prediction_layers_are_ignored_under_the_numbers_that_vllm_gives_them() {
    let lines = [ATTENTION, "model.mtp_block.0.self_attn.o_proj.weight 128 128"];
    let scratch = with_model("ernie4_5_moe", json!({"num_nextn_predict_layers": 1}), &lines);
    convert(&scratch, "fp8");
    let ignore = settings(&scratch)["ignore"].take();
    assert!(
        ignore.as_array().unwrap().contains(&json!(r"re:(.*\.)?layers\.2(\..*)?$")),
        "{ignore}"
    );
}

#[test]
fn the_parts_of_a_fused_matrix_share_a_type_and_a_global_scale() {
    let scratch = with_model("llama", json!({}), &[ATTENTION]);
    let mut tensors = model(2, ATTENTION);
    let key = "model.layers.0.self_attn.k_proj.weight";
    tensors.set(key, tensors.tensor(key).unwrap().affine(4.0, 0.0).unwrap());
    save_as(&scratch, &tensors, DType::BF16);
    convert_with(&scratch, "nvfp4", types(&[("*.1.*.v_proj.*", "fp8")])).unwrap();
    let out = scratch.open("out");
    let global = |part| {
        values(&out, &format!("model.layers.0.self_attn.{part}_proj.weight_global_scale"))[0]
    };
    assert_eq!(["q", "k", "v", "o"].map(|it| global(it).round()), [672.0, 672.0, 672.0, 2688.0]);

    let settings = settings(&scratch);
    assert_eq!(settings["format"], "mixed-precision");
    let fused = r"re:(.*\.)?layers\.1\.(.*\.)?(qkv_proj|q_proj|k_proj|v_proj)$";
    assert_eq!(settings["config_groups"]["group_1"]["targets"], json!([fused]));

    let apart = types(&[("*.q_proj.*", "int8"), ("*.k_proj.*", "fp8")]);
    assert_refused(&scratch, convert_with(&scratch, "int4", apart), "one type");
}

#[test]
fn a_part_that_a_recipe_keeps_plain_keeps_its_matrix_plain() {
    let scratch = with_model("llama", json!({}), &[ATTENTION]);
    let recipe = "format = 1\nextends = 'vllm'\n[vars]\nplain_layers = \"['*.k_proj.weight']\"";
    scratch.write("mine.toml", recipe);
    let path = scratch.path("mine.toml");
    convert_with(&scratch, "fp8", scratch.recipe(path.to_str().unwrap(), &[])).unwrap();
    assert_eq!(quantised(&scratch), "self_attn.o_proj");
}

#[test]
fn stacked_experts_are_taken_apart_in_each_layout() {
    let transposed = "model.layers.#.feed_forward.experts.gate_up_proj 2 128 64
        model.layers.#.feed_forward.experts.down_proj 2 32 128";
    let granite = "model.layers.#.block_sparse_moe.input_linear.weight 2 256 128
        model.layers.#.block_sparse_moe.output_linear.weight 2 128 128";
    // The second expert's up matrix, and where its element (1, 2) was.
    for (kind, lines, up, place) in [
        ("qwen3_moe", EXPERTS, "mlp.experts.1.up_proj", (256 + 128 + 1) * 128 + 2),
        ("mixtral", EXPERTS, "block_sparse_moe.experts.1.w3", (256 + 128 + 1) * 128 + 2),
        ("granitemoe", granite, "block_sparse_moe.experts.1.up_proj", (256 + 128 + 1) * 128 + 2),
        ("llama4_text", transposed, "feed_forward.experts.1.up_proj", (128 + 2) * 64 + 32 + 1),
    ] {
        let scratch = with_model(kind, json!({}), &[lines]);
        convert(&scratch, "f32");
        let source = scratch.open("in");
        let is_stack = |name: &&str| name.contains("gate_up") || name.contains("input_linear");
        let stack = source.names().filter(is_stack).min().unwrap();
        let stack: Vec<f32> =
            source.tensor(stack).unwrap().cast(DType::F32).unwrap().to_vec().unwrap();
        let found = values(&scratch.open("out"), &format!("model.layers.0.{up}.weight"));
        assert_eq!(found[128 + 2], stack[place], "{kind}");
    }
}

#[test]
fn transformers_faults_with_experts_are_told() {
    let scratch = with_model("qwen3_moe", json!({}), &[ATTENTION, EXPERTS]);
    assert!(says(&convert(&scratch, "nvfp4"), "without their global scale"));
    assert!(says(&convert(&scratch, "fp8_block"), "cannot load routed experts in fp8_block"));
    assert!(!says(&convert(&scratch, "int4"), "transformers"));
    for (pattern, words) in [("*.experts.*", "are plain"), ("*.1.mlp.experts.*", "have several")] {
        let report = convert_with(&scratch, "int4", types(&[(pattern, "bf16")])).unwrap();
        assert!(says(&report, words), "{pattern}");
    }
}

#[test]
fn a_type_is_kept_from_the_weights_that_vllm_would_misread_in_it() {
    let qkv = "model.layers.#.query_key_value.weight 384 128, model.layers.#.dense.weight 128 128";
    let phi = "model.layers.#.qkv_proj.weight 256 128, model.layers.#.o_proj.weight 128 128";
    let narrow =
        "model.layers.#.experts.0.up_proj.weight 128 192, model.layers.#.o_proj.weight 192 192
        model.layers.#.experts.0.down_proj.weight 192 128";
    let heads = json!({"num_attention_heads": 2, "num_key_value_heads": 1});
    for (kind, lines, dtype, expected) in [
        ("bloom", qkv, "int4", "dense"),
        ("bloom", qkv, "fp8", "dense query_key_value"),
        ("falcon", qkv, "fp8_block", "dense"),
        ("falcon", qkv, "int4", "dense query_key_value"),
        ("llama4_text", ATTENTION, "fp8_block", "self_attn.o_proj"),
        ("phi3", phi, "fp8_block", "o_proj"),
        ("qwen3_moe", narrow, "int8", "o_proj"),
        ("qwen3_moe", narrow, "mxfp4", "experts.0.down_proj experts.0.up_proj o_proj"),
    ] {
        let scratch = with_model(kind, heads.clone(), &[lines]);
        assert!(has_code(&convert(&scratch, dtype), "uneven-rows") != expected.contains(' '));
        assert_eq!(quantised(&scratch), expected, "{kind} {dtype}");
    }
}

#[test]
fn the_config_the_scales_and_the_plain_matrices_have_one_float() {
    let keys = json!({"torch_dtype": "float32", "text_config": {"dtype": "float32"}});
    let scratch = with_model("llama", keys, &[ATTENTION]);
    for (source, dtype, half, name) in [
        (DType::F16, "fp8", DType::F16, "float16"),
        (DType::F16, "int4", DType::F16, "float16"),
        (DType::F16, "mxfp4", DType::BF16, "bfloat16"),
        (DType::F32, "fp8", DType::BF16, "bfloat16"),
        (DType::F32, "int4", DType::BF16, "bfloat16"),
    ] {
        save_as(&scratch, &model(2, ATTENTION), source);
        let report = convert(&scratch, dtype);
        assert_eq!(has_code(&report, "plain-matrices-rounded"), source != half);
        let (config, out) = (scratch.json("out/config.json"), scratch.open("out"));
        assert_eq!([&config["torch_dtype"], &config["text_config"]["dtype"]], [name; 2]);
        assert_eq!(out.tensor("model.embed_tokens.weight").unwrap().dtype(), half);
        let scales = out.tensor("model.layers.0.self_attn.o_proj.weight_scale").unwrap();
        assert!([half, DType::U8].contains(&scales.dtype()), "{source} {dtype}");
    }
    let mixed = convert_with(&scratch, "f16", types(&[("*.o_proj.*", "mxfp4")]));
    assert_refused(&scratch, mixed, "cannot run in f16");
}

#[test]
fn what_vllm_would_not_load_is_refused() {
    for (kind, keys, dtype, words) in [
        ("jamba", json!({}), "bf16", "does not run"),
        ("gpt2", json!({}), "fp8", "Conv1D"),
        ("gpt_oss", json!({}), "int4", "published MXFP4"),
        ("novel", json!({}), "fp8", "which layers of this novel"),
        ("novel_vl", json!({"text_config": {"model_type": "llama"}}), "fp8", "of this novel_vl"),
    ] {
        let scratch = with_model(kind, keys, &[ATTENTION]);
        assert_refused(&scratch, convert_with(&scratch, dtype, |_| {}), words);
    }
    let scratch = with_model("llama", json!({}), &[ATTENTION]);
    let group = convert_with(&scratch, "int4", |options| options.group_size = Some(16));
    assert_refused(&scratch, group, "groups of 16");
    assert_refused(&scratch, scratch.convert("in", "out.safetensors", options("fp8")), "a folder");
    let scratch = with_model("llama", json!({}), &["model.layers.#.mlp.up_proj.weight 64 96"]);
    assert_refused(&scratch, convert_with(&scratch, "int4", |_| {}), "no int4 for the shapes");
}

#[test]
fn an_unknown_model_goes_by_its_names_only_if_they_cover_most_of_it() {
    let trust =
        |options: &mut ConvertOptions| options.set = vec![("is_known".into(), "true".into())];
    let scratch = with_model("novel", json!({}), &[ATTENTION]);
    convert(&scratch, "bf16");
    convert_with(&scratch, "fp8", trust).unwrap();
    assert_eq!(quantised(&scratch).split(' ').count(), 4);

    let scratch =
        with_model("novel", json!({}), &[ATTENTION, "model.layers.#.ffn.weight 1024 128"]);
    assert_refused(&scratch, convert_with(&scratch, "fp8", trust), "layers.{0..1}.ffn.weight");
}

#[test]
fn parts_equal_one_run_and_shards_open_again() {
    let scratch = with_model("qwen3_moe", json!({}), &[ATTENTION, EXPERTS]);
    let write = |output, part| {
        let sharded = |all: &mut ConvertOptions| {
            options("nvfp4")(all);
            (all.max_shard_size, all.part) = (Some(30_000), part);
        };
        scratch.convert("in", output, sharded).unwrap();
    };
    write("single/", None);
    (1..=3).for_each(|part| write("parts/", Some((part, 3))));
    assert!(scratch.list("single").len() > 5);
    for name in scratch.list("single") {
        let read = |folder: &str| fs::read(scratch.path(folder).join(&name)).unwrap();
        assert!(read("single") == read("parts"), "{name}");
    }

    scratch.convert("parts", "out/", options("int8")).unwrap();
    assert_eq!(settings(&scratch)["format"], "pack-quantized");
    assert_eq!(scratch.json("out/config.json")["dtype"], "bfloat16");
    assert!(!scratch.open("out").names().any(|name| name.ends_with("global_scale")));
}

#[test]
fn a_model_that_lacks_what_its_config_calls_for_is_refused() {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "in");
    let whole = TensorMap::from_store(&scratch.open("in")).unwrap();
    convert_with(&scratch, "same", |it| it.allow_incomplete = false).unwrap();
    for lost in ["layers.1.", "layers.0.mlp.up_proj", "model.norm"] {
        let mut rest = whole.clone();
        rest.retain(|name, _| !name.contains(lost));
        save_as(&scratch, &rest, DType::BF16);
        let result = convert_with(&scratch, "fp8", |it| it.allow_incomplete = false);
        assert_refused(&scratch, result, lost);
    }
}
