//! The embedding and the head: their tie and their size.
//!
//! Where the two are one tensor, an adapter on the embedding still leaves the head as it was, and
//! the other way round. No tied model computes that. So the head is made a tensor of its own before
//! the merge, and is tied again afterwards only if both took the same change.

use serde_json::{Value as Json, json};
use tensorferry_store::{Error, Model, Notice, Result, Tensor, TensorStore};

use super::compare::{are_equal, are_near};
use super::names::misfit;
use super::{Adapter, settings};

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

/// How far apart two quantisations of one tensor may be, as a share of its length.
const QUANTISED_APART: f64 = 0.4;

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
    /// Finds the tensors. If the adapter may change them, it gives a tied head a name in `base`.
    pub(super) fn split_tie(base: &mut Model, adapter: &Adapter) -> Result<Self> {
        let config = base.config()?.cloned().unwrap_or_default();
        let stated_size = settings::get(&config, "vocab_size").as_u64();
        let says_tied = settings::get(&config, "tie_word_embeddings").as_bool();
        let embedding = find(base, &EMBEDDINGS, stated_size).or(find(base, &EMBEDDINGS, None));
        let Some((embedding, table)) = embedding else {
            if says_tied == Some(true) && changes_any(adapter, &["lm_head"]) {
                let error = Error::unsupported("the base has only the head of its tied embedding");
                return Err(error.with_help("save the base again with transformers"));
            }
            return Ok(Self::default());
        };
        let size = table.shape()[0];
        let mut vocabulary = Self { size, tensors: vec![embedding.clone()], tie: None };
        if !changes_any(adapter, &EMBEDDINGS) && !changes_any(adapter, &HEADS) {
            return Ok(vocabulary);
        }

        // The default is to tie, so a config may be silent. One that a recipe made knows no better
        // than its tensors.
        let may_be_tied = says_tied != Some(false) || !base.recipes.is_empty();
        let stored = find(base, &HEADS, Some(size as u64));
        let (head, is_tied) = match &stored {
            // transformers does not tie a head that has values of its own, whatever the config says.
            Some((head, own)) => (head.clone(), may_be_tied && are_equal(&table, own)?),
            None if says_tied != Some(false) && has_head(&config, adapter) => {
                let head = head_beside(&embedding);
                base.set(&head, table.clone(), base.dtype_of(&embedding).unwrap_or(table.dtype()));
                base.set_origin(&head, base.trace(&[&embedding]));
                (head, true)
            }
            None => return Ok(vocabulary),
        };
        if let Some((_, own)) = stored.as_ref().filter(|_| !is_tied) {
            if says_tied == Some(true) {
                settings::set(base, "tie_word_embeddings", json!(false))?;
            }
            if adapter.token_rows.len() == 1
                && own.dtype() != table.dtype()
                && own.dtype().is_quantised()
                && are_near(&table, own, QUANTISED_APART)?
            {
                let message = "the base's head may be a quantised copy of its embedding, which \
                               would need the trained tokens too; merge into the unquantised base";
                base.notify(Notice::inexact(message).with_code("adapter-tie-unknown"));
            }
        }
        vocabulary.tensors.push(head.clone());
        if is_tied {
            vocabulary.tie = Some(Tie { embedding, head, is_stored: stored.is_some() });
        }
        Ok(vocabulary)
    }

    /// The number of tokens that `model` has rows for, if it has an embedding.
    pub(super) fn rows(&self, model: &Model) -> Option<usize> {
        Some(model.get(self.tensors.first()?)?.shape()[0])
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
            settings::set(model, "vocab_size", json!(size))?;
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
        let origin = model.trace(&[changed]);
        for name in [&self.embedding, &self.head] {
            model.set(name, tensor.clone(), dtype);
            model.set_origin(name, origin.clone());
        }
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
        settings::set(model, "tie_word_embeddings", json!(false))?;
        let text =
            format!("the adapter changes `{embedding}` and `{head}` apart, so they are untied");
        model.notify(Notice::note(text).with_code("adapter-unties"));
        Ok(())
    }
}

/// The weight of the first of `modules` that the base has, with this many `rows` if they are given.
fn find(base: &Model, modules: &[&str], rows: Option<u64>) -> Option<(String, Tensor)> {
    for module in modules {
        for (name, tensor) in &base.tensors {
            if name.rsplit('.').take(2).eq(["weight", module])
                && matches!(tensor.shape(), [n, _] if rows.is_none_or(|rows| rows == *n as u64))
            {
                return Some((name.to_owned(), tensor.clone()));
            }
        }
    }
    None
}

/// Whether the adapter changes a module that has one of these names.
fn changes_any(adapter: &Adapter, modules: &[&str]) -> bool {
    adapter.targets().any(|name| {
        let module = name.strip_suffix(".weight").unwrap_or(name);
        modules.contains(&module.rsplit('.').next().unwrap_or_default())
    })
}

/// Whether the model predicts tokens through an `lm_head`, which an encoder does not.
fn has_head(config: &Json, adapter: &Adapter) -> bool {
    let class = config["architectures"][0].as_str().unwrap_or_default();
    ["CausalLM", "LMHead", "ConditionalGeneration"].iter().any(|kind| class.contains(kind))
        || changes_any(adapter, &["lm_head"])
}

fn head_beside(embedding: &str) -> String {
    let start = if embedding.starts_with("language_model.") { "language_model." } else { "" };
    format!("{start}lm_head.weight")
}
