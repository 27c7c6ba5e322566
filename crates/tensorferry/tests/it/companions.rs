//! What goes into an output folder beside the weights, and what may not be there already.

use serde_json::json;
use tensorferry::{ErrorKind, Format, TensorStore};

use crate::{Scratch, model, says};

fn with_sample() -> Scratch {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "in");
    scratch
}

#[test]
fn only_what_a_loader_reads_is_carried() {
    let scratch = with_sample();
    let mut config = scratch.json("in/config.json");
    config["auto_map"] =
        json!({"AutoModel": "org/name--modeling_x.X", "AutoTokenizer": ["tok.T", null]});
    scratch.write("in/config.json", config.to_string());
    scratch.write("in/modeling_x.py", "from .layers import Block\nfrom . import ops");
    scratch.write("in/tok.py", "VOCAB = {'vocab_file': 'words.bpe'}");
    let others =
        "layers.py ops.py words.bpe LICENSE.txt train.py args.json run.yaml adapter_config.json";
    others.split(' ').for_each(|name| scratch.write(&format!("in/{name}"), "{}"));

    let report = scratch.convert("in", "out/", |_| {}).unwrap();
    assert!(says(&report, "not carried along: adapter_config.json, args.json, run.yaml, train.py"));
    let mut added = scratch.list("out");
    added.retain(|name| !crate::repository("samples/tiny-llama").join(name).exists());
    assert_eq!(
        added,
        ["LICENSE.txt", "layers.py", "modeling_x.py", "ops.py", "tok.py", "words.bpe"]
    );
}

#[test]
fn a_further_head_is_carried_and_the_model_in_another_format_is_not() {
    let scratch = with_sample();
    scratch.save(&model(1, "weight 2 32, bias 2"), "in/sparse_linear.pt");
    scratch.convert("in", "in/old.pt", |_| {}).unwrap();
    scratch.convert("in", "in/model.gguf", |_| {}).unwrap();
    scratch.convert("in", "out/", |_| {}).unwrap();
    let weights = |name: &String| !name.ends_with(".json");
    assert!(
        scratch
            .list("out")
            .into_iter()
            .filter(weights)
            .eq(["model.safetensors", "sparse_linear.pt"])
    );
}

#[test]
fn modules_cannot_carry_the_old_weights_or_a_file_twice() {
    let scratch = with_sample();
    scratch.write("in/modules.json", r#"[{"path": "."}, {"path": "pool"}, {"path": "./pool"}]"#);
    scratch.write("in/pool/config.json", "{}");
    scratch.write("in/pool/args.json", "{}");
    scratch.convert("in", "out/", |options| options.format = Some(Format::Torch)).unwrap();
    assert_eq!(scratch.list("out/pool"), ["config.json"]);
    assert!(!scratch.path("out/model.safetensors").exists());
}

#[cfg(unix)]
#[test]
fn a_private_file_stays_private_and_a_link_leads_to_no_strangers_file() {
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};

    let scratch = with_sample();
    for name in ["in/config.json", "in/tokenizer.json"] {
        fs::set_permissions(scratch.path(name), fs::Permissions::from_mode(0o600)).unwrap();
    }
    scratch.write("base/merges.txt", "t h");
    symlink("../base/merges.txt", scratch.path("in/merges.txt")).unwrap();
    scratch.convert("in", "out/", |options| options.dtype = Some("f32".into())).unwrap();
    let mode =
        |name| scratch.path("out").join(name).metadata().unwrap().permissions().mode() & 0o77;
    assert_eq!([mode("config.json"), mode("tokenizer.json")], [0, 0]);
    assert_eq!(fs::read(scratch.path("out/merges.txt")).unwrap(), b"t h");

    scratch.write("secret", "token");
    symlink("../secret", scratch.path("in/LICENSE")).unwrap();
    let error = scratch.convert("in", "other/", |_| {}).unwrap_err();
    assert!(error.message().contains("LICENSE is a link"), "{error}");
    scratch.convert("in", "other/", |options| options.allow_incomplete = true).unwrap();
    assert!(!scratch.path("other/LICENSE").exists());
}

#[test]
fn old_files_that_a_loader_would_prefer_are_refused() {
    let scratch = with_sample();
    scratch.convert("in", "out/", |_| {}).unwrap();
    let to_torch =
        |input, output| scratch.convert(input, output, |it| it.format = Some(Format::Torch));
    let error = to_torch("in", "out/").unwrap_err();
    assert!(error.kind() == ErrorKind::Exists && error.message().contains("model.safetensors"));
    to_torch("out", "out/").unwrap();

    scratch.write("out/chat_template.jinja", "old");
    let error = scratch.convert("in", "out/", |_| {}).unwrap_err();
    assert!(error.kind() == ErrorKind::Exists && error.message().contains("chat_template.jinja"));
}

#[test]
fn a_card_gives_no_paths_or_signatures_however_its_lines_end() {
    let scratch = with_sample();
    let card = "---\nlicense: mit\nmodel_name: /home/me/out/\ndatasets:\n- https://a.example/d.jsonl?sig=KEY\n\
                - s3://me:KEY@bucket/e\n---\nText\n";
    for card in
        [card.to_owned(), card.replace('\n', "\r"), format!("---\n{card}").replace('\n', "\r\n")]
    {
        scratch.write("in/README.md", card);
        scratch.convert("in", "m.gguf", |_| {}).unwrap();
        let model = scratch.open("m.gguf");
        let said = |key| model.metadata().get(key).map(ToString::to_string).unwrap_or_default();
        let keys = [
            "general.license",
            "general.name",
            "general.dataset.0.repo_url",
            "general.dataset.1.repo_url",
        ];
        assert_eq!(keys.map(said), ["mit", "out", "https://a.example/d.jsonl", ""]);
    }
}

#[test]
fn an_old_card_is_not_left_to_state_another_licence() {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "in");
    scratch.write("in/README.md", "---\nlicense: mit\n---\n");
    for _ in 0..2 {
        assert!(!crate::has_code(&scratch.convert("in", "out/", |_| {}).unwrap(), "card-kept"));
    }
    scratch.write("in/README.md", "---\nlicense: gemma\n---\n");
    let error = scratch.convert("in", "out/", |_| {}).unwrap_err();
    assert!(error.message().contains("the licence mit"), "{error}");
}

#[test]
fn the_paths_that_a_library_noted_are_left_out() {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "in");
    for (file, key, value) in [
        ("config.json", "_name_or_path", "/home/me/run"),
        ("config.json", "tower_file", "/models/tower"),
        ("tokenizer_config.json", "tokenizer_file", r"C:\Users\me\tokenizer.json"),
        ("tokenizer_config.json", "name_or_path", "org/name"),
    ] {
        let mut json = scratch.json(&format!("in/{file}"));
        json[key] = value.into();
        scratch.write(&format!("in/{file}"), json.to_string());
    }
    scratch.convert("in", "out/", |_| {}).unwrap();
    let [config, tokenizer] =
        ["out/config.json", "out/tokenizer_config.json"].map(|it| scratch.json(it));
    assert!(config["_name_or_path"] == "run" && tokenizer["tokenizer_file"].is_null());
    assert_eq!([&config["tower_file"], &tokenizer["name_or_path"]], ["/models/tower", "org/name"]);
}
