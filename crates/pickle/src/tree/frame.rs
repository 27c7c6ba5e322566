//! What surrounds the weights in a checkpoint.

use std::collections::HashSet;

use tensorferry_store::Result;

use super::graph::{Access, Graph};
use crate::copy::cannot;
use crate::{Dialect, Node, Pickle};

/// A checkpoint less its weights and its optimizer's state, to [`copy`](Self::copy) round others.
#[derive(Debug)]
pub struct Frame<'a> {
    /// The dict that has the weights.
    pub(crate) root: Node<'a>,
    /// Dicts, each with a value of theirs that is not copied.
    pub(crate) left_out: HashSet<(Node<'a>, Node<'a>)>,
    /// The paths of the optimizers' states.
    pub optimizers: Vec<String>,
}

impl Pickle {
    /// The frame of the weights under `root`, which is `.` for the top level.
    pub fn frame<'a>(&'a self, dialect: &mut dyn Dialect<'a>, root: &str) -> Result<Frame<'a>> {
        let mut graph = Graph::new(self, dialect)?;
        let root = graph.find_root(Some(root), &[])?;
        let node = |vertex: usize| self.node(graph.vertices[vertex].node);
        if !graph.is_dict(root.vertex) {
            return Err(cannot("the weights are not in a dict"));
        }
        let (mut left_out, mut optimizers) = (HashSet::new(), Vec::new());
        let access = graph.access_as_root(root.vertex).unwrap_or(Access::Listed);
        for edge in graph.edges(root.vertex) {
            let Some(child) = graph.follow(edge, access) else { continue };
            // Its tensors would come out with flat names, and its other values not at all.
            if !graph.is_tensor(child) {
                let path = graph.path(root.path.as_deref(), edge);
                return Err(cannot(&format!("the weights are nested, as in `{path}`")).with_help(
                    format!("name the dict that has them, as in `options.opener.root = {path}`"),
                ));
            }
            left_out.insert((node(root.vertex), self.node(edge.child)));
        }

        let mut way_down: HashSet<usize> = root.ancestors.iter().map(|above| above.0).collect();
        way_down.insert(root.vertex);
        for (parent, path) in root.ancestors.iter().filter(|above| graph.is_dict(above.0)) {
            for edge in graph.edges(*parent) {
                let Some(child) = graph.follow(edge, Access::Listed) else { continue };
                if !way_down.contains(&child) && graph.is_optimizer(edge, child)? {
                    left_out.insert((node(*parent), node(child)));
                    optimizers.push(graph.path(path.as_deref(), edge));
                }
            }
        }
        Ok(Frame { root: node(root.vertex), left_out, optimizers })
    }
}
