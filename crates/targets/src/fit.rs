//! Choosing each weight's encoding, for the least loss in files of at most some size.
//!
//! The loss of an encoding is the noise that it adds to a [`Sample`] of a weight, times the
//! weight's sensitivity. The bytes are then shared out among the weights.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use tensorferry_quant::Importance;
use tensorferry_store::text::size;
use tensorferry_store::{Error, ErrorKind, Notice, Result, Tensor};

use crate::allocate::{Offer, allocate};
use crate::{Encoding, Request, Sample};

/// The loss of an encoding that cannot hold a weight. It is finite, so that losses can be added up.
const RUINED: f64 = 1e30;

/// What is known of how a weight's errors harm its model.
#[derive(Clone, Debug)]
pub struct Estimate {
    /// How much each column matters.
    pub importance: Importance,
    /// The divergence that noise in its output causes, for each share of its signal.
    pub sensitivity: f64,
    /// Whether it makes the logits.
    pub is_head: bool,
}

/// Some weights that are to get one encoding.
#[derive(Debug)]
pub struct Choice<'a> {
    /// Each with its name.
    pub weights: Vec<(&'a str, &'a Tensor, Estimate)>,
    /// What they can have, smallest first. There is at least one.
    pub encodings: Vec<Encoding>,
}

/// What choosing takes.
pub struct Fit<'a> {
    /// What is to be chosen.
    pub choices: &'a [Choice<'a>],
    /// Whether encoding takes account of the importances.
    pub is_weighted: bool,
    /// What each weight's size is rounded up to.
    pub alignment: u64,
    /// The end of the help for a size that is too small: what would allow a smaller one, if anything.
    pub way_to_less: &'static str,
    /// The size of all the files, given an encoding for each choice.
    pub size_with: &'a dyn Fn(&[Encoding]) -> Result<u64>,
}

impl std::fmt::Debug for Fit<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Fit").field("choices", &self.choices).finish_non_exhaustive()
    }
}

impl Fit<'_> {
    /// An encoding for each choice, so that the files have at most `target` bytes.
    pub fn choose(
        &self,
        target: u64,
        request: &Request,
        notices: &mut Vec<Notice>,
    ) -> Result<Vec<Encoding>> {
        let smallest: Vec<_> = self.choices.iter().map(|choice| choice.encodings[0]).collect();
        let least = (self.size_with)(&smallest)?;
        if least > target {
            let help = format!("pass `options.target_size = {least}` or more");
            return Err(too_small(target, least).with_help(help + self.way_to_less));
        }
        let Self { is_weighted, alignment, .. } = *self;
        let lists =
            request.workers.map(self.choices, |choice| choice.offers(is_weighted, alignment))?;
        let mut budget = lists.iter().map(|list| list[0].bytes).sum::<u64>() + (target - least);
        loop {
            let taken = self.choices.iter().zip(allocate(&lists, budget));
            let chosen: Vec<_> = taken.map(|(choice, offer)| choice.encodings[offer]).collect();
            // The offers count the padding, but a format may have other costs that grow.
            let size = (self.size_with)(&chosen)?;
            if size <= target {
                notices.extend(self.notices(&chosen, request));
                return Ok(chosen);
            }
            budget = budget.saturating_sub(size - target);
        }
    }

    fn notices(&self, chosen: &[Encoding], request: &Request) -> Vec<Notice> {
        let mut bytes = BTreeMap::<_, u64>::new();
        for (choice, &encoding) in self.choices.iter().zip(chosen) {
            *bytes.entry(encoding.to_string()).or_default() +=
                choice.bytes(encoding, self.alignment);
        }
        let mut shares = Vec::from_iter(bytes);
        shares.sort_by_key(|&(_, bytes)| Reverse(bytes));
        let shares: Vec<_> =
            shares.iter().map(|(name, n)| format!("{} of {name}", size(*n))).collect();

        let mut notices = Vec::new();
        if !shares.is_empty() {
            let message = format!("to fit the size, chose {}", shares.join(", "));
            notices.push(Notice::note(message).with_code("target-size-types"));
        }
        if request.imatrix.is_none() {
            let message = "with `options.imatrix = FILE`, a file of this size would lose less";
            notices.push(Notice::note(message).with_code("target-size-without-imatrix"));
        }
        notices
    }
}

impl Choice<'_> {
    fn offers(&self, is_weighted: bool, alignment: u64) -> Result<Vec<Offer>> {
        let offer = |&encoding| Offer { bytes: self.bytes(encoding, alignment), loss: 0.0 };
        let mut offers: Vec<_> = self.encodings.iter().map(offer).collect();
        // Experts that are stored apart are much alike, so a few stand for all.
        let step = self.weights.len().div_ceil(8) | 1;
        let sampled: Vec<_> = self.weights.iter().step_by(step).collect();
        let total: f64 = self.weights.iter().map(|(.., it)| it.sensitivity).sum();
        let share = sampled.iter().map(|(.., it)| it.sensitivity).sum::<f64>() / total;
        for (name, tensor, estimate) in sampled {
            let sample = Sample::take(tensor, &estimate.importance, !estimate.is_head);
            let sample = sample.map_err(|error| error.in_tensor(name))?;
            for (offer, &encoding) in offers.iter_mut().zip(&self.encodings) {
                let noise = match sample.noise(encoding, is_weighted) {
                    _ if encoding == Encoding::DType(tensor.dtype()) => 0.0,
                    // A larger one may hold the weight.
                    Err(error) if error.kind() == ErrorKind::OutOfRange => f64::MAX,
                    noise => noise.map_err(|error| error.in_tensor(name))?,
                };
                offer.loss += (estimate.sensitivity / share * noise).min(RUINED);
            }
        }
        Ok(offers)
    }

    fn bytes(&self, encoding: Encoding, alignment: u64) -> u64 {
        let sizes = self.weights.iter().map(|(_, tensor, _)| encoding.bytes(tensor.shape()));
        sizes.map(|bytes| bytes.next_multiple_of(alignment)).sum()
    }
}

fn too_small(target: u64, least: u64) -> Error {
    let message = format!(
        "the model does not fit in {target} bytes; the least that it can take is {least} bytes ({})",
        size(least),
    );
    Error::invalid(message)
}
