//! Which rule takes which tensor, and which tensors a rule wanted and did not get.
//!
//! [`distribute`] offers each tensor to each rule. A rule sorts what it takes into instances, one
//! for each value of its captures: a rule that concatenates `{i}.q`, `{i}.k` and `{i}.v` has an
//! instance for each layer, with up to three sources. Afterwards, [`Matched::lacking`] names the
//! sources that an instance is short of, and [`unmatched`] those of the instances that never began.

use std::collections::{BTreeSet, HashMap, HashSet};

use indexmap::IndexMap;
use tensorferry_store::{Limit, Result, Tensor};

use super::captures::{Numbers, only};
use super::naming::{Naming, patterns};
use super::queries::is_zero;
use super::renames::Renames;
use super::scope::Scope;
use crate::inputs::MAIN;
use crate::pattern::Bindings;
use crate::recipe::rule::Claim;
use crate::small_map::SmallMap;

/// A rule, and the tensors that it has taken.
pub(super) struct Matched {
    pub(super) naming: Naming,
    /// By the captures, less the one that is stacked over.
    pub(super) instances: IndexMap<Bindings, Instance>,
    /// What a rule without a target took. Names that differ only in a spelling share an instance.
    pub(super) dropped: Vec<String>,
}

/// The sources of one application of a rule.
pub(super) struct Instance {
    /// The first source's place in its input, which orders the output.
    pub(super) position: usize,
    /// By slot, or by the index along the stack.
    pub(super) sources: SmallMap<usize, (String, Tensor)>,
}

impl Matched {
    /// A rule that has taken nothing yet. A constant has its instances from the start.
    pub(super) fn new(naming: Naming, scope: &Scope<'_>) -> Result<Self> {
        let mut instances = IndexMap::new();
        if naming.from.is_empty() {
            let captures = naming.instance_captures();
            for bindings in naming.combinations(vec![Bindings::new()], &captures, scope)? {
                if naming.applies(&bindings, scope)? != Some(false) {
                    let last = Instance { position: usize::MAX, sources: SmallMap::new() };
                    instances.insert(bindings, last);
                }
            }
        }
        Ok(Self { naming, instances, dropped: Vec::new() })
    }

    fn is_drop(&self) -> bool {
        self.naming.to.is_empty()
    }

    fn take(&mut self, found: (usize, Bindings), source: &Source<'_>) -> Result<()> {
        let (mut slot, mut bindings) = found;
        // A stack's tensors belong to one instance, in which the capture's number is their slot.
        if let Some(capture) = self.naming.rule.from.stacked() {
            slot =
                bindings.get(capture).and_then(|digits| digits.parse().ok()).unwrap_or(usize::MAX);
            bindings.retain(|name| name != capture);
        }
        let (name, is_drop) = (source.name.to_owned(), self.is_drop());
        let fresh = Instance { position: source.position, sources: SmallMap::new() };
        let instance = self.instances.entry(bindings).or_insert(fresh);
        if is_drop {
            self.dropped.push(name);
        } else if let Some((other, _)) =
            instance.sources.insert(slot, (name, source.tensor.clone()))
        {
            let message = format!("`{other}` and `{}` would get the same name", source.name);
            return Err(self.naming.rule.place.error(message, "exclude one of them"));
        }
        Ok(())
    }

    /// The sources that the instance for `bindings` lacks.
    pub(super) fn lacking(&self, bindings: &Bindings, scope: &Scope<'_>) -> Result<Vec<String>> {
        let naming = &self.naming;
        let sources = self.instances.get(bindings).map(|instance| &instance.sources);
        let is_absent = |slot: usize| sources.is_none_or(|sources| sources.get(&slot).is_none());
        let mut lacking = Vec::new();
        let Some(capture) = naming.rule.from.stacked() else {
            for (slot, from) in naming.from.iter().enumerate() {
                if let (Some(pattern), true) = (from.name(), is_absent(slot)) {
                    lacking.push(naming.fill(pattern, bindings, scope)?);
                }
            }
            return Ok(lacking);
        };

        // Without a range, only a hole below the last index can be known to be one.
        let last_seen = sources.and_then(|sources| sources.keys().next_back());
        let indexes: Box<dyn Iterator<Item = usize>> =
            match naming.numbers(capture, bindings, scope)? {
                Numbers::Below(count) => Box::new(0..count),
                Numbers::Listed(numbers) => Box::new((0..numbers.len()).map(move |at| numbers[at])),
                Numbers::Any => Box::new(0..=last_seen.copied().unwrap_or(0)),
            };
        scope.inputs.limits.check(Limit::Tensors, indexes.size_hint().0 as u64)?;
        for index in indexes.filter(|&index| is_absent(index)) {
            let bindings = bindings.with(capture.to_owned(), index.to_string());
            for pattern in patterns(&naming.from) {
                lacking.push(naming.fill(pattern, &bindings, scope)?);
            }
        }
        Ok(lacking)
    }
}

/// A tensor of an input.
struct Source<'a> {
    name: &'a str,
    tensor: Tensor,
    position: usize,
}

/// Gives each of an input's tensors to its rules, and returns the names that were taken.
pub(super) fn distribute<'a>(
    rules: &mut [Matched],
    input: &str,
    renames: &Renames,
    scope: &Scope<'a>,
) -> Result<Vec<&'a str>> {
    let Some(store) = scope.inputs.store(input) else { return Ok(Vec::new()) };
    let mut rules: Vec<&mut Matched> =
        rules.iter_mut().filter(|rule| rule.naming.rule.input == input).collect();
    // The sort is stable, so the fallbacks keep their order.
    rules.sort_by_key(|rule| rule.naming.rule.claim == Claim::Fallback);
    let mut taken = Vec::new();
    for (position, name) in store.names().enumerate() {
        let source = Source { name, tensor: store.tensor(name)?, position };
        let known_as = if input == MAIN { renames.source(name, scope)? } else { name.into() };
        if offer(&source, &known_as, &mut rules, scope)? {
            taken.push(name);
        }
    }
    Ok(taken)
}

/// Returns whether any rule took the tensor.
fn offer(
    source: &Source<'_>,
    name: &str,
    rules: &mut [&mut Matched],
    scope: &Scope<'_>,
) -> Result<bool> {
    let (mut owner, mut is_taken) = (None::<usize>, false);
    for index in 0..rules.len() {
        let rule = &rules[index].naming.rule;
        if rule.claim == Claim::Fallback && owner.is_some() {
            break;
        }
        if rule.rank.is_some_and(|rank| rank != source.tensor.shape().len()) {
            continue;
        }
        let Some(found) = rules[index].naming.matches(name, scope)? else { continue };
        if rule.wants_zeros && !is_zero(&source.tensor)? {
            continue;
        }
        // Two drops of one tensor agree, so they may overlap.
        if rule.claim != Claim::Copy
            && let Some(first) = owner.replace(index)
            && !(rules[first].is_drop() && rules[index].is_drop())
        {
            let other = rules[first].naming.rule.place.location();
            let message = format!("`{}` matches this rule and the one at {other}", source.name);
            let help = "narrow one of them, or mark the wider one `fallback = true`";
            return Err(rule.place.error(message, help));
        }
        rules[index].take(found, source)?;
        is_taken = true;
    }
    Ok(is_taken)
}

/// The tensors that rules require and that no instance stands for.
///
/// A rule is required for each value of its ranges and choices, and in each layer in which another
/// rule of its group matched, wherever its `when` holds.
pub(super) fn unmatched(rules: &[Matched], scope: &Scope<'_>) -> Result<Vec<String>> {
    // First, the layers that each group has met. They stand in for a range that is not given.
    let mut groups = Vec::new();
    let mut layers: HashMap<(&str, String), BTreeSet<Bindings>> = HashMap::new();
    for rule in rules {
        let (group, open) = group_of(&rule.naming, scope)?;
        let seen = rule.instances.keys().map(|bindings| only(bindings, &open));
        layers.entry(group.clone()).or_default().extend(seen);
        groups.push(group);
    }

    let mut missing = Vec::new();
    for (rule, group) in rules.iter().zip(groups) {
        let naming = &rule.naming;
        if naming.from.is_empty()
            || rule.is_drop()
            || naming.is_optional(&Bindings::new(), scope)? == Some(true)
        {
            continue;
        }
        let mut starts: Vec<Bindings> = layers[&group].iter().cloned().collect();
        if starts.is_empty() {
            starts.push(Bindings::new());
        }
        let wanted = naming.combinations(starts, &naming.instance_captures(), scope)?;
        // A capture with no range and no choices is not in `wanted`, and any value of it will do.
        let keys = wanted.first().into_iter().flat_map(Bindings::keys).cloned().collect();
        let found: HashSet<Bindings> =
            rule.instances.keys().map(|seen| only(seen, &keys)).collect();
        for bindings in wanted.iter().filter(|bindings| !found.contains(bindings)) {
            if naming.applies(bindings, scope)? == Some(true)
                && naming.is_optional(bindings, scope)? == Some(false)
            {
                missing.extend(rule.lacking(bindings, scope)?);
                scope.inputs.limits.check(Limit::Tensors, missing.len() as u64)?;
            }
        }
    }
    Ok(missing)
}

/// What tells a rule's group from others, and the captures of its prefix that only the input gives.
fn group_of<'r>(
    naming: &'r Naming,
    scope: &Scope<'_>,
) -> Result<((&'r str, String), BTreeSet<String>)> {
    let prefix = naming.prefix(scope)?;
    let (mut open, mut shifts) = (BTreeSet::new(), Bindings::new());
    for (name, _) in prefix.captures() {
        if let Some(shift) = naming.shifts.get(name) {
            open.insert(shift.capture.clone());
            // Prefixes that differ only in their shifts are of different groups.
            shifts.insert(name.to_owned(), format!("{{{}{:+}}}", shift.capture, shift.by));
        } else if !naming.is_closed(name, scope)? {
            open.insert(name.to_owned());
        }
    }
    Ok(((&naming.rule.input, prefix.fill(&shifts)), open))
}
