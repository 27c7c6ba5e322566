//! A TOML tree in which every value knows its line, so that a mistake can be shown there.

use std::collections::HashSet;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use tensorferry_store::{Error, Result};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::expr::Val;
use crate::suggest;

/// Bounds all recursion over the tree. TOML's own bound lets dotted keys and inline tables multiply.
const MAX_DEPTH: usize = 64;

#[derive(Debug)]
pub(crate) struct Document {
    pub(crate) name: String,
    pub(crate) text: String,
    /// Of its file. The paths in it are relative to that.
    pub(crate) path: Option<PathBuf>,
    pub(crate) built_in: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Place {
    document: Arc<Document>,
    span: Range<usize>,
}

impl Place {
    pub(crate) fn document(&self) -> &Arc<Document> {
        &self.document
    }

    fn line_start(&self) -> usize {
        self.before().rfind('\n').map_or(0, |at| at + 1)
    }

    fn before(&self) -> &str {
        self.document.text.get(..self.span.start).unwrap_or("")
    }

    pub(super) fn is_followed_by(&self, c: char) -> bool {
        self.document.text.get(self.span.end..).is_some_and(|after| after.starts_with(c))
    }

    /// `name:line`.
    pub(crate) fn location(&self) -> String {
        format!("{}:{}", self.document.name, self.before().matches('\n').count() + 1)
    }

    pub(crate) fn error(&self, message: impl Into<String>, help: impl Into<String>) -> Error {
        self.blame(Error::invalid(message).with_help(help))
    }

    /// Shows this line under an error that names no file yet.
    pub(crate) fn blame(&self, error: Error) -> Error {
        if error.file().is_some() {
            return error;
        }
        let line =
            self.document.text[self.line_start()..].lines().next().unwrap_or("").replace('\t', " ");
        let column = self.before()[self.line_start()..].chars().count();
        let marked = self.document.text.get(self.span.clone()).and_then(|text| text.lines().next());
        let carets = "^".repeat(marked.map_or(1, |text| text.chars().count().max(1)));
        let message = format!("{}\n| {line}\n| {}{carets}", error.message(), " ".repeat(column));
        let shown = Error::new(error.kind(), message).in_file(self.location());
        match error.help() {
            Some(help) => shown.with_help(help),
            None => shown,
        }
    }
}

#[derive(Clone, Debug)]
pub(super) enum Content {
    Text(String),
    Scalar(Val),
    List(Vec<Node>),
    Table(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub(super) place: Place,
    pub(super) content: Content,
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) key: String,
    pub(super) key_place: Place,
    pub(super) value: Node,
}

impl Entry {
    /// The same key at the same place, with another value.
    pub(super) fn with(&self, content: Content) -> Self {
        let value = Node { place: self.value.place.clone(), content };
        Self { key: self.key.clone(), key_place: self.key_place.clone(), value }
    }
}

impl Node {
    pub(super) fn parse(document: &Arc<Document>) -> Result<Self> {
        let root = DeTable::parse(&document.text).map_err(|error| {
            let place = Place { document: document.clone(), span: error.span().unwrap_or(0..0) };
            place.error(
                format!("this is not valid TOML: {}", error.message()),
                "names with dots or braces go in quotes",
            )
        })?;
        Self::convert(Spanned::new(0..0, DeValue::Table(root.into_inner())), document, 0)
    }

    fn convert(
        value: Spanned<DeValue<'_>>,
        document: &Arc<Document>,
        depth: usize,
    ) -> Result<Self> {
        let at = |span| Place { document: document.clone(), span };
        let place = at(value.span());
        if depth > MAX_DEPTH {
            return Err(
                place.error("this value is nested too deeply", "move parts of it into `[vars]`")
            );
        }
        let content = match value.into_inner() {
            DeValue::String(text) => Some(Content::Text(text.into_owned())),
            DeValue::Boolean(flag) => Some(Content::Scalar(Val::Bool(flag))),
            DeValue::Integer(n) => i64::from_str_radix(n.as_str(), n.radix())
                .ok()
                .map(|n| Content::Scalar(Val::Int(n))),
            DeValue::Float(x) => x.as_str().parse().ok().map(|x| Content::Scalar(Val::Float(x))),
            DeValue::Datetime(_) => None,
            DeValue::Array(items) => Some(Content::List(
                items
                    .into_iter()
                    .map(|item| Self::convert(item, document, depth + 1))
                    .collect::<Result<_>>()?,
            )),
            DeValue::Table(table) => {
                let entries = table.into_iter().map(|(key, value)| {
                    let (key_place, value) =
                        (at(key.span()), Self::convert(value, document, depth + 1)?);
                    Ok(Entry { key: key.into_inner().into_owned(), key_place, value })
                });
                Some(Content::Table(entries.collect::<Result<_>>()?))
            }
        };
        let content = content
            .ok_or_else(|| place.error("a recipe has no use for this value", "put it in quotes"))?;
        Ok(Self { place, content })
    }

    pub(super) fn expected(&self, wanted: &str) -> Error {
        self.place.blame(Error::invalid(format!("expected {wanted} here")))
    }

    pub(super) fn text(&self) -> Result<&str> {
        if let Content::Text(text) = &self.content {
            Ok(text)
        } else {
            Err(self.expected("text in quotes"))
        }
    }

    pub(super) fn string(&self) -> Result<String> {
        self.text().map(str::to_owned)
    }

    pub(super) fn flag(&self) -> Result<bool> {
        if let Content::Scalar(Val::Bool(flag)) = self.content {
            Ok(flag)
        } else {
            Err(self.expected("true or false"))
        }
    }

    pub(super) fn is_false(&self) -> bool {
        matches!(self.content, Content::Scalar(Val::Bool(false)))
    }

    /// The value under `key`, if this is a table that has it.
    pub(super) fn child(&self, key: &str) -> Option<&Self> {
        let Content::Table(entries) = &self.content else { return None };
        entries.iter().find(|entry| entry.key == key).map(|entry| &entry.value)
    }

    /// Adds the words of all the text in it, and of the keys that have an expression in them.
    pub(super) fn collect_words<'a>(&'a self, words: &mut HashSet<&'a str>) {
        let split = |text: &'a str| text.split(|c| !crate::expr::is_word(c));
        match &self.content {
            Content::Scalar(_) => {}
            Content::Text(text) => words.extend(split(text)),
            Content::List(items) => items.iter().for_each(|item| item.collect_words(words)),
            Content::Table(entries) => {
                for entry in entries {
                    if entry.key.contains("${") {
                        words.extend(split(&entry.key));
                    }
                    entry.value.collect_words(words);
                }
            }
        }
    }

    pub(super) fn number(&self) -> Result<usize> {
        match &self.content {
            Content::Scalar(value @ Val::Int(0..)) => value.as_int(),
            _ => Err(self.expected("a whole number, counting from 0,")),
        }
    }

    /// One of `known`.
    pub(super) fn choice(&self, known: &[&'static str]) -> Result<&'static str> {
        let text = self.text()?;
        let unknown = || {
            self.place
                .error(format!("`{text}` is not known here"), suggest(text, known.iter().copied()))
        };
        known.iter().copied().find(|&word| word == text).ok_or_else(unknown)
    }

    /// The items of a list; anything else stands for a list of itself.
    pub(super) fn items(&self) -> &[Self] {
        if let Content::List(items) = &self.content { items } else { std::slice::from_ref(self) }
    }

    pub(super) fn entries(&self) -> Result<&[Entry]> {
        if let Content::Table(entries) = &self.content {
            Ok(entries)
        } else {
            Err(self.expected("a table"))
        }
    }

    /// A table that has no keys but the `known` ones.
    pub(super) fn table(&self, known: &[&str]) -> Result<Table<'_>> {
        let entries = self.entries()?;
        let Some(stray) = entries.iter().find(|entry| !known.contains(&entry.key.as_str())) else {
            return Ok(Table { place: &self.place, entries });
        };
        Err(stray.key_place.error(
            format!("unknown key `{}`", stray.key),
            suggest(&stray.key, known.iter().copied()),
        ))
    }
}

pub(super) struct Table<'a> {
    pub(super) place: &'a Place,
    entries: &'a [Entry],
}

impl<'a> Table<'a> {
    /// Entries whose keys have been checked already.
    pub(super) fn new(place: &'a Place, entries: &'a [Entry]) -> Self {
        Self { place, entries }
    }

    pub(super) fn entries(&self) -> &'a [Entry] {
        self.entries
    }

    pub(super) fn node(&self, key: &str) -> Option<&'a Node> {
        self.entries.iter().find(|entry| entry.key == key).map(|entry| &entry.value)
    }

    /// Fails if it has two of `keys`.
    pub(super) fn at_most_one(&self, keys: &[&str]) -> Result<()> {
        let mut present = keys.iter().filter_map(|key| Some((key, self.node(key)?)));
        match (present.next(), present.next()) {
            (Some((first, _)), Some((second, node))) => Err(node
                .place
                .error(format!("this cannot have both `{first}` and `{second}`"), "remove one")),
            _ => Ok(()),
        }
    }

    pub(super) fn get<T>(
        &self,
        key: &str,
        read: impl FnOnce(&'a Node) -> Result<T>,
    ) -> Result<Option<T>> {
        self.node(key).map(read).transpose()
    }

    pub(super) fn require<T>(
        &self,
        key: &str,
        read: impl FnOnce(&'a Node) -> Result<T>,
    ) -> Result<T> {
        self.get(key, read)?.ok_or_else(|| {
            self.place.error(format!("`{key}` is missing here"), format!("add `{key} = …`"))
        })
    }

    pub(super) fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key, Node::flag)?.unwrap_or(false))
    }

    /// Each item under `key`, which may be one or a list.
    pub(super) fn list<T>(
        &self,
        key: &str,
        read: impl FnMut(&'a Node) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.node(key).map_or(&[][..], Node::items).iter().map(read).collect()
    }

    /// Each entry of the table under `key`.
    pub(super) fn map<T, C: FromIterator<(String, T)>>(
        &self,
        key: &str,
        read: impl Fn(&'a Entry) -> Result<T>,
    ) -> Result<C> {
        let entries = self.get(key, Node::entries)?.unwrap_or_default();
        entries.iter().map(|entry| Ok((entry.key.clone(), read(entry)?))).collect()
    }
}
