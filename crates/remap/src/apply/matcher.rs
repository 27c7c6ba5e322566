//! Which rule takes which tensor, and which tensors a rule wanted and did not get.

use std::collections::{BTreeSet, HashMap, HashSet};

use indexmap::IndexMap;
use tensorferry_store::{Error, Limit, Result, Tensor};

use super::scope::Scope;
use crate::expr::Val;
use crate::pattern::{Bindings, Kind, Pattern, shown, size_of_bindings};
use crate::recipe::Text;
use crate::recipe::rule::{Claim, Rule, Seam, Slot};
use crate::small_map::SmallMap;

/// A rule that is switched on, with its patterns resolved and what they matched.
pub(super) struct Active {
    pub(super) rule: Rule,
    pub(super) from: Vec<Slot<Pattern>>,
    pub(super) to: Vec<Slot<Pattern>>,
    /// The size of each ranged capture.
    ranges: HashMap<String, usize>,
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

fn stacked(seam: &Option<Seam>) -> Option<&str> {
    if let Some(Seam::Capture(name)) = seam { Some(name) } else { None }
}

fn patterns(slots: &[Slot<Pattern>]) -> impl Iterator<Item = &Pattern> {
    slots.iter().filter_map(Slot::name)
}

impl Active {
    pub(super) fn new(rule: Rule, scope: &Scope<'_>) -> Result<Self> {
        let resolve = |slots: &[Slot<Text>]| -> Result<Vec<_>> {
            let resolve = |slot: &Slot<Text>| match slot {
                Slot::Name(text) => scope.pattern(text).map(Slot::Name),
                Slot::Fill(value) => Ok(Slot::Fill(*value)),
            };
            slots.iter().map(resolve).collect()
        };
        let (mut from, mut to) = (resolve(&rule.from)?, resolve(&rule.to)?);

        // What one pattern says of a capture holds in all of them, and so in both directions.
        let (mut kinds, mut ranges) = (HashMap::new(), HashMap::new());
        for (name, kind) in patterns(&from).chain(patterns(&to)).flat_map(Pattern::captures) {
            let range = scope.section.ranges.get(name);
            if let Some(count) = range {
                let count = scope.eval_as(count, |count| {
                    if let Val::Null(None) = count { Ok(None) } else { count.as_int().map(Some) }
                })?;
                ranges.extend(count.map(|count| (name.to_owned(), count)));
            }
            if range.is_some() || [&rule.join, &rule.part].map(stacked).contains(&Some(name)) {
                kinds.insert(name.to_owned(), Kind::Digits);
            } else if *kind != Kind::Segment {
                kinds.insert(name.to_owned(), kind.clone());
            }
        }
        for slot in from.iter_mut().chain(&mut to) {
            if let Slot::Name(pattern) = slot {
                pattern.constrain(|name| kinds.get(name).cloned());
            }
        }
        let active =
            Self { rule, from, to, ranges, instances: IndexMap::new(), dropped: Vec::new() };
        active.check_captures(scope.recipe.inverted.is_some())?;
        Ok(active)
    }

    fn check_captures(&self, reversed: bool) -> Result<()> {
        let (joined, parted) = (stacked(&self.rule.join), stacked(&self.rule.part));
        let bound = |name: &str| {
            Some(name) != joined
                && !self.from.is_empty()
                && patterns(&self.from).all(|from| from.has_capture(name))
        };
        let used = patterns(&self.to)
            .chain(patterns(&self.from).filter(|_| !self.to.is_empty() && joined.is_none()));
        if let Some((name, _)) =
            used.flat_map(Pattern::captures).find(|(name, _)| !bound(name) && Some(*name) != parted)
        {
            let problem = if reversed {
                "this rule has no inverse: its target lacks"
            } else {
                "not every source captures"
            };
            return Err(self.rule.place.error(
                format!("{problem} `{}`", shown(name)),
                "use the same captures on both sides",
            ));
        }
        for (capture, side) in [(joined, &self.from), (parted, &self.to)] {
            if let Some(name) =
                capture.filter(|name| patterns(side).any(|pattern| !pattern.has_capture(name)))
            {
                return Err(self
                    .rule
                    .place
                    .error(format!("there is no `{{{name}}}` to stack over"), "name a capture"));
            }
        }
        Ok(())
    }

    /// The slot that `name` fills, and the captures.
    fn matches(
        &self,
        name: &str,
        tensor: &Tensor,
        scope: &Scope<'_>,
    ) -> Result<Option<(usize, Bindings)>> {
        if self.rule.rank.is_some_and(|rank| rank != tensor.shape().len()) {
            return Ok(None);
        }
        for (slot, pattern) in
            self.from.iter().enumerate().filter_map(|(slot, from)| Some((slot, from.name()?)))
        {
            let found = pattern
                .matches(name, &scope.inputs.limits)
                .map_err(|error| self.rule.place.blame(error))?;
            let Some(mut bindings) = found else { continue };
            let index = |capture: &str| {
                bindings.get(capture).map(|digits| digits.parse().unwrap_or(usize::MAX))
            };
            if self
                .ranges
                .iter()
                .any(|(capture, &count)| index(capture).is_some_and(|index| index >= count))
            {
                continue;
            }
            let slot = stacked(&self.rule.join).and_then(index).unwrap_or(slot);
            bindings.retain(|capture| Some(capture.as_str()) != stacked(&self.rule.join));
            return Ok(Some((slot, bindings)));
        }
        Ok(None)
    }

    fn add(
        &mut self,
        (slot, bindings): (usize, Bindings),
        position: usize,
        name: &str,
        tensor: &Tensor,
    ) -> Result<()> {
        let instance = self
            .instances
            .entry(bindings)
            .or_insert(Instance { position, sources: SmallMap::new() });
        if self.to.is_empty() {
            self.dropped.push(name.to_owned());
        } else if let Some((other, _)) =
            instance.sources.insert(slot, (name.to_owned(), tensor.clone()))
        {
            let message = format!("`{other}` and `{name}` would get the same name");
            return Err(self.rule.place.error(message, "exclude one of them"));
        }
        Ok(())
    }

    /// The sources that an instance lacks.
    pub(super) fn lacking(
        &self,
        bindings: &Bindings,
        instance: Option<&Instance>,
        scope: &Scope<'_>,
    ) -> Result<Vec<String>> {
        let present =
            |slot: usize| instance.is_some_and(|instance| instance.sources.get(&slot).is_some());
        let Some(capture) = stacked(&self.rule.join) else {
            let absent = self.from.iter().enumerate().filter(|(slot, _)| !present(*slot));
            return absent
                .filter_map(|(_, from)| Some(scope.fill(from.name()?, bindings)))
                .collect();
        };
        let seen = instance
            .and_then(|instance| instance.sources.keys().next_back())
            .map(|last| last.saturating_add(1));
        let count = self.ranges.get(capture).copied().or(seen).unwrap_or(1);
        scope.inputs.limits.check(Limit::Tensors, count as u64)?;
        let with = |index: usize| bindings.with(capture.to_owned(), index.to_string());
        let absent = (0..count).filter(|&index| !present(index));
        absent
            .flat_map(|index| patterns(&self.from).map(move |from| scope.fill(from, &with(index))))
            .collect()
    }
}

/// Gives each of an input's tensors to its rules, and returns the names that were taken.
pub(super) fn distribute<'a>(
    rules: &mut [Active],
    input: &str,
    scope: &Scope<'a>,
) -> Result<Vec<&'a str>> {
    let Some(store) = scope.inputs.store(input) else { return Ok(Vec::new()) };
    let mut rules: Vec<&mut Active> =
        rules.iter_mut().filter(|active| active.rule.input == input).collect();
    rules.sort_by_key(|active| active.rule.claim == Claim::Fallback);
    let mut taken = Vec::new();
    for (position, name) in store.names().enumerate() {
        let tensor = store.tensor(name)?;
        let (mut owner, mut copied) = (None::<usize>, false);
        for index in 0..rules.len() {
            let claim = rules[index].rule.claim;
            if claim == Claim::Fallback && owner.is_some() {
                break;
            }
            let Some(found) = rules[index].matches(name, &tensor, scope)? else { continue };
            copied |= claim == Claim::Copy;
            if claim != Claim::Copy
                && let Some(first) = owner.replace(index)
                && !(rules[first].to.is_empty() && rules[index].to.is_empty())
            {
                let message = format!(
                    "`{name}` matches this rule and the one at {}",
                    rules[first].rule.place.location()
                );
                return Err(rules[index].rule.place.error(
                    message,
                    "narrow one of them, or mark the wider one `fallback = true`",
                ));
            }
            rules[index].add(found, position, name, &tensor)?;
        }
        taken.extend((owner.is_some() || copied).then_some(name));
    }
    Ok(taken)
}

/// The tensors that rules require and that no instance stands for. A rule is required for each value of its
/// ranges and choices, and in each layer in which another rule of its group matched.
pub(super) fn unmatched(rules: &[Active], scope: &Scope<'_>) -> Result<Vec<String>> {
    let project = |bindings: &Bindings, keys: &BTreeSet<&str>| -> Bindings {
        keys.iter().filter_map(|&key| Some((key.to_owned(), bindings.get(key)?.clone()))).collect()
    };
    let prefixes = rules
        .iter()
        .map(|active| scope.pattern(&active.rule.group[0]))
        .collect::<Result<Vec<_>>>()?;
    let group_of =
        |index: usize| (&rules[index].rule.input, prefixes[index].fill(&Bindings::new()));
    let mut layers: HashMap<_, BTreeSet<Bindings>> = HashMap::new();
    for (index, active) in rules.iter().enumerate() {
        let open = prefixes[index].captures().filter(|(name, kind)| {
            !active.ranges.contains_key(*name) && !matches!(kind, Kind::OneOf(_))
        });
        let keys = open.map(|(name, _)| name).collect();
        layers
            .entry(group_of(index))
            .or_default()
            .extend(active.instances.keys().map(|bindings| project(bindings, &keys)));
    }

    let mut missing = Vec::new();
    for (index, active) in rules.iter().enumerate() {
        let Some(first) = patterns(&active.from).next().filter(|_| !active.to.is_empty()) else {
            continue;
        };
        if active.rule.optional.is_some() && scope.holds(&active.rule.optional)? {
            continue;
        }
        let mut wanted: Vec<Bindings> = layers[&group_of(index)].iter().cloned().collect();
        wanted.resize_with(wanted.len().max(1), Bindings::new);
        for (name, kind) in
            first.captures().filter(|(name, _)| Some(*name) != stacked(&active.rule.join))
        {
            let check = |count: usize| {
                scope.inputs.limits.check(
                    Limit::Tensors,
                    count.saturating_mul(wanted.len()).saturating_add(missing.len()) as u64,
                )
            };
            let values = match (active.ranges.get(name), kind) {
                (Some(&count), _) => {
                    check(count).map(|()| (0..count).map(|index| index.to_string()).collect())
                }
                (None, Kind::OneOf(choices)) => check(choices.len()).map(|()| choices.clone()),
                _ => continue,
            };
            let values: Vec<String> =
                values.map_err(|error: Error| active.rule.place.blame(error))?;
            let each = name.len() + values.iter().map(String::len).max().unwrap_or(0);
            let bytes: usize =
                wanted.iter().map(|bindings| size_of_bindings(bindings) + each).sum();
            scope
                .hold(bytes.saturating_mul(values.len()))
                .map_err(|error| active.rule.place.blame(error))?;
            let with =
                |bindings: &Bindings, value: &String| bindings.with(name.to_owned(), value.clone());
            wanted = wanted
                .iter()
                .flat_map(|bindings| values.iter().map(move |value| with(bindings, value)))
                .collect();
        }
        let keys =
            wanted.first().into_iter().flat_map(Bindings::keys).map(String::as_str).collect();
        let found: HashSet<Bindings> =
            active.instances.keys().map(|bindings| project(bindings, &keys)).collect();
        for bindings in wanted.iter().filter(|bindings| !found.contains(bindings)) {
            missing.extend(active.lacking(bindings, None, scope)?);
            scope.inputs.limits.check(Limit::Tensors, missing.len() as u64)?;
        }
    }
    Ok(missing)
}
