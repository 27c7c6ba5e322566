//! Putting changed weights back into the scheme that a model came in.

use std::collections::{HashMap, HashSet};

use tensorferry_quant::scaled::{Format, Quantised, quantise};
use tensorferry_store::{DType, Error, Model, Result, Tensor, TensorMap, TensorStore};

use super::settings::{self, Settings};
use super::survival::{Requantised, survival};
use super::{Decoded, Named, Parts, Weight, decode, dequantize, may_have_codes, scheme_of};
use crate::arithmetic::gather_columns;

/// `base` after `change`, which is given it dequantised. Each weight that changes is stored as it
/// was: in the same scheme, under the same names and in the same dtypes. All other tensors keep their
/// bytes, and the config its settings.
pub fn keeping_scheme(base: &Model, change: impl FnOnce(Model) -> Result<Model>) -> Result<Model> {
    let settings = Settings::of(base)?.filter(|_| may_have_codes(base));
    let decoded = |tensors: &TensorMap| match &settings {
        Some(settings) => decode(tensors, settings).map(Decoded::by_weight),
        None => Ok(HashMap::new()),
    };
    let mut plain = if settings.is_some() { dequantize(base.clone())? } else { base.clone() };
    plain.notices.clone_from(&base.notices);
    let mut model = change(plain.clone())?;
    if settings.is_some() {
        settings::restore(base, &mut model)?;
    }

    // What is gone from the plain model goes with all its parts.
    let (changed, before) = (model.take_tensors(), decoded(&base.tensors)?);
    let mut gone = HashSet::new();
    for name in plain.names().filter(|name| changed.get(name).is_none()) {
        gone.extend(before.get(name).map_or(vec![name.to_owned()], |it| it.sources.clone()));
    }
    for (name, tensor) in base.tensors.iter().filter(|(name, _)| !gone.contains(*name)) {
        model.insert_from(name, tensor, base, name)?;
    }

    let mut rounded = Vec::new();
    for (name, values) in &changed.tensors {
        if plain.get(name).is_some_and(|old| old.identity() == values.identity()) {
            continue;
        }
        let dtype = base.dtype_of(name).or(changed.dtype_of(name)).unwrap_or(values.dtype());
        let stored = match (&settings, before.get(name)) {
            (Some(settings), Some(weight)) => encode(&base.tensors, weight, settings, values),
            _ => match values.cast(dtype) {
                Ok(cast) => Ok(vec![(name.to_owned(), cast)]),
                Err(error) => Err(cannot(error.message())),
            },
        };
        let is_coarse = before.contains_key(name) || (dtype.is_real() && !dtype.is_plain_float());
        if is_coarse && plain.get(name).is_some_and(|old| old.shape() == values.shape()) {
            rounded.push(name);
        }
        let mut origin = changed.trace(&[name]);
        origin.steps.push("store as the base does".to_owned());
        for (part, tensor) in stored.map_err(|error| error.in_tensor(name).in_file(base.path()))? {
            model.set(&part, tensor.clone(), tensor.dtype());
            model.set_origin(&part, origin.clone());
        }
    }

    let after = decoded(&model.tensors)?;
    let mut weights = Vec::new();
    for name in rounded {
        let new = after.get(name).map_or_else(|| model.tensor(name), |it| Ok(it.values.clone()))?;
        weights.push(Requantised { name, old: plain.tensor(name)?, new });
    }
    model.notices.extend(survival(&changed, weights)?);
    Ok(model)
}

/// The tensors that store `values` in the place of `weight`.
fn encode(
    tensors: &TensorMap,
    weight: &Weight,
    settings: &Settings,
    values: &Tensor,
) -> Result<Vec<Named>> {
    let (codes, shape) = (&weight.sources[0], weight.values.shape());
    if values.shape() != shape {
        return Err(cannot(&format!("its shape has changed from {shape:?}")));
    }
    let old = tensors.tensor(codes)?;
    let mut parts = Parts::new(tensors, codes, &old);
    let mut new = (scheme_of(settings)?.encode)(&mut parts, &settings.json, values)?;
    for (name, tensor) in &mut new {
        let old = tensors.tensor(name)?;
        let typed = match old.dtype() {
            dtype if dtype.is_plain_float() => tensor.cast(dtype)?,
            dtype => tensor.bitcast(dtype)?,
        };
        *tensor = typed.reshape(old.shape())?;
    }
    Ok(new)
}

/// The refusal to store a weight as it was.
pub(super) fn cannot(reason: &str) -> Error {
    Error::unsupported(format!("it cannot be stored as the base has it, since {reason}"))
        .with_help("pass another `options.dtype`, such as bf16")
}

/// Quantises a matrix in which `groups`, if there is such a list, has each column's group.
pub(super) fn quantise_in_groups(
    values: &Tensor,
    format: Format,
    groups: Option<&Tensor>,
    unit: Option<&Tensor>,
) -> Result<Quantised> {
    let Some(groups) = groups else { return quantise(values, format, None, unit) };
    let groups = groups.cast(DType::F64)?.to_vec::<f64>()?;
    let mut order = Vec::from_iter(0..groups.len());
    order.sort_by(|&a, &b| groups[a].total_cmp(&groups[b]));
    let [_, size] = format.block_in([1, groups.len()]);
    let mut places = vec![0; order.len()];
    for (place, &column) in order.iter().enumerate() {
        if groups[column] != (place / size) as f64 || values.shape().len() != 2 {
            return Err(cannot("its g_idx makes groups of several sizes"));
        }
        places[column] = place;
    }
    if order.is_sorted() {
        return quantise(values, format, None, unit);
    }
    let sorted = quantise(&gather_columns(values, order)?, format, None, unit)?;
    Ok(Quantised { codes: gather_columns(&sorted.codes, places)?, ..sorted })
}
