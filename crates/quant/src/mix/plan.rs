//! Applies a mix's rules to a store, in llama-quantize's order.

use tensorferry_store::{DType, Metadata, Notice, Result, Tensor, TensorStore, text};

use super::names::{self, Role};
use super::rules::{self, Place, Traits, architecture};
use super::{DTypeChoice, Mix};
use crate::types::*;

pub(super) fn choose(mix: Mix, store: &dyn TensorStore, has_imatrix: bool) -> Result<DTypeChoice> {
    let entries = store.entries()?;
    let model = Traits::new(store.metadata(), has_imatrix);
    let roles: Vec<_> = entries.iter().map(|(name, _)| Role::of(name)).collect();
    let is_tied = !roles.contains(&Role::Output);
    let values = roles.iter().filter(|&&role| role == Role::Value).count() as u64;

    // Places are counted by layer and then by name, whatever the order of the file.
    let mut order: Vec<_> = (0..entries.len()).collect();
    order.sort_by_cached_key(|&at| (names::layer(entries[at].0), entries[at].0));

    let mut seen = [0; Role::Other as usize + 1];
    let mut types = vec![None; entries.len()];
    let mut report = Report::default();
    for at in order {
        let (name, tensor) = &entries[at];
        if !is_quantisable(store.metadata(), name, tensor) {
            continue;
        }
        let role = if roles[at] == Role::Embedding && is_tied { Role::Output } else { roles[at] };
        let mut place = Place { index: seen[role as usize], of: model.layers };
        seen[role as usize] += 1;
        if role == Role::Value {
            place.of = values;
        } else if model.experts > 1
            && !rules::is_lowest(mix)
            && let Some(layer) = names::layer(name)
        {
            // With experts, a layer may have several of a role.
            place.index = layer.into();
        }

        let wanted = if names::is_sensitive(architecture(store.metadata()), name) {
            Q8_0
        } else {
            rules::wanted(mix, &model, name, role, place, tensor.shape())
        };
        let chosen = fitting_type(wanted, tensor.shape());
        if stays_mxfp4(tensor, chosen) {
            report.still_mxfp4.push(name);
            types[at] = Some(MXFP4);
        } else {
            report.add(name, tensor.dtype(), wanted, chosen);
            types[at] = Some(chosen);
        }
    }
    Ok(DTypeChoice::new(types).with_notices(report.notices()))
}

/// Whether llama.cpp can run this tensor of a model quantised.
pub fn is_quantisable(metadata: &Metadata, name: &str, tensor: &Tensor) -> bool {
    let [outer @ .., _] = tensor.shape() else { return false };
    let is_real = tensor.dtype().is_float() || tensor.dtype().is_quantised();
    let has_rows = outer.iter().any(|&extent| extent > 1);
    // What has more axes in a vision or audio projector is a convolution's kernel.
    let is_kernel = architecture(metadata) == "clip" && outer.len() > 1;
    is_real && has_rows && !is_kernel && names::is_quantisable(architecture(metadata), name)
}

/// `wanted` if the rows of `shape` are whole blocks of it, else a type with smaller blocks and no
/// fewer bits, or else `f16`.
pub fn fitting_type(wanted: DType, shape: &[usize]) -> DType {
    let smaller = match wanted.name() {
        "q2_k" | "q3_k" | "tq1_0" | "tq2_0" => Q4_0,
        "q4_k" => Q5_0,
        "q5_k" => Q5_1,
        "q6_k" => Q8_0,
        name if name.starts_with("iq") => IQ4_NL,
        _ => wanted,
    };
    let row = shape.last().unwrap_or(&1);
    let fitting = [wanted, smaller].into_iter().find(|dtype| row.is_multiple_of(dtype.block_len()));
    fitting.unwrap_or(DType::F16)
}

/// Experts that were trained in MXFP4, as gpt-oss's, would grow and only lose in a wider type.
fn stays_mxfp4(tensor: &Tensor, chosen: DType) -> bool {
    let is_narrower =
        chosen.block_bytes() * MXFP4.block_len() < MXFP4.block_bytes() * chosen.block_len();
    tensor.dtype() == MXFP4 && chosen != MXFP4 && !is_narrower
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
        notices.extend(requantised(&self.requantised));
        notices
    }
}

/// The warning that these tensors go from one quantised type to another, if there are any.
pub fn requantised(names: &[&str]) -> Option<Notice> {
    if names.is_empty() {
        return None;
    }
    let message = format!(
        "quantising {} a second time loses more than starting from the original weights: {}",
        text::count(names.len(), "tensor"),
        text::folded_list(names.iter().copied()),
    );
    Some(Notice::warning(message).with_code("requantised"))
}
