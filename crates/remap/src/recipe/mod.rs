//! Recipes: reading one, and what can be asked of it.
//!
//! The text becomes a tree whose values know their lines (`table`). The tree is laid over those of
//! its parent and its parts (`loader`, `layers`). The result is read into a `Section` for each
//! output, with every expression and pattern parsed, so that most mistakes show before a model is
//! opened.

mod builder;
mod catalog;
mod formula;
mod interface;
mod keys;
mod layers;
mod loader;
mod print;
pub(crate) mod rule;
pub(crate) mod section;
mod table;
#[cfg(test)]
mod tests;
pub(crate) mod transform;
mod unused;

use std::path::Path;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

pub use builder::{RecipeBuilder, RuleBuilder, Setting};
pub(crate) use formula::{Expr, Text};
use indexmap::IndexMap;
use interface::Interface;
pub use interface::Variable;
use layers::{Expanded, Layer};
use section::Section;
use table::{Document, Entry, Node, Table};
use tensorferry_store::{Error, Result};

use crate::inputs::MAIN;

/// The newest recipe format that this release reads.
const FORMAT: usize = 1;

/// A model's conversion, as data.
#[derive(Clone, Debug)]
pub struct Recipe {
    document: Arc<Document>,
    about: String,
    /// `None` for a part, which means nothing alone.
    expanded: Option<Arc<Expanded>>,
    inputs: IndexMap<String, InputSpec>,
    interface: Interface,
    pub(crate) base: Section,
    pub(crate) outputs: Vec<Section>,
    /// What the reverse conversion has besides the inverted rules.
    reverse: Section,
    /// When reversed, the rules to invert.
    pub(crate) inverted: Option<Vec<rule::Rule>>,
}

/// A further input that a recipe takes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InputSpec {
    /// Its name, as in `--with NAME=PATH`.
    pub name: String,
    /// How it is opened.
    pub kind: InputKind,
    /// What it is, for people.
    pub about: String,
    /// Whether the recipe runs without it.
    pub optional: bool,
}

/// How a further input is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InputKind {
    /// A checkpoint, or a model's folder, which may have no weights.
    Model,
    /// A JSON file, which expressions read by the input's name.
    Json,
    /// Any file, for a built-in to read.
    File,
}

impl Recipe {
    /// Reads a recipe's file, and the files that it extends or uses. A mistake is shown at its line.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::parse(loader::read(path.as_ref())?)
    }

    /// The built-in recipe called `name`.
    pub fn built_in(name: &str) -> Result<Self> {
        Self::from_tree(&*catalog::tree(name)?)
    }

    /// The names of the built-in recipes, sorted.
    pub fn built_in_names() -> impl Iterator<Item = &'static str> {
        catalog::CATALOG.iter().map(|(name, _)| *name)
    }

    /// Each one's name and TOML, for a search that has no time to parse them.
    #[doc(hidden)]
    pub fn built_in_texts() -> impl Iterator<Item = (&'static str, &'static str)> {
        catalog::CATALOG.iter().copied()
    }

    /// The names of the built-in recipes that have `word` in quotes, or extend one that has. Those
    /// are the likely ones for a model of that type, and finding them takes no parsing.
    #[doc(hidden)]
    pub fn built_in_names_mentioning(word: &str) -> Vec<&'static str> {
        catalog::containing(format!("'{word}'"))
    }

    /// Likewise, the names of those that are likely to write `format`.
    #[doc(hidden)]
    pub fn built_in_names_for(format: &str) -> Vec<&'static str> {
        catalog::containing(format!("to = \"{format}\""))
    }

    /// Starts a recipe in Rust.
    pub fn builder() -> RecipeBuilder {
        RecipeBuilder::default()
    }

    /// Its built-in name, or its file's.
    pub fn name(&self) -> &str {
        &self.document.name
    }

    /// What it says that it is for.
    pub fn about(&self) -> &str {
        &self.about
    }

    /// Its TOML.
    pub fn text(&self) -> &str {
        &self.document.text
    }

    /// TOML that does the same, with its parents and its parts written into it. It has no variable
    /// that nothing reads, and every later release runs it.
    pub fn expanded_text(&self) -> String {
        match &self.expanded {
            Some(expanded) => print::expanded(&self.about, expanded),
            None => self.text().to_owned(),
        }
    }

    /// Whether it is only a part, for other recipes to `use`.
    #[doc(hidden)]
    pub fn is_part(&self) -> bool {
        self.expanded.is_none()
    }

    /// Whether it writes a model's vision or audio projector, rather than the model.
    #[doc(hidden)]
    pub fn is_projector(&self) -> bool {
        let flag = self.expanded.as_ref().and_then(|expanded| expanded.top.node("projector"));
        flag.is_some_and(|flag| !flag.is_false())
    }

    /// The further inputs that it declares. Every recipe also takes `config`, a JSON file that stands in for
    /// the main input's `config.json`.
    pub fn inputs(&self) -> impl Iterator<Item = &InputSpec> {
        self.inputs.values()
    }

    pub(crate) fn all_inputs(&self) -> impl Iterator<Item = &InputSpec> {
        static CONFIG: LazyLock<InputSpec> = LazyLock::new(|| InputSpec {
            name: "config".to_owned(),
            kind: InputKind::Json,
            about: String::new(),
            optional: true,
        });
        self.inputs().chain([&*CONFIG])
    }

    /// The format or the runtime that it writes for, if it is for one.
    pub fn format(&self) -> Option<&str> {
        self.base.to
    }

    /// Whether it can be chosen by [`detects`](Self::detects).
    #[doc(hidden)]
    pub fn is_automatic(&self) -> bool {
        self.base.detect.is_some()
    }

    /// Whether it is the [reverse](Self::reverse) of what its file says.
    pub fn is_reversed(&self) -> bool {
        self.inverted.is_some()
    }

    /// The reverse conversion. A rule without an inverse is an error when that is applied.
    pub fn reverse(&self) -> Result<Self> {
        if !self.outputs.is_empty() || self.is_reversed() {
            let why = if self.outputs.is_empty() {
                "it is reversed already"
            } else {
                "it has several `[outputs]`"
            };
            return Err(Error::unsupported(format!("the recipe has no inverse: {why}"))
                .in_file(self.name()));
        }
        self.check_config_tables()?;
        let base = self.base.reversed(self.reverse.clone());
        Ok(Self { base, inverted: Some(self.base.rules.clone()), ..self.clone() })
    }

    fn parse(document: Document) -> Result<Self> {
        Self::from_tree(&Node::parse(&Arc::new(document))?)
    }

    fn from_tree(root: &Node) -> Result<Self> {
        check_format(root)?;
        let own = Table::new(&root.place, root.entries()?);
        let mut recipe = Self {
            document: root.place.document().clone(),
            about: own.get("about", Node::string)?.unwrap_or_default(),
            expanded: None,
            inputs: IndexMap::new(),
            interface: Interface::default(),
            base: Section::default(),
            outputs: Vec::new(),
            reverse: Section::default(),
            inverted: None,
        };
        if own.flag("part")? {
            layers::top_table(root)?;
            recipe.interface = Interface::of_part(root)?;
            return Ok(recipe);
        }

        own.flag("projector")?;
        let expanded = Expanded::of(root)?;
        let read = |layer: &Layer| Section::read(&Table::new(&root.place, &layer.entries()));
        for entry in expanded.top.table("inputs") {
            recipe.inputs.insert(entry.key.clone(), read_input(entry)?);
        }
        recipe.base = read(&expanded.top)?;
        recipe.reverse = read(&expanded.reverse)?;
        for (_, output) in &expanded.outputs {
            recipe.outputs.push(read(output)?);
        }
        recipe.interface = recipe.read_interface(&expanded)?;
        recipe.expanded = Some(Arc::new(expanded));
        Ok(recipe)
    }

    fn read_interface(&self, expanded: &Expanded) -> Result<Interface> {
        let mut interface = Interface::default();
        interface.unsupported.clone_from(&expanded.unsupported);
        let mut add = |layer: &Layer, sections: &[&Section], is_reverse| {
            let defines = |name: &str| {
                let is_stored = is_reverse && keys::defines_in_reverse(&self.base.keys, name);
                is_stored || sections.iter().any(|section| section.defines(name))
            };
            interface.add(layer.table("needs"), layer.table("offers"), is_reverse, defines)
        };
        if self.outputs.is_empty() {
            add(&expanded.top, &[&self.base], false)?;
            add(&expanded.reverse, &[&self.base, &self.reverse], true)?;
        }
        for ((_, layer), section) in expanded.outputs.iter().zip(&self.outputs) {
            add(layer, &[section], false)?;
        }
        Ok(interface)
    }
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').to_owned();
        Self::parse(Document { name: "recipe".to_owned(), text, path: None, built_in: false })
    }
}

fn check_format(root: &Node) -> Result<()> {
    let Some(version) = root.child("format") else {
        return Err(root.place.error("the recipe has no version", "begin it with `format = 1`"));
    };
    if version.number()? != FORMAT {
        let message = "this release reads recipes of format 1";
        return Err(version.place.error(message, "upgrade tensorferry"));
    }
    Ok(())
}

fn read_input(entry: &Entry) -> Result<InputSpec> {
    if entry.key == MAIN {
        return Err(entry.key_place.error("`input` is the main input's name", "choose another"));
    }
    let table = entry.value.table(&["kind", "about", "optional"])?;
    let kind = match table.require("kind", |node| node.choice(&["model", "json", "file"]))? {
        "model" => InputKind::Model,
        "json" => InputKind::Json,
        _ => InputKind::File,
    };
    let about = table.get("about", Node::string)?.unwrap_or_default();
    Ok(InputSpec { name: entry.key.clone(), kind, about, optional: table.flag("optional")? })
}
