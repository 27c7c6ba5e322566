//! Everything that describes one output: how it is written in TOML.

use indexmap::IndexMap;
use tensorferry_store::{Notice, Result};

use super::formula::{Expr, Text};
use super::keys::Key;
use super::rule::{self, DTypeName, Rule};
use super::table::{Content, Entry, Node, Place, Table};
use crate::expr::{Ast, Val};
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
    "wrap",
    "sub_folders",
    "keys",
    "keys_in",
    "rename",
    "needs",
    "offers",
    "vars",
    "ranges",
    "marks",
    "builtins",
    "check",
    "metadata",
    "files",
    "tensors",
    "group",
    "cast",
];
/// What `to` can name: the formats, and the runtimes that have layouts of their own.
const FORMATS: &[&str] = &[
    "safetensors",
    "torch",
    "paddle",
    "ggml",
    "gguf",
    "npz",
    "npy",
    "mlx",
    "vllm",
    "comfyui",
    "diffusers",
];
pub(super) const TYPES: [&str; 12] =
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
    pub(crate) wrap: Option<Text>,
    pub(crate) sub_folders: Option<Expr>,
    pub(super) keys: Vec<Key>,
    pub(crate) vars: IndexMap<String, Expr>,
    pub(crate) ranges: IndexMap<String, Expr>,
    pub(crate) marks: IndexMap<String, Expr>,
    pub(crate) builtins: IndexMap<String, BuiltinCall>,
    pub(crate) checks: Vec<Check>,
    pub(crate) metadata: IndexMap<String, MetadataKey>,
    pub(crate) files: IndexMap<String, JsonFile>,
    pub(crate) renames: Vec<Rule>,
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
    /// Whether a program may leave the function out of its built-ins.
    pub(crate) optional: bool,
    pub(crate) args: IndexMap<String, Expr>,
}

/// The keys under which a check can have its message, the gravest first.
pub(super) const CHECK_LEVELS: &[&str] = &["error", "incomplete", "inexact", "warning", "note"];

type Level = fn(String) -> Notice;

#[derive(Clone, Debug)]
pub(crate) struct Check {
    pub(crate) name: Option<String>,
    pub(crate) that: Expr,
    /// Makes what a failure gives. `None` is an error.
    pub(crate) level: Option<Level>,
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
    pub(crate) from: Vec<DTypeName>,
    pub(crate) when: Option<Expr>,
    pub(crate) to: DTypeName,
}

impl Section {
    pub(super) fn read(table: &Table<'_>) -> Result<Self> {
        let renames: Vec<(String, Rule)> = table.map("rename", rule::read_rename)?;
        let keys: Vec<(String, Key)> = table.map("keys", Key::read)?;
        let mut section = Self {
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
            wrap: table.get("wrap", Text::read)?,
            sub_folders: table.get("sub_folders", Expr::read)?,
            keys: Vec::new(),
            vars: expressions(table, "vars")?,
            ranges: expressions(table, "ranges")?,
            marks: expressions(table, "marks")?,
            builtins: table.map("builtins", read_call)?,
            checks: table.list("check", read_check)?,
            metadata: table.map("metadata", read_metadata_key)?,
            files: table.map("files", read_file)?,
            renames: renames.into_iter().map(|(_, rename)| rename).collect(),
            rules: table.list("group", rule::read_group)?.into_iter().flatten().collect(),
            casts: table.list("cast", read_cast)?,
        };
        let config = table.get("keys_in", Node::text)?.unwrap_or("config");
        for (_, key) in keys {
            key.add_to(&mut section, config);
            section.keys.push(key);
        }
        super::keys::add_filled(&mut section);
        Ok(section)
    }

    /// Whether it has a variable or a built-in called `name`.
    pub(super) fn defines(&self, name: &str) -> bool {
        self.vars.contains_key(name) || self.builtins.contains_key(name)
    }

    /// The reverse conversion: `own`, which is `[reverse]`, with what it shares with this section.
    pub(super) fn reversed(&self, mut own: Self) -> Self {
        for (shared, own) in [(&self.vars, &mut own.vars), (&self.ranges, &mut own.ranges)] {
            let overrides = std::mem::replace(own, shared.clone());
            own.extend(overrides);
        }
        // Files that fit the names on both sides do so on the way back too.
        if own.carry.is_none() && self.carry == Some(Some(MAIN.to_owned())) {
            own.carry.clone_from(&self.carry);
        }
        own.template = own.template.or_else(|| self.template.clone());
        own.sub_folders = own.sub_folders.or_else(|| self.sub_folders.clone());
        own.renames.splice(..0, self.renames.clone());
        super::keys::add_reverse(&self.keys, &mut own);
        own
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
    let table = entry.value.table(&["call", "input", "when", "optional", "args"])?;
    Ok(BuiltinCall {
        place: table.require("call", |node| Ok(node.place.clone()))?,
        function: table.require("call", Node::string)?,
        input: table.get("input", Node::string)?.unwrap_or(MAIN.to_owned()),
        when: table.get("when", Expr::read)?,
        optional: table.flag("optional")?,
        args: expressions(&table, "args")?,
    })
}

fn read_check(node: &Node) -> Result<Check> {
    let table = node.table(&[&["name", "that", "help"], CHECK_LEVELS].concat())?;
    table.at_most_one(CHECK_LEVELS)?;
    let levels: [(_, Level); 4] = [
        ("incomplete", Notice::incomplete),
        ("inexact", Notice::inexact),
        ("warning", Notice::warning),
        ("note", Notice::note),
    ];
    let level = levels.into_iter().find(|(key, _)| table.node(key).is_some());
    Ok(Check {
        name: table.get("name", Node::string)?,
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
        // It only displaces an inherited key.
        Content::Table(_) if node.child("drop").is_some() => {
            let never =
                Expr { ast: Ast::Literal(Val::Bool(false)).into(), place: node.place.clone() };
            if !node.table(&["drop"])?.flag("drop")? {
                return Err(untyped());
            }
            let value = MetadataValue::Typed("bool", never.clone());
            Ok(MetadataKey { key, value, when: Some(never), optional: true })
        }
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
        from: table.list("from", DTypeName::read)?,
        when: table.get("when", Expr::read)?,
        to: table.require("to", DTypeName::read_target)?,
    })
}
