//! Values as text: a key as part of a tensor's name, and anything in a few words.

use tensorferry_store::{Error, Result, text};

use crate::Node;
use crate::arena::{SHORT_STRING, StringKind, Value};

impl Node<'_> {
    /// Appends this key as Python's `str` would show it, except that bytes are shown as text.
    pub(crate) fn write_key(self, name: &mut String) -> Result<()> {
        if let Some(text) = self.as_str() {
            name.push_str(text);
        } else if let Some(text) = self.read_text()? {
            name.push_str(&text);
        } else {
            self.write_repr(name, name.len() + SHORT_STRING, 0)?;
        }
        Ok(())
    }

    fn write_repr(self, name: &mut String, longest: usize, depth: usize) -> Result<()> {
        self.pickle.spend(1)?;
        if name.len() > longest || depth > 8 {
            return Err(Error::unsupported("a tensor's key is too intricate to serve as a name"));
        }
        if let Some(text) = self.read_text()? {
            name.extend(["'", &text, "'"]);
        } else if let Some(number) = self.numpy_integer()? {
            name.push_str(&number.to_string());
        } else if let Some(args) =
            self.args().or(matches!(self.value(), Value::Tuple(_)).then_some(self))
        {
            name.extend([self.callable().unwrap_or_default(), "("]);
            for (index, item) in args.items().enumerate() {
                name.push_str(if index == 0 { "" } else { ", " });
                item.write_repr(name, longest, depth + 1)?;
            }
            name.push_str(if args == self && self.item_ids().len() == 1 { ",)" } else { ")" });
        } else {
            name.push_str(&self.summary());
        }
        Ok(())
    }

    /// The text of any kind of string. What is not UTF-8 is taken as latin-1.
    pub(crate) fn read_text(self) -> Result<Option<String>> {
        let bytes = match (self.value(), self.callable(), self.arg(0).map(|arg| (arg, arg.value())))
        {
            (Value::String(_, span), ..) => self.pickle.heap[span.range()].to_vec(),
            (Value::StringInFile(_, index), ..) => {
                let range = &self.pickle.ranges[index as usize];
                self.pickle.source.read_vec(
                    range.start,
                    range.end - range.start,
                    &self.pickle.limits,
                )?
            }
            (
                _,
                Some("_codecs.encode"),
                Some((text, Value::String(..) | Value::StringInFile(..))),
            ) => {
                return text.read_text();
            }
            _ => return self.numpy_text(),
        };
        self.pickle.spend(bytes.len() / 16)?;
        let latin1 = |bytes: &[u8]| bytes.iter().copied().map(char::from).collect();
        Ok(Some(String::from_utf8(bytes).unwrap_or_else(|error| latin1(error.as_bytes()))))
    }

    /// What this is, in a few words and without reading the file.
    pub(crate) fn summary(self) -> String {
        const SHOWN: usize = 60;
        let (items, entries) = (self.item_ids().len(), self.body().entries.len() / 2);
        let string = |kind, len| {
            format!(
                "{} of {}",
                if kind == StringKind::Bytes { "bytes" } else { "str" },
                text::size(len)
            )
        };
        match self.value() {
            Value::None => "None".into(),
            Value::Bool(flag) => if flag { "True" } else { "False" }.into(),
            Value::Int(_) | Value::BigInt(_) => {
                self.as_int().map_or("int".into(), |n: i128| n.to_string())
            }
            Value::Float(number) => format!("{number:?}"),
            Value::String(kind, span) => match self.as_str() {
                Some(text) if text.len() <= SHOWN => format!("{text:?}"),
                _ => string(kind, span.len.into()),
            },
            Value::StringInFile(kind, index) => {
                let range = &self.pickle.ranges[index as usize];
                string(kind, range.end - range.start)
            }
            Value::Global(index) => self.pickle.globals[index as usize].to_string(),
            Value::Tuple(_) => format!("tuple of {items}"),
            Value::List { .. } => format!("list of {items}"),
            Value::Set { .. } => format!("set of {items}"),
            Value::Dict { .. } => format!("dict of {entries}"),
            Value::Object { .. } => match self.callable() {
                Some("collections.OrderedDict") => format!("dict of {entries}"),
                Some("_codecs.encode") => "bytes".into(),
                _ if self.numpy_function() == Some("multiarray.scalar") => "numpy scalar".into(),
                name => name.unwrap_or("object").into(),
            },
            Value::Persistent(_) => "persistent id".into(),
        }
    }
}
