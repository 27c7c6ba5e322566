//! Ordered, typed metadata: hyperparameters, vocabularies and whatever else travels beside the tensors.

use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;

/// Keys and their values, in the order of the file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(IndexMap<String, Value>);

impl Metadata {
    /// What to tell the user on writing a format that has no metadata.
    #[doc(hidden)]
    pub fn left_out_notice(&self) -> Option<crate::Notice> {
        // That pair only says which framework the tensors suit.
        let lost =
            self.iter().filter(|&(key, value)| (key, value.as_str()) != ("format", Some("pt")));
        let keys: Vec<&str> = lost.map(|(key, _)| key).collect();
        if keys.is_empty() {
            return None;
        }
        let (count, keys) =
            (crate::text::count(keys.len(), "metadata key"), crate::text::list(keys));
        let message = format!("left out {count} that the format cannot hold: {keys}");
        Some(crate::Notice::note(message).with_code("metadata-left-out"))
    }

    /// No keys.
    pub fn new() -> Self {
        Self::default()
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// Sets a key and returns its old value. A key that was there keeps its place.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        self.0.insert(key.into(), value.into())
    }

    /// Removes a key, keeping the order of the others.
    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.shift_remove(key)
    }

    /// The keys and values, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<'a> IntoIterator for &'a Metadata {
    type Item = (&'a str, &'a Value);
    type IntoIter = Box<dyn ExactSizeIterator<Item = Self::Item> + Send + Sync + 'a>;

    fn into_iter(self) -> Self::IntoIter {
        Box::new(self.iter())
    }
}

impl<K: Into<String>, V: Into<Value>> Extend<(K, V)> for Metadata {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, pairs: I) {
        self.0.extend(pairs.into_iter().map(|(key, value)| (key.into(), value.into())));
    }
}

impl<K: Into<String>, V: Into<Value>> FromIterator<(K, V)> for Metadata {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let mut metadata = Self::new();
        metadata.extend(pairs);
        metadata
    }
}

macro_rules! values {
    ($($variant:ident($rust:ty) $name:literal $doc:literal,)*) => {
        /// A metadata value. The types are GGUF's, which cover those of the other formats.
        ///
        /// llama.cpp insists on a key's type, mostly `u32` or `f32`, so write `2u32` and `1e-5f32`: a bare `2` is
        /// an `i32`, and `1e-5` an `f64`.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Value {
            $(#[doc = concat!("One ", $doc, ".")] $variant($rust),)*
        }

        /// Values of one type. Cloning shares them.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Array {
            $(#[doc = concat!("Each item is one ", $doc, ".")] $variant(Arc<[$rust]>),)*
        }

        impl Value {
            /// The type's name, such as `u32`, `string` or `[f32]`.
            #[allow(unreachable_patterns, reason = "the second list has `Array` again")]
            pub fn type_name(&self) -> &'static str {
                match self {
                    $(Self::Array(Array::$variant(_)) => concat!("[", $name, "]"),)*
                    $(Self::$variant(_) => $name,)*
                }
            }
        }

        impl Array {
            /// The number of items.
            pub fn len(&self) -> usize {
                match self {
                    $(Self::$variant(items) => items.len(),)*
                }
            }

            /// A copy of one item.
            pub fn get(&self, index: usize) -> Option<Value> {
                match self {
                    $(Self::$variant(items) => items.get(index).cloned().map(Value::$variant),)*
                }
            }
        }

        $(impl From<Vec<$rust>> for Array {
            fn from(items: Vec<$rust>) -> Self {
                Self::$variant(items.into())
            }
        }

        impl From<Vec<$rust>> for Value {
            fn from(items: Vec<$rust>) -> Self {
                Self::Array(items.into())
            }
        })*
    };
}

values! {
    Bool(bool) "bool" "`bool`",
    U8(u8) "u8" "`u8`",
    I8(i8) "i8" "`i8`",
    U16(u16) "u16" "`u16`",
    I16(i16) "i16" "`i16`",
    U32(u32) "u32" "`u32`",
    I32(i32) "i32" "`i32`",
    U64(u64) "u64" "`u64`",
    I64(i64) "i64" "`i64`",
    F32(f32) "f32" "`f32`",
    F64(f64) "f64" "`f64`",
    String(String) "string" "string",
    Bytes(Vec<u8>) "string" "string that need not be UTF-8",
    Array(Array) "array" "array",
}

macro_rules! from_scalars {
    ($($variant:ident($rust:ty)),*) => {$(
        impl From<$rust> for Value {
            fn from(value: $rust) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

from_scalars!(
    Bool(bool),
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    U64(u64),
    I64(i64)
);
from_scalars!(F32(f32), F64(f64), String(String), String(&str), Array(Array));

impl Value {
    /// An integer of any width, if it fits `T`.
    pub fn as_integer<T: TryFrom<i128>>(&self) -> Option<T> {
        let wide: i128 = match *self {
            Self::U8(n) => n.into(),
            Self::I8(n) => n.into(),
            Self::U16(n) => n.into(),
            Self::I16(n) => n.into(),
            Self::U32(n) => n.into(),
            Self::I32(n) => n.into(),
            Self::U64(n) => n.into(),
            Self::I64(n) => n.into(),
            _ => return None,
        };
        wide.try_into().ok()
    }

    /// Any number.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::F32(x) => Some(x.into()),
            Self::F64(x) => Some(x),
            _ => self.as_integer::<i128>().map(|n| n as f64),
        }
    }

    /// The value of a `Bool`.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(flag) = *self { Some(flag) } else { None }
    }

    /// The text of a `String`.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    /// The items of an `Array`.
    pub fn as_array(&self) -> Option<&Array> {
        if let Self::Array(items) = self { Some(items) } else { None }
    }
}

impl Array {
    /// Strings as a file holds them: a `String` array if all are UTF-8, and else a `Bytes` array.
    pub fn from_byte_strings(items: Vec<Vec<u8>>) -> Self {
        if items.iter().any(|item| str::from_utf8(item).is_err()) {
            return Self::Bytes(items.into());
        }
        // Checked beforehand, a vocabulary goes straight into its shared allocation.
        let texts = items.into_iter().map(|item| String::from_utf8(item).unwrap_or_default());
        Self::String(texts.collect())
    }

    /// Whether there are no items.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A copy of each item.
    pub fn iter(&self) -> impl Iterator<Item = Value> {
        (0..self.len()).map_while(|index| self.get(index))
    }
}

/// A scalar in full; an array by its first items and its length.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 6;
        match self {
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::F32(x) => write!(f, "{x:?}"),
            Self::F64(x) => write!(f, "{x:?}"),
            Self::String(text) => f.write_str(text),
            Self::Bytes(bytes) => f.write_str(&String::from_utf8_lossy(bytes)),
            Self::Array(items) => {
                let shown = items
                    .iter()
                    .take(SHOWN)
                    .map(|item| item.to_string())
                    .collect::<Vec<_>>()
                    .join(", ");
                match items.len() {
                    ..=SHOWN => write!(f, "[{shown}]"),
                    len => write!(f, "[{shown}, … {len} in all]"),
                }
            }
            integer => write!(f, "{}", integer.as_integer::<i128>().unwrap_or_default()),
        }
    }
}
