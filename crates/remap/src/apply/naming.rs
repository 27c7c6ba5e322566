//! A rule's names in one run: which tensors it takes, and what it calls the results.
//!
//! Most of a rule is evaluated once. What reads a capture is evaluated once for each value of it:
//! a `when`, a range, or a `${…}` in a name. Take this rule, for a model whose stages count from 1:
//!
//! ```toml
//! vars = { body = "'net.'" }
//! ranges = { s = "[1, 2, 3]" }
//! tensors."${body}stage{s}.{p:weight|bias}" = { to = "block${s - 1}.{p}", when = "s > 1" }
//! ```
//!
//! [`Naming::new`] makes patterns of the two names:
//!
//! 1. `${body}` reads no capture, so it becomes the text `net.`. `${s - 1}` has to wait for `s`, so
//!    a capture stands in for it: the target is `block{computed_0}.{p}`.
//! 2. What either side says of a capture is applied to both. `s` has a range, so it matches digits
//!    only, and `p` is `weight` or `bias` in the target too.
//! 3. Every capture of the target must be known from the source.
//!
//! Offered `net.stage2.bias`, [`Naming::matches`] binds `s = 2` and `p = bias`, and checks the
//! range and `s > 1`. [`Naming::fill`] then computes `computed_0 = 1`, which gives `block1.bias`.
//!
//! A reverse conversion has the two sides swapped. Now `block1.bias` binds `computed_0 = 1`, and
//! `s` is wanted. An expression cannot be solved in general, so it is tabulated: step 4 computes
//! `s - 1` for every `s` in the range, and a match looks `computed_0 = 1` up to find `s = 2`. That
//! is why such a capture needs an entry in `[ranges]`, unless the expression is a mere [`Shift`].
//!
//! To find missing tensors, [`Naming::combinations`] lists what the ranges and choices allow, here
//! six pairs of `s` and `p`. The `when` holds for four of them, and those four must be there.

use std::collections::{BTreeSet, HashMap};

use tensorferry_store::{Limit, Result};

use super::captures::{Numbers, PerCapture, only};
use super::scope::Scope;
use super::shift::Shift;
use crate::pattern::{Bindings, Kind, Pattern, escape, shown, size_of_bindings};
use crate::recipe::Text;
use crate::recipe::rule::{Rule, Side, Slot};

/// Begins the name of a capture that stands for a `${…}`.
const COMPUTED: &str = "computed_";

/// A rule that is switched on, with its patterns.
pub(super) struct Naming {
    pub(super) rule: Rule,
    pub(super) from: Vec<Slot<Pattern>>,
    pub(super) to: Vec<Slot<Pattern>>,
    /// What each capture may match, on either side.
    kinds: HashMap<String, Kind>,
    /// A range may read another capture, as when each layer has its own number of experts.
    ranges: HashMap<String, PerCapture<Numbers>>,
    /// The parts of `when` that read a capture.
    conditions: Vec<PerCapture<bool>>,
    optional: Option<PerCapture<bool>>,
    /// Each `${…}` that reads a capture, by the name that stands for it.
    computed: HashMap<String, PerCapture<String>>,
    /// By the slot of each source that has such a `${…}`: a table from what a name shows, such as
    /// `computed_0 = 1`, to the captures that give it, such as `s = 2`.
    solutions: HashMap<usize, HashMap<Bindings, Bindings>>,
    /// Those of the sources' `${…}` that shift a capture without a range, and so have no table.
    pub(super) shifts: HashMap<String, Shift>,
}

impl Naming {
    /// Whether a rule's `when` can hold for any value of its captures.
    pub(super) fn may_apply(rule: &Rule, scope: &Scope<'_>) -> Result<bool> {
        let captures = written_captures(rule);
        for condition in &rule.when {
            let reads = PerCapture::<bool>::new(condition, scope)?.captures;
            if reads.is_disjoint(&captures) && !scope.holds([condition])? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The caller has asked [`may_apply`](Self::may_apply), which covers the rest of the `when`.
    pub(super) fn new(rule: Rule, scope: &Scope<'_>) -> Result<Self> {
        let captures = written_captures(&rule);
        let mut computed = HashMap::new();
        let from = patterns_of(&rule.from, &captures, &mut computed, scope)?;
        let to = patterns_of(&rule.to, &captures, &mut computed, scope)?;
        let mut conditions = Vec::new();
        for condition in &rule.when {
            conditions.push(PerCapture::new(condition, scope)?);
        }
        conditions.retain(|condition| !condition.captures.is_disjoint(&captures));
        let optional =
            rule.optional.as_ref().map(|expr| PerCapture::new(expr, scope)).transpose()?;

        let (kinds, ranges, solutions, shifts) = Default::default();
        let mut naming = Self {
            rule,
            from,
            to,
            kinds,
            ranges,
            conditions,
            optional,
            computed,
            solutions,
            shifts,
        };
        naming.constrain_captures(scope)?;
        naming.check_captures()?;
        naming.find_shifts(scope)?;
        naming.solve_sources(scope)?;
        Ok(naming)
    }

    /// The prefix that its group gives its sources.
    pub(super) fn prefix(&self, scope: &Scope<'_>) -> Result<Pattern> {
        pattern_of(
            &self.rule.from.prefix,
            &written_captures(&self.rule),
            &mut HashMap::new(),
            scope,
        )
    }

    /// What one pattern says of a capture holds in all of them, and so in both directions.
    fn constrain_captures(&mut self, scope: &Scope<'_>) -> Result<()> {
        let stacked = [self.rule.from.stacked(), self.rule.to.stacked()];
        for (name, kind) in
            patterns(&self.from).chain(patterns(&self.to)).flat_map(Pattern::captures)
        {
            let known = self.kinds.entry(name.to_owned()).or_insert(Kind::Segment);
            let range = scope.section.ranges.get(name);
            // A range and a stack both count, so they want a number.
            if range.is_some() || stacked.contains(&Some(name)) {
                *known = Kind::Digits;
            } else if *kind != Kind::Segment {
                *known = kind.clone();
            }
            if let Some(range) = range {
                self.ranges.insert(name.to_owned(), PerCapture::new(range, scope)?);
            }
        }
        for slot in self.from.iter_mut().chain(&mut self.to) {
            if let Slot::Name(pattern) = slot {
                pattern.constrain(|name| self.kinds.get(name).cloned());
            }
        }
        Ok(())
    }

    /// The captures that a name of this pattern tells, directly or through a `${…}`.
    fn told_by<'p>(&'p self, pattern: &'p Pattern) -> Vec<&'p str> {
        let mut told = Vec::new();
        for (name, _) in pattern.captures() {
            match self.computed.get(name) {
                Some(computed) => told.extend(computed.captures.iter().map(String::as_str)),
                None => told.push(name),
            }
        }
        // A `${…}` may also read an undefined name, which is reported when it is evaluated.
        told.retain(|name| self.kinds.contains_key(*name));
        told
    }

    /// The captures of the first source, or of a constant's target, without the stacked one.
    pub(super) fn instance_captures(&self) -> Vec<&str> {
        let first = patterns(&self.from).chain(patterns(&self.to)).next();
        let mut captures = first.map(|pattern| self.told_by(pattern)).unwrap_or_default();
        captures.retain(|&name| Some(name) != self.rule.from.stacked());
        captures
    }

    /// Fails unless the sources' names say all that the targets' names need.
    fn check_captures(&self) -> Result<()> {
        let (joined, parted) = (self.rule.from.stacked(), self.rule.to.stacked());
        let is_bound = |name: &str| match self.from.is_empty() {
            // A constant is made for every value of its ranges.
            true => self.ranges.contains_key(name),
            false => patterns(&self.from).all(|from| self.told_by(from).contains(&name)),
        };
        let mut used: Vec<&Pattern> = patterns(&self.to).collect();
        // The sources of a concatenation are paired by their captures, so each must have them all.
        if !self.to.is_empty() && joined.is_none() {
            used.extend(patterns(&self.from));
        }
        for name in used.into_iter().flat_map(|pattern| self.told_by(pattern)) {
            // Unstacking makes up its capture, and stacking uses its own up.
            if Some(name) == parted || is_bound(name) && Some(name) != joined {
                continue;
            }
            let problem = match self.rule.is_inverse {
                true => "this rule has no inverse: its target lacks",
                false => "not every source captures",
            };
            let message = format!("{problem} `{}`", shown(name));
            return Err(self.rule.place.error(message, "use the same captures on both sides"));
        }
        for (capture, side) in [(joined, &self.from), (parted, &self.to)] {
            if let Some(name) = capture
                && patterns(side).any(|pattern| !self.told_by(pattern).contains(&name))
            {
                let message = format!("there is no `{{{name}}}` to stack over");
                return Err(self.rule.place.error(message, "name a capture"));
            }
        }
        Ok(())
    }

    fn find_shifts(&mut self, scope: &Scope<'_>) -> Result<()> {
        for (name, _) in patterns(&self.from).flat_map(Pattern::captures) {
            if let Some(computed) = self.computed.get(name)
                && let Some(capture) = computed.captures.first()
                && !self.is_closed(capture, scope)?
                && let Some(shift) = Shift::of(computed, scope)?
            {
                self.shifts.insert(name.to_owned(), shift);
            }
        }
        Ok(())
    }

    /// Fills [`solutions`](Self::solutions), by trying every value that the ranges allow.
    fn solve_sources(&mut self, scope: &Scope<'_>) -> Result<()> {
        for (slot, from) in self.from.iter().enumerate() {
            let Some(pattern) = from.name() else { continue };
            let matched: BTreeSet<String> =
                pattern.captures().map(|(name, _)| name.into()).collect();
            let mut unknown = self.told_by(pattern);
            unknown.retain(|name| self.is_read_by_computed(name, &matched));
            if unknown.is_empty() {
                continue;
            }
            let mut table = HashMap::new();
            for bindings in self.combinations(vec![Bindings::new()], &unknown, scope)? {
                if let Some(open) = unknown.iter().find(|name| bindings.get(**name).is_none()) {
                    let message = format!("`{{{open}}}` cannot be found from a computed name");
                    return Err(self.rule.place.error(message, "give it an entry in `[ranges]`"));
                }
                let visible = only(&self.with_computed(pattern, &bindings, scope)?, &matched);
                table.insert(visible, bindings);
            }
            self.solutions.insert(slot, table);
        }
        Ok(())
    }

    fn is_read_by_computed(&self, capture: &str, among: &BTreeSet<String>) -> bool {
        let tabulated = among.iter().filter(|name| !self.shifts.contains_key(*name));
        let mut computed = tabulated.filter_map(|name| self.computed.get(name));
        computed.any(|computed| computed.captures.contains(capture))
    }

    /// The numbers that `capture` may be, beside `bindings`.
    pub(super) fn numbers(
        &self,
        capture: &str,
        bindings: &Bindings,
        scope: &Scope<'_>,
    ) -> Result<Numbers> {
        match self.ranges.get(capture) {
            Some(range) if range.is_settled(bindings, &self.kinds) => {
                range.get(bindings, scope, |expr| scope.eval_as(expr, Numbers::from_value))
            }
            _ => Ok(Numbers::Any),
        }
    }

    /// Whether the values of `capture` are all known beforehand.
    pub(super) fn is_closed(&self, capture: &str, scope: &Scope<'_>) -> Result<bool> {
        if capture.starts_with(COMPUTED) {
            return Ok(true);
        }
        // Such a range cannot be evaluated yet, but will be known for each earlier capture.
        if self.ranges.get(capture).is_some_and(|range| !range.captures.is_empty()) {
            return Ok(true);
        }
        let is_ranged = !matches!(self.numbers(capture, &Bindings::new(), scope)?, Numbers::Any);
        Ok(is_ranged || matches!(self.kinds.get(capture), Some(Kind::OneOf(_))))
    }

    /// Each of `starts` with every value of those `captures` that have a range or choices.
    pub(super) fn combinations(
        &self,
        starts: Vec<Bindings>,
        captures: &[&str],
        scope: &Scope<'_>,
    ) -> Result<Vec<Bindings>> {
        let limit = |count: usize| {
            let checked = scope.inputs.limits.check(Limit::Tensors, count as u64);
            checked.map_err(|error| self.rule.place.blame(error))
        };
        let mut all = starts;
        for (place, &name) in captures.iter().enumerate() {
            if captures[..place].contains(&name) {
                continue;
            }
            let mut longer = Vec::new();
            for bindings in &all {
                let values: Vec<String> =
                    match (self.numbers(name, bindings, scope)?, &self.kinds[name]) {
                        (Numbers::Below(count), _) => {
                            // Before the list is made, since the count comes from a config.
                            limit(count.saturating_mul(all.len()))?;
                            (0..count).map(|number| number.to_string()).collect()
                        }
                        (Numbers::Listed(numbers), _) => {
                            numbers.iter().map(usize::to_string).collect()
                        }
                        (Numbers::Any, Kind::OneOf(choices)) => choices.clone(),
                        // Only the input can tell its values, so it stays unbound.
                        (Numbers::Any, _) => {
                            longer.push(bindings.clone());
                            continue;
                        }
                    };
                limit(values.len().saturating_mul(all.len()))?;
                for value in values {
                    let bindings = bindings.with(name.to_owned(), value);
                    let counted = scope.count_memory(size_of_bindings(&bindings));
                    counted.map_err(|error| self.rule.place.blame(error))?;
                    longer.push(bindings);
                }
            }
            all = longer;
        }
        Ok(all)
    }

    /// Whether its `when` holds; `None` if that depends on a capture that `bindings` lack.
    pub(super) fn applies(&self, bindings: &Bindings, scope: &Scope<'_>) -> Result<Option<bool>> {
        for condition in &self.conditions {
            if !condition.is_settled(bindings, &self.kinds) {
                return Ok(None);
            }
            if !condition.holds(bindings, scope)? {
                return Ok(Some(false));
            }
        }
        Ok(Some(true))
    }

    /// Whether the tensors for `bindings` may be absent; `None` if that depends on other captures.
    pub(super) fn is_optional(
        &self,
        bindings: &Bindings,
        scope: &Scope<'_>,
    ) -> Result<Option<bool>> {
        match &self.optional {
            None => Ok(Some(false)),
            Some(optional) if !optional.is_settled(bindings, &self.kinds) => Ok(None),
            Some(optional) => optional.holds(bindings, scope).map(Some),
        }
    }

    /// The slot that a source called `name` fills, and its captures.
    pub(super) fn matches(
        &self,
        name: &str,
        scope: &Scope<'_>,
    ) -> Result<Option<(usize, Bindings)>> {
        for (slot, from) in self.from.iter().enumerate() {
            let Some(pattern) = from.name() else { continue };
            let found = pattern.matches(name, &scope.inputs.limits);
            let Some(found) = found.map_err(|error| self.rule.place.blame(error))? else {
                continue;
            };
            let Some(bindings) = self.solved(slot, found) else { continue };
            if self.is_in_range(pattern, &bindings, scope)?
                && self.applies(&bindings, scope)? != Some(false)
            {
                return Ok(Some((slot, bindings)));
            }
        }
        Ok(None)
    }

    /// Replaces what a source's `${…}` matched by the captures that give it.
    fn solved(&self, slot: usize, mut found: Bindings) -> Option<Bindings> {
        for (name, shift) in &self.shifts {
            let Some(shown) = found.get(name) else { continue };
            let value = shift.undo(shown)?;
            found.retain(|other| other != name);
            // A name may tell one capture twice.
            if found.insert(shift.capture.clone(), value.clone()).is_some_and(|it| it != value) {
                return None;
            }
        }
        let Some(table) = self.solutions.get(&slot) else { return Some(found) };
        // Every row has the same captures.
        let visible: BTreeSet<String> = table.keys().next()?.keys().cloned().collect();
        let solution = table.get(&only(&found, &visible))?;
        found.retain(|name| !self.computed.contains_key(name));
        for (name, value) in solution.keys().zip(solution.values()) {
            found.insert(name.clone(), value.clone());
        }
        Some(found)
    }

    fn is_in_range(
        &self,
        pattern: &Pattern,
        bindings: &Bindings,
        scope: &Scope<'_>,
    ) -> Result<bool> {
        // In the pattern's order, so that a range is evaluated only for earlier captures that fit.
        for (name, _) in pattern.captures() {
            if let Some(digits) = bindings.get(name)
                && !self.numbers(name, bindings, scope)?.contains(digits)
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The name that `pattern` gives for `bindings`. A capture that they lack is shown as such.
    pub(super) fn fill(
        &self,
        pattern: &Pattern,
        bindings: &Bindings,
        scope: &Scope<'_>,
    ) -> Result<String> {
        let name = match self.computed.is_empty() {
            true => pattern.fill(bindings),
            false => pattern.fill(&self.with_computed(pattern, bindings, scope)?),
        };
        scope.count_memory(name.len())?;
        Ok(name)
    }

    /// `bindings`, and the value of each `${…}` in `pattern` that they settle.
    fn with_computed(
        &self,
        pattern: &Pattern,
        bindings: &Bindings,
        scope: &Scope<'_>,
    ) -> Result<Bindings> {
        let mut all = bindings.clone();
        for (name, _) in pattern.captures() {
            if let Some(computed) = self.computed.get(name)
                && computed.is_settled(bindings, &self.kinds)
            {
                all.insert(
                    name.to_owned(),
                    computed.get(bindings, scope, |expr| scope.piece(expr))?,
                );
            }
        }
        Ok(all)
    }

    /// The new name for `name`, if the rule takes it.
    pub(super) fn rename(&self, name: &str, scope: &Scope<'_>) -> Result<Option<String>> {
        match (self.matches(name, scope)?, patterns(&self.to).next()) {
            (Some((_, bindings)), Some(to)) => self.fill(to, &bindings, scope).map(Some),
            _ => Ok(None),
        }
    }
}

pub(super) fn patterns(slots: &[Slot<Pattern>]) -> impl Iterator<Item = &Pattern> {
    slots.iter().filter_map(Slot::name)
}

/// The named captures in a rule's text, which can be told without evaluating any of it.
pub(super) fn written_captures(rule: &Rule) -> BTreeSet<String> {
    let mut captures = BTreeSet::new();
    for (literal, _) in rule.from.names().chain(rule.to.names()).flat_map(|text| &text.pieces) {
        let inside_braces = literal.split('{').skip(1);
        captures.extend(
            inside_braces.filter_map(|rest| rest.split(['}', ':']).next()).map(String::from),
        );
    }
    captures.remove("");
    captures
}

fn patterns_of(
    side: &Side,
    captures: &BTreeSet<String>,
    computed: &mut HashMap<String, PerCapture<String>>,
    scope: &Scope<'_>,
) -> Result<Vec<Slot<Pattern>>> {
    let resolve = |slot: &Slot<Text>| match slot {
        Slot::Name(text) => pattern_of(text, captures, computed, scope).map(Slot::Name),
        Slot::Fill(value) => Ok(Slot::Fill(*value)),
    };
    side.slots.iter().map(resolve).collect()
}

/// Adds each `${…}` that reads one of `captures` to `computed`, and evaluates the others.
fn pattern_of(
    text: &Text,
    captures: &BTreeSet<String>,
    computed: &mut HashMap<String, PerCapture<String>>,
    scope: &Scope<'_>,
) -> Result<Pattern> {
    let rendered = scope.render(text, |expr| {
        let piece = PerCapture::new(expr, scope)?;
        if piece.captures.is_disjoint(captures) {
            return Ok(escape(&scope.piece(expr)?));
        }
        let name = format!("{COMPUTED}{}", computed.len());
        computed.insert(name.clone(), piece);
        Ok(format!("{{{name}}}"))
    })?;
    Pattern::parse(&rendered).map_err(|error| text.place.blame(error))
}
