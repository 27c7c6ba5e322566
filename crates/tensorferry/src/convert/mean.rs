//! The step that averages checkpoints, if they are of one model.

use std::cell::LazyCell;

use tensorferry_compare::conflicting_settings;
use tensorferry_steps as steps;
use tensorferry_store::text::list;

use super::chain::Chain;
use super::identity;
use super::steps::with_whole_weights;
use super::verify::other_form;
use crate::{Model, Notice, Result};

pub(super) fn average(model: Model, chain: &mut Chain<'_>) -> Result<Model> {
    let paths = &chain.job.options.average;
    if paths.is_empty() {
        return Ok(model);
    }
    let mut models = Vec::new();
    for path in paths {
        models.push(with_whole_weights(chain.job.opener.open_like(path, &model)?)?);
    }
    let flaws = unlike(&model, &models);
    models.insert(0, model);
    let mut mean = match &chain.job.options.average_weights[..] {
        [] => steps::average(models.clone())?,
        weights => steps::weighted_average(models.clone(), weights)?,
    };
    mean.notices.extend(flaws);
    // With adapters, the name is for what they make of the mean.
    let name = chain.job.options.name.as_deref().filter(|_| chain.job.options.lora.is_empty());
    identity::of_mean(&mut mean, &models, name);
    Ok(mean)
}

/// A flaw for each of `others` in which the same tensors have other meanings.
fn unlike(first: &Model, others: &[Model]) -> Vec<Notice> {
    let as_gguf = |model: &Model| other_form(steps::unquantised(model.clone())?, false);
    let first_as_gguf = LazyCell::new(|| as_gguf(first));
    let mut flaws = Vec::new();
    for other in others {
        let mut keys = conflicting_settings(first, other);
        // A config has many spellings, and keys that do nothing. A recipe knows them, if there is one.
        if first.own_config().ok() != other.own_config().ok()
            && let Ok(a) = &*first_as_gguf
            && let Ok(b) = as_gguf(other)
        {
            // A GGUF has some kinds of rope scaling in a tensor.
            keys.retain(|key| key.contains("rope"));
            keys.extend(conflicting_settings(a, &b));
        }
        if !keys.is_empty() {
            let message = format!(
                "{} differs from {} in {}, so their weights do not mean the same",
                other.path(),
                first.path(),
                list(&keys)
            );
            flaws.push(Notice::inexact(message).with_code("mean-of-unlike"));
        }
    }
    flaws
}
