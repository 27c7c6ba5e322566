//! From a node's name to the path of the torch module that made it.
//!
//! The TorchScript exporter names a node for the modules that were being *called*: its scope.
//! `/layers.0/attention/query/MatMul` has the scope `/layers.0/attention/query`, and mostly the path
//! `layers.0.attention.query`. But the two can differ:
//!
//! | Model | Scope | Path |
//! |---|---|---|
//! | A `Sequential` repeats its name in its items' | `/mlp/mlp.0` | `mlp.0` |
//! | A `ModuleDict`, or a module used through another method, is never called | `/h.0/attn` | `transformer.h.0.attn` |
//! | A module's second call gets a number | `/query_1` | `query` |
//!
//! The parameters that kept their names show the true paths. If `/h.0/norm` takes
//! `transformer.h.0.norm.weight`, then `/h.0` is `transformer.h.0`, and `/h.0/attn` follows from it. The top
//! scope is then known to hide a module, so nothing can be said of `/lm_head`: it may be in there or not.

use std::collections::HashMap;

use super::{LONGEST_PATH, parameter, split_parameter};
use crate::graph::{Links, Operand};
use crate::proto::Node;

/// The node's scope, if it has the name that the exporter gave it. The top module's is empty.
///
/// An optimiser makes its nodes' names from older ones, as in `/fc/MatMul/MatMulAddFusion`.
pub(super) fn of(node: &Node) -> Option<&str> {
    let scope = apparent_scope(node)?;
    let own = split_scope(&node.name).1;
    (own == node.op || first_call(own) == Some(&node.op)).then_some(scope)
}

/// What comes before the last part of the node's name, whoever gave that.
fn apparent_scope(node: &Node) -> Option<&str> {
    if !node.name.starts_with('/') || node.name.len() > LONGEST_PATH {
        return None;
    }
    Some(split_scope(&node.name).0)
}

/// Whether the node's scope, if it has one, allows it to come from the module at `path`.
pub(super) fn may_be(node: &Node, path: &str) -> bool {
    let Some(scope) = of(node) else { return true };
    let ends_path = |scope| strip_module(path, split_scope(scope).1).is_some();
    ends_path(scope) || first_call(scope).is_some_and(ends_path)
}

/// The scope around it, and its own last part.
fn split_scope(scope: &str) -> (&str, &str) {
    scope.rsplit_once('/').unwrap_or(("", scope))
}

/// What comes before `tail` in `path`, if that ends with those whole parts.
fn strip_module<'a>(path: &'a str, tail: &str) -> Option<&'a str> {
    match path.strip_suffix(tail)? {
        "" => Some(""),
        head => head.strip_suffix('.'),
    }
}

/// The scope that this one would be a later call of: `/query` for `/query_1`.
fn first_call(scope: &str) -> Option<&str> {
    let (stem, number) = scope.rsplit_once('_')?;
    number.parse::<u32>().is_ok().then_some(stem)
}

/// The index of an item of a `Sequential`: `0` for `/mlp/mlp.0`.
fn item_index(scope: &str) -> Option<&str> {
    let (outer, own) = split_scope(scope);
    own.strip_prefix(split_scope(outer).1)?.strip_prefix('.')
}

/// What the scope adds to the path of the one around it.
fn step(scope: &str) -> &str {
    item_index(scope).unwrap_or(split_scope(scope).1)
}

#[derive(Default)]
struct Scope<'a> {
    /// The name of a node directly in it, other than a cast or the addition of a bias.
    node: Option<&'a str>,
    has_more_nodes: bool,
    /// It has scopes inside it that look like a `Sequential`'s items.
    has_items: bool,
    /// It has any other scopes inside it.
    has_members: bool,
    /// Its path, as a parameter in it or below it shows.
    path: Option<&'a str>,
    /// Two parameters show different paths for it.
    is_disputed: bool,
    /// A parameter's path has parts just below this scope that no scope shows.
    hides_modules: bool,
}

pub(super) struct Scopes<'a>(HashMap<&'a str, Scope<'a>>);

impl<'a> Scopes<'a> {
    pub(super) fn new(links: &Links<'a>) -> Self {
        let mut scopes = Self(HashMap::new());
        // The scope that takes each parameter, or `None` if several do.
        let mut takers: HashMap<&str, Option<&str>> = HashMap::new();
        for node in &links.model.nodes {
            let Some(scope) = apparent_scope(node) else { continue };
            let is_bias = |operand: Operand| split_parameter(operand.name).1 == "bias";
            let adds_bias = node.is("Add") && links.operands(node).any(is_bias);
            if !(adds_bias || node.is("Cast") || node.is("Constant")) {
                scopes.add_node(scope, &node.name);
            }
            for operand in links.operands(node) {
                let taker = takers.entry(operand.name).or_insert(Some(scope));
                if *taker != Some(scope) {
                    *taker = None;
                }
            }
        }
        for (name, taker) in takers {
            if let (Some(scope), (path, "weight" | "bias")) = (taker, split_parameter(name))
                && path.len() <= LONGEST_PATH
            {
                scopes.add_path(scope, path);
            }
        }
        scopes
    }

    fn add_node(&mut self, mut scope: &'a str, name: &'a str) {
        // The two branches of an `If` may each have the same node.
        let own = self.0.entry(scope).or_default();
        own.has_more_nodes |= *own.node.get_or_insert(name) != name;
        while !scope.is_empty() {
            let outer = split_scope(scope).0;
            let is_known = self.0.contains_key(outer);
            let around = self.0.entry(outer).or_default();
            match item_index(scope) {
                Some(_) => around.has_items = true,
                None => around.has_members = true,
            }
            if is_known {
                break;
            }
            scope = outer;
        }
    }

    /// Walks out from `scope`, whose parameter has `path`, for as long as the two agree.
    fn add_path(&mut self, mut scope: &'a str, mut path: &'a str) {
        loop {
            let Some(known) = self.0.get_mut(scope) else { return };
            if strip_module(path, split_scope(scope).1).is_none() {
                known.hides_modules = true;
                return;
            }
            known.is_disputed |= *known.path.get_or_insert(path) != path;
            let Some(outer_path) = strip_module(path, step(scope)) else { return };
            if scope.is_empty() {
                return;
            }
            (scope, path) = (split_scope(scope).0, outer_path);
        }
    }

    /// The path of the module that made `node`, if it did nothing else, as is so of torch's layers.
    /// A module that does more may call its parameter anything.
    pub(super) fn path_of_layer(&self, node: &Node) -> Option<String> {
        let scope = of(node)?;
        let own = self.0.get(scope)?;
        if own.has_more_nodes || own.has_items || own.has_members {
            return None;
        }
        // `/fc_1` beside `/fc` may be a second call, or a module of that name.
        if own.path.is_none() && first_call(scope).is_some_and(|first| self.0.contains_key(first)) {
            return None;
        }
        self.path(scope)
    }

    fn path(&self, scope: &str) -> Option<String> {
        let own = self.0.get(scope)?;
        if own.is_disputed {
            return None;
        }
        if let Some(path) = own.path {
            return Some(path.to_owned());
        }
        if scope.is_empty() {
            return Some(String::new());
        }
        let outer = split_scope(scope).0;
        let around = self.0.get(outer)?;
        // A module `mlp` with a list `mlp` in it looks like a `Sequential`, but that only has items.
        let is_list_or_sequential =
            around.has_items && (around.has_members || around.node.is_some());
        if around.hides_modules || is_list_or_sequential {
            return None;
        }
        Some(parameter(&self.path(outer)?, step(scope)))
    }
}
