//! Which tensors are listed, and the metadata.

use tensorferry_onnx::{ReadOptions, TensorStore, Value, open};

use crate::build::*;
use crate::{fixture, fixture_bytes, notice, read, read_with, sorted_names, values};

#[test]
fn nodes_subgraphs_and_functions_give_their_tensors() {
    let model = open(fixture("nested.onnx")).unwrap();
    let expected: [(&str, &[f32]); 9] = [
        ("folded", &[1., 2.]),
        ("listed", &[3., 4.]),
        ("else_branch/w", &[6.]),
        ("only6", &[6.]),
        ("then_branch/w", &[5.]),
        ("only5", &[5.]),
        ("z.table", &[7.]),
        ("w", &[0.]),
        ("Scale/w", &[8.]),
    ];
    assert_eq!(Vec::from_iter(model.names()), expected.map(|(name, _)| name));
    for (name, expected) in expected {
        assert_eq!(values(&model, name), expected, "{name}");
    }
    assert!(notice(&model, "onnx-names-qualified").contains("3 names"));
    assert!(notice(&model, "onnx-constants-left-out").contains("3 small constants"));
}

#[test]
fn the_whole_root_has_the_small_constants_too() {
    let (file, options) = (fixture_bytes("nested.onnx"), ReadOptions::default());
    let model = read_with(&file, &options.clone().with_root(".")).unwrap();
    assert_eq!(model.tensor("shape").unwrap().to_vec::<i64>().unwrap(), [1, -1]);
    assert_eq!(values(&model, "ones.value"), [1.]);
    assert_eq!(values(&model, "/Constant_output_0"), [0.5]);
    assert!(model.tensor("/Constant_output_0").unwrap().shape().is_empty());
    assert!(read_with(&file, &options.with_root("encoder")).is_err());
}

#[test]
fn a_small_tensor_that_may_be_a_weight_is_kept() {
    let constant = |name, dims: &[u64]| {
        let value = bytes(5, tensor("", 1, dims, bytes(9, [0; 4])));
        node_with("Constant", name, &[], attribute("value", value))
    };
    let packed_ints = attribute("value_ints", bytes(8, varint(300).repeat(17)));
    let model = read(&model(&[
        constant("/bias/Constant_output_0", &[1]),
        constant("/epsilon/Constant_output_0", &[]),
        constant("/scale/Constant_output_0", &[]),
        constant("slope", &[]),
        node_with("Constant", "table", &[], packed_ints),
        node("DequantizeLinear", &["x", "/scale/Constant_output_0"]),
        weight("onnx::Mul_1", &[]),
        weight("/moved/Constant_output_0", &[]),
        initializer("bn.num_batches_tracked", 7, &[], number(7, 5)),
        initializer("val_3", 7, &[1], number(7, 5)),
    ]))
    .unwrap();
    assert_eq!(
        sorted_names(&model).join(" "),
        "/bias/Constant_output_0 /scale/Constant_output_0 bn.num_batches_tracked onnx::Mul_1 slope table"
    );
    assert_eq!(model.tensor("table").unwrap().to_vec::<i64>().unwrap(), [300; 17]);
    assert!(notice(&model, "onnx-quantised").contains("DequantizeLinear"));
}

#[test]
fn names_that_clash_all_stay_apart() {
    let inner = || branch(&[weight("w", &[1])]);
    let clashing = read(&model(&[inner(), inner(), weight("then_branch/w", &[1])])).unwrap();
    assert_eq!(sorted_names(&clashing), ["then_branch#2/w", "then_branch#3/w", "then_branch/w"]);

    let error = read(&model(&[weight("w", &[1]), weight("w", &[2])])).unwrap_err();
    assert!(error.message().contains("duplicate") && error.tensor() == Some("w"), "{error}");
}

#[test]
fn parameters_that_are_not_tensors_get_a_warning() {
    let classifier = node_with("LinearClassifier", "y", &["x"], bytes(7, "ai.onnx.ml"));
    let model = read(&model(&[classifier])).unwrap();
    assert!(notice(&model, "onnx-attributes-left-out").contains("LinearClassifier"));
}

#[test]
fn the_metadata_is_kept() {
    let types = open(fixture("types.onnx")).unwrap();
    assert_eq!((types.format, types.variant.as_str()), ("onnx", "IR version 10"));
    let expected: [(&str, Value); 6] = [
        ("onnx.ir_version", 10i64.into()),
        ("onnx.producer_name", "make.py".into()),
        ("onnx.opset.ai.onnx", 21i64.into()),
        ("onnx.opset.local", 1i64.into()),
        ("author", "é".into()),
        ("empty", "".into()),
    ];
    let found = types.metadata().iter().map(|(key, value)| (key, value.clone()));
    assert_eq!(Vec::from_iter(found), expected);

    let twice = read(&[model(&[]), pair(14, "k", "a"), pair(14, "k", "b")].concat()).unwrap();
    assert_eq!(twice.metadata().get("k"), Some(&"b".into()));
    assert!(notice(&twice, "onnx-metadata-repeated").ends_with(": k"));
}
