//! Telling the graph's small constants from its weights.
//!
//! An exported graph keeps every shape, axis and epsilon as a tensor, and has many more of those than
//! weights. Yet some exporters put weights in `Constant` nodes too, down to a bias of one element. So a
//! tensor counts as a small constant only if both its form and its name say so.

use std::collections::BTreeSet;

use crate::graph::Links;
use crate::names::is_generated;
use crate::proto::{Node, Origin, Stored, data_type};

/// Enough for the pads of a tensor of eight axes.
const LONGEST_SHAPE: usize = 16;

/// For each stored tensor, whether it is a small constant.
pub(crate) fn small_constants(links: &Links) -> Vec<bool> {
    let mut is_small: Vec<bool> = links.model.tensors.iter().map(is_small_constant).collect();
    // Scales and zero points are scalars, and the codes mean nothing without them.
    for node in links.model.nodes.iter().filter(|node| is_quantised(node)) {
        for operand in links.operands(node) {
            is_small[operand.tensor] = false;
        }
    }
    is_small
}

fn is_small_constant(stored: &Stored) -> bool {
    let tensor = &stored.tensor;
    let is_index =
        [data_type::INT64, data_type::INT32, data_type::BOOL].contains(&tensor.data_type);
    let is_shape = is_index && matches!(tensor.dims[..], [] | [0..=LONGEST_SHAPE]);
    let is_scalar = tensor.dims.is_empty() && is_generated(&tensor.name);
    match stored.origin {
        Origin::Constant => is_shape || is_scalar,
        // Optimisers turn `Constant` nodes into initializers, under their outputs' names. Any other
        // scalar here may have been computed from a parameter, such as a learnt temperature.
        Origin::Initializer => {
            is_shape && is_generated(&tensor.name) || is_scalar && tensor.name.contains("/Constant")
        }
        Origin::Fill => tensor.dims.iter().all(|&extent| extent == 1),
        Origin::Attribute => false,
    }
}

/// Whether the operator takes or gives integer codes, in the standard's domain or ONNX Runtime's.
fn is_quantised(node: &Node) -> bool {
    const MARKS: [&str; 7] =
        ["Quantize", "Dequantize", "QLinear", "QGemm", "Integer", "NBits", "Bnb4"];
    MARKS.iter().any(|mark| node.op.contains(mark))
}

/// The operators that take quantised weights.
pub(crate) fn quantised_operators<'a>(links: &Links<'a>) -> BTreeSet<&'a str> {
    let nodes = links.model.nodes.iter();
    let with_weights = nodes.filter(|node| is_quantised(node) && links.operands(node).count() > 0);
    with_weights.map(|node| node.op.as_str()).collect()
}
