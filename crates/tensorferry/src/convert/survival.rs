//! Whether what adapters or a mean have changed in a quantised base is still there when it is
//! quantised again.

use tensorferry_steps::{Requantised, dequantize, has_codes, scheme_of_codes, survival};

use super::chain::Chain;
use super::{adapters, prepare};
use crate::{ConvertOptions, Model, Notice, Result, TensorStore};

/// A conversion that changes a quantised base. `same` has a measure of its own.
pub(super) struct Changed<'a> {
    input: &'a Model,
    chain: &'a Chain<'a>,
}

impl<'a> Changed<'a> {
    pub(super) fn of(input: &'a Model, chain: &'a Chain<'a>) -> Option<Self> {
        Some(Self { input, chain }).filter(|_| chain.changes_codes && !chain.job.keeps_scheme)
    }

    /// `exact` is the recipes' output, and `finished` what the target made of it.
    pub(super) fn survival(&self, exact: &Model, finished: &Model) -> Result<Option<Notice>> {
        if !has_codes(finished) {
            return Ok(None);
        }
        match baseline(self.input, self.chain)? {
            Some(baseline) => measure(&baseline, exact, finished),
            None => Ok(None),
        }
    }
}

/// What `chain` would make of `input` without those changes.
fn baseline(input: &Model, chain: &Chain<'_>) -> Result<Option<Model>> {
    let alone = ConvertOptions { average: Vec::new(), ..chain.job.options.clone() };
    let with = |adapters| {
        let mut job = chain.job.with_adapters(adapters);
        job.options = &alone;
        let mut bare = Chain::new(&job, chain.target, chain.request.clone());
        bare.wants_whole_model = chain.wants_whole_model;
        let prepared = prepare(input, &mut bare)?;
        Ok(bare.run(prepared)?.into_iter().next())
    };
    with(Vec::new()).or_else(|_: crate::Error| {
        // It may be no model without an adapter's head or tokens, which a scale of 0 leaves in.
        let all = adapters::all(chain.adapter, chain.job)?;
        with(all.into_iter().map(|(adapter, _)| (adapter, 0.0)).collect())
    })
}

fn measure(baseline: &Model, exact: &Model, finished: &Model) -> Result<Option<Notice>> {
    let decoded = match scheme_of_codes(finished) {
        Some(_) => dequantize(finished.clone())?,
        None => finished.clone(),
    };
    let mut weights = Vec::new();
    for name in exact.names().filter(|name| exact.trace(&[name]) != baseline.trace(&[name])) {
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
