//! Nodes and their attributes, which may hold tensors and whole graphs.

use std::ops::Range;

use super::field::{attribute, node};
use super::parser::Parser;
use super::repeated::Repeated;
use super::wire::{Encoding, Field, Payload};
use super::{Data, Node, Origin, TensorProto, data_type};
use crate::Result;

/// torch's own layers whose one weight is called `weight`.
const TORCH_LAYERS: [&str; 2] = ["torch.nn.modules.linear.Linear", "torch.nn.modules.conv.Conv"];

#[derive(Default)]
pub(super) struct Attribute {
    name: String,
    tensors: Vec<TensorProto>,
    /// Its plain numbers, whether one or a list.
    numbers: Vec<Repeated>,
    strings: usize,
    is_true: bool,
}

impl Parser<'_> {
    pub(super) fn node(&mut self, mut rest: Range<u64>, graph: usize, depth: u64) -> Result<()> {
        self.charge_for::<Node>()?;
        let mut node = Node { graph, ..Node::default() };
        let mut attributes = Vec::new();
        let (mut classes, mut paths) = (None, None);
        while let Some(field) = self.next_field(&mut rest)? {
            match field.number {
                node::INPUT => node.inputs.push(self.string(&field)?),
                node::OUTPUT if node.output.is_empty() => node.output = self.string(&field)?,
                node::NAME => node.name = self.string(&field)?,
                node::OP_TYPE => node.op = self.string(&field)?,
                node::DOMAIN => node.domain = self.string(&field)?,
                node::ATTRIBUTE => attributes.push(self.attribute(field.bytes()?, graph, depth)?),
                node::METADATA_PROPS => match self.pair(&field)? {
                    (key, value) if key == "pkg.torch.onnx.class_hierarchy" => classes = value,
                    (key, value) if key == "pkg.torch.onnx.name_scopes" => paths = value,
                    _ => {}
                },
                _ => {}
            }
        }
        if let (Some(classes), Some(paths), 2..) = (classes, paths, node.inputs.len()) {
            node.torch_layer = self.torch_layer(&classes, &paths)?;
        }
        for attribute in attributes {
            node.transposes_weight |= attribute.name == "transB" && attribute.is_true;
            if node.is("Constant") {
                self.add_constant(&node, attribute)?;
            } else {
                let is_fill = node.is("ConstantOfShape");
                let origin = if is_fill { Origin::Fill } else { Origin::Attribute };
                self.add_attribute_tensors(graph, origin, &node.output, attribute)?;
            }
        }
        self.model.nodes.push(node);
        Ok(())
    }

    /// The dynamo exporter gives a node two Python lists: the classes and the paths of the modules around
    /// it, from the outermost in. Each ends with an item for the operator itself.
    fn torch_layer(&mut self, classes: &Field, paths: &Field) -> Result<Option<String>> {
        fn innermost(list: &[u8]) -> Option<&str> {
            let items = str::from_utf8(list).ok()?.strip_prefix("['")?;
            items.rsplit("', '").nth(1)
        }

        let classes = self.load(classes)?;
        let class = innermost(&classes).unwrap_or_default();
        if !TORCH_LAYERS.iter().any(|layer| class.starts_with(layer)) {
            return Ok(None);
        }
        Ok(innermost(&self.load(paths)?).map(str::to_owned))
    }

    pub(super) fn attribute(
        &mut self,
        mut rest: Range<u64>,
        graph: usize,
        depth: u64,
    ) -> Result<Attribute> {
        self.charge_for::<Attribute>()?;
        let (mut found, mut subgraphs) = (Attribute::default(), Vec::new());
        while let Some((field, encoding)) = self.next_field_or_data(&mut rest, number_encoding)? {
            if let Some(encoding) = encoding {
                found.is_true = matches!(field.payload, Payload::Varint(1..));
                Repeated::record(&mut found.numbers, &field, encoding)?;
            }
            match field.number {
                attribute::NAME => found.name = self.string(&field)?,
                attribute::STRING | attribute::STRINGS => found.strings += 1,
                attribute::TENSOR | attribute::TENSORS => {
                    found.tensors.push(self.tensor(field.bytes()?)?);
                }
                attribute::SPARSE_TENSOR | attribute::SPARSE_TENSORS => {
                    found.tensors.push(self.sparse_tensor(field.bytes()?)?);
                }
                attribute::GRAPH | attribute::GRAPHS => {
                    let index = self.add_graph(Some(graph), "")?;
                    subgraphs.push(index);
                    self.graph(field.bytes()?, index, depth + 1)?;
                }
                _ => {}
            }
        }
        // The name may come after the graphs.
        for index in subgraphs {
            self.charge(found.name.len() as u64)?;
            self.model.graphs[index].label.clone_from(&found.name);
        }
        Ok(found)
    }

    fn add_constant(&mut self, node: &Node, mut attribute: Attribute) -> Result<()> {
        let mut tensors = std::mem::take(&mut attribute.tensors);
        tensors.extend(self.plain_value(attribute)?);
        for mut tensor in tensors {
            self.charge(node.output.len() as u64)?;
            tensor.name.clone_from(&node.output);
            self.add_tensor(node.graph, Origin::Constant, tensor)?;
        }
        Ok(())
    }

    /// The tensor that a `Constant` makes of plain numbers or strings. There is none if the attribute
    /// only refers to one of its function's, which the caller then holds.
    fn plain_value(&mut self, attribute: Attribute) -> Result<Option<TensorProto>> {
        let (data_type, number) = match attribute.name.as_str() {
            "value_float" => (data_type::FLOAT, attribute::FLOAT),
            "value_floats" => (data_type::FLOAT, attribute::FLOATS),
            "value_int" => (data_type::INT64, attribute::INT),
            "value_ints" => (data_type::INT64, attribute::INTS),
            "value_string" | "value_strings" => (data_type::STRING, attribute::STRINGS),
            _ => return Ok(None),
        };
        let (count, data) = match attribute.numbers.into_iter().find(|list| list.number == number) {
            Some(list) => (list.count(self.source)? as usize, Data::Typed(list)),
            None if data_type == data_type::STRING && attribute.strings > 0 => {
                (attribute.strings, Data::Absent)
            }
            None => return Ok(None),
        };
        self.charge_for::<TensorProto>()?;
        let dims = if attribute.name.ends_with('s') { vec![count] } else { Vec::new() };
        Ok(Some(TensorProto { name: String::new(), dims, data_type, data }))
    }

    /// Lists an attribute's tensors as `OWNER.ATTRIBUTE`, with their indices if there are several.
    pub(super) fn add_attribute_tensors(
        &mut self,
        graph: usize,
        origin: Origin,
        owner: &str,
        attribute: Attribute,
    ) -> Result<()> {
        let are_several = attribute.tensors.len() > 1;
        for (index, mut tensor) in attribute.tensors.into_iter().enumerate() {
            tensor.name = format!("{owner}.{}", attribute.name);
            if are_several {
                tensor.name += &format!(".{index}");
            }
            self.charge(tensor.name.len() as u64)?;
            self.add_tensor(graph, origin, tensor)?;
        }
        Ok(())
    }
}

fn number_encoding(field: u64) -> Option<Encoding> {
    match field {
        attribute::FLOAT | attribute::FLOATS => Some(Encoding::Fixed32),
        attribute::INT | attribute::INTS => Some(Encoding::Varint),
        _ => None,
    }
}
