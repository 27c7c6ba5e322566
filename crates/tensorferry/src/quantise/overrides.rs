//! `--tensor-type PATTERN=TYPE`: the user's own choices, which win over any other.

use std::collections::HashSet;

use tensorferry_quant::{ENCODABLE, fitting_type};
use tensorferry_remap::NameFilter;
use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{DType, Error, ErrorKind, Limits, Notice, Result, TensorMap};

const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16];

/// One `--tensor-type`.
#[derive(Clone, Debug)]
pub(super) struct Override {
    pattern: String,
    filter: NameFilter,
    dtype: DType,
}

impl Override {
    /// Fails if the pattern is not one, or the type cannot be written.
    pub(super) fn new(pattern: &str, dtype: &str) -> Result<Self> {
        let mut known = FLOATS.iter().chain(ENCODABLE);
        let names: Vec<_> = known.clone().map(|dtype| dtype.name()).collect();
        let Some(&dtype) = known.find(|known| known.name().eq_ignore_ascii_case(dtype)) else {
            return Err(Error::invalid(format!(
                "`{dtype}` is not a type that one tensor can have"
            ))
            .with_help(format!("use one of {}", names.join(", "))));
        };
        Ok(Self { pattern: pattern.to_owned(), filter: NameFilter::new().include(pattern)?, dtype })
    }

    /// The tensors that the pattern matches, of which there must be one.
    fn matches(&self, tensors: &TensorMap, limits: &Limits) -> Result<TensorMap> {
        match self.filter.apply(tensors, limits) {
            Ok((matched, _)) if !matched.is_empty() => return Ok(matched),
            Err(error) if error.kind() == ErrorKind::Limit => return Err(error),
            _ => {}
        }
        // llama-quantize's patterns match any part of a name.
        let names: Vec<_> = tensors.iter().map(|(name, _)| name).collect();
        let help = if names.iter().any(|name| name.contains(&self.pattern)) {
            format!("a pattern matches a whole name, so write `*{}*`", self.pattern)
        } else {
            format!("a pattern matches a whole name of the output: {}", folded_list(names))
        };
        let message = format!("the `--tensor-type` pattern `{}` matches no tensor", self.pattern);
        Err(Error::invalid(message).with_help(help))
    }
}

/// The type that the first matching override gives each tensor, if any does.
pub(super) fn apply(
    overrides: &[Override],
    tensors: &TensorMap,
    limits: &Limits,
    notices: &mut Vec<Notice>,
) -> Result<Vec<Option<DType>>> {
    let mut chosen = vec![None; tensors.len()];
    for choice in overrides {
        let Override { pattern, dtype, .. } = choice;
        let matched = choice.matches(tensors, limits)?;
        let matched: HashSet<_> = matched.iter().map(|(name, _)| name).collect();

        let (mut kept, mut uneven, mut used) = (Vec::new(), Vec::new(), false);
        for ((name, tensor), chosen) in tensors.iter().zip(&mut chosen) {
            if !matched.contains(name) {
                continue;
            }
            // Any tensor may be widened, but not any narrowed.
            let widens = *dtype == DType::F32 && tensor.dtype().is_float();
            if !widens && !super::is_quantisable(tensors, name, tensor) {
                kept.push(name);
            } else if chosen.is_none() {
                let fitting = fitting_type(*dtype, tensor.shape());
                if fitting != *dtype {
                    uneven.push(format!("{name} as {fitting}"));
                }
                *chosen = Some(fitting);
                used = true;
            }
        }

        if kept.len() == matched.len() {
            let names = folded_list(kept);
            return Err(Error::invalid(format!(
                "the `--tensor-type` pattern `{pattern}` matches only tensors that must keep their type: {names}"
            ))
            .with_help("llama.cpp needs norms, biases, routers and convolutions as they are"));
        }
        if !used {
            let message = format!(
                "`--tensor-type {pattern}={dtype}` does nothing, since the first pattern that \
                 matches a tensor wins"
            );
            notices.push(Notice::warning(message).with_code("tensor-type-unused"));
        }
        if !kept.is_empty() {
            let message = format!(
                "`{pattern}` also matches {} that cannot be {dtype}: {}",
                count(kept.len(), "tensor"),
                folded_list(kept),
            );
            notices.push(Notice::note(message).with_code("tensor-type-skipped"));
        }
        if !uneven.is_empty() {
            let message = format!(
                "`{pattern}` matches {} with rows that are not whole blocks of {dtype}: {}",
                count(uneven.len(), "tensor"),
                folded_list(uneven),
            );
            notices.push(Notice::warning(message).with_code("tensor-type-fallback"));
        }
    }
    Ok(chosen)
}
