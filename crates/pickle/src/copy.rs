//! Writing the values of one pickle into another, with their classes, sharing and cycles.

use std::collections::{BTreeSet, HashMap, HashSet};

use tensorferry_store::{Error, Result};

use crate::arena::{Id, StringKind, Value};
use crate::opcode::*;
use crate::{Frame, Node, Pickler};

/// Python's own pickler gives up at a few hundred levels.
const DEEPEST: usize = 200;
/// The keys of the memo below this one are [`Pickler::global`]'s.
const FIRST_KEY: u32 = 256;

/// What a copy cannot take from the pickle.
pub trait Replacements<'a> {
    /// Writes the names and the tensors of the root, in turn.
    fn weights(&mut self, pickler: &mut Pickler) -> Result<()>;

    /// Writes what `node`, a persistent id, stands for.
    fn persistent(&mut self, node: Node<'a>, pickler: &mut Pickler) -> Result<()>;
}

impl<'a> Frame<'a> {
    /// Writes the whole object with other weights, and lists the callables that the copy names.
    pub fn copy(
        &self,
        pickler: &mut Pickler,
        replacements: &mut dyn Replacements<'a>,
    ) -> Result<BTreeSet<&'a str>> {
        let pickle = self.root.pickle;
        if pickle.is_simplified || !pickle.discarded.is_empty() {
            return Err(cannot("the pickle builds objects in ways that torch's default does not"));
        }
        let (memo, begun, globals) = Default::default();
        let mut copier = Copier { frame: self, pickler, replacements, memo, begun, globals };
        copier.value(pickle.root(), 0)?;
        Ok(copier.globals)
    }
}

struct Copier<'a, 'c> {
    frame: &'c Frame<'a>,
    pickler: &'c mut Pickler,
    replacements: &'c mut dyn Replacements<'a>,
    memo: HashMap<Id, u32>,
    /// One of these that is not in the memo is still waiting for its arguments.
    begun: HashSet<Id>,
    globals: BTreeSet<&'a str>,
}

impl<'a> Copier<'a, '_> {
    fn value(&mut self, node: Node<'a>, depth: usize) -> Result<()> {
        node.pickle.spend(1)?;
        if self.constant(node)? {
            return Ok(());
        }
        if let Some(key) = self.memo.get(&node.id) {
            self.pickler.put(&[LONG_BINGET]).put(&key.to_le_bytes());
            return Ok(());
        }
        if depth > DEEPEST || !self.begun.insert(node.id) {
            return Err(cannot("a value is nested too deeply, or is made from itself"));
        }
        let is_complete = self.create(node, depth + 1)?;
        let key = FIRST_KEY + self.memo.len() as u32;
        self.memo.insert(node.id, key);
        self.pickler.put(&[LONG_BINPUT]).put(&key.to_le_bytes());
        if !is_complete {
            self.fill(node, depth + 1)?;
        }
        Ok(())
    }

    /// Writes `node` if it is one of those that are not worth remembering.
    fn constant(&mut self, node: Node<'a>) -> Result<bool> {
        match node.value() {
            Value::None => self.pickler.put(&[NONE]),
            Value::Bool(flag) => self.pickler.bool(flag),
            Value::Float(number) => self.pickler.put(&[BINFLOAT]).put(&number.to_be_bytes()),
            Value::Int(_) | Value::BigInt(_) => match node.as_int::<i128>() {
                Some(number) => self.pickler.wide_int(number),
                None => return Err(cannot("an integer has more than 128 bits")),
            },
            _ => return Ok(false),
        };
        Ok(true)
    }

    /// Writes what makes the value, and says whether that has all its content.
    fn create(&mut self, node: Node<'a>, depth: usize) -> Result<bool> {
        match node.value() {
            Value::String(kind, _) | Value::StringInFile(kind, _) => self.string(node, kind)?,
            Value::Global(index) => {
                let global = &*node.pickle.globals[index as usize];
                self.globals.insert(global);
                // The restricted loader knows Python 2's names, as protocol 2 spells them.
                match global.rsplit_once('.').unwrap_or_default() {
                    ("builtins", name) => self.pickler.global("__builtin__", name),
                    (module, name) => self.pickler.global(module, name),
                };
            }
            Value::Persistent(id) => match node.pickle.node(id) {
                // The non-zip format puts a layer's source code beside its class.
                id if id.item(0).and_then(Node::as_str) == Some("module") => {
                    self.value(id.item(1).unwrap_or(node), depth)?
                }
                _ => self.replacements.persistent(node, self.pickler)?,
            },
            Value::Tuple(_) => self.group(node.items(), TUPLE, depth)?,
            Value::Object { callee, args, by_new, .. } => {
                self.value(node.pickle.node(callee), depth)?;
                let takes_items = matches!(
                    node.callable(),
                    Some("builtins.tuple" | "builtins.set" | "builtins.frozenset")
                );
                if takes_items && node.items().len() > 0 {
                    self.pickler.put(&[EMPTY_LIST]);
                    self.group(node.items(), APPENDS, depth)?;
                    self.pickler.put(&[TUPLE1, REDUCE]);
                    return Ok(true);
                }
                self.value(node.pickle.node(args), depth)?;
                self.pickler.put(&[if by_new { NEWOBJ } else { REDUCE }]);
                return Ok(false);
            }
            other => {
                self.pickler.put(&[match other {
                    Value::Set { .. } => EMPTY_SET,
                    Value::Dict { .. } => EMPTY_DICT,
                    _ => EMPTY_LIST,
                }]);
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn fill(&mut self, node: Node<'a>, depth: usize) -> Result<()> {
        if node.items().len() > 0 {
            let is_set = matches!(node.value(), Value::Set { .. });
            self.group(node.items(), if is_set { ADDITEMS } else { APPENDS }, depth)?;
        }
        if node == self.frame.root {
            self.replacements.weights(self.pickler.put(&[MARK]))?;
            self.pickler.put(&[SETITEMS]);
        }
        let frame = self.frame;
        let kept = node.entries().filter(|&(_, value)| !frame.left_out.contains(&(node, value)));
        let kept: Vec<Node<'a>> = kept.flat_map(|(key, value)| [key, value]).collect();
        if !kept.is_empty() {
            self.group(kept, SETITEMS, depth)?;
        }
        if let Some(state) = node.state() {
            self.value(state, depth)?;
            self.pickler.put(&[BUILD]);
        }
        Ok(())
    }

    /// Writes `members` between a mark and the opcode that takes them.
    fn group(
        &mut self,
        members: impl IntoIterator<Item = Node<'a>>,
        opcode: u8,
        depth: usize,
    ) -> Result<()> {
        self.pickler.put(&[MARK]);
        for member in members {
            self.value(member, depth)?;
        }
        self.pickler.put(&[opcode]);
        Ok(())
    }

    fn string(&mut self, node: Node<'a>, kind: StringKind) -> Result<()> {
        let pickle = node.pickle;
        let bytes = match node.value() {
            Value::StringInFile(_, index) => {
                let range = &pickle.ranges[index as usize];
                pickle.source.read_vec(range.start, range.end - range.start, &pickle.limits)?
            }
            Value::String(_, span) => pickle.heap[span.range()].to_vec(),
            _ => Vec::new(),
        };
        let len = i32::try_from(bytes.len()).map_err(|_| cannot("a string is over 2 GiB long"))?;
        match kind {
            StringKind::Unicode => self.pickler.put(&[BINUNICODE]).put(&len.to_le_bytes()),
            StringKind::Bytes => self.pickler.put(&[BINBYTES]).put(&len.to_le_bytes()),
            StringKind::Python2 if len < 256 => self.pickler.put(&[SHORT_BINSTRING, len as u8]),
            StringKind::Python2 => self.pickler.put(&[BINSTRING]).put(&len.to_le_bytes()),
        };
        self.pickler.put(&bytes);
        Ok(())
    }
}

/// The error for values that cannot be kept.
pub(crate) fn cannot(reason: &str) -> Error {
    Error::unsupported(format!("the values beside the weights cannot be kept: {reason}"))
        .with_help("leave out `options.keep_values`")
}
