//! Which tensors get which type under a quantised `--dtype`.

use tensorferry_quant::{ENCODABLE, Mix, needs_imatrix};
use tensorferry_remap::Builtins;
use tensorferry_store::DTypeChoice;
use tensorferry_store::text::{count, folded_list};

use crate::{DType, Notice, Result, TensorStore};

/// Whether the store is a model for llama.cpp, whose rules then apply.
pub(crate) fn is_for_llama_cpp(store: &dyn TensorStore) -> bool {
    store.metadata().get("general.architecture").is_some()
}

pub(super) fn with_mixes(mut builtins: Builtins) -> Builtins {
    for &mix in Mix::ALL {
        builtins = builtins.with_mix(mix.name(), move |store| {
            mix.check_without_imatrix()?;
            choose(mix, store, false)
        });
    }
    builtins.with_dtypes(ENCODABLE.iter().copied().filter(|&dtype| !needs_imatrix(dtype)))
}

/// The type that `mix` gives each tensor.
pub(crate) fn choose(mix: Mix, store: &dyn TensorStore, has_imatrix: bool) -> Result<DTypeChoice> {
    if !is_for_llama_cpp(store) {
        matrices(store, mix.base())
    } else if has_imatrix {
        mix.choose_with_imatrix(store)
    } else {
        mix.choose(store)
    }
}

/// Makes `f16` and `bf16` apply only to what llama-quantize would convert: llama.cpp needs the rest
/// as it is.
pub(crate) fn with_halves_for_llama_cpp(mut builtins: Builtins) -> Builtins {
    for half in [DType::F16, DType::BF16] {
        builtins = builtins.with_mix(half.name(), move |store| halves(store, half));
    }
    builtins
}

fn halves(store: &dyn TensorStore, half: DType) -> Result<DTypeChoice> {
    let mut dtypes = "q8_0".parse::<Mix>()?.choose(store)?.dtypes;
    for (dtype, (_, tensor)) in dtypes.iter_mut().zip(store.entries()?) {
        if dtype.is_some() || tensor.dtype().is_quantised() {
            *dtype = Some(half);
        }
    }
    let note = Notice::note(
        "llama.cpp needs norms and other small tensors as they are, so they keep their dtype; \
         `--recipe none` casts all",
    );
    Ok(DTypeChoice::new(dtypes).with_notices([note.with_code("small-tensors-kept")]))
}

/// The rule for a model that is not llama.cpp's: every matrix whose rows are whole blocks.
fn matrices(store: &dyn TensorStore, dtype: DType) -> Result<DTypeChoice> {
    let mut choice = DTypeChoice::new(Vec::new());
    let mut uneven = Vec::new();
    for (name, tensor) in store.entries()? {
        let is_real = tensor.dtype().is_float() || tensor.dtype().is_quantised();
        let mut chosen = None;
        if is_real && let [.., _, row] = tensor.shape() {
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
