//! The file's protobuf, walked once from front to back into a flat [`Model`].
//!
//! Graphs nest, in the branches of an `If` and the body of a `Loop`. Here all their nodes are in one list
//! and all their tensors in another, and each knows its graph by index. A tensor is only a description of
//! where its data lies.

pub(crate) mod field;
mod model;
mod node;
mod parser;
pub(crate) mod repeated;
mod tensor;
pub(crate) mod wire;

use std::ops::Range;

pub(crate) use model::parse;
use repeated::Repeated;

use crate::Metadata;

/// The numbers in `TensorProto.DataType` that are needed by name.
pub(crate) mod data_type {
    pub(crate) const FLOAT: u64 = 1;
    pub(crate) const INT32: u64 = 6;
    pub(crate) const INT64: u64 = 7;
    pub(crate) const STRING: u64 = 8;
    pub(crate) const BOOL: u64 = 9;
}

#[derive(Default)]
pub(crate) struct Model {
    pub(crate) ir_version: u64,
    pub(crate) metadata: Metadata,
    /// The keys that came again with another value, which replaced the first.
    pub(crate) replaced_keys: Vec<String>,
    pub(crate) main_graph: Option<usize>,
    /// Functions count as graphs.
    pub(crate) graphs: Vec<Graph>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) tensors: Vec<Stored>,
}

pub(crate) struct Graph {
    /// The graph whose values this one can use too.
    pub(crate) parent: Option<usize>,
    /// A function's name, or that of the attribute that holds a subgraph, such as `then_branch`.
    pub(crate) label: String,
}

#[derive(Default)]
pub(crate) struct Node {
    pub(crate) graph: usize,
    pub(crate) name: String,
    pub(crate) op: String,
    pub(crate) domain: String,
    pub(crate) inputs: Vec<String>,
    /// The first, since the operators that matter here have one.
    pub(crate) output: String,
    /// A `Gemm`'s `transB`: its weight is `[out, in]`.
    pub(crate) transposes_weight: bool,
    /// The path of the torch layer that it came from, if the dynamo exporter recorded a linear layer
    /// or a convolution.
    pub(crate) torch_layer: Option<String>,
}

impl Node {
    /// Whether it is the standard operator `op`, and not another domain's of that name.
    pub(crate) fn is(&self, op: &str) -> bool {
        self.op == op && matches!(self.domain.as_str(), "" | "ai.onnx")
    }
}

/// A tensor in the file, and its place in the model.
pub(crate) struct Stored {
    pub(crate) graph: usize,
    pub(crate) origin: Origin,
    pub(crate) tensor: TensorProto,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    Initializer,
    /// A `Constant` node's value, named for the node's output.
    Constant,
    /// The one element that a `ConstantOfShape` repeats.
    Fill,
    /// Any other attribute, named `OUTPUT.ATTRIBUTE`.
    Attribute,
}

#[derive(Default)]
pub(crate) struct TensorProto {
    pub(crate) name: String,
    pub(crate) dims: Vec<usize>,
    pub(crate) data_type: u64,
    pub(crate) data: Data,
}

/// Where a tensor's values are.
#[derive(Default)]
pub(crate) enum Data {
    #[default]
    Absent,
    Raw(Range<u64>),
    /// In a typed field, such as `float_data`.
    Typed(Repeated),
    External(External),
    /// In a form that is not read, for this reason.
    Unreadable(&'static str),
}

#[derive(Default)]
pub(crate) struct External {
    pub(crate) location: String,
    pub(crate) offset: u64,
    pub(crate) length: Option<u64>,
}
