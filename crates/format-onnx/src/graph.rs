//! How the nodes and the stored tensors connect.
//!
//! A node names its inputs. A name belongs to the node's own graph, or else to the nearest graph around it
//! that has it. An `Identity` node gives a stored tensor a second name: that is how torch's exporter
//! stores parameters whose values are equal.

use std::collections::HashMap;

use crate::proto::{Model, Node, Origin, TensorProto};

/// A name for a stored tensor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Operand<'a> {
    /// The graph that the name belongs to.
    pub(crate) graph: usize,
    pub(crate) name: &'a str,
    /// The index in [`Model::tensors`].
    pub(crate) tensor: usize,
}

pub(crate) struct Links<'a> {
    pub(crate) model: &'a Model,
    /// The names that `Identity` nodes give.
    pub(crate) aliases: Vec<Operand<'a>>,
    operands: HashMap<(usize, &'a str), Operand<'a>>,
    /// The one node in its graph that takes a value, or `None` if there are several.
    consumers: HashMap<(usize, &'a str), Option<&'a Node>>,
}

impl<'a> Links<'a> {
    pub(crate) fn new(model: &'a Model) -> Self {
        let mut links = Self {
            model,
            aliases: Vec::new(),
            operands: HashMap::new(),
            consumers: HashMap::new(),
        };
        for (tensor, stored) in model.tensors.iter().enumerate() {
            let (graph, name) = (stored.graph, stored.tensor.name.as_str());
            // An empty name stands for an input that is left out.
            if matches!(stored.origin, Origin::Initializer | Origin::Constant) && !name.is_empty() {
                links.operands.insert((graph, name), Operand { graph, name, tensor });
            }
        }
        for node in &model.nodes {
            if node.is("Identity")
                && !node.output.is_empty()
                && let Some(input) = links.operand(node, 0)
            {
                let alias = Operand { graph: node.graph, name: &node.output, ..input };
                links.operands.insert((alias.graph, alias.name), alias);
                links.aliases.push(alias);
            }
            for input in &node.inputs {
                let consumer = links.consumers.entry((node.graph, input));
                consumer.and_modify(|sole| *sole = None).or_insert(Some(node));
            }
        }
        links
    }

    /// The stored tensor that is input `index` of `node`, unless that input is computed.
    pub(crate) fn operand(&self, node: &'a Node, index: usize) -> Option<Operand<'a>> {
        let (name, mut graph) = (node.inputs.get(index)?.as_str(), node.graph);
        loop {
            if let Some(operand) = self.operands.get(&(graph, name)) {
                return Some(*operand);
            }
            graph = self.model.graphs[graph].parent?;
        }
    }

    /// All the inputs of `node` that are stored tensors.
    pub(crate) fn operands(&self, node: &'a Node) -> impl Iterator<Item = Operand<'a>> {
        (0..node.inputs.len()).filter_map(|index| self.operand(node, index))
    }

    /// The node that takes the output of `node`, if just one does.
    pub(crate) fn next(&self, node: &'a Node) -> Option<&'a Node> {
        *self.consumers.get(&(node.graph, node.output.as_str()))?
    }

    pub(crate) fn tensor(&self, operand: Operand) -> &'a TensorProto {
        &self.model.tensors[operand.tensor].tensor
    }
}
