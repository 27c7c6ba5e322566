//! Which tensors get which type, for the dtype or mix that was asked for.

use tensorferry_quant::{DTypeChoice, ENCODABLE, Mix};
use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{DType, Error, Model, Notice, Result, TensorStore};
use tensorferry_target::Request;

use crate::is_for_llama_cpp;

pub(super) fn requested(request: &Request) -> Option<Mix> {
    request.dtype.as_ref()?.parse().ok()
}

/// The type that is wanted for each tensor, if one is.
pub(super) fn choose(
    model: &Model,
    request: &Request,
    notices: &mut Vec<Notice>,
) -> Result<Vec<Option<DType>>> {
    if let Some(other) = &request.types_from {
        return copied(model, other).map_err(|error| error.in_file(other.path()));
    }
    let Some(name) = &request.dtype else { return Ok(vec![None; model.tensors.len()]) };
    let choice = match requested(request) {
        Some(mix) if is_for_llama_cpp(model) => mix.choose(model, request.imatrix.is_some())?,
        Some(mix) => matrices(model, mix.base())?,
        None => {
            let float: DType = name.parse()?;
            // A recipe would have fixed the tensors that have to stay as they are.
            let is_copy = request.chooses_recipe && model.recipes.is_empty();
            if is_copy && is_for_llama_cpp(model) && float.block_bytes() == 2 {
                halves(model, float)?
            } else {
                DTypeChoice::new(vec![Some(float); model.tensors.len()])
            }
        }
    };
    notices.extend(choice.notices);
    Ok(choice.dtypes)
}

/// The type that each tensor has in `other`, which must be a GGUF of the same architecture and size.
fn copied(model: &Model, other: &Model) -> Result<Vec<Option<DType>>> {
    let mut dtypes = Vec::new();
    for (name, tensor) in &model.tensors {
        // A head that one of the two has tied is like the embedding.
        let tied = || other.get("token_embd.weight").filter(|_| name == "output.weight");
        let theirs = other.get(name).or_else(tied);
        if model.fixed_dtype(name).is_some() || !tensor.dtype().is_real() {
            dtypes.push(None);
            continue;
        }
        let Some(theirs) = theirs.filter(|it| it.shape().last() == tensor.shape().last()) else {
            let error = Error::invalid(format!("it has no `{name}` with rows like this model's"));
            return Err(error.with_help(
                "`options.types_from` takes a GGUF of this model, or of its base or another fine-tune; \
                 if that has left out a layer that predicts further tokens, `options.filter.exclude` it too",
            ));
        };
        let dtype = theirs.dtype();
        if !dtype.is_plain_float() && dtype != tensor.dtype() && !ENCODABLE.contains(&dtype) {
            let error = Error::unsupported(format!("its `{name}` is {dtype}, which is only read"));
            return Err(error.with_help("copy the types of another of the model's files; with no option for types, a model keeps its own codes"));
        }
        dtypes.push(Some(dtype));
    }
    Ok(dtypes)
}

/// Gives `f16` or `bf16` only to what llama-quantize would convert.
fn halves(store: &dyn TensorStore, half: DType) -> Result<DTypeChoice> {
    let mut dtypes = "q8_0".parse::<Mix>()?.choose(store, false)?.dtypes;
    for (dtype, (_, tensor)) in dtypes.iter_mut().zip(store.entries()?) {
        if dtype.is_some() || tensor.dtype().is_quantised() {
            *dtype = Some(half);
        }
    }
    let note = Notice::note(
        "llama.cpp needs norms and other small tensors as they are, so they keep their dtype; \
         `options.recipe = none` casts all",
    );
    Ok(DTypeChoice::new(dtypes).with_notices([note.with_code("small-tensors-kept")]))
}

/// The rule for a model that is not llama.cpp's: every matrix whose rows are whole blocks.
fn matrices(store: &dyn TensorStore, dtype: DType) -> Result<DTypeChoice> {
    let mut choice = DTypeChoice::new(Vec::new());
    let mut uneven = Vec::new();
    for (name, tensor) in store.entries()? {
        let mut chosen = None;
        if tensor.dtype().is_real()
            && let [.., _, row] = tensor.shape()
        {
            if row.is_multiple_of(dtype.block_len()) {
                chosen = Some(dtype);
            } else {
                uneven.push(name);
            }
        }
        choice.dtypes.push(chosen);
    }
    if !uneven.is_empty() {
        let message = format!(
            "left {} unquantised, whose rows are not a multiple of {}: {}",
            count(uneven.len(), "tensor"),
            dtype.block_len(),
            folded_list(uneven),
        );
        choice.notices.push(Notice::note(message).with_code("uneven-rows"));
    }
    Ok(choice)
}
