//! Laying a recipe over its parent and its parts.
//!
//! This works on the TOML trees, before any of it is understood, and gives the one tree that a
//! person would have written without `extends` and `use`. So `recipes --expanded` can print exactly
//! what runs, and every value still knows the file and the line that it came from.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use tensorferry_store::Result;

use super::interface::UnsupportedPart;
use super::loader::{Identity, Loader};
use super::section;
use super::table::{Content, Entry, Node, Table};
use crate::inputs::MAIN;

/// Each output holds a copy of the shared rules.
const MAX_OUTPUTS: usize = 64;
/// The keys that only the top of a recipe has.
const TOP_KEYS: &[&str] = &[
    "format",
    "about",
    "extends",
    "use",
    "part",
    "builds_on",
    "projector",
    "inputs",
    "outputs",
    "reverse",
];
/// Tables whose entries replace the inherited ones of the same name.
const BY_NAME: &[&str] = &[
    "vars", "ranges", "marks", "builtins", "metadata", "files", "inputs", "rename", "needs",
    "offers",
];
/// Of each of these, a table has one, so that an amendment with one removes the others.
const ALTERNATIVES: &[&[&str]] =
    &[section::CHECK_LEVELS, &["to", "drop"], &["fallback", "copy"], &section::TYPES];

/// A recipe with all that it inherits written into it.
#[derive(Clone, Debug, Default)]
pub(super) struct Expanded {
    pub(super) top: Layer,
    pub(super) reverse: Layer,
    /// By name. Each has the top's entries too.
    pub(super) outputs: Vec<(String, Layer)>,
    /// The parents and parts so far.
    included: HashSet<Identity>,
    /// The first part that lacks what it builds on. That is an error once something is missed.
    pub(super) unsupported: Option<UnsupportedPart>,
}

/// The entries of one section, by key. All its rules are under `group`.
#[derive(Clone, Debug, Default)]
pub(super) struct Layer(IndexMap<String, Entry>);

impl Expanded {
    pub(super) fn of(root: &Node) -> Result<Self> {
        Self::with_parents(root, &mut Loader::new(root.place.document()), true)
    }

    pub(super) fn inherits(&self) -> bool {
        !self.included.is_empty()
    }

    /// An output's parent gives only its top, so it is read without `with_outputs`.
    fn with_parents(root: &Node, loader: &mut Loader, with_outputs: bool) -> Result<Self> {
        let table = top_table(root)?;
        let mut expanded = Self::parent(&table, loader, with_outputs)?;
        expanded.top.0.shift_remove("detect");
        expanded.reverse.0.shift_remove("detect");
        expanded.add(&table, loader, with_outputs)?;
        Ok(expanded)
    }

    fn parent(table: &Table<'_>, loader: &mut Loader, with_outputs: bool) -> Result<Self> {
        let Some(name) = table.node("extends") else { return Ok(Self::default()) };
        let mut parent =
            loader.enter(name, |loader, tree| Self::with_parents(tree, loader, with_outputs))?;
        parent.included.insert(Identity::named(name)?);
        Ok(parent)
    }

    fn add(&mut self, table: &Table<'_>, loader: &mut Loader, with_outputs: bool) -> Result<()> {
        for name in table.list("use", Ok)? {
            loader.enter(name, |loader, part| self.add_part(name, part, loader, with_outputs))?;
        }
        self.top.add(table.entries())?;
        for (_, output) in &mut self.outputs {
            output.add(table.entries())?;
        }
        if let Some(reverse) = table.node("reverse") {
            self.reverse.add(reverse.table(section::KEYS)?.entries())?;
        }
        if with_outputs {
            for entry in table.get("outputs", Node::entries)?.unwrap_or_default() {
                self.add_output(entry, loader)?;
            }
        }
        Ok(())
    }

    fn add_part(
        &mut self,
        name: &Node,
        part: &Node,
        loader: &mut Loader,
        with_outputs: bool,
    ) -> Result<()> {
        let table = top_table(part)?;
        if !table.flag("part")? {
            let help = "name it in `extends`, or give it `part = true`";
            return Err(name.place.error("this recipe is not a part", help));
        }
        if !self.included.insert(Identity::named(name)?) {
            return Ok(());
        }
        let mut unsupported = None;
        for base in table.list("builds_on", Ok)? {
            if unsupported.is_none() && !self.included.contains(&Identity::named(base)?) {
                unsupported = Some(UnsupportedPart {
                    place: name.place.clone(),
                    part: name.string()?,
                    base: base.string()?,
                    base_is_part: loader.enter(base, |_, tree| top_table(tree)?.flag("part"))?,
                });
            }
        }
        let Some(unsupported) = unsupported else { return self.add(&table, loader, with_outputs) };
        // It fails if it amends a rule that is not there, and the cause is the better message.
        let error = unsupported.error();
        self.unsupported.get_or_insert(unsupported);
        self.add(&table, loader, with_outputs).map_err(|_| error)
    }

    fn add_output(&mut self, entry: &Entry, loader: &mut Loader) -> Result<()> {
        if self.outputs.len() == MAX_OUTPUTS {
            let message = format!("a recipe has at most {MAX_OUTPUTS} outputs");
            return Err(entry.key_place.error(message, "divide it into several recipes"));
        }
        let own = entry.value.table(&[section::KEYS, &["extends"]].concat())?;
        own.require("file", Ok)?;
        let mut output = Self::parent(&own, loader, false)?.top;
        output.add(&self.top.entries())?;
        output.add(own.entries())?;
        self.outputs.push((entry.key.clone(), output));
        Ok(())
    }
}

/// The top of a recipe's file, with its keys checked.
pub(super) fn top_table(root: &Node) -> Result<Table<'_>> {
    let table = root.table(&[section::KEYS, TOP_KEYS].concat())?;
    if table.flag("part")? {
        if let Some(parent) = table.node("extends") {
            let help = "name the recipe that it is written for in `builds_on`";
            return Err(parent.place.error("a part has no parent", help));
        }
    } else if let Some(base) = table.node("builds_on") {
        return Err(base.place.error("`builds_on` is for a part", "use `extends`"));
    }
    Ok(table)
}

impl Layer {
    pub(super) fn entries(&self) -> Vec<Entry> {
        self.0.values().cloned().collect()
    }

    pub(super) fn node(&self, key: &str) -> Option<&Node> {
        self.0.get(key).map(|entry| &entry.value)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.0.values()
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|key, _| keep(key));
    }

    pub(super) fn remove_variables(&mut self, names: &HashSet<String>) {
        if let Some(Content::Table(vars)) = self.0.get_mut("vars").map(|v| &mut v.value.content) {
            vars.retain(|var| !names.contains(&var.key));
        }
    }

    /// The entries of the table under `key`.
    pub(super) fn table(&self, key: &str) -> &[Entry] {
        self.node(key).and_then(|node| node.entries().ok()).unwrap_or_default()
    }

    /// Lays the entries of a later section over this one.
    fn add(&mut self, entries: &[Entry]) -> Result<()> {
        let vars = entries.iter().find(|entry| entry.key == "vars");
        if let Some(defaults) = vars.and_then(|vars| vars.value.child("defaults")) {
            self.read_defaults_from(defaults)?;
        }
        // A `[keys]` entry displaces an inherited variable, but not one of its own section.
        if let Some(keys) = entries.iter().find(|entry| entry.key == "keys") {
            self.add_keys(keys)?;
        }
        for entry in entries {
            let content = match entry.key.as_str() {
                "format" | "about" | "extends" | "use" | "part" | "builds_on" => continue,
                "outputs" | "reverse" => continue,
                "keys" | "tensors" | "group" => continue,
                "check" => Content::List(self.with_checks(entry.value.items())?),
                // The first cast that fits is taken, so later ones go first.
                "cast" => Content::List([entry.value.items(), &self.take_items("cast")].concat()),
                key if BY_NAME.contains(&key) => {
                    let mut table = self.take_table(key);
                    table.extend(by_key(entry.value.entries()?.to_vec()));
                    Content::Table(table.into_values().collect())
                }
                _ => entry.value.content.clone(),
            };
            self.0.insert(entry.key.clone(), entry.with(content));
        }
        self.add_rules(entries)
    }

    fn take_table(&mut self, key: &str) -> IndexMap<String, Entry> {
        match self.0.get_mut(key).map(|entry| &mut entry.value.content) {
            Some(Content::Table(entries)) => by_key(std::mem::take(entries)),
            _ => IndexMap::new(),
        }
    }

    fn take_items(&mut self, key: &str) -> Vec<Node> {
        match self.0.get_mut(key).map(|entry| &mut entry.value.content) {
            Some(Content::List(items)) => std::mem::take(items),
            _ => Vec::new(),
        }
    }

    /// Release 74849c2's manual gives defaults as a table in `[vars]`, and recipes that follow it
    /// must keep running. Each inherited entry that the table names takes its default from there.
    fn read_defaults_from(&mut self, defaults: &Node) -> Result<()> {
        let Some(Content::Table(keys)) = self.0.get_mut("keys").map(|k| &mut k.value.content)
        else {
            return Ok(());
        };
        for key in keys {
            let default = match key.key.as_str() {
                // The table replaced its parent's whole, and these two could be left out of it.
                "ties" => "defaults.ties ?? false".to_owned(),
                "rotary_share" => "defaults.rotary_share ?? 1".to_owned(),
                name if defaults.child(name).is_some() => format!("defaults.{name}"),
                _ => continue,
            };
            let value = Node { place: defaults.place.clone(), content: Content::Text(default) };
            let field = Entry { key: "default".to_owned(), key_place: value.place.clone(), value };
            let amendment = key.with(Content::Table(vec![field])).value;
            amend(&mut key.value, &amendment)?;
        }
        Ok(())
    }

    fn add_keys(&mut self, keys: &Entry) -> Result<()> {
        let mut table = self.take_table("keys");
        let mut redefined = HashSet::new();
        for entry in keys.value.entries()? {
            if entry.value.is_false() {
                table.shift_remove(&entry.key).ok_or_else(|| nothing_inherited(entry))?;
                continue;
            }
            if ["config", "first", "default"].iter().any(|key| entry.value.child(key).is_some()) {
                redefined.insert(entry.key.clone());
            }
            match table.get_mut(&entry.key) {
                Some(inherited) => amend(&mut inherited.value, &entry.value)?,
                None => drop(table.insert(entry.key.clone(), entry.clone())),
            }
        }
        self.remove_variables(&redefined);
        self.0.insert(keys.key.clone(), keys.with(Content::Table(table.into_values().collect())));
        Ok(())
    }

    /// Checks add up, except that one with the name of an inherited one amends that.
    fn with_checks(&mut self, later: &[Node]) -> Result<Vec<Node>> {
        let name_of = |check: &Node| check.child("name")?.string().ok();
        let mut checks = self.take_items("check");
        let places: HashMap<Option<String>, usize> = checks.iter().map(name_of).zip(0..).collect();
        for check in later {
            match (name_of(check), places.get(&name_of(check))) {
                (Some(_), Some(&place)) => amend(&mut checks[place], check)?,
                _ => checks.push(check.clone()),
            }
        }
        Ok(checks)
    }

    fn add_rules(&mut self, entries: &[Entry]) -> Result<()> {
        let lone = entries.iter().find(|entry| entry.key == "tensors");
        let grouped = entries.iter().find(|entry| entry.key == "group");
        let Some(model) = grouped.or(lone) else { return Ok(()) };
        // `[tensors]` is a group without prefixes.
        let mut later = Vec::new();
        if let Some(tensors) = lone {
            later.push(tensors.with(Content::Table(vec![tensors.clone()])).value);
        }
        if let Some(groups) = grouped {
            later.extend_from_slice(groups.value.items());
        }

        // The later rules are sorted into new ones, amendments and removals, and then the inherited
        // ones are gone through once. New rules stay in their own groups, after the inherited.
        let mut groups = self.take_items("group");
        let inherited: HashSet<String> = groups.iter().flat_map(rule_keys).collect();
        let (mut replaced, mut amendments) = (HashSet::new(), HashMap::new());
        for group in &mut later {
            let prefix = key_prefix(group);
            let Some(rules) = rules_of(group) else { continue };
            for rule in std::mem::take(rules) {
                let key = format!("{prefix}{}", rule.key);
                let amends = rule.value.child("amend").is_some_and(|flag| !flag.is_false());
                if (amends || rule.value.is_false()) && !inherited.contains(&key) {
                    return Err(nothing_inherited(&rule));
                }
                if amends {
                    amendments.insert(key, rule.value);
                    continue;
                }
                replaced.insert(key);
                if !rule.value.is_false() {
                    rules.push(rule);
                }
            }
        }
        for group in &mut groups {
            let prefix = key_prefix(group);
            let Some(rules) = rules_of(group) else { continue };
            rules.retain(|rule| !replaced.contains(&format!("{prefix}{}", rule.key)));
            for rule in rules {
                if let Some(amendment) = amendments.get(&format!("{prefix}{}", rule.key)) {
                    amend_rule(rule, amendment)?;
                }
            }
        }
        groups.extend(later);
        let entry = Entry { key: "group".to_owned(), ..model.with(Content::List(groups)) };
        self.0.insert(entry.key.clone(), entry);
        Ok(())
    }
}

fn by_key(entries: Vec<Entry>) -> IndexMap<String, Entry> {
    entries.into_iter().map(|entry| (entry.key.clone(), entry)).collect()
}

/// A rule is known by its group's input and `from`, and then its own key.
fn key_prefix(group: &Node) -> String {
    let text = |key| group.child(key).and_then(|node| node.text().ok());
    format!("{}:{}", text("input").unwrap_or(MAIN), text("from").unwrap_or(""))
}

fn rule_keys(group: &Node) -> Vec<String> {
    let rules = group.child("tensors").and_then(|rules| rules.entries().ok()).unwrap_or_default();
    let prefix = key_prefix(group);
    rules.iter().map(|rule| format!("{prefix}{}", rule.key)).collect()
}

/// `None` if the group is not as it should be, which reading it will report.
fn rules_of(group: &mut Node) -> Option<&mut Vec<Entry>> {
    let Content::Table(entries) = &mut group.content else { return None };
    match &mut entries.iter_mut().find(|entry| entry.key == "tensors")?.value.content {
        Content::Table(rules) => Some(rules),
        _ => None,
    }
}

fn amend_rule(rule: &mut Entry, amendment: &Node) -> Result<()> {
    if rule.value.text().is_ok() {
        let to = Entry { key: "to".to_owned(), ..rule.clone() };
        rule.value.content = Content::Table(vec![to]);
    }
    match &mut rule.value.content {
        Content::List(rules) => rules.iter_mut().try_for_each(|rule| amend(rule, amendment)),
        _ => amend(&mut rule.value, amendment),
    }
}

/// Writes the keys of `amendment` over those of `table`.
fn amend(table: &mut Node, amendment: &Node) -> Result<()> {
    let mut entries = by_key(table.entries()?.to_vec());
    for entry in amendment.entries()?.iter().filter(|entry| entry.key != "amend") {
        if let Some(rivals) = ALTERNATIVES.iter().find(|keys| keys.contains(&entry.key.as_str())) {
            entries.retain(|key, _| !rivals.contains(&key.as_str()));
        }
        entries.insert(entry.key.clone(), entry.clone());
    }
    table.content = Content::Table(entries.into_values().collect());
    Ok(())
}

fn nothing_inherited(entry: &Entry) -> tensorferry_store::Error {
    let help = "`tensorferry recipes NAME --expanded` shows what a recipe has";
    entry.key_place.error("nothing with this key is inherited", help)
}
