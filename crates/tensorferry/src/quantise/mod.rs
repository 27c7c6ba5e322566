//! Quantising with more than a mix's name: `--imatrix`, `--tensor-type` and `--target-size`.
//!
//! A recipe chooses dtypes before the output's file is laid out, and knows nothing of these. So
//! [`Quantiser::apply`] goes over its output afterwards. It settles a type for each tensor, from
//! the first of these that has a word on it, and encodes the tensor anew if it must:
//!
//! 1. the user's [overrides];
//! 2. the recipe, where it fixes a dtype;
//! 3. the [fit] to a size, or else the mix.

mod allocate;
mod fit;
mod head;
mod matrix;
mod names;
mod overrides;
mod sample;
mod sensitivity;

use tensorferry_quant::{Mix, encode_weighted, needs_imatrix};
use tensorferry_remap::{Builtins, Origin, Output};
use tensorferry_store::{
    DType, DTypeChoice, Limits, Notice, Result, Tensor, TensorMap, TensorStore, Workers,
};

use self::fit::Fit;
use self::matrix::{Matrix, Weights};
use self::overrides::Override;
use crate::builtins::mix;
use crate::{ConvertOptions, Opener};

/// What the user asks for beside a dtype. One serves all the outputs of a conversion.
#[derive(Debug)]
pub(crate) struct Quantiser {
    matrix: Option<Matrix>,
    overrides: Vec<Override>,
    target_size: Option<u64>,
}

/// What the conversion lends to [`Quantiser::apply`].
pub(crate) struct Means<'a> {
    /// The size of the output, if it had these tensors.
    pub(crate) size_of: &'a dyn Fn(&TensorMap) -> Result<u64>,
    pub(crate) workers: &'a Workers,
    pub(crate) limits: &'a Limits,
}

impl Quantiser {
    /// Reads the importance matrix and parses the overrides. `None` if the options ask for nothing.
    pub(crate) fn new(options: &ConvertOptions, opener: &Opener) -> Result<Option<Self>> {
        let mut overrides = Vec::new();
        for (pattern, dtype) in &options.tensor_types {
            overrides.push(Override::new(pattern, dtype)?);
        }
        let matrix = match &options.imatrix {
            Some(path) => Some(Matrix::read(opener.open_file(path)?, &opener.options.limits)?),
            None => None,
        };
        let quantiser = Self { matrix, overrides, target_size: options.target_size };
        let is_idle = !quantiser.chooses() && quantiser.overrides.is_empty();
        Ok(if is_idle { None } else { Some(quantiser) })
    }

    /// Whether types are chosen here, so that the recipe's own choice would be in vain.
    fn chooses(&self) -> bool {
        self.matrix.is_some() || self.target_size.is_some()
    }

    /// Makes the mixes leave tensors as they are, if they are to be chosen here.
    pub(crate) fn defer_mixes(&self, mut builtins: Builtins) -> Builtins {
        if !self.chooses() {
            return builtins;
        }
        for mix in Mix::ALL {
            builtins = builtins.with_mix(mix.name(), |store| {
                Ok(DTypeChoice::new(vec![None; store.entries()?.len()]))
            });
        }
        builtins
    }

    /// Gives the tensors of `output` their last types. A fit reads a sample of each.
    pub(crate) fn apply(
        &self,
        output: &mut Output,
        means: &Means<'_>,
        notices: &mut Vec<Notice>,
    ) -> Result<()> {
        if let Some(matrix) = &self.matrix {
            matrix.describe(output.tensors.metadata_mut());
        }
        let planned = &output.tensors;
        let mut sources = planned.clone();
        for (_, tensor) in sources.iter_mut() {
            while let Some(before) = tensor.before_cast().filter(|t| is_real(t.dtype())) {
                *tensor = before.clone();
            }
        }
        let weights = Weights::new(self.matrix.as_ref(), &sources)?;
        let encoder = Encoder { planned, sources: &sources, weights: &weights };

        let mut dtypes: Vec<_> = planned.iter().map(|(_, tensor)| tensor.dtype()).collect();
        let mut is_open = vec![true; dtypes.len()];
        let overridden = overrides::apply(&self.overrides, &sources, means.limits, notices)?;
        settle(&mut dtypes, &mut is_open, overridden);
        for (is_open, origin) in is_open.iter_mut().zip(&output.origins) {
            *is_open &= !origin.has_fixed_dtype;
        }

        let mix = output.dtype.as_deref().and_then(|name| name.parse::<Mix>().ok());
        if let Some(target) = self.target_size {
            let size_with = |dtypes: &[DType]| (means.size_of)(&encoder.encode(dtypes)?);
            let workers = means.workers;
            let fit = Fit { tensors: &sources, weights: &weights, workers, size_with: &size_with };
            fit.choose(target, &mut dtypes, &is_open, notices)?;
        } else if let Some(mix) = mix.filter(|_| self.chooses()) {
            let choice = mix::choose(mix, planned, true)?;
            notices.extend(choice.notices);
            settle(&mut dtypes, &mut is_open, choice.dtypes);
        }

        let tensors = encoder.encode(&dtypes)?;
        notices.extend(weights.notices(&sources, &dtypes));
        for (((_, old), new), origin) in planned.iter().zip(dtypes).zip(&mut output.origins) {
            amend_steps(origin, old.dtype(), new);
        }
        output.tensors = tensors;
        Ok(())
    }
}

/// Takes each choice for a tensor whose type is still open.
fn settle(dtypes: &mut [DType], is_open: &mut [bool], choices: Vec<Option<DType>>) {
    for ((dtype, is_open), choice) in dtypes.iter_mut().zip(is_open).zip(choices) {
        if let Some(choice) = choice
            && *is_open
        {
            (*dtype, *is_open) = (choice, false);
        }
    }
}

struct Encoder<'a> {
    /// The tensors as the recipe left them.
    planned: &'a TensorMap,
    /// The same before any cast, so that nothing is rounded twice.
    sources: &'a TensorMap,
    weights: &'a Weights<'a>,
}

impl Encoder<'_> {
    /// The output, with its tensors in these types. No values are read.
    fn encode(&self, dtypes: &[DType]) -> Result<TensorMap> {
        let mut tensors = self.planned.clone();
        let wanted = self.sources.iter().zip(dtypes);
        for ((_, tensor), ((name, source), &dtype)) in tensors.iter_mut().zip(wanted) {
            let is_weighted = self.weights.has_matrix() && dtype.is_quantised();
            if dtype != tensor.dtype() || is_weighted {
                *tensor = self.encode_one(name, source, dtype).map_err(|e| e.in_tensor(name))?;
            }
        }
        Ok(tensors)
    }

    fn encode_one(&self, name: &str, source: &Tensor, dtype: DType) -> Result<Tensor> {
        if needs_imatrix(dtype) && dtype != source.dtype() && !self.weights.is_measured(name) {
            return Err(self.weights.lacking(dtype));
        }
        if self.weights.has_matrix() && source.shape().len() > 1 {
            encode_weighted(source, dtype, &self.weights.of(name, source))
        } else {
            source.cast(dtype)
        }
    }
}

/// Makes the last step tell of the type that the tensor gets in the end.
fn amend_steps(origin: &mut Origin, old: DType, new: DType) {
    if old == new {
        return;
    }
    let ending = format!(" to {old}");
    let mut from = old.to_string();
    if let Some(cast) = origin.steps.pop_if(|step| step.ends_with(&ending)) {
        from = cast.replace(&ending, "");
    }
    if from != new.name() {
        origin.steps.push(format!("{from} to {new}"));
    }
}

fn is_real(dtype: DType) -> bool {
    dtype.is_float() || dtype.is_quantised()
}

/// Whether whatever is to read the output can take this tensor quantised.
fn is_quantisable(tensors: &TensorMap, name: &str, tensor: &Tensor) -> bool {
    if mix::is_for_llama_cpp(tensors) {
        tensorferry_quant::is_quantisable(tensors.metadata(), name, tensor)
    } else {
        is_real(tensor.dtype()) && tensor.shape().len() > 1
    }
}
