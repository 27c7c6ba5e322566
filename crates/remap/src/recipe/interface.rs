//! What a recipe needs from the one that extends or uses it, and which variables it offers.
//!
//! `[needs]` and `[offers]` give each such variable a line of description, and are inherited. The
//! other variables of a built-in recipe are internal: they can be read and set, but no list or
//! suggestion shows them, and a release may change them.
//!
//! Variables are computed when they are first read, so that is when a missing need is an error. A
//! recipe that is never reversed can leave the needs of `[reverse]` unmet.

use indexmap::IndexMap;
use tensorferry_store::{Error, Result};

use super::Recipe;
use super::section::Section;
use super::table::{Entry, Node, Place};

/// A variable that a recipe needs or offers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Variable {
    /// Its name.
    pub name: String,
    /// What it is, for people.
    pub about: String,
    /// Whether only a reverse conversion has it, so that it goes under `[reverse.vars]`.
    pub is_reverse: bool,
    /// The name of the recipe that describes it.
    pub declared_in: String,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Interface {
    /// Those that nothing defines.
    needs: IndexMap<String, Variable>,
    offers: IndexMap<String, Variable>,
    /// Of a part, the recipes that it is written for.
    pub(super) builds_on: Vec<String>,
    /// The first part that lacks one of those.
    pub(super) unsupported: Option<UnsupportedPart>,
}

impl Interface {
    /// Adds one section's `[needs]` and `[offers]`. A need that is met is offered in its turn.
    pub(super) fn add(
        &mut self,
        needs: &[Entry],
        offers: &[Entry],
        is_reverse: bool,
        defines: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let read = |entry: &Entry| -> Result<Variable> {
            Ok(Variable {
                name: entry.key.clone(),
                about: entry.value.string()?,
                is_reverse,
                declared_in: entry.key_place.document().name.clone(),
            })
        };
        for entry in offers {
            let variable = read(entry)?;
            // A later recipe may have removed it.
            if defines(&entry.key) {
                self.offers.entry(entry.key.clone()).or_insert(variable);
            }
        }
        for entry in needs {
            let list = if defines(&entry.key) { &mut self.offers } else { &mut self.needs };
            list.entry(entry.key.clone()).or_insert(read(entry)?);
        }
        Ok(())
    }

    /// Of a part, which means nothing alone, it is what its own file declares.
    pub(super) fn of_part(root: &Node) -> Result<Self> {
        let mut interface = Self::default();
        for name in root.child("builds_on").map_or(&[][..], Node::items) {
            interface.builds_on.push(name.string()?);
        }
        for (section, is_reverse) in [(Some(root), false), (root.child("reverse"), true)] {
            let Some(section) = section else { continue };
            let table = |key| section.child(key).map_or(Ok(&[][..]), Node::entries);
            interface.add(table("needs")?, &[], is_reverse, |_| false)?;
            interface.add(&[], table("offers")?, is_reverse, |_| true)?;
        }
        Ok(interface)
    }
}

/// A part that comes before a recipe that it builds on, or without it.
#[derive(Clone, Debug)]
pub(super) struct UnsupportedPart {
    /// Where it is used.
    pub(super) place: Place,
    pub(super) part: String,
    pub(super) base: String,
    pub(super) base_is_part: bool,
}

impl UnsupportedPart {
    pub(super) fn error(&self) -> Error {
        let Self { place, part, base, base_is_part } = self;
        let help = match base_is_part {
            true => format!("put `{base}` before it in `use`"),
            false => format!("extend `{base}`, or a recipe that extends that"),
        };
        place.error(format!("`{part}` builds on `{base}`, which this recipe lacks"), help)
    }
}

impl Recipe {
    /// The variables that it reads, and leaves for the recipe that extends or uses it to define.
    pub fn needs(&self) -> impl Iterator<Item = &Variable> {
        self.interface.needs.values()
    }

    /// The variables that are meant to be read and set by others. A built-in recipe keeps these
    /// from one release to the next.
    pub fn offers(&self) -> impl Iterator<Item = &Variable> {
        self.interface.offers.values()
    }

    /// The parents and parts that must come before it, if it is a part.
    pub fn builds_on(&self) -> &[String] {
        &self.interface.builds_on
    }

    /// Whether [`Inputs::set`](crate::Inputs::set) may name this variable, offered or not. The
    /// [`reverse`](Self::reverse) of a recipe has further variables.
    pub fn has_variable(&self, name: &str) -> bool {
        self.sections().iter().any(|section| section.vars.contains_key(name))
    }

    /// The sections that a run goes through.
    pub(crate) fn sections(&self) -> &[Section] {
        if self.outputs.is_empty() { std::slice::from_ref(&self.base) } else { &self.outputs }
    }

    /// The variables of `section` that an error may suggest: those on offer, and the user's own.
    pub(crate) fn public_variables<'a>(&self, section: &'a Section) -> Vec<&'a str> {
        let mut names = Vec::new();
        for (name, value) in &section.vars {
            let is_own = !value.place.document().built_in && !name.starts_with('_');
            if is_own || self.interface.offers.contains_key(name) {
                names.push(name.as_str());
            }
        }
        names
    }

    /// The error for an undefined `name`, if a need explains it.
    pub(crate) fn unmet_need(&self, name: &str) -> Option<Error> {
        let Some(need) = self.interface.needs.get(name) else {
            return self.interface.unsupported.as_ref().map(UnsupportedPart::error);
        };
        let mut message = "the recipe lacks what its parent or a part needs".to_owned();
        for other in self.needs().filter(|other| other.is_reverse == need.is_reverse) {
            message += &format!("\n`{}`, for {}: {}", other.name, other.declared_in, other.about);
        }
        let table = if need.is_reverse { "[reverse.vars]" } else { "[vars]" };
        let help = match self.document.built_in {
            true => format!("write a recipe that extends it, and define each under `{table}`"),
            false => format!("define each under `{table}`"),
        };
        Some(Error::invalid(message).in_file(self.name()).with_help(help))
    }
}
