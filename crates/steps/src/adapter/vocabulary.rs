//! The embedding and the head: their tie, their size, and the tokenizer that goes with them.
//!
//! Where the two are one tensor, an adapter on the embedding still leaves the head as it was, and
//! the other way round. No tied model computes that. So the head is made a tensor of its own before
//! the merge, and is tied again afterwards only if both took the same change.

use serde_json::{Value as Json, json};
use tensorferry_store::text::list;
use tensorferry_store::{Error, Folder, Notice, Result, TensorStore};

use super::contents::Contents;
use super::names::misfit;
use tensorferry_store::Model;

/// What the modules are called, the likeliest first.
const EMBEDDINGS: [&str; 8] = [
    "shared",
    "embed_tokens",
    "wte",
    "word_embeddings",
    "embed_in",
    "tok_embeddings",
    "embeddings",
    "embedding",
];
const HEADS: [&str; 4] = ["lm_head", "embed_out", "proj_out", "decoder"];

/// The files that hold a vocabulary. A tokenizer may have it in several.
const VOCABULARY_FILES: [&str; 9] = [
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
];
/// The files that add to a vocabulary or override it, and so cannot be mixed with another's.
const TOKENIZER_SETTINGS: [&str; 5] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
];

/// The tensors of a base that have a row for each token.
#[derive(Default)]
pub(super) struct Vocabulary {
    /// The rows before the merge.
    size: usize,
    /// The embedding first.
    tensors: Vec<String>,
    pub(super) tie: Option<Tie>,
}

/// An embedding and a head that the base has as one.
pub(super) struct Tie {
    pub(super) embedding: String,
    pub(super) head: String,
    /// Whether the base's file has the head too.
    is_stored: bool,
}

impl Vocabulary {
    /// Finds the tensors, and gives a head that is tied a name in `base`.
    pub(super) fn split_tie(base: &mut Model, contents: &Contents) -> Result<Self> {
        let config = base.config()?.cloned().unwrap_or_default();
        let is_weight_of =
            |name: &str, module: &str| name.rsplit('.').take(2).eq(["weight", module]);
        let find = |modules: &[&str], rows: Option<u64>| {
            modules.iter().find_map(|module| {
                base.tensors.iter().find(|(name, tensor)| {
                    is_weight_of(name, module)
                        && matches!(tensor.shape(), [n, _] if rows.is_none_or(|r| r == *n as u64))
                })
            })
        };
        let stated_size = setting(&config, "vocab_size").as_u64();
        let Some((embedding, table)) = find(&EMBEDDINGS, stated_size).or(find(&EMBEDDINGS, None))
        else {
            return Ok(Self::default());
        };
        let (embedding, table, size) = (embedding.to_owned(), table.clone(), table.shape()[0]);
        let stored = find(&HEADS, Some(size as u64)).map(|(name, _)| name.to_owned());

        // The default is to tie, so a config may be silent; then a missing head tells.
        let is_tied = setting(&config, "tie_word_embeddings").as_bool().unwrap_or(stored.is_none());
        let mut vocabulary = Self { size, tensors: vec![embedding.clone()], tie: None };
        let head = match &stored {
            Some(head) => head.clone(),
            None if is_tied && has_head(&config, contents) => head_beside(&embedding),
            None => return Ok(vocabulary),
        };
        if stored.is_none() {
            let dtype = base.dtype_of(&embedding).unwrap_or(table.dtype());
            base.set(&head, table, dtype);
        }
        vocabulary.tensors.push(head.clone());
        if is_tied {
            vocabulary.tie = Some(Tie { embedding, head, is_stored: stored.is_some() });
        }
        Ok(vocabulary)
    }

    pub(super) fn is_tied(&self, name: &str) -> bool {
        self.tie.as_ref().is_some_and(|tie| tie.embedding == name || tie.head == name)
    }

    /// Whether a tensor of this shape in the base has a row for each token.
    pub(super) fn spans(&self, name: &str, shape: &[usize]) -> bool {
        let is_bias = shape == [self.size] && name.ends_with("bias");
        is_bias || self.tensors.iter().any(|known| known == name)
    }

    /// Writes the merged model's number of tokens into its config.
    pub(super) fn settle_size(&self, model: &mut Model) -> Result<()> {
        let rows = |name: &str| Ok::<_, Error>(model.tensors.tensor(name)?.shape()[0]);
        let Some(embedding) = self.tensors.first() else { return Ok(()) };
        let size = rows(embedding)?;
        if let Some(head) = self.tensors.get(1)
            && rows(head)? != size
        {
            let other = rows(head)?;
            return Err(misfit(format!("`{embedding}` would have {size} rows, `{head}` {other}")));
        }
        if size != self.size {
            set(model, "vocab_size", json!(size))?;
            let text = format!("the adapter changes the vocabulary from {} to {size}", self.size);
            model.notify(Notice::note(text).with_code("vocabulary-resized"));
        }
        Ok(())
    }
}

impl Tie {
    /// Makes the two one again, with the values of `changed`, which is one of them.
    pub(super) fn join(&self, model: &mut Model, changed: &str) -> Result<()> {
        let tensor = model.tensors.tensor(changed)?;
        let dtype = model.dtype_of(changed).unwrap_or(tensor.dtype());
        model.set(&self.embedding, tensor.clone(), dtype);
        model.set(&self.head, tensor, dtype);
        Ok(())
    }

    /// Leaves the head out again, if the base's file did.
    pub(super) fn restore(&self, model: &mut Model) {
        if !self.is_stored {
            model.tensors.remove(&self.head);
        }
    }

    /// Keeps the two apart, and has the config say so.
    pub(super) fn undo(&self, model: &mut Model) -> Result<()> {
        let Self { embedding, head, .. } = self;
        // Their two stacks share the embedding too, and T5 scales its output only if it is tied.
        if model.config()?.is_some_and(|config| config["is_encoder_decoder"] == true) {
            let message = format!("it changes `{embedding}` and `{head}` apart, which are tied");
            return Err(Error::unsupported(message)
                .with_help("an encoder-decoder cannot be untied; use the adapter unmerged"));
        }
        set(model, "tie_word_embeddings", json!(false))?;
        let text =
            format!("the adapter changes `{embedding}` and `{head}` apart, so they are untied");
        model.notify(Notice::note(text).with_code("adapter-unties"));
        Ok(())
    }
}

/// Whether the model predicts tokens through an `lm_head`, which an encoder does not.
fn has_head(config: &Json, contents: &Contents) -> bool {
    let class = config["architectures"][0].as_str().unwrap_or_default();
    let modules = contents.pairs.iter().map(|pair| &pair.module);
    let mut named = modules.chain(contents.wholes.iter().map(|whole| &whole.name));
    ["CausalLM", "LMHead", "ConditionalGeneration"].iter().any(|kind| class.contains(kind))
        || named.any(|name| name.ends_with("lm_head") || name.ends_with("lm_head.weight"))
}

fn head_beside(embedding: &str) -> String {
    let start = if embedding.starts_with("language_model.") { "language_model." } else { "" };
    format!("{start}lm_head.weight")
}

/// A setting of the language model, which a multimodal config has one level down.
fn setting<'a>(config: &'a Json, key: &str) -> &'a Json {
    config["text_config"].get(key).unwrap_or(&config[key])
}

fn set(model: &mut Model, key: &str, value: Json) -> Result<()> {
    model.edit_config(|config| {
        let Json::Object(config) = config else { return };
        let mut is_nested = false;
        if let Some(Json::Object(text)) = config.get_mut("text_config") {
            text.insert(key.to_owned(), value.clone());
            is_nested = true;
        }
        // transformers reads the tie at the top, where its default would tie them again.
        if !is_nested || config.contains_key(key) || value.is_boolean() {
            config.insert(key.to_owned(), value);
        }
    })
}

/// Gives the model the tokenizer that the adapter was trained with, if that was saved.
pub(super) fn take_tokenizer(model: &mut Model, adapter: &Model) -> Result<()> {
    let present = adapter.files.list("")?;
    let has = |name: &str| present.iter().any(|other| other == name);
    let taken: Vec<_> =
        VOCABULARY_FILES.into_iter().chain(TOKENIZER_SETTINGS).filter(|name| has(name)).collect();
    if taken.is_empty() {
        return Ok(());
    }
    if VOCABULARY_FILES.iter().any(|name| has(name)) {
        // The base's `tokenizer.json` has added tokens too, and would be read first.
        model.files.remove("tokenizer.json");
        if has("tokenizer_config.json") {
            TOKENIZER_SETTINGS.iter().for_each(|name| model.files.remove(*name));
        }
    }
    let folder: &dyn Folder = &adapter.files;
    for name in &taken {
        model.files.replace(*name, folder.require(name)?);
    }
    let text = format!("the tokenizer is the adapter's: {}", list(taken));
    model.notify(Notice::note(text).with_code("adapter-tokenizer"));
    Ok(())
}
