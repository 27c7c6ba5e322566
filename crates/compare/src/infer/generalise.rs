//! From a rule for each tensor to a few, with captures for their numbers.
//!
//! Drafts that differ only in their numbers are a family. Think of its numbers as a table, with a
//! row for each draft and a column for each number in its names. The columns of the first source
//! that vary become captures, and every other column must be fixed or follow a capture. Where that
//! fails, or the rule would take a tensor that goes another way, the family is split by one column
//! and each share is tried again.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet};

use indexmap::{IndexMap, IndexSet};
use tensorferry_remap::escape;

use super::drafts::Draft;
use super::operation::{Operation, STACKED};
use crate::entry::{Entry, Name};

/// The names of a rule's captures, outermost first.
pub(super) const CAPTURES: [&str; 4] = ["i", "j", "k", "l"];

/// A rule for a family of drafts. A pattern that is `None` stands for a stretch of zeros.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Rule<'a> {
    pub(super) from: Vec<Option<Pattern>>,
    pub(super) to: Vec<Option<Pattern>>,
    pub(super) operations: Vec<Operation>,
    /// The values of the captures in each draft.
    pub(super) instances: BTreeSet<Vec<&'a str>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pattern {
    pub(super) text: String,
    /// For each capture that it has, where in the text that ends.
    pub(super) ends: [Option<usize>; CAPTURES.len()],
}

/// What a number in a name becomes in a pattern.
#[derive(Clone, Copy, PartialEq)]
enum Column<'a> {
    Fixed(&'a str),
    Captured { capture: usize, shift: i64 },
}

/// The numbers of each tensor, by its outline.
type Numbering<'a> = HashMap<&'a [&'a str], Vec<&'a [&'a str]>>;

/// The tensors that a rule could take by mistake.
struct Sides<'a> {
    sources: Numbering<'a>,
    /// For the way back, where two stacks of layers may have become one.
    targets: Numbering<'a>,
}

/// The fewest rules found that take from `a` exactly what the drafts do.
pub(super) fn generalise<'a>(drafts: &[Draft<'a>], a: &[Entry<'_>]) -> Vec<Rule<'a>> {
    let mut sides = Sides { sources: Numbering::new(), targets: renumbered_targets(drafts) };
    for entry in a {
        sides.sources.entry(&entry.name.outline).or_default().push(&entry.name.numbers);
    }
    let mut families: IndexMap<_, Vec<&Draft<'a>>> = IndexMap::new();
    for draft in drafts {
        let key = (outlines(&draft.from), outlines(&draft.to), &draft.operations);
        families.entry(key).or_default().push(draft);
    }
    let mut rules = Vec::new();
    for family in families.into_values() {
        add_rules(&Family::new(family), &sides, &mut rules);
    }
    rules
}

/// The targets of each outline in which some tensor has other numbers than its source. The others
/// are left out, since a condition on their layers would only tie a recipe to one depth.
fn renumbered_targets<'d>(drafts: &'d [Draft<'_>]) -> Numbering<'d> {
    let (mut targets, mut renumbered) = (Numbering::new(), HashSet::new());
    for draft in drafts {
        let source = draft.from.iter().flatten().next();
        for target in draft.to.iter().flatten() {
            targets.entry(&target.outline).or_default().push(&target.numbers);
            if source.is_some_and(|source| source.numbers.first() != target.numbers.first()) {
                renumbered.insert(&target.outline[..]);
            }
        }
    }
    targets.retain(|outline, _| renumbered.contains(outline));
    targets
}

fn outlines<'n>(names: &'n [Option<Name<'_>>]) -> Vec<Option<&'n [&'n str]>> {
    names.iter().map(|name| name.as_ref().map(|name| &name.outline[..])).collect()
}

fn add_rules<'a>(family: &Family<'_, 'a>, sides: &Sides<'_>, rules: &mut Vec<Rule<'a>>) {
    if let Some(rule) = family.rule(sides) {
        rules.push(rule);
        return;
    }
    for share in family.split() {
        add_rules(&Family::new(share), sides, rules);
    }
}

struct Family<'d, 'a> {
    drafts: Vec<&'d Draft<'a>>,
    /// For each name, and each number in it, its value in each draft.
    table: Vec<Vec<Vec<&'a str>>>,
}

impl<'d, 'a> Family<'d, 'a> {
    fn new(drafts: Vec<&'d Draft<'a>>) -> Self {
        let empty_columns = |name: &Name<'_>| vec![Vec::new(); name.numbers.len()];
        let mut table: Vec<_> = drafts[0].names().map(empty_columns).collect();
        for draft in &drafts {
            for (columns, name) in table.iter_mut().zip(draft.names()) {
                for (column, number) in columns.iter_mut().zip(&name.numbers) {
                    column.push(*number);
                }
            }
        }
        Self { drafts, table }
    }

    /// The drafts by their value in the column that has the fewest, or each alone.
    fn split(&self) -> Vec<Vec<&'d Draft<'a>>> {
        let varying = self.table[0].iter().filter(|values| varies(values));
        let Some(values) = varying.min_by_key(|values| distinct(values).len()) else {
            return self.drafts.iter().map(|&draft| vec![draft]).collect();
        };
        let mut shares: IndexMap<&str, Vec<&Draft<'a>>> = IndexMap::new();
        for (value, &draft) in values.iter().zip(&self.drafts) {
            shares.entry(value).or_default().push(draft);
        }
        shares.into_values().collect()
    }

    /// One rule for the whole family, if there is one. There always is for a single draft.
    fn rule(&self, sides: &Sides<'_>) -> Option<Rule<'a>> {
        let first = self.drafts[0];
        let captures: Vec<&[&str]> =
            self.table[0].iter().filter(|values| varies(values)).map(Vec::as_slice).collect();
        if captures.len() > CAPTURES.len() {
            return None;
        }
        let row = |row: usize| captures.iter().map(|values| values[row]).collect();
        let instances: BTreeSet<Vec<&str>> = (0..self.drafts.len()).map(row).collect();
        if instances.len() < self.drafts.len() {
            return None;
        }

        let source_count = first.from.iter().flatten().count();
        let mut columns = Vec::new();
        for (index, values) in self.table.iter().enumerate() {
            columns.push(express(values, &captures, index < source_count)?);
        }
        let mut operations = first.operations.clone();
        if let Some(layers) = captures.first() {
            let names: Vec<_> = first.names().zip(&columns).collect();
            let (sources, targets) = names.split_at(source_count);
            let wanted = self.drafts.iter().map(|draft| draft.sources).sum::<usize>();
            let takes_only_its_own = |layers: Option<&IndexSet<&str>>| {
                let is_own =
                    |target| count_matches(target, &sides.targets, layers) <= self.drafts.len();
                count_matches(sources, &sides.sources, layers) == wanted
                    && targets.chunks(1).all(is_own)
            };
            if !takes_only_its_own(None) {
                let layers = distinct(layers);
                if !takes_only_its_own(Some(&layers)) {
                    return None;
                }
                operations.push(Operation::When(condition(&layers)?));
            }
        }

        let mut patterns = first.names().zip(&columns).map(|(name, row)| pattern(name, row));
        let mut fill = |names: &[Option<Name<'_>>]| {
            names.iter().map(|name| name.as_ref().and_then(|_| patterns.next())).collect()
        };
        Some(Rule { from: fill(&first.from), to: fill(&first.to), operations, instances })
    }
}

fn varies(values: &[&str]) -> bool {
    values.iter().any(|value| *value != values[0])
}

fn distinct<'a>(values: &[&'a str]) -> IndexSet<&'a str> {
    values.iter().copied().collect()
}

/// The value of digits that would be written the same way again.
fn plain_number(digits: &str) -> Option<i64> {
    let number = digits.parse::<u32>().ok()?;
    if number.to_string() == digits { Some(number.into()) } else { None }
}

/// One name's columns in terms of the captures. A source must have each of them, unshifted.
fn express<'a>(
    columns: &[Vec<&'a str>],
    captures: &[&[&str]],
    is_source: bool,
) -> Option<Vec<Column<'a>>> {
    let mut unused: Vec<usize> = (0..captures.len()).collect();
    let mut expressed = Vec::new();
    for values in columns {
        if !varies(values) {
            expressed.push(Column::Fixed(values[0]));
            continue;
        }
        let follows = |&capture: &usize| Some((capture, shift(captures[capture], values)?));
        let (capture, shift) = unused.iter().filter_map(follows).min_by_key(|(_, by)| by.abs())?;
        if is_source && shift != 0 {
            return None;
        }
        unused.retain(|&other| other != capture);
        expressed.push(Column::Captured { capture, shift });
    }
    if is_source && !unused.is_empty() { None } else { Some(expressed) }
}

/// What to add to each of `from` to get `to`, if it is always the same.
fn shift(from: &[&str], to: &[&str]) -> Option<i64> {
    if from == to {
        return Some(0);
    }
    let mut shifts = from.iter().zip(to).map(|(x, y)| Some(plain_number(y)? - plain_number(x)?));
    let first = shifts.next()??;
    if shifts.all(|shift| shift == Some(first)) { Some(first) } else { None }
}

/// How many tensors the names match, with the first capture among `layers` if given.
fn count_matches(
    names: &[(&Name<'_>, &Vec<Column<'_>>)],
    numbering: &Numbering<'_>,
    layers: Option<&IndexSet<&str>>,
) -> usize {
    let fits = |(column, number): (&Column<'_>, &&str)| match *column {
        Column::Fixed(fixed) => fixed == *number || fixed == STACKED,
        Column::Captured { capture, shift } => unshifted(number, shift).is_some_and(|value| {
            capture != 0 || layers.is_none_or(|layers| layers.contains(&*value))
        }),
    };
    let mut count = 0;
    for (name, columns) in names {
        let tensors = numbering.get(&name.outline[..]).into_iter().flatten();
        count += tensors.filter(|numbers| columns.iter().zip(**numbers).all(fits)).count();
    }
    count
}

/// The value of a capture that `shift` turns into `number`.
fn unshifted(number: &str, shift: i64) -> Option<Cow<'_, str>> {
    if shift == 0 {
        return Some(number.into());
    }
    let value = plain_number(number)? - shift;
    if value >= 0 { Some(value.to_string().into()) } else { None }
}

/// The `when` that keeps a rule to some layers. Fewer than three are plainer as rules of their own.
fn condition(layers: &IndexSet<&str>) -> Option<String> {
    let mut layers: Vec<i64> = layers.iter().map(|at| plain_number(at)).collect::<Option<_>>()?;
    layers.sort_unstable();
    let [first, _, .., last] = layers[..] else { return None };
    let layer = CAPTURES[0];
    Some(if last - first >= layers.len() as i64 {
        format!("{layer} in {layers:?}")
    } else if first == 0 {
        format!("{layer} <= {last}")
    } else {
        format!("{layer} >= {first} and {layer} <= {last}")
    })
}

fn pattern(name: &Name<'_>, columns: &[Column<'_>]) -> Pattern {
    let (mut text, mut ends) = (escape(name.outline[0]), [None; CAPTURES.len()]);
    for (column, after) in columns.iter().zip(&name.outline[1..]) {
        match *column {
            Column::Fixed(number) => text += number,
            Column::Captured { capture, shift } => {
                let variable = CAPTURES[capture];
                text += &match shift {
                    0 => format!("{{{variable}}}"),
                    1.. => format!("${{{variable} + {shift}}}"),
                    _ => format!("${{{variable} - {}}}", -shift),
                };
                ends[capture] = Some(text.len());
            }
        }
        text += &escape(after);
    }
    Pattern { text, ends }
}
