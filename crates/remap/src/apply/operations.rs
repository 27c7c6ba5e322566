//! What a rule does to the tensors that it has matched.

use tensorferry_store::{DType, Error, Limit, Notice, Result, Tensor};

use super::Made;
use super::matcher::{Active, Instance};
use super::scope::Scope;
use crate::Origin;
use crate::expr::Val;
use crate::inputs::MAIN;
use crate::pattern::{Bindings, Pattern, size_of_bindings};
use crate::recipe::Expr;
use crate::recipe::rule::{Seam, Slot, Step};

type Operation = Box<dyn Fn(&Tensor) -> Result<Tensor>>;

/// A rule with its expressions evaluated. What fails from here on is the fault of a tensor's shape.
pub(super) struct Pipeline<'a> {
    active: &'a Active,
    scope: &'a Scope<'a>,
    /// `None` for an extent that may be anything.
    shapes: [Option<Vec<Option<usize>>>; 2],
    sizes: Option<Vec<usize>>,
    constant: Option<Tensor>,
    steps: Vec<(String, Operation)>,
    /// Whether quantised sources may be decoded, because a dtype was asked for.
    decodes: bool,
}

impl<'a> Pipeline<'a> {
    pub(super) fn new(active: &'a Active, scope: &'a Scope<'a>) -> Result<Self> {
        let rule = &active.rule;
        let shape = |expr: &Option<Expr>| {
            let extent = |value: &Val| {
                if let Val::Null(None) = value { Ok(None) } else { value.as_int().map(Some) }
            };
            expr.as_ref()
                .map(|expr| {
                    scope.eval_as(expr, |list| list.as_list()?.iter().map(extent).collect())
                })
                .transpose()
        };
        let sizes = [&rule.join, &rule.part].into_iter().find_map(|seam| match seam {
            Some(Seam::Axis { sizes, .. }) => sizes.as_ref(),
            _ => None,
        });
        let sizes = sizes.map(|expr| {
            scope.eval_as(expr, |list| list.as_list()?.iter().map(Val::as_int).collect())
        });
        let sizes: Option<Vec<usize>> = sizes.transpose()?;
        if let Some(sizes) = &sizes
            && ![active.from.len(), active.to.len()].contains(&sizes.len())
        {
            return Err(rule
                .place
                .error("`sizes` should have one number for each part", "add or remove some"));
        }
        let constant = rule.values.as_ref().map(|expr| {
            scope.eval_as(expr, |list| {
                let values = list
                    .as_list()?
                    .iter()
                    .map(|x| Ok(x.as_f64()? as f32))
                    .collect::<Result<Vec<f32>>>()?;
                Tensor::from_vec(values, &[list.len()?])
            })
        });
        Ok(Self {
            active,
            scope,
            shapes: [shape(&rule.shapes[0])?, shape(&rule.shapes[1])?],
            sizes,
            constant: constant.transpose()?,
            steps: rule
                .steps
                .iter()
                .filter_map(|step| operation(step, scope).transpose())
                .collect::<Result<_>>()?,
            decodes: scope.inputs.dtype.is_some(),
        })
    }

    pub(super) fn run(
        &self,
        bindings: &Bindings,
        instance: &Instance,
        notices: &mut Vec<Notice>,
    ) -> Result<Vec<Made>> {
        let rule = &self.active.rule;
        let mut origin = Origin::default();
        for (name, tensor) in instance.sources.values() {
            check_shape(tensor, &self.shapes[0]).map_err(|error| error.in_tensor(name))?;
            origin.sources.push(if rule.input == MAIN {
                name.clone()
            } else {
                format!("{}:{name}", rule.input)
            });
        }
        let mut tensor = self.join(instance, &mut origin.steps)?;
        let natural = tensor.dtype();
        for (words, operation) in &self.steps {
            tensor = match operation(&tensor) {
                Err(_) if self.decodes && tensor.dtype().is_quantised() => {
                    operation(&tensor.cast(DType::F32)?)
                }
                result => result,
            }?;
            origin.steps.push(words.clone());
        }

        let sources = instance.sources.values().map(|(_, source)| source.byte_len());
        let limits = &self.scope.inputs.limits;
        limits.check_growth(
            Limit::Expansion,
            sources.fold(0, u64::saturating_add),
            tensor.byte_len(),
        )?;

        let is_checked = self.sizes.is_some()
            || self.shapes[1].is_some()
            || self.scope.section.template.is_some();
        if rule.is_inverse && matches!(rule.part, Some(Seam::Axis { .. })) && !is_checked {
            notices.push(Notice::warning(format!(
                "the `concat` at {} has no `sizes`, so it is undone in equal parts",
                rule.place.location()
            )));
        }

        let mut made = Vec::new();
        for Part { slot, bindings, tensor, words } in self.part(&tensor, bindings)? {
            self.scope.hold(origin.sources.iter().chain(&origin.steps).map(String::len).sum())?;
            match slot {
                Slot::Fill(value) if is_all(&tensor, *value)? => {}
                Slot::Fill(value) => notices.push(Notice::warning(format!(
                    "`{}` loses values: the output has no place for its {words}, which should be all {value} and is not",
                    origin.sources.join(", ")
                ))),
                Slot::Name(pattern) => {
                    check_shape(&tensor, &self.shapes[1])?;
                    let mut origin = origin.clone();
                    origin.steps.extend((!words.is_empty()).then_some(words));
                    let name = self.scope.fill(pattern, &bindings)?;
                    made.push(Made { name, tensor, origin, natural, fixed: rule.cast });
                }
            }
        }
        Ok(made)
    }

    fn join(&self, instance: &Instance, steps: &mut Vec<String>) -> Result<Tensor> {
        let mut sources: Vec<Tensor> =
            instance.sources.values().map(|(_, tensor)| tensor.clone()).collect();
        if sources.windows(2).any(|pair| pair[0].dtype() != pair[1].dtype())
            && !sources.iter().any(|s| s.dtype().is_integer())
        {
            let wide = if sources.iter().any(|source| source.dtype() == DType::F64) {
                DType::F64
            } else {
                DType::F32
            };
            sources = sources.iter().map(|source| source.cast(wide)).collect::<Result<_>>()?;
            steps.push(format!("widen to {wide}"));
        }
        let Some(first) = sources.first().cloned() else {
            steps.push("constant".to_owned());
            return self.constant.clone().ok_or_else(|| Error::invalid("the rule has no source"));
        };
        match &self.active.rule.join {
            None => Ok(first),
            Some(Seam::Capture(_)) => {
                steps.push("stack".to_owned());
                let lifted =
                    sources.iter().map(|source| source.reshape(&[&[1], source.shape()].concat()));
                Tensor::concat(&lifted.collect::<Result<Vec<_>>>()?, 0)
            }
            Some(Seam::Axis { axis, .. }) => {
                steps.push(format!("concat along axis {axis}"));
                let (mut parts, mut sources) = (Vec::new(), sources.into_iter());
                let usual = extent(&first, *axis)?;
                for (index, slot) in self.active.from.iter().enumerate() {
                    let size = self.sizes.as_ref().and_then(|sizes| sizes.get(index).copied());
                    let part = match slot {
                        Slot::Fill(value) => filled(&first, *axis, size.unwrap_or(usual), *value)?,
                        Slot::Name(_) => sources.next().unwrap_or_else(|| first.clone()),
                    };
                    if let Some(size) = size.filter(|size| part.shape().get(*axis) != Some(size)) {
                        return Err(Error::invalid(format!(
                            "part {} is {:?}, not {size} long",
                            index + 1,
                            part.shape()
                        )));
                    }
                    parts.push(part);
                }
                Tensor::concat(&parts, *axis)
            }
        }
    }

    fn part(&self, tensor: &Tensor, bindings: &Bindings) -> Result<Vec<Part<'a>>> {
        let slots = &self.active.to;
        let part = |slot, tensor, words| Part { slot, bindings: bindings.clone(), tensor, words };
        match &self.active.rule.part {
            None => Ok(vec![part(&slots[0], tensor.clone(), String::new())]),
            Some(Seam::Capture(capture)) => {
                let count = extent(tensor, 0)?;
                if count == 0 {
                    return Err(Error::invalid(format!(
                        "{:?} has nothing to unstack",
                        tensor.shape()
                    )));
                }
                self.scope.inputs.limits.check(Limit::Tensors, count as u64)?;
                self.scope
                    .hold(count.saturating_mul(size_of_bindings(bindings) + capture.len()))?;
                let item = |index: usize| {
                    let tensor =
                        tensor.slice(0, index..index + 1)?.reshape(&tensor.shape()[1..])?;
                    let mut part = part(&slots[0], tensor, "unstack".to_owned());
                    part.bindings.insert(capture.clone(), index.to_string());
                    Ok(part)
                };
                (0..count).map(item).collect()
            }
            Some(Seam::Axis { axis, .. }) => {
                let whole = extent(tensor, *axis)?;
                let sizes =
                    self.sizes.clone().unwrap_or_else(|| vec![whole / slots.len(); slots.len()]);
                if sizes.len() != slots.len()
                    || sizes.iter().try_fold(0usize, |sum, &size| sum.checked_add(size))
                        != Some(whole)
                {
                    let parts = self
                        .sizes
                        .as_ref()
                        .map_or(format!("{} equal parts", slots.len()), |sizes| {
                            format!("{sizes:?}")
                        });
                    return Err(Error::invalid(format!(
                        "axis {axis} of {:?} does not split into {parts}",
                        tensor.shape()
                    )));
                }
                let mut end = 0;
                let piece = |(index, (slot, size)): (usize, (&'a Slot<Pattern>, usize))| {
                    end += size;
                    let words = format!("part {} of {} along axis {axis}", index + 1, slots.len());
                    Ok(part(slot, tensor.slice(*axis, end - size..end)?, words))
                };
                slots.iter().zip(sizes).enumerate().map(piece).collect()
            }
        }
    }
}

struct Part<'a> {
    slot: &'a Slot<Pattern>,
    bindings: Bindings,
    tensor: Tensor,
    words: String,
}

/// The step in words and as a function; `None` if it changes nothing.
fn operation(step: &Step, scope: &Scope<'_>) -> Result<Option<(String, Operation)>> {
    let index = |expr: &Option<Expr>| {
        expr.as_ref().map(|expr| scope.eval_as(expr, Val::as_int::<usize>)).transpose()
    };
    let number = |expr: &Option<Expr>| {
        expr.as_ref().map(|expr| scope.eval_as(expr, Val::as_f64)).transpose()
    };
    Ok(Some(match step {
        &Step::Slice { axis, ref start, ref end } => {
            let (start, end) = (index(start)?.unwrap_or(0), index(end)?);
            let words = format!(
                "slice {start}..{} of axis {axis}",
                end.map_or(String::new(), |end| end.to_string())
            );
            (
                words,
                Box::new(move |tensor| {
                    tensor.slice(axis, start..end.unwrap_or(extent(tensor, axis)?))
                }),
            )
        }
        Step::Transpose => ("transpose".to_owned(), Box::new(transpose)),
        Step::Reshape(shape) => {
            let shape: Vec<usize> =
                scope.eval_as(shape, |list| list.as_list()?.iter().map(Val::as_int).collect())?;
            (format!("reshape to {shape:?}"), Box::new(move |tensor| tensor.reshape(&shape)))
        }
        Step::Rearrange(rearrange) => {
            let mut known = Vec::new();
            for name in
                rearrange.grouped_names().filter(|name| scope.section.vars.contains_key(*name))
            {
                let variable = Expr {
                    ast: crate::expr::Ast::Name(name.to_owned()).into(),
                    ..scope.section.vars[name].clone()
                };
                known.push((name.to_owned(), scope.eval_as(&variable, Val::as_int)?));
            }
            let rearrange = rearrange.clone();
            (rearrange.text(), Box::new(move |tensor| rearrange.apply(tensor, &known)))
        }
        Step::Affine { scale, offset, inverse } => {
            let (scale, offset) = (number(scale)?.unwrap_or(1.0), number(offset)?.unwrap_or(0.0));
            match (inverse, scale) {
                (_, 1.0) if offset == 0.0 => return Ok(None),
                (true, 0.0) => {
                    return Err(
                        Error::invalid("a scale of 0 has no inverse").in_file(scope.recipe.name())
                    );
                }
                (true, _) => (
                    format!("(x - {offset}) / {scale}"),
                    Box::new(move |x| x.affine(1.0, -offset)?.affine(1.0 / scale, 0.0)),
                ),
                (false, _) => {
                    (format!("x * {scale} + {offset}"), Box::new(move |x| x.affine(scale, offset)))
                }
            }
        }
        &Step::Grow { ref rows, fill } => {
            let rows: usize = scope.eval_as(rows, Val::as_int)?;
            let words = format!(
                "grow to {rows} rows with {}",
                fill.map_or("their mean".to_owned(), |value| value.to_string())
            );
            (words, Box::new(move |tensor| grow(tensor, rows, fill)))
        }
    }))
}

fn transpose(tensor: &Tensor) -> Result<Tensor> {
    let mut axes: Vec<usize> = (0..tensor.shape().len()).collect();
    let [.., row, column] = &mut axes[..] else {
        return Err(Error::invalid(format!("{:?} has too few axes to transpose", tensor.shape())));
    };
    std::mem::swap(row, column);
    tensor.permute(&axes)
}

fn grow(tensor: &Tensor, rows: usize, fill: Option<f64>) -> Result<Tensor> {
    let too_long =
        || Error::invalid(format!("{:?} has more than {rows} rows already", tensor.shape()));
    let added = match (rows.checked_sub(extent(tensor, 0)?).ok_or_else(too_long)?, fill) {
        (0, _) => return Ok(tensor.clone()),
        (added, Some(value)) => filled(tensor, 0, added, value)?,
        (added, None) => tensor.mean_rows(added)?,
    };
    Tensor::concat(&[tensor.cast(added.dtype())?, added], 0)
}

fn extent(tensor: &Tensor, axis: usize) -> Result<usize> {
    tensor
        .shape()
        .get(axis)
        .copied()
        .ok_or_else(|| Error::invalid(format!("{:?} has no axis {axis}", tensor.shape())))
}

/// A tensor of `value` that is like `model`, but `len` long on `axis`, which it has.
fn filled(model: &Tensor, axis: usize, len: usize, value: f64) -> Result<Tensor> {
    let mut shape = model.shape().to_vec();
    shape[axis] = len;
    if value == 0.0 && !model.dtype().is_quantised() {
        return Tensor::zeros(model.dtype(), &shape);
    }
    Tensor::full(value, &shape)?.cast(model.dtype())
}

fn is_all(tensor: &Tensor, value: f64) -> Result<bool> {
    let wide = tensor.cast(DType::F64)?;
    let expected =
        Tensor::full(value, &[])?.cast(tensor.dtype()).and_then(|rounded| rounded.to_vec::<f64>());
    let expected = expected.map_or(value, |rounded| rounded[0]);
    for region in wide.regions(1 << 16) {
        if wide.region(&region)?.to_vec::<f64>()?.iter().any(|&x| x != expected) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn check_shape(tensor: &Tensor, wanted: &Option<Vec<Option<usize>>>) -> Result<()> {
    let (Some(wanted), shape) = (wanted, tensor.shape()) else { return Ok(()) };
    if wanted.len() == shape.len()
        && wanted.iter().zip(shape).all(|(wanted, found)| wanted.is_none_or(|w| w == *found))
    {
        return Ok(());
    }
    let wanted: Vec<String> =
        wanted.iter().map(|extent| extent.map_or("_".to_owned(), |n| n.to_string())).collect();
    Err(Error::invalid(format!("it is {shape:?}, but should be [{}]", wanted.join(", "))))
}
