//! Protobuf written field by field, for the files that the onnx package would not write.

pub(crate) type Bytes = Vec<u8>;

pub(crate) fn varint(mut value: u64) -> Bytes {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

pub(crate) fn number(field: u64, value: u64) -> Bytes {
    [varint(field << 3), varint(value)].concat()
}

pub(crate) fn bytes(field: u64, content: impl AsRef<[u8]>) -> Bytes {
    let content = content.as_ref();
    [&varint(field << 3 | 2), &varint(content.len() as u64), content].concat()
}

pub(crate) fn pair(field: u64, key: &str, value: &str) -> Bytes {
    bytes(field, [bytes(1, key), bytes(2, value)].concat())
}

/// A model whose graph has these fields.
pub(crate) fn model(graph: &[Bytes]) -> Bytes {
    [number(1, 10), bytes(7, graph.concat()), bytes(8, number(2, 21))].concat()
}

/// A tensor's fields; `data` has those that hold its values.
pub(crate) fn tensor(name: &str, data_type: u64, dims: &[u64], data: Bytes) -> Bytes {
    let dims = dims.iter().flat_map(|&extent| number(1, extent)).collect();
    [dims, number(2, data_type), data, bytes(8, name)].concat()
}

pub(crate) fn initializer(name: &str, data_type: u64, dims: &[u64], data: Bytes) -> Bytes {
    bytes(5, tensor(name, data_type, dims, data))
}

/// An initializer of `f32` zeros.
pub(crate) fn weight(name: &str, dims: &[u64]) -> Bytes {
    initializer(name, 1, dims, bytes(9, vec![0; 4 * dims.iter().product::<u64>() as usize]))
}

/// A node whose operator is the last part of `name`, without any number. Its output has its name too.
pub(crate) fn node(name: &str, inputs: &[&str]) -> Bytes {
    let op = name.rsplit('/').next().unwrap().split('_').next().unwrap();
    node_with(op, name, inputs, Vec::new())
}

pub(crate) fn node_with(op: &str, name: &str, inputs: &[&str], more: Bytes) -> Bytes {
    let inputs = inputs.iter().flat_map(|input| bytes(1, input)).collect();
    bytes(1, [inputs, bytes(2, name), bytes(3, name), bytes(4, op), more].concat())
}

pub(crate) fn attribute(name: &str, value: Bytes) -> Bytes {
    bytes(5, [bytes(1, name), value].concat())
}

/// An `If` whose first branch has these fields.
pub(crate) fn branch(graph: &[Bytes]) -> Bytes {
    node_with("If", "if", &[], attribute("then_branch", bytes(6, graph.concat())))
}
