//! Looking at one value.

use std::fmt;
use std::hash::{Hash, Hasher};

use crate::Pickle;
use crate::arena::{Body, Id, SHORT_STRING, StringKind, Value};

/// One value of a [`Pickle`]. Two nodes are equal when they are the same value, as with Python's `is`.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub(crate) pickle: &'a Pickle,
    pub(crate) id: Id,
}

impl<'a> Node<'a> {
    /// The value of a `bool`.
    pub fn as_bool(self) -> Option<bool> {
        if let Value::Bool(flag) = self.value() { Some(flag) } else { None }
    }

    /// The value of an `int`, if it fits `T`.
    pub fn as_int<T: TryFrom<i128>>(self) -> Option<T> {
        let wide = match self.value() {
            Value::Int(number) => number.into(),
            Value::BigInt(span) if span.len > 0 => signed(&self.pickle.heap[span.range()]),
            _ => return None,
        };
        wide.try_into().ok()
    }

    /// A tuple or list of at most 64 integers that are not negative: a shape, or strides.
    pub fn as_sizes(self) -> Option<Vec<usize>> {
        let is_sequence = matches!(self.value(), Value::Tuple(_) | Value::List { .. });
        let items = match self.callable() {
            Some("torch.Size") => self.arg(0)?.items(),
            _ => is_sequence.then(|| self.items())?,
        };
        if items.len() > 64 { None } else { items.map(Self::as_int).collect() }
    }

    /// The text of a string of at most 1 KiB.
    pub fn as_str(self) -> Option<&'a str> {
        match self.value() {
            Value::String(kind, span)
                if kind != StringKind::Bytes && span.len as usize <= SHORT_STRING =>
            {
                self.pickle.count(span.len as usize / 64);
                str::from_utf8(&self.pickle.heap[span.range()]).ok()
            }
            _ => None,
        }
    }

    /// The `module.name` of a class, function or constant. Python 2's modules have their Python 3 names.
    pub fn as_global(self) -> Option<&'a str> {
        if let Value::Global(index) = self.value() {
            Some(&self.pickle.globals[index as usize])
        } else {
            None
        }
    }

    /// Whether this is a tuple, or a call of `tuple`.
    pub fn is_tuple(self) -> bool {
        matches!(self.value(), Value::Tuple(_)) || self.callable() == Some("builtins.tuple")
    }

    /// The id, if this stands for an object that is stored outside the pickle.
    pub fn persistent_id(self) -> Option<Self> {
        if let Value::Persistent(id) = self.value() { Some(self.pickle.node(id)) } else { None }
    }

    /// The name of the class or function whose call would make this value.
    pub fn callable(self) -> Option<&'a str> {
        let Value::Object { callee, .. } = self.value() else { return None };
        let callee = self.pickle.node(callee);
        callee.as_global().or_else(|| callee.persistent_id()?.item(1)?.as_global())
    }

    /// The tuple of that call's arguments.
    pub fn args(self) -> Option<Self> {
        if let Value::Object { args, .. } = self.value() {
            Some(self.pickle.node(args))
        } else {
            None
        }
    }

    /// One of the [`args`](Self::args).
    pub fn arg(self, index: usize) -> Option<Self> {
        self.args()?.item(index)
    }

    /// What an object's `__setstate__` would be given: usually the dict of its attributes.
    pub fn state(self) -> Option<Self> {
        self.body().state.map(|id| self.pickle.node(id))
    }

    /// The items of a tuple, list or set, or of an object that is one. Other values have none.
    pub fn items(self) -> impl ExactSizeIterator<Item = Self> {
        let ids = self.item_ids();
        self.pickle.count(ids.len());
        ids.iter().map(move |&id| self.pickle.node(id))
    }

    /// One of the [`items`](Self::items).
    pub fn item(self, index: usize) -> Option<Self> {
        self.item_ids().get(index).map(|&id| self.pickle.node(id))
    }

    /// The keys and values of a dict, or of an object that is one. Other values have none.
    pub fn entries(self) -> impl ExactSizeIterator<Item = (Self, Self)> {
        let pairs = self.body().entries.as_chunks().0;
        self.pickle.count(pairs.len());
        pairs.iter().map(move |&[key, value]| (self.pickle.node(key), self.pickle.node(value)))
    }

    /// The value of one of the [`entries`](Self::entries). It takes time in proportion to their number.
    pub fn get(self, key: &str) -> Option<Self> {
        self.entries()
            .filter(|(found, _)| found.as_str() == Some(key))
            .last()
            .map(|(_, value)| value)
    }

    pub(crate) fn value(self) -> Value {
        self.pickle.values[self.id as usize]
    }

    pub(crate) fn item_ids(self) -> &'a [Id] {
        match self.value() {
            Value::Tuple(span) => &self.pickle.members[span.range()],
            _ => &self.body().items,
        }
    }

    pub(crate) fn body(self) -> &'a Body {
        match self.value() {
            Value::List { body }
            | Value::Set { body }
            | Value::Dict { body }
            | Value::Object { body, .. } => &self.pickle.bodies[body as usize],
            _ => &self.pickle.bodies[0],
        }
    }

    /// Whether there can be no tensor in it.
    pub(crate) fn is_leaf(self) -> bool {
        !matches!(self.value(), Value::Object { .. } | Value::Persistent(_))
            && self.item_ids().is_empty()
            && self.body().entries.is_empty()
    }
}

/// Reads at most 16 bytes of little-endian two's complement.
pub(crate) fn signed(bytes: &[u8]) -> i128 {
    let sign = bytes.last().map_or(0, |&top| i128::from(top as i8 >> 7));
    bytes.iter().rev().fold(sign, |number, &byte| number << 8 | i128::from(byte))
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && std::ptr::eq(self.pickle, other.pickle)
    }
}

impl Eq for Node<'_> {}

impl Hash for Node<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl fmt::Debug for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary())
    }
}
