//! The containers and tensors of a pickle as a graph, which may share vertices and have cycles.

use std::collections::HashSet;
use std::ops::Range;

use tensorferry_store::{ErrorKind, Limit, Result, Tensor};

use super::{Dialect, Reading};
use crate::arena::{Id, Value};
use crate::{Node, Pickle};

/// The pickled object's vertex.
pub(super) const TOP: usize = 0;
/// A vertex counts as this many references, which keeps the graph's memory near the pickle's.
const VERTEX_COST: usize = 8;
const NO_VERTEX: u32 = u32::MAX;

/// How a value belongs to its parent, from the loosest way to the plainest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Access {
    /// An argument of an unknown call, a dict's key, or an attribute of a tensor or container.
    Aside,
    /// A module's attribute that `state_dict()` leaves out.
    Unlisted,
    /// An attribute of an object of an unknown class.
    Attribute,
    /// An item of a container.
    Listed,
}

#[derive(Clone, Copy)]
enum Label {
    Key(Id),
    Index(u32),
}

#[derive(Clone, Copy)]
pub(super) struct Edge {
    label: Label,
    pub(super) child: Id,
    pub(super) access: Access,
}

pub(super) struct Vertex {
    pub(super) node: Id,
    edges: Range<u32>,
    pub(super) tensor: Option<Result<Tensor>>,
    /// Whether the tensor is less than the whole that it is one rank's part of.
    pub(super) is_part: bool,
    /// The plainest access that every edge has on some path to a tensor.
    pub(super) reach: Option<Access>,
}

pub(super) struct Graph<'a> {
    pub(super) pickle: &'a Pickle,
    pub(super) vertices: Vec<Vertex>,
    edges: Vec<Edge>,
    vertex_of: Vec<u32>,
}

impl<'a> Graph<'a> {
    /// Reads each value once, breadth first.
    pub(super) fn new(pickle: &'a Pickle, dialect: &mut dyn Dialect<'a>) -> Result<Self> {
        let vertex_of = vec![NO_VERTEX; pickle.values.len()];
        let mut graph = Self { pickle, vertices: Vec::new(), edges: Vec::new(), vertex_of };
        graph.add_vertex(pickle.root)?;
        let (mut level, mut depth, mut tensors) = (TOP..1, 0, 0);
        while !level.is_empty() {
            pickle.limits.check(Limit::Depth, depth)?;
            for vertex in level.clone() {
                graph.expand(vertex, dialect)?;
                tensors += u64::from(graph.vertices[vertex].tensor.is_some());
                pickle.limits.check(Limit::Tensors, tensors)?;
            }
            (level, depth) = (level.end..graph.vertices.len(), depth + 1);
        }
        graph.spread_reach(&HashSet::new());
        Ok(graph)
    }

    pub(super) fn edges(&self, vertex: usize) -> &[Edge] {
        let Range { start, end } = self.vertices[vertex].edges;
        &self.edges[start as usize..end as usize]
    }

    /// The vertex that `edge` leads to. Leaves have none.
    pub(super) fn target(&self, edge: &Edge) -> Option<usize> {
        Some(self.vertex_of[edge.child as usize])
            .filter(|&vertex| vertex != NO_VERTEX)
            .map(|v| v as usize)
    }

    /// The vertex that `edge` leads to, if it is on a way to a tensor that is at least as plain as `access`.
    pub(super) fn follow(&self, edge: &Edge, access: Access) -> Option<usize> {
        self.target(edge)
            .filter(|&child| edge.access >= access && self.vertices[child].reach >= Some(access))
    }

    /// The access with which `vertex` is read when it is the root, if it has tensors to read.
    pub(super) fn access_as_root(&self, vertex: usize) -> Option<Access> {
        self.vertices[vertex].reach.filter(|&reach| reach >= Access::Attribute)
    }

    pub(super) fn is_tensor(&self, vertex: usize) -> bool {
        self.vertices[vertex].tensor.is_some()
    }

    pub(super) fn write_label(&self, edge: &Edge, name: &mut String) -> Result<()> {
        match edge.label {
            Label::Key(key) => self.pickle.node(key).write_key(name)?,
            Label::Index(index) => name.push_str(&index.to_string()),
        }
        self.pickle.limits.check(Limit::HeaderBytes, name.len() as u64)
    }

    /// The edge's label after `parent`'s path, for a message. A key that cannot be named is `?`.
    pub(super) fn path(&self, parent: Option<&str>, edge: &Edge) -> String {
        const LONGEST: usize = 4096;
        let mut label = String::new();
        if self.write_label(edge, &mut label).is_err() || label.len() > LONGEST {
            label = "?".into();
        }
        parent.map(|parent| format!("{parent}.{label}")).unwrap_or(label)
    }

    fn add_vertex(&mut self, node: Id) -> Result<()> {
        self.vertex_of[node as usize] = self.vertices.len() as u32;
        self.vertices.push(Vertex { node, edges: 0..0, tensor: None, is_part: false, reach: None });
        self.pickle.spend(VERTEX_COST)
    }

    fn expand(&mut self, vertex: usize, dialect: &mut dyn Dialect<'a>) -> Result<()> {
        let (node, first) = (self.pickle.node(self.vertices[vertex].node), self.edges.len());
        let reading = match dialect.read(node) {
            Ok(None) => {
                node.as_array().map(|array| array.map(|tensor| Reading::Tensor(tensor, None)))
            }
            known => known,
        };
        match reading {
            Err(error) if matches!(error.kind(), ErrorKind::Io | ErrorKind::Limit) => {
                return Err(error);
            }
            Err(error) => self.vertices[vertex].tensor = Some(Err(error)),
            Ok(Some(Reading::Tensor(tensor, attributes))) => {
                self.vertices[vertex].tensor = Some(Ok(tensor));
                self.link_state(attributes, Access::Aside);
            }
            Ok(Some(Reading::Part { tensor, is_whole })) => {
                self.vertices[vertex].tensor = Some(Ok(tensor));
                self.vertices[vertex].is_part = !is_whole;
            }
            Ok(Some(Reading::Entries { listed, unlisted })) => {
                self.link_entries(listed, Access::Listed);
                self.link_entries(
                    unlisted.into_iter().filter(|(_, value)| !value.is_leaf()),
                    Access::Unlisted,
                );
            }
            Ok(Some(Reading::Wrapper(inner))) => {
                self.vertices[vertex].node = inner.id;
                self.link_content(inner);
            }
            Ok(None) => self.link_content(node.object_array_items().unwrap_or(node)),
        }
        if vertex == TOP {
            self.link_items(
                self.pickle.discarded.iter().map(|&id| self.pickle.node(id)),
                Access::Aside,
            );
        }
        let end = u32::try_from(self.edges.len()).map_err(|_| {
            tensorferry_store::Error::unsupported("the pickle has too many references to address")
        })?;
        self.vertices[vertex].edges = first as u32..end;
        for index in first..self.edges.len() {
            let child = self.edges[index].child;
            if self.vertex_of[child as usize] == NO_VERTEX && !self.pickle.node(child).is_leaf() {
                self.add_vertex(child)?;
            }
        }
        self.pickle.spend(0)
    }

    fn link_content(&mut self, node: Node<'a>) {
        self.link_entries(node.entries(), Access::Listed);
        self.link_items(node.items(), Access::Listed);
        let is_container = node.entries().len() + node.item_ids().len() > 0;
        self.link_state(node.state(), if is_container { Access::Aside } else { Access::Attribute });
        match node.value() {
            Value::Object { callee, args, body, by_new } => {
                // A named tuple is given its items through `__new__`, and nothing afterwards.
                let access = if by_new && body == 0 { Access::Listed } else { Access::Aside };
                self.link_items(self.pickle.node(args).items(), access);
                self.link_items([self.pickle.node(callee)], Access::Aside);
            }
            Value::Persistent(id) => self.link_items([self.pickle.node(id)], Access::Aside),
            _ => {}
        }
    }

    /// A state is a dict of attributes, a pair of them (the second for slots), or whatever the class chose.
    fn link_state(&mut self, state: Option<Node<'a>>, access: Access) {
        let Some(state) = state else { return };
        let is_dict = |node: Node<'_>| matches!(node.value(), Value::None | Value::Dict { .. });
        match state.value() {
            Value::Dict { .. } => self.link_entries(state.entries(), access),
            Value::Object { .. } if state.entries().len() > 0 => {
                self.link_entries(state.entries(), access)
            }
            Value::Tuple(span) if span.len == 2 && state.items().all(is_dict) => {
                self.link_entries(state.items().flat_map(Node::entries), access);
            }
            Value::Tuple(_) | Value::List { .. } => self.link_items(state.items(), access),
            _ => self.link_items([state], access),
        }
    }

    /// Leaves are kept, so that `epoch` and its like can be shown.
    fn link_entries(
        &mut self,
        entries: impl IntoIterator<Item = (Node<'a>, Node<'a>)>,
        access: Access,
    ) {
        for (key, value) in entries {
            self.edges.push(Edge { label: Label::Key(key.id), child: value.id, access });
            self.link_items([key], Access::Aside);
        }
    }

    fn link_items(&mut self, items: impl IntoIterator<Item = Node<'a>>, access: Access) {
        let items = (0..).zip(items).filter(|(_, item)| !item.is_leaf());
        self.edges.extend(items.map(|(index, item)| Edge {
            label: Label::Index(index),
            child: item.id,
            access,
        }));
    }

    /// Works back from the tensors. A vertex's reach can rise only four times, so this is linear.
    /// No way leads through a `hidden` vertex.
    pub(super) fn spread_reach(&mut self, hidden: &HashSet<usize>) {
        self.vertices.iter_mut().for_each(|vertex| vertex.reach = None);
        let mut parents: Vec<(u32, u32, Access)> = Vec::new();
        for parent in (0..self.vertices.len()).filter(|parent| !hidden.contains(parent)) {
            let link = |edge: &Edge| Some((self.target(edge)? as u32, parent as u32, edge.access));
            parents.extend(self.edges(parent).iter().filter_map(link));
        }
        parents.sort_unstable();
        let mut pending: Vec<usize> =
            (0..self.vertices.len()).filter(|&vertex| self.is_tensor(vertex)).collect();
        pending.iter().for_each(|&vertex| self.vertices[vertex].reach = Some(Access::Listed));
        while let Some(child) = pending.pop() {
            let first = parents.partition_point(|link| (link.0 as usize) < child);
            for &(_, parent, access) in
                parents[first..].iter().take_while(|link| link.0 as usize == child)
            {
                let reach = self.vertices[child].reach.min(Some(access));
                if reach > self.vertices[parent as usize].reach {
                    self.vertices[parent as usize].reach = reach;
                    pending.push(parent as usize);
                }
            }
        }
    }
}
