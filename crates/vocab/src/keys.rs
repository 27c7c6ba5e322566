//! GGUF's keys for a tokenizer, as llama.cpp defines them.

use crate::Error;
use crate::store::Value;

pub(crate) const MODEL: &str = "tokenizer.ggml.model";
pub(crate) const PRE: &str = "tokenizer.ggml.pre";
pub(crate) const TOKENS: &str = "tokenizer.ggml.tokens";
pub(crate) const SCORES: &str = "tokenizer.ggml.scores";
pub(crate) const TYPES: &str = "tokenizer.ggml.token_type";
pub(crate) const SEGMENTS: &str = "tokenizer.ggml.token_type_count";
pub(crate) const MERGES: &str = "tokenizer.ggml.merges";

pub(crate) const BOS: &str = "tokenizer.ggml.bos_token_id";
pub(crate) const EOS: &str = "tokenizer.ggml.eos_token_id";
pub(crate) const END_OF_TURN: &str = "tokenizer.ggml.eot_token_id";
pub(crate) const END_OF_MESSAGE: &str = "tokenizer.ggml.eom_token_id";
/// Meant for the padding of an infill. All that llama.cpp does with it is to stop there.
pub(crate) const SPARE_STOP: &str = "tokenizer.ggml.fim_pad_token_id";
/// Every stop token. llama.cpp does not read it; the key is Ollama's.
pub(crate) const STOPS: &str = "tokenizer.ggml.eos_token_ids";
pub(crate) const UNKNOWN: &str = "tokenizer.ggml.unknown_token_id";
// The misspelling is GGUF's.
pub(crate) const SEPARATOR: &str = "tokenizer.ggml.seperator_token_id";
pub(crate) const PADDING: &str = "tokenizer.ggml.padding_token_id";
pub(crate) const MASK: &str = "tokenizer.ggml.mask_token_id";

pub(crate) const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
pub(crate) const ADD_EOS: &str = "tokenizer.ggml.add_eos_token";
pub(crate) const ADD_SEPARATOR: &str = "tokenizer.ggml.add_sep_token";
pub(crate) const ADD_SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";
pub(crate) const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
pub(crate) const REMOVE_EXTRA_WHITESPACES: &str = "tokenizer.ggml.remove_extra_whitespaces";
pub(crate) const CLEAN_SPACES: &str = "tokenizer.ggml.clean_spaces";
pub(crate) const CHARSMAP: &str = "tokenizer.ggml.precompiled_charsmap";
pub(crate) const NFC: &str = "tokenizer.ggml.normalizer.nfc";
pub(crate) const LOWERCASE: &str = "tokenizer.ggml.normalizer.lowercase";
pub(crate) const STRIP_ACCENTS: &str = "tokenizer.ggml.normalizer.strip_accents";

// Settings that llama.cpp cannot follow. They are ours, and are kept for reverse conversion.
pub(crate) const ORIGINAL_IGNORE_MERGES: &str = "tokenizer.original.ignore_merges";
pub(crate) const ORIGINAL_PREFIX_SPACE: &str = "tokenizer.original.add_prefix_space";
pub(crate) const ORIGINAL_SPLIT_CHINESE: &str = "tokenizer.original.tokenize_chinese_chars";

/// The most tokens that the model takes. llama.cpp has no such key; reverse conversion sets it from the
/// context.
pub(crate) const MAX_LENGTH: &str = "tokenizer.model_max_length";

/// The default template. A named one has `.name` after this.
pub(crate) const CHAT_TEMPLATE: &str = "tokenizer.chat_template";
pub(crate) const CHAT_TEMPLATE_NAMES: &str = "tokenizer.chat_templates";

/// The special tokens that both sides know: transformers' name, and GGUF's key.
pub(crate) const ROLES: [(&str, &str); 6] = [
    ("bos_token", BOS),
    ("eos_token", EOS),
    ("unk_token", UNKNOWN),
    ("sep_token", SEPARATOR),
    ("pad_token", PADDING),
    ("mask_token", MASK),
];

pub(crate) fn missing(key: &str) -> Error {
    Error::not_found(format!("the metadata has no `{key}`, so it holds no whole tokenizer"))
        .with_help("take the tokenizer's files from the original model")
}

pub(crate) fn wrong_type(key: &str, found: &Value, wanted: &str) -> Error {
    Error::malformed(format!("`{key}` is {}, but must be {wanted}", found.type_name()))
}
