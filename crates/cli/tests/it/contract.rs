//! Exit statuses, streams, flags and JSON: what scripts depend on.

use serde_json::{Value, json};

use crate::Workspace;

fn parse(workspace: &Workspace, args: &str) -> Value {
    serde_json::from_str(&workspace.run(args).out).unwrap()
}

fn keys(json: &Value) -> String {
    json.as_object().unwrap().keys().map(String::as_str).collect::<Vec<_>>().join(" ")
}

#[test]
fn statuses_are_0_for_done_1_for_different_and_2_for_errors() {
    let workspace = Workspace::new();
    for (args, status) in [
        ("convert samples/checkpoint.pt a.safetensors", 0),
        ("convert samples/checkpoint.pt a.safetensors", 2),
        ("diff samples/checkpoint.pt a.safetensors", 0),
        ("convert samples/checkpoint.pt a.safetensors --dtype bf16 --force --sync --threads 3", 0),
        ("diff samples/checkpoint.pt a.safetensors", 1),
        ("diff samples/checkpoint.pt a.safetensors --rtol 0.01", 0),
        ("diff samples/checkpoint.pt absent.pt", 2),
        ("convert samples/checkpoint.pt a.unknown", 2),
        ("convert samples/checkpoint.pt b.pt --no-such-flag", 2),
        ("recipes nothing", 2),
    ] {
        assert_eq!(workspace.run(args).status, Some(status), "{args}");
    }
    assert_eq!(workspace.files(), ["a.safetensors"]);
}

#[test]
fn results_go_to_stdout_and_notices_to_stderr_and_quiet_keeps_only_warnings() {
    let workspace = Workspace::new();
    let run = workspace.run("convert samples/checkpoint.pt a.pt");
    assert!(
        run.out.starts_with("Wrote a.pt")
            && run.out.lines().count() == 1
            && run.err.starts_with("note: ")
    );
    let quiet = workspace.run("convert samples/checkpoint.pt b.pt --quiet --exclude nothing");
    assert!(
        quiet.out.is_empty()
            && quiet.err.starts_with("warning: ")
            && quiet.err.lines().count() == 1
    );
}

#[test]
fn a_dtype_of_other_runtimes_names_them_briefly() {
    let workspace = Workspace::new();
    for output in ["out/", "a.gguf", "a.safetensors", "a.pt", "a.ggml", "out/ --to gguf"] {
        for (dtype, runtimes) in [("fp8", ["vllm", "comfyui"]), ("INT4", ["mlx", "vllm"])] {
            let run =
                workspace.run(&format!("convert samples/tiny-llama {output} --dtype {dtype}"));
            let names_them = runtimes.iter().all(|it| run.err.contains(&format!("`--to {it}`")));
            assert!(run.status == Some(2) && names_them && run.err.len() < 200, "{}", run.err);
        }
    }
    assert!(workspace.files().is_empty());
}

#[test]
fn each_misuse_says_the_way_out() {
    let workspace = Workspace::new();
    std::fs::write(workspace.path("mine.toml"), "format = 1").unwrap();
    for (args, advice) in [
        ("a.gguf --dtype q4km", "did you mean `q4_k_m`"),
        ("a.pt --root optimiser", "optimizer"),
        ("a.safetensors --wrap model", "torch and paddle"),
        ("a.pt --wrap model --max-shard-size 1KB", "leave out `--max-shard-size` or `--wrap`"),
        ("a/ --dtype q8_0", "--to gguf"),
        ("a.gguf --meta n:u8=256", "u8"),
        ("a.pt --recipe mine", "write `mine.toml`"),
        ("a.pt --reverse", "--recipe"),
        ("a.pt --recipe blip2", "--with template=PATH"),
        ("a.bin --to ggml", "--meta"),
        ("a.pt --limit tensors=3", "--limit tensors=N"),
    ] {
        let run = workspace.run(&format!("convert samples/checkpoint.pt {args}"));
        assert!(run.status == Some(2) && run.err.contains(advice), "{args}: {}", run.err);
    }
    assert_eq!(workspace.files(), ["mine.toml"]);
}

#[test]
fn the_json_of_convert() {
    let workspace = Workspace::new();
    let plan =
        parse(&workspace, "convert samples/tiny-llama out/m.gguf --dtype f16 --json --dry-run");
    assert_eq!(keys(&plan), "input recipe written outputs dropped files distance notices");
    assert_eq!(keys(&plan["outputs"][0]), "path format dtype values bytes divergence tensors");
    let embedding = json!({
        "name": "token_embd.weight", "dtype": "f16", "shape": [272, 32], "bytes": 17408,
        "sources": ["model.embed_tokens.weight"], "steps": ["bf16 to f16"],
    });
    assert_eq!(
        (&plan["outputs"][0]["tensors"][0], &plan["written"], workspace.files().len()),
        (&embedding, &json!(false), 0)
    );
    let report = parse(&workspace, "convert samples/tiny-llama out/m.gguf --dtype f16 --json");
    let size = workspace.path("out/m.gguf").metadata().unwrap().len();
    assert_eq!(
        (&report["files"], &report["written"]),
        (&json!([{"path": "out/m.gguf", "bytes": size, "replaces": false}]), &json!(true))
    );
}

#[test]
fn the_json_of_inspect() {
    let found = parse(&Workspace::new(), "inspect samples/checkpoint.pt --json --verify");
    assert_eq!(
        keys(&found),
        "path format variant family quantisation model adapter root parameters bytes dtypes metadata tensors keys callables verified_checksums notices"
    );
    assert_eq!(
        found["dtypes"],
        json!([{"dtype": "f32", "tensors": 18, "parameters": 946, "bytes": 3784}])
    );
    assert_eq!(keys(&found["tensors"][0]), "name dtype shape bytes unreadable stats values");
    assert_eq!(keys(&found["tensors"][0]["stats"]), "min max mean nan inf");
    assert_eq!(found["keys"][0], json!({"path": "epoch", "summary": "12", "tensors": 0}));
    assert_eq!(
        (keys(&found["callables"][0]), keys(&found["notices"][0])),
        ("name ordinary".into(), "kind code message".into())
    );
    assert_eq!(
        parse(&Workspace::new(), "inspect samples/tiny-llama --json")["metadata"],
        json!({"format": {"type": "string", "value": "pt"}})
    );
}

#[test]
fn inspect_shows_an_adapters_rank_and_base() {
    let workspace = Workspace::new();
    std::fs::create_dir(workspace.path("tune")).unwrap();
    let config = json!({"peft_type": "LORA", "r": 2, "lora_alpha": 4, "base_model_name_or_path": "org/base"});
    std::fs::write(workspace.path("tune/adapter_config.json"), config.to_string()).unwrap();
    let header = json!({
        "base_model.model.fc.lora_A.weight": {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32]},
        "base_model.model.fc.lora_B.weight": {"dtype": "F32", "shape": [4, 2], "data_offsets": [32, 64]},
    });
    workspace.write_safetensors("tune/adapter_model.safetensors", &header.to_string(), 64);
    let shown = workspace.run("inspect tune").out;
    assert!(shown.contains("Adapter\n  rank   2\n  alpha  4\n  base   org/base\n"), "{shown}");
}

#[test]
fn the_json_of_diff() {
    let workspace = Workspace::new();
    workspace.run("convert samples/checkpoint.pt a.gguf --dtype f16 --meta note=x");
    let found = parse(&workspace, "diff samples/checkpoint.pt a.gguf --json");
    assert_eq!(
        keys(&found),
        "same total_l2 average_l2 elements_compared only_in_a only_in_b tensors findings metadata vocabulary notices"
    );
    assert_eq!(
        keys(&found["tensors"][0]),
        "name same dtype_a dtype_b shape_a shape_b l2 max_error cosine non_finite_mismatches"
    );
    assert_eq!(keys(&found["findings"][0]), "a b causes relative_error");
    assert_eq!(found["metadata"], json!([{"key": "note", "a": null, "b": "x"}]));
}

#[test]
fn stages_of_unequal_depth_fold_to_true_ranges_with_counts() {
    let mut entries = Vec::new();
    for (stage, depth) in [3, 4, 6, 3].into_iter().enumerate() {
        for block in 0..depth {
            let offsets = [entries.len(), entries.len() + 1];
            let entry = json!({"dtype": "U8", "shape": [1], "data_offsets": offsets});
            entries.push((format!("stages.{stage}.layers.{block}.w"), entry));
        }
    }
    let workspace = Workspace::new();
    workspace.write_safetensors("m.safetensors", &Value::from_iter(entries).to_string(), 16);
    let out = workspace.run("inspect m.safetensors").out;
    let rows = out.lines().filter(|line| line.contains("stages."));
    let rows = rows.map(|line| Vec::from_iter(line.split_whitespace().take(2)).join(" "));
    let expected = [
        "stages.{0,3}.layers.{0..2}.w 6",
        "stages.1.layers.{0..3}.w 4",
        "stages.2.layers.{0..5}.w 6",
    ];
    assert_eq!(Vec::from_iter(rows), expected);
}

#[test]
fn stats_count_nan_and_inf_and_leave_them_out_of_the_rest() {
    let workspace = Workspace::new();
    let mut model = tensorferry::TensorMap::new();
    let values =
        [f32::NAN, f32::NEG_INFINITY].into_iter().chain((-3..=17).map(|n| n as f32)).collect();
    model.insert("w", tensorferry::Tensor::from_vec::<f32>(values, &[23]).unwrap()).unwrap();
    tensorferry::save(&model, workspace.path("m.pt")).unwrap();
    assert_eq!(
        parse(&workspace, "inspect m.pt --stats --json")["tensors"][0]["stats"],
        json!({"min": -3.0, "max": 17.0, "mean": 7.0, "nan": 1, "inf": 1})
    );
    assert!(workspace.run("inspect m.pt --verify").err.contains("NaN or Inf in 1 tensor: w"));
}

#[test]
fn a_printed_recipe_saved_by_windows_gives_the_same_file() {
    let workspace = Workspace::new();
    let text = format!("\u{feff}{}", workspace.run("recipes llama").out.replace('\n', "\r\n"));
    std::fs::write(
        workspace.path("é.toml"),
        text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>(),
    )
    .unwrap();
    workspace.run("convert samples/tiny-llama a.gguf --threads 1");
    workspace.run("convert samples/tiny-llama b.gguf --recipe é.toml");
    assert_eq!(
        std::fs::read(workspace.path("a.gguf")).unwrap(),
        std::fs::read(workspace.path("b.gguf")).unwrap()
    );
}

#[test]
fn names_and_metadata_cannot_steer_the_terminal() {
    let workspace = Workspace::new();
    let hostile = r"\u001b[2J\u009b\r\u202e";
    let header = format!(
        r#"{{"__metadata__":{{"k{hostile}":"{hostile}"}},"w{hostile}":{{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}}}"#
    );
    workspace.write_safetensors("m.safetensors", &header, 4);
    for args in [
        "inspect #",
        "inspect # --json",
        "convert # o.pt --dry-run",
        "convert # o.pt --include x",
        "diff # samples/tiny-llama",
        "infer # #",
    ] {
        let run = workspace.run(&args.replace('#', "m.safetensors"));
        let printed = run.out + &run.err;
        assert!(
            printed.contains("[2J") && !printed.contains(['\x1b', '\u{9b}', '\r', '\u{202e}']),
            "{args}: {printed:?}"
        );
    }
}

#[test]
fn colour_is_off_unless_forced_and_completions_know_the_flags() {
    let workspace = Workspace::new();
    let forced = workspace.command("inspect absent").env("CLICOLOR_FORCE", "1").output().unwrap();
    assert!(forced.stderr.contains(&0x1b) && !workspace.run("inspect absent").err.contains('\x1b'));
    assert!(workspace.run("completions bash").out.contains("--max-shard-size"));
}

#[test]
fn an_error_as_json_has_its_kind_file_and_tensor() {
    let workspace = Workspace::new();
    let header = r#"{"w":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}}"#;
    workspace.write_safetensors("bad.safetensors", header, 4);
    let error = |args: &str| {
        let run = workspace.run(&format!("{args} --json-errors"));
        assert_eq!((run.status, run.out.as_str()), (Some(2), ""));
        serde_json::from_str::<Value>(&run.err).unwrap()["error"].take()
    };
    let found = error("inspect bad.safetensors");
    assert_eq!(keys(&found), "kind message file tensor help");
    assert_eq!(
        [&found["kind"], &found["file"], &found["tensor"]],
        ["malformed", "bad.safetensors", "w"]
    );
    assert_eq!(error("convert --no-such-flag")["kind"], "invalid");
}

#[test]
fn a_dash_is_not_taken_for_a_files_name() {
    let workspace = Workspace::new();
    let run = workspace.run("convert samples/checkpoint.pt - --to safetensors");
    assert!(run.status == Some(2) && run.err.contains("standard output"), "{}", run.err);
    assert_eq!(workspace.files(), [""; 0]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_name_that_is_not_utf8_is_kept_or_refused() {
    use std::os::unix::ffi::OsStrExt;

    let (workspace, name) = (Workspace::new(), std::ffi::OsStr::from_bytes(b"caf\xe9.gguf"));
    for (options, status, files) in [("--max-shard-size 12KB", 2, 1), ("", 0, 2)] {
        let mut command = workspace.command(&format!("convert {options} samples/tiny-llama"));
        assert_eq!(command.arg(name).output().unwrap().status.code(), Some(status));
        assert_eq!(workspace.path("").read_dir().unwrap().count(), files);
    }
    assert!(workspace.path("").join(name).exists());
}

#[test]
fn a_change_of_metadata_on_the_way_back_reaches_the_config() {
    let workspace = Workspace::new();
    workspace.run("convert samples/tiny-llama m.gguf");
    workspace.run("convert m.gguf back/ --meta llama.context_length=77");
    let config = std::fs::read(workspace.path("back/config.json")).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&config).unwrap()["max_position_embeddings"], 77);
}

#[test]
fn what_does_nothing_in_a_recipe_gets_a_warning_with_its_line() {
    let workspace = Workspace::new();
    let recipe =
        "format = 1\nvars.x = 1\ntensors.'*' = '*'\ncast = [{ from = 'quux', to = 'f16' }]";
    std::fs::write(workspace.path("r.toml"), recipe).unwrap();
    let run = workspace.run("convert samples/checkpoint.pt m.safetensors --recipe r.toml");
    assert_eq!(run.status, Some(0));
    assert!(run.err.contains("warning: r.toml:2: nothing uses the variable `x`"), "{}", run.err);
    assert!(run.err.contains("warning: r.toml:4: `quux` is not a dtype"), "{}", run.err);
}

#[test]
fn yarns_attention_factor_is_ambiguous_only_in_another_tools_file() {
    let workspace = Workspace::new();
    let yarn = "--meta llama.rope.scaling.type=yarn --meta llama.rope.scaling.factor=4 \
                --meta llama.rope.scaling.attn_factor=1.5";
    for (edit, is_ambiguous) in [("", false), ("--drop-meta transformers.*", true)] {
        workspace.run(&format!("convert samples/tiny-llama m.gguf --force {yarn} {edit}"));
        let run = workspace.run("convert m.gguf back/ --force");
        assert_eq!(run.status, Some(0), "{}", run.err);
        assert_eq!(run.err.contains("converters disagree"), is_ambiguous, "{}", run.err);
    }
}
