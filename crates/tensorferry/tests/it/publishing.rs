//! Files for others to download: several dtypes at once, sizes, overrides, and what a file says of itself.

use std::fs;

use serde_json::json;
use tensorferry::{ConvertOptions, DType, Report, TensorMap, TensorStore, Value, quant};

use crate::{Scratch, has_code, model};

/// A Llama whose rows are whole blocks of every type, in `hf`.
fn wide_llama() -> Scratch {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "hf");
    let config = json!({
        "model_type": "llama", "vocab_size": 272, "hidden_size": 256, "intermediate_size": 256,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1,
        "max_position_embeddings": 64, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
    });
    scratch.write("hf/config.json", config.to_string());
    let layer = "input_layernorm 256, post_attention_layernorm 256, self_attn.q_proj 256 256, \
        self_attn.k_proj 64 256, self_attn.v_proj 64 256, self_attn.o_proj 256 256, \
        mlp.gate_proj 256 256, mlp.up_proj 256 256, mlp.down_proj 256 256";
    let mut lines = "model.embed_tokens.weight 272 256, model.norm.weight 256".to_owned();
    for module in layer.split(", ") {
        lines += &format!(", model.layers.#.{}", module.replacen(' ', ".weight ", 1));
    }
    scratch.save(&model(1, &lines), "hf/model.safetensors");
    scratch
}

/// llama-imatrix's older form, with an entry for each of these tensors.
fn write_imatrix(scratch: &Scratch, modules: &[&str], columns: u32) {
    let mut file = (modules.len() as u32).to_le_bytes().to_vec();
    for module in modules {
        let name = format!("blk.0.{module}.weight");
        file.extend((name.len() as u32).to_le_bytes());
        file.extend(name.bytes());
        file.extend([1, columns].map(u32::to_le_bytes).concat());
        file.extend((0..columns).flat_map(|column| (1.0 + (column % 7) as f32).to_le_bytes()));
    }
    scratch.write("imatrix.dat", file);
}

const MODULES: [&str; 7] =
    ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];

fn dtype_of(report: &Report, name: &str) -> DType {
    report.outputs[0].tensors.iter().find(|tensor| tensor.name == name).unwrap().dtype
}

#[test]
fn several_dtypes_in_one_run_are_the_bytes_of_several_runs() {
    let scratch = wide_llama();
    scratch
        .convert("hf", "all/", |options| options.dtype = Some("q8_0,Q4_K_M,f16".into()))
        .unwrap();
    for name in ["Q8_0", "Q4_K_M", "F16"] {
        scratch.convert("hf", "one.gguf", |options| options.dtype = Some(name.into())).unwrap();
        let read = |path: &str| fs::read(scratch.path(path)).unwrap();
        assert!(read("one.gguf") == read(&format!("all/hf-{name}.gguf")), "{name}");
    }
    let files = ["README.md", "hf-F16.gguf", "hf-Q4_K_M.gguf", "hf-Q8_0.gguf"];
    assert_eq!(scratch.list("all"), files);
}

#[test]
fn a_matrix_allows_the_smallest_types_and_is_recorded() {
    let scratch = wide_llama();
    let convert = |matrix: Option<&str>| {
        scratch.convert("hf", "m.gguf", |options| {
            options.dtype = Some("iq2_xxs".into());
            options.imatrix = matrix.map(|name| scratch.path(name));
        })
    };
    assert!(convert(None).unwrap_err().message().contains("needs an importance matrix"));
    write_imatrix(&scratch, &MODULES, 128);
    assert!(convert(Some("imatrix.dat")).unwrap_err().message().contains("for another model"));

    write_imatrix(&scratch, &MODULES, 256);
    let report = convert(Some("imatrix.dat")).unwrap();
    assert_eq!(dtype_of(&report, "blk.0.ffn_up.weight"), quant::IQ2_XXS);
    let file = scratch.open("m.gguf");
    assert_eq!(file.metadata().get("quantize.imatrix.file"), Some(&"imatrix.dat".into()));
    assert_eq!(file.metadata().get("general.file_type"), Some(&Value::U32(19)));
}

#[test]
fn tensors_that_a_matrix_lacks_are_told_of() {
    let scratch = wide_llama();
    write_imatrix(&scratch, &MODULES[1..], 256);
    let report = scratch.convert("hf", "m.gguf", |options| {
        options.dtype = Some("q4_k_m".into());
        options.imatrix = Some(scratch.path("imatrix.dat"));
    });
    assert!(has_code(&report.unwrap(), "imatrix-lacks-tensors"));
}

#[test]
fn an_override_wins_over_the_mix_and_must_match() {
    let scratch = wide_llama();
    let convert = |pattern: &str| {
        scratch.convert("hf", "m.gguf", |options| {
            options.dtype = Some("q4_k_s".into());
            options.tensor_types = vec![(pattern.into(), "q8_0".into())];
        })
    };
    let report = convert("*.ffn_up.*").unwrap();
    assert_eq!(dtype_of(&report, "blk.0.ffn_up.weight"), quant::Q8_0);
    assert_eq!(dtype_of(&report, "blk.0.ffn_gate.weight"), quant::Q4_K);
    assert!(convert("ffn_up").unwrap_err().help().unwrap().contains("`*ffn_up*`"));
}

#[test]
fn a_target_size_is_met_closely_and_the_least_is_stated() {
    let scratch = wide_llama();
    let convert = |size| scratch.convert("hf", "m.gguf", |o| o.target_size = Some(size));
    for target in [200_000, 400_000] {
        convert(target).unwrap();
        let size = scratch.path("m.gguf").metadata().unwrap().len();
        assert!(size <= target && size > target * 95 / 100, "{size} for {target}");
    }
    let error = convert(1000).unwrap_err();
    let least = error.help().unwrap().split([' ', '`']).find_map(|word| word.parse().ok()).unwrap();
    assert_eq!(convert(least).unwrap().bytes(), least);
    assert!(convert(least - 1).is_err());
}

#[test]
fn a_target_size_spends_more_on_a_layer_whose_queries_are_large() {
    let scratch = wide_llama();
    let mut config = scratch.json("hf/config.json");
    config["num_hidden_layers"] = json!(2);
    scratch.write("hf/config.json", config.to_string());
    let mut tensors = TensorMap::from_store(&scratch.open("hf")).unwrap();
    for (name, tensor) in &tensors.clone() {
        let scale = if name.contains("q_proj") { 64.0 } else { 1.0 };
        if name.contains(".0.") {
            tensors.set(&name.replace(".0.", ".1."), tensor.affine(scale, 0.0).unwrap());
        }
    }
    scratch.save(&tensors, "hf/model.safetensors");
    let report = scratch.convert("hf", "m.gguf", |o| o.target_size = Some(550_000)).unwrap();
    let [quiet, large] = [0, 1].map(|n| dtype_of(&report, &format!("blk.{n}.attn_q.weight")));
    assert!(large.block_bytes() > quiet.block_bytes() * 3 / 2, "{quiet} and {large}");
}

#[test]
fn a_name_that_promises_another_dtype_gets_a_warning() {
    let scratch = wide_llama();
    for (dtype, warns) in [(None, false), (Some("q8_0"), true), (Some("q4_k"), false)] {
        let with_dtype = |options: &mut ConvertOptions| options.dtype = dtype.map(Into::into);
        let report = scratch.convert("hf", "m-Q4_K_M.gguf", with_dtype).unwrap();
        assert_eq!(has_code(&report, "misleading-name"), warns, "{dtype:?}");
    }
}

fn with_card(card: impl AsRef<[u8]>) -> (Report, TensorMap) {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "hf");
    scratch.write("hf/README.md", card);
    let report = scratch.convert("hf", "m.gguf", |_| {}).unwrap();
    (report, TensorMap::from_store(&scratch.open("m.gguf")).unwrap())
}

#[test]
fn the_model_card_describes_the_file() {
    let card = "---\nlicense: apache-2.0\nmodel_name: Fjord\nlanguage:\n- no\n- en\ntags: [chat, 2024]\n\
                pipeline_tag: text-generation\nbase_model:\n- org/base\n- ./runs/last\n---\n# Fjord\n---\n";
    for card in [card.to_owned(), format!("\u{feff}{}", card.replace('\n', "\r\n"))] {
        let (_, file) = with_card(card);
        let strings = |words: &str| words.split(' ').map(String::from).collect::<Vec<_>>().into();
        for (key, value) in [
            ("name", Value::from("Fjord")),
            ("size_label", "27K".into()),
            ("license", "apache-2.0".into()),
            ("languages", strings("no en")),
            ("tags", strings("chat 2024 text-generation")),
            ("base_model.count", 2u32.into()),
            ("base_model.0.repo_url", "https://huggingface.co/org/base".into()),
            ("base_model.1.name", "last".into()),
        ] {
            assert_eq!(file.metadata().get(&format!("general.{key}")), Some(&value), "{key}");
        }
    }
}

#[test]
fn a_damaged_or_hostile_card_is_a_warning_and_a_plain_page_is_nothing() {
    let mut bomb = "---\na0: &a0 [x, x, x, x, x, x, x, x]\n".to_owned();
    for level in 1..12 {
        bomb += &format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(8));
    }
    for (card, warns) in [("---\ntags: [a\n---", true), (&bomb, true), ("# Title\n---", false)] {
        let (report, file) = with_card(card);
        assert_eq!(has_code(&report, "model-card-unreadable"), warns);
        assert_eq!(file.metadata().get("general.name"), Some(&"hf".into()));
    }
}

#[test]
fn a_new_key_of_llama_cpps_gets_its_type() {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "hf");
    for (edit, value) in [
        ("general.sampling.top_k=40", Value::I32(40)),
        ("general.sampling.temp=1", Value::F32(1.0)),
        ("llama.rope.scaling.factor=4", Value::F32(4.0)),
        ("llama.attention.sliding_window=64", Value::U32(64)),
        ("general.version=2", "2".into()),
        ("general.tags=a, b", vec!["a".to_owned(), "b".to_owned()].into()),
        ("my.factor=large", "large".into()),
    ] {
        scratch.convert("hf", "m.gguf", |o| o.metadata = vec![edit.parse().unwrap()]).unwrap();
        let (key, _) = edit.split_once('=').unwrap();
        assert_eq!(scratch.open("m.gguf").metadata().get(key), Some(&value), "{edit}");
    }
}
