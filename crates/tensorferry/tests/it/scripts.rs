//! The recipes `blip2` and `eva02-clip`, with what they mend.

use serde_json::json;
use tensorferry::{DType, TensorMap, TensorStore};

use crate::{Scratch, model, says, values};

const TORCH: &str = "b.#.attn.q_bias 2, b.#.attn.v_bias 2, b.#.attn.qkv.weight 6 2, b.#.square.weight 2 2, word_embeddings.weight 2 2, conv.weight 2 2 2 2";
const PADDLE: &str = "conv.weight 2 2 2 2, b.#.attn.qkv.weight 2 6, b.#.attn.qkv.bias 6, b.#.square.weight 2 2, word_embeddings.weight 2 2, opt_model.opt.w 1";

#[test]
fn blip2_transposes_by_name_fuses_the_bias_and_follows_the_template() {
    let (scratch, source) = (Scratch::new(), model(1, &format!("{TORCH}, unwanted 1")));
    scratch.save(&source, "f32.pt");
    scratch.convert("f32.pt", "source.pt", |options| options.dtype = Some("f16".into())).unwrap();
    scratch.save(&model(1, PADDLE), "template.pdparams");
    let report = scratch
        .convert(
            "source.pt",
            "out.pdparams",
            scratch.recipe("blip2", &[("template", "template.pdparams")]),
        )
        .unwrap();
    assert!(
        says(&report, "does not have: unwanted") && says(&report, "may be absent: opt_model.opt.w")
    );

    let out = scratch.open("out.pdparams");
    assert!(out.names().eq(model(1, PADDLE).names().take(5)));
    assert!(out.entries().unwrap().iter().all(|(_, tensor)| tensor.dtype() == DType::F32));
    let square = values(&source, "b.0.square.weight");
    assert_eq!(values(&out, "b.0.square.weight"), [square[0], square[2], square[1], square[3]]);
    assert!(
        ["word_embeddings.weight", "conv.weight"]
            .iter()
            .all(|name| values(&out, name) == values(&source, name))
    );
    assert_eq!(
        values(&out, "b.0.attn.qkv.bias"),
        [values(&source, "b.0.attn.q_bias"), vec![0.0; 2], values(&source, "b.0.attn.v_bias")]
            .concat()
    );
}

#[test]
fn blip2_back_splits_the_bias_warns_of_its_middle_and_keeps_the_wrapper() {
    let (scratch, source) = (Scratch::new(), model(1, PADDLE));
    scratch.save(&source, "source.pdparams");
    scratch.save(&model(1, TORCH), "bare.pt");
    scratch
        .convert("bare.pt", "template.pt", |options| options.wrap = Some("model".into()))
        .unwrap();
    let backwards = |options: &mut _| {
        scratch.recipe("blip2", &[("template", "template.pt")])(options);
        options.reverse = true;
    };
    assert!(says(
        &scratch.convert("source.pdparams", "out.pt", backwards).unwrap(),
        "`b.0.attn.qkv.bias` loses values"
    ));
    let out = scratch.open("out.pt");
    assert_eq!(values(&out, "b.0.attn.v_bias"), values(&source, "b.0.attn.qkv.bias")[4..]);
    assert_eq!(out.checkpoint().root.as_deref(), Some("model"));
}

fn eva(vocab: usize) -> (Scratch, TensorMap) {
    let tensors = model(1, &format!(
        "visual.patch_embed.proj.weight 4 3 2 2, visual.cls_token 1 1 4, visual.pos_embed 1 5 4, visual.norm.weight 4, visual.head.weight 2 4
        visual.blocks.#.norm1.weight 4, visual.blocks.#.norm2.weight 4, visual.blocks.#.attn.proj.weight 4 4, visual.rope.freqs 2
        visual.blocks.#.attn.qkv.weight 12 4, visual.blocks.#.mlp.w1.weight 10 4, visual.blocks.#.mlp.w2.weight 10 4, visual.blocks.#.mlp.w3.weight 4 10
        text.token_embedding.weight {vocab} 2, text.positional_embedding 3 2, text.text_projection 2 2, text.ln_final.weight 2, logit_scale
        text.transformer.resblocks.#.ln_1.weight 2, text.transformer.resblocks.#.ln_2.weight 2, text.transformer.resblocks.#.attn.in_proj_weight 6 2
        text.transformer.resblocks.#.attn.out_proj.weight 2 2, text.transformer.resblocks.#.mlp.c_fc.weight 8 2, text.transformer.resblocks.#.mlp.c_proj.weight 2 8"
    ));
    let scratch = Scratch::new();
    scratch.save(&tensors, "folder/EVA02.pt");
    scratch.write("merges.txt", "#version: 0.2\ni n\nin g</w>\n");
    let vision = json!({"image_size": 4, "layers": 1, "width": 4, "head_width": 2, "patch_size": 2, "mlp_ratio": 2.5});
    let text = json!({"context_length": 3, "vocab_size": vocab, "width": 2, "heads": 1, "layers": 1, "xattn": true, "fusedLN": false});
    scratch.write(
        "c.json",
        json!({"embed_dim": 2, "vision_cfg": vision, "text_cfg": text}).to_string(),
    );
    (scratch, tensors)
}

const EVA_INPUTS: &[(&str, &str)] = &[("config", "c.json"), ("merges", "merges.txt")];

#[test]
fn eva_finds_the_folders_checkpoint_and_writes_its_header_and_f16() {
    let (scratch, source) = eva(516);
    for _also_beside_its_own_output in 0..2 {
        scratch
            .convert(
                "folder",
                "folder/ggml-model-f16.bin",
                scratch.recipe("eva02-clip", EVA_INPUTS),
            )
            .unwrap();
    }
    let header = [0x6767_6d66, 1, 2, 4, 1, 4, 2, 2, 3, 516, 2, 1, 1, 1, 0, 2.5f32.to_bits()]
        .map(u32::to_le_bytes)
        .concat();
    assert!(std::fs::read(scratch.path("folder/ggml-model-f16.bin")).unwrap().starts_with(&header));
    let out = scratch.open("folder/ggml-model-f16.bin");
    assert!(out.names().eq(source.names().filter(|name| *name != "visual.rope.freqs")));
    assert!(out.entries().unwrap().iter().all(|(name, tensor)| tensor.dtype() == DType::F16
        && values(&out, name) == values(&source, name)));
}

#[test]
fn eva_checks_the_vocabulary_against_the_config() {
    let (scratch, _) = eva(517);
    let error =
        scratch.convert("folder", "out.bin", scratch.recipe("eva02-clip", EVA_INPUTS)).unwrap_err();
    assert_eq!(error.message(), "the merges give 516 tokens, but the config's vocab_size is 517");
}
