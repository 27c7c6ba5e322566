//! The values of expressions, and their conversions.

use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::Value as Json;
use tensorferry_store::{Array, Error, Metadata, Result, Value};

#[derive(Clone, Debug)]
pub(crate) enum Val {
    Null,
    /// What was looked for and not found, which makes the eventual error precise.
    Missing(Arc<Sought>),
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Arc<str>),
    List(Arc<[Val]>),
    Map(Arc<IndexMap<String, Val>>),
    /// An array too long to be worth copying, such as a vocabulary. It has a length and items.
    Long(Array),
}

#[derive(Debug)]
pub(crate) enum Sought {
    /// A key, a file or an input, as a recipe spells it.
    Name(String),
    Tensor {
        name: String,
        file: String,
    },
}

impl Sought {
    fn error(&self) -> Error {
        match self {
            Self::Name(name) => {
                Error::not_found(format!("`{name}` is missing, and the recipe needs it")).with_help(
                    "add it there, give a config with `options.with = config=FILE`, or override \
                     the variable with `options.set`",
                )
            }
            Self::Tensor { name, file } => {
                Error::not_found(format!("the tensor `{name}` is missing, and the recipe needs it"))
                    .in_file(file)
                    .with_help("if it has another name, use `options.filter.rename`")
            }
        }
    }
}

impl Val {
    pub(crate) fn missing(name: impl Into<String>) -> Self {
        Self::Missing(Arc::new(Sought::Name(name.into())))
    }

    pub(crate) fn text(text: &str) -> Self {
        Self::Text(text.into())
    }

    pub(crate) fn map(entries: impl IntoIterator<Item = (String, Self)>) -> Self {
        Self::Map(Arc::new(entries.into_iter().collect()))
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(self, Self::Null | Self::Missing(_))
    }

    pub(crate) fn is_true(&self) -> bool {
        match self {
            Self::Null | Self::Missing(_) => false,
            Self::Bool(flag) => *flag,
            Self::Int(_) | Self::Float(_) => self.as_f64().is_ok_and(|x| x != 0.0),
            _ => self.len().is_ok_and(|len| len > 0),
        }
    }

    pub(crate) fn len(&self) -> Result<usize> {
        match self {
            Self::Text(text) => Ok(text.chars().count()),
            Self::List(items) => Ok(items.len()),
            Self::Map(entries) => Ok(entries.len()),
            Self::Long(items) => Ok(items.len()),
            _ => Err(self.is_not("a list")),
        }
    }

    /// The error for finding this where `wanted` is needed.
    pub(crate) fn is_not(&self, wanted: &str) -> Error {
        match self {
            Self::Missing(sought) => sought.error(),
            _ => Error::invalid(format!("expected {wanted}, found {}", self.to_json())),
        }
    }

    pub(crate) fn as_f64(&self) -> Result<f64> {
        match *self {
            Self::Int(n) => Ok(n as f64),
            Self::Float(x) => Ok(x),
            _ => Err(self.is_not("a number")),
        }
    }

    /// A whole number that fits `T`. Configs write some as `4096.0`.
    pub(crate) fn as_int<T: TryFrom<i64>>(&self) -> Result<T> {
        let whole = match *self {
            Self::Int(n) => Some(n),
            Self::Bool(flag) => Some(flag.into()),
            Self::Float(x) if x.fract() == 0.0 && x.abs() < 9e15 => Some(x as i64),
            _ => None,
        };
        whole.and_then(|n| n.try_into().ok()).ok_or_else(|| {
            self.is_not(&format!("a whole number that fits {}", std::any::type_name::<T>()))
        })
    }

    pub(crate) fn as_text(&self) -> Result<&str> {
        if let Self::Text(text) = self { Ok(text) } else { Err(self.is_not("text")) }
    }

    pub(crate) fn as_list(&self) -> Result<&[Self]> {
        if let Self::List(items) = self { Ok(items) } else { Err(self.is_not("a list")) }
    }

    pub(crate) fn equals(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Int(_) | Self::Float(_), _) => self.as_f64().ok() == other.as_f64().ok(),
            (Self::List(a), Self::List(b)) => {
                a.len() == b.len() && a.iter().zip(&**b).all(|(a, b)| a.equals(b))
            }
            _ => self.to_json() == other.to_json(),
        }
    }

    /// Everything in it, counted as often as it is shared.
    pub(crate) fn weight(&self) -> u64 {
        1 + match self {
            Self::Text(text) => text.len() as u64,
            Self::List(items) => items.iter().map(Self::weight).sum(),
            Self::Map(entries) => {
                entries.iter().map(|(key, value)| key.len() as u64 + value.weight()).sum()
            }
            Self::Long(items) => items.len() as u64,
            _ => 0,
        }
    }

    /// Levels of lists and tables.
    pub(crate) fn depth(&self) -> u64 {
        match self {
            Self::List(items) => 1 + items.iter().map(Self::depth).max().unwrap_or(0),
            Self::Map(entries) => 1 + entries.values().map(Self::depth).max().unwrap_or(0),
            _ => 0,
        }
    }

    pub(crate) fn to_json(&self) -> Json {
        match self {
            Self::Null | Self::Missing(_) => Json::Null,
            Self::Bool(flag) => (*flag).into(),
            Self::Int(n) => (*n).into(),
            Self::Float(x) => (*x).into(),
            Self::Text(text) => (**text).into(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Map(entries) => {
                entries.iter().map(|(key, value)| (key.clone(), value.to_json())).collect()
            }
            Self::Long(items) => items.iter().map(|item| Self::from(&item).to_json()).collect(),
        }
    }

    /// A scalar, or an array if this is a list, of the type called `kind`.
    pub(crate) fn to_typed(&self, kind: &str) -> Result<Value> {
        fn typed<T>(val: &Val, convert: impl Fn(&Val) -> Result<T>) -> Result<Value>
        where
            Value: From<T> + From<Vec<T>>,
        {
            match val {
                Val::List(items) => {
                    Ok(items.iter().map(convert).collect::<Result<Vec<T>>>()?.into())
                }
                _ => Ok(convert(val)?.into()),
            }
        }

        match kind {
            "u8" => typed(self, Self::as_int::<u8>),
            "i8" => typed(self, Self::as_int::<i8>),
            "u16" => typed(self, Self::as_int::<u16>),
            "i16" => typed(self, Self::as_int::<i16>),
            "u32" => typed(self, Self::as_int::<u32>),
            "i32" => typed(self, Self::as_int::<i32>),
            "u64" => typed(self, Self::as_int::<u64>),
            "i64" => typed(self, Self::as_int::<i64>),
            "f32" => typed(self, |val| Ok(val.as_f64()? as f32)),
            "f64" => typed(self, Self::as_f64),
            "bool" => typed(self, |val| {
                if let Self::Bool(flag) = val {
                    Ok(*flag)
                } else {
                    Err(val.is_not("true or false"))
                }
            }),
            _ => typed(self, |val| val.as_text().map(str::to_owned)),
        }
    }

    /// The metadata value of the natural type.
    pub(crate) fn to_value(&self) -> Result<Value> {
        self.to_typed(match self.as_list().unwrap_or(std::slice::from_ref(self)) {
            [Self::Bool(_), ..] => "bool",
            [] | [Self::Text(_), ..] => "string",
            items if items.iter().all(|item| item.as_int::<i64>().is_ok()) => "i64",
            _ => "f64",
        })
    }
}

/// Text as it is, and everything else as JSON.
impl fmt::Display for Val {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            _ => self.to_json().fmt(f),
        }
    }
}

impl From<Json> for Val {
    fn from(json: Json) -> Self {
        match json {
            Json::Null => Self::Null,
            Json::Bool(flag) => Self::Bool(flag),
            Json::Number(n) => {
                n.as_i64().map(Self::Int).or(n.as_f64().map(Self::Float)).unwrap_or(Self::Null)
            }
            Json::String(text) => Self::text(&text),
            Json::Array(items) => Self::List(items.into_iter().map(Self::from).collect()),
            Json::Object(entries) => {
                Self::map(entries.into_iter().map(|(key, value)| (key, value.into())))
            }
        }
    }
}

impl From<&Value> for Val {
    fn from(value: &Value) -> Self {
        match value {
            Value::Bool(flag) => Self::Bool(*flag),
            // By its shortest digits, so that 1e-5 goes back into a config as 1e-5.
            Value::F32(x) => Self::Float(x.to_string().parse().unwrap_or(f64::NAN)),
            Value::Array(items) if items.len() > 4096 => Self::Long(items.clone()),
            Value::Array(items) => Self::List(items.iter().map(|item| Self::from(&item)).collect()),
            _ => (value.as_integer().map(Self::Int).or(value.as_f64().map(Self::Float)))
                .unwrap_or_else(|| Self::text(&value.to_string())),
        }
    }
}

impl From<&Metadata> for Val {
    fn from(metadata: &Metadata) -> Self {
        Self::map(metadata.iter().map(|(key, value)| (key.to_owned(), value.into())))
    }
}
