//! Writing rules as a person would: a weight with its bias, and a layer's rules in one group.
//!
//! A group does more than save words. Each of its rules is required in every layer in which another
//! matched, so a fine-tune that lacks a tensor is refused. A rule that this model has in only some
//! of those layers must therefore be optional.

use std::collections::{HashMap, HashSet};

use tensorferry_remap::{RuleBuilder, Setting};

use super::generalise::{CAPTURES, Pattern, Rule};
use super::operation::{Operation, STACKED};

pub(super) fn write(rules: Vec<Rule<'_>>) -> Vec<RuleBuilder> {
    let rules = pair_weights_and_biases(rules);
    let groups = choose_groups(&rules);

    let mut layers: HashMap<&str, HashSet<&[&str]>> = HashMap::new();
    for (rule, group) in rules.iter().zip(&groups) {
        if let Some(group) = group {
            layers.entry(group.from).or_default().extend(rule.layers(group));
        }
    }
    let mut written = Vec::new();
    for (rule, group) in rules.iter().zip(&groups) {
        let mut builder = rule.builder(group.as_ref());
        let has_condition = rule.operations.iter().any(|key| matches!(key, Operation::When(_)));
        if let Some(group) = group
            && rule.layers(group).len() < layers[group.from].len()
            && !(has_condition && group.captures == 1)
        {
            builder = builder.optional();
        }
        written.push(builder);
    }
    written
}

/// Makes one rule of a weight's and a bias's that go the same way in the same layers.
fn pair_weights_and_biases(rules: Vec<Rule<'_>>) -> Vec<Rule<'_>> {
    let for_either = |end: &str| -> HashSet<_> {
        rules.iter().filter_map(|rule| rule.for_any_parameter(end)).collect()
    };
    let both = &for_either(".weight") & &for_either(".bias");
    let mut paired = Vec::new();
    for rule in rules {
        let merged = |end| rule.for_any_parameter(end).filter(|merged| both.contains(merged));
        if let Some(merged) = merged(".weight") {
            paired.push(merged);
        } else if merged(".bias").is_none() {
            paired.push(rule);
        }
    }
    paired
}

/// The prefixes that a rule shares with others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Group<'r> {
    from: &'r str,
    to: &'r str,
    /// How many captures they have.
    captures: usize,
}

/// For each rule, the innermost group that it would not be alone in.
fn choose_groups<'r>(rules: &'r [Rule<'_>]) -> Vec<Option<Group<'r>>> {
    let mut chosen = vec![None; rules.len()];
    for captures in (1..=CAPTURES.len()).rev() {
        let mut members: HashMap<Group<'r>, Vec<usize>> = HashMap::new();
        for (index, rule) in rules.iter().enumerate() {
            if let (None, Some(group)) = (chosen[index], rule.group(captures)) {
                members.entry(group).or_default().push(index);
            }
        }
        members.retain(|_, indexes| indexes.len() > 1);
        for (group, indexes) in members {
            for index in indexes {
                chosen[index] = Some(group);
            }
        }
    }
    chosen
}

impl<'a> Rule<'a> {
    /// With `{p}` for the last part of its names, if they all have this `end`.
    fn for_any_parameter(&self, end: &str) -> Option<Self> {
        let mut rule = self.clone();
        for pattern in rule.from.iter_mut().chain(&mut rule.to).flatten() {
            pattern.text = format!("{}.{{p}}", pattern.text.strip_suffix(end)?);
        }
        Some(rule)
    }

    /// What its names have in common on each side, up to the dot after so many captures.
    fn group(&self, captures: usize) -> Option<Group<'_>> {
        let (from, to) = (common_prefix(&self.from, captures)?, common_prefix(&self.to, captures)?);
        Some(Group { from, to, captures })
    }

    /// The values that the group's captures take in this rule.
    fn layers(&self, group: &Group<'_>) -> HashSet<&[&'a str]> {
        self.instances.iter().map(|values| &values[..group.captures]).collect()
    }

    fn builder(&self, group: Option<&Group<'_>>) -> RuleBuilder {
        let Group { from: from_prefix, to: to_prefix, .. } =
            group.copied().unwrap_or(Group { from: "", to: "", captures: 0 });
        let from = without_prefix(&self.from, from_prefix);
        let to = without_prefix(&self.to, to_prefix);
        let mut builder = match (&from[..], &to[..]) {
            ([Some(from)], []) => RuleBuilder::new(narrowed(from)),
            ([Some(from)], [Some(to)]) if from == to => RuleBuilder::new(narrowed(from)),
            ([Some(from)], [Some(to)]) => RuleBuilder::new(narrowed(from)).to(*to),
            ([Some(from)], _) => RuleBuilder::new(narrowed(from)).set("to", list(&to)),
            _ => {
                let fused = to.iter().flatten().next().unwrap_or(&"");
                RuleBuilder::new(narrowed(fused)).set("from", list(&from))
            }
        };
        if group.is_some() {
            builder = builder.within(narrowed(from_prefix), to_prefix);
        }
        for operation in &self.operations {
            let (key, value) = operation.setting();
            builder = builder.set(key, value);
        }
        builder
    }
}

fn common_prefix(patterns: &[Option<Pattern>], captures: usize) -> Option<&str> {
    let mut prefixes = patterns.iter().flatten().map(|pattern| prefix(pattern, captures));
    let first = prefixes.next()??;
    if prefixes.all(|other| other == Some(first)) { Some(first) } else { None }
}

/// The pattern up to the dot after its first `captures` captures, if no other comes before that.
fn prefix(pattern: &Pattern, captures: usize) -> Option<&str> {
    let (inside, outside) = pattern.ends.split_at(captures);
    let mut end = 0;
    for capture_end in inside {
        end = end.max((*capture_end)?);
    }
    let prefix = pattern.text.get(..=end)?;
    let has_others = outside.iter().flatten().any(|&other| other < end) || prefix.contains(STACKED);
    if has_others { None } else { Some(prefix) }
}

fn without_prefix<'p>(patterns: &'p [Option<Pattern>], prefix: &str) -> Vec<Option<&'p str>> {
    let rest = |pattern: &'p Pattern| &pattern.text[prefix.len()..];
    patterns.iter().map(|pattern| pattern.as_ref().map(rest)).collect()
}

/// Says what each capture matches, which then holds in all of the rule's patterns.
fn narrowed(pattern: &str) -> String {
    let mut narrowed = pattern.replace("{p}", "{p:weight|bias}");
    for capture in CAPTURES {
        narrowed = narrowed.replace(&format!("{{{capture}}}"), &format!("{{{capture}:#}}"));
    }
    narrowed
}

fn list(patterns: &[Option<&str>]) -> Vec<Setting> {
    let item = |pattern: &Option<&str>| match *pattern {
        Some(pattern) => Setting::from(pattern),
        None => Setting::from(0),
    };
    patterns.iter().map(item).collect()
}
