//! What a merged model is called and says of itself, the card for a set of files, and the options
//! that weigh and store a merge.

use serde_json::json;
use tensorferry::{ConvertOptions, DType, Model, Report, Result, TensorStore};

use crate::adapters::base_and_adapter;
use crate::{Scratch, has_code, says, values};

const Q: &str = "model.layers.0.self_attn.q_proj.weight";

fn published() -> Scratch {
    let scratch = base_and_adapter();
    scratch.write(
        "base/README.md",
        "---\nlicense: mit\ntags: [old]\nbase_model: org/older\n---\nIts scores.\n",
    );
    scratch.write("adapter/README.md", "---\nlibrary_name: peft\nlanguage: [no]\n---\n");
    let mut config = scratch.json("adapter/adapter_config.json");
    config["base_model_name_or_path"] = json!("org/base");
    scratch.write("adapter/adapter_config.json", config.to_string());
    scratch
}

fn merge(
    scratch: &Scratch,
    [base, output]: [&str; 2],
    edit: impl FnOnce(&mut ConvertOptions),
) -> Result<Report> {
    scratch.convert(base, output, |options| {
        options.lora = vec![scratch.path("adapter")];
        edit(options);
    })
}

fn key(model: &Model, key: &str) -> Option<String> {
    Some(model.metadata().get(&format!("general.{key}"))?.to_string())
}

fn text(scratch: &Scratch, name: &str) -> String {
    std::fs::read_to_string(scratch.path(name)).unwrap()
}

#[test]
fn a_merged_model_is_its_bases_child() {
    let scratch = published();
    scratch.convert("base", "base.gguf", |_| {}).unwrap();
    for base in ["base", "base.gguf"] {
        merge(&scratch, [base, "m.gguf"], |_| {}).unwrap();
        let merged = scratch.open("m.gguf");
        let keys = ["name", "license", "base_model.0.repo_url", "base_model.count"]
            .map(|it| key(&merged, it).unwrap());
        assert_eq!(keys, ["base-adapter", "mit", "https://huggingface.co/org/base", "1"], "{base}");
        assert!(
            key(&merged, "tags").is_none() && key(&merged, "languages").unwrap().contains("no")
        );
    }
    merge(&scratch, ["base", "merged/"], |_| {}).unwrap();
    let card = text(&scratch, "merged/README.md");
    assert!(card.contains("base_model: \"org/base\"") && !card.contains("scores"), "{card}");
}

#[test]
fn a_trainers_path_is_no_parent() {
    let scratch = published();
    for stated in ["/home/me/base", "../base", "org/another"] {
        let config = json!({"peft_type": "LORA", "r": 2, "lora_alpha": 3, "base_model_name_or_path": stated});
        scratch.write("adapter/adapter_config.json", config.to_string());
        merge(&scratch, ["base", "m.gguf"], |_| {}).unwrap();
        let merged = scratch.open("m.gguf");
        assert_eq!(
            (key(&merged, "base_model.0.name"), key(&merged, "base_model.0.repo_url")),
            (Some("base".into()), None)
        );
    }
}

#[test]
fn a_set_has_a_card_in_which_a_name_stays_text() {
    let scratch = published();
    let name = "My [x](y) #1";
    let report = merge(&scratch, ["base", "set/"], |options| {
        (options.dtype, options.name) = (Some("q8_0,q4_k_m".into()), Some(name.into()));
        options.command = Some("tensorferry convert '\n---\n```'".into());
    })
    .unwrap();
    assert_eq!(
        scratch.list("set"),
        ["My-[x](y)-#1-Q4_K_M.gguf", "My-[x](y)-#1-Q8_0.gguf", "README.md"]
    );
    assert_eq!(key(&scratch.open("set/My-[x](y)-#1-Q8_0.gguf"), "name").unwrap(), name);
    assert!(says(&report, "in My-[x](y)-#1-Q4_K_M.gguf: "), "{:?}", report.notices);
    let card = text(&scratch, "set/README.md");
    assert!(card.contains(r"# My \[x\](y) \#1") && card.contains("license: \"mit\""), "{card}");
    assert_eq!(card.lines().filter(|line| *line == "---" || line.starts_with("```")).count(), 2);
    assert_eq!(card.lines().filter(|line| line.contains(".gguf | ")).count(), 2);
    assert!(
        merge(&scratch, ["base", "x/"], |options| options.name = Some("../up".into())).is_err()
    );
}

#[test]
fn a_card_that_somebody_wrote_is_never_replaced() {
    let scratch = published();
    let several = |options: &mut ConvertOptions| options.dtype = Some("q8_0,q4_0".into());
    assert!(has_code(&scratch.convert("base", "base/", several).unwrap(), "card-kept"));
    assert!(text(&scratch, "base/README.md").contains("Its scores"));
    scratch.convert("base", "set/", several).unwrap();
    scratch.convert("base", "set/", |options| options.dtype = Some("q8_0,q5_0".into())).unwrap();
    assert!(text(&scratch, "set/README.md").contains(r"Q5\_0"));
}

#[test]
fn each_adapter_has_its_scale_and_each_checkpoint_its_weight() {
    let scratch = base_and_adapter();
    let weights = |output: &str, scales: &[f64]| {
        let edit = |options: &mut ConvertOptions| {
            options.lora = vec![scratch.path("adapter"); scales.len()];
            (options.lora_scales, options.dtype) = (scales.to_vec(), Some("f32".into()));
        };
        scratch.convert("base", output, edit).unwrap();
        values(&scratch.open(output), Q)
    };
    let (twice, quarter) = (weights("one/", &[1.5, -0.5]), weights("quarter/", &[0.25]));
    let mean = |options: &mut ConvertOptions| {
        (options.average, options.average_weights) = (vec![scratch.path("base")], vec![1.0, 3.0]);
    };
    scratch.convert("one", "mean/", mean).unwrap();
    let mean = values(&scratch.open("mean"), Q);
    assert!(twice != quarter && mean.iter().zip(quarter).all(|(a, b)| (a - b).abs() < 1e-5));

    let error = merge(&scratch, ["base", "x/"], |options| options.lora_scales = vec![1.0, 2.0])
        .unwrap_err();
    assert!(error.to_string().contains("2 scales for 1 adapter"), "{error}");
}

#[test]
fn same_keeps_the_scheme_and_the_bytes_of_what_did_not_change() {
    let scratch = base_and_adapter();
    scratch.convert("base", "base.gguf", |options| options.dtype = Some("q8_0".into())).unwrap();
    let for_mlx = |options: &mut ConvertOptions| {
        options.target = tensorferry::targets::named("mlx");
        (options.dtype, options.group_size) = (Some("int8".into()), Some(32));
    };
    scratch.convert("base", "mlx/", for_mlx).unwrap();
    let same = |options: &mut ConvertOptions| options.dtype = Some("same".into());
    for paths in [["base.gguf", "out.gguf"], ["mlx", "out/"]] {
        assert!(says(&merge(&scratch, paths, same).unwrap(), "100% of the change survives"));
        let [base, merged] = paths.map(|path| scratch.open(path));
        assert_eq!(base.config().unwrap(), merged.config().unwrap());
        for (name, old) in &base.tensors {
            let new = merged.tensor(name).unwrap();
            let is_changed =
                ["attn_q", "attn_k", "q_proj", "k_proj"].iter().any(|it| name.contains(it));
            assert_eq!(
                (new.dtype(), new.to_bytes().unwrap() != old.to_bytes().unwrap()),
                (old.dtype(), is_changed),
                "{name}"
            );
        }
    }
    let faint = |options: &mut ConvertOptions| {
        (options.dtype, options.lora_scale) = (Some("same".into()), 1e-5)
    };
    assert!(
        merge(&scratch, ["base.gguf", "x.gguf"], faint)
            .unwrap_err()
            .to_string()
            .contains("survives")
    );
    assert!(
        merge(&scratch, ["mlx", "x.gguf"], same)
            .unwrap_err()
            .to_string()
            .contains("would keep it mlx")
    );
}

#[test]
fn types_are_copied_from_another_file() {
    let scratch = base_and_adapter();
    let mixed = |options: &mut ConvertOptions| {
        (options.dtype, options.tensor_types) =
            (Some("q4_0".into()), vec![("blk.1.ffn_up.*".into(), "q5_1".into())]);
    };
    scratch.convert("base", "theirs.gguf", mixed).unwrap();
    merge(&scratch, ["base", "ours.gguf"], |options| {
        options.types_from = Some(scratch.path("theirs.gguf"))
    })
    .unwrap();
    let [theirs, ours] = ["theirs.gguf", "ours.gguf"].map(|name| scratch.open(name));
    let dtypes =
        |model: &Model| -> Vec<DType> { model.tensors.iter().map(|(_, it)| it.dtype()).collect() };
    assert_eq!(
        (dtypes(&ours), key(&ours, "file_type")),
        (dtypes(&theirs), key(&theirs, "file_type"))
    );

    let mut smaller = theirs.tensors.clone();
    smaller.retain(|name, _| !name.starts_with("blk.1."));
    scratch.save(&smaller, "smaller.gguf");
    let error = scratch.convert("base", "x.gguf", |options| {
        options.types_from = Some(scratch.path("smaller.gguf"))
    });
    assert!(error.unwrap_err().to_string().contains("it has no `blk.1."));
}

#[test]
fn only_a_card_as_we_wrote_it_is_replaced() {
    for (output, dtype) in [("set/", "q8_0,f16"), ("folder/", "f32")] {
        let (scratch, card) = (published(), format!("{output}README.md"));
        let write = |name: &str| {
            let edit = |it: &mut ConvertOptions| {
                (it.name, it.dtype) = (Some(name.into()), Some(dtype.into()))
            };
            merge(&scratch, ["base", output], edit).unwrap()
        };
        write("First");
        assert!(!has_code(&write("Second"), "card-kept"));
        let edited = text(&scratch, &card).replace("# Second\n", "# Second\n\nMy words.\n");
        assert!(edited.contains("My words"));
        scratch.write(&card, &edited);
        assert!(has_code(&write("Third"), "card-kept"));
        assert_eq!(text(&scratch, &card), edited);
    }
}

#[test]
fn a_merged_reranker_is_still_known_for_one() {
    let scratch = published();
    scratch.write("base/README.md", "# Qwen3-Reranker-0.6B\n");
    merge(&scratch, ["base", "once/"], |it| it.name = Some("Mine".into())).unwrap();
    merge(&scratch, ["once", "twice/"], |_| {}).unwrap();
    assert!(
        text(&scratch, "twice/README.md").contains("base_model_title: \"Qwen3-Reranker-0.6B\"")
    );
}

#[test]
fn a_mean_is_a_new_model_of_checkpoints_that_mean_the_same() {
    let scratch = published();
    let mean = |output: &str| {
        scratch.convert("base", output, |it| it.average = vec![scratch.path("other")])
    };
    let afresh = || scratch.convert("base", "other/", |_| {}).unwrap();
    afresh();
    mean("m.gguf").unwrap();
    let file = scratch.open("m.gguf");
    let keys = ["name", "license", "base_model.1.name"].map(|it| key(&file, it).unwrap());
    assert_eq!(keys, ["base-mean", "mit", "other"]);

    let mut config = scratch.json("other/config.json");
    config["pretraining_tp"] = json!(2);
    scratch.write("other/config.json", config.to_string());
    mean("m.gguf").unwrap();
    (config["rope_parameters"], config["rope_theta"]) = (json!(null), json!(5e5));
    scratch.write("other/config.json", config.to_string());
    assert!(mean("m.gguf").unwrap_err().message().contains("rope"));

    afresh();
    let mut tokenizer = scratch.json("other/tokenizer.json");
    let vocabulary = &mut tokenizer["model"]["vocab"];
    (vocabulary["x"], vocabulary["z"]) = (vocabulary["z"].clone(), vocabulary["x"].clone());
    scratch.write("other/tokenizer.json", tokenizer.to_string());
    assert!(mean("m.gguf").unwrap_err().message().contains("in its tokens"));

    afresh();
    let mut tensors = scratch.open("base").tensors;
    let shape = tensors.tensor(Q).unwrap().shape().to_vec();
    tensors.set(Q, tensorferry::Tensor::full(f32::NAN, &shape).unwrap());
    scratch.save(&tensors, "other/model.safetensors");
    assert!(mean("m.safetensors").unwrap_err().message().contains("NaN"));
}
