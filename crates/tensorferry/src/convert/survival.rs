//! Whether adapters are still there when the quantised base that took them is quantised again.

use tensorferry_steps::adapter::is_merged;
use tensorferry_steps::{Requantised, dequantize, has_codes, scheme_of_codes, survival};

use super::chain::Chain;
use super::{adapters, prepare};
use crate::{Model, Notice, Result, TensorStore};

/// What `chain` would make of `input` if the adapters added nothing, where its base has codes.
pub(super) fn baseline(input: &Model, chain: &Chain<'_>) -> Result<Option<Model>> {
    if !chain.merges_into_codes || chain.job.keeps_scheme {
        return Ok(None);
    }
    // Without the adapters, it might lack a head or some tokens.
    let weightless = adapters::all(chain.adapter, chain.job)?.into_iter().map(|(it, _)| (it, 0.0));
    let job = chain.job.with_adapters(weightless.collect());
    let mut bare = Chain::new(&job, chain.target, chain.request.clone());
    bare.wants_whole_model = chain.wants_whole_model;
    let prepared = prepare(input, &mut bare)?;
    Ok(bare.run(prepared)?.into_iter().next())
}

/// `exact` is the recipes' output, and `finished` what the target made of it.
pub(super) fn measure(baseline: &Model, exact: &Model, finished: &Model) -> Result<Option<Notice>> {
    if !has_codes(finished) {
        return Ok(None);
    }
    let decoded = match scheme_of_codes(finished) {
        Some(_) => dequantize(finished.clone())?,
        None => finished.clone(),
    };
    let mut weights = Vec::new();
    for name in exact.names().filter(|name| is_merged(exact, name)) {
        // A target may have put a prefix before the names.
        let prefixed = || decoded.names().find(|it| it.ends_with(name));
        let written = decoded.get(name).map(|_| name).or_else(prefixed);
        let (Some(written), Some(old)) = (written, baseline.get(name)) else { continue };
        let new = decoded.tensor(written)?;
        let is_plain = finished.get(written).is_some_and(|it| it.dtype().is_plain_float());
        if !is_plain && new.shape() == old.shape() {
            weights.push(Requantised { name, old, new });
        }
    }
    survival(exact, weights)
}
