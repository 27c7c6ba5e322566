//! Making values, within the limits.

use std::str::FromStr;
use std::sync::Arc;

use tensorferry_store::{Error, Limit, Result};

use super::Machine;
use crate::arena::{Body, Id, SHORT_STRING, Span, StringKind, Value};
use crate::node::signed;

/// A body takes about as much memory as this many values.
const BODY_COST: usize = 4;

/// The values that every pickle starts with, so that the commonest take no room. See [`constant_id`].
pub(super) fn constants() -> impl Iterator<Item = Value> {
    let others = [
        Value::None,
        Value::Bool(false),
        Value::Bool(true),
        Value::Tuple(Span { start: 0, len: 0 }),
    ];
    (0..256).map(Value::Int).chain(others)
}

const EMPTY_TUPLE: Id = 259;

fn constant_id(value: Value) -> Option<Id> {
    match value {
        Value::Int(small @ 0..256) => Some(small as Id),
        Value::None => Some(256),
        Value::Bool(flag) => Some(257 + Id::from(flag)),
        Value::Tuple(Span { len: 0, .. }) => Some(EMPTY_TUPLE),
        _ => None,
    }
}

/// Ids and spans have 32 bits, whatever the limits are raised to.
fn check_addressable(amount: u64) -> Result<()> {
    if amount < u64::from(u32::MAX) - 1024 {
        return Ok(());
    }
    Err(Error::unsupported("the pickle has more values or text than can be addressed"))
}

impl Machine {
    pub(super) fn charge(&mut self, values: usize) -> Result<()> {
        self.made += values as u64;
        self.pickle.limits.check(Limit::PickleValues, self.made)?;
        check_addressable(self.made)
    }

    fn charge_bytes(&mut self, bytes: usize) -> Result<()> {
        self.held_bytes += bytes as u64;
        self.pickle.limits.check(Limit::HeaderBytes, self.held_bytes)?;
        check_addressable(self.held_bytes)
    }

    pub(super) fn push_id(&mut self, id: Id) -> Result<()> {
        self.charge(1).map(|()| self.stack.push(id))
    }

    pub(super) fn push(&mut self, value: Value) -> Result<()> {
        let id = constant_id(value).unwrap_or_else(|| {
            self.pickle.values.push(value);
            (self.pickle.values.len() - 1) as Id
        });
        self.push_id(id)
    }

    pub(super) fn discard(&mut self, ids: &[Id]) {
        let is_call = |id: &&Id| matches!(self.pickle.values[**id as usize], Value::Object { .. });
        self.pickle.discarded.extend(ids.iter().filter(is_call));
    }

    fn hold(&mut self, bytes: &[u8]) -> Result<Span> {
        self.charge_bytes(bytes.len())?;
        let start = self.pickle.heap.len() as u32;
        self.pickle.heap.extend(bytes);
        Ok(Span { start, len: bytes.len() as u32 })
    }

    fn line(&mut self) -> Result<Vec<u8>> {
        let line = self.input.line(self.pickle.limits.get(Limit::HeaderBytes))?;
        self.pickle.limits.check(Limit::HeaderBytes, line.len() as u64)?;
        Ok(line)
    }

    pub(super) fn parsed_line<T: FromStr>(&mut self) -> Result<T> {
        let parsed = str::from_utf8(&self.line()?).ok().and_then(|text| text.trim().parse().ok());
        parsed.ok_or_else(|| self.damaged("a line of text makes no sense"))
    }

    /// `None` stands for an integer too wide to matter here.
    fn int(&mut self, number: Option<i128>) -> Result<()> {
        let value = match number.map(|wide| (wide, i64::try_from(wide))) {
            Some((_, Ok(narrow))) => Value::Int(narrow),
            Some((wide, _)) => Value::BigInt(self.hold(&wide.to_le_bytes())?),
            None => Value::BigInt(self.hold(&[])?),
        };
        self.push(value)
    }

    pub(super) fn binary_int(&mut self, width: usize) -> Result<()> {
        let (len, mut bytes) = (self.input.number(width)?, [0; 16]);
        if len > 16 {
            return self.input.skip(len).and_then(|_| self.int(None));
        }
        self.input.fill(&mut bytes[..len as usize])?;
        self.int(Some(signed(&bytes[..len as usize])))
    }

    pub(super) fn decimal_int(&mut self) -> Result<()> {
        let line: String = self.parsed_line()?;
        let number = line.trim_end_matches('L');
        let digits = number.strip_prefix(['-', '+']).unwrap_or(number);
        match number {
            "00" | "01" => self.push(Value::Bool(number == "01")),
            _ if !digits.is_empty() && digits.bytes().all(|digit| digit.is_ascii_digit()) => {
                self.int(number.parse().ok())
            }
            _ => Err(self.damaged("an integer has no digits")),
        }
    }

    pub(super) fn counted_string(&mut self, kind: StringKind, width: usize) -> Result<()> {
        let len = self.input.number(width)?;
        if kind == StringKind::Bytes || len > SHORT_STRING as u64 {
            // The range takes as much memory as the value.
            self.charge(1)?;
            let index = self.pickle.ranges.len() as u32;
            self.pickle.ranges.push(self.input.skip(len)?);
            return self.push(Value::StringInFile(kind, index));
        }
        let span = self.hold(&[0; SHORT_STRING][..len as usize])?;
        self.input.fill(&mut self.pickle.heap[span.range()])?;
        self.push(Value::String(kind, span))
    }

    pub(super) fn escaped_string(
        &mut self,
        kind: StringKind,
        decode: fn(&[u8]) -> Option<Vec<u8>>,
    ) -> Result<()> {
        let bytes =
            decode(&self.line()?).ok_or_else(|| self.damaged("a string is wrongly escaped"))?;
        self.hold(&bytes).and_then(|span| self.push(Value::String(kind, span)))
    }

    /// Makes a tuple of the stack from `start` up.
    pub(super) fn tuple(&mut self, start: usize) -> Result<()> {
        let span = Span {
            start: self.pickle.members.len() as u32,
            len: (self.stack.len() - start) as u32,
        };
        self.pickle.members.extend(self.stack.drain(start..));
        self.push(Value::Tuple(span))
    }

    pub(super) fn global_in_lines(&mut self) -> Result<()> {
        let (module, name): (String, String) = (self.parsed_line()?, self.parsed_line()?);
        if module.len().max(name.len()) > SHORT_STRING {
            return Err(self.damaged("a name is too long"));
        }
        self.global(&module, &name)
    }

    pub(super) fn global(&mut self, module: &str, name: &str) -> Result<()> {
        let module = match module {
            "__builtin__" => "builtins",
            "copy_reg" => "copyreg",
            other => other,
        };
        let name = format!("{module}.{name}");
        self.charge_bytes(name.len())?;
        if let Some(&id) = self.global_ids.get(name.as_str()) {
            return self.push_id(id);
        }
        let name: Arc<str> = name.into();
        self.charge(2 * BODY_COST)?;
        self.push(Value::Global(self.pickle.globals.len() as u32))?;
        self.global_ids.insert(name.clone(), self.top()?);
        self.pickle.globals.push(name);
        Ok(())
    }

    /// Records a call. Where it only hands a container its content, the object gets that content.
    pub(super) fn call(&mut self, callee: Id, args: Id, by_new: bool) -> Result<()> {
        if self.pickle.node(callee).as_global() == Some("copyreg._reconstructor") {
            self.pickle.is_simplified = true;
        }
        let arg = |index| self.pickle.node(args).item(index).map(|arg| arg.id);
        let (callee, content, is_dict) = match (self.pickle.node(callee).as_global(), arg(0)) {
            (Some("copyreg._reconstructor"), Some(class)) => (class, arg(2), false),
            (
                Some("builtins.dict" | "collections.OrderedDict" | "collections.Counter"),
                content,
            ) => (callee, content, true),
            (
                Some(
                    "builtins.tuple" | "builtins.list" | "builtins.set" | "builtins.frozenset"
                    | "collections.deque",
                ),
                content,
            ) => (callee, content, false),
            _ => (callee, None, false),
        };
        let Some(content) = content.map(|id| self.pickle.node(id)) else {
            return self.push(Value::Object { callee, args, body: 0, by_new });
        };
        let (mut items, mut entries) =
            (content.item_ids().to_vec(), content.body().entries.clone());
        // Python 2 gives an `OrderedDict` a list of pairs.
        if is_dict && items.iter().all(|&pair| self.pickle.node(pair).item_ids().len() == 2) {
            entries.extend(items.drain(..).flat_map(|pair| self.pickle.node(pair).item_ids()));
        }
        let args = if items.is_empty() && entries.is_empty() { args } else { EMPTY_TUPLE };
        self.charge(items.len() + entries.len())?;
        self.push(Value::Object { callee, args, body: 0, by_new: false })?;
        self.add_items(&items)?;
        self.add_entries(&entries)
    }

    pub(super) fn add_items(&mut self, items: &[Id]) -> Result<()> {
        self.top_body(|value| !matches!(value, Value::Dict { .. }))
            .map(|body| body.items.extend(items))
    }

    pub(super) fn add_entries(&mut self, entries: &[Id]) -> Result<()> {
        if !entries.len().is_multiple_of(2) {
            return Err(self.damaged("a key has no value"));
        }
        let body =
            self.top_body(|value| matches!(value, Value::Dict { .. } | Value::Object { .. }))?;
        body.entries.extend(entries);
        Ok(())
    }

    pub(super) fn set_state(&mut self, state: Id) -> Result<()> {
        if self
            .pickle
            .node(self.top()?)
            .callable()
            .is_some_and(|name| name.ends_with(".NumpyArrayWrapper"))
        {
            return Err(Error::unsupported(
                "it is a joblib file, which has arrays between the pickle's opcodes",
            )
            .with_help("load it with joblib and save it with `pickle.dump`"));
        }
        match self.top_body(|value| matches!(value, Value::Object { .. }))?.state.replace(state) {
            Some(_) => Err(self.damaged("an object is given two states")),
            None => Ok(()),
        }
    }

    fn top_body(&mut self, suits: fn(Value) -> bool) -> Result<&mut Body> {
        let value = {
            let top = self.top()?;
            &mut self.pickle.values[top as usize]
        };
        let (
            true,
            Value::List { body }
            | Value::Set { body }
            | Value::Dict { body }
            | Value::Object { body, .. },
        ) = (suits(*value), value)
        else {
            return Err(self.damaged("a value is given content that it cannot hold"));
        };
        let is_new = *body == 0;
        if is_new {
            *body = self.pickle.bodies.len() as u32;
            self.pickle.bodies.push(Body::default());
        }
        let index = *body as usize;
        self.charge(if is_new { BODY_COST } else { 0 })?;
        Ok(&mut self.pickle.bodies[index])
    }
}
