//! `[keys]`: one table from a config's keys to metadata keys, which is used in both directions.
//!
//! An entry is shorthand for things that a recipe could spell out. Take
//! `eps = { config = "norm_eps", default = 1e-5, f32 = "m.eps" }`:
//!
//! | Direction | It stands for |
//! |---|---|
//! | Forward | The variable `eps = "config.norm_eps ?? 1e-5"`, and the metadata key `m.eps` |
//! | Reverse | The variable `stored_eps = "metadata['m.eps']"`, and `norm_eps` in the table `keys` |
//!
//! A reverse conversion makes its config from `keys`. `eps` then reads that config as it would read
//! any other, so the rules and their shapes serve both directions.
//!
//! For a runtime that reads a config with defaults of its own, the table `filled_keys` has each
//! variable under its key.

use std::sync::Arc;

use tensorferry_store::Result;

use super::formula::{Expr, Text};
use super::section::{MetadataKey, MetadataValue, Section, TYPES};
use super::table::{Entry, Node, Place, Table};
use crate::expr::{Ast, Val};

#[derive(Clone, Debug)]
pub(crate) struct Key {
    name: String,
    place: Place,
    /// The spellings of the config's key, each as the parts of a path. The first is written.
    paths: Vec<Vec<String>>,
    /// A value that comes before the config's keys.
    first: Option<Expr>,
    default: Option<Expr>,
    /// Whether null is a value of its own, which no metadata key stands for.
    nullable: bool,
    /// The metadata key as it was written, parsed, and its type.
    metadata: Option<(String, Text, &'static str)>,
    when: Option<Expr>,
    /// The value in a reverse conversion, if the metadata lacks it.
    back: Option<Expr>,
    /// Whether it goes into a config that the recipe makes.
    written: bool,
}

impl Key {
    pub(super) fn read(entry: &Entry) -> Result<Self> {
        let fields = ["config", "first", "default", "nullable", "when", "back", "written"];
        let known = [&TYPES[..], &fields].concat();
        let table = entry.value.table(&known)?;
        table.at_most_one(&TYPES)?;
        table.require("config", Ok)?;
        let split = |node: &Node| Ok(node.text()?.splitn(8, '.').map(str::to_owned).collect());
        let paths: Vec<Vec<String>> = table.list("config", split)?;
        if !(1..=16).contains(&paths.len()) {
            return Err(entry
                .key_place
                .error("`config` should name 1 to 16 keys", "add or remove some"));
        }
        Ok(Self {
            name: entry.key.clone(),
            place: entry.key_place.clone(),
            paths,
            first: table.get("first", Expr::read)?,
            default: table.get("default", Expr::read)?,
            nullable: table.flag("nullable")?,
            metadata: read_metadata_key(&table)?,
            when: table.get("when", Expr::read)?,
            back: table.get("back", Expr::read)?,
            written: table.get("written", Node::flag)?.unwrap_or(true),
        })
    }

    /// Adds the variable and the metadata key, unless the section has its own.
    pub(super) fn add_to(&self, section: &mut Section, config: &str) {
        section.vars.entry(self.name.clone()).or_insert_with(|| self.expr(self.in_config(config)));
        if let Some((written, key, kind)) = &self.metadata {
            section.metadata.entry(written.clone()).or_insert_with(|| MetadataKey {
                key: key.clone(),
                value: MetadataValue::Typed(kind, self.expr(Ast::Name(self.name.clone()))),
                when: self.when.clone(),
                optional: self.nullable,
            });
        }
    }

    /// `first ?? config.a ?? config.b ?? default`.
    fn in_config(&self, config: &str) -> Ast {
        let at = |path: &[String]| path.iter().fold(Ast::Name(config.to_owned()), Ast::member);
        let mut value = match &self.default {
            Some(default) => (*default.ast).clone(),
            None if self.nullable => Ast::Literal(Val::Null),
            None => at(&self.paths[0]),
        };
        for path in self.paths.iter().rev() {
            // `??` passes over a null, so a key that is there with one has to be asked for.
            if let (true, Some((last, outer))) = (self.nullable, path.split_last()) {
                let table = at(outer).or_else(Ast::Map(Vec::new()));
                let is_there = Ast::binary("in", Ast::Literal(Val::text(last)), table);
                value = Ast::If(Box::new([is_there, Ast::Literal(Val::Null), value]));
            }
            value = at(path).or_else(value);
        }
        match &self.first {
            Some(first) => (*first.ast).clone().or_else(value),
            None => value,
        }
    }

    /// `metadata[key] ?? back`.
    fn in_metadata(&self) -> Ast {
        let stored = self.metadata.as_ref().map(|(_, key, _)| {
            Ast::Index(Box::new([Ast::Name("metadata".to_owned()), key.to_ast()]))
        });
        let fallback = match &self.back {
            Some(back) => Some((*back.ast).clone()),
            None if self.nullable && stored.is_some() => Some(Ast::Literal(Val::Null)),
            None => None,
        };
        match (stored, fallback) {
            (Some(stored), Some(fallback)) => stored.or_else(fallback),
            // The forward conversion may have left it out.
            (Some(stored), None) if self.when.is_some() => stored,
            (Some(stored), None) => Ast::Call("required".to_owned(), vec![stored]),
            (None, Some(fallback)) => fallback,
            (None, None) => Ast::Literal(Val::missing(self.name.as_str())),
        }
    }

    fn expr(&self, ast: Ast) -> Expr {
        Expr { ast: Arc::new(ast), place: self.place.clone() }
    }
}

fn read_metadata_key(table: &Table<'_>) -> Result<Option<(String, Text, &'static str)>> {
    for kind in TYPES {
        if let Some(node) = table.node(kind) {
            return Ok(Some((node.string()?, Text::read(node)?, kind)));
        }
    }
    Ok(None)
}

/// Adds the variable `filled_keys` to `section`, unless it has its own.
pub(super) fn add_filled(section: &mut Section) {
    let Some(first) = section.keys.first() else { return };
    let mut config = Vec::new();
    for key in section.keys.iter().filter(|key| key.written) {
        insert(&mut config, &key.paths[0], Ast::Name(key.name.clone()));
    }
    section.vars.entry("filled_keys".to_owned()).or_insert_with(|| first.expr(Ast::Map(config)));
}

/// Adds the reverse conversion's variables to `section`, unless it has its own of those names.
pub(super) fn add_reverse(keys: &[Key], section: &mut Section) {
    let Some(first) = keys.first() else { return };
    let mut config = Vec::new();
    for key in keys {
        let stored = format!("stored_{}", key.name);
        if key.written {
            insert(&mut config, &key.paths[0], Ast::Name(stored.clone()));
        }
        section.vars.entry(stored).or_insert_with(|| key.expr(key.in_metadata()));
    }
    section.vars.entry("keys".to_owned()).or_insert_with(|| first.expr(Ast::Map(config)));
}

/// Whether [`add_reverse`] would add a variable called `name`.
pub(super) fn defines_in_reverse(keys: &[Key], name: &str) -> bool {
    keys.iter().any(|key| name == "keys" || name.strip_prefix("stored_") == Some(&key.name))
}

/// Makes the tables on the way to `path`. Of two values at one path, the later wins unless missing.
fn insert(table: &mut Vec<(String, Ast)>, path: &[String], value: Ast) {
    let Some((name, rest)) = path.split_first() else { return };
    if rest.is_empty() {
        return table.push((name.clone(), value));
    }
    for (known, inner) in table.iter_mut() {
        if let (true, Ast::Map(inner)) = (known == name, inner) {
            return insert(inner, rest, value);
        }
    }
    let mut inner = Vec::new();
    insert(&mut inner, rest, value);
    table.push((name.clone(), Ast::Map(inner)));
}
