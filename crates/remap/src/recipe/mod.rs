//! Recipes: reading one, and what can be asked of it.

mod builder;
mod catalog;
mod formula;
pub(crate) mod rule;
pub(crate) mod section;
mod table;

use std::path::Path;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

pub use builder::{RecipeBuilder, RuleBuilder, Setting};
pub(crate) use formula::{Expr, Text};
use indexmap::IndexMap;
use section::Section;
use table::{Document, Entry, Node, Table};
use tensorferry_store::{Error, FileSource, Limits, Result, Source};

use crate::inputs::MAIN;
use crate::{Builtins, Inputs, Plan, suggest};

/// The newest recipe format that this release reads.
const FORMAT: usize = 1;
/// Each output holds a copy of the shared rules.
const MAX_OUTPUTS: usize = 64;

/// A model's conversion, as data.
#[derive(Clone, Debug)]
pub struct Recipe {
    document: Arc<Document>,
    about: String,
    inputs: IndexMap<String, InputSpec>,
    pub(crate) base: Section,
    pub(crate) outputs: Vec<Section>,
    /// What the way back has besides the inverted rules.
    way_back: Section,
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
    /// Reads a recipe's file. A mistake in it is shown at its line.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let source: &dyn Source = &FileSource::open(path)?;
        Self::parse(source.name(), source.read_text(&Limits::default())?)
    }

    /// The built-in recipe called `name`.
    pub fn built_in(name: &str) -> Result<Self> {
        let unknown = || {
            Error::not_found(format!("there is no built-in recipe `{name}`"))
                .with_help(suggest(name, Self::built_in_names()))
        };
        let (name, text) =
            catalog::CATALOG.iter().find(|(known, _)| *known == name).ok_or_else(unknown)?;
        Self::parse(name, (*text).to_owned())
    }

    /// The names of the built-in recipes, sorted.
    pub fn built_in_names() -> impl Iterator<Item = &'static str> {
        catalog::CATALOG.iter().map(|(name, _)| *name)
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

    /// The format that it writes, if it is for one.
    pub fn format(&self) -> Option<&str> {
        self.base.to
    }

    /// Whether it can be chosen by [`detects`](Self::detects).
    #[doc(hidden)]
    pub fn is_automatic(&self) -> bool {
        self.base.detect.is_some()
    }

    /// Whether it recognises the inputs as its kind of model.
    pub fn detects(&self, inputs: &Inputs<'_>) -> Result<bool> {
        crate::apply::detects(self, inputs)
    }

    /// The way back. A rule without an inverse is an error when that is applied.
    pub fn reverse(&self) -> Result<Self> {
        if !self.outputs.is_empty() || self.inverted.is_some() {
            let why = if self.outputs.is_empty() {
                "it is reversed already"
            } else {
                "it has several `[outputs]`"
            };
            return Err(Error::unsupported(format!("the recipe has no inverse: {why}"))
                .in_file(self.name()));
        }
        let Section { vars, ranges, template, rules, .. } = self.base.clone();
        let mut base = Section { vars, ranges, template, ..Section::default() };
        base.extend(&self.way_back);
        Ok(Self { base, inverted: Some(rules), ..self.clone() })
    }

    /// Plans the conversion from headers alone, and checks that it is complete: every source tensor is
    /// used or dropped by a rule, and every wanted one is there with the right shape. Otherwise one error
    /// lists them all.
    pub fn apply(&self, inputs: &Inputs<'_>, builtins: &Builtins) -> Result<Plan> {
        crate::apply::apply(self, inputs, builtins)
    }

    fn parse(name: &str, text: String) -> Result<Self> {
        let document = Arc::new(Document { name: name.to_owned(), text });
        let root = Node::parse(&document)?;
        let version =
            root.entries()?.iter().find(|entry| entry.key == "format").map(|entry| &entry.value);
        let version = version.ok_or_else(|| {
            root.place.error("the recipe has no version", "begin it with `format = 1`")
        })?;
        if version.number()? != FORMAT {
            return Err(version
                .place
                .error("this release reads recipes of format 1", "upgrade tensorferry"));
        }
        let table = root.table(
            &[section::KEYS, &["format", "about", "extends", "inputs", "outputs", "reverse"]]
                .concat(),
        )?;

        let mut recipe = parent(&table)?.unwrap_or_else(|| Self {
            document: document.clone(),
            about: String::new(),
            inputs: IndexMap::new(),
            base: Section::default(),
            outputs: Vec::new(),
            way_back: Section::default(),
            inverted: None,
        });
        recipe.document = document;
        recipe.about = table.get("about", Node::string)?.unwrap_or_default();
        recipe.inputs.extend(table.map::<_, Vec<_>>("inputs", read_input)?);
        let own = Section::read(&table)?;
        recipe.base.extend(&own);
        recipe.outputs.iter_mut().for_each(|output| output.extend(&own));
        let way_back = table.get("reverse", |node| Section::read(&node.table(section::KEYS)?))?;
        recipe.way_back.extend(&way_back.unwrap_or_default());
        if let Some(extra) =
            table.get("outputs", Node::entries)?.and_then(|all| all.get(MAX_OUTPUTS))
        {
            let message = format!("a recipe has at most {MAX_OUTPUTS} outputs");
            return Err(extra.key_place.error(message, "divide it into several recipes"));
        }
        let outputs: Vec<(String, Section)> = table.map("outputs", |entry| {
            let table = entry.value.table(&[section::KEYS, &["extends"]].concat())?;
            table.require("file", Ok)?;
            let mut output = parent(&table)?.map(|parent| parent.base).unwrap_or_default();
            output.extend(&recipe.base);
            output.extend(&Section::read(&table)?);
            Ok(output)
        })?;
        recipe.outputs.extend(outputs.into_iter().map(|(_, output)| output));
        Ok(recipe)
    }
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse("recipe", text.trim_start_matches('\u{feff}').to_owned())
    }
}

fn parent(table: &Table<'_>) -> Result<Option<Recipe>> {
    table.get("extends", |node| match node.text()? {
        file if file.contains(['.', '/']) => Err(node.place.error(
            "only a built-in recipe can be extended",
            "copy that file's text into this one",
        )),
        name => Recipe::built_in(name).map_err(|error| node.place.blame(error)),
    })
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
