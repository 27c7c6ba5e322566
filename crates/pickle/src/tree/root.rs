//! Choosing the part of a nested checkpoint to read.

use std::collections::HashSet;

use tensorferry_store::{Callable, Error, Result, text};

use super::graph::{Access, Graph, TOP};
use super::report::Unnamed;

/// In order of preference.
const DEFAULT_ROOTS: [&str; 4] = ["state_dict", "model_state_dict", "model", "module"];

pub(super) struct Root {
    pub(super) vertex: usize,
    /// `None` for the whole file.
    pub(super) path: Option<String>,
    /// The vertices above it, from the top down, each with its path.
    pub(super) ancestors: Vec<(usize, Option<String>)>,
}

/// A vertex that the first `matched` bytes of the wanted path lead to.
struct Step {
    vertex: usize,
    matched: usize,
    previous: Option<usize>,
}

impl Graph<'_> {
    /// The root, which has tensors to read.
    pub(super) fn find_root(
        &mut self,
        wanted: Option<&str>,
        callables: &[Callable],
    ) -> Result<Root> {
        let whole = Root { vertex: TOP, path: None, ancestors: Vec::new() };
        let root = match wanted {
            None => self.default_root()?.unwrap_or(whole),
            Some(".") => whole,
            Some(path) => match self.resolve(path)? {
                Some(root) => root,
                None => {
                    return Err(self.take_error(TOP).unwrap_or_else(|| self.no_such_root(path)));
                }
            },
        };
        if self.access_as_root(root.vertex).is_some() {
            return Ok(root);
        }
        let place = root.path.as_ref().map_or("the pickle".into(), |path| format!("`{path}`"));
        Err(match self.left_inside(&root)?.first() {
            Some(Unnamed { paths, .. }) => Error::not_found(format!(
                "{place} has no tensors but those inside calls or outside a state dict: {}",
                text::list(paths)
            ))
            .with_help(format!(
                "name the part to read with `options.opener.root`, such as `{}`",
                paths.first().and_then(|path| path.split('.').next()).unwrap_or_default()
            )),
            None => {
                Error::not_found(format!("{place} holds no tensors{}", super::unusual(callables)))
            }
        })
    }

    /// Only a dict wraps weights: a module's child called `model` is part of their names.
    fn default_root(&self) -> Result<Option<Root>> {
        if self.pickle.node(self.vertices[TOP].node).body().entries.is_empty() {
            return Ok(None);
        }
        let Some(access) = self.access_as_root(TOP) else { return Ok(None) };
        let mut found = Vec::new();
        for edge in self.edges(TOP) {
            if let Some(child) =
                self.follow(edge, access).filter(|&child| child != TOP && !self.is_tensor(child))
            {
                let key = self.path(None, edge);
                self.pickle.spend(0)?;
                found.extend(
                    DEFAULT_ROOTS.iter().position(|name| *name == key).map(|rank| (rank, child)),
                );
            }
        }
        Ok(found.into_iter().min().map(|(rank, vertex)| Root {
            vertex,
            path: Some(DEFAULT_ROOTS[rank].into()),
            ancestors: vec![(TOP, None)],
        }))
    }

    /// Keys may have dots of their own, so every way of splitting `path` is tried.
    fn resolve(&self, path: &str) -> Result<Option<Root>> {
        let (mut steps, mut seen) =
            (vec![Step { vertex: TOP, matched: 0, previous: None }], HashSet::new());
        let mut next = 0;
        while let Some(&Step { vertex, matched, .. }) = steps.get(next) {
            for edge in self.edges(vertex) {
                self.pickle.spend(1)?;
                let Some(child) = self.follow(edge, Access::Aside) else { continue };
                let Some(rest) = path[matched..].strip_prefix(&self.path(None, edge)) else {
                    continue;
                };
                if rest.is_empty() {
                    let upwards =
                        std::iter::successors(steps.get(next), |step| steps.get(step.previous?));
                    let place = |step: &Step| {
                        (step.vertex, step.matched.checked_sub(1).map(|end| path[..end].into()))
                    };
                    let mut ancestors: Vec<_> = upwards.map(place).collect();
                    ancestors.reverse();
                    return Ok(Some(Root { vertex: child, path: Some(path.into()), ancestors }));
                }
                let matched = path.len() - rest.len() + 1;
                if rest.starts_with('.') && seen.insert((child, matched)) {
                    steps.push(Step { vertex: child, matched, previous: Some(next) });
                }
            }
            next += 1;
        }
        Ok(None)
    }

    fn no_such_root(&self, path: &str) -> Error {
        let prefix = format!("{path}.");
        let (mut keys, mut is_prefix) = (Vec::new(), false);
        for edge in self.edges(TOP).iter().take_while(|_| self.pickle.spend(1).is_ok()) {
            let Some(child) = self.follow(edge, Access::Attribute) else { continue };
            let key = self.path(None, edge);
            is_prefix |= key.starts_with(&prefix);
            keys.extend((!self.is_tensor(child) && keys.len() < 1000).then_some(key));
        }
        Error::not_found(format!("there is no key `{path}` that holds tensors")).with_help(
            if is_prefix {
                format!("to take the tensors with that prefix, use `options.filter.include = '{path}.*'`")
            } else if keys.is_empty() {
                "the file is not nested, so leave out `options.opener.root`".into()
            } else {
                format!(
                    "the keys that do are {}; `options.opener.root = .` takes the whole file",
                    text::list(keys)
                )
            },
        )
    }
}
