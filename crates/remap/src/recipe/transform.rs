//! A rule's transforms, as they are written, and their inverses.
//!
//! A transform takes one tensor and gives one: a slice, a transpose, a scale. The keys of one TOML
//! table apply in the fixed order of [`KEYS`], and a list under `steps` gives any other order.
//! Nothing is evaluated here; `apply::transforms` does that for each run.

use tensorferry_store::{Error, Result};

use super::formula::Expr;
use super::table::{Content, Node, Table};
use crate::function::Function;
use crate::rearrange::Rearrange;

/// The keys of the operations, in the order in which those of one table apply.
pub(super) const KEYS: &[&str] = &[
    "slice",
    "take",
    "transpose",
    "rearrange",
    "within",
    "reshape",
    "call",
    "function",
    "scale",
    "offset",
    "grow",
    "steps",
];

/// One operation on one tensor.
#[derive(Clone, Debug)]
pub(crate) enum Transform {
    Slice {
        axis: usize,
        start: Option<Expr>,
        end: Option<Expr>,
    },
    Take {
        axis: usize,
        indexes: Expr,
    },
    Transpose,
    Rearrange(Rearrange),
    Within(Within),
    Reshape(Expr),
    /// A built-in operation, by its name.
    Call(String),
    Function(Function),
    Affine {
        scale: Option<Expr>,
        offset: Option<Expr>,
        inverse: bool,
    },
    /// `fill` is `None` for the mean of the rows.
    Grow {
        rows: Expr,
        fill: Option<f64>,
    },
    /// Transforms that apply only if the condition holds.
    When(Expr, Vec<Transform>),
}

/// Splits an axis, changes the parts, and joins them again.
#[derive(Clone, Debug)]
pub(crate) struct Within {
    pub(crate) axis: usize,
    /// The sizes of the parts in their first order.
    pub(crate) sizes: Expr,
    /// Which part goes into each place. Empty if they stay.
    pub(crate) order: Vec<usize>,
    /// The transforms of each part. Empty if there are none.
    pub(crate) parts: Vec<Vec<Transform>>,
    pub(crate) inverse: bool,
}

/// The operations that the keys of `table` name.
pub(super) fn read_transforms(table: &Table<'_>) -> Result<Vec<Transform>> {
    let mut transforms = Vec::new();
    transforms.extend(table.get("slice", read_slice)?);
    transforms.extend(table.get("take", read_take)?);
    let help =
        "it swaps the last two axes; for another order, use `rearrange = \"a b c -> c a b\"`";
    if table.flag("transpose").map_err(|error| error.with_help(help))? {
        transforms.push(Transform::Transpose);
    }
    if let Some(node) = table.node("rearrange") {
        let parsed = Rearrange::parse(node.text()?).map_err(|error| node.place.blame(error))?;
        transforms.push(Transform::Rearrange(parsed));
    }
    transforms.extend(table.get("within", read_within)?);
    transforms.extend(table.get("reshape", Expr::read)?.map(Transform::Reshape));
    transforms.extend(table.get("call", Node::string)?.map(Transform::Call));
    if let Some(node) = table.node("function") {
        transforms
            .extend(Function::named(node.choice(&Function::names())?).map(Transform::Function));
    }
    let (scale, offset) = (table.get("scale", Expr::read)?, table.get("offset", Expr::read)?);
    if scale.is_some() || offset.is_some() {
        transforms.push(Transform::Affine { scale, offset, inverse: false });
    }
    transforms.extend(table.get("grow", read_grow)?);
    transforms.extend(table.list("steps", read_table)?.into_iter().flatten());
    Ok(transforms)
}

/// An item of `steps` or of `parts`.
pub(super) fn read_table(node: &Node) -> Result<Vec<Transform>> {
    let table = node.table(&[KEYS, &["when"]].concat())?;
    let transforms = read_transforms(&table)?;
    match table.get("when", Expr::read)? {
        Some(condition) => Ok(vec![Transform::When(condition, transforms)]),
        None => Ok(transforms),
    }
}

fn read_slice(node: &Node) -> Result<Transform> {
    let table = node.table(&["axis", "start", "end"])?;
    Ok(Transform::Slice {
        axis: table.get("axis", Node::number)?.unwrap_or(0),
        start: table.get("start", Expr::read)?,
        end: table.get("end", Expr::read)?,
    })
}

fn read_take(node: &Node) -> Result<Transform> {
    let table = node.table(&["axis", "indexes"])?;
    let axis = table.get("axis", Node::number)?.unwrap_or(0);
    Ok(Transform::Take { axis, indexes: table.require("indexes", Expr::read)? })
}

fn read_within(node: &Node) -> Result<Transform> {
    let table = node.table(&["axis", "sizes", "order", "parts"])?;
    let order = table.list("order", Node::number)?;
    let mut sorted = order.clone();
    sorted.sort_unstable();
    if !sorted.into_iter().eq(0..order.len()) {
        return Err(node.place.error("`order` should name each part once", "count them from 0"));
    }
    Ok(Transform::Within(Within {
        axis: table.get("axis", Node::number)?.unwrap_or(0),
        sizes: table.require("sizes", Expr::read)?,
        order,
        parts: table.list("parts", read_table)?,
        inverse: false,
    }))
}

fn read_grow(node: &Node) -> Result<Transform> {
    let table = node.table(&["rows", "fill"])?;
    let fill = table.require("fill", |fill| match &fill.content {
        Content::Scalar(value) => value.as_f64().map(Some).map_err(|error| fill.place.blame(error)),
        _ => fill.choice(&["mean"]).map(|_| None),
    })?;
    Ok(Transform::Grow { rows: table.require("rows", Expr::read)?, fill })
}

/// The transforms that undo `transforms`. The error's message says why there are none.
pub(super) fn inverse(transforms: &[Transform]) -> Result<Vec<Transform>> {
    transforms.iter().rev().map(Transform::inverse).collect()
}

impl Transform {
    fn inverse(&self) -> Result<Self> {
        let one_way = |why: &str| Err(Error::unsupported(why));
        Ok(match self {
            Self::Slice { .. } => return one_way("a slice loses values"),
            Self::Take { .. } => return one_way("`take` loses values"),
            Self::Grow { .. } => return one_way("the size before growing is not known"),
            Self::Call(_) => return one_way("a built-in operation has none"),
            Self::Reshape(_) => {
                return one_way("`reshape` forgets the old shape, which `rearrange` does not");
            }
            Self::Transpose => Self::Transpose,
            Self::Rearrange(rearrange) => Self::Rearrange(rearrange.inverse()),
            Self::Function(function) => Self::Function(function.inverse()),
            Self::When(condition, transforms) => {
                Self::When(condition.clone(), inverse(transforms)?)
            }
            Self::Affine { scale, offset, inverse } => {
                Self::Affine { scale: scale.clone(), offset: offset.clone(), inverse: !inverse }
            }
            Self::Within(within) => Self::Within(Within {
                parts: within
                    .parts
                    .iter()
                    .map(|transforms| inverse(transforms))
                    .collect::<Result<_>>()?,
                inverse: !within.inverse,
                ..within.clone()
            }),
        })
    }

    /// How many more axes its result has, short of a `reshape`.
    pub(super) fn added_axes(&self) -> isize {
        if let Self::Rearrange(rearrange) = self { rearrange.added_axes() } else { 0 }
    }

    /// Adds the names that it may read.
    pub(crate) fn collect_names<'a>(&'a self, names: &mut Vec<&'a str>) {
        let (exprs, inner): (Vec<&Expr>, Vec<&Self>) = match self {
            Self::Slice { start: a, end: b, .. } | Self::Affine { scale: a, offset: b, .. } => {
                (a.iter().chain(b).collect(), Vec::new())
            }
            Self::Take { indexes: expr, .. }
            | Self::Reshape(expr)
            | Self::Grow { rows: expr, .. } => (vec![expr], Vec::new()),
            Self::When(condition, transforms) => (vec![condition], transforms.iter().collect()),
            Self::Within(within) => (vec![&within.sizes], within.parts.iter().flatten().collect()),
            Self::Rearrange(rearrange) => return names.extend(rearrange.grouped_names()),
            Self::Transpose | Self::Call(_) | Self::Function(_) => return,
        };
        exprs.into_iter().for_each(|expr| expr.ast.collect_names(names));
        inner.into_iter().for_each(|transform| transform.collect_names(names));
    }
}
