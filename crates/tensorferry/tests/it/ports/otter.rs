//! The recipe `otter`.

use serde_json::json;
use tensorferry::{Report, Result, TensorStore};

use super::{assert_refused, dispensable, real, renamed, sentencepiece, without};
use crate::{Scratch, has_code, model, says, values};

const INPUTS: [(&str, &str); 3] = [("config", "c.json"), ("llama", "llama"), ("clip", "clip")];
const EMBEDDINGS: &str = "lang_encoder.model.embed_tokens.weight";
const HEAD: &str = "lang_encoder.lm_head.weight";

/// The checkpoint `in.pt`, its bases, and a config that gives no sizes, as Otter's own.
fn otter(fixture: &str) -> Scratch {
    let scratch = Scratch::new();
    assert_eq!(sentencepiece(&scratch, "llama"), 310);
    scratch.save(&real("llama"), "llama/model.safetensors");
    scratch.save(&real("clip"), "clip/model.safetensors");
    scratch.save(&real(fixture), "in.pt");
    let llama =
        json!({"hidden_size": 8, "num_hidden_layers": 4, "rms_norm_eps": 0.5, "use_cache": true});
    let clip = json!({"vision_config": {"hidden_size": 16, "num_hidden_layers": 2}});
    let stock = json!({"cross_attn_every_n_layers": 4, "text_config": {"use_cache": false}});
    for (file, config) in
        [("llama/config.json", llama), ("clip/config.json", clip), ("c.json", stock)]
    {
        scratch.write(file, config.to_string());
    }
    scratch
}

fn convert(scratch: &Scratch, trained_tokens: Option<&str>) -> Result<Report> {
    scratch.convert("in.pt", "out/", |options| {
        scratch.recipe("otter", &INPUTS)(options);
        options.set.extend(trained_tokens.map(|order| ("trained_tokens".into(), order.into())));
    })
}

#[test]
fn alone_it_mends_the_wrapper_the_prefix_high_layers_and_words_with_ff() {
    let scratch = Scratch::new();
    let old = "perceiver.layers.10.0.to_q.weight 2 2, perceiver.layers.11.1.0.weight, lang_encoder.x.ff.1.weight, lang_encoder.x.ff_gate, lang_encoder.offset.buffer, lang_encoder.gated_cross_attn_layers.3.ff_gate";
    scratch.save(&model(1, &format!("module.{}", old.replace(", ", ", module."))), "bare.pt");
    scratch
        .convert("bare.pt", "in.pt", |options| options.wrap = Some("model_state_dict".into()))
        .unwrap();
    assert!(scratch.convert("in.pt", "out.pt", scratch.recipe("otter", &[])).is_err());
    let all_the_same = scratch.convert("in.pt", "out.pt", |options| {
        scratch.recipe("otter", &[])(options);
        options.allow_incomplete = true;
    });
    let report = all_the_same.unwrap();
    assert!(says(&report, "no place for 3 of the checkpoint's tensors"));
    let new = "perceiver.layers.10.to_q.weight, perceiver.layers.11.feed_forward.0.weight, lang_encoder.x.feed_forward.1.weight, lang_encoder.x.ff_gate, lang_encoder.offset.buffer";
    assert!(scratch.open("out.pt").names().eq(new.split(", ")));
}

#[test]
fn the_checkpoint_is_laid_over_its_bases_with_a_grown_head_and_their_settings() {
    let scratch = otter("open-flamingo");
    assert!(!says(&convert(&scratch, None).unwrap(), "no place for"));

    let out = scratch.open("out");
    assert_eq!(values(&out, EMBEDDINGS), values(&scratch.open("in.pt"), EMBEDDINGS));
    let (old, grown) = (values(&scratch.open("llama"), "lm_head.weight"), values(&out, HEAD));
    assert_eq!(grown[..old.len()], old);
    assert!((grown[old.len() + 24] - old.iter().step_by(8).sum::<f32>() / 310.0).abs() < 1e-6);
    assert_eq!(scratch.json("out/added_tokens.json")["<PAD>"], 313);

    let config = scratch.json("out/config.json");
    let text = json!({
        "hidden_size": 8, "num_hidden_layers": 4, "rms_norm_eps": 0.5, "use_cache": false,
        "architectures": ["LlamaForCausalLM"], "vocab_size": 314,
    });
    assert_eq!(config["text_config"], text);
    assert_eq!(config["vision_config"]["hidden_size"], 16);
}

#[test]
fn both_namings_give_the_same_names_and_need_every_trained_tensor() {
    let mut names = Vec::new();
    for fixture in ["open-flamingo", "otter"] {
        let scratch = otter(fixture);
        let wrapped = renamed(&real(fixture), |name| Some(format!("module.{name}")));
        let spare = dispensable(&scratch, (&wrapped, "in.pt"), || convert(&scratch, None));
        let is_untrained = |name: &&String| {
            ["inv_freq", "position_ids", "lm_head", "gated_cross_attn_layers"]
                .iter()
                .any(|part| name.contains(part))
        };
        assert_eq!(spare.iter().find(|name| !is_untrained(name)), None);

        scratch.save_over(&wrapped, "in.pt");
        convert(&scratch, None).unwrap();
        let mut written: Vec<String> = scratch.open("out").names().map(String::from).collect();
        written.sort();
        names.push(written);
    }
    assert_eq!(names[0], names[1]);
}

#[test]
fn the_order_of_the_tokens_is_stated_or_said_to_be_assumed() {
    let (scratch, assumed) = (otter("otter"), "check:token-order-assumed");
    let last_rows = |file: &str| {
        [EMBEDDINGS, HEAD].map(|name| values(&scratch.open(file), name)[312 * 8..].to_vec())
    };
    let trained = last_rows("in.pt");
    assert!(has_code(&convert(&scratch, None).unwrap(), assumed));
    assert_eq!(last_rows("out"), trained);
    assert!(!has_code(&convert(&scratch, Some("answer-first")).unwrap(), assumed));
    assert_eq!(last_rows("out"), trained);

    convert(&scratch, Some("pad-first")).unwrap();
    assert_eq!(last_rows("out"), trained.map(|rows| [&rows[8..], &rows[..8]].concat()));
    assert_eq!(scratch.json("out/added_tokens.json")["<answer>"], 312);
    assert_refused(convert(&scratch, Some("pad")), "not `pad`");
}

#[test]
fn a_base_with_its_own_pad_token_has_no_rows_to_swap() {
    let (scratch, mut checkpoint) = (otter("otter"), without(&real("otter"), "lm_head"));
    let embeddings = checkpoint.remove(EMBEDDINGS).unwrap().slice(0, 0..313).unwrap();
    checkpoint.insert(EMBEDDINGS, embeddings).unwrap();
    scratch.save_over(&checkpoint, "in.pt");
    scratch.write("llama/tokenizer_config.json", r#"{"pad_token": "<unk>"}"#);
    assert!(!says(&convert(&scratch, None).unwrap(), "assumed"));
    convert(&scratch, Some("pad-first")).unwrap();
    assert_eq!(values(&scratch.open("out"), EMBEDDINGS), values(&checkpoint, EMBEDDINGS));
}

#[test]
fn parts_that_do_not_belong_together_are_refused() {
    for (file, content, reason) in [
        ("c.json", json!({"text_config": {"hidden_size": 4096}}), "bases: text_config.hidden_size"),
        ("c.json", json!({"cross_attn_every_n_layers": 5}), "needs 0 cross-attention layers"),
        (
            "c.json",
            json!({"cross_attn_every_n_layers": 2}),
            "layers.1.gated_cross_attn_layer.attn_gate",
        ),
        ("clip/config.json", json!({"hidden_size": 3}), "should be [_, 3]"),
    ] {
        let scratch = otter("otter");
        scratch.write(file, content.to_string());
        assert_refused(convert(&scratch, None), reason);
    }

    let scratch = otter("otter");
    scratch.save_over(&without(&real("otter"), "perceiver.layers.5."), "in.pt");
    assert_refused(convert(&scratch, None), "perceiver.layers.5.to_q.weight");
    let mut stray = real("otter");
    stray
        .insert("lang_encoder.model.layers.0.mlp.up_proj.weight", crate::random("", &[12, 8]))
        .unwrap();
    scratch.save_over(&stray, "in.pt");
    assert_refused(convert(&scratch, None), "outside `decoder_layer`");
}
