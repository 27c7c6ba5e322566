//! Which tensors get which type under a quantised `--dtype`.

use tensorferry_quant::Mix;
use tensorferry_remap::Builtins;
use tensorferry_store::DTypeChoice;
use tensorferry_store::text::{count, folded_list};

use crate::{DType, Notice, Result, TensorStore};

/// Whether the store is a model for llama.cpp, whose rules then apply.
pub(crate) fn is_for_llama_cpp(store: &dyn TensorStore) -> bool {
    store.metadata().get("general.architecture").is_some()
}

pub(super) fn with_mixes(builtins: Builtins) -> Builtins {
    Mix::ALL.iter().fold(builtins, |builtins, &mix| {
        let choose = move |store: &dyn TensorStore| {
            if is_for_llama_cpp(store) { mix.choose(store) } else { matrices(store, mix.base()) }
        };
        builtins.with_mix(mix.name(), choose)
    })
}

/// Makes `f16` and `bf16` apply only to what llama-quantize would convert: llama.cpp needs the rest as it is.
pub(crate) fn with_halves_for_llama_cpp(builtins: Builtins) -> Builtins {
    [DType::F16, DType::BF16].into_iter().fold(builtins, |builtins, half| {
        builtins.with_mix(half.name(), move |store| halves(store, half))
    })
}

fn halves(store: &dyn TensorStore, half: DType) -> Result<DTypeChoice> {
    let quantisable = "q8_0".parse::<Mix>()?.choose(store)?.dtypes;
    let dtypes = quantisable.into_iter().zip(store.entries()?).map(|(chosen, (_, tensor))| {
        (chosen.is_some() || tensor.dtype().is_quantised()).then_some(half)
    });
    Ok(DTypeChoice::new(dtypes.collect()).with_notices([Notice::note(
        "llama.cpp needs norms and other small tensors as they are, so they keep their dtype; \
         `--recipe none` casts all",
    )]))
}

fn matrices(store: &dyn TensorStore, dtype: DType) -> Result<DTypeChoice> {
    let (mut chosen, mut uneven) = (Vec::new(), Vec::new());
    for (name, tensor) in store.entries()? {
        let convertible = tensor.dtype().is_float() || tensor.dtype().is_quantised();
        let row = tensor.shape().last().filter(|_| convertible && tensor.shape().len() > 1);
        chosen.push(row.filter(|row| row.is_multiple_of(dtype.block_len())).map(|_| dtype));
        uneven.extend(row.filter(|row| !row.is_multiple_of(dtype.block_len())).map(|_| name));
    }
    let notice = (!uneven.is_empty()).then(|| {
        let (number, block) = (count(uneven.len(), "tensor"), dtype.block_len());
        Notice::note(format!(
            "left {number} unquantised, whose rows are not a multiple of {block}: {}",
            folded_list(uneven)
        ))
    });
    Ok(DTypeChoice::new(chosen).with_notices(notice))
}
