//! The recipes `blip2` and `blip2-hf`.

use serde_json::json;
use tensorferry::{DType, Report, Result, TensorMap, TensorStore};

use super::{assert_refused, dispensable, real, renamed, without};
use crate::{Scratch, model, random, says, values};

const PAIRS: [(&str, &str); 5] = [
    ("lavis-opt", "lavis-paddle-opt"),
    ("lavis-stage1", "lavis-paddle-stage1"),
    ("lavis-opt", "paddlemix-opt"),
    ("lavis-t5", "paddlemix-opt"),
    ("lavis-stage1", "paddlemix-stage1"),
];

/// The files `lavis.pth` and `paddle.pdparams`, and LAVIS's file of the frozen ViT, `vit.pth`.
fn files(lavis: &TensorMap, paddle: &TensorMap) -> Scratch {
    let scratch = Scratch::new();
    scratch.save(lavis, "bare.pth");
    scratch
        .convert("bare.pth", "lavis.pth", |options| options.wrap = Some("model".into()))
        .unwrap();
    scratch.save(paddle, "paddle.pdparams");

    let mut vit = model(1, "norm.weight 32, norm.bias 32, head.weight 8 32, head.bias 8");
    for (name, tensor) in without(&real("lavis-opt"), ".blocks.1.").iter() {
        let Some(name) = name.strip_prefix("visual_encoder.") else { continue };
        for block in 0..if name.starts_with("blocks.") { 40 } else { 1 } {
            let name = name.replace("blocks.0.", &format!("blocks.{block}."));
            vit.insert(&name, random(&name, tensor.shape())).unwrap();
        }
    }
    scratch.save(&vit, "vit.pth");
    scratch
}

fn to_paddle(scratch: &Scratch, more: &[(&str, &str)]) -> Result<Report> {
    let with = [&[("template", "paddle.pdparams")], more].concat();
    scratch.convert("lavis.pth", "out.pdparams", scratch.recipe("blip2", &with))
}

fn to_lavis(scratch: &Scratch, input: &str, more: &[(&str, &str)]) -> Result<Report> {
    let with = [&[("template", "lavis.pth")], more].concat();
    scratch.convert(input, "out.pth", |options| {
        scratch.recipe("blip2", &with)(options);
        options.reverse = true;
    })
}

fn is_frozen_or_unused(name: &str) -> bool {
    ["_model.", "token_type_embeddings", "position_ids"].iter().any(|part| name.contains(part))
}

#[test]
fn each_stage_goes_to_each_paddle_model_and_back() {
    for (lavis, paddle) in PAIRS {
        let (source, template) = (real(lavis), real(paddle));
        let scratch = files(&source, &template);
        to_paddle(&scratch, &[]).unwrap();
        let out = scratch.open("out.pdparams");
        assert!(template.names().all(|name| out.get(name).is_some() || is_frozen_or_unused(name)));

        let block = |store: &dyn TensorStore, name| {
            values(store, &format!("visual_encoder.blocks.1.attn.{name}"))
        };
        let fused = [block(&source, "q_bias"), vec![0.0; 32], block(&source, "v_bias")].concat();
        assert_eq!(block(&out, "qkv.bias"), fused);
        assert_eq!(block(&out, "proj.weight")[1], block(&source, "proj.weight")[32]);

        to_lavis(&scratch, "out.pdparams", &[]).unwrap();
        let back = scratch.open("out.pth");
        assert_eq!(back.checkpoint().root.as_deref(), Some("model"));
        for name in source.names().filter(|name| !is_frozen_or_unused(name)) {
            assert_eq!(values(&back, name), values(&source, name), "{paddle}: {name}");
        }
    }
}

#[test]
fn the_tied_heads_are_not_transposed() {
    for (stage, from, to) in [
        ("opt", "opt_model.lm_head.weight", "opt_model.lm_head.decoder_weight"),
        (
            "stage1",
            "Qformer.cls.predictions.decoder.weight",
            "Qformer.cls.predictions.decoder.weight",
        ),
    ] {
        let source = real(&format!("lavis-{stage}"));
        let scratch = files(&source, &real(&format!("lavis-paddle-{stage}")));
        to_paddle(&scratch, &[]).unwrap();
        assert_eq!(values(&scratch.open("out.pdparams"), to), values(&source, from));
    }
}

#[test]
fn the_trained_qkv_bias_comes_back_and_not_the_unused_ones() {
    let tuned = real("lavis-paddle-opt");
    let scratch = files(&real("lavis-opt"), &tuned);
    assert!(!says(&to_lavis(&scratch, "paddle.pdparams", &[]).unwrap(), "loses values"));
    let fused = values(&tuned, "visual_encoder.blocks.0.attn.qkv.bias");
    let back = |part| {
        values(&scratch.open("out.pth"), &format!("visual_encoder.blocks.0.attn.{part}_bias"))
    };
    assert_eq!([back("q"), back("v")], [&fused[..32], &fused[64..]]);
}

#[test]
fn only_what_is_frozen_or_unused_may_be_missing() {
    let (lavis, paddle) = (real("lavis-opt"), real("lavis-paddle-opt"));
    let scratch = files(&lavis, &paddle);
    let spare = dispensable(&scratch, (&lavis, "lavis.pth"), || to_paddle(&scratch, &[]));
    assert_eq!(spare, ["Qformer.bert.embeddings.position_ids", "opt_model.lm_head.weight"]);

    scratch.save_over(&lavis, "lavis.pth");
    let back = || to_lavis(&scratch, "paddle.pdparams", &[]);
    let mut spare = dispensable(&scratch, (&paddle, "paddle.pdparams"), back);
    spare.retain(|name| !is_frozen_or_unused(name));
    assert_eq!(spare, ["q", "v"].map(|part| format!("visual_encoder.blocks.1.attn.{part}_bias")));
}

#[test]
fn a_frozen_vit_comes_from_its_file_and_a_trained_one_is_not_lost() {
    let (lavis, paddle) = (real("lavis-opt"), real("lavis-paddle-opt"));
    let frozen = |model| without(model, "visual_encoder.");
    let from_its_file = |scratch: &Scratch, output: &str| {
        let name = "blocks.1.mlp.fc1.bias";
        values(&scratch.open(output), &format!("visual_encoder.{name}"))
            == values(&scratch.open("vit.pth"), name)
    };

    let scratch = files(&frozen(&lavis), &paddle);
    assert_refused(to_paddle(&scratch, &[]), "the checkpoint has none");
    assert_refused(to_lavis(&scratch, "paddle.pdparams", &[]), "no place for it");
    to_paddle(&scratch, &[("vit", "vit.pth")]).unwrap();
    assert!(from_its_file(&scratch, "out.pdparams"));

    let scratch = files(&lavis, &frozen(&paddle));
    assert_refused(to_paddle(&scratch, &[]), "no place for it");
    assert_refused(to_lavis(&scratch, "paddle.pdparams", &[]), "the checkpoint has none");
    to_lavis(&scratch, "paddle.pdparams", &[("vit", "vit.pth")]).unwrap();
    assert!(from_its_file(&scratch, "out.pth"));

    to_paddle(&files(&frozen(&lavis), &frozen(&paddle)), &[]).unwrap();
}

#[test]
fn a_model_that_the_release_took_gives_the_same_tensors_as_f32() {
    let lavis = "b.#.attn.q_bias 2, b.#.attn.v_bias 2, b.#.attn.qkv.weight 6 2, b.#.square.weight 2 2, word_embeddings.weight 2 2, conv.weight 2 2 2 2, unwanted 1";
    let paddle = "conv.weight 2 2 2 2, b.#.attn.qkv.weight 2 6, b.#.attn.qkv.bias 6, b.#.square.weight 2 2, word_embeddings.weight 2 2, opt_model.opt.w 1";
    let scratch = files(&model(1, lavis), &model(1, paddle));
    scratch.convert("bare.pth", "lavis.pth", |options| options.dtype = Some("f16".into())).unwrap();

    let report = to_paddle(&scratch, &[]).unwrap();
    assert!(
        says(&report, "does not have: unwanted") && says(&report, "may be absent: opt_model.opt.w")
    );
    let out = scratch.open("out.pdparams");
    assert!(out.names().eq(model(1, paddle).names().take(5)));
    assert!(out.entries().unwrap().iter().all(|(_, tensor)| tensor.dtype() == DType::F32));
}

/// An OPT without the prefix `model.`, as some are published.
fn opt() -> TensorMap {
    let mut lines = "embed_tokens.weight 512 20, embed_positions.weight 66 20, final_layer_norm.weight 20, final_layer_norm.bias 20".to_owned();
    for module in
        "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.out_proj fc1 fc2".split(' ')
    {
        lines += &format!(", layers.#.{module}.weight 20 20, layers.#.{module}.bias 20");
    }
    for norm in ["self_attn_layer_norm", "final_layer_norm"] {
        lines += &format!(", layers.#.{norm}.weight 20, layers.#.{norm}.bias 20");
    }
    renamed(&model(2, &lines), |name| Some(format!("decoder.{name}")))
}

fn files_with_opt(lavis: &TensorMap) -> Scratch {
    let scratch = files(lavis, &model(1, "unused 1"));
    scratch.copy("samples/tiny-llama", "opt"); // for its tokenizer
    scratch.save_over(&opt(), "opt/model.safetensors");
    let config = json!({"model_type": "opt", "vocab_size": 512, "hidden_size": 20, "num_hidden_layers": 2, "torch_dtype": "float16"});
    scratch.write("opt/config.json", config.to_string());
    scratch
}

fn to_transformers(scratch: &Scratch, more: &[(&str, &str)]) -> Result<Report> {
    let with = [&[("language", "opt")], more].concat();
    scratch.convert("lavis.pth", "hf/", scratch.recipe("blip2-hf", &with))
}

#[test]
fn transformers_gets_39_blocks_and_the_checkpoints_tensors_win() {
    let (mut lavis, trained) = (real("lavis-opt"), "model.decoder.layers.1.fc1.bias");
    lavis.insert(format!("opt_model.{trained}"), random("trained", &[20])).unwrap();
    let scratch = files_with_opt(&lavis);
    to_transformers(&scratch, &[("vit", "vit.pth")]).unwrap();

    let (out, config) = (scratch.open("hf"), scratch.json("hf/config.json"));
    let block =
        |number| values(&out, &format!("vision_model.encoder.layers.{number}.mlp.fc1.bias"));
    assert_eq!(block(1), values(&lavis, "visual_encoder.blocks.1.mlp.fc1.bias"));
    assert_eq!(block(38), values(&scratch.open("vit.pth"), "blocks.38.mlp.fc1.bias"));
    assert_eq!(
        values(&out, &format!("language_model.{trained}")),
        values(&lavis, &format!("opt_model.{trained}"))
    );
    assert_eq!(config["vision_config"]["num_hidden_layers"], 39);
    assert_eq!(config["text_config"]["torch_dtype"], "float32");
    assert_eq!(config["image_token_index"], scratch.json("hf/added_tokens.json")["<image>"]);
}

#[test]
fn transformers_gets_a_whole_model_or_none() {
    let lavis = real("lavis-opt");
    let scratch = files_with_opt(&lavis);
    let convert = || to_transformers(&scratch, &[]);
    assert_eq!(dispensable(&scratch, (&opt(), "opt/model.safetensors"), convert), [""; 0]);
    scratch.save_over(&opt(), "opt/model.safetensors");
    let spare = dispensable(&scratch, (&lavis, "lavis.pth"), convert);
    assert_eq!(spare, ["Qformer.bert.embeddings.position_ids", "opt_model.lm_head.weight"]);

    let mut adapted = lavis.clone();
    adapted
        .insert("opt_model.model.decoder.layers.0.fc1.lora_A.weight", random("", &[2, 20]))
        .unwrap();
    for (checkpoint, reason) in [
        (without(&lavis, "visual_encoder."), "no ViT-g is in the checkpoint"),
        (real("lavis-t5"), "of the type `t5`"),
        (real("paddlemix-opt"), "LAVIS's names"),
        (adapted, "used by no rule"),
    ] {
        scratch.save_over(&checkpoint, "lavis.pth");
        assert_refused(convert(), reason);
    }
}
