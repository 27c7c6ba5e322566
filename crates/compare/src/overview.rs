//! What a model's folder says of it beside the weights: its architecture, context and tokenizer.

use serde::Serialize;
use serde_json::Value as Json;
use tensorferry_store::{ErrorKind, Model, Notice, Result};
use tensorferry_vocab::{Options, Vocab};

/// Where a config may keep its language model's settings, innermost first.
const SECTIONS: [&str; 6] = [
    "/thinker_config/text_config",
    "/text_config",
    "/llm_config",
    "/language_config",
    "/decoder",
    "",
];
/// What configs call the length of the context, best first.
const CONTEXTS: [&str; 8] = [
    "max_position_embeddings",
    "n_positions",
    "n_ctx",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_target_positions",
    "model_max_length",
];

/// What a folder's model is.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Overview {
    /// The `model_type` in its config.
    pub architecture: Option<String>,
    /// The class that transformers or diffusers loads it with.
    pub class: Option<String>,
    /// The most tokens that it takes, as its config states.
    pub context: Option<u64>,
    /// Its tokenizer.
    pub tokenizer: Option<TokenizerInfo>,
    /// The runtimes that load it as it is, or for which a built-in recipe knows its architecture.
    pub targets: Vec<&'static str>,
    /// Whether a built-in recipe makes llama.cpp's projector of its vision or audio tower.
    pub projector: bool,
}

/// A tokenizer, in brief.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TokenizerInfo {
    /// Its algorithm, such as `bpe` or `sentencepiece`.
    pub kind: &'static str,
    /// How many tokens it has, with the added ones.
    pub tokens: usize,
    /// Whether it has a chat template.
    pub chat_template: bool,
}

impl Overview {
    /// What the files of `model` say, if it is a folder with a config or a tokenizer. It has no
    /// targets yet. A file that cannot be read gets a notice, since the weights can still be listed.
    pub fn of(model: &Model, notices: &mut Vec<Notice>) -> Option<Self> {
        if !model.files.is_own_folder() {
            return None;
        }
        let file = if model.components.is_empty() { "config.json" } else { "model_index.json" };
        let config = or_noted(model.json(file), file, notices);
        let tokenizer = or_noted(tokenizer(model), "the tokenizer", notices);
        if config.is_none() && tokenizer.is_none() {
            return None;
        }
        let config = config.unwrap_or_default();
        let class = config["architectures"][0].as_str().or(config["_class_name"].as_str());
        Some(Self {
            architecture: config["model_type"].as_str().map(str::to_owned),
            class: class.map(str::to_owned),
            context: context(&config),
            tokenizer,
            targets: Vec::new(),
            projector: false,
        })
    }
}

/// What was found, or else nothing and a note of why `what` is not described.
pub(crate) fn or_noted<T>(
    found: Result<Option<T>>,
    what: &str,
    notices: &mut Vec<Notice>,
) -> Option<T> {
    found.unwrap_or_else(|error| {
        let message = format!("{what} is not described: {}", error.message());
        notices.push(Notice::note(message).with_code("not-described"));
        None
    })
}

fn context(config: &Json) -> Option<u64> {
    let mut sections = SECTIONS.iter().filter_map(|path| config.pointer(path));
    sections.find_map(|section| CONTEXTS.iter().find_map(|key| section[key].as_u64()))
}

fn tokenizer(model: &Model) -> Result<Option<TokenizerInfo>> {
    let mut options = Options::default();
    options.limits = model.limits.clone();
    // It does not matter here whether llama.cpp knows the pre-tokenizer.
    options.pre = Some("default".to_owned());
    let vocab = match Vocab::read(&model.files, &options) {
        Ok(vocab) => vocab,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(error),
    };
    let (Some(kind), tokens) = (vocab.kind(), vocab.len()) else { return Ok(None) };
    let metadata = vocab.into_metadata();
    let chat_template = metadata.iter().any(|(key, _)| key.starts_with("tokenizer.chat_template"));
    Ok(Some(TokenizerInfo { kind: kind.name(), tokens, chat_template }))
}
