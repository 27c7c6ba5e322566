//! What llama-quantize reads from a tensor's name.

/// The tensors that a mix may treat apart from the rest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Embedding,
    Output,
    /// Attention's values, alone or fused with its keys or queries.
    Value,
    Key,
    Query,
    AttentionOutput,
    Up,
    Gate,
    Down,
    Other,
}

/// The first of these that a name contains decides its role.
const ROLES: &[(&str, Role)] = &[
    ("attn_qkv.weight", Role::Value),
    ("attn_qkv_gate.weight", Role::Value),
    ("attn_kv_b.weight", Role::Value),
    ("attn_v.weight", Role::Value),
    ("attn_k.weight", Role::Key),
    ("attn_q.weight", Role::Query),
    ("attn_output.weight", Role::AttentionOutput),
    ("ffn_up", Role::Up),
    ("ffn_gate", Role::Gate),
    ("ffn_down", Role::Down),
];

impl Role {
    pub(super) fn of(name: &str) -> Self {
        match name {
            "output.weight" => Self::Output,
            "token_embd.weight" | "per_layer_token_embd.weight" => Self::Embedding,
            _ => match ROLES.iter().find(|(part, _)| name.contains(part)) {
                Some(&(_, role)) => role,
                None => Self::Other,
            },
        }
    }
}

/// Parts of the names of matrices that are small, sensitive, or not used in a matrix product.
const KEPT: &[&str] = &[
    "_norm.weight",
    "ffn_gate_inp.weight",
    "attn_rel_b.weight",
    "ffn_gate_tid2eid.weight",
    "engram_gate.weight",
    "indexer.k_proj.weight",
    "indexer.q_proj.weight",
    // Gemma 3n.
    "altup",
    "laurel",
    "per_layer_model_proj",
    // Convolutions.
    "ssm_conv1d",
    "shortconv.conv.weight",
    "conv2d_spatial.weight",
    "conv_dw",
    "a.conv1d.",
    // Vision towers.
    ".position_embd",
    ".rel_pos",
    ".patch_embd",
    ".patch_merger",
    // Gemma 3's projector transposes this as it runs, which ggml cannot do to blocks.
    "mm.input_projection.",
    "sam.pos_embd",
    "sam.neck.",
    "sam.net_",
    // Codebooks of sounds.
    "a.gen.wav.quant.",
    "a.rvq.codebook",
    "mm.a.code_embd",
];

/// More such parts, with spaces between, that hold for one architecture.
fn kept_in(architecture: &str) -> &'static str {
    match architecture {
        "glm5-next" => {
            "hc_ indexer.attn_q_b indexer.attn_k indexer.proj indexer_compressor_gate \
             indexer_compressor_ape ssm_f_a.weight ssm_f_b.weight ssm_g_a.weight ssm_g_b.weight \
             ssm_beta.weight attn_kv_a_mqa.weight attn_k_b.weight attn_v_b.weight"
        }
        "inkling2" | "inkling2_loop" => {
            "_conv.weight _clip.weight _res_query.weight attn_rel_bias.weight .loop_"
        }
        "kimi-k31" => "indexer.attn_q_b indexer.attn_k indexer.proj",
        "limite" => "attn_gate.weight attn_ve_gate.weight mudd_",
        "metis16" => "depth_mem_ cont_ stream_embd attn_pass_lora ffn_exp_embd hc_",
        "vllm-decision2" => "decision.",
        "xing4_0" => "hc_",
        "zaya1" => "ffn_router_ cca_conv_grp",
        _ => "",
    }
}

/// Whether every mix gives this matrix 8 bits.
pub(super) fn is_sensitive(architecture: &str, name: &str) -> bool {
    let parts: &[&str] = match architecture {
        "glm5-next" => &["attn_q_a", "attn_q_b", "nextn.eh_proj"],
        "muse-spark" => &["ffn_latent", "attn_gate.weight"],
        _ => &[],
    };
    parts.iter().any(|part| name.contains(part))
}

/// Whether this is a stack of experts, and not of heads as in latent attention.
pub(super) fn is_experts(name: &str) -> bool {
    name.contains("_exps.") || name.contains("_chexps.")
}

/// RWKV's small matrices, each named `time_mix_*.weight`.
const KEPT_TIME_MIX: &[&str] = &[
    "first",
    "w0",
    "w1",
    "w2",
    "v0",
    "v1",
    "v2",
    "a0",
    "a1",
    "a2",
    "g1",
    "g2",
    "decay_w1",
    "decay_w2",
    "lerp_fused",
];

/// Whether a matrix of this name is quantised at all.
pub(super) fn is_quantisable(architecture: &str, name: &str) -> bool {
    let time_mix = name.split_once("time_mix_").and_then(|(_, rest)| rest.strip_suffix(".weight"));
    name.ends_with("weight")
        && !matches!(name, "position_embd.weight" | "token_types.weight")
        && !KEPT.iter().any(|part| name.contains(part))
        && !kept_in(architecture).split_whitespace().any(|part| name.contains(part))
        && !time_mix.is_some_and(|part| KEPT_TIME_MIX.contains(&part))
}

/// The `N` of a name that starts with `blk.N.`. T5's `enc.blk.N.` has none.
pub(super) fn layer(name: &str) -> Option<u32> {
    name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}
