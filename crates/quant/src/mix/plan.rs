//! Applies a mix's rules to a store, in llama-quantize's order.

use tensorferry_store::{DType, DTypeChoice, Notice, Result, Tensor, TensorStore, text};

use super::Mix;
use super::names::{self, Role};
use super::rules::{self, Model, Place};
use crate::{MXFP4, Q2_K, Q3_K, Q4_0, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0};

/// What a K-quant gives way to when a row is not whole super-blocks.
const FALLBACKS: &[(DType, DType)] =
    &[(Q2_K, Q4_0), (Q3_K, Q4_0), (Q4_K, Q5_0), (Q5_K, Q5_1), (Q6_K, Q8_0)];

pub(super) fn choose(mix: Mix, store: &dyn TensorStore) -> Result<DTypeChoice> {
    let (entries, model) = (store.entries()?, Model::new(store.metadata()));
    let roles: Vec<_> = entries.iter().map(|(name, _)| Role::of(name)).collect();
    let is_tied = !roles.contains(&Role::Output);
    let mut values =
        Place { index: 0, of: roles.iter().filter(|&&role| role == Role::Value).count() as u64 };
    let mut downs = Place { index: 0, of: model.layers };

    // Places are counted by layer and then by name, whatever the order of the file.
    let mut order: Vec<_> = (0..entries.len()).collect();
    order.sort_by_cached_key(|&at| (names::layer(entries[at].0), entries[at].0));

    let (mut types, mut report) = (vec![None; entries.len()], Report::default());
    for at in order {
        let (name, tensor) = &entries[at];
        let Some(row) = matrix_row(tensor).filter(|_| names::is_quantisable(name)) else {
            continue;
        };
        // What has more axes in a projector is a convolution's kernel.
        if model.is_projector && tensor.shape().len() > 2 {
            continue;
        }
        let role = if roles[at] == Role::Embedding && is_tied { Role::Output } else { roles[at] };
        let place = match (role, names::layer(name)) {
            (Role::Value, _) => advance(&mut values),
            // With experts, a layer may have several.
            (Role::Down, Some(layer)) if model.experts > 1 => {
                Place { index: layer.into(), ..downs }
            }
            (Role::Down, _) => advance(&mut downs),
            _ => Place::default(),
        };
        let wanted = rules::wanted(mix, &model, role, place, row);
        let smaller = FALLBACKS.iter().find(|pair| pair.0 == wanted).map(|pair| pair.1);
        let fitting =
            [wanted].into_iter().chain(smaller).find(|dtype| row.is_multiple_of(dtype.block_len()));
        let chosen = fitting.unwrap_or(DType::F16);
        if stays_mxfp4(tensor, chosen) {
            report.still_mxfp4.push(name);
            types[at] = Some(MXFP4);
            continue;
        }
        report.add(name, tensor.dtype(), wanted, chosen);
        types[at] = Some(chosen);
    }
    Ok(DTypeChoice::new(types).with_notices(report.notices()))
}

/// The length of a row, if this is more than one row of real numbers.
fn matrix_row(tensor: &Tensor) -> Option<usize> {
    let (&row, outer) = tensor.shape().split_last()?;
    let is_real = tensor.dtype().is_float() || tensor.dtype().is_quantised();
    (is_real && outer.iter().any(|&extent| extent > 1)).then_some(row)
}

/// Experts that were trained in MXFP4, as gpt-oss's, would grow and only lose in a wider type.
fn stays_mxfp4(tensor: &Tensor, chosen: DType) -> bool {
    let is_narrower =
        chosen.block_bytes() * MXFP4.block_len() < MXFP4.block_bytes() * chosen.block_len();
    tensor.dtype() == MXFP4 && chosen != MXFP4 && !is_narrower
}

fn advance(next: &mut Place) -> Place {
    std::mem::replace(next, Place { index: next.index + 1, ..*next })
}

#[derive(Default)]
struct Report<'a> {
    fallen_back: Vec<&'a str>,
    substitutions: Vec<(DType, DType)>,
    requantised: Vec<&'a str>,
    still_mxfp4: Vec<&'a str>,
}

impl<'a> Report<'a> {
    fn add(&mut self, name: &'a str, stored: DType, wanted: DType, chosen: DType) {
        if chosen != wanted {
            self.fallen_back.push(name);
            if !self.substitutions.contains(&(wanted, chosen)) {
                self.substitutions.push((wanted, chosen));
            }
        }
        if stored.is_quantised() && chosen.is_quantised() && stored != chosen {
            self.requantised.push(name);
        }
    }

    fn notices(self) -> Vec<Notice> {
        let mut notices = Vec::new();
        if !self.fallen_back.is_empty() {
            let changes =
                self.substitutions.iter().map(|(wanted, chosen)| format!("{chosen} for {wanted}"));
            let message = format!(
                "{} with rows that are not whole blocks got another type ({}): {}",
                text::count(self.fallen_back.len(), "tensor"),
                text::list(changes),
                text::folded_list(self.fallen_back),
            );
            notices.push(Notice::note(message).with_code("fallback-type"));
        }
        if !self.still_mxfp4.is_empty() {
            let message = format!(
                "kept {} in mxfp4, since a wider type would add nothing: {}",
                text::count(self.still_mxfp4.len(), "tensor"),
                text::folded_list(self.still_mxfp4),
            );
            notices.push(Notice::note(message).with_code("mxfp4-kept"));
        }
        if !self.requantised.is_empty() {
            let message = format!(
                "quantising {} a second time loses more than starting from the original \
                 weights: {}",
                text::count(self.requantised.len(), "tensor"),
                text::folded_list(self.requantised),
            );
            notices.push(Notice::warning(message).with_code("requantised"));
        }
        notices
    }
}
