//! What a pickle holds beside its tensors: epochs, hyperparameters, the shapes of a trainer's shards.
//!
//! A reader keeps none of it. It leaves a [`PlainValues`] on the checkpoint, which parses the file
//! again when asked and gives a tree of [`Plain`] data. The tree has no cycles, its depth is fixed
//! and its size is within the limits even where branches are shared, so code may simply recurse.

use std::fmt;
use std::sync::Arc;

use crate::{Callable, Checksum, Result, Tensor};

type Read = dyn Fn() -> Result<Plain> + Send + Sync;

/// The values of a torch or Paddle file that are not tensors. They are read only on request.
#[derive(Clone, Default)]
pub struct PlainValues {
    read: Option<Arc<Read>>,
    /// The `_metadata` of the state dict that was read, which has each module's version.
    #[doc(hidden)]
    pub module_versions: Option<Plain>,
    /// The torch file that they are in, and the limits that it was read with.
    #[doc(hidden)]
    pub file: Option<(Arc<dyn crate::Source>, crate::Limits)>,
}

impl PlainValues {
    /// Says how to read the whole file's tree.
    #[doc(hidden)]
    pub fn read_with(&mut self, read: impl Fn() -> Result<Plain> + Send + Sync + 'static) {
        self.read = Some(Arc::new(read));
    }

    /// Reads the whole file's tree, or gives `None` for a format that has none.
    #[doc(hidden)]
    pub fn read(&self) -> Result<Option<Plain>> {
        match &self.read {
            Some(read) => Ok(Some(read()?)),
            None => Ok(None),
        }
    }

    /// Reads the values of the whole file, whatever its root, or gives `null` if it is no pickle.
    ///
    /// Tuples and sets become arrays, keys become text, and an object becomes its attributes or
    /// else its arguments. Tensors, bytes and floats that are not finite are `null` in an array and
    /// absent from an object.
    #[cfg(feature = "json")]
    pub fn to_json(&self, limits: &crate::Limits) -> Result<serde_json::Value> {
        let Some(tree) = self.read()? else { return Ok(serde_json::Value::Null) };
        json::Converter { limits, bytes: 0 }.value(&tree)
    }
}

impl fmt::Debug for PlainValues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PlainValues").finish_non_exhaustive()
    }
}

/// A Python value as data. Cloning it is cheap.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub enum Plain {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(Arc<str>),
    Bytes(Arc<[u8]>),
    List(Arc<[Plain]>),
    Tuple(Arc<[Plain]>),
    Set(Arc<[Plain]>),
    Dict(Arc<[(Plain, Plain)]>),
    /// One of the framework's own tensors.
    Tensor(Tensor),
    /// A numpy array.
    Array(Tensor),
    /// The `module.name` of a class, function or constant.
    Global(Arc<str>),
    Object(Arc<PlainObject>),
    /// A value that could not be read, and why.
    Unread(Arc<str>),
}

/// A call that was not made, and what the pickle would have put in its result.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct PlainObject {
    /// The `module.name` of the class or function.
    pub class: Arc<str>,
    pub args: Vec<Plain>,
    /// Its content, if it is a kind of list.
    pub items: Vec<Plain>,
    /// Its content, if it is a kind of dict.
    pub entries: Vec<(Plain, Plain)>,
    /// Usually the dict of its attributes.
    pub state: Plain,
}

/// A whole pickled file as data, tensors included, and what its reader learnt on the way.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct PlainFile {
    pub tree: Plain,
    pub callables: Vec<Callable>,
    pub checksums: Vec<Checksum>,
}

/// Is given a table's name, and the key and the value of one of its entries.
#[doc(hidden)]
pub type VisitEntry<'a> = dyn FnMut(&str, &Plain, &Plain) -> Result<()> + 'a;

impl Plain {
    /// The text of a string.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// The value of an integer, if it fits `T`.
    pub fn as_int<T: TryFrom<i128>>(&self) -> Option<T> {
        if let Self::Int(number) = *self { number.try_into().ok() } else { None }
    }

    /// A shape: a sequence of integers that are not negative.
    pub fn as_sizes(&self) -> Option<Vec<usize>> {
        match self {
            Self::List(items) | Self::Tuple(items) => items.iter().map(Self::as_int).collect(),
            Self::Object(size) if &*size.class == "torch.Size" => size.args.first()?.as_sizes(),
            _ => None,
        }
    }

    /// The tensor or array.
    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(tensor) | Self::Array(tensor) = self { Some(tensor) } else { None }
    }

    /// The call, if this is one.
    pub fn as_object(&self) -> Option<&PlainObject> {
        if let Self::Object(object) = self { Some(object) } else { None }
    }

    /// A string or an integer as the part of a tensor's name that it makes.
    pub fn as_key(&self) -> Option<String> {
        match self {
            Self::Text(text) => Some(text.to_string()),
            Self::Int(number) => Some(number.to_string()),
            _ => None,
        }
    }

    /// The items of any kind of list, tuple or set. Other values have none.
    pub fn items(&self) -> &[Self] {
        match self {
            Self::List(items) | Self::Tuple(items) | Self::Set(items) => items,
            Self::Object(object) => &object.items,
            _ => &[],
        }
    }

    /// The keys and values of any kind of dict. Other values have none.
    pub fn entries(&self) -> &[(Self, Self)] {
        match self {
            Self::Dict(entries) => entries,
            Self::Object(object) => &object.entries,
            _ => &[],
        }
    }

    /// A dict's entry or an object's attribute, unless it is absent or `None`. It takes time in
    /// proportion to their number.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let attributes = match self {
            Self::Object(object) => object.attributes(),
            _ => &[],
        };
        let mut members = attributes.iter().chain(self.entries());
        match members.rfind(|(found, _)| found.as_str() == Some(key))? {
            (_, Self::None) => None,
            (_, value) => Some(value),
        }
    }
}

impl PlainObject {
    /// An instance that has only attributes or only arguments, as most have.
    pub fn new(class: &str, args: Vec<Plain>, state: Plain) -> Self {
        Self { class: class.into(), args, items: Vec::new(), entries: Vec::new(), state }
    }

    /// The attributes by name. A class with slots has them in the second of a pair of dicts.
    pub fn attributes(&self) -> &[(Plain, Plain)] {
        match self.state.items() {
            [Plain::None, slots] => slots.entries(),
            [attributes, Plain::Dict(_)] => attributes.entries(),
            _ => self.state.entries(),
        }
    }
}

#[cfg(feature = "json")]
mod json {
    use serde_json::{Map, Value};

    use super::{Plain, PlainObject};
    use crate::{Limit, Limits, Result};

    /// Counts what it makes, because JSON repeats the branches that a tree shares.
    pub(super) struct Converter<'a> {
        pub(super) limits: &'a Limits,
        pub(super) bytes: u64,
    }

    impl Converter<'_> {
        pub(super) fn value(&mut self, plain: &Plain) -> Result<Value> {
            self.spend(size_of::<Value>())?;
            Ok(match plain {
                Plain::Bool(flag) => Value::from(*flag),
                Plain::Int(number) => match serde_json::Number::from_i128(*number) {
                    Some(number) => Value::Number(number),
                    None => Value::from(*number as f64),
                },
                Plain::Float(number) => Value::from(*number),
                Plain::Text(text) | Plain::Global(text) => {
                    self.spend(text.len())?;
                    Value::from(&**text)
                }
                Plain::List(items) | Plain::Tuple(items) | Plain::Set(items) => {
                    self.array(items)?
                }
                Plain::Dict(entries) => self.map(entries)?,
                Plain::Object(object) => self.object(object)?,
                _ => Value::Null,
            })
        }

        fn object(&mut self, object: &PlainObject) -> Result<Value> {
            if !object.entries.is_empty() || object.class.starts_with("collections.OrderedDict") {
                return self.map(&object.entries);
            }
            if !object.items.is_empty() {
                return self.array(&object.items);
            }
            if !object.attributes().is_empty() {
                return self.map(object.attributes());
            }
            if object.class.starts_with("pathlib.") {
                let parts: Vec<&str> = object.args.iter().filter_map(Plain::as_str).collect();
                self.spend(parts.iter().map(|part| part.len()).sum())?;
                return Ok(Value::from(parts.join("/").replacen("//", "/", 1)));
            }
            match &object.args[..] {
                [] => Ok(Value::Null),
                // An enum's value, a device's name, or the tuple in a `torch.Size`.
                [only] => self.value(only),
                args => self.array(args),
            }
        }

        fn array(&mut self, items: &[Plain]) -> Result<Value> {
            items.iter().map(|item| self.value(item)).collect()
        }

        fn map(&mut self, entries: &[(Plain, Plain)]) -> Result<Value> {
            let mut map = Map::new();
            for (key, plain) in entries {
                let value = self.value(plain)?;
                if value.is_null() && !matches!(plain, Plain::None) {
                    continue;
                }
                let key = match self.value(key)? {
                    Value::String(text) => text,
                    other => other.to_string(),
                };
                map.insert(key, value);
            }
            Ok(Value::Object(map))
        }

        fn spend(&mut self, bytes: usize) -> Result<()> {
            self.bytes += bytes as u64;
            self.limits.check(Limit::HeaderBytes, self.bytes)
        }
    }
}
