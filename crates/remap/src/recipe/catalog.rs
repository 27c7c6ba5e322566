//! The recipes that are built in.

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../recipes/", $name, ".toml")))),*]
    };
}

/// Each one's name and text.
pub(super) const CATALOG: &[(&str, &str)] = embed![
    "bert",
    "blip2",
    "distilbert",
    "eva02-clip",
    "gemma",
    "gemma2",
    "gemma3",
    "gguf-decoder",
    "gguf-encoder",
    "gguf-llama-like",
    "gguf-model",
    "gpt2",
    "internvl",
    "llama",
    "mistral",
    "mixtral",
    "otter",
    "paligemma",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3-moe",
    "roberta",
    "t5",
];
