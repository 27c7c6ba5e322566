//! Telling an optimizer's state from the weights, where no usual key marks those.
//!
//! In `{"generator": …, "discriminator": …, "opt_g": …}` everything but the last is the model. A
//! torch optimizer is known by its shape, wherever it lies. Paddle's and JAX's have none, so only
//! their key tells, and it has to be one that no part of a model has.

use std::collections::HashSet;

use tensorferry_store::{Notice, Result, text};

use super::graph::{Access, Edge, Graph};
use super::root::Root;

/// Keys that surely lead to an optimizer's state, like any that begins with `optimizer_state`.
const KEYS: [&str; 4] = ["optimizer", "optimizers", "optim", "opt_state"];

impl Graph<'_> {
    /// Hides the optimizers under `root` until [`show_all`](Self::show_all), and says so. If they
    /// are all that there is, they are what the user wants, and stay.
    pub(super) fn hide_optimizers(&mut self, root: &Root) -> Result<Option<Notice>> {
        let (hidden, paths) = self.find_optimizers(root)?;
        if hidden.is_empty() {
            return Ok(None);
        }
        self.spread_reach(&hidden);
        let has_weights = self.access_as_root(root.vertex).is_some()
            && self.named_tensors(root.vertex)?.iter().any(|(_, it)| !it.shape().is_empty());
        if !has_weights {
            self.show_all();
            return Ok(None);
        }
        let message = format!(
            "left out the optimizer's state, under {}; `options.opener.root = .` reads it too",
            text::list(paths)
        );
        Ok(Some(Notice::note(message).with_code("optimizer-left-out")))
    }

    pub(super) fn show_all(&mut self) {
        self.spread_reach(&HashSet::new());
    }

    /// Their vertices, and the paths to the keys of the root that lead to them.
    fn find_optimizers(&self, root: &Root) -> Result<(HashSet<usize>, Vec<String>)> {
        let (mut found, mut paths) = (HashSet::new(), Vec::new());
        if self.is_optimizer_state(root.vertex) {
            return Ok((found, paths));
        }
        let mut seen: HashSet<usize> = root.ancestors.iter().map(|above| above.0).collect();
        seen.insert(root.vertex);
        let container =
            |edge: &Edge| self.follow(edge, Access::Aside).filter(|&it| !self.is_tensor(it));
        for edge in self.edges(root.vertex) {
            let Some(top) = container(edge).filter(|&top| seen.insert(top)) else { continue };
            let (key, known_before) = (self.path(None, edge), found.len());
            let is_named = self.is_dict(root.vertex)
                && (KEYS.contains(&key.as_str()) || key.starts_with("optimizer_state"));
            let mut pending = vec![top];
            while let Some(vertex) = pending.pop() {
                if is_named || self.is_optimizer_state(vertex) {
                    found.insert(vertex);
                    continue;
                }
                self.pickle.spend(self.edges(vertex).len())?;
                let inner = self.edges(vertex).iter().filter_map(container);
                pending.extend(inner.filter(|&child| seen.insert(child)));
            }
            if found.len() > known_before {
                paths.push(self.path(root.path.as_deref(), edge));
            }
        }
        Ok((found, paths))
    }

    /// Warns of `{"net": …, "opt": …}` where nothing else shows what `opt` is. It may be a model.
    pub(super) fn doubtful_optimizer_notice(&self, root: &Root) -> Option<Notice> {
        let holders = || {
            let edges = self.edges(root.vertex).iter();
            edges.filter_map(|edge| Some((edge, self.follow(edge, Access::Listed)?)))
        };
        let is_doubtful = |&(edge, child): &(&Edge, usize)| {
            !self.is_tensor(child) && is_optimizers_key(&self.path(None, edge))
        };
        if !self.is_dict(root.vertex) || holders().all(|holder| is_doubtful(&holder)) {
            return None;
        }
        let key = self.path(None, holders().find(is_doubtful)?.0);
        let message = format!(
            "`{key}` may be an optimizer's state; `options.filter.exclude = '{key}.*'` leaves it out"
        );
        Some(Notice::warning(message).with_code("optimizer-among-weights"))
    }

    /// Whether `child`, to which `edge` leads from beside the weights, is an optimizer's state or
    /// a list of them.
    pub(super) fn is_optimizer(&self, edge: &Edge, child: usize) -> Result<bool> {
        let mut inner = self.edges(child).iter().filter_map(|edge| self.target(edge));
        let is_shaped =
            self.is_optimizer_state(child) || inner.any(|vertex| self.is_optimizer_state(vertex));
        self.pickle.spend(self.edges(child).len())?;
        Ok(is_shaped || is_optimizers_key(&self.path(None, edge)))
    }

    /// Whether it is a torch optimizer or its `state_dict()`, which have few keys.
    fn is_optimizer_state(&self, vertex: usize) -> bool {
        let node = self.pickle.node(self.vertices[vertex].node);
        [Some(node), node.state()].into_iter().flatten().any(|dict| {
            dict.body().entries.len() <= 64
                && dict.get("state").is_some()
                && dict.get("param_groups").is_some()
        })
    }
}

fn is_optimizers_key(key: &str) -> bool {
    key == "opt" || KEYS.contains(&key) || key.starts_with("optimizer")
}
