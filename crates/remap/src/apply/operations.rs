//! What a rule does to the tensors that it has matched.
//!
//! The sources of an instance are joined into one tensor, that goes through the rule's transforms, and
//! the result is parted into the targets. All of it makes lazy views.

use std::collections::HashSet;

use tensorferry_store::{DType, Error, Limit, Notice, Result, Tensor};

use super::OutputTensor;
use super::captures::Numbers;
use super::matcher::Instance;
use super::naming::Naming;
use super::scope::Scope;
use super::transforms::{self, Change, apply_all, extent, filled, in_one_dtype};
use crate::expr::Val;
use crate::pattern::{Bindings, Pattern, size_of_bindings};
use crate::recipe::rule::{Assembly, Side, Slot};
use tensorferry_store::Origin;

/// A rule with its expressions evaluated. What fails from here on is the fault of a tensor's shape.
pub(super) struct Pipeline<'a> {
    naming: &'a Naming,
    scope: &'a Scope<'a>,
    sources: Evaluated,
    targets: Evaluated,
    constant: Option<Tensor>,
    changes: Vec<Change>,
    cast: Option<DType>,
}

/// The values of a [`Side`]'s expressions.
struct Evaluated {
    /// `None` for an extent that may be anything.
    shape: Option<Vec<Option<usize>>>,
    sizes: Option<Vec<usize>>,
    /// For each slot, or empty.
    changes: Vec<Vec<Change>>,
}

/// One target of an instance.
struct Part<'a> {
    slot: &'a Slot<Pattern>,
    bindings: Bindings,
    tensor: Tensor,
    words: Vec<String>,
}

impl<'a> Pipeline<'a> {
    pub(super) fn new(naming: &'a Naming, scope: &'a Scope<'a>) -> Result<Self> {
        let rule = &naming.rule;
        let sources = Evaluated::new(&rule.from, scope)?;
        let targets = Evaluated::new(&rule.to, scope)?;
        if let Some(sizes) = sources.sizes.as_ref().or(targets.sizes.as_ref())
            && ![naming.from.len(), naming.to.len()].contains(&sizes.len())
        {
            let message = "`sizes` should have one number for each part";
            return Err(rule.place.error(message, "add or remove some"));
        }
        let constant = scope.eval_optional(rule.values.as_ref(), |list| {
            let items = match list {
                Val::Long(items) => items.iter().map(|item| Val::from(&item)).collect(),
                _ => list.as_list()?.to_vec(),
            };
            let values = items.iter().map(|x| Ok(x.as_f64()? as f32));
            Tensor::from_vec(values.collect::<Result<Vec<f32>>>()?, &[list.len()?])
        })?;
        let cast = match &rule.cast {
            Some(name) => Some(super::dtypes::resolve(name, scope)?),
            None => None,
        };
        let changes = transforms::evaluate(&rule.transforms, scope)?;
        Ok(Self { naming, scope, sources, targets, constant, changes, cast })
    }

    /// A warning if it undoes a concatenation without knowing where the parts met.
    pub(super) fn guess_of_sizes(&self) -> Option<Notice> {
        let rule = &self.naming.rule;
        let is_checked = self.targets.sizes.is_some()
            || self.targets.shape.is_some()
            || self.naming.to.iter().any(|slot| matches!(slot, Slot::Fill(_)))
            || self.scope.section.template.is_some();
        if !rule.is_inverse
            || !matches!(rule.to.assembly, Some(Assembly::Along { .. }))
            || is_checked
        {
            return None;
        }
        let place = rule.place.location();
        let message = format!(
            "the `concat` at {place} has no `sizes`, so equal parts are only a guess; give it `sizes` or a `shape`"
        );
        Some(Notice::inexact(message).with_code("equal-parts"))
    }

    pub(super) fn run(
        &self,
        bindings: &Bindings,
        instance: &Instance,
        notices: &mut Vec<Notice>,
    ) -> Result<Vec<OutputTensor>> {
        let mut origin = Origin::default();
        let mut source_bytes = 0u64;
        for (name, tensor) in instance.sources.values() {
            self.sources.check_shape(tensor).map_err(|error| error.in_tensor(name))?;
            origin.sources.push(super::qualified(&self.naming.rule.input, name));
            source_bytes = source_bytes.saturating_add(tensor.byte_len());
        }
        let (mut tensor, mut natural) = self.join(instance, &mut origin.steps)?;
        for change in &self.changes {
            tensor = change.apply(&tensor)?;
            origin.steps.push(change.words.clone());
            if change.sets_dtype {
                natural = tensor.dtype();
            }
        }
        self.scope.inputs.limits.check_growth(Limit::Expansion, source_bytes, tensor.byte_len())?;

        let mut outputs = Vec::new();
        for Part { slot, bindings, tensor, words } in self.part(&tensor, bindings)? {
            self.scope
                .count_memory(origin.sources.iter().chain(&origin.steps).map(String::len).sum())?;
            let pattern = match slot {
                Slot::Name(pattern) => pattern,
                &Slot::Fill(value) => {
                    if !is_all(&tensor, value)? {
                        notices.push(lost_values(&origin, &words, value));
                    }
                    continue;
                }
            };
            self.targets.check_shape(&tensor)?;
            let mut origin = origin.clone();
            origin.steps.extend(words);
            let name = self.naming.fill(pattern, &bindings, self.scope)?;
            outputs.push(OutputTensor { name, tensor, origin, natural, fixed: self.cast });
        }
        Ok(outputs)
    }

    /// The one tensor that the transforms start from, and the dtype that its sources had.
    fn join(&self, instance: &Instance, words: &mut Vec<String>) -> Result<(Tensor, DType)> {
        let given: Vec<Tensor> =
            instance.sources.values().map(|(_, tensor)| tensor.clone()).collect();
        let sources = in_one_dtype(given.clone())?;
        let Some(mut natural) = sources.first().map(Tensor::dtype) else {
            words.push("constant".to_owned());
            let constant =
                self.constant.clone().ok_or_else(|| Error::invalid("the rule has no source"));
            return Ok((constant?, DType::F32));
        };
        let (inputs, input) = (self.scope.inputs, &self.naming.rule.input);
        let dtypes = instance.sources.values().map(|(name, it)| inputs.dtype_of(input, name, it));
        if let [dtype] = Vec::from_iter(HashSet::<DType>::from_iter(dtypes))[..] {
            natural = dtype;
        } else {
            words.push(format!("widen to {natural}"));
        }
        let joined = match &self.naming.rule.from.assembly {
            None => sources[0].clone(),
            Some(Assembly::Stacked(_)) => {
                words.push("stack".to_owned());
                let lifted = sources.iter().map(|x| x.reshape(&[&[1], x.shape()].concat()));
                Tensor::concat(&lifted.collect::<Result<Vec<_>>>()?, 0)?
            }
            Some(Assembly::Along { axis, .. }) => self.concat(sources, *axis, words)?,
        };
        Ok((joined, natural))
    }

    fn concat(
        &self,
        mut sources: Vec<Tensor>,
        axis: usize,
        words: &mut Vec<String>,
    ) -> Result<Tensor> {
        let named = self.naming.from.iter().enumerate().filter(|(_, slot)| slot.name().is_some());
        for (source, (slot, _)) in sources.iter_mut().zip(named) {
            let changes = self.sources.changes_of(slot);
            *source = apply_all(changes, source)?;
            words.extend(
                changes.iter().map(|change| format!("part {}: {}", slot + 1, change.words)),
            );
        }
        words.push(format!("concat along axis {axis}"));

        let sources = in_one_dtype(sources)?;
        let usual = extent(&sources[0], axis)?;
        let (mut parts, mut remaining) = (Vec::new(), sources.iter());
        for (index, slot) in self.naming.from.iter().enumerate() {
            let size = self.sources.sizes.as_ref().and_then(|sizes| sizes.get(index).copied());
            let part = match slot {
                Slot::Fill(value) => filled(&sources[0], axis, size.unwrap_or(usual), *value)?,
                Slot::Name(_) => remaining.next().unwrap_or(&sources[0]).clone(),
            };
            if let Some(size) = size.filter(|size| part.shape().get(axis) != Some(size)) {
                let message = format!("part {} is {:?}, not {size} long", index + 1, part.shape());
                return Err(Error::invalid(message));
            }
            parts.push(part);
        }
        Tensor::concat(&parts, axis)
    }

    fn part(&self, tensor: &Tensor, bindings: &Bindings) -> Result<Vec<Part<'a>>> {
        match &self.naming.rule.to.assembly {
            Some(Assembly::Stacked(capture)) => self.unstack(tensor, capture, bindings),
            Some(Assembly::Along { axis, .. }) => self.split(tensor, *axis, bindings),
            None => Ok(vec![Part {
                slot: &self.naming.to[0],
                bindings: bindings.clone(),
                tensor: tensor.clone(),
                words: Vec::new(),
            }]),
        }
    }

    fn unstack(
        &self,
        tensor: &Tensor,
        capture: &str,
        bindings: &Bindings,
    ) -> Result<Vec<Part<'a>>> {
        let count = extent(tensor, 0)?;
        if count == 0 {
            return Err(Error::invalid(format!("{:?} has nothing to unstack", tensor.shape())));
        }
        self.scope.inputs.limits.check(Limit::Tensors, count as u64)?;
        self.scope
            .count_memory(count.saturating_mul(size_of_bindings(bindings) + capture.len()))?;
        let numbers = match self.naming.numbers(capture, bindings, self.scope)? {
            Numbers::Listed(listed) if listed.len() == count => listed.to_vec(),
            _ => (0..count).collect(),
        };
        let mut parts = Vec::new();
        for (index, number) in numbers.into_iter().enumerate() {
            parts.push(Part {
                slot: &self.naming.to[0],
                bindings: bindings.with(capture.to_owned(), number.to_string()),
                tensor: tensor.slice(0, index..index + 1)?.reshape(&tensor.shape()[1..])?,
                words: vec!["unstack".to_owned()],
            });
        }
        Ok(parts)
    }

    fn split(&self, tensor: &Tensor, axis: usize, bindings: &Bindings) -> Result<Vec<Part<'a>>> {
        let (slots, whole) = (&self.naming.to, extent(tensor, axis)?);
        let count = slots.len();
        let sizes = match &self.targets.sizes {
            Some(sizes) if sizes.len() == count => sizes.clone(),
            None if whole.is_multiple_of(count) => vec![whole / count; count],
            sizes => {
                let parts = match sizes {
                    Some(sizes) => format!("{sizes:?}"),
                    None => format!("{count} equal parts"),
                };
                let message =
                    format!("axis {axis} of {:?} does not split into {parts}", tensor.shape());
                return Err(Error::invalid(message));
            }
        };
        let mut parts = Vec::new();
        for (index, piece) in transforms::split(tensor, axis, &sizes)?.iter().enumerate() {
            let changes = self.targets.changes_of(index);
            let mut words = vec![format!("part {} of {count} along axis {axis}", index + 1)];
            words.extend(changes.iter().map(|change| change.words.clone()));
            let tensor = apply_all(changes, piece)?;
            parts.push(Part { slot: &slots[index], bindings: bindings.clone(), tensor, words });
        }
        Ok(parts)
    }
}

impl Evaluated {
    fn new(side: &Side, scope: &Scope<'_>) -> Result<Self> {
        let extent = |value: &Val| match value {
            Val::Null => Ok(None),
            _ => value.as_int().map(Some),
        };
        let extents = |list: &Val| list.as_list()?.iter().map(extent).collect();
        let shape = scope.eval_optional(side.shape.as_ref(), extents)?;
        let Some(Assembly::Along { sizes, parts, .. }) = &side.assembly else {
            return Ok(Self { shape, sizes: None, changes: Vec::new() });
        };
        Ok(Self {
            shape,
            sizes: scope.eval_optional(sizes.as_ref(), transforms::numbers)?,
            changes: parts
                .iter()
                .map(|part| transforms::evaluate(part, scope))
                .collect::<Result<_>>()?,
        })
    }

    fn changes_of(&self, slot: usize) -> &[Change] {
        self.changes.get(slot).map_or(&[], Vec::as_slice)
    }

    fn check_shape(&self, tensor: &Tensor) -> Result<()> {
        let (Some(wanted), shape) = (&self.shape, tensor.shape()) else { return Ok(()) };
        let fits = |(wanted, found): (&Option<usize>, &usize)| wanted.is_none_or(|n| n == *found);
        if wanted.len() == shape.len() && wanted.iter().zip(shape).all(fits) {
            return Ok(());
        }
        let show = |extent: &Option<usize>| extent.map_or("_".to_owned(), |n| n.to_string());
        let wanted: Vec<String> = wanted.iter().map(show).collect();
        Err(Error::invalid(format!("it is {shape:?}, but should be [{}]", wanted.join(", "))))
    }
}

/// Whether every element is `value`, as nearly as the dtype can hold that.
fn is_all(tensor: &Tensor, value: f64) -> Result<bool> {
    let rounded = Tensor::full(value, &[])?.cast(tensor.dtype()).and_then(|x| x.to_vec::<f64>());
    let expected = rounded.map_or(value, |rounded| rounded[0]);
    let wide = tensor.cast(DType::F64)?;
    for region in wide.regions(1 << 16) {
        if wide.read_region::<f64>(&region)?.iter().any(|&x| x != expected) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn lost_values(origin: &Origin, part: &[String], value: f64) -> Notice {
    let (sources, part) = (origin.sources.join(", "), part.join(", "));
    Notice::incomplete(format!(
        "`{sources}` loses values: the output has no place for its {part}, which should be all \
         {value} and is not"
    ))
    .with_code("values-lost")
}
