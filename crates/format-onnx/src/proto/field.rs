//! The fields' numbers in each message, from the ONNX project's `onnx.proto`.

pub(crate) mod model {
    pub(crate) const IR_VERSION: u64 = 1;
    pub(crate) const PRODUCER_NAME: u64 = 2;
    pub(crate) const PRODUCER_VERSION: u64 = 3;
    pub(crate) const DOMAIN: u64 = 4;
    pub(crate) const MODEL_VERSION: u64 = 5;
    pub(crate) const DOC_STRING: u64 = 6;
    pub(crate) const GRAPH: u64 = 7;
    pub(crate) const OPSET_IMPORT: u64 = 8;
    pub(crate) const METADATA_PROPS: u64 = 14;
    pub(crate) const TRAINING_INFO: u64 = 20;
    pub(crate) const FUNCTIONS: u64 = 25;
}

/// A key and its value, or an opset's domain and its version.
pub(crate) mod pair {
    pub(crate) const KEY: u64 = 1;
    pub(crate) const VALUE: u64 = 2;
}

pub(crate) mod training {
    pub(crate) const INITIALIZATION: u64 = 1;
    pub(crate) const ALGORITHM: u64 = 2;
}

pub(crate) mod function {
    pub(crate) const NAME: u64 = 1;
    pub(crate) const NODE: u64 = 7;
    pub(crate) const DEFAULT_ATTRIBUTE: u64 = 11;
}

pub(crate) mod graph {
    pub(crate) const NODE: u64 = 1;
    pub(crate) const INITIALIZER: u64 = 5;
    pub(crate) const SPARSE_INITIALIZER: u64 = 15;
    /// With those that are not read. Each is a message or a string.
    pub(crate) const ALL: [u64; 10] = [1, 2, 5, 10, 11, 12, 13, 14, 15, 16];
}

pub(crate) mod node {
    pub(crate) const INPUT: u64 = 1;
    pub(crate) const OUTPUT: u64 = 2;
    pub(crate) const NAME: u64 = 3;
    pub(crate) const OP_TYPE: u64 = 4;
    pub(crate) const ATTRIBUTE: u64 = 5;
    pub(crate) const DOMAIN: u64 = 7;
    pub(crate) const METADATA_PROPS: u64 = 9;
}

pub(crate) mod attribute {
    pub(crate) const NAME: u64 = 1;
    pub(crate) const FLOAT: u64 = 2;
    pub(crate) const INT: u64 = 3;
    pub(crate) const STRING: u64 = 4;
    pub(crate) const TENSOR: u64 = 5;
    pub(crate) const GRAPH: u64 = 6;
    pub(crate) const FLOATS: u64 = 7;
    pub(crate) const INTS: u64 = 8;
    pub(crate) const STRINGS: u64 = 9;
    pub(crate) const TENSORS: u64 = 10;
    pub(crate) const GRAPHS: u64 = 11;
    pub(crate) const SPARSE_TENSOR: u64 = 22;
    pub(crate) const SPARSE_TENSORS: u64 = 23;
}

pub(crate) mod tensor {
    pub(crate) const DIMS: u64 = 1;
    pub(crate) const DATA_TYPE: u64 = 2;
    pub(crate) const SEGMENT: u64 = 3;
    pub(crate) const FLOAT_DATA: u64 = 4;
    pub(crate) const INT32_DATA: u64 = 5;
    pub(crate) const INT64_DATA: u64 = 7;
    pub(crate) const NAME: u64 = 8;
    pub(crate) const RAW_DATA: u64 = 9;
    pub(crate) const DOUBLE_DATA: u64 = 10;
    pub(crate) const UINT64_DATA: u64 = 11;
    pub(crate) const EXTERNAL_DATA: u64 = 13;
    pub(crate) const DATA_LOCATION: u64 = 14;
}

pub(crate) mod sparse {
    pub(crate) const VALUES: u64 = 1;
    pub(crate) const DIMS: u64 = 3;
}
