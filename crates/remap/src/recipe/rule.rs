//! Tensor rules: what one is, how it is written, and its inverse.

use tensorferry_store::{DType, Error, Result};

use super::formula::{Expr, Text};
use super::table::{Content, Entry, Node, Place, Table};
use super::transform::{self, Transform};
use crate::expr::Val;
use crate::inputs::MAIN;
use crate::pattern::Pattern;

const KEYS: &[&str] = &[
    "from", "to", "drop", "values", "when", "optional", "fallback", "copy", "amend", "rank",
    "zero", "shape", "concat", "stack", "split", "unstack", "sizes", "parts", "cast",
];
const EXCLUSIVE: [[&str; 2]; 6] = [
    ["drop", "to"],
    ["values", "from"],
    ["concat", "stack"],
    ["split", "unstack"],
    ["fallback", "copy"],
    ["drop", "values"],
];

/// The dtypes that a tensor can be cast to without a built-in.
pub(crate) const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];

/// Sources are joined into one tensor, which goes through the transforms, and is parted into targets.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub(crate) place: Place,
    pub(crate) input: String,
    /// It has no slots in a constant.
    pub(crate) from: Side,
    /// It has no slots in a drop.
    pub(crate) to: Side,
    pub(crate) when: Vec<Expr>,
    pub(crate) optional: Option<Expr>,
    pub(crate) claim: Claim,
    pub(crate) rank: Option<usize>,
    /// Whether it matches only tensors of nothing but zeros.
    pub(crate) wants_zeros: bool,
    pub(crate) values: Option<Expr>,
    pub(crate) transforms: Vec<Transform>,
    pub(crate) cast: Option<DTypeName>,
    /// Whether it was made by inverting another.
    pub(crate) is_inverse: bool,
}

/// The sources or the targets of a rule. Its inverse has the two swapped.
#[derive(Clone, Debug)]
pub(crate) struct Side {
    /// The prefix that its group gives every name.
    pub(crate) prefix: Text,
    pub(crate) slots: Vec<Slot<Text>>,
    /// The shape of each of its tensors.
    pub(crate) shape: Option<Expr>,
    /// How its tensors make up the one that goes through the transforms, if there are several.
    pub(crate) assembly: Option<Assembly>,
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
pub(crate) enum Assembly {
    /// One slot after another along an axis. `parts` has transforms for each slot, or is empty.
    Along { axis: usize, sizes: Option<Expr>, parts: Vec<Vec<Transform>> },
    /// On a new first axis, which is indexed by this capture.
    Stacked(String),
}

/// The name of a dtype. The quantised ones come with the built-ins, and so are looked up late.
#[derive(Clone, Debug)]
pub(crate) struct DTypeName {
    pub(crate) name: String,
    pub(crate) place: Place,
}

impl DTypeName {
    /// Any dtype.
    pub(super) fn read(node: &Node) -> Result<Self> {
        let name = node.string()?;
        if !may_be_quantised(&name) {
            name.parse::<DType>().map_err(|error| node.place.blame(error))?;
        }
        Ok(Self { name, place: node.place.clone() })
    }

    /// A dtype that can be cast to.
    pub(super) fn read_target(node: &Node) -> Result<Self> {
        if !may_be_quantised(node.text()?) {
            node.choice(&FLOATS.map(DType::name))?;
        }
        Self::read(node)
    }
}

fn may_be_quantised(name: &str) -> bool {
    name.contains('q') || name.ends_with("fp4")
}

/// What the rules of one `[[group]]` share.
#[derive(Default)]
struct Group {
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
    let mut rules = Vec::new();
    for entry in table.require("tensors", Node::entries)? {
        for node in entry.value.items() {
            rules.push(read_rule(entry, node, &group)?);
        }
    }
    Ok(rules)
}

/// An entry of `[rename]`, which is a rule that changes nothing but a name.
pub(super) fn read_rename(entry: &Entry) -> Result<Rule> {
    if entry.value.text().is_err() {
        entry.value.table(&["to", "when"])?.require("to", Node::text)?;
    }
    read_rule(entry, &entry.value, &Group::default())
}

fn read_rule(entry: &Entry, node: &Node, group: &Group) -> Result<Rule> {
    let place = &entry.key_place;
    let mut rule = Rule {
        place: place.clone(),
        input: group.input.as_deref().unwrap_or(MAIN).to_owned(),
        from: Side::named(&group.from, entry)?,
        to: Side::named(&group.to, entry)?,
        when: group.when.iter().cloned().collect(),
        optional: group.optional.clone(),
        claim: Claim::Sole,
        rank: None,
        wants_zeros: false,
        values: None,
        transforms: Vec::new(),
        cast: None,
        is_inverse: false,
    };
    if let Content::Text(_) = node.content {
        rule.to.slots = vec![read_slot(&group.to, node)?];
        return Ok(rule);
    }
    if place.is_followed_by('.') {
        return Err(
            place.error("this name has dots outside quotes", "put the whole name in quotes")
        );
    }

    let table = node.table(&[KEYS, transform::KEYS].concat())?;
    check_combination(&table)?;
    rule.from.read(&table, ["from", "concat", "stack"], &group.from, place)?;
    rule.to.read(&table, ["to", "split", "unstack"], &group.to, place)?;
    rule.from.shape = table.get("shape", Expr::read)?;
    rule.values = table.get("values", Expr::read)?;
    if rule.values.is_some() {
        rule.from.slots.clear();
    }
    if table.flag("drop")? {
        rule.to.slots.clear();
    }
    rule.when.extend(table.get("when", Expr::read)?);
    rule.optional = table.get("optional", Expr::read)?.or(rule.optional);
    if table.flag("fallback")? {
        rule.claim = Claim::Fallback;
    } else if table.flag("copy")? {
        rule.claim = Claim::Copy;
    }
    rule.rank = table.get("rank", Node::number)?;
    rule.wants_zeros = table.flag("zero")?;
    rule.transforms = transform::read_transforms(&table)?;
    rule.cast = table.get("cast", DTypeName::read_target)?;
    Ok(rule)
}

fn check_combination(table: &Table<'_>) -> Result<()> {
    EXCLUSIVE.iter().try_for_each(|keys| table.at_most_one(keys))?;
    let has_axis = table.node("concat").or(table.node("split")).is_some();
    for key in ["sizes", "parts"] {
        if let (Some(node), false) = (table.node(key), has_axis) {
            let message = format!("`{key}` is for `concat` or `split`");
            return Err(node.place.error(message, "add one of them, or remove it"));
        }
    }
    if table.node("parts").is_some() {
        table.at_most_one(&["concat", "split"])?;
    }
    Ok(())
}

fn read_slot(prefix: &str, node: &Node) -> Result<Slot<Text>> {
    match &node.content {
        Content::Scalar(value @ (Val::Int(_) | Val::Float(_))) => value.as_f64().map(Slot::Fill),
        _ => read_name(prefix, node.text()?, &node.place),
    }
}

fn read_name(prefix: &str, text: &str, place: &Place) -> Result<Slot<Text>> {
    let text = Text::new(&format!("{prefix}{text}"), place)?;
    let literal: String = text.pieces.iter().map(|(literal, _)| literal.as_str()).collect();
    Pattern::parse(&literal).map_err(|error| place.blame(error))?;
    Ok(Slot::Name(text))
}

impl Side {
    /// The side whose one tensor is named by the rule's key.
    fn named(prefix: &str, entry: &Entry) -> Result<Self> {
        Ok(Self {
            prefix: Text::new(prefix, &entry.key_place)?,
            slots: vec![read_name(prefix, &entry.key, &entry.key_place)?],
            shape: None,
            assembly: None,
        })
    }

    /// Reads what `table` says under this side's three keys.
    fn read(
        &mut self,
        table: &Table<'_>,
        keys: [&str; 3],
        prefix: &str,
        place: &Place,
    ) -> Result<()> {
        let [names, along, stacked] = keys;
        if table.node(names).is_some() {
            self.slots = table.list(names, |node| read_slot(prefix, node))?;
        }
        if self.slots.iter().all(|slot| slot.name().is_none()) {
            return Err(place.error(format!("`{names}` has no name"), "add one"));
        }
        if let Some(axis) = table.get(along, Node::number)? {
            let parts = table.list("parts", transform::read_table)?;
            if !parts.is_empty() && parts.len() != self.slots.len() {
                let message = format!("`parts` should have one table for each of `{names}`");
                return Err(place.error(message, "`{}` leaves a part as it is"));
            }
            let sizes = table.get("sizes", Expr::read)?;
            self.assembly = Some(Assembly::Along { axis, sizes, parts });
        } else if self.slots.len() == 1 {
            self.assembly = table.get(stacked, Node::string)?.map(Assembly::Stacked);
        } else {
            let message = format!("several names in `{names}` need an axis");
            return Err(place.error(message, format!("add `{along} = 0`")));
        }
        Ok(())
    }

    /// The capture that it is stacked over.
    pub(crate) fn stacked(&self) -> Option<&str> {
        if let Some(Assembly::Stacked(capture)) = &self.assembly { Some(capture) } else { None }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &Text> {
        self.slots.iter().filter_map(Slot::name)
    }
}

impl Rule {
    /// The names that its shapes, values and operations may read.
    pub(crate) fn names_in_operations(&self) -> Vec<&str> {
        let mut exprs: Vec<&Expr> = self.values.iter().collect();
        let mut transforms: Vec<&Transform> = self.transforms.iter().collect();
        for side in [&self.from, &self.to] {
            exprs.extend(&side.shape);
            if let Some(Assembly::Along { sizes, parts, .. }) = &side.assembly {
                exprs.extend(sizes);
                transforms.extend(parts.iter().flatten());
            }
        }
        let mut names = Vec::new();
        exprs.into_iter().for_each(|expr| expr.ast.collect_names(&mut names));
        transforms.into_iter().for_each(|transform| transform.collect_names(&mut names));
        names
    }

    /// The rule that undoes this one; `None` if there is nothing to undo.
    pub(crate) fn inverse(&self) -> Result<Option<Self>> {
        self.try_inverse().map_err(|why| {
            let help = "give the rule `when = \"not options.reverse\"`, and put one for the reverse \
                        conversion under `[reverse.tensors]`";
            let message = format!("this rule has no inverse: {}", why.message());
            self.place.blame(Error::unsupported(message).with_help(help))
        })
    }

    fn try_inverse(&self) -> Result<Option<Self>> {
        if self.input != MAIN {
            return Err(Error::unsupported("it reads a further input"));
        }
        if self.to.slots.is_empty() {
            return match self.optional {
                Some(_) => Ok(None),
                None => Err(Error::unsupported("it drops tensors that are not `optional`")),
            };
        }
        // `rank` is a condition on the source, so the inverse needs the rank of the result.
        let stacks = |side: &Side| isize::from(side.stacked().is_some());
        let rearranged: isize = self.transforms.iter().map(Transform::added_axes).sum();
        let added_axes = stacks(&self.from) + rearranged - stacks(&self.to);
        let mut rule = Self {
            from: self.to.clone(),
            to: self.from.clone(),
            rank: self.rank.and_then(|rank| rank.checked_add_signed(added_axes)),
            values: None,
            cast: None,
            is_inverse: true,
            ..self.clone()
        };
        if self.from.slots.is_empty() || self.claim == Claim::Copy {
            // What was made from nothing, or made twice, is dropped.
            rule.to.slots.clear();
            rule.claim = Claim::Sole;
            return Ok(Some(rule));
        }
        rule.transforms = transform::inverse(&self.transforms)?;
        for side in [&mut rule.from, &mut rule.to] {
            if let Some(Assembly::Along { parts, .. }) = &mut side.assembly {
                *parts = parts
                    .iter()
                    .map(|transforms| transform::inverse(transforms))
                    .collect::<Result<_>>()?;
            }
        }
        Ok(Some(rule))
    }
}
