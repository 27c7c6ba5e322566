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
        products(self, base.clone()).map_err(|error| error.in_file(self.source.path()))
    }

    /// Whether a tokenizer, a chat template or a processor was saved with it.
    pub fn has_tokenizer(&self) -> Result<bool> {
        Ok(self.runtime.is_none() && !tokenizer::files_of(&self.source)?.is_empty())
    }

    /// `base` with its own tensors, and the tokenizer that a merge would give it.
    pub fn with_tokenizer(&self, mut base: Model) -> Result<Model> {
        tokenizer::take(&mut base, &self.source, None)?;
        Ok(base)
    }
}

fn products(adapter: &Adapter, mut base: Model) -> Result<Vec<Change>> {
    let refuse = |what: &str| {
        Err(Error::unsupported(format!("it is more than pairs of matrices, as it has {what}")))
    };
    if adapter.pairs.iter().any(|pair| pair.magnitudes.is_some()) {
        return refuse("DoRA's magnitudes (`use_dora`)");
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
