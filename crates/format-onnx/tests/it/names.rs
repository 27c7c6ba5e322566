//! Names are recovered where they are certain, and nowhere else.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use tensorferry_onnx::{TensorStore, open};

use crate::build::*;
use crate::{fixture, notice, read, seeded, sorted_names, values};

#[test]
fn both_of_torchs_exporters_give_the_layers_names_and_torchs_layout() {
    for file in ["torchscript.onnx", "dynamo.onnx"] {
        let model = open(fixture(file)).unwrap();
        for (name, shape, first) in [
            ("blocks.0.up.weight", [6, 4], 600),
            ("blocks.0.down.1.weight", [4, 6], 700),
            ("blocks.1.up.weight", [6, 4], 1100),
            ("blocks.1.down.1.weight", [4, 6], 1200),
        ] {
            let weight = model.tensor(name).unwrap();
            assert_eq!(weight.shape(), shape);
            let in_torch = Vec::from_iter((first..first + 24u16).map(f32::from));
            assert_eq!(weight.to_vec::<f32>().unwrap(), in_torch);
        }
        let message = notice(&model, "onnx-weights-transposed");
        assert!(message.contains("4 tensors") && message.contains("[in, out]"), "{message}");
        // Nothing shows that the last weight is called `mix`.
        assert!(notice(&model, "onnx-names-generated").contains("1 tensor:"));
    }
}

#[test]
fn folded_and_merged_parameters_get_their_names() {
    let model = open(fixture("torchscript.onnx")).unwrap();
    assert!(notice(&model, "onnx-names-recovered").ends_with("conv.weight, conv.bias"));
    assert_eq!(values(&model, "conv.bias"), [300., 301., 302.]);
    let norm = |name| model.tensor(name).unwrap().identity();
    assert_eq!(norm("blocks.0.norm.weight"), norm("blocks.1.norm.weight"));
}

/// A `MatMul` in `scope` whose weight is called `number`.
fn linear(scope: &str, number: u32) -> Bytes {
    [weight(&number.to_string(), &[2, 3]), call(scope, number)].concat()
}

fn call(scope: &str, number: u32) -> Bytes {
    node(&format!("{scope}/MatMul"), &["x", &number.to_string()])
}

/// The addition of `bias` to the result of the `MatMul` in `scope`.
fn add(scope: &str, bias: &str) -> Bytes {
    node(&format!("{scope}/Add"), &[bias, &format!("{scope}/MatMul")])
}

fn bias(scope: &str, name: &str) -> Bytes {
    [weight(name, &[3]), add(scope, name)].concat()
}

/// A node in `scope` with a parameter that kept its name.
fn norm(scope: &str, name: &str) -> Bytes {
    [weight(name, &[3]), node(&format!("{scope}/Mul"), &["x", name])].concat()
}

/// The names that the graph's matrices are listed under.
fn matrices(graph: &[Bytes]) -> String {
    let model = read(&model(graph)).unwrap();
    let mut names = sorted_names(&model);
    names.retain(|name| model.tensor(name).unwrap().shape().len() == 2);
    names.join(" ")
}

#[test]
fn a_bias_names_its_weight() {
    assert_eq!(matrices(&[linear("/fc", 1), bias("/fc", "net.fc.bias")]), "net.fc.weight");
    // Older exporters only number their nodes.
    let old = [node("MatMul_0", &["x", "1"]), node("Add_1", &["MatMul_0", "fc.bias"])].concat();
    assert_eq!(
        matrices(&[old.clone(), weight("1", &[2, 3]), weight("fc.bias", &[3])]),
        "fc.weight"
    );
    assert_eq!(matrices(&[old, weight("1", &[2, 3]), weight("fc.bias", &[1])]), "1");
}

#[test]
fn a_gemm_says_which_way_its_weight_lies() {
    for (trans_b, code) in [(0, "onnx-weights-transposed"), (1, "onnx-names-recovered")] {
        let gemm =
            node_with("Gemm", "y", &["x", "1", "fc.bias"], attribute("transB", number(3, trans_b)));
        let model = read(&model(&[gemm, weight("1", &[3, 3]), weight("fc.bias", &[3])])).unwrap();
        assert!(notice(&model, code).ends_with("fc.weight"));
    }
}

#[test]
fn an_optimisers_node_has_no_scope() {
    let fused = |inputs| node_with("Gemm", "/fc/MatMul/MatMulAddFusion", inputs, Vec::new());
    let tensors = [weight("1", &[2, 3]), weight("fc.bias", &[3])].concat();
    assert_eq!(matrices(&[fused(&["x", "1", "fc.bias"]), tensors.clone()]), "fc.weight");
    assert_eq!(matrices(&[fused(&["x", "1"]), tensors]), "1");
}

#[test]
fn another_modules_bias_does_not() {
    let head = [linear("/head/decoder", 1), bias("/head/decoder", "head.bias")];
    assert_eq!(matrices(&head), "head.decoder.weight");

    let old = [node("MatMul_0", &["x", "1"]), node("Add_1", &["MatMul_0", "head.bias"])].concat();
    let tensors = [weight("1", &[2, 3]), weight("head.bias", &[3]), weight("head.norm.bias", &[3])];
    assert_eq!(matrices(&[old, tensors.concat()]), "1");

    let merged =
        [linear("/a/q", 1), bias("/a/q", "a.q.bias"), linear("/b/q", 2), add("/b/q", "a.q.bias")];
    assert_eq!(matrices(&merged), "a.q.weight b.q.weight");
}

#[test]
fn a_scope_names_its_weight() {
    assert_eq!(matrices(&[linear("/a.0/fc_1", 1)]), "a.0.fc_1.weight");
    assert_eq!(matrices(&[linear("/mlp/mlp.1/mlp.1.0", 1)]), "mlp.1.0.weight");
    assert_eq!(matrices(&[linear("", 1)]), "weight");
    assert_eq!(matrices(&[linear("/fc", 1), call("/fc_1", 1)]), "fc.weight");
    assert_eq!(matrices(&[linear("/a", 1), call("/b", 1)]), "a.weight b.weight");
    let branches = [weight("1", &[2, 3]), branch(&[call("/fc", 1)]), branch(&[call("/fc", 1)])];
    assert_eq!(matrices(&branches), "fc.weight");
}

#[test]
fn named_parameters_show_what_the_scopes_leave_out() {
    let graph =
        [norm("/h.0/norm", "net.h.0.norm.weight"), linear("/h.0/fc", 1), linear("/head", 2)];
    assert_eq!(matrices(&graph), "2 net.h.0.fc.weight");
}

#[test]
fn an_ambiguous_scope_names_nothing() {
    let does_more = [linear("/attention", 1), node("/attention/Softmax", &["x"])];
    assert_eq!(matrices(&does_more), "1");
    assert_eq!(matrices(&[linear("/a", 1), linear("/a/b", 2)]), "1 a.b.weight");
    assert_eq!(matrices(&[linear("/fc", 1), linear("/fc_1", 2)]), "2 fc.weight");
    assert_eq!(matrices(&[linear("/mlp/mlp.0", 1), node("/mlp/Relu", &["x"])]), "1");
    let disputed = [norm("/h/m", "a.h.m.weight"), norm("/h/n", "b.h.n.weight"), linear("/h/fc", 1)];
    assert_eq!(matrices(&disputed), "1");
}

#[test]
fn a_name_is_never_taken_from_another_tensor() {
    assert_eq!(matrices(&[linear("/fc", 1), weight("fc.weight", &[3, 2])]), "1 fc.weight");
    assert_eq!(matrices(&[linear("/a.b", 1), linear("/a/b", 2)]), "1 2");
    assert_eq!(
        matrices(&[weight("kernel", &[2, 3]), node("/fc/MatMul", &["x", "kernel"])]),
        "kernel"
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_graph_loses_a_tensor(
        layers in vec((select(&["", "/a", "/a_1", "/a/a.0", "/a/b", "/a.b", "/b/", "//"][..]), 0..4u32), 0..6),
        named in prop::sample::subsequence(&["weight", "bias", "a.bias", "a.b.weight", "a.0.bias"][..], 0..5),
    ) {
        let mut graph = Vec::from_iter((0..4).map(|number| weight(&number.to_string(), &[number + 1, 3])));
        graph.extend(named.iter().map(|name| weight(name, &[3])));
        graph.extend(layers.iter().map(|&(scope, number)| call(scope, number)));
        graph.extend(layers.iter().zip(&named).map(|((scope, _), name)| add(scope, name)));
        let model = read(&model(&graph))?;
        for rows in 1..=4 {
            prop_assert!(model.tensors.iter().any(|(_, tensor)| tensor.shape() == [rows, 3] || tensor.shape() == [3, rows]));
        }
        for name in named {
            prop_assert_eq!(model.tensor(name)?.shape().to_vec(), [3]);
        }
    }
}
