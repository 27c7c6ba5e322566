//! From a rule for each tensor to a few, with their layer numbers generalised.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use tensorferry_remap::{RuleBuilder, Setting, escape};

use super::drafts::{Draft, Key};
use super::matcher::{Named, is_number, numbers};

impl Draft {
    fn names(&self) -> impl Iterator<Item = &String> {
        self.from.iter().chain(&self.to).filter(|name| !name.is_empty())
    }

    fn map_names(&self, edit: impl Fn(&str) -> String) -> Self {
        let edit = |names: &[String]| {
            names
                .iter()
                .map(|name| if name.is_empty() { String::new() } else { edit(name) })
                .collect()
        };
        Self { from: edit(&self.from), to: edit(&self.to), keys: self.keys.clone() }
    }

    /// With captures for the first `most` numbers that all its names have in the same order.
    fn generalised(&self, most: usize) -> Self {
        const CAPTURES: [&str; 2] = ["{i}", "{j}"];
        let mut shared: Vec<&str> = Vec::new();
        for number in self.names().next().into_iter().flat_map(|name| numbers(name)) {
            let wanted = [&shared[..], &[number]].concat();
            let has_all = |name: &String| {
                let mut own = numbers(name);
                wanted.iter().all(|number| own.any(|other| other == *number))
            };
            if shared.len() < most.min(CAPTURES.len()) && self.names().all(has_all) {
                shared = wanted;
            }
        }
        self.map_names(|name| {
            let mut next = 0;
            let part = |part| {
                let captured = shared.get(next) == Some(&part);
                next += usize::from(captured);
                if captured { CAPTURES[next - 1] } else { part }
            };
            name.split('.').map(part).collect::<Vec<_>>().join(".")
        })
    }

    fn into_rule(self) -> RuleBuilder {
        // The group is what comes up to the layer's number, on each side.
        let prefix = |names: &[String]| {
            let mut prefixes = names
                .iter()
                .filter(|name| !name.is_empty())
                .map(|name| name.find("{i}.").map(|at| &name[..at + 4]));
            prefixes
                .next()
                .flatten()
                .filter(|first| prefixes.all(|other| other == Some(first)))
                .map(str::to_owned)
        };
        let group = prefix(&self.from).zip(prefix(&self.to));
        let slots = |names: &[String], prefix: Option<&String>| -> Vec<String> {
            names
                .iter()
                .map(|name| name.get(prefix.map_or(0, String::len)..).unwrap_or("").to_owned())
                .collect()
        };
        let (from, to) = (
            slots(&self.from, group.as_ref().map(|g| &g.0)),
            slots(&self.to, group.as_ref().map(|g| &g.1)),
        );
        let list = |names: Vec<String>| {
            names
                .into_iter()
                .map(|name| if name.is_empty() { Setting::from(0) } else { name.into() })
                .collect::<Vec<_>>()
        };
        let mut rule = match (&from[..], &to[..]) {
            ([from], _) if to.is_empty() || to == std::slice::from_ref(from) => {
                RuleBuilder::new(from)
            }
            ([from], [to]) => RuleBuilder::new(from).to(to),
            ([from], _) => RuleBuilder::new(from).set("to", list(to)),
            _ => RuleBuilder::new(&to[0]).set("from", list(from)),
        };
        if let Some((from, to)) = group {
            rule = rule.within(from, to);
        }
        self.keys.into_iter().fold(rule, |rule, key| match key {
            Key::Flag(key) => rule.set(key, true),
            Key::Number(key, number) => rule.set(key, number),
            Key::Real(key, bits) => rule.set(key, f64::from_bits(bits)),
            Key::Text(key, text) => rule.set(key, text),
            Key::Sizes(sizes) => rule.set("sizes", sizes),
            Key::Slice(axis, start, end) => rule.set(
                "slice",
                Setting::table([
                    ("axis", axis.into()),
                    ("start", start.into()),
                    ("end", end.into()),
                ]),
            ),
        })
    }
}

/// Folds the drafts over layers wherever the folded rule takes exactly the tensors that its drafts took.
pub(super) fn generalise(mut drafts: Vec<Draft>, a: &[Named<'_>]) -> Vec<RuleBuilder> {
    let outline = |name: &str| {
        name.split('.')
            .map(|part| if is_number(part) || part.starts_with('{') { "#" } else { part })
            .collect::<Vec<_>>()
            .join(".")
    };
    let mut by_outline: HashMap<String, Vec<String>> = HashMap::new();
    a.iter()
        .map(|(name, _)| escape(name))
        .for_each(|name| by_outline.entry(outline(&name)).or_default().push(name));
    let taken = |draft: &Draft| -> usize {
        let matching = |pattern: &String| {
            let fits = |name: &&String| {
                name.split('.')
                    .zip(pattern.split('.'))
                    .all(|(part, wanted)| part == wanted || wanted.starts_with('{'))
            };
            match by_outline.get(&outline(pattern)) {
                Some(names) if pattern.contains('{') => names.iter().filter(fits).count(),
                known => usize::from(known.is_some()),
            }
        };
        draft.from.iter().map(matching).sum()
    };

    for most in [2, 1] {
        let mut families: IndexMap<Draft, Vec<Draft>> = IndexMap::new();
        for draft in drafts {
            let key =
                if draft.from[0].contains("{i}") { draft.clone() } else { draft.generalised(most) };
            families.entry(key).or_default().push(draft);
        }
        let fold = |(folded, members): (Draft, Vec<Draft>)| {
            // A second capture has to earn its place by taking more than one value.
            let varied =
                || members.iter().any(|member| member.generalised(1) != members[0].generalised(1));
            if members.len() > 1
                && (most == 1 || varied())
                && taken(&folded) == members.iter().map(taken).sum::<usize>()
            {
                vec![folded]
            } else {
                members
            }
        };
        drafts = families.into_iter().flat_map(fold).collect();
    }

    // A weight and its bias that go the same way share a rule.
    let stem = |draft: &Draft, end: &str| {
        draft
            .names()
            .all(|name| name.ends_with(end))
            .then(|| draft.map_names(|name| name[..name.len() - end.len()].to_owned() + "."))
    };
    let stems =
        |end: &str| drafts.iter().filter_map(|draft| stem(draft, end)).collect::<HashSet<_>>();
    let paired = &stems(".weight") & &stems(".bias");
    let rule = |draft: &Draft| match [".weight", ".bias"]
        .map(|end| stem(draft, end).filter(|stem| paired.contains(stem)))
    {
        [Some(stem), _] => {
            let mut both = stem.map_names(|name| format!("{name}{{p}}"));
            if let Some(first) = both.from.iter_mut().find(|name| !name.is_empty()) {
                *first = first.replace("{p}", "{p:weight|bias}");
            }
            Some(both.into_rule())
        }
        [_, Some(_)] => None,
        _ => Some(draft.clone().into_rule()),
    };
    drafts.iter().filter_map(rule).collect()
}
