//! From a pickle's values, which may have cycles and any depth, to a bounded tree of data.

use std::collections::HashMap;
use std::sync::Arc;

use tensorferry_store::{Error, ErrorKind, Limit, Plain, PlainObject, Result};

use crate::arena::{Id, StringKind, Value};
use crate::{Dialect, Node, Reading};

/// Whoever is given the tree recurses through it, so no option raises this.
const DEEPEST: usize = 64;
/// A longer string is some blob, which should not keep the settings beside it from being read.
const LONGEST_STRING: u64 = 16 << 20;

impl<'a> Node<'a> {
    /// This value and all that it holds, as data. `dialect` says which values are tensors.
    ///
    /// [`Limit::PickleValues`] bounds the tree with each shared branch counted at every use.
    pub fn to_plain(self, dialect: &mut dyn Dialect<'a>) -> Result<Plain> {
        let tree = Builder::new(dialect).value(self, 0);
        tree.map_err(|error| error.in_file(self.pickle.source.name()))
    }

    /// Like [`to_plain`](Self::to_plain) for each key and value of a dict that is too large to hold
    /// as data, which takes several times the memory of the pickle.
    pub fn for_each_plain_entry(
        self,
        dialect: &mut dyn Dialect<'a>,
        visit: &mut dyn FnMut(&Plain, &Plain) -> Result<()>,
    ) -> Result<()> {
        let mut builder = Builder::new(dialect);
        for (key, value) in self.entries() {
            visit(&builder.value(key, 0)?, &builder.value(value, 0)?)?;
            // The count of values goes on, since it also bounds the time.
            (builder.built, builder.text) = (HashMap::new(), 0);
        }
        Ok(())
    }
}

struct Builder<'a, 'd> {
    dialect: &'d mut dyn Dialect<'a>,
    /// `None` while a value is being built, which is how a cycle shows.
    built: HashMap<Id, Option<Built>>,
    values: u64,
    text: u64,
    /// The lowest level that the value now being built reaches.
    deepest: usize,
}

/// A branch, with what each further use of it adds to the tree.
struct Built {
    plain: Plain,
    values: u64,
    height: usize,
}

impl<'a, 'd> Builder<'a, 'd> {
    fn new(dialect: &'d mut dyn Dialect<'a>) -> Self {
        Self { dialect, built: HashMap::new(), values: 0, text: 0, deepest: 0 }
    }

    fn value(&mut self, node: Node<'a>, depth: usize) -> Result<Plain> {
        self.deepest = self.deepest.max(depth);
        self.count(node, 1)?;
        if let Some(scalar) = scalar(node) {
            return Ok(scalar);
        }
        match self.built.get(&node.id) {
            Some(None) => Ok(unread("it contains itself")),
            Some(Some(built)) if depth + built.height <= DEEPEST => {
                let (plain, values) = (built.plain.clone(), built.values);
                self.deepest = self.deepest.max(depth + built.height);
                self.count(node, values)?;
                Ok(plain)
            }
            None if depth < DEEPEST => self.build_once(node, depth),
            _ => Ok(unread("it is nested too deeply")),
        }
    }

    fn build_once(&mut self, node: Node<'a>, depth: usize) -> Result<Plain> {
        self.built.insert(node.id, None);
        let values_before = self.values;
        let deepest_before = std::mem::replace(&mut self.deepest, depth);
        let plain = match self.build(node, depth + 1) {
            Err(error) if is_fatal(&error) => return Err(error),
            // One damaged value matters only to whoever needs it.
            Err(error) => unread(error.message()),
            Ok(plain) => plain,
        };
        let (values, height) = (self.values - values_before, self.deepest - depth);
        self.built.insert(node.id, Some(Built { plain: plain.clone(), values, height }));
        self.deepest = self.deepest.max(deepest_before);
        Ok(plain)
    }

    /// `depth` is that of the values inside `node`.
    fn build(&mut self, node: Node<'a>, depth: usize) -> Result<Plain> {
        if let Some(string) = self.string(node)? {
            return Ok(string);
        }
        if !node.is_leaf()
            && let Some(known) = self.known_to_dialect(node, depth)?
        {
            return Ok(known);
        }
        if let Some(array) = node.as_array()? {
            return Ok(Plain::Array(array));
        }
        if let Some(number) = node.numpy_scalar()? {
            return Ok(number);
        }
        Ok(match node.value() {
            Value::Global(index) => Plain::Global(node.pickle.globals[index as usize].clone()),
            Value::Tuple(_) => Plain::Tuple(self.items(node, depth)?.into()),
            Value::List { .. } => Plain::List(self.items(node, depth)?.into()),
            Value::Set { .. } => Plain::Set(self.items(node, depth)?.into()),
            Value::Dict { .. } => Plain::Dict(self.entries(node.entries(), depth)?.into()),
            Value::Object { .. } => self.object(node, depth)?,
            Value::BigInt(_) => unread("it is an integer of more than 128 bits"),
            _ => unread("it is stored outside the pickle"),
        })
    }

    fn known_to_dialect(&mut self, node: Node<'a>, depth: usize) -> Result<Option<Plain>> {
        Ok(Some(match self.dialect.read(node)? {
            Some(Reading::Tensor(tensor, _)) => Plain::Tensor(tensor),
            Some(Reading::Wrapper(inner)) => self.value(inner, depth)?,
            Some(Reading::Entries { listed, .. }) if node.entries().len() > 0 => {
                Plain::Dict(self.entries(listed, depth)?.into())
            }
            // A module, whose parameters and children are attributes to those who use it.
            Some(Reading::Entries { listed, unlisted }) => {
                let attributes = self.entries(listed.into_iter().chain(unlisted), depth)?;
                let (class, state) =
                    (node.callable().unwrap_or("?"), Plain::Dict(attributes.into()));
                Plain::Object(Arc::new(PlainObject::new(class, Vec::new(), state)))
            }
            Some(Reading::Part { .. }) | None => return Ok(None),
        }))
    }

    fn object(&mut self, node: Node<'a>, depth: usize) -> Result<Plain> {
        let mut object = PlainObject::new(node.callable().unwrap_or("?"), Vec::new(), Plain::None);
        self.count_text(node, object.class.len() as u64)?;
        if let Some(args) = node.args() {
            object.args = self.items(args, depth)?;
        }
        object.items = self.items(node, depth)?;
        object.entries = self.entries(node.entries(), depth)?;
        if let Some(state) = node.state() {
            object.state = self.value(state, depth)?;
        }
        // Older protocols spell a set as a call.
        if &*object.class == "builtins.set" && object.args.iter().all(|arg| arg.items().is_empty())
        {
            return Ok(Plain::Set(object.items.into()));
        }
        Ok(Plain::Object(Arc::new(object)))
    }

    fn items(&mut self, node: Node<'a>, depth: usize) -> Result<Vec<Plain>> {
        node.items().map(|item| self.value(item, depth)).collect()
    }

    fn entries(
        &mut self,
        entries: impl IntoIterator<Item = (Node<'a>, Node<'a>)>,
        depth: usize,
    ) -> Result<Vec<(Plain, Plain)>> {
        let mut built = Vec::new();
        for (key, value) in entries {
            built.push((self.value(key, depth)?, self.value(value, depth)?));
        }
        Ok(built)
    }

    /// Text or bytes, however they are spelt.
    fn string(&mut self, node: Node<'a>) -> Result<Option<Plain>> {
        let (kind, len) = match node.value() {
            Value::String(kind, span) => (kind, u64::from(span.len)),
            Value::StringInFile(kind, index) => {
                let range = &node.pickle.ranges[index as usize];
                (kind, range.end - range.start)
            }
            _ => return self.bytes(node),
        };
        if kind == StringKind::Bytes {
            return self.bytes(node);
        }
        if len > LONGEST_STRING {
            return Ok(Some(unread("it is too long")));
        }
        self.count_text(node, len)?;
        Ok(node.read_text()?.map(|text| Plain::Text(text.into())))
    }

    fn bytes(&mut self, node: Node<'a>) -> Result<Option<Plain>> {
        let Some((source, range)) = node.as_bytes()? else { return Ok(None) };
        let len = range.end - range.start;
        if len > LONGEST_STRING {
            return Ok(Some(unread("it is too long")));
        }
        self.count_text(node, len)?;
        Ok(Some(Plain::Bytes(source.read_vec(range.start, len, &node.pickle.limits)?.into())))
    }

    fn count(&mut self, node: Node<'a>, values: u64) -> Result<()> {
        self.values = self.values.saturating_add(values);
        node.pickle.limits.check(Limit::PickleValues, self.values)?;
        node.pickle.spend(0)
    }

    fn count_text(&mut self, node: Node<'a>, bytes: u64) -> Result<()> {
        self.text += bytes;
        node.pickle.limits.check(Limit::HeaderBytes, self.text)?;
        // Counted as values too, so that a shared string is counted again at each use.
        self.count(node, bytes / 64)
    }
}

fn scalar(node: Node<'_>) -> Option<Plain> {
    match node.value() {
        Value::None => Some(Plain::None),
        Value::Bool(flag) => Some(Plain::Bool(flag)),
        Value::Float(number) => Some(Plain::Float(number)),
        _ => node.as_int().map(Plain::Int),
    }
}

fn unread(reason: &str) -> Plain {
    Plain::Unread(reason.into())
}

fn is_fatal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Io | ErrorKind::Limit | ErrorKind::Cancelled)
}
