//! Tensor rules: what one is, how it is written, and its inverse.

use tensorferry_store::{DType, Error, Result};

use super::formula::{Expr, Text};
use super::table::{Content, Entry, Node, Place, Table};
use crate::expr::Val;
use crate::inputs::MAIN;
use crate::pattern::Pattern;
use crate::rearrange::Rearrange;

const KEYS: &[&str] = &[
    "from",
    "to",
    "drop",
    "values",
    "when",
    "optional",
    "fallback",
    "copy",
    "rank",
    "shape",
    "concat",
    "stack",
    "slice",
    "transpose",
    "rearrange",
    "reshape",
    "scale",
    "offset",
    "grow",
    "split",
    "unstack",
    "sizes",
    "cast",
];

/// Sources are joined, go through the steps, and are parted into the targets.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub(crate) place: Place,
    /// A rule replaces the inherited ones with the same key.
    pub(super) key: String,
    pub(crate) input: String,
    /// The prefixes of the rule's group, on the source side and the target side.
    pub(crate) group: [Text; 2],
    /// Empty for a constant.
    pub(crate) from: Vec<Slot<Text>>,
    /// Empty for a drop.
    pub(crate) to: Vec<Slot<Text>>,
    pub(crate) when: Vec<Expr>,
    pub(crate) optional: Option<Expr>,
    pub(crate) claim: Claim,
    pub(crate) rank: Option<usize>,
    /// The shape of each source and of each target.
    pub(crate) shapes: [Option<Expr>; 2],
    pub(crate) values: Option<Expr>,
    pub(crate) join: Option<Seam>,
    pub(crate) steps: Vec<Step>,
    pub(crate) part: Option<Seam>,
    pub(crate) cast: Option<DType>,
    /// Whether it was made by inverting another.
    pub(crate) is_inverse: bool,
}

/// A place in a concatenation or a split: a tensor, or a stretch of one value.
#[derive(Clone, Debug)]
pub(crate) enum Slot<T> {
    Name(T),
    Fill(f64),
}

impl<T> Slot<T> {
    pub(crate) fn name(&self) -> Option<&T> {
        if let Self::Name(name) = self { Some(name) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Claim {
    /// No other such rule may match the same tensor.
    Sole,
    /// Takes what no sole rule and no earlier fallback takes.
    Fallback,
    /// Takes a tensor besides whichever rule owns it.
    Copy,
}

#[derive(Clone, Debug)]
pub(crate) enum Seam {
    Axis {
        axis: usize,
        sizes: Option<Expr>,
    },
    /// A new first axis, indexed by this capture.
    Capture(String),
}

#[derive(Clone, Debug)]
pub(crate) enum Step {
    Slice {
        axis: usize,
        start: Option<Expr>,
        end: Option<Expr>,
    },
    Transpose,
    Rearrange(Rearrange),
    Reshape(Expr),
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
}

/// What the rules of one `[[group]]` share.
#[derive(Default)]
pub(super) struct Group {
    from: String,
    to: String,
    input: Option<String>,
    when: Option<Expr>,
    optional: Option<Expr>,
}

pub(super) fn read_group(node: &Node) -> Result<Vec<Rule>> {
    let table = node.table(&["from", "to", "input", "when", "optional", "tensors"])?;
    let from = table.get("from", Node::string)?.unwrap_or_default();
    let group = Group {
        to: table.get("to", Node::string)?.unwrap_or_else(|| from.clone()),
        from,
        input: table.get("input", Node::string)?,
        when: table.get("when", Expr::read)?,
        optional: table.get("optional", Expr::read)?,
    };
    table.require("tensors", |tensors| read_rules(tensors, &group))
}

pub(super) fn read_rules(tensors: &Node, group: &Group) -> Result<Vec<Rule>> {
    let mut rules = Vec::new();
    for entry in tensors.entries()? {
        for node in entry.value.items() {
            rules.push(read_rule(entry, node, group)?);
        }
    }
    Ok(rules)
}

fn name(prefix: &str, text: &str, place: &Place) -> Result<Slot<Text>> {
    let text = Text::new(&format!("{prefix}{text}"), place)?;
    let literal: String = text.pieces.iter().map(|(literal, _)| literal.as_str()).collect();
    Pattern::parse(&literal).map_err(|error| place.blame(error))?;
    Ok(Slot::Name(text))
}

fn slot(prefix: &str, node: &Node) -> Result<Slot<Text>> {
    match &node.content {
        Content::Scalar(value @ (Val::Int(_) | Val::Float(_))) => value.as_f64().map(Slot::Fill),
        _ => name(prefix, node.text()?, &node.place),
    }
}

fn read_rule(entry: &Entry, node: &Node, group: &Group) -> Result<Rule> {
    let (place, input) = (&entry.key_place, group.input.as_deref().unwrap_or(MAIN));
    let mut rule = Rule {
        place: place.clone(),
        key: format!("{input}:{}{}", group.from, entry.key),
        input: input.to_owned(),
        group: [Text::new(&group.from, place)?, Text::new(&group.to, place)?],
        from: vec![name(&group.from, &entry.key, place)?],
        to: vec![name(&group.to, &entry.key, place)?],
        when: group.when.iter().cloned().collect(),
        optional: group.optional.clone(),
        claim: Claim::Sole,
        rank: None,
        shapes: [None, None],
        values: None,
        join: None,
        steps: Vec::new(),
        part: None,
        cast: None,
        is_inverse: false,
    };
    if let Content::Text(_) = node.content {
        rule.to = vec![slot(&group.to, node)?];
        return Ok(rule);
    }
    if place.is_followed_by('.') {
        return Err(
            place.error("this name has dots outside quotes", "put the whole name in quotes")
        );
    }

    let table = node.table(KEYS)?;
    for keys in [
        ["drop", "to"],
        ["values", "from"],
        ["concat", "stack"],
        ["split", "unstack"],
        ["fallback", "copy"],
        ["drop", "values"],
    ] {
        table.at_most_one(&keys)?;
    }
    if let (Some(sizes), None) = (table.node("sizes"), table.node("concat").or(table.node("split")))
    {
        return Err(sizes
            .place
            .error("`sizes` is for `concat` or `split`", "add one of them, or remove it"));
    }
    if table.node("from").is_some() {
        rule.from = table.list("from", |node| slot(&group.from, node))?;
    }
    if table.node("to").is_some() {
        rule.to = table.list("to", |node| slot(&group.to, node))?;
    }
    let sizes = table.get("sizes", Expr::read)?;
    let seam = |slots: &[Slot<Text>], side: &str, along: &str, over: &str| match (
        table.get(along, Node::number)?,
        slots,
    ) {
        _ if slots.iter().all(|slot| slot.name().is_none()) => {
            Err(place.error(format!("`{side}` has no name"), "add one"))
        }
        (Some(axis), _) => Ok(Some(Seam::Axis { axis, sizes: sizes.clone() })),
        (None, [_]) => Ok(table.get(over, Node::string)?.map(Seam::Capture)),
        (None, _) => Err(place.error(
            format!("several names in `{side}` need an axis"),
            format!("add `{along} = 0`"),
        )),
    };
    (rule.join, rule.part) =
        (seam(&rule.from, "from", "concat", "stack")?, seam(&rule.to, "to", "split", "unstack")?);
    rule.values = table.get("values", Expr::read)?;
    if rule.values.is_some() {
        rule.from.clear();
    }
    if table.flag("drop")? {
        rule.to.clear();
    }
    rule.when.extend(table.get("when", Expr::read)?);
    rule.optional = table.get("optional", Expr::read)?.or(rule.optional);
    rule.claim = match (table.flag("fallback")?, table.flag("copy")?) {
        (true, _) => Claim::Fallback,
        (_, true) => Claim::Copy,
        _ => Claim::Sole,
    };
    rule.rank = table.get("rank", Node::number)?;
    rule.shapes[0] = table.get("shape", Expr::read)?;
    rule.steps = read_steps(&table)?;
    rule.cast = table.get("cast", read_dtype)?;
    Ok(rule)
}

fn read_steps(table: &Table<'_>) -> Result<Vec<Step>> {
    let slice = table.get("slice", |node| {
        let table = node.table(&["axis", "start", "end"])?;
        let axis = table.get("axis", Node::number)?.unwrap_or(0);
        Ok(Step::Slice {
            axis,
            start: table.get("start", Expr::read)?,
            end: table.get("end", Expr::read)?,
        })
    })?;
    let rearrange = table.get("rearrange", |node| {
        Rearrange::parse(node.text()?).map(Step::Rearrange).map_err(|error| node.place.blame(error))
    })?;
    let reshape = table.get("reshape", Expr::read)?.map(Step::Reshape);
    let permutes = |error: Error| {
        error.with_help(
            "it swaps the last two axes; for another order, use `rearrange = \"a b c -> c a b\"`",
        )
    };
    let transpose = table.flag("transpose").map_err(permutes)?.then_some(Step::Transpose);
    let (scale, offset) = (table.get("scale", Expr::read)?, table.get("offset", Expr::read)?);
    let affine = (scale.is_some() || offset.is_some()).then_some(Step::Affine {
        scale,
        offset,
        inverse: false,
    });
    let grow = table.get("grow", |node| {
        let table = node.table(&["rows", "fill"])?;
        let fill = table.require("fill", |fill| match &fill.content {
            Content::Scalar(value) => {
                value.as_f64().map(Some).map_err(|error| fill.place.blame(error))
            }
            _ => fill.choice(&["mean"]).map(|_| None),
        })?;
        Ok(Step::Grow { rows: table.require("rows", Expr::read)?, fill })
    })?;
    Ok([slice, transpose, rearrange, reshape, affine, grow].into_iter().flatten().collect())
}

/// The dtypes that a tensor can be cast to without a mix.
pub(crate) const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];

pub(super) fn read_dtype(node: &Node) -> Result<DType> {
    node.choice(&FLOATS.map(DType::name))?.parse()
}

impl Rule {
    /// How many more axes its targets have than its sources, short of a `reshape`.
    fn added_axes(&self) -> isize {
        let stacks = |seam: &Option<Seam>| isize::from(matches!(seam, Some(Seam::Capture(_))));
        let rearranged =
            |step: &Step| if let Step::Rearrange(how) = step { how.added_axes() } else { 0 };
        stacks(&self.join) + self.steps.iter().map(rearranged).sum::<isize>() - stacks(&self.part)
    }

    /// The rule that undoes this one; `None` if there is nothing to undo.
    pub(crate) fn inverse(&self) -> Result<Option<Self>> {
        let one_way = |why: &str| {
            self.place.blame(Error::unsupported(format!("this rule has no inverse: {why}")).with_help(
                "give the rule `when = \"not options.reverse\"`, and put one for the way back under `[reverse.tensors]`",
            ))
        };
        let mut rule = self.clone();
        if self.input != MAIN {
            return Err(one_way("it reads a further input"));
        }
        if self.to.is_empty() {
            return if self.optional.is_some() {
                Ok(None)
            } else {
                Err(one_way("it drops tensors that are not `optional`"))
            };
        }
        std::mem::swap(&mut rule.from, &mut rule.to);
        std::mem::swap(&mut rule.join, &mut rule.part);
        rule.group.reverse();
        rule.shapes.reverse();
        rule.steps.reverse();
        (rule.cast, rule.is_inverse) = (None, true);
        rule.rank = self.rank.and_then(|rank| rank.checked_add_signed(self.added_axes()));
        if self.from.is_empty() || self.claim == Claim::Copy {
            // What was made from nothing, or made twice, is dropped.
            return Ok(Some(Self { to: Vec::new(), values: None, claim: Claim::Sole, ..rule }));
        }
        for step in &mut rule.steps {
            match step {
                Step::Slice { .. } => return Err(one_way("a slice loses values")),
                Step::Grow { .. } => return Err(one_way("the size before growing is not known")),
                Step::Reshape(_) => {
                    return Err(one_way(
                        "`reshape` forgets the old shape, which `rearrange` does not",
                    ));
                }
                Step::Transpose => {}
                Step::Rearrange(rearrange) => *rearrange = rearrange.inverse(),
                Step::Affine { inverse, .. } => *inverse = !*inverse,
            }
        }
        Ok(Some(rule))
    }
}
