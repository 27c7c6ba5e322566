//! `--target-size`: each tensor's type, for the least loss in a file of at most some size.
//!
//! The loss of a type is the noise that it adds to a [sample](super::sample) of the tensor, times
//! the tensor's [sensitivity](super::sensitivity). The bytes are then [allocated](tensorferry_target::allocate).

use std::cmp::Reverse;
use std::collections::BTreeMap;

use tensorferry_quant::{self as quant, needs_imatrix};
use tensorferry_store::text::size;
use tensorferry_store::{
    DType, Error, ErrorKind, Notice, Result, Tensor, TensorMap, TensorStore, Value, Workers,
};

use super::matrix::Weights;
use super::sample::Sample;
use super::{names, sensitivity};
use tensorferry_target::allocate::{Offer, allocate};

/// The types for rows that are whole blocks of 256.
const SUPER_BLOCKS: &[DType] = &[
    quant::IQ1_S,
    quant::IQ1_M,
    quant::IQ2_XXS,
    quant::IQ2_XS,
    quant::IQ2_S,
    quant::Q2_K,
    quant::IQ3_XXS,
    quant::IQ3_S,
    quant::Q3_K,
    quant::IQ4_XS,
    quant::Q4_K,
    quant::Q5_K,
    quant::Q6_K,
    quant::Q8_0,
];
/// The types for other rows, which the ones above would outdo.
const SMALL_BLOCKS: &[DType] = &[quant::IQ4_NL, quant::Q4_1, quant::Q5_0, quant::Q5_1, quant::Q8_0];

/// The loss of a type that cannot hold a tensor. It is finite, so that losses can be added up.
const RUINED: f64 = 1e30;

/// What choosing the types takes.
pub(super) struct Fit<'a> {
    pub(super) tensors: &'a TensorMap,
    pub(super) weights: &'a Weights<'a>,
    pub(super) workers: &'a Workers,
    /// The size of the whole file, if its tensors had these types.
    pub(super) size_with: &'a dyn Fn(&[DType]) -> Result<u64>,
}

/// A tensor whose type is open.
struct Open<'a> {
    index: usize,
    name: &'a str,
    tensor: &'a Tensor,
    /// Smallest first.
    types: Vec<DType>,
}

impl Fit<'_> {
    /// Chooses those of `dtypes` that are `open`, so that the file has at most `target` bytes.
    pub(super) fn choose(
        &self,
        target: u64,
        dtypes: &mut [DType],
        open: &[bool],
        notices: &mut Vec<Notice>,
    ) -> Result<()> {
        let mut tensors = Vec::new();
        for (index, (name, tensor)) in self.tensors.iter().enumerate() {
            let is_quantisable = super::is_quantisable(self.tensors, name, tensor);
            if open[index] && is_quantisable && tensor.element_count() > 0 {
                let types = self.types_for(name, tensor);
                dtypes[index] = types[0];
                tensors.push(Open { index, name, tensor, types });
            }
        }
        let least = (self.size_with)(dtypes)?;
        if least > target {
            return Err(self.too_small(target, least));
        }

        let lists = self.offers(&tensors)?;
        let mut budget = lists.iter().map(|list| list[0].bytes).sum::<u64>() + (target - least);
        loop {
            for (open, offer) in tensors.iter().zip(allocate(&lists, budget)) {
                dtypes[open.index] = open.types[offer];
            }
            // The offers count the padding, but a format may have other costs that grow.
            let size = (self.size_with)(dtypes)?;
            if size <= target {
                notices.extend(self.notices(&tensors, dtypes));
                return Ok(());
            }
            budget = budget.saturating_sub(size - target);
        }
    }

    /// The types that are worth trying. None is larger than the one that the tensor has.
    fn types_for(&self, name: &str, tensor: &Tensor) -> Vec<DType> {
        let row = tensor.shape().last().copied().unwrap_or(1);
        // llama.cpp gains nothing from more than 16 bits, and does not run 8-bit floats.
        let stored = tensor.dtype();
        let largest =
            if stored.is_quantised() || stored == DType::BF16 { stored } else { DType::F16 };
        let mut types = Vec::new();
        for &dtype in if row.is_multiple_of(256) { SUPER_BLOCKS } else { SMALL_BLOCKS } {
            let is_allowed = self.weights.is_measured(name) || !needs_imatrix(dtype);
            let is_whole = row.is_multiple_of(dtype.block_len());
            if is_allowed && is_whole && bytes_as(tensor, dtype) < bytes_as(tensor, largest) {
                types.push(dtype);
            }
        }
        types.push(largest);
        types
    }

    fn offers(&self, tensors: &[Open<'_>]) -> Result<Vec<Vec<Offer>>> {
        let (all, weights) = (self.tensors, self.weights);
        let head_of = |name: &str| weights.head.as_ref().filter(|head| head.name == name);
        // Tensors whose type is settled have their share too.
        let mut in_layers = Vec::new();
        for (name, tensor) in all.iter() {
            if super::is_quantisable(all, name, tensor)
                && head_of(name).is_none()
                && !names::is_embedding(name)
            {
                in_layers.push(name);
            }
        }
        let of_layers = sensitivity::of_layers(all, &in_layers);
        let alignment = all.metadata().get("general.alignment").and_then(Value::as_integer);
        let alignment = alignment.unwrap_or(32u64).max(1);

        let offers_for = |&Open { name, tensor, ref types, .. }: &Open<'_>| {
            let head = head_of(name);
            let sample = Sample::take(tensor, &weights.of(name, tensor), head.is_none())?;
            let sensitivity = match head {
                Some(head) => sensitivity::of_head(all, sample.output_variance(&head.energies)),
                None => of_layers.get(name).copied().unwrap_or(sensitivity::EMBEDDING),
            };
            let mut offers = Vec::new();
            for &dtype in types {
                let noise = match sample.noise(dtype, weights.has_matrix()) {
                    _ if dtype == tensor.dtype() => 0.0,
                    // The type cannot hold the tensor, and a larger one may.
                    Err(error) if error.kind() == ErrorKind::OutOfRange => f64::MAX,
                    noise => noise?,
                };
                let bytes = bytes_as(tensor, dtype).next_multiple_of(alignment);
                offers.push(Offer { bytes, loss: (sensitivity * noise).min(RUINED) });
            }
            Ok(offers)
        };
        self.workers.map(tensors, |open| {
            offers_for(open).map_err(|error: Error| error.in_tensor(open.name))
        })
    }

    fn notices(&self, tensors: &[Open<'_>], dtypes: &[DType]) -> Vec<Notice> {
        let mut bytes = BTreeMap::<_, u64>::new();
        let mut requantised = Vec::new();
        for open in tensors {
            let dtype = dtypes[open.index];
            *bytes.entry(dtype.name()).or_default() += bytes_as(open.tensor, dtype);
            if open.tensor.dtype().is_quantised() && open.tensor.dtype() != dtype {
                requantised.push(open.name);
            }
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
        if !self.weights.has_matrix() {
            let message = "with `options.imatrix = FILE`, a file of this size would lose less";
            notices.push(Notice::note(message).with_code("target-size-without-imatrix"));
        }
        notices.extend(quant::requantised(&requantised));
        notices
    }

    fn too_small(&self, target: u64, least: u64) -> Error {
        let message = format!(
            "the model does not fit in {target} bytes; the least that it can take is {least} bytes ({})",
            size(least),
        );
        let mut help = format!("pass `options.target_size = {least}` or more");
        if !self.weights.has_matrix() {
            help += ", or `options.imatrix = FILE`, which allows smaller types";
        }
        Error::invalid(message).with_help(help)
    }
}

fn bytes_as(tensor: &Tensor, dtype: DType) -> u64 {
    tensor.element_count() / dtype.block_len() as u64 * dtype.block_bytes() as u64
}
