//! `verify`, on our own files. The interop tests give it those of other tools.

use serde_json::json;
use tensorferry::{ConvertOptions, DType, MetadataEdit, Tensor, TensorMap, TensorStore, targets};

use crate::{Scratch, model, random};

const UP: &str = "model.layers.1.mlp.up_proj.weight";

/// A Llama that is wide enough for every type, and an adapter that moves q by about 2%.
fn wide() -> Scratch {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "base");
    let sizes = json!({"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_key_value_heads": 4});
    edit_config(&scratch, "base", &sizes);
    let mut lines = "model.embed_tokens.weight 272 256, model.norm.weight 256".to_owned();
    for name in ["input_layernorm", "post_attention_layernorm"] {
        lines += &format!(",model.layers.#.{name}.weight 256");
    }
    for name in [
        "self_attn.q",
        "self_attn.k",
        "self_attn.v",
        "self_attn.o",
        "mlp.gate",
        "mlp.up",
        "mlp.down",
    ] {
        lines += &format!(",model.layers.#.{name}_proj.weight 256 256");
    }
    scratch.save(&model(2, &lines), "base/model.safetensors");
    scratch.write(
        "tune/adapter_config.json",
        json!({"peft_type": "LORA", "r": 2, "lora_alpha": 0.05}).to_string(),
    );
    let q = "base_model.model.model.layers.#.self_attn.q_proj";
    scratch.save(
        &model(2, &format!("{q}.lora_A.weight 2 256, {q}.lora_B.weight 256 2")),
        "tune/adapter_model.safetensors",
    );
    scratch
}

fn edit_config(scratch: &Scratch, folder: &str, changes: &serde_json::Value) {
    let path = format!("{folder}/config.json");
    let mut config = scratch.json(&path);
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    scratch.write(&path, config.to_string());
}

fn convert(scratch: &Scratch, output: &str, [target, dtype]: [&str; 2], is_tuned: bool) {
    let edit = |options: &mut ConvertOptions| {
        (options.target, options.dtype) = (targets::named(target), Some(dtype.into()));
        options.lora.extend(Some(scratch.path("tune")).filter(|_| is_tuned));
    };
    scratch.convert("base", output, edit).unwrap();
}

/// Each fault as `name: cause`.
fn faults(scratch: &Scratch, [source, result]: [&str; 2], is_tuned: bool) -> Vec<String> {
    let mut options = ConvertOptions::default();
    options.lora.extend(Some(scratch.path("tune")).filter(|_| is_tuned));
    let verdict =
        tensorferry::verify(&scratch.open(source), &scratch.open(result), &options).unwrap();
    assert_eq!(verdict.verified, verdict.faults.is_empty());
    verdict.faults.iter().map(|fault| format!("{}: {}", fault.name, fault.cause)).collect()
}

#[track_caller]
fn assert_named(faults: &[String], words: &str) {
    assert!(faults.iter().any(|fault| fault.contains(words)), "`{words}` is not in {faults:?}");
}

#[test]
fn a_merged_file_is_told_from_a_bare_one_under_any_types_noise() {
    let scratch = wide();
    let kinds = [
        ["llama.cpp", "q4_k_m"],
        ["llama.cpp", "bf16"],
        ["mlx", "int4"],
        ["vllm", "nvfp4"],
        ["vllm", "fp8"],
        ["transformers", "f16"],
    ];
    for (index, kind) in kinds.into_iter().enumerate() {
        let [bare, tuned] = ["bare", "tuned"].map(|name| format!("{name}{index}/"));
        convert(&scratch, &bare, kind, false);
        convert(&scratch, &tuned, kind, true);
        assert_eq!(faults(&scratch, ["base", &bare], false), [""; 0], "{kind:?}");
        assert_eq!(faults(&scratch, ["base", &tuned], true), [""; 0], "{kind:?}");
        assert_named(&faults(&scratch, ["base", &bare], true), "it was left out");
        assert_eq!(faults(&scratch, ["base", &tuned], false).len(), 2, "{kind:?}");
    }
}

#[test]
fn each_adapter_is_held_to_its_scale() {
    let scratch = wide();
    let second = "base_model.model.model.layers.#.self_attn.q_proj";
    let mut weak = TensorMap::new();
    for (name, tensor) in
        &model(2, &format!("{second}.lora_A.weight 2 256, {second}.lora_B.weight 256 2"))
    {
        weak.insert(
            name,
            random(&format!("weak {name}"), tensor.shape()).affine(0.7, 0.0).unwrap(),
        )
        .unwrap();
    }
    scratch.write("weak/adapter_config.json", scratch.json("tune/adapter_config.json").to_string());
    scratch.save(&weak, "weak/adapter_model.safetensors");
    let with_scales = |scales: [f64; 2]| {
        let mut options = ConvertOptions::default();
        options.lora = vec![scratch.path("tune"), scratch.path("weak")];
        let edit = |made: &mut ConvertOptions| {
            (made.lora, made.lora_scales) = (options.lora.clone(), scales.to_vec());
            made.dtype = Some("q4_k_m".into());
        };
        scratch.convert("base", "m.gguf", edit).unwrap();
        let verdict = tensorferry::verify(&scratch.open("base"), &scratch.open("m.gguf"), &options);
        let faults = verdict.unwrap().faults.into_iter().map(|fault| fault.name);
        Vec::from_iter(faults.filter(|name| name.starts_with("the adapter")))
    };
    assert_eq!(with_scales([1.0, 1.0]), [""; 0]);
    assert_eq!(with_scales([1.0, 0.0]), ["the adapter weak"]);
    assert_eq!(with_scales([0.6, 1.0]), ["the adapter tune"]);
    assert_eq!(with_scales([1.35, 1.0]), ["the adapter tune"]);
}

#[test]
fn a_merge_that_the_bases_own_codes_would_undo_is_refused() {
    let scratch = wide();
    // Retrained rows survive any rounding, and are not to hide that the rest does not.
    let mut config = scratch.json("tune/adapter_config.json");
    config["modules_to_save"] = json!(["embed_tokens"]);
    scratch.write("tune/adapter_config.json", config.to_string());
    let mut tensors = TensorMap::from_store(&scratch.open("tune")).unwrap();
    tensors.set("base_model.model.model.embed_tokens.weight", random("new", &[272, 256]));
    scratch.save(&tensors, "tune/adapter_model.safetensors");

    for (target, dtype) in [("mlx", "int4"), ("vllm", "int4"), ("vllm", "nvfp4")] {
        let base = format!("{target}-{dtype}/");
        convert(&scratch, &base, [target, dtype], false);
        let merge = |dtype: &str| {
            scratch.convert(&base, &format!("{dtype}-of-{base}"), |options| {
                (options.target, options.dtype) = (targets::named(target), Some(dtype.into()));
                (options.lora, options.lora_scale) = (vec![scratch.path("tune")], 0.2);
            })
        };
        for dtype in [dtype, "same"] {
            let error = merge(dtype).unwrap_err();
            assert!(error.message().contains("survives rounding"), "{base} {dtype}: {error}");
        }
        merge("bf16").unwrap();
    }
}

#[test]
fn a_mean_that_the_bases_own_codes_would_undo_is_refused() {
    let scratch = wide();
    convert(&scratch, "base.gguf", ["llama.cpp", "q4_0"], false);
    let merge = |options: &mut ConvertOptions| options.lora = vec![scratch.path("tune")];
    scratch.convert("base.gguf", "tuned.gguf", merge).unwrap();
    let mean = scratch.convert("base.gguf", "mean.gguf", |options| {
        (options.average, options.dtype) = (vec![scratch.path("tuned.gguf")], Some("q4_0".into()));
    });
    assert!(mean.unwrap_err().message().contains("survives rounding"));
}

#[test]
fn a_folder_that_its_runtime_would_misread_is_a_fault() {
    let scratch = wide();
    let theta = json!({"rope_type": "default", "rope_theta": 5e5});
    edit_config(&scratch, "base", &json!({"rope_parameters": theta, "rope_theta": null}));
    for (target, changes, words) in [
        ("mlx", json!({"rope_theta": null}), "does not read the config's rope_parameters"),
        ("mlx", json!({"rope_traditional": true}), "rope_traditional"),
        ("vllm", json!({"tie_word_embeddings": false}), "there is no head"),
        ("vllm", json!({"architectures": ["Gemma2ForCausalLM"]}), "architectures"),
    ] {
        convert(&scratch, "out/", [target, "f32"], false);
        assert_eq!(faults(&scratch, ["base", "out"], false), [""; 0]);
        edit_config(&scratch, "out", &changes);
        assert_named(&faults(&scratch, ["base", "out"], false), words);
    }
}

#[test]
fn an_adapter_for_mlx_is_verified_with_its_scale() {
    let scratch = wide();
    let mut options = ConvertOptions::default();
    options.base = Some(scratch.path("base"));
    let edit = |made: &mut ConvertOptions| {
        (made.base, made.target) = (options.base.clone(), targets::named("mlx"));
    };
    scratch.convert("tune", "out/", edit).unwrap();
    let verify =
        || tensorferry::verify(&scratch.open("tune"), &scratch.open("out"), &options).unwrap();
    assert!(verify().verified, "{:?}", verify().faults);
    let mut config = scratch.json("out/adapter_config.json");
    config["lora_parameters"]["scale"] = json!(20.0);
    scratch.write("out/adapter_config.json", config.to_string());
    assert_eq!(verify().faults[0].name, "lora_parameters.scale");
}

#[test]
fn a_codebook_hides_no_forgotten_adapter() {
    let scratch = wide();
    convert(&scratch, "bare.gguf", ["llama.cpp", "iq3_s"], false);
    assert_eq!(faults(&scratch, ["base", "bare.gguf"], false), [""; 0]);
    assert_named(&faults(&scratch, ["base", "bare.gguf"], true), "the adapter: ");
}

#[test]
fn a_wrong_tensor_is_named_with_its_cause() {
    let scratch = wide();
    let right = TensorMap::from_store(&scratch.open("base")).unwrap();
    let (up, gate) = (right.tensor(UP).unwrap(), UP.replace("up_", "gate_"));
    let mut cut = up.to_vec::<f32>().unwrap();
    cut[5120..5376].fill(0.0);
    let changes = [
        (
            vec![(UP, right.tensor(&gate).unwrap()), (&*gate, up.clone())],
            "it has the values of blk.1.ffn_gate",
        ),
        (vec![(UP, up.affine(1.25, 0.0).unwrap())], "it is the source's times 1.2"),
        (
            vec![(UP, Tensor::from_vec(cut, &[256, 256]).unwrap())],
            "it has more error than q4_k explains",
        ),
    ];
    scratch.copy("samples/tiny-llama", "other");
    scratch.write("other/config.json", scratch.json("base/config.json").to_string());
    for (tensors, cause) in changes {
        let mut other = right.clone();
        for (name, tensor) in tensors {
            other.set(name, tensor);
        }
        scratch.save(&other, "other/model.safetensors");
        scratch
            .convert("other", "m.gguf", |options| options.dtype = Some("q4_k_m".into()))
            .unwrap();
        assert_named(
            &faults(&scratch, ["base", "m.gguf"], false),
            &format!("blk.1.ffn_up.weight: {cause}"),
        );
    }
}

#[test]
fn lost_and_stray_tensors_are_faults_and_a_copy_of_a_tied_head_is_none() {
    let scratch = wide();
    let mut tensors = TensorMap::from_store(&scratch.open("base")).unwrap();
    tensors.insert("lm_head.weight", tensors.tensor("model.embed_tokens.weight").unwrap()).unwrap();
    scratch.save(&tensors, "m.safetensors");
    assert_eq!(faults(&scratch, ["base", "m.safetensors"], false), [""; 0]);

    tensors.retain(|name, _| name != UP);
    tensors.set("stray", random("stray", &[2]));
    // A float that could have been exact has to be.
    tensors.set(
        "model.norm.weight",
        random("model.norm.weight", &[256]).cast(DType::BF16).unwrap().cast(DType::F32).unwrap(),
    );
    scratch.save(&tensors, "m.safetensors");
    let faults = faults(&scratch, ["base", "m.safetensors"], false);
    for words in [
        "up_proj.weight: it is missing",
        "stray: the source has nothing",
        "norm.weight: it has more error than f32",
    ] {
        assert_named(&faults, words);
    }
}

#[test]
fn settings_count_if_they_change_the_outputs() {
    let scratch = wide();
    let with_edit = |edit: MetadataEdit| {
        scratch.convert("base", "m.gguf", |options| options.metadata = vec![edit]).unwrap();
        faults(&scratch, ["base", "m.gguf"], false)
    };
    for (edit, words) in [
        ("llama.rope.freq_base=5000", "freq_base: it is 5000"),
        ("tokenizer.ggml.eos_token_id=7", "eos"),
        ("tokenizer.chat_template=hi", "chat_template"),
        ("llama.rope.scaling.type=linear", "rope"),
    ] {
        assert_named(&with_edit(edit.parse().unwrap()), words);
    }
    assert_named(&with_edit(MetadataEdit::remove("llama.attention.layer_norm_rms_epsilon")), "eps");
    assert_eq!(with_edit("general.description=mine".parse().unwrap()), [""; 0]);
    assert_eq!(with_edit(MetadataEdit::remove("llama.attention.key_length")), [""; 0]);

    scratch.convert("base", "copy/", |_| {}).unwrap();
    edit_config(
        &scratch,
        "copy",
        &json!({"rope_parameters": null, "rope_theta": 1e4, "use_cache": false}),
    );
    assert_eq!(faults(&scratch, ["base", "copy"], false), [""; 0]);
    edit_config(&scratch, "copy", &json!({"rope_theta": 5e5}));
    assert_named(&faults(&scratch, ["base", "copy"], false), "rope");
}
