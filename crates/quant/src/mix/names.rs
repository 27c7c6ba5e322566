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
    // Gemma 3n.
    "altup",
    "laurel",
    "per_layer_model_proj",
    // Convolutions.
    "ssm_conv1d",
    "shortconv.conv.weight",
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
];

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
pub(super) fn is_quantisable(name: &str) -> bool {
    let time_mix = name.split_once("time_mix_").and_then(|(_, rest)| rest.strip_suffix(".weight"));
    name.ends_with("weight")
        && !matches!(name, "position_embd.weight" | "token_types.weight")
        && !KEPT.iter().any(|part| name.contains(part))
        && !time_mix.is_some_and(|part| KEPT_TIME_MIX.contains(&part))
}

/// The `N` of a name that starts with `blk.N.`. T5's `enc.blk.N.` has none.
pub(super) fn layer(name: &str) -> Option<u32> {
    name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}
