//! Everything that describes one output: how it is written in TOML, and how one section extends another.

use indexmap::IndexMap;
use tensorferry_store::{DType, NoticeKind, Result};

use super::formula::{Expr, Text};
use super::rule::{self, Group, Rule};
use super::table::{Content, Entry, Node, Place, Table};
use crate::inputs::MAIN;

pub(super) const KEYS: &[&str] = &[
    "to",
    "file",
    "when",
    "detect",
    "dtype",
    "carry",
    "keep_metadata",
    "template",
    "vars",
    "ranges",
    "builtins",
    "check",
    "metadata",
    "files",
    "tensors",
    "group",
    "cast",
];
const FORMATS: &[&str] = &["safetensors", "torch", "paddle", "ggml", "gguf"];
const TYPES: [&str; 12] =
    ["u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64", "f32", "f64", "bool", "string"];

#[derive(Clone, Debug, Default)]
pub(crate) struct Section {
    pub(crate) to: Option<&'static str>,
    pub(crate) file: Option<Text>,
    pub(crate) when: Option<Expr>,
    pub(crate) detect: Option<Expr>,
    pub(crate) dtype: Option<Expr>,
    /// `Some(None)` carries nothing.
    pub(crate) carry: Option<Option<String>>,
    pub(crate) keep_metadata: Option<bool>,
    pub(crate) template: Option<Template>,
    pub(crate) vars: IndexMap<String, Expr>,
    pub(crate) ranges: IndexMap<String, Expr>,
    pub(crate) builtins: IndexMap<String, BuiltinCall>,
    pub(crate) checks: Vec<Check>,
    pub(crate) metadata: IndexMap<String, MetadataKey>,
    pub(crate) files: IndexMap<String, JsonFile>,
    pub(crate) rules: Vec<Rule>,
    pub(crate) casts: Vec<CastRule>,
}

#[derive(Clone, Debug)]
pub(crate) struct Template {
    pub(crate) input: String,
    /// Whether a tensor that the template lacks is left out, rather than an error.
    pub(crate) selects: bool,
    pub(crate) optional: Vec<Text>,
    pub(crate) compare: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct BuiltinCall {
    pub(crate) place: Place,
    pub(crate) function: String,
    pub(crate) input: String,
    pub(crate) when: Option<Expr>,
    pub(crate) args: IndexMap<String, Expr>,
}

#[derive(Clone, Debug)]
pub(crate) struct Check {
    pub(crate) that: Expr,
    /// `None` is an error.
    pub(crate) level: Option<NoticeKind>,
    pub(crate) message: Text,
    pub(crate) help: Option<Text>,
}

#[derive(Clone, Debug)]
pub(crate) struct MetadataKey {
    pub(crate) key: Text,
    pub(crate) value: MetadataValue,
    pub(crate) when: Option<Expr>,
    pub(crate) optional: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum MetadataValue {
    Text(Text),
    Typed(&'static str, Expr),
}

#[derive(Clone, Debug)]
pub(crate) struct JsonFile {
    pub(crate) json: Expr,
    /// Dotted paths to overwrite.
    pub(crate) set: IndexMap<String, Expr>,
    pub(crate) when: Option<Expr>,
}

#[derive(Clone, Debug)]
pub(crate) struct CastRule {
    pub(crate) names: Vec<Text>,
    pub(crate) ranks: Vec<usize>,
    pub(crate) from: Vec<String>,
    pub(crate) when: Option<Expr>,
    pub(crate) to: DType,
}

impl Section {
    pub(super) fn read(table: &Table<'_>) -> Result<Self> {
        let mut rules = table
            .get("tensors", |node| rule::read_rules(node, &Group::default()))?
            .unwrap_or_default();
        rules.extend(table.list("group", rule::read_group)?.into_iter().flatten());
        Ok(Self {
            to: table.get("to", |node| node.choice(FORMATS))?,
            file: table.get("file", Text::read)?,
            when: table.get("when", Expr::read)?,
            detect: table.get("detect", Expr::read)?,
            dtype: table.get("dtype", Expr::read)?,
            carry: table.get("carry", |node| match node.flag() {
                Ok(carry) => Ok(carry.then(|| MAIN.to_owned())),
                Err(_) => node.string().map(Some),
            })?,
            keep_metadata: table.get("keep_metadata", Node::flag)?,
            template: table.get("template", read_template)?,
            vars: expressions(table, "vars")?,
            ranges: expressions(table, "ranges")?,
            builtins: table.map("builtins", read_call)?,
            checks: table.list("check", read_check)?,
            metadata: table.map("metadata", read_metadata_key)?,
            files: table.map("files", read_file)?,
            rules,
            casts: table.list("cast", read_cast)?,
        })
    }

    /// Lays `child` over this section. Its entries replace those with the same key, and its casts come first.
    pub(super) fn extend(&mut self, child: &Self) {
        let child = child.clone();
        self.to = child.to.or(self.to);
        self.file = child.file.or(self.file.take());
        self.when = child.when.or(self.when.take());
        self.detect = child.detect;
        self.dtype = child.dtype.or(self.dtype.take());
        self.carry = child.carry.or(self.carry.take());
        self.keep_metadata = child.keep_metadata.or(self.keep_metadata);
        self.template = child.template.or(self.template.take());
        self.vars.extend(child.vars);
        self.ranges.extend(child.ranges);
        self.builtins.extend(child.builtins);
        self.checks.extend(child.checks);
        self.metadata.extend(child.metadata);
        self.files.extend(child.files);
        let replaced: std::collections::HashSet<&str> =
            child.rules.iter().map(|rule| rule.key.as_str()).collect();
        self.rules.retain(|rule| !replaced.contains(rule.key.as_str()));
        self.rules.extend(child.rules);
        self.casts.splice(..0, child.casts);
    }
}

fn expressions(table: &Table<'_>, key: &str) -> Result<IndexMap<String, Expr>> {
    table.map(key, |entry| Expr::read(&entry.value))
}

fn read_template(node: &Node) -> Result<Template> {
    let table = node.table(&["input", "selects", "optional", "compare"])?;
    Ok(Template {
        input: table.require("input", Node::string)?,
        selects: table.flag("selects")?,
        optional: table.list("optional", Text::read)?,
        compare: table.flag("compare")?,
    })
}

fn read_call(entry: &Entry) -> Result<BuiltinCall> {
    let table = entry.value.table(&["call", "input", "when", "args"])?;
    Ok(BuiltinCall {
        place: table.require("call", |node| Ok(node.place.clone()))?,
        function: table.require("call", Node::string)?,
        input: table.get("input", Node::string)?.unwrap_or(MAIN.to_owned()),
        when: table.get("when", Expr::read)?,
        args: expressions(&table, "args")?,
    })
}

fn read_check(node: &Node) -> Result<Check> {
    let table = node.table(&["that", "error", "warning", "note", "help"])?;
    table.at_most_one(&["error", "warning", "note"])?;
    let levels = [("warning", NoticeKind::Warning), ("note", NoticeKind::Note)];
    let level = levels.into_iter().find(|(key, _)| table.node(key).is_some());
    Ok(Check {
        that: table.require("that", Expr::read)?,
        level: level.map(|(_, kind)| kind),
        message: table.require(level.map_or("error", |(key, _)| key), Text::read)?,
        help: table.get("help", Text::read)?,
    })
}

fn read_metadata_key(entry: &Entry) -> Result<MetadataKey> {
    let (node, key) = (&entry.value, Text::new(&entry.key, &entry.key_place)?);
    let plain = |value| Ok(MetadataKey { key: key.clone(), value, when: None, optional: false });
    let untyped = || {
        node.place.error(
            "this value needs a type",
            "write it like `{ u32 = 12 }` or `{ f32 = \"config.eps\" }`",
        )
    };
    if entry.key_place.is_followed_by('.') {
        return Err(entry
            .key_place
            .error("this key has dots outside quotes", "put the whole key in quotes"));
    }
    match &node.content {
        Content::Text(_) => plain(MetadataValue::Text(Text::read(node)?)),
        _ if node.flag().is_ok() => plain(MetadataValue::Typed("bool", Expr::read(node)?)),
        Content::Table(_) => {
            let table = node.table(&[&TYPES[..], &["when", "optional"]].concat())?;
            table.at_most_one(&TYPES)?;
            let kind =
                TYPES.into_iter().find(|kind| table.node(kind).is_some()).ok_or_else(untyped)?;
            let value = MetadataValue::Typed(kind, table.require(kind, Expr::read)?);
            Ok(MetadataKey {
                key,
                value,
                when: table.get("when", Expr::read)?,
                optional: table.flag("optional")?,
            })
        }
        _ => Err(untyped()),
    }
}

fn read_file(entry: &Entry) -> Result<JsonFile> {
    let table = entry.value.table(&["json", "set", "when"])?;
    Ok(JsonFile {
        json: table.require("json", Expr::read)?,
        set: expressions(&table, "set")?,
        when: table.get("when", Expr::read)?,
    })
}

fn read_cast(node: &Node) -> Result<CastRule> {
    let table = node.table(&["names", "rank", "from", "when", "to"])?;
    Ok(CastRule {
        names: table.list("names", Text::read)?,
        ranks: table.list("rank", Node::number)?,
        from: table.list("from", read_dtype_name)?,
        when: table.get("when", Expr::read)?,
        to: table.require("to", rule::read_dtype)?,
    })
}

fn read_dtype_name(node: &Node) -> Result<String> {
    let name = node.string()?;
    // The quantised types are defined elsewhere, and all have such names.
    if !(name.contains('q') || name.ends_with("fp4")) {
        name.parse::<DType>().map_err(|error| node.place.blame(error))?;
    }
    Ok(name)
}
