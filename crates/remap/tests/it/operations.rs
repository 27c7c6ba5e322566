//! What each operation does, forwards and backwards.

use tensorferry_remap::store::{DType, Tensor, TensorMap, TensorStore};
use tensorferry_remap::{Builtins, Inputs, Recipe, RuleBuilder};

use crate::{model, names, plan, recipe, run, values};

/// Runs one rule, checks that its inverse gives the model back, and returns the output.
fn there_and_back(rule: &str, original: &TensorMap) -> TensorMap {
    let body = format!("vars = {{ heads = 2 }}\n[tensors]\n{rule}");
    let there = run(&body, original).unwrap();
    let back = recipe(&body)
        .unwrap()
        .reverse()
        .unwrap()
        .apply(&Inputs::new(&there), &Builtins::new())
        .unwrap();
    assert_eq!(names(&back.outputs[0].tensors), names(original));
    for (name, tensor) in back.outputs[0].tensors.iter() {
        assert_eq!(
            (tensor.shape(), tensor.to_vec().unwrap()),
            (original.tensor(name).unwrap().shape(), values(original, name))
        );
    }
    there
}

#[test]
fn a_choice_made_on_one_side_holds_on_the_way_back() {
    let original = model(&[("up_proj", &[1]), ("down_proj", &[1]), ("norm", &[1])]);
    let renamed =
        there_and_back("\"{m:up|down}_proj\" = \"ffn_{m}\"\nnorm = \"ffn_norm\"", &original);
    assert_eq!(names(&renamed), ["ffn_up", "ffn_down", "ffn_norm"]);
}

#[test]
fn transpose_and_rearrange() {
    assert_eq!(
        values(&there_and_back("w = { transpose = true }", &model(&[("w", &[2, 2])])), "w"),
        [0.0, 2.0, 1.0, 3.0]
    );
    let roped = there_and_back(
        r#"w = { rearrange = "(heads 2 d) ... -> (heads d 2) ..." }"#,
        &model(&[("w", &[8, 1])]),
    );
    assert_eq!(values(&roped, "w"), [0.0, 2.0, 1.0, 3.0, 4.0, 6.0, 5.0, 7.0]);
    let squeezed =
        there_and_back(r#"w = { rearrange = "1 a b -> b a" }"#, &model(&[("w", &[1, 2, 3])]));
    assert_eq!(squeezed.tensor("w").unwrap().shape(), [3, 2]);
}

#[test]
fn split_by_sizes_after_a_transpose() {
    let parts = there_and_back(
        r#"w = { transpose = true, split = 0, sizes = ["heads", 1], to = ["q", "k"] }"#,
        &model(&[("w", &[2, 3])]),
    );
    assert_eq!(
        (values(&parts, "q"), values(&parts, "k")),
        (vec![0.0, 3.0, 1.0, 4.0], vec![2.0, 5.0])
    );
}

#[test]
fn concat_with_a_constant_part_whose_loss_is_refused() {
    let rule = r#"qkv = { from = ["q", 0, "v"], concat = 0 }"#;
    assert_eq!(
        values(&there_and_back(rule, &model(&[("q", &[2]), ("v", &[2])])), "qkv"),
        [0.0, 1.0, 0.0, 0.0, 2.0, 3.0]
    );
    let back = recipe(&format!("[tensors]\n{rule}")).unwrap().reverse().unwrap();
    let error = back.apply(&Inputs::new(&model(&[("qkv", &[6])])), &Builtins::new()).unwrap_err();
    assert!(error.message().contains("should be all 0"), "{error}");
}

#[test]
fn stack_goes_by_number_and_not_by_text() {
    let listed: Vec<String> = (0..11).map(|index| format!("e.{index}")).collect();
    let original = model(&listed.iter().map(|name| (name.as_str(), &[1][..])).collect::<Vec<_>>());
    let stacked = there_and_back(r#""e.{n}" = { to = "all", stack = "n" }"#, &original);
    assert_eq!(values(&stacked, "all"), (0..11).map(|n| n as f32).collect::<Vec<_>>());
}

#[test]
fn affine_computes_in_f32_and_keeps_the_dtype_unless_told() {
    assert_eq!(
        values(&there_and_back("w = { scale = 2, offset = 1 }", &model(&[("w", &[2])])), "w"),
        [1.0, 3.0]
    );
    let mut small = TensorMap::new();
    small
        .insert("w", Tensor::full(2f32.powi(-10), &[1]).unwrap().cast(DType::BF16).unwrap())
        .unwrap();
    assert_eq!(
        run("tensors = { w = { offset = 1 } }", &small).unwrap().tensor("w").unwrap().dtype(),
        DType::BF16
    );
    assert_eq!(
        values(&run(r#"tensors = { w = { offset = 1, cast = "f32" } }"#, &small).unwrap(), "w"),
        [1.0 + 2f32.powi(-10)]
    );
}

#[test]
fn slice_grow_reshape_copy_and_constant() {
    let body = r#"[tensors]
        w = [{ to = "grown", grow = { rows = 3, fill = "mean" } }, { to = "column", slice = { axis = 1, start = 1 }, reshape = [2], copy = true }]
        ones = { values = "[1, 1.5]" }"#;
    let made = run(body, &model(&[("w", &[2, 2])])).unwrap();
    assert_eq!(values(&made, "grown"), [0.0, 1.0, 2.0, 3.0, 1.0, 2.0]);
    assert_eq!((values(&made, "column"), values(&made, "ones")), (vec![1.0, 3.0], vec![1.0, 1.5]));
}

#[test]
fn reversing_names_the_rule_that_has_no_inverse() {
    for rule in [
        "w = { drop = true }",
        "w = { slice = { end = 1 } }",
        r#""{a}.w" = "w""#,
        "w = { grow = { rows = 2, fill = 0 } }",
    ] {
        let back = recipe(&format!("[tensors]\n{rule}")).unwrap().reverse().unwrap();
        let error = back.apply(&Inputs::new(&model(&[("w", &[2])])), &Builtins::new()).unwrap_err();
        assert!(
            error.message().contains("no inverse") && error.message().contains(rule),
            "{error}"
        );
        assert_eq!(error.file(), Some("recipe:3"));
    }
}

#[test]
fn the_dtype_policy_is_rule_then_casts_then_request_and_spares_integers() {
    let body = r#"dtype = "'bf16'"
        cast = [{ names = "*.keep", to = "f64" }, { rank = 1, to = "f32" }]
        tensors = { "*" = { fallback = true }, fixed = { cast = "f16" } }"#;
    let mut source =
        model(&[("fixed", &[1]), ("a.keep", &[1]), ("vector", &[1]), ("matrix", &[1, 1])]);
    source.insert("ids", Tensor::full(7i64, &[1]).unwrap()).unwrap();
    let dtypes = |inputs: &Inputs<'_>| {
        plan(body, inputs).unwrap().outputs[0]
            .tensors
            .iter()
            .map(|(_, tensor)| tensor.dtype().name())
            .collect::<Vec<_>>()
    };
    assert_eq!(dtypes(&Inputs::new(&source)), ["f16", "f64", "f32", "bf16", "i64"]);
    assert_eq!(dtypes(&Inputs::new(&source).dtype("f16")), ["f16", "f64", "f32", "f16", "i64"]);
}

#[test]
fn the_builder_makes_the_same_recipe_as_toml() {
    let built = Recipe::builder()
        .var("layers", 1)
        .range("i", "layers")
        .metadata("depth", "u32", "layers")
        .rule(RuleBuilder::new("qk").split(0, ["q", "k"]).within("l.{i}.", "blk.{i}."))
        .rule(RuleBuilder::new("both").concat(0, ["a", "b"]).cast(DType::F16))
        .rule(RuleBuilder::new("mask").drop())
        .build()
        .unwrap();
    let source = model(&[("l.0.qk", &[2]), ("a", &[1]), ("b", &[1]), ("mask", &[1])]);
    for recipe in [built.text().parse().unwrap(), built] {
        let made = recipe
            .apply(&Inputs::new(&source), &Builtins::new())
            .unwrap()
            .outputs
            .remove(0)
            .tensors;
        assert_eq!(
            (names(&made), values(&made, "both")),
            (vec!["blk.0.q", "blk.0.k", "both"], vec![2.0, 3.0])
        );
        assert_eq!(made.metadata().get("depth"), Some(&1u32.into()));
    }
}
