//! Folders, shards and the files beside the weights.

use tensorferry::{ErrorKind, Format, TensorMap, TensorStore, Writer};

use crate::{Scratch, has_code, model, says, values};

#[test]
fn a_folder_carries_its_files_and_the_config_keeps_a_true_dtype() {
    let scratch = Scratch::new();
    scratch.save(&model(1, "w 2 2"), "in/pytorch_model.bin");
    scratch.write(
        "in/config.json",
        "\u{feff}{\"torch_dtype\" : \"float32\", \"max\": Infinity, \"text\": {\"dtype\":\"float32\"}}\r\n",
    );
    scratch.write("in/modules.json", r#"[{"path": ""}, {"path": "1_Pooling"}]"#);
    ["tokenizer.model", "1_Pooling/config.json", "training_args.bin", "cover.png"]
        .iter()
        .for_each(|name| scratch.write(&format!("in/{name}"), "x"));
    let report =
        scratch.convert("in", "out/", |options| options.dtype = Some("bf16".into())).unwrap();
    assert_eq!(
        scratch.list("out"),
        ["1_Pooling", "config.json", "model.safetensors", "modules.json", "tokenizer.model"]
    );
    let config = std::fs::read_to_string(scratch.path("out/config.json")).unwrap();
    assert_eq!(
        config.split_whitespace().collect::<String>(),
        r#"{"torch_dtype":"bfloat16","max":Infinity,"text":{"dtype":"bfloat16"}}"#
    );
    assert!(says(&report, "not carried along: cover.png, training_args.bin"));
}

#[test]
fn resharding_in_place_leaves_no_stale_file_and_touches_no_other() {
    let (scratch, source) = (Scratch::new(), model(4, "l.# 4"));
    scratch.save(&source, "m/model.safetensors");
    scratch.write("m/adapter.safetensors", "not ours");
    let reshard = |size: Option<u64>| {
        scratch.convert("m", "m/", |options| options.max_shard_size = size).unwrap();
        assert!(
            source.names().all(|name| values(&scratch.open("m"), name) == values(&source, name))
        );
        scratch.list("m").join(" ").replace(".safetensors", "")
    };
    assert_eq!(
        reshard(Some(16)),
        "adapter model-00001-of-00004 model-00002-of-00004 model-00003-of-00004 model-00004-of-00004 model.index.json"
    );
    assert_eq!(
        reshard(Some(32)),
        "adapter model-00001-of-00002 model-00002-of-00002 model.index.json"
    );
    let unforced = scratch.convert("m", "m/", |options| options.writer = Writer::new());
    assert_eq!(unforced.unwrap_err().kind(), ErrorKind::Exists);
    assert_eq!(reshard(None), "adapter model");
}

#[test]
fn shards_of_each_format_are_read_as_one_and_a_missing_one_is_an_error() {
    let (scratch, source) = (Scratch::new(), model(3, "l.# 32"));
    scratch.save(&source, "in.pt");
    for format in [Format::Safetensors, Format::Torch, Format::Paddle, Format::Gguf] {
        let folder = format!("{format}/");
        let report = scratch
            .convert("in.pt", &folder, |options| {
                (options.format, options.max_shard_size) = (Some(format), Some(128))
            })
            .unwrap();
        for path in [&folder, &report.outputs[0].path] {
            assert!(
                source
                    .names()
                    .all(|name| values(&scratch.open(path), name) == values(&source, name)),
                "{path}"
            );
        }
        std::fs::remove_file(
            &report.files.iter().find(|file| file.path.contains("00002-of")).unwrap().path,
        )
        .unwrap();
        assert!(
            tensorferry::open(scratch.path(&folder))
                .unwrap_err()
                .to_string()
                .contains("00002-of-00003")
        );
    }
}

#[test]
fn shards_without_an_index_are_joined_and_one_alone_is_called_a_part() {
    let scratch = Scratch::new();
    scratch.save(&model(1, "a 1"), "m/w-00001-of-00002.safetensors");
    scratch.save(&model(1, "b 1"), "m/w-00002-of-00002.safetensors");
    assert_eq!(scratch.open("m").names().collect::<Vec<_>>(), ["a", "b"]);
    assert!(
        scratch.open("m/w-00002-of-00002.safetensors").checkpoint().notices[0]
            .message
            .contains("only part 2 of 2")
    );
}

#[test]
fn merging_a_split_file_beside_its_parts_keeps_them() {
    let scratch = Scratch::new();
    scratch.save(&model(2, "l.# 32"), "in.pt");
    scratch.convert("in.pt", "s/m.gguf", |options| options.max_shard_size = Some(128)).unwrap();
    scratch.convert("s/m-00001-of-00002.gguf", "s/m.gguf", |_| {}).unwrap();
    assert_eq!(scratch.list("s"), ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "m.gguf"]);
}

#[test]
fn a_folder_with_several_checkpoints_is_not_guessed_at() {
    let scratch = Scratch::new();
    ["m/best.pt", "m/optimizer.pt"].iter().for_each(|name| scratch.save(&model(1, "a 1"), name));
    assert_eq!(scratch.open("m").names().count(), 1);
    scratch.save(&model(1, "a 1"), "m/last.pt");
    assert!(
        tensorferry::open(scratch.path("m")).unwrap_err().message().contains("best.pt, last.pt")
    );
}

#[cfg(unix)]
#[test]
fn the_symlinks_of_a_hugging_face_cache_work() {
    let (scratch, snapshot) = (Scratch::new(), "models--org--tiny/snapshots/abc");
    scratch.copy("samples/tiny-llama", "models--org--tiny/blobs");
    std::fs::create_dir_all(scratch.path(snapshot)).unwrap();
    for name in scratch.list("models--org--tiny/blobs") {
        std::os::unix::fs::symlink(
            format!("../../blobs/{name}"),
            scratch.path(snapshot).join(name),
        )
        .unwrap();
    }
    scratch.convert(snapshot, "m.gguf", |_| {}).unwrap();
    assert_eq!(scratch.open("m.gguf").metadata().get("general.name"), Some(&"tiny".into()));
}

#[test]
fn whatever_a_folder_leaves_behind_is_named() {
    let scratch = Scratch::new();
    scratch.save(&model(2, "l.# 4"), "in.pt");
    scratch.convert("in.pt", "in/", |options| options.max_shard_size = Some(16)).unwrap();
    ["in/config.json", "in/mm_projector.bin", "in/speech/config.json"]
        .iter()
        .for_each(|name| scratch.write(name, "{}"));
    let report = scratch.convert("in", "out/", |_| {}).unwrap();
    assert!(
        ["also has mm_projector.bin", "along: speech/"].iter().all(|words| says(&report, words))
    );
}

#[test]
fn a_file_supersedes_the_index_and_shards_of_its_name() {
    let scratch = Scratch::new();
    scratch.save(&model(2, "l.# 4"), "in.pt");
    scratch
        .convert("in.pt", "s/model.safetensors", |options| options.max_shard_size = Some(16))
        .unwrap();
    scratch.convert("in.pt", "s/model.safetensors", |_| {}).unwrap();
    assert_eq!(scratch.list("s"), ["model.safetensors"]);
}

#[test]
fn the_weights_of_diffusers_and_peft_keep_their_names() {
    let scratch = Scratch::new();
    scratch.save(&model(1, "a 1"), "lora/adapter_model.bin");
    scratch.convert("lora", "out/", |_| {}).unwrap();
    assert_eq!(scratch.list("out"), ["adapter_model.safetensors"]);
    scratch.save(&model(1, "stray 1"), "lora/value_head.safetensors");
    assert!(scratch.open("lora").names().eq(["a"]));
}

#[test]
fn an_index_beside_a_whole_file_is_refused_while_they_are_different_models() {
    let scratch = Scratch::new();
    scratch.save(&model(2, "old.# 4"), "in.pt");
    scratch.convert("in.pt", "m/", |options| options.max_shard_size = Some(16)).unwrap();
    let put_beside = |whole: &TensorMap| {
        scratch.save(whole, "new.safetensors");
        std::fs::copy(scratch.path("new.safetensors"), scratch.path("m/model.safetensors"))
            .unwrap();
    };
    let opened = || {
        let model = scratch.open("m");
        (model.names().count(), model.checkpoint().notices[0].message.clone())
    };
    let mut whole = model(2, "old.# 4");
    put_beside(&whole);
    assert!(matches!(opened(), (2, notice) if notice.contains("read only model.safetensors;")));
    whole.set("old.1", crate::random("trained", &[4]));
    for other in [whole, model(1, "new 4")] {
        put_beside(&other);
        assert!(scratch.refusal("m").contains("are different models"));
    }
    assert_eq!(scratch.open("m/model.safetensors.index.json").names().count(), 2);
    for part in [1, 2] {
        std::fs::remove_file(scratch.path(&format!("m/model-0000{part}-of-00002.safetensors")))
            .unwrap();
    }
    assert!(matches!(opened(), (1, notice) if notice.contains("whose shards are gone")));
}

#[test]
fn a_variant_gives_way_to_the_plain_weights_and_its_index_stays_behind() {
    let scratch = Scratch::new();
    scratch.save(&model(1, "plain 1"), "unet/diffusion_pytorch_model.safetensors");
    scratch.save(&model(1, "half 1"), "unet/diffusion_pytorch_model.fp16.safetensors");
    scratch.write("unet/diffusion_pytorch_model.safetensors.index.bf16.json", "{}");
    assert!(says(
        &scratch.convert("unet", "out/", |_| {}).unwrap(),
        "also has diffusion_pytorch_model.fp16"
    ));
    assert_eq!(scratch.list("out"), ["diffusion_pytorch_model.safetensors"]);
    assert!(scratch.open("out").names().eq(["plain"]));
}

#[test]
fn a_healthy_checkpoint_of_another_kind_is_not_called_damaged() {
    let scratch = Scratch::new();
    scratch.write("dcp/__0_0.distcp", b"PK\x03\x04 several archives, one after another");
    scratch.write("inference/model.pdiparams", [&[0; 16][..], &[4, 0, 0, 0, 8, 5]].concat());
    scratch.save(&model(1, "w 1"), "pipeline/unet/diffusion_pytorch_model.safetensors");
    for (path, words) in [
        ("dcp", "distributed checkpoint"),
        ("dcp/__0_0.distcp", "distributed checkpoint"),
        ("inference/model.pdiparams", "Paddle inference model"),
        ("pipeline", "one of the folders in it: unet"),
    ] {
        let error = tensorferry::open(scratch.path(path)).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn packed_codes_are_copied_but_never_cast() {
    let scratch = Scratch::new();
    scratch.save(&model(1, "w 4, w.absmax 1"), "nf4/model.safetensors");
    let config = r#"{"quantization_config": {"quant_method": "bitsandbytes"}}"#;
    scratch.write("nf4/config.json", config);
    assert_eq!(scratch.convert("nf4", "out/", |_| {}).unwrap().tensor_count(), 2);
    let cast = scratch.convert("nf4", "out/", |options| options.dtype = Some("f16".into()));
    assert!(cast.unwrap_err().message().contains("w.absmax"));
}

#[test]
fn a_pipeline_converts_as_a_whole() {
    let scratch = Scratch::new();
    let index = r#"{"unet": ["diffusers", "U"], "text": ["transformers", "T"], "scheduler": ["diffusers", "S"]}"#;
    scratch.write("in/model_index.json", index);
    scratch.save(&model(1, "w 2, ema 2"), "in/unet/diffusion_pytorch_model.bin");
    scratch.save(&model(1, "w 3"), "in/text/pytorch_model.bin");
    scratch.write("in/text/config.json", r#"{"dtype": "float32"}"#);
    scratch.write("in/scheduler/scheduler_config.json", "{}");
    scratch
        .convert("in", "out/", |options| {
            options.dtype = Some("f16".into());
            options.filter = tensorferry::NameFilter::new().exclude("unet/ema").unwrap();
        })
        .unwrap();
    assert_eq!(scratch.list("out"), ["model_index.json", "scheduler", "text", "unet"]);
    assert_eq!(scratch.list("out/unet"), ["diffusion_pytorch_model.safetensors"]);
    assert_eq!(scratch.json("out/text/config.json")["dtype"], "float16");
    let out = scratch.open("out");
    assert!(out.names().eq(["text/w", "unet/w"]));
    assert_eq!(out.tensor("unet/w").unwrap().dtype(), tensorferry::DType::F16);
    assert!(scratch.convert("in", "one.safetensors", |_| {}).is_err());
}

#[test]
fn the_config_may_name_the_weights() {
    let scratch = Scratch::new();
    scratch.save(&model(1, "stale 1"), "in/model.safetensors");
    scratch.save(&model(1, "wanted 1"), "in/other.safetensors");
    scratch.write("in/config.json", r#"{"transformers_weights": "other.safetensors"}"#);
    scratch.convert("in", "out/", |_| {}).unwrap();
    assert!(scratch.open("out/model.safetensors").names().eq(["wanted"]));
    assert_eq!(scratch.json("out/config.json"), serde_json::json!({}));
}

#[test]
fn a_variant_that_loses_its_name_is_told_of() {
    let scratch = Scratch::new();
    scratch.save(&model(1, "w 1"), "in/diffusion_pytorch_model.fp16.safetensors");
    assert!(has_code(&scratch.convert("in", "out/", |_| {}).unwrap(), "variant-name"));
}

#[test]
fn a_checkpoint_opens_from_bytes() {
    let scratch = Scratch::new();
    scratch.save(&model(1, "w 2"), "m.pt");
    let bytes = std::fs::read(scratch.path("m.pt")).unwrap();
    let source = tensorferry::store::MemorySource::new("upload", bytes);
    let opened = tensorferry::Opener::new().open_source(std::sync::Arc::new(source)).unwrap();
    assert_eq!(values(&opened, "w"), values(&model(1, "w 2"), "w"));
}
