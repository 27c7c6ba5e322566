//! What the name of a module tells: which others vLLM loads it with.

/// The modules that vLLM loads as one matrix, each set with that matrix's name first.
const FUSED: &[&[&str]] = &[
    &["qkv_proj", "q_proj", "k_proj", "v_proj"],
    &["qkv_proj", "query", "key", "value"],
    &["gate_up_proj", "gate_proj", "up_proj"],
    &["w13", "w1", "w3"],
    &["fused_qkv_a_proj", "q_a_proj", "kv_a_proj_with_mqa"],
    &["in_proj_qkvz", "in_proj_qkv", "in_proj_z"],
    &["in_proj_ba", "in_proj_b", "in_proj_a"],
];

/// The last part of the name of a block of routed experts.
pub(crate) const EXPERTS: &str = "experts";

/// The names of the fused matrix and of all its parts, if `leaf` is one of them.
pub(crate) fn fused(leaf: &str) -> Option<&'static [&'static str]> {
    FUSED.iter().copied().find(|names| names.contains(&leaf))
}

/// vLLM's name for the matrix that holds a weight.
pub(crate) fn matrix_of(weight: &str) -> String {
    let module = weight.strip_suffix(".weight").unwrap_or(weight);
    let (parent, leaf) = module.rsplit_once('.').unwrap_or(("", module));
    format!("{parent}.{}", fused(leaf).map_or(leaf, |names| names[0]))
}

/// The name of the block of routed experts that a weight is in.
pub(crate) fn experts_of(weight: &str) -> Option<&str> {
    Some(&weight[..weight.find(".experts.")? + ".experts".len()])
}

/// The name of all that must have one scheme with a weight. One kernel runs a block of experts.
pub(crate) fn layer_of(weight: &str) -> String {
    experts_of(weight).map_or_else(|| matrix_of(weight), str::to_owned)
}

/// Whether a part of a name is the number of a layer or of an expert.
pub(crate) fn is_number(part: &str) -> bool {
    !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit())
}
