//! Giving each tensor its type.
//!
//! A tensor takes its type from the first of these that has a word on it:
//!
//! 1. the user's patterns;
//! 2. the recipe, where it fixes a dtype;
//! 3. the [fit] to a size, another file's types, or else the [mix].
//!
//! It is then encoded once, from full precision, and with the importance [matrix] if there is one.

mod fit;
mod head;
mod matrix;
mod mix;
mod names;
mod sensitivity;
mod transfer;

use tensorferry_quant::{
    ENCODABLE, Importance, TQ1_0, TQ2_0, encode_weighted, fitting_type, needs_imatrix,
};
use tensorferry_store::{DType, Error, Model, Notice, Result, Tensor, TensorMap, TensorStore};
use tensorferry_target::{Encoding, Request, Sample, SizeOf, Target, tensor_types};

use self::fit::Sizing;
use self::matrix::Weights;
pub use self::transfer::estimates;
use crate::{describe, is_for_llama_cpp};

/// The model in its last types, with the metadata that tells of them.
pub(crate) fn finish(
    model: Model,
    request: &Request,
    size_of: SizeOf<'_>,
    target: &dyn Target,
) -> Result<Model> {
    let mut notices = Vec::new();
    let weights = Weights::new(request, &model.tensors)?;
    let with_types = |model: Model, dtypes: &[DType]| -> Result<Model> {
        let mut model = model.encoded(dtypes, |name, tensor, dtype| {
            encode(name, tensor, dtype, &weights, request)
        })?;
        describe::complete_metadata(&mut model, request, target)?;
        weights.describe(model.tensors.metadata_mut());
        Ok(model)
    };

    let fit = |dtype: DType, name: &str, tensor: &Tensor| {
        // Any tensor may be widened, but not any narrowed.
        let widens = dtype == DType::F32 && tensor.dtype().is_float();
        Some(fitting_type(dtype, tensor.shape()))
            .filter(|_| widens || is_quantisable(&model.tensors, name, tensor))
    };
    let by_user = tensor_types(&model, request, parse_type, fit, &mut notices)?;
    let mut dtypes = model.dtypes(mix::choose(&model, request, &mut notices)?);
    let mut is_open = Vec::with_capacity(dtypes.len());
    for ((name, dtype), by_user) in model.names().zip(&mut dtypes).zip(by_user) {
        is_open.push(by_user.is_none() && model.fixed_dtype(name).is_none());
        *dtype = by_user.unwrap_or(*dtype);
    }
    if let Some(size) = request.target_size {
        let size_with = |dtypes: &[DType]| size_of(&with_types(model.clone(), dtypes)?.tensors);
        let sizing =
            Sizing { tensors: &model.tensors, weights: &weights, request, size_with: &size_with };
        dtypes = sizing.choose(size, &dtypes, &is_open, &mut notices)?;
    }

    notices.extend(weights.notices(&model.tensors, &dtypes));
    notices.extend(not_ternary(&model.tensors, &dtypes)?);
    if let Some(mix) = mix::requested(request)
        && !dtypes.iter().any(|dtype| dtype.is_quantised())
    {
        let message =
            format!("no tensor could be quantised to {mix}; q8_0 and q4_0 need rows of only 32");
        notices.push(Notice::warning(message).with_code("nothing-quantised"));
    }
    let mut model = with_types(model, &dtypes)?;
    model.notices.extend(notices);
    Ok(model)
}

fn encode(
    name: &str,
    tensor: &Tensor,
    dtype: DType,
    weights: &Weights<'_>,
    request: &Request,
) -> Result<Tensor> {
    if needs_imatrix(dtype) && !weights.is_measured(name) {
        return Err(weights.lacking(dtype));
    }
    if weights.has_matrix() && dtype.is_quantised() && tensor.shape().len() > 1 {
        encode_weighted(tensor, dtype, &weights.of(name, tensor))
    } else {
        request.cast(tensor, dtype)
    }
}

/// The flaw of giving a ternary type to weights that have more than three values.
fn not_ternary(tensors: &TensorMap, dtypes: &[DType]) -> Result<Option<Notice>> {
    /// Ternary weights have only the noise of their scale's rounding, and Gaussian ones over a half.
    const MOST_NOISE: f64 = 0.01;
    for ((name, tensor), &dtype) in tensors.iter().zip(dtypes) {
        if ![TQ1_0, TQ2_0].contains(&dtype)
            || dtype == tensor.dtype()
            || tensor.element_count() == 0
        {
            continue;
        }
        let alike = Importance::alike(tensor.shape().last().copied().unwrap_or(1));
        if Sample::take(tensor, &alike, false)?.noise(Encoding::DType(dtype), false)? > MOST_NOISE {
            let message = format!(
                "{dtype} is for ternary models, and would turn most of `{name}` to zero; \
                 iq2_xxs is as small, and is for any model"
            );
            return Ok(Some(Notice::inexact(message).with_code("not-ternary")));
        }
    }
    Ok(None)
}

/// The type of one tensor, by its name.
fn parse_type(name: &str) -> Result<DType> {
    let known =
        || [DType::F32, DType::F16, DType::BF16].into_iter().chain(ENCODABLE.iter().copied());
    known().find(|dtype| dtype.name() == name).ok_or_else(|| {
        let names: Vec<_> = known().map(DType::name).collect();
        Error::invalid(format!("`{name}` is not a type that one tensor can have"))
            .with_help(format!("use one of {}", names.join(", ")))
    })
}

/// Whether whatever is to read the output can take this tensor quantised.
fn is_quantisable(tensors: &TensorMap, name: &str, tensor: &Tensor) -> bool {
    if is_for_llama_cpp(tensors) {
        tensorferry_quant::is_quantisable(tensors.metadata(), name, tensor)
    } else {
        tensor.dtype().is_real() && tensor.shape().len() > 1
    }
}
