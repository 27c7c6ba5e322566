//! The pickle machine: it follows the opcodes, but where Python would import or call, it takes a note.

mod build;
mod input;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use tensorferry_store::{Error, Limits, Result, Source};

use self::input::Input;
use crate::Pickle;
use crate::arena::{Id, StringKind, Value};
use crate::opcode::*;

pub(crate) struct Machine {
    input: Input,
    pickle: Pickle,
    stack: Vec<Id>,
    /// The stack's height at each open mark.
    marks: Vec<usize>,
    memo: Memo,
    global_ids: HashMap<Arc<str>, Id>,
    /// How many opcodes have made sense so far.
    pub(crate) steps: u64,
    /// Counted against `Limit::PickleValues`.
    made: u64,
    /// Counted against `Limit::HeaderBytes`.
    held_bytes: u64,
}

impl Machine {
    pub(crate) fn new(source: Arc<dyn Source>, range: Range<u64>, limits: &Limits) -> Self {
        let mut pickle = Pickle::empty(source.clone(), limits);
        pickle.values.extend(build::constants());
        Self {
            input: Input::new(source, range),
            pickle,
            stack: Vec::new(),
            marks: Vec::new(),
            memo: Memo::default(),
            global_ids: HashMap::new(),
            steps: 0,
            made: 0,
            held_bytes: 0,
        }
    }

    pub(crate) fn finish(mut self) -> Pickle {
        self.pickle.end = self.input.position();
        self.pickle
    }

    pub(crate) fn run(&mut self) -> Result<()> {
        loop {
            match self.input.byte()? {
                STOP => return self.pop().map(|root| self.pickle.root = root),
                opcode => self.step(opcode)?,
            }
            self.steps += 1;
        }
    }

    fn step(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            PROTO => match self.input.byte()? {
                ..=5 => Ok(()),
                newer => {
                    Err(Error::unsupported(format!("pickle protocol {newer} is newer than 5")))
                }
            },
            FRAME => self.input.number(8).and_then(|len| self.input.require(len)),
            MARK => self.charge(1).map(|()| self.marks.push(self.stack.len())),
            POP if self.marks.last() == Some(&self.stack.len()) => self.pop_mark().map(drop),
            POP => self.pop().map(|id| self.discard(&[id])),
            POP_MARK => self.pop_mark().map(|ids| self.discard(&ids)),
            DUP => self.top().and_then(|id| self.push_id(id)),

            MEMOIZE => self.memoize(self.memo.len),
            PUT | BINPUT | LONG_BINPUT => self.memo_key(opcode).and_then(|key| self.memoize(key)),
            GET | BINGET | LONG_BINGET => {
                let key = self.memo_key(opcode)?;
                self.push_id(
                    self.memo.get(key).ok_or_else(|| self.damaged("it refers to nothing"))?,
                )
            }

            NONE => self.push(Value::None),
            NEWTRUE | NEWFALSE => self.push(Value::Bool(opcode == NEWTRUE)),
            BININT => {
                self.input.number(4).and_then(|bits| self.push(Value::Int((bits as i32).into())))
            }
            BININT1 | BININT2 => {
                let number = self.input.number(if opcode == BININT1 { 1 } else { 2 })?;
                self.push(Value::Int(number as i64))
            }
            LONG1 => self.binary_int(1),
            LONG4 => self.binary_int(4),
            INT | LONG => self.decimal_int(),
            BINFLOAT => {
                let bits = self.input.number(8)?.swap_bytes();
                self.push(Value::Float(f64::from_bits(bits)))
            }
            FLOAT => self.parsed_line().and_then(|number| self.push(Value::Float(number))),

            SHORT_BINSTRING => self.counted_string(StringKind::Python2, 1),
            BINSTRING => self.counted_string(StringKind::Python2, 4),
            SHORT_BINUNICODE => self.counted_string(StringKind::Unicode, 1),
            BINUNICODE => self.counted_string(StringKind::Unicode, 4),
            BINUNICODE8 => self.counted_string(StringKind::Unicode, 8),
            SHORT_BINBYTES => self.counted_string(StringKind::Bytes, 1),
            BINBYTES => self.counted_string(StringKind::Bytes, 4),
            BINBYTES8 | BYTEARRAY8 => self.counted_string(StringKind::Bytes, 8),
            STRING => self.escaped_string(StringKind::Python2, input::unquote),
            UNICODE => self
                .escaped_string(StringKind::Unicode, |line| input::unescape(line).map(Vec::from)),
            READONLY_BUFFER => self.top().map(drop),
            NEXT_BUFFER => Err(Error::unsupported(
                "the pickle's data was sent out of band, and is not in the file",
            )),

            EMPTY_TUPLE => self.tuple(self.stack.len()),
            TUPLE1 | TUPLE2 | TUPLE3 => {
                self.last(usize::from(opcode - TUPLE1) + 1).and_then(|at| self.tuple(at))
            }
            TUPLE => self.close_mark().and_then(|start| self.tuple(start)),
            EMPTY_LIST => self.push(Value::List { body: 0 }),
            EMPTY_SET => self.push(Value::Set { body: 0 }),
            EMPTY_DICT => self.push(Value::Dict { body: 0 }),
            LIST | FROZENSET => {
                self.pickle.is_simplified |= opcode == FROZENSET;
                let items = self.pop_mark()?;
                self.push(if opcode == LIST {
                    Value::List { body: 0 }
                } else {
                    Value::Set { body: 0 }
                })?;
                self.add_items(&items)
            }
            DICT => {
                let entries = self.pop_mark()?;
                self.push(Value::Dict { body: 0 })?;
                self.add_entries(&entries)
            }
            APPEND => self.pop().and_then(|item| self.add_items(&[item])),
            APPENDS | ADDITEMS => self.pop_mark().and_then(|items| self.add_items(&items)),
            SETITEM => self.pop_array::<2>().and_then(|entry| self.add_entries(&entry)),
            SETITEMS => self.pop_mark().and_then(|entries| self.add_entries(&entries)),

            GLOBAL => self.global_in_lines(),
            STACK_GLOBAL => {
                let names =
                    self.pop_array()?.map(|id| self.pickle.node(id).as_str().map(str::to_owned));
                let [Some(module), Some(name)] = names else {
                    return Err(self.damaged("a name is not text"));
                };
                self.global(&module, &name)
            }
            EXT1 | EXT2 | EXT4 => {
                let code = self.input.number(1 << (opcode - EXT1))?;
                self.global("copyreg", &format!("<extension {code}>"))
            }
            REDUCE | NEWOBJ => self
                .pop_array()
                .and_then(|[callee, args]| self.call(callee, args, opcode == NEWOBJ)),
            NEWOBJ_EX => {
                self.pickle.is_simplified = true;
                self.step(TUPLE2).and_then(|()| self.step(REDUCE))
            }
            INST => {
                self.step(TUPLE)?;
                self.global_in_lines()?;
                self.pop_array().and_then(|[args, class]| self.call(class, args, false))
            }
            OBJ => {
                let class = self.close_mark()?;
                self.tuple((class + 1).min(self.stack.len()))?;
                self.step(REDUCE)
            }
            BUILD => self.pop().and_then(|state| self.set_state(state)),
            PERSID => {
                self.escaped_string(StringKind::Unicode, |line| Some(line.to_vec()))?;
                self.step(BINPERSID)
            }
            BINPERSID => self.pop().and_then(|id| self.push(Value::Persistent(id))),
            _ => Err(self.damaged(&format!("{opcode:#04x} is no opcode"))),
        }
    }

    #[cold]
    fn damaged(&self, cause: &str) -> Error {
        Error::malformed(format!(
            "the pickle is damaged before byte {}: {cause}",
            self.input.position()
        ))
    }

    /// Where the last `count` values begin. They must be above the newest mark.
    fn last(&self, count: usize) -> Result<usize> {
        let start =
            self.stack.len().checked_sub(count).filter(|start| self.marks.last() <= Some(start));
        start.ok_or_else(|| self.damaged("an opcode lacks its values"))
    }

    fn top(&self) -> Result<Id> {
        Ok(self.stack[self.last(1)?])
    }

    fn pop(&mut self) -> Result<Id> {
        self.pop_array().map(|[id]| id)
    }

    fn pop_array<const N: usize>(&mut self) -> Result<[Id; N]> {
        let start = self.last(N)?;
        let ids = std::array::from_fn(|index| self.stack[start + index]);
        self.stack.truncate(start);
        Ok(ids)
    }

    fn close_mark(&mut self) -> Result<usize> {
        self.marks.pop().ok_or_else(|| self.damaged("an opcode lacks its mark"))
    }

    fn pop_mark(&mut self) -> Result<Vec<Id>> {
        self.close_mark().map(|start| self.stack.split_off(start))
    }

    fn memo_key(&mut self, opcode: u8) -> Result<u64> {
        match opcode {
            PUT | GET => self.parsed_line(),
            BINPUT | BINGET => self.input.number(1),
            _ => self.input.number(4),
        }
    }

    fn memoize(&mut self, key: u64) -> Result<()> {
        self.charge(1)?;
        self.top().map(|id| self.memo.put(key, id))
    }
}

/// Picklers number their memo in order, but a file may use any keys.
#[derive(Default)]
struct Memo {
    dense: Vec<Id>,
    sparse: HashMap<u64, Id>,
    len: u64,
}

impl Memo {
    const VACANT: Id = Id::MAX;

    fn get(&self, key: u64) -> Option<Id> {
        let dense = usize::try_from(key).ok().and_then(|key| self.dense.get(key));
        dense.filter(|&&id| id != Self::VACANT).or_else(|| self.sparse.get(&key)).copied()
    }

    fn put(&mut self, key: u64, id: Id) {
        self.len += u64::from(self.get(key).is_none());
        if key > self.dense.len() as u64 + 1 {
            self.sparse.insert(key, id);
        } else {
            self.dense.resize(self.dense.len().max(key as usize + 1), Self::VACANT);
            self.dense[key as usize] = id;
        }
    }
}
