//! The recipes `internvl`, `otter` and `paligemma`, with what they mend.

use serde_json::json;
use tensorferry::{DType, TensorMap, TensorStore, Value};

use crate::{Scratch, model, says, values};

/// Each `module extents` as its weight and its bias.
fn with_biases(prefix: &str, modules: &str) -> String {
    let both = |module: &str| {
        let (name, shape) = module.split_once(' ').unwrap();
        format!(
            "{prefix}{name}.weight {shape}, {prefix}{name}.bias {},",
            shape.split(' ').next().unwrap()
        )
    };
    modules.split(", ").map(both).collect()
}

fn decoder(prefix: &str, vocab: usize, norms: &[&str]) -> String {
    let projections = ["q", "k", "v", "o"]
        .map(|name| format!("self_attn.{name}_proj"))
        .into_iter()
        .chain(["gate", "up", "down"].map(|name| format!("mlp.{name}_proj")));
    let layer = projections
        .map(|name| format!("{name}.weight 4 4"))
        .chain(norms.iter().map(|norm| format!("{norm}_layernorm.weight 4")));
    layer.map(|line| format!("{prefix}layers.#.{line},")).collect::<String>()
        + &format!("{prefix}embed_tokens.weight {vocab} 4, {prefix}norm.weight 4,")
}

fn internvl() -> (Scratch, TensorMap) {
    let layer = "vision_model.encoder.layers.#.";
    let source = model(2, &[
        &*with_biases(layer, "attn.qkv 6 2, attn.proj 2 2, norm1 2, norm2 2, mlp.fc1 4 2, mlp.fc2 2 4"),
        &format!("{layer}ls1 2, {layer}ls2 2, {layer}attn.q_norm.weight 2, {layer}attn.k_norm.weight 2,"),
        &with_biases("", "mlp1.0 2, mlp1.1 4 2, mlp1.3 4 4, vision_model.embeddings.patch_embedding 2 3 1 1"),
        "vision_model.embeddings.class_embedding 1 1 2, vision_model.embeddings.position_embedding 1 5 2, language_model.lm_head.weight 8 4,",
        &decoder("language_model.model.", 8, &["input"]),
    ].concat());
    let scratch = Scratch::new();
    scratch.save(&source, "custom/model.safetensors");
    scratch.write("custom/config.json", "{}");
    scratch.write(
        "hf/config.json",
        json!({"dtype": "float16", "tie_word_embeddings": false, "vision_config": {"num_hidden_layers": 2}})
            .to_string(),
    );
    scratch.write("hf/processor_config.json", "{}");
    (scratch, source)
}

#[test]
fn internvl_alone_splits_qkv_keeps_the_qk_norms_and_says_what_it_lacks() {
    let (scratch, source) = internvl();
    assert!(says(
        &scratch.convert("custom", "out/", scratch.recipe("internvl", &[])).unwrap(),
        "only the weights"
    ));
    assert_eq!(scratch.list("out"), ["model.safetensors"]);
    let out = |name: &str| {
        values(&scratch.open("out"), &format!("vision_tower.encoder.layer.1.attention.{name}"))
    };
    assert_eq!(
        out("k_proj.weight"),
        values(&source, "vision_model.encoder.layers.1.attn.qkv.weight")[4..8]
    );
    assert_eq!(
        out("k_norm.weight"),
        values(&source, "vision_model.encoder.layers.1.attn.k_norm.weight")
    );
}

#[test]
fn internvl_takes_the_dtype_and_files_of_a_reference_and_is_held_to_its_weights() {
    let (scratch, _) = internvl();
    let convert =
        || scratch.convert("custom", "out/", scratch.recipe("internvl", &[("reference", "hf")]));
    assert!(convert().unwrap().distance.is_none());
    assert_eq!(scratch.list("out"), ["config.json", "model.safetensors", "processor_config.json"]);
    let mut reference = TensorMap::from_store(&scratch.open("out")).unwrap();
    let head = reference.remove("language_model.lm_head.weight").unwrap();
    assert_eq!(head.dtype(), DType::F16);

    scratch.save(&reference, "hf/model.safetensors");
    assert!(
        convert()
            .unwrap_err()
            .message()
            .ends_with("not in the template:\n  language_model.lm_head.weight")
    );
    reference.insert("language_model.lm_head.weight", head.affine(1.0, 0.5).unwrap()).unwrap();
    scratch.save(&reference, "hf/model.safetensors");
    assert_eq!(convert().unwrap().distance.unwrap().total_l2, 8f64.sqrt());
}

#[test]
fn otter_alone_mends_the_wrapper_the_prefix_high_layers_and_words_with_ff() {
    let scratch = Scratch::new();
    let old = "perceiver.layers.10.0.to_q.weight 2 2, perceiver.layers.11.1.0.weight, lang_encoder.x.ff.1.weight, lang_encoder.x.ff_gate, lang_encoder.offset.buffer, lang_encoder.gated_cross_attn_layers.3.ff_gate";
    scratch.save(&model(1, &format!("module.{}", old.replace(", ", ", module."))), "bare.pt");
    scratch
        .convert("bare.pt", "in.pt", |options| options.wrap = Some("model_state_dict".into()))
        .unwrap();
    let report = scratch.convert("in.pt", "out.pt", scratch.recipe("otter", &[])).unwrap();
    assert!(says(&report, "no place for 3 of the checkpoint's tensors"));
    let new = "perceiver.layers.10.to_q.weight, perceiver.layers.11.feed_forward.0.weight, lang_encoder.x.feed_forward.1.weight, lang_encoder.x.ff_gate, lang_encoder.offset.buffer";
    assert!(scratch.open("out.pt").names().eq(new.split(", ")));
}

/// Puts a SentencePiece tokenizer in the folder, and returns its size.
fn sentencepiece(scratch: &Scratch, folder: &str) -> usize {
    let pieces =
        std::fs::read(crate::repository("crates/vocab/tests/fixtures/llama/tokenizer.model"))
            .unwrap();
    // A further protobuf field, `normalizer_spec { add_dummy_prefix: false }`, as Gemma's has.
    scratch
        .write(&format!("{folder}/tokenizer.model"), [&pieces[..], b"\x1a\x02\x18\x00"].concat());
    let folder = tensorferry::store::LocalFolder::new(scratch.path(folder));
    tensorferry_vocab::Vocab::read(&folder, &Default::default()).unwrap().len()
}

const OTTER_INPUTS: [(&str, &str); 3] =
    [("config", "c.json"), ("llama", "llama"), ("clip", "clip")];

/// The checkpoint `in.pt` with its bases, and the LLaMA base's vocabulary size.
fn otter() -> (Scratch, usize) {
    let scratch = Scratch::new();
    let vocab = sentencepiece(&scratch, "llama");
    let llama = model(
        1,
        &format!(
            "{} lm_head.weight {vocab} 4",
            decoder("model.", vocab, &["input", "post_attention"])
        ),
    );
    scratch.save(&llama, "llama/model.safetensors");
    let clip =
        "embeddings.class_embedding 2, pre_layrnorm.weight 2, post_layernorm.weight 2, encoder.layers.0.w 2"
            .replace(", ", ", vision_model.");
    scratch.save(
        &model(1, &format!("vision_model.{clip}, text_model.w 1, logit_scale")),
        "clip/model.safetensors",
    );
    let cross = "attn_gate, ff_gate, attn.norm.weight 4, attn.norm.bias 4, attn.to_q.weight 8 4, attn.to_kv.weight 16 2, attn.to_out.weight 4 8, ff.0.weight, ff.0.bias, ff.1.weight, ff.3.weight";
    let perceiver = "0.norm_media.weight 2, 0.norm_media.bias 2, 0.norm_latents.weight 2, 0.norm_latents.bias 2, 0.to_q.weight 8 2, 0.to_kv.weight 16 2, 0.to_out.weight 2 8, 1.0.weight, 1.0.bias, 1.1.weight, 1.3.weight";
    let under = |prefix: &str, names: &str| {
        names.split(", ").map(|name| format!("{prefix}{name},")).collect::<String>()
    };
    let checkpoint = model(
        1,
        &format!(
            "{}{} perceiver.latents, perceiver.norm.weight, perceiver.norm.bias, lang_encoder.model.embed_tokens.weight {} 4",
            under("lang_encoder.model.layers.0.gated_cross_attn_layer.", cross),
            under("perceiver.layers.0.", perceiver),
            vocab + 4,
        ),
    );
    scratch.save(&checkpoint, "in.pt");
    scratch.write("c.json", r#"{"text_config": {"vocab_size": 1}}"#);
    (scratch, vocab)
}

#[test]
fn otter_refuses_parts_that_do_not_belong_together() {
    for (file, content, reason) in [
        ("c.json", json!({"text_config": {"hidden_size": 4096}}), "not those of the bases"),
        ("c.json", json!({"cross_attn_every_n_layers": 2}), "needs 0 cross-attention layers"),
        ("clip/config.json", json!({"hidden_size": 3}), "should be [_, 3]"),
    ] {
        let (scratch, _) = otter();
        scratch.write(
            "llama/config.json",
            json!({"hidden_size": 4, "num_hidden_layers": 1}).to_string(),
        );
        scratch.write(file, content.to_string());
        let error =
            scratch.convert("in.pt", "out/", scratch.recipe("otter", &OTTER_INPUTS)).unwrap_err();
        assert!(error.message().contains(reason), "{error}");
    }
}

#[test]
fn otter_is_laid_over_its_bases_with_grown_embeddings_and_a_saved_tokenizer() {
    let (scratch, vocab) = otter();
    let report = scratch.convert("in.pt", "out/", scratch.recipe("otter", &OTTER_INPUTS)).unwrap();
    assert!(says(&report, "has 6 layers, and the checkpoint's has 1"));
    assert!(!says(&report, "no place for"));

    let (checkpoint, llama) = (scratch.open("in.pt"), scratch.open("llama"));
    let (out, embedding) = (scratch.open("out"), "lang_encoder.model.embed_tokens.weight");
    assert_eq!(values(&out, embedding), values(&checkpoint, embedding));
    let (old, grown) =
        (values(&llama, "lm_head.weight"), values(&out, "lang_encoder.lm_head.weight"));
    assert_eq!(grown[..old.len()], old);
    assert!(
        (grown[old.len() + 12] - old.iter().step_by(4).sum::<f32>() / vocab as f32).abs() < 1e-6
    );
    assert!(
        [
            "lang_encoder.model.layers.0.decoder_layer.mlp.up_proj.weight",
            "vision_encoder.vision_model.encoder.layers.0.w"
        ]
        .iter()
        .all(|name| out.get(name).is_some())
    );
    assert_eq!(scratch.json("out/config.json")["text_config"]["vocab_size"], vocab + 4);
    assert_eq!(scratch.json("out/added_tokens.json")["<PAD>"], vocab + 3);
}

#[test]
fn paligemma_gives_two_files_from_bf16_for_either_text_model() {
    for (architecture, norms) in [
        ("gemma", &["input", "post_attention"][..]),
        ("gemma2", &["input", "post_attention", "pre_feedforward", "post_feedforward"]),
    ] {
        let (scratch, tower) = (Scratch::new(), "vision_tower.vision_model.");
        let vocab = sentencepiece(&scratch, "pali");
        let block = "self_attn.q_proj 2 2, self_attn.k_proj 2 2, self_attn.v_proj 2 2, self_attn.out_proj 2 2, layer_norm1 2, layer_norm2 2, mlp.fc1 3 2, mlp.fc2 2 3";
        let weights = model(
            2,
            &[
                with_biases(&format!("{tower}encoder.layers.#."), block),
                with_biases(tower, "embeddings.patch_embedding 2 3 2 2, post_layernorm 2"),
                format!(
                    "{tower}embeddings.position_embedding.weight 4 2, {}",
                    with_biases("", "multi_modal_projector.linear 4 2")
                ),
                decoder("language_model.model.", vocab, norms),
            ]
            .concat(),
        );
        scratch.save(&weights, "f32.pt");
        scratch.convert("f32.pt", "pali/", |options| options.dtype = Some("bf16".into())).unwrap();
        let sizes = |width, ffn| json!({"hidden_size": width, "intermediate_size": ffn, "num_attention_heads": 1, "num_hidden_layers": 2});
        let mut config = json!({"model_type": "paligemma", "projection_dim": 4, "text_config": sizes(4, 4), "vision_config": sizes(2, 3)});
        for (key, value) in [
            ("model_type", json!(architecture)),
            ("head_dim", json!(4)),
            ("num_key_value_heads", json!(1)),
        ] {
            config["text_config"][key] = value;
        }
        (config["vision_config"]["image_size"], config["vision_config"]["patch_size"]) =
            (json!(4), json!(2));
        scratch.write("pali/config.json", config.to_string());
        scratch.convert("pali", "out/", scratch.recipe("paligemma", &[])).unwrap();

        let (source, text, vision) = (
            scratch.open("pali"),
            scratch.open("out/pali-text-model-f16.gguf"),
            scratch.open("out/pali-mmproj-f16.gguf"),
        );
        assert_eq!(text.metadata().get("general.architecture"), Some(&architecture.into()));
        assert_eq!(
            text.metadata().get("tokenizer.ggml.add_space_prefix"),
            Some(&Value::Bool(false))
        );
        assert_eq!(
            values(&text, "output_norm.weight")[0],
            values(&source, "language_model.model.norm.weight")[0] + 1.0
        );
        let last = values(&source, &format!("{tower}encoder.layers.1.mlp.fc1.weight"));
        assert!(
            [1, 2]
                .iter()
                .all(|block| values(&vision, &format!("v.blk.{block}.ffn_down.weight")) == last)
        );
    }
}

#[test]
fn internvl_is_held_to_the_config_of_a_reference_without_weights() {
    let (scratch, _) = internvl();
    scratch.write(
        "hf/config.json",
        json!({
            "text_config": {
                "model_type": "qwen2", "num_hidden_layers": 2, "vocab_size": 9,
                "head_dim": 2, "num_key_value_heads": 3,
            },
            "vision_config": {"image_size": [6, 6], "patch_size": 2, "intermediate_size": 7},
        })
        .to_string(),
    );
    let error = scratch
        .convert("custom", "out/", scratch.recipe("internvl", &[("reference", "hf")]))
        .unwrap_err();
    assert!(
        [
            "{0..1}.post_attention_layernorm.weight",
            "k_proj.bias",
            "be [9, _]",
            "be [6, _]",
            "be [1, 10, _]",
            "be [7, _]"
        ]
        .iter()
        .all(|gap| error.message().contains(gap)),
        "{error}"
    );
}
