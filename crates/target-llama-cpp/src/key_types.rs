//! The types of llama.cpp's metadata keys. It refuses a file in which one has another type, and
//! text such as `1` does not say whether it is a `u32`, an `i32` or an `f32`.

/// Each type with patterns of its keys, in which `*` is any text at one end. The first match wins.
const TYPES: [(&str, &str); 7] = [
    ("i32", "*.sampling.top_k *.sampling.penalty_last_n *.sampling.mirostat"),
    ("string", "general.sampling.sequence tokenizer.chat_template tokenizer.chat_template.*"),
    (
        "u32",
        "general.file_type general.alignment general.quantization_version *.base_model.count \
         *.dataset.count *.stack_factor *.scale_factor *.subsampling_factor *_token_id",
    ),
    (
        "f32",
        "general.sampling.* adapter.lora.alpha *epsilon *_eps *_softcapping *_scale *.scale \
         *.freq_base *.freq_base_swa *factor *.yarn_beta_fast *.yarn_beta_slow \
         *.yarn_log_multiplier *.scaling.alpha *.clamp_kqv *.max_alibi_bias",
    ),
    ("[string]", "general.tags general.languages *.classifier.output_labels"),
    ("[f32]", "*.image_mean *.image_std"),
    ("string", "general.* tokenizer.ggml.model tokenizer.ggml.pre *.projector_type"),
];

/// The type that llama.cpp wants for `key`, unless the value's text is enough to tell.
pub(crate) fn type_of(key: &str) -> Option<&'static str> {
    let matches = |pattern: &str| match pattern.split_once('*') {
        Some((start, end)) => key.starts_with(start) && key.ends_with(end),
        None => key == pattern,
    };
    let (kind, _) = TYPES.iter().find(|(_, keys)| keys.split_whitespace().any(matches))?;
    Some(kind)
}
