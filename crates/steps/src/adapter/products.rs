//! An adapter as nothing but products to add, which is all that can be taken through a recipe.

use tensorferry_store::text::folded_list;
use tensorferry_store::{Error, Model, Result, TensorStore};

use super::compare::is_untrained;
use super::names::Names;
use super::vocabulary::Vocabulary;
use super::{Adapter, Change, fit, tokenizer};

impl Adapter {
    /// What it adds to the tensors of `base`. If it does anything else to them, that is an error
    /// of the kind [`Unsupported`](tensorferry_store::ErrorKind::Unsupported).
    pub fn products(&self, base: &Model) -> Result<Vec<Change>> {
        let products = match self.pairs.iter().any(|pair| pair.magnitudes.is_some()) {
            true => refuse("DoRA's magnitudes (`use_dora`)"),
            false => products(self, base.clone()),
        };
        products.map_err(|error| error.in_file(self.source.path()))
    }

    /// The adapter without what it has for whole parts that `base` lacks, such as a vision tower. If
    /// any of that was trained, its source has a flaw that says so.
    pub fn within(&self, base: &Model) -> Result<Self> {
        fit::within(self, &Names::of(base)?)
    }

    /// Whether a tokenizer, a chat template or a processor was saved with it.
    pub fn has_tokenizer(&self) -> Result<bool> {
        Ok(self.runtime.is_none() && !tokenizer::files_of(&self.source)?.is_empty())
    }

    /// Whether it was trained with another chat template or end token than those of `base`.
    pub fn changes_prompts(&self, base: &Model) -> Result<bool> {
        Ok(self.has_tokenizer()?
            && tokenizer::prompting(&self.with_tokenizer(base.clone())?)?
                != tokenizer::prompting(base)?)
    }

    /// `base` with its own tensors, and the tokenizer that a merge would give it.
    pub fn with_tokenizer(&self, mut base: Model) -> Result<Model> {
        tokenizer::take(&mut base, &self.source, None)?;
        Ok(base)
    }
}

fn refuse(what: &str) -> Result<Vec<Change>> {
    Err(Error::unsupported(format!("it is more than pairs of matrices, as it has {what}")))
}

/// Like [`Adapter::products`], but they may have magnitudes.
pub(super) fn products(adapter: &Adapter, mut base: Model) -> Result<Vec<Change>> {
    if !adapter.differences.is_empty() {
        return refuse("LoKr's factors or whole differences");
    }
    if adapter.pairs.iter().any(|pair| pair.bias.is_some()) {
        return refuse("biases (`lora_bias`)");
    }
    if !adapter.token_rows.is_empty() {
        return refuse("trained tokens (`trainable_token_indices`)");
    }

    let vocabulary = Vocabulary::split_tie(&mut base, adapter)?;
    let names = Names::of(&base)?;
    // peft saves an embedding along with its pair, though it has not changed.
    let mut replaced = Vec::new();
    for whole in &adapter.wholes {
        match names.find(&whole.name)? {
            Some(name) if is_untrained(&whole.tensor, &base.tensor(name)?)? => {}
            _ => replaced.push(&whole.name),
        }
    }
    if !replaced.is_empty() {
        let names = folded_list(replaced);
        return refuse(&format!(
            "whole tensors (`modules_to_save`, `bias` or new tokens): {names}"
        ));
    }
    let changes = fit::changes(&base, &names, &adapter.pairs)?;
    if let Some(change) = changes.iter().find(|change| vocabulary.is_tied(&change.tensor)) {
        return refuse(&format!("a change to `{}`, which the base has tied", change.tensor));
    }
    Ok(changes)
}
