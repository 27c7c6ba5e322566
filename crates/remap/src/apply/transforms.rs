//! What each transform of a rule does to a tensor.
//!
//! A transform's expressions are evaluated first, into a [`Change`]. So a mistake in the recipe is shown
//! at its line, and whatever fails later is the fault of a tensor's shape.

use tensorferry_store::{DType, Error, Result, Tensor};

use super::scope::Scope;
use crate::expr::{Ast, Val};
use crate::rearrange::Rearrange;
use crate::recipe::Expr;
use crate::recipe::transform::{Transform, Within};
use crate::suggest;

type Apply = Box<dyn Fn(&Tensor) -> Result<Tensor>>;

/// A transform that is ready to be applied.
pub(super) struct Change {
    /// What it does, for the plan.
    pub(super) words: String,
    /// Whether the dtype of its result is the tensor's own, rather than one to compute in.
    pub(super) sets_dtype: bool,
    apply: Apply,
    /// Whether a quantised tensor may be decoded for it, because the user or the recipe has
    /// asked for a dtype.
    may_decode: bool,
}

impl Change {
    fn new(
        words: String,
        scope: &Scope<'_>,
        apply: impl Fn(&Tensor) -> Result<Tensor> + 'static,
    ) -> Self {
        let may_decode =
            scope.inputs.dtype.is_some() || matches!(super::dtypes::default(scope), Ok(Some(_)));
        Self { words, sets_dtype: false, apply: Box::new(apply), may_decode }
    }

    pub(super) fn apply(&self, tensor: &Tensor) -> Result<Tensor> {
        match (self.apply)(tensor) {
            Err(_) if self.may_decode && tensor.dtype().is_quantised() => {
                (self.apply)(&tensor.cast(DType::F32)?)
            }
            result => result,
        }
    }
}

/// The changes that `transforms` make. A transform that changes nothing gives none.
pub(super) fn evaluate(transforms: &[Transform], scope: &Scope<'_>) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for transform in transforms {
        match transform {
            Transform::When(condition, transforms) if scope.holds([condition])? => {
                changes.extend(evaluate(transforms, scope)?);
            }
            Transform::When(..) => {}
            Transform::Slice { axis, start, end } => {
                changes.push(slice(*axis, start.as_ref(), end.as_ref(), scope)?);
            }
            Transform::Take { axis, indexes } => changes.push(take(*axis, indexes, scope)?),
            Transform::Transpose => {
                changes.push(Change::new("transpose".to_owned(), scope, transpose))
            }
            Transform::Rearrange(how) => changes.push(rearrange(how, scope)?),
            Transform::Within(how) => changes.push(within(how, scope)?),
            Transform::Reshape(shape) => changes.push(reshape(shape, scope)?),
            Transform::Call(name) => changes.push(call(name, scope)?),
            &Transform::Function(function) => {
                let words = format!("{}(x)", function.name());
                changes.push(Change::new(words, scope, move |tensor| function.apply(tensor)));
            }
            Transform::Affine { scale, offset, inverse } => {
                let scale = scope.eval_optional(scale.as_ref(), Val::as_f64)?.unwrap_or(1.0);
                let offset = scope.eval_optional(offset.as_ref(), Val::as_f64)?.unwrap_or(0.0);
                if (scale, offset) != (1.0, 0.0) {
                    changes.push(affine(scale, offset, *inverse, scope)?);
                }
            }
            Transform::Grow { rows, fill } => changes.push(grow(rows, *fill, scope)?),
        }
    }
    Ok(changes)
}

pub(super) fn apply_all(changes: &[Change], tensor: &Tensor) -> Result<Tensor> {
    changes.iter().try_fold(tensor.clone(), |tensor, change| change.apply(&tensor))
}

pub(super) fn numbers(list: &Val) -> Result<Vec<usize>> {
    list.as_list()?.iter().map(Val::as_int).collect()
}

fn slice(
    axis: usize,
    start: Option<&Expr>,
    end: Option<&Expr>,
    scope: &Scope<'_>,
) -> Result<Change> {
    let start = scope.eval_optional(start, Val::as_int)?.unwrap_or(0);
    let end: Option<usize> = scope.eval_optional(end, Val::as_int)?;
    let words = match end {
        Some(end) => format!("slice {start}..{end} of axis {axis}"),
        None => format!("slice {start}.. of axis {axis}"),
    };
    Ok(Change::new(words, scope, move |tensor| {
        tensor.slice(axis, start..end.unwrap_or(extent(tensor, axis)?))
    }))
}

fn take(axis: usize, indexes: &Expr, scope: &Scope<'_>) -> Result<Change> {
    let indexes = scope.eval_as(indexes, numbers)?;
    let words = format!("take {} of axis {axis}", indexes.len());
    Ok(Change::new(words, scope, move |tensor| {
        let mut parts = Vec::new();
        for run in indexes.chunk_by(|a, b| a.checked_add(1) == Some(*b)) {
            parts.push(tensor.slice(axis, run[0]..run[0].saturating_add(run.len()))?);
        }
        Tensor::concat(&parts, axis)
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

fn rearrange(how: &Rearrange, scope: &Scope<'_>) -> Result<Change> {
    let mut known = Vec::new();
    for name in how.grouped_names() {
        let Some(definition) = scope.section.vars.get(name) else { continue };
        let variable = Expr { ast: Ast::Name(name.to_owned()).into(), ..definition.clone() };
        known.push((name.to_owned(), scope.eval_as(&variable, Val::as_int)?));
    }
    let how = how.clone();
    Ok(Change::new(how.text(), scope, move |tensor| how.apply(tensor, &known)))
}

fn within(how: &Within, scope: &Scope<'_>) -> Result<Change> {
    let Within { axis, inverse, .. } = *how;
    let sizes = scope.eval_as(&how.sizes, numbers)?;
    if ![how.order.len(), how.parts.len()].iter().all(|&len| len == 0 || len == sizes.len()) {
        let message = "`order` and `parts` should have one item for each of `sizes`";
        return Err(how.sizes.place.error(message, "add or remove some"));
    }
    let mut changes = Vec::new();
    for part in 0..sizes.len() {
        changes.push(evaluate(how.parts.get(part).map_or(&[], Vec::as_slice), scope)?);
    }
    let natural: Vec<usize> = (0..sizes.len()).collect();
    let reordered = if how.order.is_empty() { natural.clone() } else { how.order.clone() };
    let words = format!("change or reorder the parts {sizes:?} of axis {axis}");
    let (old_order, new_order) = if inverse { (reordered, natural) } else { (natural, reordered) };

    Ok(Change::new(words, scope, move |tensor| {
        let old_sizes: Vec<usize> = old_order.iter().map(|&part| sizes[part]).collect();
        let mut parts = vec![tensor.clone(); sizes.len()];
        for (&part, piece) in old_order.iter().zip(split(tensor, axis, &old_sizes)?) {
            parts[part] = apply_all(&changes[part], &piece)?;
        }
        let placed = new_order.iter().map(|&part| parts[part].clone()).collect();
        Tensor::concat(&in_one_dtype(placed)?, axis)
    }))
}

fn reshape(shape: &Expr, scope: &Scope<'_>) -> Result<Change> {
    // `None` is the one extent that takes what the others leave.
    let extent = |value: &Val| match value {
        Val::Int(-1) => Ok(None),
        _ => value.as_int().map(Some),
    };
    let (extents, words) = scope.eval_as(shape, |list| {
        let extents: Vec<Option<usize>> =
            list.as_list()?.iter().map(extent).collect::<Result<_>>()?;
        if extents.iter().filter(|extent| extent.is_none()).count() > 1 {
            return Err(Error::invalid("only one extent can be -1"));
        }
        Ok((extents, format!("reshape to {}", list.to_string().replace(',', ", "))))
    })?;
    Ok(Change::new(words, scope, move |tensor| {
        let given =
            extents.iter().flatten().fold(1, |product: usize, &n| product.saturating_mul(n));
        let rest = tensor.element_count() as usize / given.max(1);
        tensor.reshape(&Vec::from_iter(extents.iter().map(|extent| extent.unwrap_or(rest))))
    }))
}

fn call(name: &str, scope: &Scope<'_>) -> Result<Change> {
    let operations = &scope.builtins.operations;
    let Some(operation) = operations.get(name).cloned() else {
        return Err(Error::invalid(format!("there is no built-in operation `{name}`"))
            .with_help(suggest(name, operations.keys().map(String::as_str))));
    };
    let change = Change::new(name.to_owned(), scope, move |tensor| operation(tensor));
    Ok(Change { sets_dtype: true, ..change })
}

fn affine(scale: f64, offset: f64, inverse: bool, scope: &Scope<'_>) -> Result<Change> {
    if !inverse {
        let words = format!("x * {scale} + {offset}");
        return Ok(Change::new(words, scope, move |x| x.affine(scale, offset)));
    }
    if scale == 0.0 {
        return Err(Error::invalid("a scale of 0 has no inverse"));
    }
    let words = format!("(x - {offset}) / {scale}");
    Ok(Change::new(words, scope, move |x| x.affine(1.0, -offset)?.affine(1.0 / scale, 0.0)))
}

fn grow(rows: &Expr, fill: Option<f64>, scope: &Scope<'_>) -> Result<Change> {
    let rows: usize = scope.eval_as(rows, Val::as_int)?;
    let words = match fill {
        Some(value) => format!("grow to {rows} rows with {value}"),
        None => format!("grow to {rows} rows with their mean"),
    };
    Ok(Change::new(words, scope, move |tensor| {
        let Some(added) = rows.checked_sub(extent(tensor, 0)?) else {
            let message = format!("{:?} has more than {rows} rows already", tensor.shape());
            return Err(Error::invalid(message));
        };
        let added = match (added, fill) {
            (0, _) => return Ok(tensor.clone()),
            (_, Some(value)) => filled(tensor, 0, added, value)?,
            (_, None) => tensor.mean_rows(added)?,
        };
        Tensor::concat(&[tensor.cast(added.dtype())?, added], 0)
    }))
}

pub(super) fn extent(tensor: &Tensor, axis: usize) -> Result<usize> {
    let no_axis = || Error::invalid(format!("{:?} has no axis {axis}", tensor.shape()));
    tensor.shape().get(axis).copied().ok_or_else(no_axis)
}

/// Cuts all of an axis into parts of these sizes.
pub(super) fn split(tensor: &Tensor, axis: usize, sizes: &[usize]) -> Result<Vec<Tensor>> {
    let total = sizes.iter().try_fold(0usize, |sum, &size| sum.checked_add(size));
    if total != Some(extent(tensor, axis)?) {
        let message = format!("axis {axis} of {:?} does not split into {sizes:?}", tensor.shape());
        return Err(Error::invalid(message));
    }
    let (mut parts, mut start) = (Vec::new(), 0);
    for size in sizes {
        parts.push(tensor.slice(axis, start..start + size)?);
        start += size;
    }
    Ok(parts)
}

/// Floating tensors that are to be joined, widened if their dtypes differ.
pub(super) fn in_one_dtype(tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let has = |test: fn(DType) -> bool| tensors.iter().any(|tensor| test(tensor.dtype()));
    let agree = tensors.windows(2).all(|pair| pair[0].dtype() == pair[1].dtype());
    if agree || has(DType::is_integer) {
        return Ok(tensors);
    }
    let wide = if has(|dtype| dtype == DType::F64) { DType::F64 } else { DType::F32 };
    tensors.iter().map(|tensor| tensor.cast(wide)).collect()
}

/// A tensor of `value` that is like `model`, but `len` long on `axis`, which it has.
pub(super) fn filled(model: &Tensor, axis: usize, len: usize, value: f64) -> Result<Tensor> {
    let mut shape = model.shape().to_vec();
    shape[axis] = len;
    if value == 0.0 && !model.dtype().is_quantised() {
        return Tensor::zeros(model.dtype(), &shape);
    }
    Tensor::full(value, &shape)?.cast(model.dtype())
}
