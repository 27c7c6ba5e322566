//! Models for the released recipes that no outline fits. The pinned digests rest on them, so they
//! are kept apart from the other tests' models, which are free to change.

use serde_json::{Map, json};

use crate::{Scratch, model, repository};

/// `name shape, …` with `prefix` before each name.
fn under(prefix: &str, tensors: &str) -> String {
    tensors.split(',').map(|tensor| format!("{prefix}{},", tensor.trim())).collect()
}

pub(super) fn checkpoint(scratch: &Scratch) {
    scratch.write("model/model.pt", std::fs::read(repository("samples/checkpoint.pt")).unwrap());
}

pub(super) fn whisper(scratch: &Scratch) {
    let attention = "query.weight 4 4, query.bias 4, key.weight 4 4, value.weight 4 4, \
        value.bias 4, out.weight 4 4, out.bias 4";
    let block = "attn_ln.weight 4, attn_ln.bias 4, mlp_ln.weight 4, mlp_ln.bias 4, \
        mlp.0.weight 16 4, mlp.0.bias 16, mlp.2.weight 4 16, mlp.2.bias 4";
    let encoder = "conv1.weight 4 80 3, conv1.bias 4, conv2.weight 4 4 3, conv2.bias 4, \
        positional_embedding 6 4, ln_post.weight 4, ln_post.bias 4";
    let decoder = "token_embedding.weight 51864 4, positional_embedding 6 4, ln.weight 4, \
        ln.bias 4, blocks.0.cross_attn_ln.weight 4, blocks.0.cross_attn_ln.bias 4";
    let tensors = [
        under("encoder.", encoder),
        under("encoder.blocks.0.", block),
        under("encoder.blocks.0.attn.", attention),
        under("decoder.", decoder),
        under("decoder.blocks.0.", block),
        under("decoder.blocks.0.attn.", attention),
        under("decoder.blocks.0.cross_attn.", attention),
    ];
    scratch.save(&model(1, &tensors.concat()), "model/model.safetensors");
    let config = json!({
        "model_type": "whisper", "vocab_size": 51864, "d_model": 4,
        "encoder_layers": 1, "encoder_attention_heads": 1, "max_source_positions": 6,
        "decoder_layers": 1, "decoder_attention_heads": 2, "max_target_positions": 6,
    });
    scratch.write("model/config.json", config.to_string());
    let ids: Map<_, _> = (0..50256).map(|id| (format!("Ġ{id}"), id.into())).collect();
    scratch.write("model/vocab.json", json!(ids).to_string());
}

pub(super) fn meta(scratch: &Scratch) {
    let layer = "attention_norm.weight 8, attention.wq.weight 8 8, attention.wk.weight 8 8, \
        attention.wv.weight 8 8, attention.wo.weight 8 8, ffn_norm.weight 8, \
        feed_forward.w1.weight 4 8, feed_forward.w2.weight 8 4, feed_forward.w3.weight 4 8";
    let rest = "tok_embeddings.weight 259 8, norm.weight 8, output.weight 259 8";
    scratch.save(&model(1, &(under("layers.0.", layer) + rest)), "model/consolidated.00.pth");
    scratch.write("model/params.json", r#"{"dim":8,"n_layers":1,"n_heads":2,"norm_eps":1e-5}"#);

    // A tiktoken file of each byte in base64, and `ab`.
    let digits: Vec<char> =
        ('A'..='Z').chain('a'..='z').chain('0'..='9').chain(['+', '/']).collect();
    let line = |byte: usize| format!("{}{}== {byte}\n", digits[byte / 4], digits[byte % 4 * 16]);
    scratch.write("model/tokenizer.model", (0..256).map(line).collect::<String>() + "YWI= 256\n");
}

pub(super) fn blip2(scratch: &Scratch) {
    let source = "a.q_bias 2, a.v_bias 2, a.qkv.weight 6 2, word_embeddings.weight 2 2, unwanted 1";
    scratch.save(&model(1, source), "model/model.pt");
    let target = "a.qkv.weight 2 6, a.qkv.bias 6, word_embeddings.weight 2 2, opt_model.opt.w 1";
    scratch.save(&model(1, target), "like.pdparams");
}

pub(super) fn eva02_clip(scratch: &Scratch) {
    let visual = "patch_embed.proj.weight 4 3 2 2, cls_token 1 1 4, pos_embed 1 5 4, \
        norm.weight 4, head.weight 2 4";
    let visual_block = "norm1.weight 4, norm2.weight 4, attn.proj.weight 4 4, \
        attn.qkv.weight 12 4, mlp.w1.weight 8 4, mlp.w2.weight 8 4, mlp.w3.weight 4 8";
    let text = "token_embedding.weight 516 2, positional_embedding 3 2, text_projection 2 2, \
        ln_final.weight 2";
    let text_block = "ln_1.weight 2, ln_2.weight 2, attn.in_proj_weight 6 2, \
        attn.out_proj.weight 2 2, mlp.c_fc.weight 8 2, mlp.c_proj.weight 2 8";
    let tensors = [
        under("visual.", visual),
        under("visual.blocks.0.", visual_block),
        under("text.", text),
        under("text.transformer.resblocks.0.", text_block),
    ];
    scratch.save(&model(1, &tensors.concat()), "model/model.pt");
    scratch.write("merges.txt", "#version: 0.2\ni n\nin g</w>\n");
    let config = json!({
        "embed_dim": 2,
        "vision_cfg": {
            "image_size": 4, "layers": 1, "width": 4, "head_width": 2, "patch_size": 2,
            "mlp_ratio": 2,
        },
        "text_cfg": {
            "context_length": 3, "vocab_size": 516, "width": 2, "heads": 1, "layers": 1,
            "xattn": true, "fusedLN": false,
        },
    });
    scratch.write("config.json", config.to_string());
}

pub(super) fn otter(scratch: &Scratch) {
    scratch.copy("samples/tiny-llama", "llama");
    let layer = "self_attn.q_proj.weight, self_attn.k_proj.weight, self_attn.v_proj.weight, \
        self_attn.o_proj.weight, mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight, \
        input_layernorm.weight, post_attention_layernorm.weight";
    let rest = "model.embed_tokens.weight 272 32, lm_head.weight 272 32, model.norm.weight";
    let llama = model(2, &(under("model.layers.#.", layer) + rest));
    std::fs::remove_file(scratch.path("llama/model.safetensors")).unwrap();
    scratch.save(&llama, "llama/model.safetensors");
    let clip = "embeddings.w, pre_layrnorm.w, post_layernorm.w, encoder.layers.0.w";
    scratch.save(&model(1, &under("vision_model.", clip)), "clip/model.safetensors");

    let cross = "attn_gate, ff_gate, attn.norm.weight 32, attn.norm.bias 32, \
        attn.to_q.weight 2 32, attn.to_kv.weight 4 2, attn.to_out.weight 32 2, \
        ff.0.weight, ff.0.bias, ff.1.weight, ff.3.weight";
    let perceiver = "0.norm_media.weight 2, 0.norm_media.bias 2, 0.norm_latents.weight 2, \
        0.norm_latents.bias 2, 0.to_q.weight 2 2, 0.to_kv.weight 4 2, 0.to_out.weight 2 2, \
        1.0.weight, 1.0.bias, 1.1.weight, 1.3.weight";
    let tensors = [
        under("lang_encoder.model.layers.0.gated_cross_attn_layer.", cross),
        under("perceiver.layers.0.", perceiver),
        under("perceiver.", "latents, norm.weight, norm.bias"),
    ];
    scratch.save(&model(1, &tensors.concat()), "model/model.pt");
    scratch.write("config.json", r#"{"text_config": {"vocab_size": 1}}"#);
}
