//! Fitting a GGUF to a size: which of ggml's types each tensor may have.

use tensorferry_quant::{self as quant, needs_imatrix};
use tensorferry_store::{DType, Notice, Result, Tensor, TensorMap, TensorStore, Value};
use tensorferry_target::fit::{Choice, Fit};
use tensorferry_target::{Encoding, Request};

use super::matrix::Weights;
use super::sensitivity;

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

/// What choosing the types takes.
pub(super) struct Sizing<'a> {
    pub(super) tensors: &'a TensorMap,
    pub(super) weights: &'a Weights<'a>,
    pub(super) request: &'a Request,
    /// The size of the whole file, if its tensors had these types.
    pub(super) size_with: &'a dyn Fn(&[DType]) -> Result<u64>,
}

impl Sizing<'_> {
    /// `dtypes`, with those that are `open` chosen so that the file has at most `target` bytes.
    pub(super) fn choose(
        &self,
        target: u64,
        dtypes: &[DType],
        open: &[bool],
        notices: &mut Vec<Notice>,
    ) -> Result<Vec<DType>> {
        let is_quantisable = |name: &str, tensor: &Tensor| {
            super::is_quantisable(self.tensors, name, tensor) && tensor.element_count() > 0
        };
        let all = self.tensors.iter().filter(|(name, tensor)| is_quantisable(name, tensor));
        let mut estimates = sensitivity::estimates(self.tensors, all, self.weights)?;
        let (mut indexes, mut choices) = (Vec::new(), Vec::new());
        for (index, (name, tensor)) in self.tensors.iter().enumerate() {
            if let Some(estimate) = estimates.remove(name).filter(|_| open[index]) {
                let encodings = self.types_for(name, tensor);
                indexes.push(index);
                choices.push(Choice { weights: vec![(name, tensor, estimate)], encodings });
            }
        }

        let with = |chosen: &[Encoding]| {
            let mut all = dtypes.to_vec();
            for (&index, encoding) in indexes.iter().zip(chosen) {
                if let Encoding::DType(dtype) = encoding {
                    all[index] = *dtype;
                }
            }
            all
        };
        let alignment =
            self.tensors.metadata().get("general.alignment").and_then(Value::as_integer);
        let fit = Fit {
            choices: &choices,
            is_weighted: self.weights.has_matrix(),
            alignment: alignment.unwrap_or(32u64).max(1),
            way_to_less: match self.weights.has_matrix() || self.request.fitting_types.is_some() {
                true => "",
                false => ", or `options.imatrix = FILE`, which allows smaller types",
            },
            size_with: &|chosen| (self.size_with)(&with(chosen)),
        };
        let chosen = with(&fit.choose(target, self.request, notices)?);

        let mut requantised = Vec::new();
        for (((name, tensor), &dtype), &is_open) in self.tensors.iter().zip(&chosen).zip(open) {
            if is_open && tensor.dtype().is_quantised() && tensor.dtype() != dtype {
                requantised.push(name);
            }
        }
        notices.extend(quant::requantised(&requantised));
        Ok(chosen)
    }

    /// The types that are worth trying. None is larger than the one that the tensor has.
    fn types_for(&self, name: &str, tensor: &Tensor) -> Vec<Encoding> {
        let row = tensor.shape().last().copied().unwrap_or(1);
        let bytes_as = |dtype| Encoding::DType(dtype).bytes(tensor.shape());
        // llama.cpp gains nothing from more than 16 bits, and does not run 8-bit floats.
        let stored = tensor.dtype();
        let largest =
            if stored.is_quantised() || stored == DType::BF16 { stored } else { DType::F16 };
        let mut types = Vec::new();
        for &dtype in if row.is_multiple_of(256) { SUPER_BLOCKS } else { SMALL_BLOCKS } {
            let is_allowed = (self.weights.is_measured(name) || !needs_imatrix(dtype))
                && self.request.fitting_types.is_none_or(|types| types.contains(&dtype));
            let is_whole = row.is_multiple_of(dtype.block_len());
            if is_allowed && is_whole && bytes_as(dtype) < bytes_as(largest) {
                types.push(Encoding::DType(dtype));
            }
        }
        types.push(Encoding::DType(largest));
        types
    }
}
