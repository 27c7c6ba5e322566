//! Giving weights back the names that torch's exporters dropped.
//!
//! An exporter computes what it can ahead of time. A linear layer's weight is transposed, and a batch norm
//! or a weight norm is folded into its convolution. The result is a new tensor with a generated name, such
//! as `onnx::MatMul_787`. The node that takes it may still show which layer it came from, in three ways:
//!
//! 1. The dynamo exporter records the layer's class and path on the node.
//! 2. The layer's bias is not transposed, so it keeps its name: `attention.query.bias`.
//! 3. The TorchScript exporter names the node for the modules around it: `/attention/query/MatMul`.
//!    [`scopes`] says when that is the layer's whole path.
//!
//! A wrong name is worse than none. So a weight keeps its generated name if the evidence is ambiguous, or
//! if any other tensor has or could have the new one.

mod scopes;

use std::collections::{HashMap, HashSet};

use self::scopes::Scopes;
use crate::graph::{Links, Operand};
use crate::proto::Node;

/// No module's path is longer. Longer names are not evidence, which bounds the work on absurd ones.
const LONGEST_PATH: usize = 512;

/// A name for a stored tensor. One that serves several layers gets a name for each.
pub(crate) struct Recovered {
    /// The index in the model's tensors.
    pub(crate) tensor: usize,
    pub(crate) name: String,
    /// Whether it is `[in, out]`, where torch has `[out, in]`.
    pub(crate) is_transposed: bool,
}

/// Whether an exporter made the name up: `123`, `onnx::MatMul_123`, `val_123` or `/a/b/Mul_output_0`.
pub(crate) fn is_generated(name: &str) -> bool {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    if stem.len() == name.len() {
        return false;
    }
    matches!(stem, "" | "val_")
        || stem.starts_with("onnx::") && stem.ends_with('_')
        || stem.starts_with('/') && stem.ends_with("_output_")
}

/// A node that applies a stored weight, as one of torch's layers would.
struct Layer<'a> {
    node: &'a Node,
    weight: Operand<'a>,
    bias: Option<Operand<'a>>,
    is_transposed: bool,
}

impl<'a> Layer<'a> {
    fn of(node: &'a Node, links: &Links<'a>) -> Option<Self> {
        let weight = links.operand(node, 1)?;
        let (bias, is_transposed) = match links.tensor(weight).dims[..] {
            [_, outputs] if node.is("MatMul") => (added_bias(node, outputs, links), true),
            [_, _] if node.is("Gemm") => (links.operand(node, 2), !node.transposes_weight),
            [_, _, _, ..] if node.is("Conv") || node.is("ConvTranspose") => {
                (links.operand(node, 2), false)
            }
            _ => return None,
        };
        Some(Self { node, weight, bias, is_transposed })
    }
}

/// The vector that is added straight after a `MatMul`, by the same module.
fn added_bias<'a>(node: &'a Node, outputs: usize, links: &Links<'a>) -> Option<Operand<'a>> {
    let add = links.next(node).filter(|next| next.is("Add") && next.inputs.len() == 2)?;
    let bias = links.operands(add).next()?;
    if links.tensor(bias).dims != [outputs] || scopes::of(add) != scopes::of(node) {
        return None;
    }
    Some(bias)
}

/// All that the graph shows of its layers' paths.
struct Evidence<'a> {
    /// The names of the stored tensors and of their aliases.
    names: HashSet<&'a str>,
    /// The paths of the modules that have other modules inside them, by those names.
    parents: HashSet<&'a str>,
    /// The biases that are added to more than one weight, because an optimiser merged equal ones.
    shared_biases: HashSet<&'a str>,
    scopes: Scopes<'a>,
}

impl<'a> Evidence<'a> {
    fn gather(links: &Links<'a>, layers: &[Layer<'a>]) -> Self {
        let stored = links.model.tensors.iter().map(|stored| stored.tensor.name.as_str());
        let aliases = links.aliases.iter().map(|alias| alias.name);
        let names: HashSet<&str> = stored.chain(aliases).collect();
        let mut parents = HashSet::new();
        for name in names.iter().filter(|name| name.len() <= LONGEST_PATH && !is_generated(name)) {
            let (mut path, own_name) = split_parameter(name);
            // A weight norm keeps its layer's weight in two parts, under `parametrizations`.
            if own_name.starts_with("original") {
                continue;
            }
            while !path.is_empty() {
                path = split_parameter(path).0;
                if !parents.insert(path) {
                    break;
                }
            }
        }
        let (mut weights, mut shared_biases) = (HashMap::new(), HashSet::new());
        for layer in layers {
            let Some(bias) = layer.bias else { continue };
            if *weights.entry(bias.name).or_insert(layer.weight.tensor) != layer.weight.tensor {
                shared_biases.insert(bias.name);
            }
        }
        Self { names, parents, shared_biases, scopes: Scopes::new(links) }
    }

    fn path(&self, layer: &Layer<'a>) -> Option<String> {
        if let Some(path) = &layer.node.torch_layer {
            return Some(path.clone());
        }
        if let Some(path) = self.path_from_bias(layer) {
            return Some(path.to_owned());
        }
        self.scopes.path_of_layer(layer.node)
    }

    fn path_from_bias(&self, layer: &Layer<'a>) -> Option<&'a str> {
        let bias = layer.bias?.name;
        if bias.len() > LONGEST_PATH || self.shared_biases.contains(bias) {
            return None;
        }
        let (path, "bias") = split_parameter(bias) else { return None };
        // A layer has no modules inside it. BERT's decoder takes `cls.predictions.bias` from its parent.
        if self.parents.contains(path) || !scopes::may_be(layer.node, path) {
            return None;
        }
        Some(path)
    }
}

/// The module's path and the parameter's own name.
fn split_parameter(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

fn parameter(path: &str, name: &str) -> String {
    if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") }
}

/// The names that are certain, in the order of the nodes. They differ from each other and from the file's.
pub(crate) fn recover(links: &Links) -> Vec<Recovered> {
    let nodes = links.model.nodes.iter();
    let layers: Vec<Layer> = nodes.filter_map(|node| Layer::of(node, links)).collect();
    if !layers.iter().any(|layer| is_generated(layer.weight.name)) {
        return Vec::new();
    }
    let evidence = Evidence::gather(links, &layers);

    let mut claims = Vec::new();
    for layer in layers.iter().filter(|layer| is_generated(layer.weight.name)) {
        let Some(path) = evidence.path(layer) else { continue };
        let (tensor, is_transposed) = (layer.weight.tensor, layer.is_transposed);
        claims.push(Recovered { tensor, name: parameter(&path, "weight"), is_transposed });
        // Folding a batch norm makes a new bias too.
        if let Some(bias) = layer.bias.filter(|bias| is_generated(bias.name)) {
            let name = parameter(&path, "bias");
            claims.push(Recovered { tensor: bias.tensor, name, is_transposed: false });
        }
    }

    // A layer that is called twice claims its name twice, for one tensor.
    let mut seen = HashSet::new();
    claims.retain(|claim| seen.insert((claim.tensor, claim.name.clone())));
    let mut claimants: HashMap<&str, usize> = HashMap::new();
    for (_, name) in &seen {
        *claimants.entry(name).or_default() += 1;
    }
    claims.retain(|claim| claimants[&*claim.name] == 1 && !evidence.names.contains(&*claim.name));
    claims
}
