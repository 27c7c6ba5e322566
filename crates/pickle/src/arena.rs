//! A parsed pickle. Values refer to each other by number, so sharing, cycles and depth cost nothing.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use tensorferry_store::{ErrorKind, Limit, Limits, Notice, Result, Source, text};

use crate::Node;
use crate::machine::Machine;
use crate::opcode::PROTO;

/// A value's place in [`Pickle::values`].
pub(crate) type Id = u32;

/// A string of more bytes than this stays in the file.
pub(crate) const SHORT_STRING: usize = 1024;

/// A run of [`Pickle::heap`] or [`Pickle::members`].
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) start: u32,
    pub(crate) len: u32,
}

impl Span {
    pub(crate) fn range(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StringKind {
    Unicode,
    Bytes,
    /// Python 2's `str`, which serves as both.
    Python2,
}

/// 16 bytes. A `body` of 0 is the shared empty one.
#[derive(Clone, Copy)]
pub(crate) enum Value {
    None,
    Bool(bool),
    Int(i64),
    /// Little-endian two's complement in the heap; empty if it is wider than 128 bits.
    BigInt(Span),
    Float(f64),
    String(StringKind, Span),
    /// An index into [`Pickle::ranges`].
    StringInFile(StringKind, u32),
    /// An index into [`Pickle::globals`].
    Global(u32),
    Tuple(Span),
    List {
        body: u32,
    },
    Set {
        body: u32,
    },
    Dict {
        body: u32,
    },
    /// A call that was not made. `by_new` says that it is of the class's `__new__`.
    Object {
        callee: Id,
        args: Id,
        body: u32,
        by_new: bool,
    },
    Persistent(Id),
}

/// What opcodes add to a value after it is made.
#[derive(Default)]
pub(crate) struct Body {
    pub(crate) items: Vec<Id>,
    /// Keys and values in turn.
    pub(crate) entries: Vec<Id>,
    pub(crate) state: Option<Id>,
}

/// The values of one pickle.
pub struct Pickle {
    pub(crate) source: Arc<dyn Source>,
    pub(crate) limits: Limits,
    pub(crate) values: Vec<Value>,
    pub(crate) bodies: Vec<Body>,
    pub(crate) members: Vec<Id>,
    pub(crate) heap: Vec<u8>,
    pub(crate) ranges: Vec<Range<u64>>,
    pub(crate) globals: Vec<Arc<str>>,
    /// Calls whose result was thrown away: that is how a `state_setter` is given an object's state.
    pub(crate) discarded: Vec<Id>,
    /// Whether some value was recorded as a simpler one, which reads alike and would not load so.
    pub(crate) is_simplified: bool,
    pub(crate) root: Id,
    pub(crate) end: u64,
    /// The work done on the values so far, which sharing can make far more than their number.
    visits: Cell<u64>,
    /// The strings that were needed as bytes, so that each is copied or decoded once.
    pub(crate) decoded: RefCell<HashMap<Id, Arc<dyn Source>>>,
}

impl Pickle {
    /// Whether `source` begins like a pickle.
    pub fn sniff(source: &Arc<dyn Source>) -> Result<bool> {
        let limits = Limits::default();
        let head = source.read_vec(0, source.size().min(9), &limits)?;
        match head[..] {
            // A length and a JSON object, as safetensors begins. Its first bytes can be anything.
            [_, _, _, _, 0, 0, 0, 0, b'{'] | [] => Ok(false),
            [PROTO] | [PROTO, 2..=5, ..] => Ok(true),
            // Protocols 0 and 1 have no signature, so they must parse for a while.
            _ => {
                let mut machine = Machine::new(source.clone(), 0..source.size().min(1024), &limits);
                match machine.run() {
                    Ok(()) => Ok(machine.steps >= 4 || machine.finish().end == source.size()),
                    Err(error) if error.kind() == ErrorKind::Io => Err(error),
                    Err(error) => Ok(error.kind() == ErrorKind::Truncated && machine.steps >= 4),
                }
            }
        }
    }

    /// Parses the pickle that begins at the start of `range` and ends inside it.
    pub fn read(source: Arc<dyn Source>, range: Range<u64>, limits: &Limits) -> Result<Self> {
        let mut machine = Machine::new(source.clone(), range, limits);
        machine.run().map_err(|error| error.in_file(source.name()))?;
        Ok(machine.finish())
    }

    /// The object that was pickled.
    pub fn root(&self) -> Node<'_> {
        self.node(self.root)
    }

    /// The offset in the source of the first byte after the pickle.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// A notice if the source goes on after the pickle, as it does after a second `pickle.dump`.
    pub fn trailing_notice(&self) -> Option<Notice> {
        /// Too few bytes for the pickle of a tensor.
        const HARMLESS: u64 = 32;
        let rest = self.source.size().saturating_sub(self.end);
        let message = format!("ignored {} after the end of the pickle", text::size(rest));
        let notice = match rest {
            0 => return None,
            1..=HARMLESS => Notice::warning(message),
            _ => Notice::incomplete(message + ", which may be further pickles"),
        };
        Some(notice.with_code("trailing-bytes"))
    }

    /// Every persistent id, in the order of the file.
    pub fn persistent_ids(&self) -> impl Iterator<Item = Node<'_>> {
        (0..self.values.len()).filter_map(|id| self.node(id as Id).persistent_id())
    }

    pub(crate) fn empty(source: Arc<dyn Source>, limits: &Limits) -> Self {
        Self {
            source,
            limits: limits.clone(),
            values: Vec::new(),
            bodies: vec![Body::default()],
            members: Vec::new(),
            heap: Vec::new(),
            ranges: Vec::new(),
            globals: Vec::new(),
            discarded: Vec::new(),
            is_simplified: false,
            root: 0,
            end: 0,
            visits: Cell::new(0),
            decoded: RefCell::default(),
        }
    }

    pub(crate) fn node(&self, id: Id) -> Node<'_> {
        Node { pickle: self, id }
    }

    /// Counts work, for the next [`spend`](Self::spend) to judge.
    pub(crate) fn count(&self, visits: usize) {
        self.visits.set(self.visits.get().saturating_add(visits as u64));
    }

    /// Counts work, and fails once there has been too much.
    pub(crate) fn spend(&self, visits: usize) -> Result<()> {
        self.count(visits);
        self.limits.check(Limit::References, self.visits.get())
    }
}

impl fmt::Debug for Pickle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pickle").field("source", &self.source).field("root", &self.root()).finish()
    }
}
