//! The dtype policy: a rule's `cast`, then the first `[[cast]]` that fits, then the dtype that was asked for.

use indexmap::IndexMap;
use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{DType, Error, Metadata, Notice, Result, TensorMap};

use super::OutputTensor;
use super::scope::Scope;
use crate::recipe::rule::{DTypeName, FLOATS};
use crate::{Origin, suggest};

/// The name of the dtype or mix for the tensors that the policy does not fix.
pub(super) fn requested(scope: &Scope<'_>) -> Result<Option<String>> {
    match (&scope.inputs.dtype, &scope.section.dtype) {
        (None, Some(expr)) => scope.eval_nullable(expr, |name| name.as_text().map(str::to_owned)),
        (given, _) => Ok(given.clone()),
    }
}

/// The dtype of that name, among the plain ones and those of the built-ins.
pub(super) fn resolve(wanted: &DTypeName, scope: &Scope<'_>) -> Result<DType> {
    let DTypeName { name, place } = wanted;
    let quantised = &scope.builtins.dtypes;
    if let Some(dtype) = name.parse().ok().or(quantised.iter().copied().find(|d| d.name() == name))
    {
        return Ok(dtype);
    }
    let known = FLOATS.iter().chain(quantised).map(|dtype| dtype.name());
    Err(place.error(format!("`{name}` is not a dtype"), suggest(name, known)))
}

pub(super) fn apply(
    mut made: Vec<OutputTensor>,
    metadata: Metadata,
    requested: Option<&str>,
    scope: &Scope<'_>,
    notices: &mut Vec<Notice>,
) -> Result<(TensorMap, Vec<Origin>)> {
    fix_by_policy(&mut made, scope, notices)?;
    let mut tensors = TensorMap::new();
    *tensors.metadata_mut() = metadata;
    for made in &mut made {
        tensors.insert(std::mem::take(&mut made.name), made.tensor.clone())?;
    }
    let defaults = match requested {
        None => vec![None; made.len()],
        Some(name) => choose(name, &tensors, scope, notices)?,
    };

    let (mut integers, mut rounded) = (Vec::new(), IndexMap::<DType, Vec<String>>::new());
    for (((name, tensor), made), default) in tensors.iter_mut().zip(&mut made).zip(defaults) {
        let convertible = made.natural.is_float() || made.natural.is_quantised();
        // Arithmetic widens a tensor, and it goes back if nothing else is asked of it.
        let natural = Some(made.natural).filter(|dtype| FLOATS.contains(dtype));
        let dtype =
            made.fixed.or(default.filter(|_| convertible)).or(natural).unwrap_or(tensor.dtype());
        let cast = if scope.inputs.allow_overflow {
            tensor.cast_allowing_overflow(dtype)
        } else {
            tensor.cast(dtype)
        };
        *tensor = cast.map_err(|error| error.in_tensor(name))?;
        made.origin.has_fixed_dtype = made.fixed.is_some();
        if dtype != made.natural {
            made.origin.steps.push(format!("{} to {dtype}", made.natural));
            if made.natural.is_integer() {
                integers.push(name.to_owned());
            }
            let was_asked_for = scope
                .inputs
                .dtype
                .as_deref()
                .is_some_and(|asked| made.fixed.is_none() || asked == dtype.name());
            if !was_asked_for && loses_precision(made.natural, dtype) {
                rounded.entry(dtype).or_default().push(name.to_owned());
            }
        }
    }
    for (dtype, names) in rounded {
        let (number, names) = (count(names.len(), "tensor"), folded_list(names));
        let message = format!("the recipe rounds {number} to {dtype}: {names}");
        notices.push(Notice::note(message).with_code("rounded"));
    }
    if !integers.is_empty() {
        let (number, names) = (count(integers.len(), "integer tensor"), folded_list(integers));
        let message =
            format!("cast {number} to a floating type, which rounds large values: {names}");
        notices.push(Notice::warning(message).with_code("integers-cast"));
    }
    Ok((tensors, made.into_iter().map(|made| made.origin).collect()))
}

fn loses_precision(from: DType, to: DType) -> bool {
    FLOATS.contains(&from) && (to.is_quantised() || to.block_bytes() <= from.block_bytes())
}

fn fix_by_policy(
    made: &mut [OutputTensor],
    scope: &Scope<'_>,
    notices: &mut Vec<Notice>,
) -> Result<()> {
    for cast in &scope.section.casts {
        if !scope.holds(&cast.when)? {
            continue;
        }
        let to = resolve(&cast.to, scope)?;
        for from in cast.from.iter().filter(|_| !scope.builtins.dtypes.is_empty()) {
            if resolve(from, scope).is_err() {
                let (place, name) = (from.place.location(), &from.name);
                let message = format!("{place}: `{name}` is not a dtype, so no tensor has it");
                notices.push(Notice::warning(message).with_code("unknown-dtype"));
            }
        }
        let names =
            cast.names.iter().map(|text| scope.pattern(text)).collect::<Result<Vec<_>>>()?;
        for made in made.iter_mut().filter(|made| made.fixed.is_none()) {
            let dtype_fits = match &cast.from[..] {
                [] => made.natural.is_float() || made.natural.is_quantised(),
                listed => listed.iter().any(|from| from.name == made.natural.name()),
            };
            let row = made.tensor.shape().last().copied().unwrap_or(1);
            if dtype_fits
                && row.is_multiple_of(to.block_len())
                && (cast.ranks.is_empty() || cast.ranks.contains(&made.tensor.shape().len()))
                && (names.is_empty() || super::matches_any(&names, &made.name, scope)?)
            {
                made.fixed = Some(to);
            }
        }
    }
    Ok(())
}

fn choose(
    name: &str,
    tensors: &TensorMap,
    scope: &Scope<'_>,
    notices: &mut Vec<Notice>,
) -> Result<Vec<Option<DType>>> {
    let mixes = &scope.builtins.mixes;
    if let Some(dtype) =
        FLOATS.into_iter().find(|dtype| dtype.name() == name && !mixes.contains_key(name))
    {
        return Ok(vec![Some(dtype); tensors.len()]);
    }
    let mix = mixes.get(name).ok_or_else(|| {
        let known = FLOATS.iter().map(|dtype| dtype.name()).chain(mixes.keys().map(String::as_str));
        let hint = if mixes.is_empty() {
            "; the quantised ones come with `tensorferry::builtins()`"
        } else {
            ""
        };
        Error::invalid(format!("`{name}` is not a dtype that can be written"))
            .with_help(suggest(name, known) + hint)
    })?;
    let choice = mix(tensors)?;
    if choice.dtypes.len() != tensors.len() {
        let (chosen, wanted) =
            (count(choice.dtypes.len(), "dtype"), count(tensors.len(), "tensor"));
        return Err(Error::invalid(format!("the mix `{name}` chose {chosen} for {wanted}")));
    }
    notices.extend(choice.notices);
    Ok(choice.dtypes)
}
