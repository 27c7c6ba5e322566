//! The dtype policy: a rule's `cast`, then the first `[[cast]]` that fits, then the dtype that was asked for.

use indexmap::IndexMap;
use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{DType, Error, Model, Notice, Result};

use super::OutputTensor;
use super::scope::Scope;
use crate::recipe::rule::{DTypeName, FLOATS};
use crate::{Builtins, Inputs, suggest};

/// The name of the dtype or quantisation that the recipe has, for when none is asked for.
pub(super) fn default(scope: &Scope<'_>) -> Result<Option<String>> {
    match (&scope.inputs.dtype, &scope.section.dtype) {
        (None, Some(expr)) => scope.eval_nullable(expr, |name| name.as_text().map(str::to_owned)),
        _ => Ok(None),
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

/// An output with the dtypes that it is to be written in.
pub(super) fn round(output: Model, inputs: &Inputs<'_>, builtins: &Builtins) -> Result<Model> {
    let name = inputs.dtype.clone().or(output.hints.dtype.clone());
    let wanted = name.as_deref().and_then(float);
    if let (Some(name), None) = (&name, wanted) {
        let Some(quantise) = &builtins.quantiser else {
            return Err(Error::invalid(format!(
                "`{name}` is not a dtype that a recipe gives by itself"
            ))
            .with_help("the quantised ones come with `tensorferry::builtins()`"));
        };
        return quantise(output, name);
    }
    let dtypes = output.dtypes(std::iter::repeat(wanted));
    output.encoded(&dtypes, |_, tensor, dtype| {
        if inputs.allow_overflow {
            tensor.cast_allowing_overflow(dtype)
        } else {
            tensor.cast(dtype)
        }
    })
}

fn float(name: &str) -> Option<DType> {
    FLOATS.into_iter().find(|dtype| dtype.name() == name)
}

/// Tells of the precision that will be lost though the user did not ask for that.
pub(super) fn tell_of_rounding(
    made: &[OutputTensor],
    default: Option<&str>,
    inputs: &Inputs<'_>,
    notices: &mut Vec<Notice>,
) {
    let (mut integers, mut rounded) = (Vec::new(), IndexMap::<DType, Vec<&str>>::new());
    for OutputTensor { name, natural, fixed, .. } in made {
        let by_default = default.and_then(float).filter(|_| natural.is_real());
        let Some(dtype) = fixed.or(by_default).filter(|dtype| dtype != natural) else { continue };
        if natural.is_integer() {
            integers.push(name);
        }
        if inputs.dtype.as_deref() != Some(dtype.name()) && loses_precision(*natural, dtype) {
            rounded.entry(dtype).or_default().push(name);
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
}

fn loses_precision(from: DType, to: DType) -> bool {
    FLOATS.contains(&from) && (to.is_quantised() || to.block_bytes() <= from.block_bytes())
}

/// Fixes the dtype of each tensor that a `[[cast]]` fits.
pub(super) fn fix_by_policy(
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
                [] => made.natural.is_real(),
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
